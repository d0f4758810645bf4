"""Polls for what sends no event, in a thread, since a question can wait long for its answer."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from fibmirror.guard.pending import KernelChange

_PERIOD_SECONDS = 0.02
# With thousands of links a poll is slow, and then it is done less often.
_CPU_SHARE = 0.02


class Poller:
    def __init__(self, poll: Callable[[], Iterable[KernelChange]]) -> None:
        self.polled = time.monotonic()  # what happened before this can be had from `read`
        self._poll = poll
        self._found: deque[tuple[KernelChange, float]] = deque()
        self._failure: Exception | None = None
        self._bell = os.eventfd(0, os.EFD_NONBLOCK)
        self._hurried = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def fileno(self) -> int:
        return self._bell

    def hurry(self) -> None:
        """Has it poll at once, and become readable afterwards whatever it finds."""
        self._hurried.set()

    def read(self) -> Iterator[tuple[KernelChange, float]]:
        """Each change, with the earliest time at which it can have happened."""
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        if self._failure:
            raise self._failure
        while self._found:
            yield self._found.popleft()

    def _run(self) -> None:
        try:
            while True:
                if hurried := self._hurried.is_set():
                    self._hurried.clear()
                began, cpu = time.monotonic(), time.thread_time()
                self._found += [(change, self.polled) for change in self._poll()]
                self.polled = began
                if self._found or hurried:
                    os.eventfd_write(self._bell, 1)
                self._hurried.wait(max(_PERIOD_SECONDS, (time.thread_time() - cpu) / _CPU_SHARE))
        except Exception as error:
            self._failure = error
            os.eventfd_write(self._bell, 1)
