"""The routing tables, and the prefixes in them that changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress

from fibmirror.kernel import routeset
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import Routes, RouteSet
from fibmirror.kernel.values import Family, Route

TableKey = tuple[Family, int]
RoutingTable = dict[Prefix, RouteSet]
Change = Callable[[Route], Route | None]


class RoutingTables:
    def __init__(self) -> None:
        self.tables: defaultdict[TableKey, RoutingTable] = defaultdict(dict)
        self.changed: defaultdict[TableKey, list[Prefix]] = defaultdict(list)
        self.consumed: list[dict[TableKey, list[Prefix]]] | None = None  # if a list, it is kept
        # A rewrite scans every prefix, which a failover should not have to wait for.
        self.postpones = False
        self.postponed: list[tuple[Family, Change]] = []

    def catch_up(self) -> None:
        """Does the postponed rewrites. The methods do so first; a reader of `tables` must too."""
        while self.postponed:
            self._rewrite(*self.postponed.pop(0))

    def get(self, key: TableKey, prefix: Prefix) -> Routes:
        self.catch_up()
        held = self.tables[key].get(prefix) if key in self.tables else None
        return held.routes if held else ()

    def put(self, key: TableKey, prefix: Prefix, routes: Routes) -> None:
        self.catch_up()
        self._hold(key, prefix, RouteSet.of(routes))

    def _hold(self, key: TableKey, prefix: Prefix, new: RouteSet) -> None:
        table = self.tables[key]
        if table.get(prefix) is (new if new.routes else None):
            return
        if new.routes:
            table[prefix] = new
        else:
            del table[prefix]
        self.changed[key].append(prefix)

    def add(
        self, key: TableKey, prefix: Prefix, route: Route, flags: int = routeset.NLM_F_APPEND
    ) -> None:
        self.edit(key, prefix, route, lambda rivals: routeset.added(key[0], rivals, route, flags))

    def remove(self, key: TableKey, prefix: Prefix, route: Route) -> None:
        self.edit(key, prefix, route, lambda rivals: routeset.removed(key[0], rivals, route))

    def edit(
        self, key: TableKey, prefix: Prefix, like: Route, change: Callable[[Routes], Routes]
    ) -> None:
        """Changes a prefix's routes of one rank, and visits none of its others."""
        self.catch_up()
        held = self.tables[key].get(prefix) or RouteSet()
        place = routeset.ranked_with(held.routes, like)
        self._hold(key, prefix, held.spliced(place, change(held.routes[place])))

    def distinct(self, family: Family) -> Iterator[Route]:
        """Every route value in use, without its repeats inside a table."""
        self.catch_up()
        for key, table in self.tables.items():
            if key[0] is family:
                for held in set(table.values()):
                    yield from held.routes

    def rewrite(self, family: Family, change: Change) -> None:
        """Changes or removes routes by their value, asking once for all the prefixes of a set."""
        self.postponed.append((family, change))
        if not self.postpones:
            self.catch_up()

    def _rewrite(self, family: Family, change: Change) -> None:
        for key, table in self.tables.items():
            if key[0] is not family:
                continue
            outcomes = {
                held: routes
                for held in set(table.values())
                if (routes := tuple(filter(None, map(change, held.routes)))) != held.routes
            }
            if not outcomes:
                continue
            sets = {old: RouteSet.of(new) if new else None for old, new in outcomes.items()}
            prefixes = list(compress(table, map(sets.__contains__, table.values())))
            for prefix in prefixes:
                if new_set := sets[table[prefix]]:
                    table[prefix] = new_set
                else:
                    del table[prefix]
            self.changed[key] += prefixes

    def consume_changes(self) -> None:
        if self.consumed is not None and self.changed:
            self.consumed.append(dict(self.changed))
        self.changed.clear()

    def mark_all_changed(self) -> None:
        self.changed.update((key, list(table)) for key, table in self.tables.items() if table)

    def become(self, other: "RoutingTables") -> None:
        """Takes over the other's dictionaries."""
        self.catch_up()
        for key in self.tables.keys() | other.tables.keys():
            old, new = self.tables[key], other.tables[key]
            if not old:
                self.changed[key] += new
            elif old != new:
                self.changed[key] += [p for p, held in new.items() if old.get(p) is not held]
                self.changed[key] += old.keys() - new.keys()
            if new:
                self.tables[key] = new
            else:
                del self.tables[key]
