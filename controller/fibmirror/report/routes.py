"""Pages of routes. The tables have no order, so a page is picked from a scan, in short slices."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice

from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix, protocols
from fibmirror.kernel.encapsulation import EncapType
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.tables import RoutingTable, TableKey
from fibmirror.kernel.values import LOCAL_TABLE, Family, Route
from fibmirror.mirror.snapshot import KernelView, Snapshot
from fibmirror.report import answers
from fibmirror.report.hops import describe_hop, link_name
from fibmirror.report.offload import OffloadState, fate

_SCANNED_AT_ONCE = 2048
# These count routes, hops and segments, since one route may have thousands of the others.
_SHOWN_AT_ONCE = 128
_MOST_IN_A_PAGE = 100_000
_COPIES_TRIED = 3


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
        key, low = (family, number), start[2] if (number, family) == start[:2] else b""
        found = await _smallest(state, key, wanted, _test(state, offload, key, wanted), low, limit)
        for destination in found:
            held = state.routes.table(key).get(destination)
            for route in held.routes if held else ():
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
    by_route = bool(wanted.dev or wanted.protocol or wanted.encapsulation)
    by_fate = wanted.offloaded is not None or bool(wanted.reason)

    @cache
    def takes_set(held: RouteSet | None) -> bool:
        return held is not None and any(wanted.takes_route(state, each) for each in held.routes)

    def test(destination: Prefix) -> bool:
        if by_route and not takes_set(state.routes.table(key).get(destination)):
            return False
        if not by_fate:
            return True
        if reason := offload.route(key, destination):
            return not wanted.offloaded and wanted.reason in (None, reason.label)
        return bool(wanted.offloaded) and not wanted.reason

    return test if by_route or by_fate else None


async def _smallest(
    state: KernelView,
    key: TableKey,
    wanted: RouteFilter,
    test: Callable[[Prefix], bool] | None,
    low: bytes,
    limit: int,
) -> list[Prefix]:
    """The first prefixes above `low` that pass."""
    high = b"\xff" * 18
    if within := wanted.within:
        # Prefixes sort by address and then by length, so those inside one lie together.
        size, spare = len(within) - 1, 8 * (len(within) - 1) - within[-1]
        last = int.from_bytes(within[:-1], "big") | (1 << spare) - 1
        high = last.to_bytes(size, "big") + b"\xff"
        if within[-1]:
            low = max(low, within[:-1] + bytes((within[-1] - 1,)))
    left = await _prefixes(lambda: state.routes.table(key))
    best: list[Prefix] = []
    while left:
        found = [each for each in left.pop() if low < each < high]
        if found := list(filter(test, found)):
            best = sorted(best + found)[:limit]
            high = best[-1] if len(best) == limit else high
        await asyncio.sleep(0)
    return best


async def _prefixes(current: Callable[[], RoutingTable]) -> list[tuple[Prefix, ...]]:
    """A copy of the keys in slices, the last first.

    To copy a million takes from 10 to 100 ms, so the mirror runs in between. A dictionary cannot be
    iterated across a change, though, so one that never stands still is copied in one step. A dump
    may put another dictionary in the table's place meanwhile, and empty the old one.
    """
    for _ in range(_COPIES_TRIED):
        table = current()
        size, newest = len(table), next(reversed(table), None)
        keys, slices = iter(table), []
        with suppress(RuntimeError):
            while taken := tuple(islice(keys, _SCANNED_AT_ONCE)):
                slices.append(taken)
                await asyncio.sleep(0)
            # The iterator notices only a new size. A new key comes last, and a rehash skips keys.
            if next(reversed(table), None) is newest and sum(map(len, slices)) == size:
                return slices[::-1]
        while slices:
            slices.pop()
            await asyncio.sleep(0)
    keys = iter(current())
    return list(iter(lambda: tuple(islice(keys, _SCANNED_AT_ONCE)), ()))[::-1]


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
        **fate(offload.route(key, destination)),
    }
