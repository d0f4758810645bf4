import asyncio

import pytest

from fibmirror.kernel.values import Family, LinkSettings, Nexthop, RouteType
from fibmirror.pipeline import tables

V4, V6 = Family
PREFIXES = {V4: "198.18.{}.0/24", V6: "2001:db8:{}::/48"}
ADDRESSES = {V4: "198.18.7.1", V6: "2001:db8:7::1"}


def fail_over(model):
    """Returns the tables that it wrote to, once for each entry."""
    changes = model.fib.fail_over()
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
    assert model.state.routes.postponed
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
