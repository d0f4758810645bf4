"""Runs the controller's tasks together, and restarts one that fails."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable

Job = Callable[[], Coroutine[None, None, None]]

_RESTART_SECONDS = 1


async def supervise(jobs: Iterable[Job], recover: Callable[[Exception], None]) -> None:
    """`recover` gets each error before its job is restarted. If it raises, all the jobs end."""

    async def keep_running(job: Job) -> None:
        while True:
            try:
                return await job()
            except Exception as error:
                recover(error)
            await asyncio.sleep(_RESTART_SECONDS)

    tasks = [asyncio.create_task(keep_running(job)) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
