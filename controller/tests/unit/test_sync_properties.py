"""Sync against a plain model of the pipeline, which is checked after every single entry.

The tables are made up at random, and change in place far more than a translation's do.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from itertools import product

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import actions as a
from fibmirror.pipeline import tables as t
from fibmirror.pipeline.declaration import REFERENCES, InterfaceKey, RuleKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer

V6 = Family.IPV6
BITS = 4
PORTS, VIEWS, OTHERS = (1, 2, 3), (1, 2), (2, 3)
PUNT = "punt"
LONG = pytest.mark.long
ADDRESSES = [bytes([n << 8 - BITS]) + bytes(15) for n in range(1 << BITS)]
AROUND = {x: [prefix.make(x, length) for length in range(BITS, -1, -1)] for x in ADDRESSES}
PROBES = list(product(PORTS, ADDRESSES, (ADDRESSES[0], ADDRESSES[-1])))
HALVES = [prefix.make(bytes([n, 0]), 1) for n in (0, 128)]
ADMISSION = InterfaceKey(0, t.ETHER_TYPES[V6], 0)
MAIN, OTHER, RULES = t.MAIN_ROUTES[V6], t.OTHER_ROUTES[V6], t.RULES[V6]
SCREEN, NEIGHBOURS = t.DESTINATION_SCREEN[V6], t.NEIGHBOURS[V6]
USED = (
    *(t.INTERFACES, t.LOCAL_SIDS, SCREEN, RULES, MAIN, OTHER, t.MAIN_SOURCES, t.OTHER_SOURCES),
    *(t.POLICIES, t.NEXTHOPS, t.BUCKETS, NEIGHBOURS, t.ADJACENCIES, t.TUNNELS, t.SEGMENT_LISTS),
)


class Walk:
    """One packet's way through the entries."""

    def __init__(self, entries, probe):
        self.entries, (self.port, self.to, self.source) = entries, probe
        self.sid = None
        self.fate = self._fate()

    def _get(self, table, scope, key=()):
        return self.entries.get((table, scope), {}).get(key)

    def _longest(self, table, scope, address):
        section = self.entries.get((table, scope), ())
        for each in AROUND[address]:
            if each in section:
                return section[each]
        return None

    def _fate(self):
        search = self._get(t.INTERFACES, self.port, ADMISSION)
        if not isinstance(search, a.Routed) or self._longest(SCREEN, 0, self.to):
            return PUNT
        view = search.view
        found = self._longest(t.LOCAL_SIDS, t.sid_scope(view, t.Shape.IPV6), self.to)
        if isinstance(found, a.Stop):
            return PUNT
        if isinstance(found, a.Endpoint):
            search, view, self.sid = found, 0, found.sid
        rules = self.entries.get((RULES, search.rule_set), {})
        matching = [key for key in rules if key.destination in AROUND[self.to]]
        if matching:
            search = rules[max(matching, key=lambda key: key.priority)]
        route = self._route(search)
        if isinstance(route, a.Stop):
            return "drop" if route.reason.drops else PUNT
        tunnel = None
        if policy := self._get(t.POLICIES, route.nexthop, t.id_key(view)):
            route = policy.members[0][0]
            if isinstance(route, a.Stop):
                return PUNT
            tunnel = self._get(t.TUNNELS, route.tunnel), self._get(t.SEGMENT_LISTS, route.tunnel)
        hop = self._hop(route.nexthop)
        return (self.sid, tunnel, hop) if hop else PUNT

    def _route(self, search):
        turns = [
            (OTHER, search.other_table, t.OTHER_SOURCES),
            (MAIN, search.main_table, t.MAIN_SOURCES),
        ]
        for routes, scope, sources in turns[:: -1 if search.order else 1]:
            found = self._longest(routes, scope, self.to)
            if isinstance(found, a.UseSubtree):
                found = self._longest(sources, found.subtree, self.source)
            if isinstance(found, a.UseNexthop | a.Stop):
                return found
        return a.Stop(search.fallback)

    def _hop(self, number):
        flow = bool(self.source[0])
        group = self._get(t.NEXTHOPS, number)
        hop = group.members[-flow][0] if group else self._get(t.BUCKETS, number, HALVES[flow])
        if isinstance(hop, a.Connected):
            hop = self._get(NEIGHBOURS, hop.interface, prefix.host(self.to))
        if isinstance(hop, a.Via | a.UseAdjacency):
            found = self._get(t.ADJACENCIES, hop.adjacency)
            return found if isinstance(found, a.Forward) else None
        return None


def fates(entries):
    return [Walk(entries, probe).fate for probe in PROBES]


class World:
    """What is wanted. An id has entries for just as long as something refers to it."""

    def __init__(self, rng):
        self.rng, self.entries = rng, {}
        self._last = Counter()
        for port in PORTS:
            self._put(t.INTERFACES, port, ADMISSION, self._routed(port))
        self.change(60)

    def _put(self, table, scope, key, action):
        self.entries.setdefault((table, scope), {})[key] = action

    def _prefix(self):
        length = min(BITS, self.rng.randint(0, BITS + 2))
        return prefix.make(self.rng.choice(ADDRESSES), length)

    def _ids(self, *tables):
        return sorted({scope for table, scope in self.entries if table in tables})

    def _id(self, fill, *tables):
        """An id that is in use, or now and then a new one."""
        if (known := self._ids(*tables)) and self.rng.random() < 0.7:
            return self.rng.choice(known)
        self._last[tables[0].scope] += 1
        fill(number := self._last[tables[0].scope])
        return number

    def _fill_adjacency(self, number):
        forward = a.Forward(1, 1, 0, 0, self.rng.getrandbits(48))
        self._put(t.ADJACENCIES, number, (), self._often(forward, a.Stop(Reason.UNRESOLVED)))

    def _often(self, usual, *rare):
        return usual if self.rng.random() < 0.8 else self.rng.choice(rare)

    def _adjacency(self):
        return self._id(self._fill_adjacency, t.ADJACENCIES)

    def _fill_tunnel(self, number):
        self._put(t.TUNNELS, number, (), a.Insert(self.rng.getrandbits(32), 1))
        self._put(t.SEGMENT_LISTS, number, (), a.Segments(self.rng.getrandbits(32)))

    def _fill_nexthop(self, number):
        hops = [self._often(a.Via(self._adjacency(), 1500), a.Connected(1, 1500)) for _ in HALVES]
        underlay = self._ids(t.NEXTHOPS)
        for table in (t.NEXTHOPS, t.BUCKETS, t.POLICIES):
            self.entries.pop((table, number), None)
        kind = self._often(t.NEXTHOPS, t.BUCKETS, t.POLICIES)
        if kind is t.BUCKETS:
            self.entries[t.BUCKETS, number] = dict(zip(HALVES, hops, strict=True))
        elif kind is t.POLICIES and underlay:
            self._put(t.NEXTHOPS, number, (), a.Group.of({a.Stop(Reason.ENCAPSULATION): 1}))
            for view in VIEWS:
                push = a.Push(self._id(self._fill_tunnel, t.TUNNELS), self.rng.choice(underlay), 40)
                self._put(t.POLICIES, number, t.id_key(view), a.Group.of({push: 1}))
        else:
            self._put(t.NEXTHOPS, number, (), a.Group.of(dict.fromkeys(hops, 1)))

    def _route(self, sources=None):
        if sources and self.rng.random() < 0.15:
            return a.UseSubtree(self._id(lambda n: self._add_source(sources, n), sources))
        hop = a.UseNexthop(self._id(self._fill_nexthop, t.NEXTHOPS, t.BUCKETS))
        return self._often(hop, a.Throw(), a.Stop(Reason.UNREACHABLE), a.Stop(Reason.BLACKHOLE))

    def _add_source(self, table, number):
        for _ in range(2):
            source = prefix.make(self.rng.choice(PROBES[:2])[2], self.rng.randint(0, 2))
            self._put(table, number, source, self._route())

    def _search(self):
        order = self._often(a.Order.OTHER_FIRST, a.Order.MAIN_FIRST)
        return self._often(1, 0), self.rng.choice((0, *OTHERS)), order, Reason.NO_ROUTE

    def _fill_rules(self, number):
        anything = AROUND[ADDRESSES[0]][-1]
        old = self.entries.pop((RULES, number), {})
        new = [RuleKey(anything, self._prefix(), *[(0, 0)] * 4, n) for n in (1, 2)]
        for key in self._often(old, new) or new:
            self._put(RULES, number, key, a.Search(*self._search()))

    def _rule_set(self):
        return self._id(self._fill_rules, RULES) if self.rng.random() < 0.5 else 0

    def _routed(self, port):
        view = self.rng.choice(VIEWS)
        return a.Routed(*self._search(), port, 0, self._rule_set(), False, 0, view)

    def _refill(self, fill, *tables):
        if known := self._ids(*tables):
            fill(self.rng.choice(known))

    def _change_one(self, kind):
        rng = self.rng
        match kind:
            case 0 | 1 | 2 | 3:
                self._put(MAIN, 1, self._prefix(), self._route(t.MAIN_SOURCES))
            case 4 | 5:
                self._put(OTHER, rng.choice(OTHERS), self._prefix(), self._route(t.OTHER_SOURCES))
            case 6 | 7 | 8:
                loose = MAIN, MAIN, OTHER, rng.choice((SCREEN, t.LOCAL_SIDS, NEIGHBOURS))
                table = rng.choice(loose)
                for scope in self._ids(table):
                    entries = self.entries[table, scope]
                    if entries:
                        del entries[rng.choice(list(entries))]
            case 9:
                self._refill(self._fill_nexthop, t.NEXTHOPS, t.BUCKETS)
            case 10:
                self._refill(self._fill_adjacency, t.ADJACENCIES)
            case 11:
                port = rng.choice(PORTS)
                routed = self._often(self._routed(port), a.Stop(Reason.FIREWALL))
                self._put(t.INTERFACES, port, ADMISSION, routed)
            case 12:
                end = a.NextSegment(*self._search(), self._rule_set(), 0, rng.randint(1, 99), False)
                scope = t.sid_scope(rng.choice(VIEWS), t.Shape.IPV6)
                self._put(t.LOCAL_SIDS, scope, self._prefix(), rng.choice((end, a.Shadow())))
            case 13:
                key = prefix.host(rng.choice(ADDRESSES))
                self._put(NEIGHBOURS, 1, key, a.UseAdjacency(self._adjacency()))
            case 14:
                table = rng.choice((t.MAIN_SOURCES, t.OTHER_SOURCES))
                self._refill(lambda number: self._add_source(table, number), table)
            case 15:
                self._refill(
                    *rng.choice(((self._fill_rules, RULES), (self._fill_tunnel, t.TUNNELS)))
                )
            case 16 if len(self.entries.get((SCREEN, 0), ())) < 3:
                self._put(SCREEN, 0, AROUND[rng.choice(ADDRESSES)][0], a.Stop(Reason.LOCAL))
            case 17 if main := self.entries.get((MAIN, 1)):
                del main[rng.choice(list(main))]

    def change(self, count, kinds=range(17)):
        """Returns the changes."""
        before = copy(self.entries)
        for _ in range(count):
            self._change_one(self.rng.choice(kinds))
        return self._since(before)

    def crowd(self):
        """Gives most addresses a route of their own, by few actions, so that many can be merged."""
        before = copy(self.entries)
        for section in ((MAIN, 1), (OTHER, OTHERS[0])):
            routes = self.entries.setdefault(section, {})
            actions = [*list(routes.values())[:2], a.Stop(Reason.BLACKHOLE)]
            for address in self.rng.sample(ADDRESSES, 13):
                routes[AROUND[address][0]] = self.rng.choice(actions[:1] * 3 + actions)
        return self._since(before)

    def _since(self, before):
        self._collect()
        return {
            section: {k: new.get(k) for k in (*old, *new) if old.get(k) != new.get(k)}
            for section in (*before, *self.entries)
            for old, new in [(before.get(section, {}), self.entries.get(section, {}))]
        }

    def _collect(self):
        roots = t.INTERFACES, t.LOCAL_SIDS, SCREEN, MAIN, OTHER, NEIGHBOURS
        kept, reached = {}, [section for section in self.entries if section[0] in roots]
        while reached:
            section = reached.pop()
            if section in kept or not self.entries.get(section):
                continue
            kept[section] = self.entries[section]
            for action in kept[section].values():
                for part, _ in getattr(action, "members", [(action, 1)]):
                    for name, pool in REFERENCES.items():
                        if number := getattr(part, name, 0):
                            reached += [(each, number) for each in USED if each.scope is pool]
        self.entries = kept


def copy(entries):
    return {section: dict(each) for section, each in entries.items() if each}


class KilledError(Exception):
    pass


class Device:
    """Applies each batch in any order, and notes every fate that a probe has on the way."""

    routes_in_order = 0

    def __init__(self, rng, capacities):
        self.rng, self.capacities = rng, capacities
        self.entries, self.seen, self.life = {}, [], None

    def capacity(self, table):
        return self.capacities.get(table)

    async def write(self, changes, installed):
        assert installed == copy(self.entries)
        updates = [(s, key, new) for s, each in changes.items() for key, new in each.items()]
        are_new = all(s[0] is MAIN and k not in installed.get(s, ()) for s, k, _ in updates)
        if not (are_new and len(updates) <= self.routes_in_order):
            self.rng.shuffle(updates)
        for section, key, new in updates:
            if self.life == 0:
                raise KilledError
            self.life = self.life and self.life - 1
            entries = self.entries.setdefault(section, {})
            assert entries.get(key) != new
            if new:
                entries[key] = new
            else:
                del entries[key]
            used = sum(len(each) for at, each in self.entries.items() if at[0] is section[0])
            assert used <= self.capacities.get(section[0], used), section
            self.seen.append((t.describe(section, key), fates(self.entries)))

    def check(self, old, new, also=PUNT):
        for written, seen in self.seen:
            for probe, was, now, will in zip(PROBES, old, seen, new, strict=True):
                assert now in (also, was, will), f"{probe} after {written}"
        self.seen.clear()


def apply(sync, changes, **flags):
    old = fates(sync.device.entries)
    asyncio.run(sync.apply(changes, **flags))
    sync.device.check(old, fates(sync.device.entries))


def started(seed, limit=lambda rng, need: {}, compress=False):
    rng = random.Random(seed)
    world = World(rng)
    need = Counter()
    for (table, _), entries in world.entries.items():
        need[table] += len(entries)
    sync = Synchronizer(Device(rng, limit(rng, need)), compress=compress)
    apply(sync, copy(world.entries))
    return rng, world, sync


def some_tables_short(rng, need):
    return {table: int(need[table] * rng.uniform(0, 1.2)) for table in rng.sample(USED, 2)}


def routes_short(rng, need):
    return {MAIN: rng.randint(1, 14), OTHER: rng.randint(1, 20)}


def check_fit(sync, world):
    installed, room = sync.installed, sync.planner
    for probe in PROBES:
        wanted, found = Walk(world.entries, probe), Walk(installed, probe)
        # A SID's own route punts, which the made-up routes do not know.
        assert found.fate in (PUNT, wanted.fate) or (wanted.sid and not found.sid), probe
    left_out = Counter()
    for section, entries in world.entries.items():
        for key, action in entries.items():
            left_out[section[0]] += (out := room.is_left_out(section, key))
            assert out or installed[section][key] == action
    assert +left_out == +Counter({table: room.left_out(table) for table in USED})
    assert bool(room.warnings()) == any(left_out.values())
    assert sync.fitted(world.entries) == installed
    if not room.warnings():
        assert installed == world.entries


@pytest.mark.parametrize("seed", range(8))
def test_each_packet_follows_the_old_state_or_the_new_or_is_punted(seed):
    rng, world, sync = started(seed)
    for _ in range(25):
        kinds = rng.choice((range(17), range(9), (0, 6), rng.sample(range(17), 2)))
        apply(sync, world.change(rng.randint(1, 8), kinds))
        assert sync.installed == world.entries


@pytest.mark.parametrize("seed", range(4))
def test_changes_to_one_table_of_routes_punt_nothing_on_the_way(seed):
    _, world, sync = started(seed)
    for _ in range(15):
        old = fates(sync.installed)
        asyncio.run(sync.apply(world.change(8, (0, 17))))
        sync.device.check(old, fates(world.entries), also=None)


@pytest.mark.parametrize(("in_order", "is_one_write"), [(5, True), (4, False)])
def test_new_nested_routes_share_a_write_where_the_device_keeps_its_order(in_order, is_one_write):
    _, world, sync = started(0)
    apply(sync, {(MAIN, 1): dict.fromkeys(world.entries[MAIN, 1])})
    writes, write, device = [], sync.device.write, sync.device
    device.routes_in_order = in_order
    device.write = lambda changes, installed: writes.append(changes) or write(changes, installed)
    nested = AROUND[ADDRESSES[0]][::-1]
    for reasons in (Reason.BLACKHOLE, Reason.LOCAL), (Reason.LOCAL, Reason.BLACKHOLE):
        old = fates(device.entries)
        routes = {each: a.Stop(reasons[each[-1] % 2]) for each in nested}
        asyncio.run(sync.apply({(MAIN, 1): routes}))
        device.check(old, fates(device.entries), also=None)
    keys = [[*each[MAIN, 1]] for each in writes if each]
    one_by_one = [[each] for each in nested[::-1]]
    assert keys == [*([nested[::-1]] if is_one_write else one_by_one), *one_by_one]


@pytest.mark.parametrize("limit", [some_tables_short, routes_short])
@pytest.mark.parametrize("seed", range(10))
def test_what_does_not_fit_is_punted_and_moves_in_when_it_can(seed, limit):
    rng, world, sync = started(seed, limit)
    for _ in range(15):
        check_fit(sync, world)
        apply(sync, world.change(rng.randint(1, 6), rng.choice((range(17), range(9)))))


@pytest.mark.parametrize("limit", [lambda rng, need: {}, some_tables_short])
@pytest.mark.parametrize("seed", range(4))
def test_a_successor_finishes_whatever_a_killed_controller_left(seed, limit):
    rng, world, sync = started(seed, limit)
    device = sync.device
    for _ in range(6):
        old, changes = fates(device.entries), world.change(10)
        device.life = rng.randrange(12)
        try:
            asyncio.run(sync.apply(changes))
        except KilledError:
            device.seen.clear()
        device.life = None
        if not device.capacities:
            device.seen.append(("the kill", fates(device.entries)))
            device.check(old, fates(world.entries))
        device.seen.clear()
        if rng.random() < 0.3:
            world = World(rng)  # in which every id means something else
        sync = Synchronizer(device)
        sync.adopt(copy(device.entries), copy(world.entries))
        apply(sync, {})
        check_fit(sync, world)


@pytest.mark.parametrize("limit", [some_tables_short, routes_short])
@pytest.mark.parametrize("seed", range(4))
def test_what_is_held_while_routes_are_to_come_is_written_in_the_end(seed, limit):
    _, world, sync = started(seed, limit)
    for _ in range(5):
        for _ in range(3):
            asyncio.run(sync.apply(world.change(4), behind=True))
        asyncio.run(sync.apply({}))
        check_fit(sync, world)


def route_actions(entries, probe):
    sections = (MAIN, 1), *((OTHER, scope) for scope in OTHERS)
    return [Walk(entries, probe)._longest(*section, probe[1]) for section in sections]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=LONG) for n in range(2, 8))])
def test_compression_punts_on_the_way_only_packets_whose_routes_change(seed):
    _, world, sync = started(seed, compress=True)
    for step in range(10):
        before = copy(world.entries)
        # With an adjacency or both tables among the changes, some routes must punt first.
        changes = world.change(5, (0, 4, 10, 17)) if step % 5 else world.crowd()
        old, new = fates(before), fates(world.entries)
        asyncio.run(sync.apply(changes))
        for _, seen in sync.device.seen:
            for probe, was, now, will in zip(PROBES, old, seen, new, strict=True):
                if now not in (was, will):
                    assert now == PUNT
                    assert route_actions(before, probe) != route_actions(world.entries, probe)
        sync.device.seen.clear()
        assert fates(sync.installed) == new
    assert sync.used[MAIN] < len(world.entries[MAIN, 1])


@pytest.mark.parametrize("limit", [lambda rng, need: {}, some_tables_short, routes_short])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=LONG) for n in range(1, 12))])
def test_compressed_tables_keep_the_promise_through_backlogs_kills_and_shortages(seed, limit):
    rng, world, sync = started(seed, limit, compress=True)
    device = sync.device
    for step in range(12):
        apply(sync, world.change(rng.randint(1, 8)) if step % 4 else world.crowd())
        if step % 4 == 1:
            asyncio.run(sync.apply(world.change(4), behind=True))
            asyncio.run(sync.apply({}))
        elif step % 4 == 2:
            device.life = rng.randrange(6)
            with suppress(KilledError):
                asyncio.run(sync.apply(world.change(10)))
            device.life, sync = None, Synchronizer(device, compress=True)
            device.seen.clear()
            sync.adopt(copy(device.entries), copy(world.entries))
            apply(sync, {})
        device.seen.clear()
        assert sync.fitted(copy(world.entries)) == sync.installed
        for probe in PROBES:
            wanted, found = Walk(world.entries, probe), Walk(sync.installed, probe)
            if sync.planner.warnings():
                assert found.fate in (PUNT, wanted.fate) or (wanted.sid and not found.sid), probe
            else:
                assert found.fate == wanted.fate, probe
