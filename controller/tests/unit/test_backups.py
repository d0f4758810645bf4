import asyncio

import pytest

from fibmirror.kernel.values import Family, Link, LinkSettings, Nexthop, RouteType
from fibmirror.mirror.failover import Failover
from fibmirror.pipeline import tables

V4, V6 = Family
PREFIXES = {V4: "198.18.{}.0/24", V6: "2001:db8:{}::/48"}
ADDRESSES = {V4: "198.18.7.1", V6: "2001:db8:7::1"}


@pytest.fixture
def model(either_model):
    return either_model


def fail_over(model):
    return write(model, model.fib.fail_over())


def write(model, changes):
    """Returns the tables that it wrote to, once for each entry."""
    model.device.batches.clear()
    asyncio.run(model.sync.apply(changes))
    return [t for batch in model.device.batches for (t, _), e in batch.items() for _ in e]


def with_pairs(model, family, number):
    for n in range(200):
        model.add(PREFIXES[family].format(n), metric=10, nexthop=number)
        model.add(PREFIXES[family].format(n), 3, metric=20)
    model.step()
    model.state.routes.postpones = True
    assert model.fate(ADDRESSES[family]) == {2: 1}


@pytest.mark.parametrize("family", Family)
def test_one_write_moves_every_route_of_a_lost_object_to_its_backup(model, family):
    model.state.set_nexthop(5, Nexthop(model.hop(2, family)))
    with_pairs(model, family, 5)
    model.change_link(2, carrier=False)
    assert fail_over(model).count(tables.NEXTHOPS) == 1
    assert model.state.routes.has_postponed
    assert model.fate(ADDRESSES[family]) == {3: 1}
    model.step()
    assert model.fate(ADDRESSES[family]) == {3: 1}
    model.check_against_a_fresh_translation()


@pytest.mark.parametrize("family", Family)
def test_a_lost_carrier_and_its_return_rewrite_no_route(model, family):
    model.state.set_link_settings(2, family, LinkSettings(ignore_linkdown=True))
    for n in range(200):
        model.add(PREFIXES[family].format(n), 2, metric=10)
        model.add(PREFIXES[family].format(n), 3, metric=20)
    model.step()
    for carrier, port in ((False, 3), (True, 2)):
        model.device.batches.clear()
        model.change_link(2, carrier=carrier)
        model.step()
        assert model.fate(ADDRESSES[family]) == {port: 1}
        written = {table for batch in model.device.batches for table, _ in batch}
        assert tables.MAIN_ROUTES[family] not in written


def test_linux_keeps_a_route_without_carrier_unless_told_not_to(model):
    model.add("198.18.7.0/24", 2, metric=10)
    model.add("198.18.7.0/24", 3, metric=20)
    model.change_link(2, carrier=False)
    model.step()
    assert model.fate("198.18.7.1") == {"link_down": 1}


def test_a_backup_is_the_very_next_route(model):
    model.add("198.18.7.0/24", 2, metric=10)
    model.add("198.18.7.0/24", metric=15, type=RouteType.PROHIBIT)
    model.add("198.18.7.0/24", 3, metric=20)
    model.step()
    model.state.routes.postpones = True
    model.change_link(2, up=False)
    fail_over(model)
    assert model.fate("198.18.7.1") == {"link_down": 1}
    model.step()
    assert model.fate("198.18.7.1") == {"prohibit": 1}


def contents(state):
    stores = (*state.dumped_stores(), *state.learned_stores())
    routes = {key: dict(table) for key, table in state.routes.tables.items()}
    pending = (
        set(state.changed),
        {key: list(each) for key, each in state.routes.changed.items()},
        state.routes.has_postponed,
    )
    return list(map(dict, stores)), routes, pending, state.silent_changes, state.resync_reason


@pytest.fixture(params=["object", "group", "inline"])
def failing_port(request, model):
    """Port e2 fails, and the kernel does not know yet. Its routes should move to port 3."""
    model.state.set_nexthop(5, Nexthop(model.hop(2)))
    model.state.set_nexthop(6, Nexthop(model.hop(3)))
    model.state.set_nexthop(7, Nexthop(members=((5, 1), (6, 1))))
    model.state.set_link_settings(2, V4, LinkSettings(ignore_linkdown=True))
    number = {"object": 5, "group": 7, "inline": 0}[request.param]
    for n in range(20):
        model.add(PREFIXES[V4].format(n), *([] if number else [2]), metric=10, nexthop=number)
        model.add(PREFIXES[V4].format(n), 3, metric=20)
    model.step()
    assert 2 in model.fate(ADDRESSES[V4])
    return Failover(model.state)


def test_a_failover_ahead_of_the_kernel_is_one_write_and_never_changes_its_state(
    model, failing_port, monkeypatch
):
    before, seen, real = contents(model.state), [], model.fib.fail_over
    monkeypatch.setattr(
        model.fib, "fail_over", lambda: seen.append(contents(model.state)) or real()
    )
    assert write(model, failing_port.changes(model.fib, {"e2"})) == [tables.NEXTHOPS]
    assert model.fate(ADDRESSES[V4]) == {3: 1}
    assert [*seen, contents(model.state)] == [before, before]
    assert not failing_port.changes(model.fib, {"e2"})


def test_no_round_undoes_a_failover_before_the_kernel_reports_it(model, failing_port):
    write(model, failing_port.changes(model.fib, {"e2"}))
    model.state.set_nexthop(8, Nexthop(model.hop(2)))
    model.add("198.19.0.0/24", metric=10, nexthop=8)
    model.add("198.19.0.0/24", 3, metric=20)
    model.change_link(2, mtu=1400)
    model.step()
    failing_port.translated()
    assert model.fate(ADDRESSES[V4]) == model.fate("198.19.0.1") == {3: 1}
    model.change_link(2, carrier=False)
    assert not failing_port.changes(model.fib, set())
    model.step()
    assert model.fate(ADDRESSES[V4]) == model.fate("198.19.0.1") == {3: 1}
    model.check_against_a_fresh_translation()


def test_a_port_that_returns_before_the_kernel_is_told_gets_its_traffic_back(model, failing_port):
    before = model.fate(ADDRESSES[V4])
    write(model, failing_port.changes(model.fib, {"e2"}))
    model.step()
    failing_port.translated()
    assert not failing_port.changes(model.fib, set())
    model.step()
    assert model.fate(ADDRESSES[V4]) == before
    model.check_against_a_fresh_translation()


def with_three_routes(model, family, metrics):
    """For each metric 100 prefixes, whose routes are on links 1, 2 and 3 in that order."""
    for link in (1, 2, 3):
        model.state.set_link_settings(link, family, LinkSettings(ignore_linkdown=True))
        for n in range(100 * len(metrics)):
            model.add(PREFIXES[family].format(n), link, metric=metrics[n // 100] + link)


def step_with_carrier(model, carrier):
    """Of links 1 and 2. Returns the tables that were written to."""
    model.device.batches.clear()
    for link in (1, 2):
        model.change_link(link, carrier=carrier)
    model.step()
    model.check_against_a_fresh_translation()
    return {table for batch in model.device.batches for table, _ in batch}


@pytest.mark.parametrize("metrics", [[10], [10, 20]])
@pytest.mark.parametrize("family", Family)
def test_a_nexthop_id_takes_another_primary_and_backup_and_no_route_is_rewritten(
    model, family, metrics
):
    with_three_routes(model, family, metrics)
    model.step()
    for carrier, port in ((False, 3), (True, 1)):
        assert tables.MAIN_ROUTES[family] not in step_with_carrier(model, carrier)
        assert model.fate(ADDRESSES[family]) == {port: 1}


def test_a_nexthop_id_keeps_its_path_if_its_routes_part_ways(model):
    with_three_routes(model, V4, [10])
    for link in (1, 2):
        model.add("198.19.0.0/24", link, metric=link)
    model.add("198.19.0.0/24", 4, metric=9)
    model.step()

    def outcomes():
        return [model.fate(address, link=2) for address in (ADDRESSES[V4], "198.19.0.1")]

    seen = []
    model.device.after_write = lambda: seen.append(outcomes())
    for link in (1, 2):
        model.change_link(link, carrier=False)
    # While routes are waiting to be translated, nexthops are written ahead of routes.
    model.add("198.19.1.0/24", 3)
    model.step(limit=0)
    assert outcomes() == [{3: 1}, {4: 1}]
    assert seen and not any(4 in first or 3 in second for first, second in seen)


def test_a_lost_carrier_also_withdraws_the_entries_of_prefixes_in_the_backlog(model):
    model.state.set_link_settings(2, V4, LinkSettings(ignore_linkdown=True))
    model.add("198.18.0.0/16", 1)
    model.add("198.18.6.0/24", 2, metric=10)
    model.add("198.18.7.0/24", 2, metric=10)
    model.step()
    model.add("198.18.7.0/24", 3, metric=20)
    model.change_link(2, carrier=False)
    model.step(limit=0)
    assert model.fate("198.18.6.1") == model.fate("198.18.7.1") == {1: 1}
    model.step()
    assert model.fate("198.18.7.1") == {3: 1}
    model.check_against_a_fresh_translation()


@pytest.mark.parametrize("limit", [0, 1000])
def test_a_nexthop_id_takes_no_path_ahead_of_a_longer_prefix_that_returns_with_it(model, limit):
    for link in (1, 2, 3):
        model.state.set_link_settings(link, V4, LinkSettings(ignore_linkdown=True))
        model.add("198.18.0.0/16", link, metric=link)
    model.add("198.18.7.0/24", 2)
    step_with_carrier(model, False)
    assert model.fate("198.18.7.1") == {3: 1}

    seen = set()
    model.device.after_write = lambda: seen.update(model.fate("198.18.7.1"))
    for link in (2, 1):
        model.change_link(link, carrier=True)
    model.add("198.19.1.0/24", 3)
    model.step(limit)
    assert model.fate("198.18.7.1") == {2: 1}
    assert seen and 1 not in seen


@pytest.mark.parametrize("limit", [0, 1000])
def test_a_nexthop_id_leads_into_no_vrf_before_its_addresses_are_screened(model, limit):
    model.state.set_link(Link(9, "red", vrf_table=10))
    model.change_link(3, master=9, master_kind="vrf")
    model.add("10.0.3.1/32", 3, table=10, type=RouteType.LOCAL)
    with_three_routes(model, V4, [10])
    model.step()

    seen = set()
    model.device.after_write = lambda: seen.update(model.fate(ADDRESSES[V4], "10.0.3.1"))
    for link in (1, 2):
        model.change_link(link, carrier=False)
    model.add("198.19.1.0/24", 4)
    model.step(limit)
    assert model.fate(ADDRESSES[V4], "192.0.2.1") == {3: 1}
    assert model.fate(ADDRESSES[V4], "10.0.3.1") == {"own_source": 1}
    assert seen and 3 not in seen
