"""Derives the flags of `struct unscreened` from the prefixes of the IPv4 screens.

A flag is cleared before a prefix is written, and set only after the last that it stands for has
gone. So a packet that it spares the lookup would have found nothing.
"""

from collections.abc import Iterator
from itertools import compress, count
from typing import Any

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Section
from fibmirror.targets.xdp import encoding
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.trie import Packed

_ADDRESS_BITS = 32
_STARTS, _ENDS = 1 << lib.UNSCREENED_START_BITS, 1 << lib.UNSCREENED_END_BITS


def _flags_of(each: Prefix) -> range:
    first, host_bits = int.from_bytes(each[:-1], "big"), _ADDRESS_BITS - each[-1]
    if host_bits < lib.UNSCREENED_END_BITS:
        start = _STARTS + first % _ENDS
        return range(start, start + (1 << host_bits))
    shift = _ADDRESS_BITS - lib.UNSCREENED_START_BITS
    return range(first >> shift, (first + (1 << host_bits) - 1 >> shift) + 1)


class _ScreenFlags:
    def __init__(self, flags: Any) -> None:
        self._flags = flags
        self._prefixes: set[tuple[int, Prefix]] = set()  # each with its root
        self._users = [0] * len(flags)
        self._due = set(range(len(flags)))

    def withdraw(self, root: int, changes: Packed) -> None:
        for each, value in zip(changes.prefixes(), changes.numbers(), strict=True):
            if bool(value) != ((root, each) in self._prefixes):
                self._prefixes ^= {(root, each)}
                for flag in _flags_of(each):
                    self._flags[flag] = 0
                    self._users[flag] += 1 if value else -1
                    self._due.add(flag)

    def restore(self) -> None:
        while self._due:
            flag = self._due.pop()
            self._flags[flag] = not self._users[flag]

    def is_intact(self) -> bool:
        return not any(self._flags[flag] for flag in self._in_use())

    def repair(self) -> None:
        for flag in self._in_use():
            self._flags[flag] = 0

    def _in_use(self) -> Iterator[int]:
        return compress(count(), self._users)


class Unscreened:
    def __init__(self, control: Any) -> None:
        destinations = _ScreenFlags(control.unscreened_destinations.flags)
        sources = _ScreenFlags(control.unscreened_sources.flags)
        own = {
            tables.DESTINATION_SCREEN[Family.IPV4]: destinations,
            tables.SOURCE_SCREEN[Family.IPV4]: sources,
        }
        self._by_table = own | {tables.VRF_SCREEN: sources}
        self._by_root = {encoding.root((table, 0)): flags for table, flags in own.items()}

    def withdraw(self, section: Section, changes: Packed) -> None:
        """For changes that are about to be written, or that an earlier controller meant to."""
        if flags := self._by_table.get(section[0]):
            flags.withdraw(encoding.root(section), changes)

    def restore(self) -> None:
        """For when the writes are done."""
        for flags in self._by_root.values():
            flags.restore()

    def is_intact(self, root: int) -> bool:
        return root not in self._by_root or self._by_root[root].is_intact()

    def repair(self, root: int) -> None:
        if flags := self._by_root.get(root):
            flags.repair()
