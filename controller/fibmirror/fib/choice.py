"""Choosing among the routes of one prefix. A recipe's value here is its route entry's action."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from fibmirror import prefix
from fibmirror.fib import screens
from fibmirror.fib.graph import Build, Recipe
from fibmirror.fib.nexthops import Path, is_dead
from fibmirror.kernel.routeset import Routes, RouteSet, rank
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, Family, Hop, Route, RouteType
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Stop, Throw, UseNexthop, UseSubtree
from fibmirror.pipeline.reasons import Reason
from fibmirror.prefix import Prefix

ROUTE_TOPIC = "route"
_ANY_SOURCE = prefix.everything(16)
_STOPS = {
    RouteType.BLACKHOLE: Reason.BLACKHOLE,
    RouteType.UNREACHABLE: Reason.UNREACHABLE,
    RouteType.PROHIBIT: Reason.PROHIBIT,
}


def choose(build: Build, family: Family, routes: Sequence[Route], is_short: bool) -> Action | None:
    """The action of the first usable route. None if Linux would go on to a shorter prefix."""
    for _, tied in groupby(routes, key=rank):
        usable = [route for route in tied if _usable(build, family, route)]
        if not usable:
            continue
        if family is Family.IPV6:
            best = max(route.preference for route in usable)
            usable = [route for route in usable if route.preference == best]
            # rt6_score_route breaks a tie by the link that the packet came in on.
            if len(usable) > 1 and not all(route.type.for_this_host for route in usable):
                return Stop(Reason.UNSUPPORTED_ROUTE)
        return _action(build, family, usable[0], is_short)
    return None


def _usable(build: Build, family: Family, route: Route) -> bool:
    if route.expired:
        return False
    if route.type is not RouteType.UNICAST or not route.hops:
        return True
    # An address on a link that is down gets its IPv6 route all the same, and Linux does pick it.
    links = [build.read(build.state.links, hop.link) for hop in route.hops]
    if not any(link and link.up for link in links):
        return True
    return not all(is_dead(build, family, hop) for hop in route.hops)


def _action(build: Build, family: Family, route: Route, is_short: bool) -> Action:
    if route.lapsed:
        return Stop(Reason.SYNCING)
    if route.tos or route.unsupported or route.type is RouteType.OTHER:
        return Stop(Reason.UNSUPPORTED_ROUTE)
    if route.type.for_this_host:
        return Stop(Reason.LOCAL)
    if route.type is RouteType.THROW:
        return Throw()
    # Whether suppress_prefixlength applies to a blackhole depends on the family.
    if is_short and (route.type is RouteType.BLACKHOLE or _on_blackhole(build, route.nexthop)):
        return Stop(Reason.UNSUPPORTED_RULE)
    if route.type in _STOPS:
        return Stop(_STOPS[route.type])
    hops = tuple(Hop(h.link, h.gateway, h.encapsulation, h.weight) for h in route.hops)
    return UseNexthop(build.refer(Path(family, route.nexthop, hops, route.mtu)), is_short)


def _on_blackhole(build: Build, number: int) -> bool:
    found = build.read(build.state.nexthops, number)
    if found is None:
        return False
    return found.blackhole or any(_on_blackhole(build, member) for member, _ in found.members)


@dataclass(frozen=True)
class Choice(Recipe):
    """Shared by all the prefixes of a table that have the same routes."""

    family: Family
    table: int
    routes: RouteSet
    is_short: bool

    def build(self, build: Build) -> Action | None:
        action = choose(build, self.family, self.routes.routes, self.is_short)
        # After a dead pick fib6_backtrack sees plain routes that source routes otherwise hide.
        if not action and self.family is Family.IPV6:
            sourced = build.read(build.derived.has_sources, self.table)
            return Stop(Reason.LINK_DOWN) if sourced else None
        return action


@dataclass(frozen=True)
class OwnRoute(Choice):
    """A prefix that leads to this host, or that is never forwarded whatever its routes say."""

    destination: Prefix

    def build(self, build: Build) -> Action | None:
        screens.screen_own_route(build, self.family, self.table, self.destination)
        if self.table == LOCAL_TABLE or screens.is_screened(self.destination):
            return None
        return super().build(build)


@dataclass(frozen=True)
class Subtree(Recipe):
    """The source routes of an IPv6 prefix, with those that Linux would back off to."""

    pool = tables.Pool.SUBTREE
    table: int
    destination: Prefix

    def build(self, build: Build) -> Action:
        index = build.read(build.derived.rule_indexes, Family.IPV6)
        threshold = index.thresholds.get(self.table, -1) if index else -1
        sources = tables.MAIN_SOURCES if self.table == MAIN_TABLE else tables.OTHER_SOURCES
        taken: set[Prefix] = set()
        for destination in prefix.enclosing(self.destination):
            build.topics.add((ROUTE_TOPIC, (self.table, destination)))
            held = build.state.routes.get((Family.IPV6, self.table), destination)
            unhidden = {
                source: routes
                for source, routes in _by_source(held, destination).items()
                if taken.isdisjoint(prefix.enclosing(source))
            }
            for source, routes in unhidden.items():
                action = choose(build, Family.IPV6, routes, destination[-1] <= threshold)
                build.put(sources, build.id, source, action or Stop(Reason.LINK_DOWN))
            taken.update(unhidden)
            if _ANY_SOURCE in taken:
                break
        return UseSubtree(build.id)


def _by_source(routes: Routes, destination: Prefix) -> dict[Prefix, list[Route]]:
    found = defaultdict(list)
    for route in routes:
        found[route.source or _ANY_SOURCE].append(route)
    # A source route hides the plain route of its own prefix, except at ::/0.
    if len(found) > 1 and destination[-1]:
        found.pop(_ANY_SOURCE, None)
    return found
