"""Makes up tables at random, and walks probes through them by a plain model of the pipeline."""

from collections import Counter
from itertools import product

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import actions as a
from fibmirror.pipeline import tables as t
from fibmirror.pipeline.declaration import REFERENCES, InterfaceKey, RuleKey
from fibmirror.pipeline.reasons import Reason

V6 = Family.IPV6
BITS = 4
PORTS, VIEWS, OTHERS = (1, 2, 3), (1, 2), (2, 3)
PUNT = "punt"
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
