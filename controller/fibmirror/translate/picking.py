"""Picks among a prefix's routes as Linux does, and says what the data plane is to do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import Routes, rank
from fibmirror.kernel.values import PROTOCOL_KERNEL, SCOPE_HOST, Family, Route, RouteType
from fibmirror.pipeline.actions import Stop, Throw
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import hops
from fibmirror.translate.graph import Build
from fibmirror.translate.hops import ResolvedHop
from fibmirror.translate.nexthops import Path

ANY_SOURCE = prefix.everything(16)
_STOPS = {
    RouteType.BLACKHOLE: Reason.BLACKHOLE,
    RouteType.UNREACHABLE: Reason.UNREACHABLE,
    RouteType.PROHIBIT: Reason.PROHIBIT,
}

Pick = Path | Stop | Throw


def pick(build: Build, family: Family, routes: Sequence[Route], is_short: bool) -> Pick | None:
    """For the first usable route. None if Linux would go on to a shorter prefix."""

    def alive() -> Iterator[Route]:
        return (route for route in routes if not route.expired)

    best = _best(family, (route for route in alive() if _usable(build, family, route)))
    if not isinstance(best, Route):
        return best
    if refusal := _refusal(build, best, is_short):
        return refusal
    # The first two make one path whichever of them is in use, so a failure changes no route.
    first = _best(family, alive())
    second = _best(family, (route for route in alive() if route is not first))
    if (
        isinstance(first, Route)
        and isinstance(second, Route)
        and best in (first, second)
        and not _outlives_its_link(first)
        and not (_refusal(build, first, is_short) or _refusal(build, second, is_short))
    ):
        return Path(family, ResolvedHop.of(first), ResolvedHop.of(second))
    return Path(family, ResolvedHop.of(best))


def by_source(routes: Routes, destination: Prefix) -> dict[Prefix, list[Route]]:
    found = defaultdict(list)
    for route in routes:
        found[route.source or ANY_SOURCE].append(route)
    # A source route hides the plain route of its own prefix, except at ::/0.
    if len(found) > 1 and destination[-1]:
        found.pop(ANY_SOURCE, None)
    return found


def _best(family: Family, routes: Iterator[Route]) -> Route | Stop | None:
    """Takes no more of the routes than it needs, since a prefix may have thousands."""
    first = next(routes, None)
    if first is None or family is Family.IPV4:
        return first
    tied = [first, *takewhile(lambda route: rank(route) == rank(first), routes)]
    preference = max(route.preference for route in tied)
    tied = [route for route in tied if route.preference == preference]
    # rt6_score_route breaks a tie by the link that the packet came in on.
    if len(tied) > 1 and not all(route.type.for_this_host for route in tied):
        return Stop(Reason.UNSUPPORTED_ROUTE)
    return tied[0]


def _outlives_its_link(route: Route) -> bool:
    return route.protocol == PROTOCOL_KERNEL or route.scope == SCOPE_HOST


def _usable(build: Build, family: Family, route: Route) -> bool:
    if route.type is not RouteType.UNICAST or not route.hops:
        return True
    # An address on a link that is down gets its IPv6 route all the same, and Linux does pick it.
    links = [build.read(build.state.links, hop.link) for hop in route.hops]
    if not any(link and link.up for link in links):
        return True
    return not all(hops.is_dead(build, family, hop) for hop in route.hops)


def _refusal(build: Build, route: Route, is_short: bool) -> Stop | Throw | None:
    """None for a route that leads to its hops."""
    if route.overdue:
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
    return Stop(_STOPS[route.type]) if route.type in _STOPS else None


def _on_blackhole(build: Build, number: int) -> bool:
    return any(member.blackhole for member, _ in hops.objects(build, number).values())
