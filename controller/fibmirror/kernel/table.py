"""One routing table, which maps each prefix to an interned `RouteSet`.

A full table has few distinct sets. So its indexes lead from a link or a nexthop object to sets,
and from a set to its prefixes.
"""

from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from itertools import chain, islice, repeat
from typing import NamedTuple

from fibmirror.kernel.indexes import PrefixBag, PrefixOrder
from fibmirror.kernel.moving_routes import MovingRoutes
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.values import Route
from fibmirror.process import heap

# About 4 ms of work.
_SORTED_AT_ONCE = 2000
# A set with more routes is searched, not indexed. fe80::/64 has one for each link, and to index
# them all again whenever one changes would take quadratic time.
_MOST_ROUTES_INDEXED = 16
# A prefix's first route is alone only until its second is read, so unused sets are kept a while.
_UNUSED_SETS_KEPT = 256
# With more changes than these, it is quicker to go by the sets in use.
MANY_CHANGES = 4096
_MOST_TOMBSTONES = 80_000
SETS_AT_ONCE = 256


class RouteSelector(NamedTuple):
    """Selects the routes with an inline hop on one of `links`, or that name one of `nexthops`."""

    links: Collection[int] = ()
    nexthops: Collection[int] = ()

    def selects(self, route: Route) -> bool:
        return route.nexthop in self.nexthops or any(hop.link in self.links for hop in route.hops)


class RoutingTable(Mapping[Prefix, RouteSet]):
    """One table, for reading. Ask the store for it again after any pause: it may be replaced."""

    def __init__(self) -> None:
        self._routes: PrefixMap[RouteSet] | MovingRoutes = PrefixMap()
        self._order = PrefixOrder()
        self._prefixes: dict[RouteSet, PrefixBag] = {}
        self._by_link: defaultdict[int, set[RouteSet]] = defaultdict(set)
        self._by_nexthop: defaultdict[int, set[RouteSet]] = defaultdict(set)
        self._unindexed: set[RouteSet] = set()

    def __getitem__(self, prefix: Prefix) -> RouteSet:
        return self._routes[prefix]

    def get(self, prefix: Prefix, default: None = None) -> RouteSet | None:  # type: ignore[override]
        found: RouteSet | None = self._routes.get(prefix)
        return found

    def get_all(self, prefixes: Sequence[Prefix]) -> list[RouteSet | None]:
        return self._routes.get_all(prefixes)

    def pieces(self) -> Iterator[dict[Prefix, RouteSet]]:
        """Copies of its parts. A thread may take them while the table changes."""
        return self._routes.pieces()

    def __bool__(self) -> bool:
        return bool(self._routes)

    def __contains__(self, prefix: object) -> bool:
        return prefix in self._routes

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._routes)

    def __len__(self) -> int:
        return len(self._routes)

    def keys(self) -> KeysView[Prefix]:
        return self._routes.keys()

    def values(self) -> ValuesView[RouteSet]:
        return self._routes.values()

    def items(self) -> ItemsView[Prefix, RouteSet]:
        return self._routes.items()

    def sort_some(self) -> bool:
        """Does a few milliseconds of the sorting that `walk` needs. True if none is left."""
        return self._order.sort_some(_SORTED_AT_ONCE)

    def walk(
        self, *, after: Prefix | None = None, within: Prefix | None = None, limit: int | None = None
    ) -> list[Prefix]:
        """Prefixes by address and then by length. `within` counts as inside itself.

        It first sorts what changed since the last walk, which the first time is the whole table.
        On the event loop, call `sort_some` until it is done, and yield in between.
        """
        return self._order.walk(after, within, limit)

    def route_sets(
        self, via: RouteSelector | None = None, *, limit: int | None = None
    ) -> list[RouteSet]:
        """The distinct sets in use: all, or those with a route that `via` selects."""
        candidates = self._prefixes if via is None else self._selected_by(via)
        return list(islice(filter(self._prefixes.__getitem__, candidates), limit))

    def _selected_by(self, via: RouteSelector) -> set[RouteSet]:
        found = {each for each in self._unindexed if any(map(via.selects, each.routes))}
        for index, numbers in ((self._by_link, via.links), (self._by_nexthop, via.nexthops)):
            found.update(*filter(None, map(index.get, numbers)))
        return found

    def count(self, routes: RouteSet) -> int:
        """How many prefixes have exactly these routes."""
        return len(self._prefixes.get(routes, ()))

    def prefixes_with(self, routes: RouteSet) -> Iterator[Prefix]:
        """Those that have exactly these routes, in no order."""
        return iter(self._prefixes.get(routes, ()))

    def sets_among(self, prefixes: Collection[Prefix]) -> Collection[RouteSet]:
        """At least the distinct sets that these prefixes have."""
        if self._are_many(prefixes):
            return self.route_sets()
        return set(filter(None, self.get_all(list(prefixes))))

    def narrowed(
        self,
        changed: Collection[Prefix],
        known: Iterable[Prefix],
        test: Callable[[RouteSet], object],
    ) -> list[Prefix]:
        """What to decide on again, to keep a record of the few prefixes whose routes pass a test.

        That is those that changed, or if they are many, those that are `known` or that pass now.
        """
        if not self._are_many(changed):
            return list(changed)
        passing = map(self.prefixes_with, filter(test, self.route_sets()))
        return list(dict.fromkeys(chain(known, *passing)))

    def _are_many(self, prefixes: Collection[Prefix]) -> bool:
        return len(prefixes) > max(MANY_CHANGES, len(self._prefixes))

    def prefixes_via(self, via: RouteSelector) -> Iterator[Prefix]:
        """Those that have a route that `via` selects, in no order."""
        return chain.from_iterable(map(self.prefixes_with, self.route_sets(via)))


class WritableTable(RoutingTable):
    """For `RoutingTables` alone, which records each change."""

    def __init__(self) -> None:
        super().__init__()
        self._maybe_unused: set[RouteSet] = set()

    def insert(self, prefix: Prefix, routes: RouteSet) -> None:
        self._routes[prefix] = routes
        self._order.add(prefix)
        users = self._prefixes.get(routes)
        (self._index(routes) if users is None else users).add(prefix)

    def insert_all(self, prefixes: Sequence[Prefix], sets: Sequence[RouteSet]) -> bool:
        if not self._routes.add_all(prefixes, sets):
            return False
        self._order.add_all(prefixes)
        users = self._prefixes
        for routes in (distinct := set(sets)).difference(users):
            self._index(routes)
        if len(distinct) == 1:
            users[sets[0]].add_all(prefixes)
        else:
            PrefixBag.add_each(list(map(users.__getitem__, sets)), prefixes)
        return True

    def update(self, prefix: Prefix, old: RouteSet, new: RouteSet | None) -> None:
        if new:
            self._routes[prefix] = new
            users = self._prefixes.get(new)
            (self._index(new) if users is None else users).add(prefix)
        else:
            del self._routes[prefix]
            self._order.remove(prefix)
        users = self._prefixes[old]
        users.remove(prefix)
        if old not in self._maybe_unused and not users:
            self._retire(old)

    def update_sets(self, outcomes: Mapping[RouteSet, RouteSet | None]) -> Iterator[list[Prefix]]:
        """Gives all the prefixes of each set another, or removes them.

        Each short step yields some of those prefixes. Nothing else may change it until the last.
        """
        successors = {old: new for old, new in outcomes.items() if new}
        lazily = sum(map(self.count, successors)) > MANY_CHANGES
        lazily = lazily and outcomes.keys().isdisjoint(successors.values())
        moved: list[list[Prefix]] = []
        removed: list[PrefixBag] = []
        bags = []
        for old in outcomes:
            bags.append(self._unindex(old))
            if not len(bags) % SETS_AT_ONCE:
                yield []
        for bag, new in zip(bags, outcomes.values(), strict=True):
            if not new:
                removed.append(bag)
                continue
            if (users := self._prefixes.get(new)) is None:
                self._index(new)
                self._prefixes[new] = bag
            for piece in bag.pieces():
                moved.append(piece)
                if users is not None:
                    users.add_all(piece)
                if not lazily:
                    self._routes.set_all(piece, repeat(new))
                yield piece
        if lazily:
            if not isinstance(self._routes, MovingRoutes):
                self._routes = MovingRoutes(self._routes)
            self._routes.move(successors, moved)
        yield from self._remove(removed)

    def _remove(self, bags: list[PrefixBag]) -> Iterator[list[Prefix]]:
        count = sum(map(len, bags))
        # When a link takes most of the table with it, it is quicker to enter the rest again.
        most = 4 * count > 3 * len(self._routes)
        reorders = count > 0 and (most or count > _MOST_TOMBSTONES)
        for bag in bags:
            for piece in bag.pieces():
                if not most:
                    self._routes.pop_all(piece)
                if not reorders:
                    self._order.remove_all(piece)
                yield piece
            if len(bag) > MANY_CHANGES:
                heap.call_later(bag.free)
        if most:
            # A thread may be comparing the table with a dump, and must never miss one of the rest.
            rest = PrefixMap[RouteSet]()
            for routes, users in self._prefixes.items():
                for piece in users.pieces():
                    rest.set_all(piece, repeat(routes))
                    yield []
            self._routes = rest
        if reorders:
            order = PrefixOrder()
            for shard in self._routes.shards:
                order.add_all(shard)
                yield []
            self._order, order = order, self._order
            heap.call_later(order.free)

    def sweep(self, most: int) -> None:
        if isinstance(self._routes, MovingRoutes) and self._routes.sweep(most):
            self._routes = self._routes.stored

    def enqueue_all(self, queue: PrefixQueue) -> None:
        queue.extend_by_each(self._routes.shards)

    def free(self) -> None:
        self._order.free()
        while self._prefixes:
            self._prefixes.popitem()[1].free()
        self._routes = PrefixMap()

    def _retire(self, routes: RouteSet) -> None:
        if routes in self._unindexed:
            self._unindex(routes)
            return
        self._maybe_unused.add(routes)
        if len(self._maybe_unused) > _UNUSED_SETS_KEPT:
            for each in [each for each in self._maybe_unused if not self._prefixes[each]]:
                self._unindex(each)
            self._maybe_unused.clear()

    def _index(self, routes: RouteSet) -> PrefixBag:
        if len(routes.routes) > _MOST_ROUTES_INDEXED:
            self._unindexed.add(routes)
        else:
            for index, number in self._index_keys(routes):
                index[number].add(routes)
        users = self._prefixes[routes] = PrefixBag()
        return users

    def _unindex(self, routes: RouteSet) -> PrefixBag:
        if routes in self._unindexed:
            self._unindexed.remove(routes)
        else:
            for index, number in self._index_keys(routes):
                index[number].discard(routes)
                if not index[number]:
                    del index[number]
        self._maybe_unused.discard(routes)
        return self._prefixes.pop(routes)

    def _index_keys(self, routes: RouteSet) -> Iterator[tuple[dict[int, set[RouteSet]], int]]:
        for route in routes.routes:
            if route.nexthop:
                yield self._by_nexthop, route.nexthop
            for hop in route.hops:
                yield self._by_link, hop.link
