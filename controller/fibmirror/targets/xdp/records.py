"""The array of records. A record is never changed while a packet may be reading it."""

import mmap
import struct
from collections.abc import Callable

from fibmirror.targets.xdp.encoding import NEXT_OFFSET, RECORD

_NEXT = struct.Struct("=I")


class Records:
    def __init__(self, memory: mmap.mmap, grace: Callable[[], None]) -> None:
        self._memory = memory
        self._grace = grace
        self._free = list(range(len(memory) // RECORD - 1, 0, -1))
        self._retired: list[int] = []

    def store(self, records: tuple[bytes, ...]) -> list[int]:
        """Writes records that each lead to the next, and returns their indexes."""
        if len(self._free) < len(records):
            self._grace()
            self._free += self._retired
            self._retired.clear()
        indexes = [self._free.pop() for _ in records]
        for index, following, record in zip(indexes, [*indexes[1:], 0], records, strict=True):
            self._memory[index * RECORD : (index + 1) * RECORD] = record
            _NEXT.pack_into(self._memory, index * RECORD + NEXT_OFFSET, following)
        return indexes

    def retire(self, indexes: list[int]) -> None:
        """For records that nothing leads to any more."""
        self._retired += indexes


def read(memory: bytes, index: int, limit: int) -> tuple[bytes, ...]:
    """The records from one on, as they were given to `store`."""
    found: list[bytes] = []
    while 0 < index < len(memory) // RECORD and len(found) < limit:
        record = bytearray(memory[index * RECORD : (index + 1) * RECORD])
        (index,) = _NEXT.unpack_from(record, NEXT_OFFSET)
        _NEXT.pack_into(record, NEXT_OFFSET, 0)
        found.append(bytes(record))
    return tuple(found)
