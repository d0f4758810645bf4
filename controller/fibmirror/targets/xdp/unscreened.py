"""Derives the flags of `struct unscreened` from the prefixes of the IPv4 screens.

A flag is cleared before a prefix is written, and set only after the last that it stands for has
gone. So a packet that it spares the lookup would have found nothing.
"""

from collections.abc import Iterator
from operator import not_
from typing import Any

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Section
from fibmirror.targets.xdp import encoding
from fibmirror.targets.xdp.native import ffi, lib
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
        self._prefixes: dict[int, set[Prefix]] = {}  # by root
        self._users = [0] * len(flags)
        self._is_due = True

    def withdraw(self, root: int, changes: Packed) -> None:
        present = self._prefixes.setdefault(root, set())
        for each, value in zip(changes.prefixes(), changes.numbers(), strict=True):
            if bool(value) != (each in present):
                present ^= {each}
                for flag in _flags_of(each):
                    self._flags[flag] = 0
                    self._users[flag] += 1 if value else -1
                self._is_due = True

    def restore(self) -> None:
        if self._is_due:
            ffi.buffer(self._flags)[:], self._is_due = bytes(map(not_, self._users)), False

    def check(self, root: int) -> Iterator[bool]:
        for each in list(self._prefixes.get(root, ())):
            yield not any(self._flags[flag] and self._users[flag] for flag in _flags_of(each))

    def repair(self, root: int) -> None:
        for each in self._prefixes.get(root, ()):
            for flag in _flags_of(each):
                self._flags[flag] = 0


class Unscreened:
    def __init__(self, control: Any) -> None:
        self._destinations = _ScreenFlags(control.unscreened_destinations.flags)
        self._sources = _ScreenFlags(control.unscreened_sources.flags)

    def withdraw(self, section: Section, changes: Packed) -> None:
        """For changes that are about to be written, or that an earlier controller meant to."""
        if section[0] is tables.DESTINATION_SCREEN[Family.IPV4]:
            self._destinations.withdraw(encoding.root(section), changes)
        elif section[0] in (tables.SOURCE_SCREEN[Family.IPV4], tables.VRF_SCREEN):
            self._sources.withdraw(encoding.root(section), changes)

    def restore(self) -> None:
        """For when the writes are done."""
        self._destinations.restore()
        self._sources.restore()

    def check(self, root: int) -> Iterator[bool]:
        """Whether a trie's prefixes have their flags clear, in steps between which they may go."""
        yield from self._destinations.check(root)
        yield from self._sources.check(root)

    def repair(self, root: int) -> None:
        self._destinations.repair(root)
        self._sources.repair(root)
