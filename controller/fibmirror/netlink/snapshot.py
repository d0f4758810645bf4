"""Corrects the live state by a fresh dump.

It is done in one step, so that no event is applied to half of it. Only the places where the two may
differ are visited on the event loop, and a table with very many changes is taken whole.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from operator import is_not, not_
from typing import Any

from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.kernel.routeset import RouteSet, rank
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.tables import ChangedPrefixes, RoutingTables, TableKey
from fibmirror.netlink.gaps import Gaps, Places
from fibmirror.netlink.reader import Reader
from fibmirror.process import heap


@dataclass
class DumpedState:
    reader: Reader
    inconsistency: str = ""  # why it may be wrong, other than by gaps
    # Where the two states may differ by more than additions.
    differing: Places = field(default_factory=dict)
    # Where it has all the live state's routes, and more.
    additions: dict[TableKey, PrefixQueue] = field(default_factory=dict)
    # The neighbours that differed when the two were compared.
    neighbours: list[tuple[int, bytes]] | None = None
    # The live state's changes that have been translated since the two were compared.
    translated: list[ChangedPrefixes] = field(default_factory=list)

    @property
    def exact(self) -> bool:
        return not (self.inconsistency or self.reader.shifted)

    @property
    def state(self) -> KernelState:
        return self.reader.state

    def compare(self, live: RoutingTables) -> None:
        """For a thread, before the replay. `live` may change meanwhile, by events to be replayed.

        A prefix that is equal now, and that the replay leaves alone, is then still equal.
        """
        fresh, adds = self.state.routes, cache(_only_adds)
        for key in {*live.tables, *fresh.tables}:
            old, new = live.table(key), fresh.table(key)
            others = self.differing[key] = set()
            additions = self.additions[key] = PrefixQueue()
            for piece in new.pieces():
                olds = old.get_all(prefixes := list(piece))
                rows = zip(prefixes, piece.values(), olds, strict=True)
                added = []
                for prefix, now, before in compress(rows, map(is_not, piece.values(), olds)):
                    if adds(now, before):
                        added.append(prefix)
                    else:
                        others.add(prefix)
                additions.extend(added)
            for piece in old.pieces():
                others.update(compress(piece, map(not_, new.get_all(list(piece)))))

    def compare_neighbours(self, live: KernelState) -> None:
        """As `compare`."""
        fresh, old = self.state.neighbours, dict(live.neighbours)
        self.neighbours = [key for key, each in fresh.items() if old.pop(key, None) != each]
        self.neighbours += old

    def _differing_neighbours(self, live: KernelState) -> set[Any]:
        fresh = self.state.neighbours
        if self.neighbours is None:
            return fresh.keys() | live.neighbours.keys()
        return {*self.neighbours, *(key for name, key in self.state.changed if name == fresh.name)}

    def correct(self, live: KernelState, gaps: Gaps, many: float = math.inf) -> tuple[int, bool]:
        """Returns how many things were wrong, and whether routes that it lacks were kept.

        A table with over `many` differences is exchanged for the dump's, and those are not counted.
        """
        live.routes.catch_up()
        fresh = self.state.routes
        exchanged = {
            key
            for key, added in self.additions.items()
            if len(added) + len(self.differing[key]) > many
        }
        for key in self.additions.keys() - exchanged:
            self.differing[key].update(self.additions[key])
        for key, prefixes in fresh.changed.items():
            self.differing.setdefault(key, set()).update(prefixes)
        kept = gaps.unconfirmed(self._possibly_skipped(live.routes))
        wrong = _wrong_objects(live, self.state)
        for at in self._differing_neighbours(live):
            # A neighbour's freshness changes without an event.
            before, now = live.neighbours.get(at), self.state.neighbours.get(at)
            wrong += (before.mac if before else b"") != (now.mac if now else b"")
            live.neighbours.put(at, now)
        lost_links = [link for link in live.links.values() if link.index not in self.state.links]
        for mine, theirs in zip(live.dumped_stores(), self.state.dumped_stores(), strict=True):
            if mine is not live.neighbours:
                mine.become(theirs)
        for key, differing in self.differing.items():
            if key in exchanged:
                for prefix in kept.get(key, ()):
                    fresh.assign(key, prefix, live.routes.table(key)[prefix])
                since = (each.get(key, ()) for each in self.translated)
                live.routes.exchange(key, fresh, differing, self.additions[key], *since)
                continue
            for prefix in differing - kept.get(key, set()):
                if (new := fresh.table(key).get(prefix)) is not live.routes.table(key).get(prefix):
                    # A deadline is read a little differently each time.
                    wrong += not (new and any(route.deadline for route in new.routes))
                    live.routes.assign(key, prefix, new)
        for vrf in (link for link in lost_links if link.vrf_table):
            live.orphan_sids(vrf)
        return wrong, any(kept.values())

    def _possibly_skipped(self, live: RoutingTables) -> Places:
        fresh, lacks = self.state.routes, cache(_lacks)
        return {
            key: {p for p in differing if lacks(fresh.table(key).get(p), live.table(key).get(p))}
            for key, differing in self.differing.items()
            if self.inconsistency or key[0] in self.reader.shifted
        }

    def discard(self) -> None:
        """For a thread. Freeing a million prefixes at once would keep the interpreter's lock."""
        self.state.routes.free()
        self.additions.clear()
        heap.empty(self.state.neighbours)
        heap.trim()


def _only_adds(new: RouteSet, old: RouteSet | None) -> bool:
    return old is None or set(old.routes) < set(new.routes)


def _lacks(new: RouteSet | None, old: RouteSet | None) -> bool:
    """Whether a route has gone with no other in its place, whatever else has come."""
    if old is None or new is None:
        return old is not None
    return not Counter(map(rank, old.routes)) <= Counter(map(rank, new.routes))


def _wrong_objects(live: KernelState, fresh: KernelState) -> int:
    """Leaves out what changes without an event, such as settings."""

    def announced(state: KernelState) -> dict[object, object]:
        stores = state.links, state.nexthops, state.rules
        return {(x.name, k): v for x in stores for k, v in x.items()}

    mine, theirs = announced(live), announced(fresh)
    return sum(mine.get(key) != theirs.get(key) for key in mine.keys() | theirs.keys())
