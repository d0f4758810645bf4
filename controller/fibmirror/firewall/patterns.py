"""Covers a set of numbers with ternary patterns, each a value and a mask."""

from functools import lru_cache

from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import Pair
from fibmirror.kernel.intervals import Intervals


def prefixes(values: Intervals, bits: int) -> list[Pair]:
    found, top = [], 1 << bits
    for start, end in intervals.runs(values):
        while start < end:
            size = min(start & -start or top, 1 << (end - start).bit_length() - 1)
            found.append((start, top - size))
            start += size
    return found


@lru_cache(maxsize=4096)
def ternary(values: Intervals, bits: int) -> list[Pair]:
    """For a narrow field. It leaves out every bit that makes no difference, as flags need."""
    return _cover(sum((1 << end) - (1 << start) for start, end in intervals.runs(values)), bits)


def _cover(members: int, bits: int) -> list[Pair]:
    """Bit n of `members` is set if n is in the set."""
    if not (members and bits):
        return [(0, 0)] if members else []
    top = 1 << bits - 1
    low, high = members & (1 << top) - 1, members >> top
    if low == high:
        return _cover(low, bits - 1)
    lows = [(value, mask | top) for value, mask in _cover(low, bits - 1)]
    return lows + [(value | top, mask | top) for value, mask in _cover(high, bits - 1)]
