"""Stores the kernel's routes. Every change passes through `RoutingTables`, which records it."""

from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from types import MappingProxyType

from fibmirror.kernel import routeset
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.kernel.routeset import Routes, RouteSet
from fibmirror.kernel.table import (
    MANY_CHANGES,
    SETS_AT_ONCE,
    RouteSelector,
    RoutingTable,
    WritableTable,
)
from fibmirror.kernel.values import Family, Route

TableKey = tuple[Family, int]
Change = Callable[[Route], Route | None]
ChangedPrefixes = Mapping[TableKey, Collection[Prefix]]

_EMPTY = RoutingTable()


class RoutingTables:
    """All the tables that have routes, and the prefixes that changed since `consume_changes`."""

    def __init__(self) -> None:
        self._tables: dict[TableKey, WritableTable] = {}
        self._changed: defaultdict[TableKey, PrefixQueue] = defaultdict(PrefixQueue)
        self._consumed: list[ChangedPrefixes] | None = None
        self._postponed: list[tuple[Family, Change, RouteSelector | None]] = []
        self._rewriting: Iterator[bool] | None = None  # the first of those
        # A rewrite may change a million prefixes, which a failover should not have to wait for.
        self.postpones = False

    @property
    def tables(self) -> Mapping[TableKey, RoutingTable]:
        """Reading it changes nothing, so it does not show the rewrites that are postponed."""
        return MappingProxyType(self._tables)

    def table(self, key: TableKey) -> RoutingTable:
        """One of `tables`, or an empty one."""
        return self._tables.get(key, _EMPTY)

    @property
    def changed(self) -> ChangedPrefixes:
        return MappingProxyType(self._changed)

    @property
    def has_postponed(self) -> bool:
        return bool(self._postponed)

    def catch_up(self) -> None:
        """Does the postponed rewrites. The methods that return or change routes do so first."""
        while self._postponed:
            self.catch_up_some()

    def catch_up_some(self) -> None:
        """Does a short step of that. Between two steps a table may be read, and is partly old."""
        self._rewriting = self._rewriting or self._rewrite(*self._postponed[0])
        if not next(self._rewriting, False):
            self._rewriting = None
            del self._postponed[0]

    def sweep(self, key: TableKey, most: int) -> None:
        """Does some of what a large rewrite has put off. It changes nothing that can be read."""
        if key in self._tables:
            self._tables[key].sweep(most)

    def get(self, key: TableKey, prefix: Prefix) -> Routes:
        self.catch_up()
        found = self.table(key).get(prefix)
        return found.routes if found else ()

    def distinct(self, family: Family, via: RouteSelector | None = None) -> Iterator[Route]:
        """The route values in use, once for each set that has them."""
        self.catch_up()
        tables = (table for key, table in self._tables.items() if key[0] is family)
        found = (route for each in tables for sets in each.route_sets(via) for route in sets.routes)
        return filter(via.selects, found) if via else found

    def put(self, key: TableKey, prefix: Prefix, routes: Routes) -> None:
        self.assign(key, prefix, RouteSet.of(routes))

    def assign(self, key: TableKey, prefix: Prefix, routes: RouteSet | None) -> None:
        """Replaces all of a prefix's routes."""
        if self._postponed:
            self.catch_up()
        new = routes if routes and routes.routes else None
        old = self.setdefault(key, prefix, new) if new else self.table(key).get(prefix)
        if old and old is not new:
            table = self._tables[key]
            table.update(prefix, old, new)
            self._changed[key].append(prefix)
            if not (new or table):
                del self._tables[key]

    def setdefault(self, key: TableKey, prefix: Prefix, routes: RouteSet) -> RouteSet | None:
        """Gives a new prefix its routes. If it is not new, only returns those that it has."""
        if self._postponed:
            self.catch_up()
        table = self._tables.get(key)
        if table is None:
            table = self._tables[key] = WritableTable()
        elif old := table.get(prefix):
            return old
        table.insert(prefix, routes)
        self._changed[key].append(prefix)
        return None

    def insert_all(
        self, key: TableKey, prefixes: Sequence[Prefix], sets: Sequence[RouteSet]
    ) -> bool:
        """Gives each prefix its set. Does nothing, and returns False, unless all are new."""
        self.catch_up()
        table = self._tables.get(key) or WritableTable()
        if not (prefixes and table.insert_all(prefixes, sets)):
            return False
        self._tables[key] = table
        self._changed[key].extend(prefixes)
        return True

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
        old = self.table(key).get(prefix) or RouteSet()
        place = routeset.ranked_with(old.routes, like)
        self.assign(key, prefix, old.spliced(place, change(old.routes[place])))

    def rewrite(self, family: Family, change: Change, via: RouteSelector | None = None) -> None:
        """Changes or removes routes by their value: all, or those that `via` selects.

        It asks once for all the prefixes of a set, and visits only the prefixes that change.
        """
        self._postponed.append((family, change, via))
        if not self.postpones:
            self.catch_up()

    def _rewrite(self, family: Family, change: Change, via: RouteSelector | None) -> Iterator[bool]:
        def outcome(route: Route) -> Route | None:
            return change(route) if via is None or via.selects(route) else route

        for key, table in [each for each in self._tables.items() if each[0][0] is family]:
            outcomes: dict[RouteSet, RouteSet | None] = {}
            for done, old in enumerate(table.route_sets(via), 1):
                if (new := tuple(filter(None, map(outcome, old.routes)))) != old.routes:
                    outcomes[old] = RouteSet.of(new) if new else None
                if not done % SETS_AT_ONCE:
                    yield True
            done = 0
            for piece in table.update_sets(outcomes) if outcomes else ():
                if piece:
                    self._changed[key].extend(piece)
                done += len(piece) + MANY_CHANGES // SETS_AT_ONCE if piece else MANY_CHANGES
                if done >= MANY_CHANGES:
                    done = 0
                    yield True
            if not table:
                del self._tables[key]

    def consume_changes(self) -> None:
        if self._consumed is not None and self._changed:
            self._consumed.append(dict(self._changed))
        self._changed.clear()

    @contextmanager
    def recording(self, consumed: list[ChangedPrefixes]) -> Iterator[None]:
        """Appends to the list the changes that are consumed during the block."""
        self._consumed = consumed
        try:
            yield
        finally:
            self._consumed = None

    def mark_all_changed(self) -> None:
        for key, table in self._tables.items():
            table.enqueue_all(self._changed[key])

    def exchange(
        self, key: TableKey, other: "RoutingTables", *differing: Collection[Prefix]
    ) -> None:
        """Swaps a table with the other store's. `differing` must cover all in which they differ."""
        self.catch_up()
        mine, theirs = self._tables.pop(key, None), other._tables.pop(key, None)
        for store, table in ((self, theirs), (other, mine)):
            if table:
                store._tables[key] = table
        self._changed[key].extend_by_each(differing)
        if not self._changed[key]:
            del self._changed[key]

    def become(self, other: "RoutingTables") -> None:
        """Takes the other's tables, and leaves it the old ones."""
        self.catch_up()
        for key in self._tables.keys() | other._tables.keys():
            old, new, differing = self.table(key), other._tables.get(key), PrefixQueue()
            if old:
                differing.extend(
                    [p for p, routes in old.items() if not new or new.get(p) is not routes]
                )
                differing.extend([p for p in new or () if p not in old])
            elif new:
                new.enqueue_all(differing)
            self.exchange(key, other, differing)

    def free(self) -> None:
        """For a thread. Freeing a million prefixes at once would keep the interpreter's lock."""
        while self._tables:
            self._tables.popitem()[1].free()
