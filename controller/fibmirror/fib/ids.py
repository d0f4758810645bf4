"""Small numbers for the things that table entries refer to."""

import copy
import heapq
from collections.abc import Hashable

from fibmirror.pipeline.tables import Pool


class Ids:
    """Gives out the lowest free id of a pool. A released id is not free until `recycle`."""

    def __init__(self) -> None:
        self._given: dict[Pool, dict[Hashable, int]] = {pool: {} for pool in Pool}
        self._free: dict[Pool, list[int]] = {pool: [] for pool in Pool}
        self._highest = dict.fromkeys(Pool, 0)
        self._released: list[tuple[Pool, int]] = []

    def take(self, pool: Pool, key: Hashable) -> int:
        given = self._given[pool]
        if key not in given:
            if self._free[pool]:
                given[key] = heapq.heappop(self._free[pool])
            else:
                given[key] = self._highest[pool] = self._highest[pool] + 1
        return given[key]

    def release(self, pool: Pool, key: Hashable) -> None:
        self._released.append((pool, self._given[pool].pop(key)))

    def recycle(self) -> None:
        for pool, number in self._released:
            heapq.heappush(self._free[pool], number)
        self._released.clear()

    def exhausted(self) -> Pool | None:
        """A pool that has given out an id too wide for the tables."""
        for pool, highest in self._highest.items():
            if highest >= pool.size and max(self._given[pool].values(), default=0) >= pool.size:
                return pool
        return None

    def clone(self) -> "Ids":
        """A copy, so that a second translation of the same state gives the same entries."""
        other = Ids()
        other._given = {pool: dict(given) for pool, given in self._given.items()}
        other._free = copy.deepcopy(self._free)
        other._highest = dict(self._highest)
        return other
