"""Polls for what sends no event. It has a thread, since some of its questions wait for the RTNL."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from fibmirror.guard.pending import Change

_PERIOD_SECONDS = 0.02
# With thousands of links a poll is slow, and then it is done less often.
_CPU_SHARE = 0.03


class Poller:
    def __init__(self, poll: Callable[[], Iterable[Change]]) -> None:
        self._poll = poll
        self._found: deque[tuple[Change, float]] = deque()
        self._failure: Exception | None = None
        self._bell = os.eventfd(0, os.EFD_NONBLOCK)
        self._turn = threading.Lock()
        self._last = time.monotonic()
        threading.Thread(target=self._run, daemon=True).start()

    def fileno(self) -> int:
        return self._bell

    def poll(self) -> None:
        with self._turn:
            earliest, self._last = self._last, time.monotonic()
            self._found += [(change, earliest) for change in self._poll()]
            if self._found:
                os.eventfd_write(self._bell, 1)

    def read(self) -> Iterator[tuple[Change, float]]:
        """Each change, with the earliest time at which it can have happened."""
        try:
            os.eventfd_read(self._bell)
        except BlockingIOError:
            return
        if self._failure:
            raise self._failure
        while self._found:
            yield self._found.popleft()

    def _run(self) -> None:
        try:
            while True:
                before = time.thread_time()
                self.poll()
                time.sleep(max(_PERIOD_SECONDS, (time.thread_time() - before) / _CPU_SHARE))
        except Exception as error:
            self._failure = error
            os.eventfd_write(self._bell, 1)
