"""Orders the changes to a longest-prefix table that is under traffic.

An address has an old longest match and a new one, and must meet no third. So a prefix is written
after those inside it, and only then are prefixes deleted, each before those inside it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from operator import not_
from typing import Any, cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap, in_order, select
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section, Table
from fibmirror.process import pacing


def end(prefix: Prefix) -> bytes:
    """The prefixes inside this one are those that sort from itself up to this."""
    spare = 8 * len(prefix) - prefix[-1]
    return (int.from_bytes(prefix, "big") | (1 << spare) - 1).to_bytes(len(prefix), "big")


def waves(changes: Changes) -> list[Changes]:
    """Batches to write in turn, each of them in any order."""
    writes: list[Changes] = []
    deletions: list[Changes] = []
    for section, entries in changes.items():
        written: dict[Key, Action | None] = entries
        deleted: dict[Key, Action | None] = {}
        if not all(entries.values()):
            written, deleted = select(entries, bool), select(entries, not_)
        for batches, part in ((writes, written), (deletions, deleted)):
            for depth, wave in enumerate(_innermost_first(section[0], part)):
                if depth == len(batches):
                    batches.append({})
                batches[depth][section] = wave
    return writes + deletions[::-1]


def _innermost_first(
    table: Table, entries: dict[Key, Action | None]
) -> Iterator[dict[Key, Action | None]]:
    if len(entries) < 2 or not table.address_bytes:
        yield from filter(None, (entries,))
        return
    if isinstance(cast(object, entries), PrefixMap):
        yield from _longest_first(cast(Mapping[Prefix, Action | None], entries))
        return
    bits, number = 8 * table.address_bytes + 8, int.from_bytes
    keys, entries = sorted(cast(dict[Prefix, object], entries)), entries.copy()
    while keys:
        # In sorted order, a prefix that holds any other holds the next one.
        pairs = zip(keys, pairwise([number(key, "big") for key in keys]), strict=False)
        keys = [key for key, (own, after) in pairs if not (own ^ after) >> bits - key[-1]]
        inner, entries = entries, {key: entries.pop(key) for key in keys}
        yield inner


def _longest_first(entries: Mapping[Prefix, Action | None]) -> Iterator[dict[Key, Action | None]]:
    """More waves than are needed, but without a sort that is one long call."""
    by_length: defaultdict[int, PrefixMap[Action | None]] = defaultdict(PrefixMap)
    for key, action in entries.items():
        by_length[key[-1]][key] = action
    return (cast(Any, by_length[length]) for length in sorted(by_length, reverse=True))


def portions(changes: Changes, installed: Entries, free: int) -> Iterator[Changes]:
    """Splits one table's changes so that those which free entries make room for the rest.

    Prefixes that overlap stay together, so one portion may still need more room than there is.
    """
    costed = []
    for section, entries in changes.items():
        present = installed.get(section, {})
        for family in _overlapping(entries):
            added = sum(key not in present for key in family)
            growth = added - sum(new is None for new in family.values())
            costed.append((growth, added, section, family))
    costed = pacing.in_order(costed, lambda each: (each[0] >= 0, each[0] > 0, each[1]))

    portion: dict[Section, dict[Key, Action | None]] = {}
    peak = net = 0
    costed.reverse()
    while costed:  # which frees them one by one
        growth, added, section, family = costed.pop()
        if portion and peak + added > free:
            yield portion
            portion, free, peak, net = {}, free - net, 0, 0
        portion.setdefault(section, {}).update(family)
        peak, net = peak + added, net + growth
    yield portion


def _overlapping(entries: dict[Key, Action | None]) -> Iterator[dict[Key, Action | None]]:
    family: dict[Key, Action | None] = {}
    limit = b""
    for key in in_order(entries):
        if key > limit:
            yield from filter(None, (family,))
            family, limit = {}, end(key)
        family[key] = entries[key]
    yield family
