"""The translation of SRv6. The packet suite and the differential tester judge the packets."""

import random

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.routeset import NLM_F_REPLACE
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    Address,
    AddressLabel,
    Family,
    Hop,
    Link,
    LinkSettings,
    Nexthop,
    Route,
    RouteType,
    Rule,
    TunnelSettings,
)
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Endpoint, Routed
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Shape
from fibmirror.translate import counts
from fibmirror.translate.srv6.index import MAX_VIEWS_OF_TABLE
from fibmirror.translate.srv6.sids import SidId

V4, V6 = Family
END = LocalSid(Behaviour.END)


def packed(text):
    return prefix.parse(text)[:-1]


def put(model, text, encapsulation, table=MAIN_TABLE):
    destination = prefix.parse(text)
    route = Route(hops=(Hop(2, encapsulation=encapsulation),))
    model.state.routes.add((Family.of(destination[:-1]), table), destination, route, NLM_F_REPLACE)


def encap(*segments):
    return Headend(Mode.ENCAP, tuple(map(packed, segments)))


def written(model):
    model.device.batches.clear()
    model.step()
    return {table for batch in model.device.batches for table, _ in batch}


def entries(model, table):
    held = model.sync.installed.items()
    return [action for (each, _), section in held if each is table for action in section.values()]


@pytest.fixture
def model(model):
    model.state.tunnel_settings.put(V6, TunnelSettings(packed("fc00:ffff::1")))
    return model


def test_a_failure_in_the_fabric_rewrites_no_policy(model):
    for n in (2, 3):
        model.state.set_nexthop(n, Nexthop(model.hop(n, V6)))
    model.state.set_nexthop(10, Nexthop(members=((2, 1), (3, 1))))
    model.add("fcbb::/32", nexthop=10)
    for n in range(50):
        put(model, f"198.18.{n}.0/24", encap(f"fcbb::{n}"))
    model.step()
    assert model.sync.used[tables.POLICIES] == 50
    model.change_link(3, carrier=False)
    assert written(model) == {tables.NEXTHOPS, tables.ADJACENCIES, tables.REVERSE_PATHS}


def test_a_policy_follows_the_route_to_its_first_segment(model):
    put(model, "198.18.0.0/16", encap("fcbb::1"))
    model.step()
    assert counts.take(model.fib.graph).punted == {Reason.ENCAPSULATION: 1}
    model.add("fcbb::/32", 3)
    model.step()
    assert counts.take(model.fib.graph) == counts.RouteCounts(offloaded=2)
    model.add("fcbb::2/128", 1)
    assert tables.POLICIES not in written(model)
    model.add("fcbb::1/128", type=RouteType.UNREACHABLE)
    model.step()
    assert not model.sync.used[tables.POLICIES]


def test_an_srh_is_not_inserted_into_ipv4(model):
    inline = Headend(Mode.INLINE, (packed("fcbb::1"),))
    model.state.set_nexthop(1, Nexthop(Hop(2, encapsulation=inline)))
    model.add("fcbb::/32", 3)
    model.add("198.18.0.0/16", nexthop=1)
    model.step()
    assert not model.sync.used[tables.POLICIES]
    model.add("2001:db8::/32", nexthop=1)
    model.step()
    assert model.sync.used[tables.POLICIES] == 1


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [
        ({2: ["fc00:2::1"], 3: ["fcbb::9"]}, "fc00:2::1"),
        ({2: ["fe80::1"], 3: ["fc00:3::1"], 4: ["fcbb:1::9"]}, "fcbb:1::9"),
        ({2: ["2001:db8::1", "fd00::1"]}, "fd00::1"),
        ({2: ["fc00:2::1", "fc00:2::2"]}, None),
        ({2: ["fe80::1"]}, None),
    ],
)
def test_with_no_tunnel_source_it_is_chosen_as_linux_does_or_not_at_all(model, addresses, expected):
    labels = AddressLabel(prefix.parse("fc00::/7"), 0, 5), AddressLabel(prefix.parse("::/0"), 0, 1)
    model.state.tunnel_settings.put(V6, TunnelSettings(labels=labels))
    for link, texts in addresses.items():
        for text in texts:
            model.state.add_address(link, Address(packed(text), 64))
    model.add("fcbb::/32", 3)
    put(model, "198.18.0.0/16", encap("fcbb::1"))
    model.step()
    sources = [header.source.to_bytes(16, "big") for header in entries(model, tables.TUNNELS)]
    assert sources == ([packed(expected)] if expected else [])
    assert any("tunsrc" in each for each in model.fib.graph.warnings) == (not expected)


def test_vrfs_that_fall_through_to_main_do_not_each_get_its_sids(model):
    put(model, "fcbb::1/128", END)
    model.set_rules(V6, Rule(1000, l3mdev=True))
    for n in range(100, 150):
        vlan = Link(n, f"v{n}", bytes(6), parent=2, vlan=n, master=n + 100, master_kind="vrf")
        model.state.set_link(Link(n + 100, f"vrf{n}", vrf_table=n))
        model.state.set_link(vlan)
        model.state.set_link_settings(n, V6, LinkSettings())
        model.add("2001:db8::/32", 3, table=n)
    model.step()
    assert model.sync.used[tables.LOCAL_SIDS] == 2 * MAX_VIEWS_OF_TABLE
    assert sid_at(model, 4, packed("fcbb::1"))
    for n in range(100, 150):
        model.add("::/0", table=n, type=RouteType.UNREACHABLE)
    model.step()
    assert model.sync.used[tables.LOCAL_SIDS] == 2


@pytest.mark.parametrize(("more", "views"), [((), 1), ((RouteType.THROW,), 2)])
def test_a_vrf_with_a_reject_behind_its_default_takes_none_of_mains_policies(model, more, views):
    model.add("fc00:9::/32", 3)
    put(model, "2001:db8::/32", encap("fc00:9::1"))
    model.set_rules(V6, Rule(1000, l3mdev=True))
    model.state.set_link(Link(200, "red", vrf_table=100))
    model.change_link(1, master=200, master_kind="vrf")
    model.add("::/0", 3, table=100, metric=1)
    for metric, kind in enumerate((*more, RouteType.UNREACHABLE), 2):
        model.add("::/0", table=100, type=kind, metric=metric)
    model.step()
    assert len(model.fib.graph.derived.served_views[V6, MAIN_TABLE]) == views


@pytest.mark.parametrize(
    ("feature", "encapsulation"),
    [
        (Feature.HEADEND, encap("fcbb::1")),
        (Feature.INLINE, Headend(Mode.INLINE, (packed("fcbb::1"),))),
        (Feature.ENDPOINTS, END),
        (Feature.NEXT_CSID, LocalSid(Behaviour.END, csid=(32, 16))),
        (Feature.BINDING_SIDS, LocalSid(Behaviour.END_B6_ENCAPS, segments=(packed("fcbb::1"),))),
    ],
)
@pytest.mark.parametrize("absent", [False, True])
def test_a_route_needs_its_feature(model, feature, encapsulation, absent):
    model.without(feature if absent else Feature(0))
    model.add("fcbb::/32", 3)
    put(model, "fcaa:0:1:2::/64", encapsulation)
    model.step()
    assert counts.take(model.fib.graph).punted == ({Reason.ENCAPSULATION: 1} if absent else {})


PREFIXES = (
    "::/0",
    "fcbb::/32",
    "fcbb:0:1::/48",
    "fcbb:0:1::/64",
    "fcbb:0:1::/128",
    "fcbb:0:1::5/128",
)
ADDRESSES = "fcbb::1", "fcbb:0:1::", "fcbb:0:1::5", "fcbb:0:1::6", "fcbb:0:1:2::", "fcbc::"


def random_change(model, rng):
    table, text = rng.choice([MAIN_TABLE, MAIN_TABLE, 7]), rng.choice(PREFIXES)
    key, destination = (V6, table), prefix.parse(text)
    sid = rng.choice([END, LocalSid(Behaviour.END, csid=(32, 16)), LocalSid(Behaviour.END_T, 7)])
    match rng.randrange(9):
        case 0 | 1:
            put(model, text, sid, table)
        case 2:
            put(model, text, encap(rng.choice(ADDRESSES)), table)
        case 3:
            kind = rng.choice([RouteType.THROW, RouteType.UNREACHABLE])
            plain = Route(hops=(model.hop(3, V6),)), Route(type=kind), Route(nexthop=1)
            model.state.routes.put(key, destination, (rng.choice(plain),))
        case 4 | 5:
            model.state.routes.put(key, destination, ())
        case 6:
            hop = rng.choice([Hop(2, encapsulation=sid), model.hop(3, V6)])
            model.state.set_nexthop(1, Nexthop(hop))
        case 7:
            own = (Route(type=RouteType.LOCAL),) * (rng.random() < 0.3)
            model.state.routes.put((V6, LOCAL_TABLE), prefix.parse(PREFIXES[-1]), own)
        case 8:
            rule = Rule(5, table=7, iif=rng.choice(["", "e4"]), destination=destination)
            model.set_rules(V6, *[rule] * (rng.random() < 0.8))


def sid_at(model, link, address):
    """The counter of the entry that takes a packet with segments left."""
    actions = model.sync.installed[tables.INTERFACES, link]
    routed = next(a for key, a in actions.items() if key.ether_type == tables.ETHER_TYPES[V6])
    assert isinstance(routed, Routed)
    scope = tables.sid_scope(routed.view, Shape.MORE_SEGMENTS)
    section = model.sync.installed.get((tables.LOCAL_SIDS, scope), {})
    found = next(filter(None, map(section.get, prefix.enclosing(prefix.host(address)))), None)
    return found.sid if isinstance(found, Endpoint) else 0


def route_that_linux_takes(state, link, address):
    host = prefix.host(address)
    for rule in state.rules[V6]:
        if rule.iif in ("", f"e{link}") and prefix.covers(rule.destination or bytes(17), host):
            table = state.routes.tables.get((V6, rule.table), {})
            found = next(filter(table.__contains__, prefix.enclosing(host)), None)
            if found and table[found].routes[0].type is not RouteType.THROW:
                return rule.table, found
    return None


@pytest.mark.parametrize("seed", range(3))
def test_only_the_sid_that_linux_would_find_takes_a_packet(model, seed):
    rng, taken = random.Random(seed), 0
    model.state.set_nexthop(1, Nexthop(model.hop(3, V6)))
    for _ in range(120):
        for _ in range(rng.randint(1, 3)):
            random_change(model, rng)
        model.step()
        model.check_against_a_fresh_translation()
        sids = {n.id: (r.table, r.route) for r, n in model.fib.graph.instances(SidId)}
        for link in (3, 4):
            for address in map(packed, ADDRESSES):
                if number := sid_at(model, link, address):
                    assert sids[number] == route_that_linux_takes(model.state, link, address)
                    taken += 1
    assert taken > 100
