"""Counts the writes that a failover takes, at once and in all."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from itertools import permutations

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.srv6 import Headend, Mode
from fibmirror.kernel.values import (
    Family,
    Hop,
    Link,
    LinkSettings,
    Neighbour,
    Nexthop,
    Route,
    TunnelSettings,
)
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Backup, Stop, Watch, WatchedVia
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate.translator import Translator

V4, V6 = Family
ROUTES = tables.MAIN_ROUTES[V4]
GATEWAYS = range(1, 19)


@pytest.fixture(params=["p4", "xdp"])
def box(request, model):
    """Gateway N is nexthop N, on link 1 + N % 3."""
    model.config = replace(model.config, takes_detours=request.param == "xdp")
    model.fib = Translator(model.state, model.config)
    for n in GATEWAYS:
        add_gateway(model, n)
    return model


on_xdp = pytest.mark.parametrize("box", ["xdp"], indirect=True)


def add_gateway(model, n):
    hop = Hop(1 + n % 3, bytes([10, 0, 1 + n % 3, 10 + n]))
    model.state.neighbours.put((hop.link, hop.gateway), Neighbour(bytes([2, 0, 0, 0, 2, n])))
    model.state.set_nexthop(n, Nexthop(hop))


def add_ranked(model, text, numbers):
    for rank, number in enumerate(numbers):
        model.add(text, metric=10 + rank, nexthop=number)


def written(model):
    found = Counter(t for batch in model.device.batches for (t, _), e in batch.items() for _ in e)
    model.device.batches.clear()
    return found


def settle(model, limit=1 << 30):
    model.step(limit)
    while model.fib.behind:
        model.step(limit)
    model.check_against_a_fresh_translation()
    return written(model)


def urgent(model):
    asyncio.run(model.sync.apply(model.fib.fail_over(), behind=True))
    return written(model)


def finish(model):
    found = Counter()
    while model.fib.is_failing_over:
        found += urgent(model)
    return found


def test_gateways_that_back_each_other_up_fail_over_by_a_write_each_and_rewrite_no_route(box):
    pairs = list(permutations(GATEWAYS, 2))
    for n, pair in enumerate(pairs):
        for third in (0, 1):
            add_ranked(box, f"198.{18 + n // 256}.{n % 256}.{third * 128}/25", pair)
    settle(box)
    box.state.routes.postpones = True
    box.change_link(1, carrier=False)
    first = tables.ADJACENCY_WATCHES if box.config.takes_detours else tables.ADJACENCIES
    assert urgent(box) == {first: 6}
    assert finish(box)[tables.NEXTHOPS] <= len(pairs)
    ways = {}
    for n, pair in enumerate(pairs):
        if alive := [each for each in pair if each % 3]:
            ways[f"198.{18 + n // 256}.{n % 256}.1"] = {1 + alive[0] % 3: 1}
    assert {address: box.fate(address) for address in ways} == ways
    # Only the prefixes that have lost both their routes go.
    assert settle(box, limit=50)[ROUTES] == 2 * 6 * 5
    assert {address: box.fate(address) for address in ways} == ways


@on_xdp
def test_one_write_takes_a_deleted_nexthop_out_of_all_its_groups(box):
    for n in range(200):
        box.state.set_nexthop(100 + n, Nexthop(members=((1, 1), (2, 1 + n), (3, 1))))
        box.add(f"198.18.{n}.0/24", nexthop=100 + n)
    settle(box)
    box.state.remove_nexthops({1})
    assert urgent(box) == {tables.ADJACENCY_WATCHES: 1}
    assert finish(box)[tables.NEXTHOPS] == 200
    assert not settle(box).keys() & {ROUTES, tables.NEXTHOPS}
    assert box.fate("198.18.0.1") == {1: 0.5, 3: 0.5}


@pytest.mark.parametrize("lost", [1, 2])
def test_routes_keep_their_id_when_one_prefix_has_a_third_route(box, lost):
    for n in range(50):
        add_ranked(box, f"198.18.{n}.0/24", (1, 2))
    add_ranked(box, "198.19.0.0/24", (1, 2, 3))
    box.add("198.19.1.0/24", nexthop=3 - lost)
    settle(box)
    box.state.remove_nexthops({lost})
    assert settle(box, limit=10)[ROUTES] == 1
    assert box.fate("198.18.7.1") == box.fate("198.19.0.1") == {4 - lost: 1}
    box.state.remove_nexthops({3 - lost})
    settle(box)
    assert (box.fate("198.18.7.1"), box.fate("198.19.0.1")) == ({"no_route": 1}, {1: 1})


@pytest.mark.parametrize("is_set_down", [False, True])
def test_a_failed_link_takes_a_write_for_each_watch_and_each_nexthop_on_it(box, is_set_down):
    box.state.set_nexthop(50, Nexthop(members=((1, 1), (2, 1))))
    box.add("198.18.0.0/24", nexthop=50)
    add_ranked(box, "198.18.1.0/24", (4, 3))
    box.state.routes.add((V4, 254), prefix.parse("10.0.2.0/24"), Route(hops=(Hop(2),)))
    settle(box)
    box.state.routes.postpones = True
    box.change_link(2, carrier=False, up=not is_set_down)
    expected = Counter({tables.NEXTHOPS: 2, tables.ADJACENCY_WATCHES: 2 * box.config.takes_detours})
    # Linux keeps the connected route of a link that only lost its carrier.
    if is_set_down:
        expected += {tables.NEXTHOPS: 1, tables.REVERSE_HOPS: 1}
    assert urgent(box) == expected


def backups(model):
    return {at[1]: e[()] for at, e in model.sync.installed.items() if at[0] is tables.BACKUPS}


@pytest.mark.parametrize("first", [1, 2])
@pytest.mark.parametrize("others", [(), (5,)], ids=["no third route", "another third route"])
def test_a_second_failure_never_gives_a_waiting_prefix_the_backup_of_others(box, first, others):
    for n in range(20):
        add_ranked(box, f"198.18.{n}.0/24", (1, 2, 3))
    for n in range(5):
        add_ranked(box, f"198.19.{n}.0/24", (1, 2, *others))
    settle(box)
    box.state.remove_nexthops({first})
    box.step(0)
    assert box.fate("198.18.0.1") == box.fate("198.19.0.1") == {4 - first: 1}
    routes = next(e for (table, _), e in box.sync.installed.items() if table is ROUTES)
    assert routes[prefix.parse("198.19.0.0/24")].nexthop not in backups(box)
    box.state.remove_nexthops({3 - first})
    urgent(box)
    assert box.fate("198.19.0.1") == {"syncing": 1}
    settle(box, limit=2)
    assert box.fate("198.18.0.1") == {1: 1}
    assert box.fate("198.19.0.1") == {3 if others else "no_route": 1}


@on_xdp
def test_an_id_gets_its_new_backup_once_the_prefixes_with_another_have_left(box):
    for n in range(20):
        add_ranked(box, f"198.18.{n}.0/24", (1, 2, 3))
    add_ranked(box, "198.19.0.0/24", (1, 2))
    settle(box)
    box.state.remove_nexthops({1})
    assert settle(box, limit=1)[ROUTES] == 1
    assert len(backups(box)) == 1
    box.state.remove_nexthops({2})
    urgent(box)
    assert box.fate("198.18.0.1") == {1: 1}


@on_xdp
@pytest.mark.parametrize(("weight", "expected"), [(14, []), (15, [Backup(0, 5)])])
def test_a_group_with_a_rare_member_asks_for_a_longer_sweep(box, weight, expected):
    box.state.set_nexthop(50, Nexthop(members=((1, weight), (2, 1))))
    box.add("198.18.0.0/24", nexthop=50)
    settle(box)
    assert list(backups(box).values()) == expected


@on_xdp
def test_linux_decides_for_an_ipv6_gateway_of_ipv4_once_the_carrier_has_gone(box):
    """It passes over such a hop only if the route came before the carrier went."""
    box.state.set_link_settings(2, V4, LinkSettings(ignore_linkdown=True))
    destination = prefix.parse("198.18.0.0/24")
    box.state.routes.add((V4, 254), destination, Route(hops=(box.hop(2, V6),)))
    box.add("198.18.0.0/24", 3, metric=20)
    settle(box)
    assert watches(box) == [Watch(2)]
    box.change_link(2, carrier=False)
    settle(box)
    assert (watches(box), backups(box), box.fate("198.18.0.1")) == ([], {}, {"link_down": 1})


def test_a_return_to_a_path_that_another_id_has_rewrites_no_route(box):
    for link in (1, 2, 3):
        box.state.set_link_settings(link, V4, LinkSettings(ignore_linkdown=True))
        for n in range(20):
            box.add(f"198.18.{n}.0/24", link, metric=link)
    box.add("198.19.0.0/24", 3)
    settle(box)
    for carrier, port in ((False, 3), (True, 1)):
        for link in (1, 2):
            box.change_link(link, carrier=carrier)
        assert ROUTES not in settle(box)
        assert box.fate("198.18.7.1") == {port: 1}
    assert not box.fib.inheritance()


@pytest.mark.parametrize("prefixes", [1, 20])
def test_a_policy_with_a_backup_fails_over_at_once_and_rewrites_no_route(box, prefixes):
    box.state.tunnel_settings.put(V6, TunnelSettings(source=prefix.parse("fc00::1")[:-1]))
    for link in (2, 3):
        box.add(f"2001:db8:{link}::/48", link)
        headend = Headend(Mode.ENCAP, (prefix.parse(f"2001:db8:{link}::1")[:-1],))
        box.state.set_nexthop(50 + link, Nexthop(Hop(link, encapsulation=headend)))
    for n in range(7, 7 + prefixes):
        add_ranked(box, f"198.18.{n}.0/24", (52, 53))
    settle(box)
    assert box.fate("198.18.7.1") == {2: 1}
    box.state.routes.postpones = True
    box.change_link(2, carrier=False)
    found = urgent(box)
    assert found[tables.POLICIES] and bool(found[tables.TUNNEL_WATCHES]) == box.config.takes_detours
    assert box.fate("198.18.7.1") == {3: 1}
    assert ROUTES not in settle(box, limit=5)
    assert box.fate("198.18.7.1") == {3: 1}


def watches(model):
    installed = model.sync.installed
    return [e[()] for (table, _), e in installed.items() if table is tables.ADJACENCY_WATCHES]


@on_xdp
def test_a_hop_with_no_alternative_is_not_watched(box):
    box.add("198.18.0.0/24", nexthop=1)
    box.add("198.18.1.0/24", 1, 2)
    add_ranked(box, "198.18.2.0/24", (1, 2))
    settle(box)
    groups = (e[()] for (table, _), e in box.sync.installed.items() if table is tables.NEXTHOPS)
    assert sum(isinstance(member, WatchedVia) for x in groups for member, _ in x.members) == 1
    assert watches(box) == [Watch(2)]
    box.state.remove_nexthops({1})
    urgent(box)
    assert watches(box) == [Stop(Reason.LINK_DOWN)]


@on_xdp
@pytest.mark.parametrize("unbound", [False, True])
def test_a_vlan_is_watched_by_its_port_unless_it_may_keep_its_carrier(box, unbound):
    box.state.set_link(Link(9, "e1.7", bytes(5) + b"\2", parent=1, vlan=7, unbound=unbound))
    box.state.set_link_settings(9, V4, LinkSettings())
    box.state.set_nexthop(50, Nexthop(box.hop(9)))
    add_ranked(box, "198.18.0.0/24", (50, 2))
    settle(box)
    assert watches(box) == ([] if unbound else [Watch(1)])


@pytest.mark.parametrize("seed", range(4))
def test_kept_ids_forward_as_the_best_route_does_whatever_happens(box, seed, monkeypatch):
    monkeypatch.setattr("fibmirror.translate.urgent._AT_ONCE", 1 if seed % 2 else 40)
    monkeypatch.setattr("fibmirror.kernel.table.MANY_CHANGES", 2)
    monkeypatch.setattr("fibmirror.kernel.tables.MANY_CHANGES", 2)
    rng, state = random.Random(seed), box.state
    state.routes.postpones = True
    for _ in range(40):
        number, first = rng.randint(1, 5), rng.randrange(12)
        match rng.randrange(6):
            case 0:
                state.remove_nexthops({number})
            case 1:
                box.change_link(rng.randint(1, 3), carrier=False)
            case _:
                for link in (1, 2, 3):
                    box.change_link(link, carrier=True)
                ranked = rng.sample(range(1, 6), rng.randint(1, 3))
                for each in ranked:
                    add_gateway(box, each)
                for n in range(first, first + 4):
                    state.routes.put((V4, 254), prefix.parse(f"198.18.{n}.0/24"), ())
                    add_ranked(box, f"198.18.{n}.0/24", ranked)
        for _ in range(rng.choice((0, 1, 3, 20))):
            urgent(box)
        if rng.random() < 0.4:
            box.step(rng.randrange(3))
            continue
        settle(box, rng.choice((2, 100)))
        for n in range(16):
            routes = state.routes.get((V4, 254), prefix.parse(f"198.18.{n}.0/24"))
            way = 1 + routes[0].nexthop % 3 if routes else "no_route"
            assert box.fate(f"198.18.{n}.1") == {way: 1}
