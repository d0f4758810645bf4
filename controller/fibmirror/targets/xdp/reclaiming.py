"""Frees retired trie words and records after a grace period, for which a thread waits.

A keeper that runs short waits for one itself, and that holds up the loop.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Protocol


class Keeper(Protocol):
    def set_aside(self) -> bool:
        """Marks all that is retired by now, if that is worth a grace period."""

    def free_set_aside(self) -> None: ...


class Reclaimer:
    def __init__(
        self, keepers: Sequence[Keeper], grace: Callable[[], None], threads: Executor
    ) -> None:
        self._keepers = keepers
        self._grace = grace
        self._threads = threads
        self._waiting: Future[None] | None = None

    def step(self) -> None:
        """Comes between batches, when nothing leads to what has been retired."""
        if self._waiting and self._waiting.done():
            done, self._waiting = self._waiting, None
            done.result()
            for each in self._keepers:
                each.free_set_aside()
        if not self._waiting and sum(each.set_aside() for each in self._keepers):
            self._waiting = self._threads.submit(self._grace)
