"""Allocates the records, none of which is changed while a packet may be reading it.

Equal chains are stored once, which is also how a new controller finds those that are there.
"""

import mmap
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fibmirror.netlink.framing import U32
from fibmirror.pipeline import tables
from fibmirror.targets.xdp.native import ffi
from fibmirror.targets.xdp.structs import Chain

# In a full array, a grace period for each few records freed would stall the controller.
_WORTH_A_WAIT = 256
_SET_ASIDE_SHARE = 16


@dataclass(slots=True)
class _Stored:
    indexes: list[int]
    users: int = 0


class Records:
    def __init__(
        self, memory: mmap.mmap, size: int, grace: Callable[[], None], kind: str = "union record"
    ) -> None:
        """Each kind of record ends with the index of the next."""
        self._linked = struct.Struct(f"={ffi.sizeof(kind) - U32.size}sI")
        self._memory = memory
        self.size = size
        self._grace = grace
        self._stored: dict[Chain, _Stored] = {}
        self._untouched = 1  # this one and all above it
        self._free: list[int] = []
        self._retired: list[int] = []
        self._set_aside = 0  # how many of those a thread's grace period covers
        self._strays: list[int] = []  # found in use at an adoption, but in no sound chain

    @property
    def free_count(self) -> int:
        return self.size - self._untouched + len(self._free)

    def acquire(self, chain: Chain) -> int | None:
        """The index of the chain's first record, or None if there is no room."""
        stored = self._stored.get(chain)
        if stored is None:
            if not self._has_room(len(chain)):
                return None
            stored = self._stored[chain] = _Stored([self._take() for _ in chain])
            self.write(chain)
        stored.users += 1
        return stored.indexes[0]

    def _has_room(self, count: int) -> bool:
        if self.free_count < count and len(self._retired) >= min(_WORTH_A_WAIT, self.size // 8):
            self.reclaim()
        return self.free_count >= count

    def take_one(self, record: bytes) -> int:
        """Stores a record that the caller keeps track of, and shares with no one. 0 if full."""
        if index := self._take() if self._has_room(1) else 0:
            self.write_one(index, record)
        return index

    def holds_one(self, index: int, record: bytes) -> bool:
        start, size = index * self._linked.size, self._linked.size
        found = self._memory[start : start + size] if 0 < index < self.size else None
        return found == self._linked.pack(record, 0)

    def retire(self, index: int) -> None:
        """For one from `take_one` that its user no longer leads to."""
        self._retired.append(index)

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        self._untouched += 1
        return self._untouched - 1

    def write(self, chain: Chain) -> None:
        indexes = self._stored[chain].indexes
        for index, following, record in zip(indexes, [*indexes[1:], 0], chain, strict=True):
            self.write_one(index, record, following)

    def write_one(self, index: int, record: bytes, following: int = 0) -> None:
        # Not `pack_into`, which first clears a record that a repair may find in use.
        start = index * self._linked.size
        self._memory[start : start + self._linked.size] = self._linked.pack(record, following)

    def release(self, chain: Chain) -> None:
        """For a chain that its user no longer leads to."""
        stored = self._stored[chain]
        stored.users -= 1
        if stored.users <= 0:
            self._retired += self._stored.pop(chain).indexes

    def reclaim(self) -> None:
        if self._retired:
            self._grace()
            self._set_aside = len(self._retired)
            self.free_set_aside()

    def set_aside(self) -> bool:
        if len(self._retired) > self.size // _SET_ASIDE_SHARE:
            self._set_aside = len(self._retired)
        return bool(self._set_aside)

    def free_set_aside(self) -> None:
        self._free += self._retired[: self._set_aside]
        del self._retired[: self._set_aside]
        self._set_aside = 0

    def is_intact(self, chain: Chain) -> bool:
        indexes = self._stored[chain].indexes
        return self._read(indexes[0]) == (chain, indexes)

    def _read(self, index: int) -> tuple[Chain, list[int]]:
        found: dict[int, bytes] = {}
        while 0 < index < self.size and len(found) <= tables.MAX_RULES_IN_SET:
            if index in found:
                return (), list(found)
            record, following = self._linked.unpack_from(self._memory, index * self._linked.size)
            found[index], index = self._linked.pack(record, 0), following
        return tuple(found.values()), list(found)

    def adopt(self, reachable: Iterable[int], singles: Iterable[int] = ()) -> None:
        """Takes over the chains that start at these values.

        The caller keeps track of the `singles`. No packet may be in any other record.
        """
        taken = set(singles)
        for first in reachable:
            chain, indexes = self._read(first)
            if chain and chain not in self._stored and taken.isdisjoint(indexes):
                self._stored[chain] = _Stored(indexes)
            else:
                self._strays += set(indexes) - taken
            taken.update(indexes)
        self._untouched = max(taken, default=0) + 1
        self._free = [index for index in range(1, self._untouched) if index not in taken]

    def release_unused(self) -> None:
        """Ends an adoption, once nothing leads to what was not wanted."""
        for chain in [chain for chain, stored in self._stored.items() if not stored.users]:
            self.release(chain)
        self._retired += self._strays
        self._strays.clear()
