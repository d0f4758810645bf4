"""Work in a thread must be over before whoever began it closes what it uses."""

import asyncio
import threading

from fibmirror.process.pacing import to_its_end


def test_a_cancellation_waits_for_the_thread():
    began, may_end = threading.Event(), threading.Event()

    async def cancel_twice():
        task = asyncio.create_task(to_its_end(lambda: (began.set(), may_end.wait(60))))
        await asyncio.to_thread(began.wait)
        for _ in range(2):
            task.cancel()
            await asyncio.wait([task], timeout=0.01)
        ended_early = task.done()
        may_end.set()
        await asyncio.wait([task])
        return ended_early, task.cancelled()

    assert asyncio.run(cancel_twice()) == (False, True)
