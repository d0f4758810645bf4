"""Allocates the ids by which table entries refer to each other."""

from collections import deque
from collections.abc import Hashable, Mapping, Set

from fibmirror.pipeline.declaration import Pool
from fibmirror.process import heap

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
        self._unreported: dict[Pool, set[int]] = {pool: set() for pool in Pool}
        self._promised: dict[Pool, dict[Hashable, int]] = {pool: {} for pool in Pool}
        self._reserved: list[tuple[Pool, int]] = []

    @classmethod
    def inherit(
        cls, promised: Mapping[Pool, Mapping[Hashable, int]], in_use: Mapping[Pool, Set[int]]
    ) -> "Ids":
        """For a device with entries. Of the ids `in_use` there, only the promised are given out."""
        ids = cls()
        for pool, numbers in in_use.items():
            ids._promised[pool] = dict(promised.get(pool, {}))
            valid = {number for number in numbers if 0 < number < pool.size}
            ids._highest[pool] = highest = max(valid, default=0)
            ids._free[pool].extend(n for n in range(1, highest) if n not in valid)
            ids._reserved += ((pool, n) for n in valid - set(ids._promised[pool].values()))
        return ids

    def end_inheritance(self) -> None:
        """Frees the inherited ids that nothing took, once their entries have left the device."""
        self._released += self._reserved
        self._reserved.clear()
        for pool, promised in self._promised.items():
            self._released += ((pool, number) for number in promised.values())
            promised.clear()

    def given(self, pool: Pool) -> Mapping[Hashable, int]:
        return self._given[pool]

    def so_far(self, pool: Pool) -> range:
        """Holds every id that has been given out."""
        return range(min(self._highest[pool] + 1, pool.size))

    def take(self, pool: Pool, key: Hashable) -> int:
        given, promised = self._given[pool], self._promised[pool]
        if (number := given.get(key)) is None:
            number = given[key] = (promised.pop(key, 0) if promised else 0) or self._unused(pool)
        return number

    def _unused(self, pool: Pool) -> int:
        free = self._free[pool]
        if len(free) > _QUARANTINE or (free and self._highest[pool] + 1 >= pool.size):
            return free.popleft()
        self._highest[pool] += 1
        return self._highest[pool]

    def transfer(self, pool: Pool, old: Hashable, new: Hashable) -> None:
        """Has an id stand for something else, which has none."""
        self._given[pool][new] = self._given[pool].pop(old)

    def release(self, pool: Pool, key: Hashable) -> None:
        number = self._given[pool].pop(key)
        if number < pool.size:
            self._released.append((pool, number))
            self._unreported[pool].add(number)

    def take_released(self, pool: Pool) -> set[int]:
        """The ids that were released since the last call. Some may have been given out again."""
        released, self._unreported[pool] = self._unreported[pool], set()
        return released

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

    def would_fit_renumbered(self, spare: Mapping[Pool, int]) -> bool:
        """`spare` counts the ids that a translation from nothing would not need."""
        return all(len(ids) - spare.get(pool, 0) < pool.size for pool, ids in self._given.items())

    def discard(self) -> None:
        """For a thread."""
        heap.empty(*self._given.values())

    def clone(self) -> "Ids":
        """A copy, so that a second translation of the same state gives the same entries."""
        other = Ids()
        other._given = {pool: given.copy() for pool, given in self._given.items()}
        other._highest = dict(self._highest)
        return other
