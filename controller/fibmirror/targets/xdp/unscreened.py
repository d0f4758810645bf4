"""Derives the flags of `struct unscreened` from the prefixes of the IPv4 screens.

A flag is cleared before a prefix is written, and set only after the last that it stands for has
gone. So a packet that it spares the lookup would have found nothing.
"""

from typing import Any

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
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
        self.flags = flags
        self.prefixes: set[Prefix] = set()
        self.users = [0] * len(flags)
        self.due = set(range(len(flags)))

    def note(self, each: Prefix, *, is_present: bool) -> None:
        if is_present != (each in self.prefixes):
            self.prefixes ^= {each}
            for flag in _flags_of(each):
                self.flags[flag] = 0
                self.users[flag] += 1 if is_present else -1
                self.due.add(flag)

    def wrong(self) -> list[int]:
        return [n for n, users in enumerate(self.users) if users and self.flags[n]]


class Unscreened:
    def __init__(self, control: Any) -> None:
        self._screens = {
            encoding.root((screen[Family.IPV4], 0)): _ScreenFlags(held.flags)
            for screen, held in (
                (tables.DESTINATION_SCREEN, control.unscreened_destinations),
                (tables.SOURCE_SCREEN, control.unscreened_sources),
            )
        }

    def withdraw(self, root: int, changes: Packed) -> None:
        """For changes that are about to be written, or that an earlier controller meant to."""
        if screen := self._screens.get(root):
            for each, value in zip(changes.prefixes(), changes.numbers(), strict=True):
                screen.note(each, is_present=bool(value))

    def restore(self) -> None:
        """For when the writes are done."""
        for screen in self._screens.values():
            while screen.due:
                flag = screen.due.pop()
                screen.flags[flag] = not screen.users[flag]

    def is_intact(self, root: int) -> bool:
        return root not in self._screens or not self._screens[root].wrong()

    def repair(self, root: int) -> None:
        if screen := self._screens.get(root):
            for flag in screen.wrong():
                screen.flags[flag] = 0
