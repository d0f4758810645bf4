"""Looks a destination up ahead of time, for the packets that the data plane looks up only once.

An answer holds for every packet that the caller describes. Where they could differ there is none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import Routes
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, Family, RouteType
from fibmirror.pipeline.actions import Order, Stop, Throw
from fibmirror.pipeline.declaration import RuleKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import exceptions, hops, picking, screens
from fibmirror.translate.graph import Build
from fibmirror.translate.nexthops import Path
from fibmirror.translate.picking import ANY_SOURCE, Pick
from fibmirror.translate.policy import CompiledRule, Jump, SearchPlan
from fibmirror.translate.routing import Routing, tests_only_addresses

_UNSURE = Stop(Reason.UNSUPPORTED_ROUTE)


@dataclass(frozen=True)
class Resolution:
    table: int
    route: Prefix
    path: Path


def resolve(
    build: Build,
    routing: Routing,
    destination: Prefix,
    source: bytes = b"",
    *,
    any_tables: bool = False,
) -> Resolution | None:
    """For the addresses of `destination` that no longer route or rule singles out.

    With no source, for any source. None unless they are all forwarded by one route. With
    `any_tables`, that may be in a table beyond the two that the data plane searches.
    """
    if screens.is_screened(destination):
        return None
    lookup = _Resolver(build, routing.family, destination, source)
    if any(lookup.matches(LOCAL_TABLE)):
        return None
    answers = {lookup.follow(plan) for plan in set(lookup.plans(routing))}
    found = answers.pop() if len(answers) == 1 else None
    return found or (lookup.walk(routing.steps) if any_tables else None)


def toward(
    build: Build, routing: Routing, address: bytes, source: bytes = b"", *, as_gateway: bool = True
) -> int:
    """The id of the nexthop that leads to an address, or 0."""
    path = path_toward(build, routing, address, source, as_gateway=as_gateway)
    return build.refer(path) if path else 0


def path_toward(
    build: Build, routing: Routing, address: bytes, source: bytes = b"", *, as_gateway: bool = True
) -> Path | None:
    """If the address is on a link, packets go to it `as_gateway`, or else to their destination."""
    found = resolve(build, routing, prefix.host(address), source, any_tables=True)
    if found is None or exceptions.covers(build, address):
        return None
    path = found.path
    both = filter(None, (path.primary, path.backup))
    if as_gateway and not all(hop.gateway for via in both for hop in hops.listed(build, via)):
        path = replace(path, neighbour=address)
    return path


def is_local(build: Build, address: bytes) -> bool:
    """Whether what Linux sends to an address, outside any VRF, stays in this host."""
    lookup = _Resolver(build, Family.of(address), prefix.host(address), b"")
    types = {route.type for _, routes in lookup.matches(LOCAL_TABLE) for route in routes}
    return types == {RouteType.LOCAL}


@lru_cache(maxsize=1024)
def _enclosing(destination: Prefix) -> tuple[Prefix, ...]:
    """Thousands of policies may share a few first segments."""
    return tuple(prefix.enclosing(destination))


class _Resolver:
    def __init__(self, build: Build, family: Family, destination: Prefix, source: bytes) -> None:
        self._build = build
        self._family = family
        self._destination = destination
        self._source = prefix.host(source) if source else prefix.everything(family.size)
        self._enclosing = _enclosing(destination)

    def plans(self, routing: Routing) -> Iterator[SearchPlan]:
        """Those that some of the packets may follow."""
        for match, plan in routing.outcomes:
            if self._some_match(match):
                yield plan
                if self._all_match(match):
                    return
        yield routing.default

    def _some_match(self, match: RuleKey) -> bool:
        sources = match.source, self._source
        some_source = prefix.covers(*sources) or prefix.covers(*reversed(sources))
        return some_source and prefix.covers(match.destination, self._destination)

    def _all_match(self, match: RuleKey) -> bool:
        """Given that some do."""
        return prefix.covers(match.source, self._source) and tests_only_addresses(match)

    def walk(self, steps: tuple[CompiledRule, ...]) -> Resolution | None:
        """Follows the rules one by one, for as long as all the packets go the same way."""
        position = 0
        while position < len(steps):
            match, effect = steps[position].match, steps[position].effect
            position += 1
            if match and not self._some_match(match):
                continue
            if isinstance(effect, Reason) or (match and not self._all_match(match)):
                return None
            if isinstance(effect, Jump):
                position = effect.position
            elif not isinstance(found := self._try(effect.table, effect.skip_short), Throw):
                return found
        return None

    def matches(self, table: int) -> Iterator[tuple[Prefix, Routes]]:
        key: TableKey = self._family, table
        self._build.topics.add(self._build.derived.nearby.watch(key, self._destination))
        found = self._build.state.routes.table(key)
        return ((each, found[each].routes) for each in filter(found.get, self._enclosing))

    def follow(self, plan: SearchPlan) -> Resolution | None:
        turns = [(plan.other, Order.OTHER_SKIP), (MAIN_TABLE * plan.main, Order.MAIN_SKIP)]
        if Order.MAIN_FIRST in plan.order:
            turns.reverse()
        for table, skip in turns:
            if table and not isinstance(found := self._try(table, skip in plan.order), Throw):
                return found
        return None

    def _try(self, table: int, skip_short: bool) -> Resolution | Throw | None:
        """A Throw if the lookup goes on to the next table."""
        index = self._build.read(self._build.derived.rule_indexes, self._family)
        route, found = self._search(table)
        if isinstance(found, Stop | Throw):
            return found if isinstance(found, Throw) else None
        if not (skip_short and index and route[-1] <= index.thresholds.get(table, -1)):
            return Resolution(table, route, found)
        # It may be a blackhole, which one family suppresses and the other not.
        selected = hops.select(self._build, self._family, found.active(self._build))
        return None if isinstance(selected, Stop) else Throw()

    def _search(self, table: int) -> tuple[Prefix, Pick]:
        build = self._build
        sourced = self._family is Family.IPV6 and build.read(build.derived.has_sources, table)
        for destination, routes in self.matches(table):
            by_source = picking.by_source(routes, destination)
            if by_source.keys() != {ANY_SOURCE} and not self._source[-1]:
                return destination, _UNSURE
            fitting = [s for s in by_source if s == ANY_SOURCE or prefix.covers(s, self._source)]
            if not fitting:
                continue
            chosen = by_source[max(fitting, key=lambda source: source[-1])]
            found = picking.pick(build, self._family, chosen, is_short=False)
            # After a dead pick fib6_backtrack sees plain routes that source routes otherwise hide.
            if found or sourced:
                return destination, found or _UNSURE
        return b"", Throw()
