"""Pages of routes come in short steps, and are right whether they are walked or looked up."""

import asyncio

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.table import RoutingTable
from fibmirror.kernel.tables import RoutingTables
from fibmirror.kernel.values import MAIN_TABLE, Family, Hop, Link, Nexthop, Route
from fibmirror.report import routes
from fibmirror.report.routes import RouteFilter

MAIN = Family.IPV4, MAIN_TABLE
USUAL = Route(hops=(Hop(1),))
PREFIXES = [prefix.parse(f"10.0.{n}.0/24") for n in range(103)]


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setattr(routes, "_TESTED_AT_ONCE", 10)
    state = KernelState()
    for index in (1, 2):
        state.links.put(index, Link(index, f"e{index}"))
    for each in reversed(PREFIXES):
        state.routes.add(MAIN, each, USUAL)
    return state


def listed(state, wanted, after=None, limit=10_000, change=None):
    """The prefixes, and how often the loop ran meanwhile."""

    async def scenario():
        test = routes._test(state, None, MAIN, wanted)
        listing = asyncio.create_task(
            routes._first_prefixes(state, MAIN, wanted, test, after, limit)
        )
        turns = 0
        while not listing.done():
            await asyncio.sleep(0)
            if change:
                change(state.routes, turns)
            turns += 1
        return listing.result(), turns

    return asyncio.run(scenario())


def grow(store, turn):
    store.add(MAIN, prefix.parse(f"10.0.{turn * 37 % 103}.{turn}/32"), USUAL)


def shrink(store, turn):
    store.put(MAIN, PREFIXES[turn * 9 % 103], ())


def replace_by_a_dump(store, turn):
    fresh = RoutingTables()
    for each in PREFIXES:
        fresh.add(MAIN, each, USUAL)
    store.become(fresh)
    fresh.free()


@pytest.mark.parametrize("change", [None, grow, shrink, replace_by_a_dump])
def test_a_table_is_walked_in_slices_and_no_change_loses_a_prefix(state, change):
    found, turns = listed(state, RouteFilter(), change=change)
    assert found == sorted(set(found))
    assert set(found) >= set(PREFIXES) & state.routes.table(MAIN).keys()
    assert turns >= 10


def test_a_page_ends_although_its_table_is_never_sorted(state, monkeypatch):
    monkeypatch.setattr(RoutingTable, "sort_some", lambda _: False)
    assert listed(state, RouteFilter())[0] == PREFIXES


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("within", "after", "limit", "numbers"),
    [
        (None, None, 1000, range(0, 103, 3)),
        (None, 30, 12, range(33, 67, 3)),
        ("10.0.48.0/20", None, 1000, range(48, 64, 3)),
        ("10.0.48.0/20", 57, 1000, (60, 63)),
    ],
)
def test_the_routes_of_a_link_are_the_same_by_index_and_by_walk(
    state, monkeypatch, indexed, within, after, limit, numbers
):
    state.nexthops.put(1, Nexthop(hop=Hop(1)))
    state.nexthops.put(2, Nexthop(hop=Hop(2)))
    state.nexthops.put(12, Nexthop(members=((1, 1), (2, 1))))
    ways = Route(hops=(Hop(2),)), Route(nexthop=2), Route(nexthop=12)
    for position, each in enumerate(PREFIXES[::3]):
        state.routes.put(MAIN, each, (ways[position % 3],))
    state.routes.put(MAIN, PREFIXES[1], (Route(nexthop=1),))
    if indexed:
        monkeypatch.delattr(RoutingTable, "walk")
    else:
        monkeypatch.setattr(routes, "_MOST_PREFIXES_INDEXED", 0)
    wanted = RouteFilter(dev="e2", within=within and prefix.parse(within))
    found, _ = listed(state, wanted, after and PREFIXES[after], limit)
    assert found == [PREFIXES[n] for n in numbers]
