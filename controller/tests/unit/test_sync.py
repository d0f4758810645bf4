import asyncio
from contextlib import nullcontext
from functools import partial

import pytest

from fibmirror.errors import TableFull
from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family, Nexthop, RouteType, Rule
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason

V4 = Family.IPV4


@pytest.fixture
def model(either_model):
    return either_model


def fates_during(model, action, destination):
    """Every fate that the destination has between two writes, in order."""
    seen = []
    model.device.after_write = lambda: seen.append(model.fate(destination))
    action()
    seen.append(model.fate(destination))
    return [fate for i, fate in enumerate(seen) if i == 0 or fate != seen[i - 1]]


def test_a_replaced_route_goes_straight_from_its_old_hop_to_its_new_one(model):
    old = model.add("198.18.0.0/16", 1)
    model.step()
    model.state.routes.remove(*old)
    model.state.set_nexthop(1, Nexthop(model.hop(2)))
    model.add("198.18.0.0/16", nexthop=1)
    assert fates_during(model, model.step, "198.18.0.1") == [{1: 1}, {2: 1}]


def test_nothing_is_forwarded_until_the_first_table_is_whole(model):
    model.add("0.0.0.0/0", 1)
    model.add("198.18.0.0/16", type=RouteType.BLACKHOLE)
    fates = fates_during(model, lambda: [model.step(limit=1) for _ in range(2)], "198.18.0.1")
    assert fates == [{"not_routed": 1}, {"blackhole": 1}]


def test_new_rules_wait_for_the_routes_that_came_with_them(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    model.add("0.0.0.0/0", 2, table=7)
    model.add("198.18.0.0/16", 3, table=7)
    model.set_rules(V4, Rule(5, table=7))
    fates = fates_during(model, lambda: [model.step(limit=1) for _ in range(2)], "198.18.0.1")
    assert fates == [{1: 1}, {"syncing": 1}, {3: 1}]


def test_a_change_that_undoes_itself_writes_nothing(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    model.state.routes.remove(*model.add("198.18.0.0/16", 2))
    assert model.step() == 0


def test_adopting_a_device_writes_only_the_difference(model):
    model.add("0.0.0.0/0", 1)
    gone = model.add("198.18.0.0/16", 2)
    model.step()
    held = {section: dict(entries) for section, entries in model.sync.installed.items()}
    model.state.routes.remove(*gone)
    model.add("198.19.0.0/16", 2)
    model.fib.update()
    model.sync.adopt(held, model.fib.entries())
    assert model.step() == 2
    assert model.sync.installed == {s: e for s, e in model.fib.entries().items() if e}


def test_nested_prefixes_take_no_detour_in_or_out(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    added = [model.add("198.18.0.0/16", 2), model.add("198.18.0.0/24", 3)]
    assert fates_during(model, model.step, "198.18.0.1") == [{1: 1}, {3: 1}]
    for route in added:
        model.state.routes.remove(*route)
    assert fates_during(model, model.step, "198.18.0.1") == [{3: 1}, {1: 1}]


def test_a_closed_table_never_opens_onto_a_route_that_left_main_with_its_default(model):
    model.set_rules(V4, Rule(5, table=7))
    model.add("203.0.113.0/24", 2, table=7)
    closed = model.add("0.0.0.0/0", table=7, type=RouteType.UNREACHABLE)
    shared = [model.add(f"198.18.{n}.0/24", 1) for n in range(3)]
    model.step()
    for route in (closed, *shared):
        model.state.routes.remove(*route)
    fates = fates_during(model, lambda: [model.step(limit=1) for _ in range(4)], "198.18.2.1")
    assert {name for fate in fates for name in fate} - {"syncing"} == {"unreachable", "no_route"}


def test_a_route_that_leaves_a_nexthop_does_not_follow_its_new_hop(model):
    model.state.set_nexthop(1, Nexthop(model.hop(1)))
    model.add("198.19.0.0/16", nexthop=1)
    leaving = model.add("198.18.0.0/16", nexthop=1)
    model.step()
    model.state.set_nexthop(1, Nexthop(model.hop(2)))
    model.state.routes.remove(*leaving)
    model.add("198.18.0.0/16", 3)
    assert fates_during(model, model.step, "198.18.0.1") == [{1: 1}, {"syncing": 1}, {3: 1}]


def test_a_nexthop_is_written_before_the_routes_of_a_backlog(model):
    model.state.set_nexthop(1, Nexthop(model.hop(1)))
    model.add("198.19.0.0/16", nexthop=1)
    model.add("198.20.0.0/16", 2)
    model.step()
    model.device.batches.clear()
    model.state.set_nexthop(1, Nexthop(model.hop(2)))
    for n in range(10):
        model.add(f"198.18.{n}.0/24", nexthop=1)
    model.step(limit=5)
    written = [table for batch in model.device.batches for table, _ in batch]
    assert written.index(tables.NEXTHOPS) < written.index(tables.MAIN_ROUTES[V4])
    assert written.count(tables.MAIN_ROUTES[V4]) == 1


def test_a_table_is_closed_before_main_gains_the_routes_that_came_with_its_default(model):
    model.set_rules(V4, Rule(5, table=7))
    model.add("203.0.113.0/24", 2, table=7)
    model.add("192.0.2.0/24", 2)
    model.step()
    for n in range(3):
        model.add(f"198.18.{n}.0/24", 1)
    model.add("0.0.0.0/0", table=7, type=RouteType.UNREACHABLE)
    fates = fates_during(model, lambda: [model.step(limit=1) for _ in range(4)], "198.18.0.1")
    assert {name for fate in fates for name in fate} - {"syncing"} == {"no_route", "unreachable"}


@pytest.mark.parametrize("refused", [None, 1, 2])
def test_one_round_of_new_routes_is_in_flight_under_traffic(model, monkeypatch, refused):
    model.step()
    flying, queued = [], []

    async def queue(changes, _):
        assert not flying
        queued.append(changes)
        flying.append(len(queued))

    async def write(*_):
        if flying and flying.pop() == refused:
            raise TableFull("no room")

    monkeypatch.setattr(model.device, "routes_in_order", 10)
    monkeypatch.setattr(model.device, "queue", queue)
    monkeypatch.setattr(model.device, "write", write)
    section = tables.MAIN_ROUTES[V4], 1
    rounds = [{prefix.parse(f"{n}.0.0.0/16"): Stop(Reason.BLACKHOLE)} for n in (11, 99)]
    with pytest.raises(TableFull) if refused else nullcontext():
        for routes in (*rounds, {}):
            asyncio.run(model.sync.apply({section: routes}, behind=True))
    assert len(queued) == (refused or 2) and not flying
    assert bool(model.sync._state.open) == (not refused)


def test_a_fill_ends_with_a_write_that_waits_for_what_was_queued(model, monkeypatch):
    calls = []

    async def note(name, changes, _):
        calls.append((name, bool(model.sync._state.open)))

    for name in ("write", "queue"):
        monkeypatch.setattr(model.device, name, partial(note, name))
    for n in range(6000):
        model.add(f"11.{n >> 8}.{n & 255}.0/25", 2)
    model.step(2500)
    while model.fib.behind:
        model.step(2500)
    assert ("queue", False) in calls
    assert ("queue", True) not in calls
    assert calls[-1][0] == "write"
