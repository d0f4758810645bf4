"""Takes route messages apart without decoding them, one at a time or a run at once.

A table has few distinct routes, so most messages differ only in their destination. All the rest
that matters is a message's *shape*.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.netlink import framing, routes

Shape = tuple[bytes, ...]

# A route message is the two headers, RTA_TABLE, RTA_DST and then the rest.
_LENGTH_AT, _DESTINATION_AT = 17, 40
# By the header of RTA_DST.
_ADDRESS_SIZES = {
    framing.U32.unpack(framing.pack(routes.DESTINATION, bytes(family.size))[:4])[0]: family.size
    for family in Family
}
_LENGTHS = [bytes((length,)) for length in range(256)]
# For each byte of an address, and by the prefix's length: the bits that must be zero.
_HOST_BITS = [bytes(255 >> max(n - 8 * byte, 0) for n in range(256)) for byte in range(16)]


class MessageLayout:
    """Of the messages that have one length, and a destination of one size in the usual place."""

    def __init__(self, length: int, size: int) -> None:
        self._length, self._size = length, size
        # Leaves out the flags, the sender, the family and the prefix.
        self._shape = struct.Struct(f"6s12x22s{size}x{length - _DESTINATION_AT - size}s")
        self.shape = self._shape.unpack_from
        bits = 8 * size
        self._host_bits = [(1 << bits - n) - 1 << 8 if n <= bits else -1 for n in range(256)]

    def prefix(self, data: bytes, offset: int) -> Prefix | None:
        """None if it is too long, or has bits beyond its length."""
        start, length = offset + _DESTINATION_AT, data[offset + _LENGTH_AT]
        found = data[start : start + self._size] + _LENGTHS[length]
        return None if int.from_bytes(found, "big") & self._host_bits[length] else found

    def shapes(self, data: memoryview, most: int) -> Iterator[Shape]:
        """They mean nothing from the first one that is not a known shape."""
        count = min(most, len(data) // self._length)
        return self._shape.iter_unpack(data[: count * self._length])

    def prefixes(self, data: bytes, offset: int, count: int) -> tuple[Prefix, ...]:
        """Empty if `prefix` would refuse one of them. It works a column of bytes at a time."""
        size, step, end = self._size, self._length, offset + count * self._length
        lengths = data[offset + _LENGTH_AT : end : step]
        if not count or max(lengths) > 8 * size:
            return ()
        packed = bytearray(count * (size + 1))
        packed[size :: size + 1] = lengths
        for byte in range(size):
            packed[byte :: size + 1] = column = data[offset + _DESTINATION_AT + byte : end : step]
            spare = lengths.translate(_HOST_BITS[byte])
            if int.from_bytes(column, "big") & int.from_bytes(spare, "big"):
                return ()
        return cast(tuple[Prefix, ...], struct.unpack(f"{size + 1}s" * count, packed))


@lru_cache(maxsize=256)
def layout(length: int, marker: int) -> MessageLayout | None:
    """`marker` is the word in the place of RTA_DST's header."""
    size = _ADDRESS_SIZES.get(marker)
    return MessageLayout(length, size) if size and length >= _DESTINATION_AT + size else None
