"""Copies and compares whole sets of entries, in steps between which other threads can run."""

from collections.abc import Callable, Iterator, Mapping
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any, cast

from fibmirror.kernel import prefix_map
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Entries, Key, Section
from fibmirror.process import heap
from fibmirror.sync.target import EntryDifference

_AT_ONCE = 2500

Difference = tuple[Key, Action | None, Action | None]  # what is expected, and what is found


def with_room(entries: Entries, section: Section) -> dict[Key, Action]:
    """A section to add to. A large one becomes a PrefixMap, which does all that a dict does."""
    present = entries.setdefault(section, {})
    if len(present) > prefix_map.SHARD // 2 and section[0].address_bytes and type(present) is dict:
        present = entries[section] = cast(Any, PrefixMap(cast(Any, present)))
    return present


def copied(entries: Entries) -> Entries:
    """The entries may change meanwhile. Each is then as it was at some moment."""
    sections = ((section, entries.get(section)) for section in list(entries))
    return {section: present.copy() for section, present in sections if present}


def compare(
    expected: Mapping[Key, Action], found: Mapping[Key, Action]
) -> Iterator[list[Difference]]:
    """The differences in one section, with one list for each short step."""
    shared = 0
    for keys, wanted in _short_pieces(expected):
        present: list[Action | None] = prefix_map.get_all(found, keys)
        shared += sum(map(is_not, present, repeat(None)))
        # A million routes share a few actions, and each pair of those is compared once.
        pairs = list(zip(map(id, wanted), map(id, present), strict=True))
        actions = dict(zip(pairs, zip(wanted, present, strict=True), strict=True))
        unequal = {pair for pair, (one, other) in actions.items() if one != other}
        rows = zip(keys, wanted, present, strict=True)
        yield list(compress(rows, map(unequal.__contains__, pairs))) if unequal else []
    for piece in prefix_map.pieces(found) if shared < len(found) else ():
        unexpected = map(is_, prefix_map.get_all(expected, list(piece)), repeat(None))
        yield [(key, None, action) for key, action in compress(piece.items(), unexpected)]


def _short_pieces(entries: Mapping[Key, Action]) -> Iterator[tuple[list[Key], list[Action]]]:
    for piece in prefix_map.pieces(entries):
        keys, actions = list(piece), list(piece.values())
        for at in range(0, len(keys), _AT_ONCE):
            yield keys[at : at + _AT_ONCE], actions[at : at + _AT_ONCE]


def differences(expected: Entries, found: Entries) -> Iterator[tuple[Section, Difference]]:
    """For a thread."""
    shared = 0
    for section, ours in expected.items():
        shared += (theirs := found.get(section)) is not None
        if ours is not theirs and not (type(ours) is type(theirs) is dict and ours == theirs):
            yield from ((section, each) for some in compare(ours, theirs or {}) for each in some)
    for section, theirs in found.items() if shared < len(found) else ():
        if section not in expected:
            yield from ((section, (key, None, action)) for key, action in theirs.items())


def described(
    expected: Entries, found: Entries, show: Callable[[Action], str]
) -> list[EntryDifference]:
    """For a thread. It discards `found`."""
    listed = [
        EntryDifference(section, key, *(show(each) if each else "nothing" for each in actions))
        for section, (key, *actions) in differences(expected, found)
    ]
    heap.empty(found)
    return listed
