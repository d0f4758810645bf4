"""The route store and its indexes, against a plain dictionary."""

import gc
import weakref
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.table import MANY_CHANGES, RouteSelector
from fibmirror.kernel.tables import RoutingTables
from fibmirror.kernel.values import Family, Hop, Route

KEYS = (Family.IPV4, 254), (Family.IPV4, 7), (Family.IPV6, 254)
MAIN = KEYS[0]
NUMBERS = range(1, 7)


def uses(route, links, nexthops):
    return route.nexthop in nexthops or bool({hop.link for hop in route.hops} & links)


class Play:
    """Makes the same random changes to a store and to dictionaries."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.store = RoutingTables()
        self.plain = {key: {} for key in KEYS}

    def prefix(self, key):
        size = key[0].size
        address = bytes([self.random.choice((0, 10, 255)), self.random.randrange(256)])
        length = self.random.choice((0, 1, 8, 10, 12, 14, 16, 16, 8 * size))
        return prefix.make(address.ljust(size, self.random.choice((b"\0", b"\xff"))), length)

    def routes(self):
        def route(metric):
            if self.random.random() < 0.5:
                return Route(nexthop=self.random.choice(NUMBERS), metric=metric)
            return Route(hops=tuple(map(Hop, self.some(NUMBERS) or [1])), metric=metric)

        return tuple(map(route, range(self.random.choice((1, 1, 1, 2, 4)))))

    def some(self, among):
        return set(self.random.sample(among, self.random.randrange(3)))

    def put(self, key):
        for _ in range(self.random.randrange(40)):
            place, routes = self.prefix(key), self.routes()
            self.plain[key][place] = routes
            self.store.put(key, place, routes)

    def delete(self, key):
        share = self.random.choice((0.02, 0.1, 0.6))
        for place in [each for each in self.plain[key] if self.random.random() < share]:
            del self.plain[key][place]
            self.store.put(key, place, ())

    def insert_all(self, key):
        places = [self.prefix(key) for _ in range(self.random.randint(1, 60))]
        if self.random.random() < 0.8:
            places = [each for each in dict.fromkeys(places) if each not in self.plain[key]]
        few = [self.routes() for _ in range(self.random.randint(1, 3))]
        values = self.random.choices(few, k=len(places))
        are_new = 0 < len(places) == len(set(places) - self.plain[key].keys())
        assert self.store.insert_all(key, places, list(map(RouteSet.of, values))) == are_new
        if are_new:
            self.plain[key].update(zip(places, values, strict=True))

    def rewrite(self, key):
        links, nexthops = self.some(NUMBERS), self.some(NUMBERS)
        change = self.random.choice(
            (lambda _: None, lambda route: replace(route, hops=(), nexthop=route.nexthop % 6 + 1))
        )
        self.store.rewrite(key[0], change, RouteSelector(links, nexthops))
        for table in (table for each, table in self.plain.items() if each[0] is key[0]):
            for place, routes in list(table.items()):
                changed = (change(r) if uses(r, links, nexthops) else r for r in routes)
                table[place] = tuple(filter(None, changed))
                if not table[place]:
                    del table[place]

    def become(self, key):
        other = RoutingTables()
        self.plain[key] = {p: r for p, r in self.plain[key].items() if self.random.random() < 0.9}
        self.plain[key][self.prefix(key)] = self.routes()
        for each, table in self.plain.items():
            for place, routes in table.items():
                other.put(each, place, routes)
        self.store.become(other)
        other.free()

    def sort_some(self, key):
        self.store.table(key).sort_some()

    def walk(self, key):
        after, within = (self.random.choice((None, self.prefix(key))) for _ in range(2))
        limit = self.random.choice((None, 1, 20))
        expected = [
            each
            for each in sorted(self.plain[key])
            if (after is None or each > after) and (within is None or prefix.covers(within, each))
        ]
        found = self.store.table(key).walk(after=after, within=within, limit=limit)
        assert found == expected[:limit]

    def check(self, key, before):
        table, plain = self.store.table(key), self.plain[key]
        assert {place: each.routes for place, each in table.items()} == plain
        assert (key in self.store.tables) == bool(plain)
        differing = {each for each in before | plain if before.get(each) != plain.get(each)}
        assert differing <= set(self.store.changed.get(key, ()))
        assert {each.routes for each in table.route_sets()} == set(plain.values())
        assert sum(map(table.count, table.route_sets())) == len(plain)
        links, nexthops = self.some(NUMBERS), self.some(NUMBERS)
        assert sorted(table.prefixes_via(RouteSelector(links, nexthops))) == sorted(
            place
            for place, routes in plain.items()
            if any(uses(r, links, nexthops) for r in routes)
        )


@pytest.mark.parametrize("seed", range(12))
def test_the_store_agrees_with_a_dictionary_after_every_change(seed, monkeypatch):
    monkeypatch.setattr("fibmirror.kernel.table._SORTED_AT_ONCE", 25)
    monkeypatch.setattr("fibmirror.kernel.table._MOST_ROUTES_INDEXED", 3)
    monkeypatch.setattr("fibmirror.kernel.table._UNUSED_SETS_KEPT", 4)
    monkeypatch.setattr("fibmirror.kernel.table.MANY_CHANGES", 4096 * (seed % 2))
    monkeypatch.setattr("fibmirror.kernel.tables.MANY_CHANGES", 4096 * (seed % 2))
    play = Play(seed)
    steps = play.put, play.delete, play.insert_all, play.rewrite, play.become
    # In some runs the order is seldom asked for, so that many changes wait for it.
    steps, weights = (*steps, play.sort_some, play.walk), (6, 4, 6, 1, 0.2, seed % 3, seed % 4 * 2)
    for step in play.random.choices(steps, weights, k=150):
        before = {key: dict(table) for key, table in play.plain.items()}
        step(play.random.choice(KEYS))
        play.store.sweep(KEYS[seed % len(KEYS)], 2)
        for key in KEYS:
            play.check(key, before[key])
        play.store.consume_changes()
    for key in KEYS:
        assert play.store.table(key).walk() == sorted(play.plain[key])


def host(n):
    return prefix.host(n.to_bytes(4, "big"))


def test_a_rewrite_asks_only_about_the_routes_that_it_selects():
    store, asked = RoutingTables(), []
    for n in range(1000):
        store.put(MAIN, host(n), (Route(nexthop=1 + n // 10),))
    store.consume_changes()
    store.rewrite(Family.IPV4, asked.append, RouteSelector(nexthops={3}))
    assert asked == [Route(nexthop=3)]
    assert sorted(store.changed[MAIN]) == list(map(host, range(20, 30)))


def test_sorting_comes_in_bounded_steps_and_is_not_repeated(monkeypatch):
    monkeypatch.setattr("fibmirror.kernel.table._SORTED_AT_ONCE", 100)
    store = RoutingTables()
    for n in Random(1).sample(range(1000), 1000):
        store.put(MAIN, host(n), (Route(),))
    assert [store.table(MAIN).sort_some() for _ in range(10)] == [False] * 9 + [True]
    store.put(MAIN, host(5), ())
    assert store.table(MAIN).sort_some()
    assert store.table(MAIN).walk(after=host(3), limit=2) == [host(4), host(6)]


class Counted(bytes):
    alive = 0

    def __init__(self, _):
        Counted.alive += 1

    def __del__(self):
        Counted.alive -= 1


@pytest.mark.parametrize("walked", [False, True])
def test_endless_churn_leaves_neither_prefixes_nor_sets_behind(walked):
    store, sets = RoutingTables(), weakref.WeakSet()
    for n in range(10_000):
        sets.add(routes := RouteSet.of((Route(nexthop=n if n % 2 else 1),)))
        store.assign(MAIN, Counted(host(n)), routes)
        if n >= 100:
            store.assign(MAIN, host(n - 100), None)
        if walked and n == 200:
            store.table(MAIN).walk()
        store.consume_changes()
    gc.collect()
    assert len(store.table(MAIN)) == 100
    assert Counted.alive < 200
    assert len(sets) < 400


@pytest.mark.parametrize("lost", [{1}, {1, 2}, {1, 2, 3, 4}])
def test_a_large_removal_goes_in_short_steps(monkeypatch, lost):
    monkeypatch.setattr("fibmirror.kernel.table._MOST_TOMBSTONES", 10_000)
    store, keys = RoutingTables(), [prefix.host(n.to_bytes(4, "big")) for n in range(30_000)]
    sets = [RouteSet.of((Route(nexthop=n),)) for n in range(1, 6)] * 6000
    assert store.insert_all(MAIN, keys, sets)
    store.consume_changes()
    store.postpones = True
    store.rewrite(Family.IPV4, lambda _: None, RouteSelector(nexthops=lost))
    sizes = [0]
    while store.has_postponed:
        store.catch_up_some()
        sizes.append(len(store.changed[MAIN]))
    assert max(after - before for before, after in pairwise(sizes)) <= 2 * MANY_CHANGES
    left = [key for key, each in zip(keys, sets, strict=True) if each.routes[0].nexthop not in lost]
    assert store.table(MAIN).walk() == sorted(store.table(MAIN)) == left
    assert set(store.changed[MAIN]) == set(keys) - set(left)
