"""Lists routes a page at a time, by the store's ordered walk and its indexes."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix, protocols
from fibmirror.kernel.encapsulation import EncapType
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.table import RouteSelector, RoutingTable
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import LOCAL_TABLE, Family, Route
from fibmirror.mirror.snapshot import KernelView, Snapshot, routes_of
from fibmirror.report import answers
from fibmirror.report.hops import describe_hop, link_name
from fibmirror.report.offload import OffloadState, offload_fields

_TESTED_AT_ONCE = 2048
# These count routes, hops and segments, since one route may have thousands of the others.
_SHOWN_AT_ONCE = 128
_MOST_IN_A_PAGE = 100_000
# With more matches than these, a walk fills a page about as soon as an index would.
_MOST_SETS_INDEXED, _MOST_PREFIXES_INDEXED = 512, 8192
# These allow about twice the steps that a table needs if it stands still.
_SPARE_SORT_STEPS, _PREFIXES_FOR_A_SORT_STEP = 16, 1000


@dataclass(frozen=True)
class RouteFilter:
    table: int | None = None  # None for all but the local table
    family: Family | None = None
    within: Prefix | None = None
    dev: str | None = None
    protocol: str | None = None
    encapsulation: EncapType | None = None
    offloaded: bool | None = None
    reason: str | None = None

    @property
    def tests_routes(self) -> bool:
        return bool(self.dev or self.protocol or self.encapsulation)

    def takes_table(self, key: TableKey) -> bool:
        families = self.family, Family.of(self.within[:-1]) if self.within else None
        right = key[1] == self.table if self.table else key[1] != LOCAL_TABLE
        return right and all(family in (None, key[0]) for family in families)

    def takes_route(self, state: KernelView, route: Route) -> bool:
        hops, kind = state.hops_of(route), self.encapsulation
        return (
            self.protocol in (None, protocols.name(route.protocol))
            and (not self.dev or any(link_name(state, hop.link) == self.dev for hop in hops))
            and (not kind or any(hop.encap_type is kind for hop in hops))
        )


async def page(
    snapshot: Snapshot, wanted: RouteFilter, after: str | None, limit: int
) -> answers.Page[answers.Route]:
    """In the order of table, family and prefix. The routes of one prefix stay together."""
    state, offload = snapshot.kernel, OffloadState(snapshot)
    start = _cursor(after) if after else (0, 0, b"")
    items: list[answers.Route] = []
    parts = paused_at = 0
    keys = filter(wanted.takes_table, state.routes.tables)
    for number, family in sorted((number, family) for family, number in keys):
        if (number, family) < start[:2]:
            continue
        key, last = (family, number), start[2] if (number, family) == start[:2] else None
        test = _test(state, offload, key, wanted)
        found = await _first_prefixes(state, key, wanted, test, last or None, limit)
        for destination in found:
            for route in routes_of(state, key, destination):
                if wanted.takes_route(state, route):
                    items.append(_describe(state, offload, key, destination, route))
                    parts += 1 + sum(1 + len(hop.get("segments", ())) for hop in items[-1]["hops"])
                if parts >= paused_at + _SHOWN_AT_ONCE:
                    paused_at = parts
                    await asyncio.sleep(0)
            if parts >= _MOST_IN_A_PAGE:
                return {"items": items, "next": f"{number},{prefix.show(destination)}"}
        if not (limit := limit - len(found)):
            return {"items": items, "next": f"{number},{prefix.show(found[-1])}"}
    return {"items": items, "next": None}


def _cursor(text: str) -> tuple[int, int, Prefix]:
    table, _, shown = text.partition(",")
    try:
        last = prefix.parse(shown)
        return int(table), Family.of(last[:-1]), last
    except ValueError:
        raise FibmirrorError(f"after={text!r} is not the `next` of a page of routes") from None


def _test(
    state: KernelView, offload: OffloadState, key: TableKey, wanted: RouteFilter
) -> Callable[[Prefix], bool] | None:
    by_route = wanted.tests_routes
    by_offload = wanted.offloaded is not None or bool(wanted.reason)

    @cache
    def takes_set(routes: RouteSet | None) -> bool:
        return routes is not None and any(wanted.takes_route(state, each) for each in routes.routes)

    def test(destination: Prefix) -> bool:
        if by_route and not takes_set(state.routes.table(key).get(destination)):
            return False
        if not by_offload:
            return True
        if reason := offload.route(key, destination):
            return not wanted.offloaded and wanted.reason in (None, reason.label)
        return bool(wanted.offloaded) and not wanted.reason

    return test if by_route or by_offload else None


async def _first_prefixes(
    state: KernelView,
    key: TableKey,
    wanted: RouteFilter,
    test: Callable[[Prefix], bool] | None,
    after: Prefix | None,
    limit: int,
) -> list[Prefix]:
    """The first prefixes beyond `after` that pass, in order."""
    found: list[Prefix] = []
    indexed = _indexed(state, state.routes.table(key), wanted, after)
    while len(found) < limit:
        if indexed is None:
            table = await _sorted_table(state, key)
            some = table.walk(after=after, within=wanted.within, limit=_TESTED_AT_ONCE)
        else:
            some, indexed = indexed[:_TESTED_AT_ONCE], indexed[_TESTED_AT_ONCE:]
        found += islice(filter(test, some), limit - len(found))
        await asyncio.sleep(0)
        if len(some) < _TESTED_AT_ONCE:
            break
        after = some[-1]
    return found


async def _sorted_table(state: KernelView, key: TableKey) -> RoutingTable:
    """Sorts in short steps. What a table that outruns them has left is sorted by the walk."""
    for _ in range(_SPARE_SORT_STEPS + len(state.routes.table(key)) // _PREFIXES_FOR_A_SORT_STEP):
        if state.routes.table(key).sort_some():
            break
        await asyncio.sleep(0)
    return state.routes.table(key)


def _indexed(
    state: KernelView, table: RoutingTable, wanted: RouteFilter, after: Prefix | None
) -> list[Prefix] | None:
    """The prefixes whose routes match, in order, if the indexes give them in one short step."""
    if not wanted.tests_routes or len(table) <= _TESTED_AT_ONCE:
        return None
    via = _via(state, wanted.dev) if wanted.dev else None
    sets = table.route_sets(via, limit=_MOST_SETS_INDEXED + 1)
    if len(sets) > _MOST_SETS_INDEXED:
        return None
    sets = [each for each in sets if any(wanted.takes_route(state, r) for r in each.routes)]
    if sum(map(table.count, sets)) > _MOST_PREFIXES_INDEXED:
        return None
    found = sorted(chain.from_iterable(map(table.prefixes_with, sets)))
    if within := wanted.within:
        found = found[bisect_left(found, within) : bisect_right(found, prefix.last_host(within))]
    return found[bisect_right(found, after) :] if after else found


def _via(state: KernelView, dev: str) -> RouteSelector:
    links = {link.index for link in state.links.values() if link.name == dev}
    nexthops = state.nexthops.items()
    direct = {number for number, each in nexthops if each.hop and each.hop.link in links}
    groups = {number for number, each in nexthops if any(n in direct for n, _ in each.members)}
    return RouteSelector(links, direct | groups)


def _describe(
    state: KernelView, offload: OffloadState, key: TableKey, destination: Prefix, route: Route
) -> answers.Route:
    return {
        "destination": prefix.show(destination),
        "source": prefix.show(route.source) if route.source else None,
        "table": key[1],
        "type": route.type.name.lower(),
        "protocol": protocols.name(route.protocol),
        "metric": route.metric,
        "nexthop": route.nexthop or None,
        "hops": [describe_hop(state, hop) for hop in state.hops_of(route)],
        **offload_fields(offload.route(key, destination)),
    }
