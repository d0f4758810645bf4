"""Works out which packets that leave by their ingress link could draw a redirect from Linux.

Linux redirects only a source that it reaches without a gateway (__fib_validate_source,
ndisc_send_redirect). So the data plane gets the prefixes of such routes, from every table. That is
never fewer sources than Linux's own lookup would find.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import cast

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import Routes, RouteSet
from fibmirror.kernel.table import MANY_CHANGES, RouteSelector
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family, Hop, RouteType
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Forward, Stop
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps
from fibmirror.translate.config import Config
from fibmirror.translate.graph import Build, Graph, Recipe
from fibmirror.translate.placement import InterfaceId, place
from fibmirror.translate.screens import is_screened

# On a link with more routes that have no gateway, every source counts as on the link.
MAX_PREFIXES = 256
# More routes of one prefix are judged together, so that a change runs no Python for each.
_FEW_ROUTES = 8
_AT_ONCE = 500
_NO_SOURCE = prefix.host(bytes(Family.IPV4.size))  # a martian, which is never routed
_LINK_LOCAL = 0xFE80 >> 6

End = tuple[int, bytes]  # a hop's link and gateway


class DirectRoutes:
    """Keeps `Derived.direct`: for each link and family, the prefixes reached without a gateway."""

    def __init__(self, graph: Graph) -> None:
        self._state, self._store = graph.state, graph.derived.direct
        self._links: defaultdict[TableKey, dict[Prefix, set[int]]] = defaultdict(dict)
        self._objects: dict[int, set[int]] = {}
        self._seen: set[End] = set()  # so that a new address seldom needs a search

    def note_routes(self, key: TableKey, prefixes: Collection[Prefix]) -> Steps[None]:
        """Runs no Python for a route that has a gateway, since there may be a million."""
        known, table = self._links[key], self._state.routes.table(key)
        if len(known) <= MANY_CHANGES:
            prefixes = table.narrowed(prefixes, known, self._of_set)
        parts = pacing.portions(prefixes, _AT_ONCE)
        yield from pacing.for_each(parts, partial(self._note_some, key), 1)
        if not known:
            del self._links[key]

    def _note_some(self, key: TableKey, changed: list[Prefix]) -> None:
        known, table = self._links[key], self._state.routes.table(key)
        for each in known.keys() & changed if known else ():
            self._count(key[0], each, known.pop(each), -1)
        sets = table.get_all(changed)
        direct = {each: links for each in set(sets) if each and (links := self._of_set(each))}
        for each, routes in compress(
            zip(changed, sets, strict=True), map(direct.__contains__, sets) if direct else ()
        ):
            if routes and each not in known and not is_screened(each):
                known[each] = direct[routes]
                self._count(key[0], each, known[each], 1)

    def note_objects(self) -> Steps[None]:
        """Follows the changes that give routes a gateway, or take it, with no event for them."""
        state = self._state
        topics = state.changed
        numbers = [cast(int, each) for name, each in topics if name == state.nexthops.name]
        turned: set[int] = set()
        parts = pacing.portions(numbers, _AT_ONCE)
        yield from pacing.for_each(parts, lambda x: turned.update(filter(self._refresh, x)), 1)
        if turned:
            groups = [n for n, x in state.nexthops.items() if turned & dict(x.members).keys()]
            turned.update(filter(self._refresh, groups))
        own = {cast(End, each) for name, each in topics if name == state.own_addresses.name}
        own &= self._seen
        for key, table in state.routes.tables.items() if turned or own else ():
            sets = table.route_sets(RouteSelector({link for link, _ in own}))
            sets = [each for each in sets if own & _ends(each.routes)]
            sets += table.route_sets(RouteSelector(nexthops=turned))
            prefixes = [p for each in sets for p in table.prefixes_with(each)]
            yield from self.note_routes(key, prefixes)

    def _refresh(self, number: int) -> bool:
        objects = self._state.nexthops
        members = (number, *dict(objects[number].members)) if number in objects else ()
        hops = list(filter(None, (objects[each].hop for each in members if each in objects)))
        before = self._objects.pop(number, None)
        if not all(hop.gateway for hop in hops):
            self._objects[number] = {hop.link for hop in hops}
        return before != self._objects.get(number)

    def _of_set(self, routes: RouteSet) -> set[int]:
        if len(routes.routes) > _FEW_ROUTES:
            return self._of_routes(routes.routes)
        unicast = (route for route in routes.routes if route.type is RouteType.UNICAST)
        return {link for route in unicast for link in self._of_routes((route,))}

    def _of_routes(self, routes: Routes) -> set[int]:
        """Linux may judge by one hop whether a source is on the link of another.

        A gateway that is our own address is as none.
        """
        numbers = self._objects.keys() & map(attrgetter("nexthop"), routes)
        found = {link for number in numbers for link in self._objects[number]}
        self._seen |= (ends := _ends(routes))
        if b"" in map(itemgetter(1), ends) or self._state.own_addresses.keys() & ends:
            found.update(map(itemgetter(0), ends))
        return found

    def _count(self, family: Family, each: Prefix, links: set[int], change: int) -> None:
        for key in ((link, family) for link in links):
            # Not by `put`, which would compare the whole counter with itself.
            counts = self._store.get(key) or self._store.setdefault(key, Counter())
            counts[each] += change
            if not counts[each]:
                del counts[each]
            if not counts:
                del self._store[key]
            self._store.touch(key)


def _ends(routes: Routes) -> set[End]:
    hops = chain.from_iterable(map(attrgetter("hops"), routes))
    return set(map(attrgetter("link", "gateway"), hops))


@dataclass(frozen=True)
class OnLinkSources(Recipe):
    """IPv4 redirects a source on the ingress link, and IPv6 one on any link."""

    link: int
    family: Family

    def build(self, build: Build) -> None:
        direct = build.read(build.derived.direct, (self.link, self.family)) or Counter()
        if not direct or Feature.ONE_ARMED not in build.config.features:
            return
        sources = [prefix.everything(self.family.size)] if len(direct) > MAX_PREFIXES else direct
        scope = 0
        if self.family is Family.IPV4:
            if not (_is_on(build, self.link, "sends_redirects") and place(build, self.link)):
                return
            scope = build.refer(InterfaceId(self.link))
            if not _is_on(build, self.link, "shared_media"):
                sources = _overlaps(sources, _subnets(build, self.link))
        for each in sources:
            build.put(tables.ON_LINK[self.family], scope, each, Stop(Reason.SAME_LINK))


def limit(build: Build, forward: Forward, link: int, address: bytes) -> Forward:
    """Says for which packets alone Linux would name this neighbour, as a gateway, in a redirect."""
    found = _limit(build, link, address)
    if found is None:
        return forward
    if Family.of(address) is Family.IPV6:
        return replace(forward, gateway=int.from_bytes(address, "big"))
    netmask = (1 << 32) - (1 << 32 - found[-1])
    return replace(forward, subnet=int.from_bytes(found[:-1], "big"), netmask=netmask)


def needs_second_id(build: Build, link: int, address: bytes) -> bool:
    """A pipeline that cannot test the source can still turn IPv4 back where none is redirected."""
    if Feature.ONE_ARMED in build.config.features or Family.of(address) is Family.IPV6:
        return False
    return not _is_on(build, link, "sends_redirects")


def differ(build: Build, hops: list[Hop]) -> bool:
    """Whether a packet could draw a redirect at some of these gateways, and not at the others."""
    gateways = (hop for hop in hops if hop.gateway and len(hops) > 1)
    return len({_limit(build, hop.link, hop.gateway) for hop in gateways}) > 1


def only_destination(config: Config, address: bytes) -> int:
    """An adjacency's `gateway`: its IPv6 address, if no redirect for another could name that."""
    if len(address) == Family.IPV4.size or Feature.ONE_ARMED not in config.features:
        return 0
    # RFC 4861 §8.2: the target is a link-local address, or the destination itself.
    number = int.from_bytes(address, "big")
    return 0 if number >> 118 == _LINK_LOCAL else number


def goes_by_subnet(build: Build, link: int, family: Family) -> bool:
    """Whether a gateway on the link is named only to the sources in its own subnet."""
    tested = family is Family.IPV4 and Feature.ONE_ARMED in build.config.features
    return tested and not _is_on(build, link, "shared_media")


def _limit(build: Build, link: int, address: bytes) -> Prefix | None:
    """The IPv4 sources, or for IPv6 an empty value, if a gateway is not named to just anyone."""
    if Feature.ONE_ARMED not in build.config.features:
        return None
    if Family.of(address) is Family.IPV6:
        return b"" if only_destination(build.config, address) else None
    if not goes_by_subnet(build, link, Family.IPV4):
        return None
    # inet_addr_onlink: one of the link's subnets must hold both the source and the gateway.
    around = (each for each in _subnets(build, link) if prefix.covers(each, prefix.host(address)))
    return min(around, key=lambda each: each[-1], default=_NO_SOURCE)


def _is_on(build: Build, link: int, setting: str) -> bool:
    shared = build.read(build.state.settings, Family.IPV4)
    own = build.read(build.state.link_settings, (link, Family.IPV4))
    return any(getattr(each, setting) for each in (shared, own) if each)


def _subnets(build: Build, link: int) -> set[Prefix]:
    addresses = build.read(build.state.addresses, (link, Family.IPV4)) or ()
    return {prefix.make(each.peer or each.local, each.length) for each in addresses}


def _overlaps(some: Iterable[Prefix], others: set[Prefix]) -> list[Prefix]:
    pairs = (sorted((one, other), key=lambda each: each[-1]) for one in some for other in others)
    return [inner for outer, inner in pairs if prefix.covers(outer, inner)]
