"""Reads the tables back, in steps short enough for the controller to work between them.

The entries are the ones that were written. Each trie and record is then checked against them, so
that together they say what a packet would find.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TypeVar, cast

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Stop
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync import comparison
from fibmirror.sync.target import EntryDifference
from fibmirror.targets.xdp import encoding
from fibmirror.targets.xdp.adjacencies import WHOLE
from fibmirror.targets.xdp.store import XdpTables, section_of
from fibmirror.targets.xdp.trie import Packed, Ranges

T = TypeVar("T")

_END = 1 << 128
_TURN_SECONDS = 0.003
_DECODED_AT_ONCE = 500
_AT_ONCE = 2000
_REPAIRED = Stop(Reason.SYNCING)


async def _paced(steps: Iterable[T]) -> AsyncIterator[T]:
    due = time.monotonic() + _TURN_SECONDS
    for step in steps:
        yield step
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN_SECONDS


def _pieces(store: XdpTables) -> Iterator[tuple[Section, Iterable[tuple[Key, Action]]]]:
    decode = lru_cache(_DECODED_AT_ONCE)(encoding.action_of)
    for line in store.lines(with_adjacencies=False):
        section = table, _ = section_of(line)
        if isinstance(line.changes, Packed):
            keys, values = line.changes.prefixes(), line.changes.numbers()
            # Routes share a few actions, but each neighbour has its own to be decoded.
            step = len(keys) if len(set(values)) < _DECODED_AT_ONCE else _DECODED_AT_ONCE
            for at in range(0, len(keys), step):
                some = values[at : at + step]
                known = {value: decode(table, value) for value in set(some)}
                yield section, zip(keys[at : at + step], map(known.__getitem__, some), strict=True)
        else:
            yield section, cast(dict[Key, Action], line.changes).items()


async def damaged_roots(store: XdpTables) -> list[int]:
    steps = ((root, sound) for root in store.tries.roots() for sound in store.check(root))
    return sorted({root async for root, sound in _paced(steps) if not sound})


async def entries(store: XdpTables) -> Entries:
    found: Entries = {}
    async for section, piece in _paced(_pieces(store)):
        comparison.with_room(found, section).update(piece)
    rest = store.adjacencies.items()
    while some := {(tables.ADJACENCIES, n): {(): action} for n, action in islice(rest, _AT_ONCE)}:
        found.update(cast(Entries, some))
        await asyncio.sleep(0)
    return found


def mark_repaired(found: Entries, roots: list[int]) -> None:
    """Makes the entries of these tries differ from what is wanted, so that the drift is counted."""
    wanted = set(roots)
    for section in found if wanted else ():
        if encoding.root(section) in wanted:
            found[section] = dict.fromkeys(found[section], _REPAIRED)


def overlay(found: Entries, changes: Changes) -> None:
    for section, changed in changes.items():
        present = found.setdefault(section, {})
        for key, action in changed.items():
            if action:
                present[key] = action
            else:
                present.pop(key, None)
        if not present:
            del found[section]


async def differences(store: XdpTables, expected: Entries) -> list[EntryDifference]:
    """A range that is punted for lack of room is as it should be."""
    held = await entries(store)
    found = await asyncio.to_thread(comparison.described, expected, held, str)
    for root in await damaged_roots(store):
        found += _damage(store, root)
    return found


def _damage(store: XdpTables, root: int) -> list[EntryDifference]:
    """A trie does not give its prefixes back, so both sides are reduced to ranges of addresses."""
    section = table, _ = encoding.section_at(root)
    size = encoding.key_bytes(table)
    spare = 128 - 8 * size
    written: dict[Prefix, int] = {}
    for piece in store.tries.prefixes(root, size):
        written.update(zip(piece.prefixes(), piece.numbers(), strict=True))
    found = [
        (next(prefix.spanning(start >> spare, (end - 1 >> spare) + 1, size)), should, does)
        for start, end, should, does in _mismatches(ranges(written), store.tries.ranges(root))
    ]
    shown = [
        EntryDifference(section, key, _show(should), _show(does)) for key, should, does in found
    ]
    shown += (
        EntryDifference(section, key, f"record {chain[0][:64].rstrip(bytes(1)).hex()}", "another")
        for key, chain in store.chains.get(root, {}).items()
        if not store.keeper(root).is_intact(chain)
    )
    if not store.adjacencies.is_intact(root):
        shown.append(EntryDifference(section, WHOLE, "the adjacency's record", "another"))
    whole = prefix.everything(table.address_bytes or tables.HASH_BYTES)
    return shown or [EntryDifference(section, whole, "a sound trie", "a broken node")]


def ranges(contents: dict[Prefix, int]) -> Ranges:
    """What longest-prefix matching makes of the prefixes, with equal neighbours merged."""
    found: Ranges = [(0, 0)]
    around: Ranges = [(_END, 0)]

    def begin(start: int, value: int) -> None:
        if found[-1][0] == start:
            found.pop()
        if not found or found[-1][1] != value:
            found.append((start, value))

    def leave_those_before(position: int) -> None:
        while around[-1][0] <= position:
            end, _ = around.pop()
            begin(end, around[-1][1])

    for each in sorted(contents):
        start = int.from_bytes(each[:-1], "big") << 136 - 8 * len(each)
        leave_those_before(start)
        around.append((start + (1 << 128 - each[-1]), contents[each]))
        begin(start, contents[each])
    leave_those_before(_END - 1)
    return found


def _mismatches(one: Ranges, other: Ranges) -> Iterator[tuple[int, int, int, int]]:
    left, right = dict(one), dict(other)
    starts = sorted(left.keys() | right.keys())
    should, does = left[0], right[0]
    for start, end in zip(starts, [*starts[1:], _END], strict=True):
        should, does = left.get(start, should), right.get(start, does)
        if does not in (should, encoding.FULL):
            yield start, end, should, does


def _show(value: int) -> str:
    return f"value {value:#x}" if value else "nothing"
