"""Puts the loop to sleep until a socket is readable, a timer ends or a task needs a round."""

import asyncio
import time
from collections.abc import Collection

TICK_SECONDS = 1


class Wakeup(asyncio.Event):
    """Whoever needs a round sets it."""

    def __init__(self) -> None:
        super().__init__()
        self.next_tick = 0.0
        # The earliest at which an unread event can have come. A failover is timed from here.
        self.unread_since = time.monotonic()

    def take_tick(self) -> bool:
        """True once in each period."""
        now = time.monotonic()
        if tick := now >= self.next_tick:
            self.next_tick = now + TICK_SECONDS
        return tick

    async def sleep(self, filenos: Collection[int], seconds: float) -> None:
        loop = asyncio.get_running_loop()

        def readable() -> None:
            self.unread_since = time.monotonic()
            self.set()

        for fileno in filenos:
            loop.add_reader(fileno, readable)
        timer = loop.call_later(max(seconds, 0), self.set)
        self.unread_since = 0
        try:
            await self.wait()
        finally:
            self.unread_since = self.unread_since or time.monotonic()
            timer.cancel()
            for fileno in filenos:
                loop.remove_reader(fileno)
