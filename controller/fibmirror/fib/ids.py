"""Small numbers for the things that table entries refer to."""

from collections import deque
from collections.abc import Hashable

from fibmirror.pipeline.tables import Pool

# A packet in flight may still hold a freed id, so a target must wait before it reuses one. Letting
# this many gather first means one wait for all of them.
_QUARANTINE = 256


class Ids:
    """A released id is not free until `recycle`, so that one batch never gives it two meanings."""

    def __init__(self) -> None:
        self._given: dict[Pool, dict[Hashable, int]] = {pool: {} for pool in Pool}
        self._free: dict[Pool, deque[int]] = {pool: deque() for pool in Pool}
        self._highest = dict.fromkeys(Pool, 0)
        self._released: list[tuple[Pool, int]] = []

    def take(self, pool: Pool, key: Hashable) -> int:
        given, free = self._given[pool], self._free[pool]
        if key not in given:
            if len(free) > _QUARANTINE or (free and self._highest[pool] + 1 >= pool.size):
                given[key] = free.popleft()
            else:
                given[key] = self._highest[pool] = self._highest[pool] + 1
        return given[key]

    def release(self, pool: Pool, key: Hashable) -> None:
        number = self._given[pool].pop(key)
        if number < pool.size:
            self._released.append((pool, number))

    def recycle(self) -> None:
        for pool, number in self._released:
            self._free[pool].append(number)
        self._released.clear()

    def exhausted(self) -> Pool | None:
        """A pool that has given out an id too wide for the tables."""
        for pool, highest in self._highest.items():
            if highest >= pool.size and max(self._given[pool].values(), default=0) >= pool.size:
                return pool
        return None

    def would_fit_renumbered(self) -> bool:
        return all(len(given) < pool.size for pool, given in self._given.items())

    def clone(self) -> "Ids":
        """A copy, so that a second translation of the same state gives the same entries."""
        other = Ids()
        other._given = {pool: dict(given) for pool, given in self._given.items()}
        other._highest = dict(self._highest)
        return other
