"""Tracks which IPv6 prefixes have source routes, and what the prefixes inside each inherit.

Linux backs off to a shorter destination when no source fits. The data plane does not, so each
prefix with source routes holds a copy of those around it. The copies would grow with the product of
the two numbers, so a prefix with many sources passes on a few prefixes that cover them, as punts.
"""

from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import Routes
from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.kernel.table import RoutingTable

# The routes of a prefix changed; and, what the prefixes inside it inherit did.
OWN_TOPIC, INHERITED_TOPIC = "own routes", "inherited routes"
# A prefix's sources are copied into all the others while that makes this many entries at most.
_COPIES = 4096
_ALWAYS_COPIED = 8


class Summary(NamedTuple):
    covers: tuple[Prefix, ...]
    plain: Routes  # those with no source, where the source routes do not hide them


class Sources:
    def __init__(self, changed: set[Topic]) -> None:
        self.in_table: TrackedDict[int, bool] = TrackedDict("has_sources", changed)
        self.summaries: dict[tuple[int, Prefix], Summary] = {}
        self._changed = changed
        self._sourced: defaultdict[int, set[Prefix]] = defaultdict(set)

    def note(self, number: int, table: RoutingTable, changed: Collection[Prefix]) -> None:
        sourced = self._sourced[number]
        had_any, old_limit = bool(sourced), _limit(len(sourced))
        # Routes are ranked by source first, so the last one has a source if any has.
        if had_any or any(each.routes[-1].source for each in table.sets_among(changed)):
            sourced.difference_update(changed)
            sourced.update(p for p in changed if (x := table.get(p)) and x.routes[-1].source)
        self.in_table.put(number, bool(sourced) or None)
        if not (had_any or sourced):
            return
        limit, touched = _limit(len(sourced)), set(changed)
        self._changed.update((OWN_TOPIC, (number, each)) for each in touched)
        for each in touched if limit == old_limit else touched | sourced:
            place = number, each
            old = self.summaries.pop(place, None)
            new = _summary(each, table[each].routes, limit) if each in sourced else None
            if new:
                self.summaries[place] = new
            if new != old or (new is None and each in touched):
                self._changed.add((INHERITED_TOPIC, place))


def _limit(destinations: int) -> int:
    """It moves in powers of two, since each move translates many routes again."""
    return max(_ALWAYS_COPIED, _COPIES >> destinations.bit_length())


def _summary(destination: Prefix, routes: Routes, limit: int) -> Summary | None:
    sources = {route.source for route in routes if route.source}
    if len(sources) <= limit:
        return None
    plain = () if destination[-1] else tuple(route for route in routes if not route.source)
    return Summary(covers(sources, _ALWAYS_COPIED), plain)


def covers(prefixes: Collection[Prefix], most: int) -> tuple[Prefix, ...]:
    """Up to `most` prefixes that hold all of more than `most`, split at the widest gaps."""
    ordered = sorted(prefixes)
    shared = [_shared_bits(*pair) for pair in pairwise(ordered)]
    gap = sorted(shared)[most - 1]
    found = [ordered[0]]
    for following, bits in zip(ordered[1:], shared, strict=True):
        if bits < gap and not prefix.covers(found[-1], following):
            found.append(following)
        elif bits < found[-1][-1]:
            found[-1] = prefix.make(following[:-1], bits)
    return tuple(found)


def _shared_bits(one: Prefix, other: Prefix) -> int:
    differing = int.from_bytes(one[:-1], "big") ^ int.from_bytes(other[:-1], "big")
    return min(one[-1], other[-1], 8 * len(one[:-1]) - differing.bit_length())
