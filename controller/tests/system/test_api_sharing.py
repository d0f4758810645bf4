"""Tests writes among the routes of others, against a real kernel and with no controller."""

import pytest

from fibmirror.kernel.srv6 import Behaviour
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink import links
from fibmirror.provision import batch
from fibmirror.provision.session import WriteRefused, transaction
from fibmirror.provision.specs import Batch
from fibmirror.provision.tenants import gateway
from fibmirror.provision.tenants.reader import InstalledTenant
from fibmirror.provision.tenants.specs import Gateway, Tenant, TenantRoute
from fibmirror.provision.tenants.steps import TenantSteps
from guest import features

V4, V6 = "10.60.0.0/24", "fd60::/64"
BAD = {"destination": "10.99.0.0/24", "via": "10.9.9.9"}


@pytest.fixture
def host():
    with Namespace() as namespace, namespace.entered():
        namespace.sysctl("ipv6/conf/default/addr_gen_mode", 1)
        namespace.ip("""
            link add e1 up type veth peer name far
            link set far up
            addr add 10.0.1.1/24 dev e1
            addr add fc00:1::1/64 dev e1 nodad
        """)
        yield namespace


def write(only=None, **fields):
    return batch.write(Batch.model_validate(fields), only)


def kernel(host):
    """In the kernel's order, which decides the route in use."""
    shown = host.ip("route show table all\nnexthop show").replace("linkdown ", "")
    return [line for line in shown.splitlines() if "table local" not in line]


def via(destination, number):
    return f"fc00:1::{number}" if ":" in destination else f"10.0.1.{number}"


def stack(host, destination, *protocols, table="main"):
    """One route of each protocol at one metric, via .2, .3 and so on."""
    host.ip(
        "\n".join(
            f"route append {destination} via {via(destination, n)} proto {protocol} table {table}"
            for n, protocol in enumerate(protocols, 2)
        )
    )


def gateways(host, destination):
    words = host.run(
        f"ip -{6 if ':' in destination else 4} route show {destination}"
    ).stdout.split()
    return [int(words[n + 1][-1]) for n, word in enumerate(words) if word == "via"]


@pytest.mark.parametrize("destination", [V4, V6, "0.0.0.0/0", "::/0"])
@pytest.mark.parametrize("protocols", ["bgp static", "static bgp", "static bgp boot static"])
def test_a_route_that_shares_its_metric_is_deleted_alone_and_never_replaced(
    host, destination, protocols
):
    stack(host, destination, *protocols.split())
    before = kernel(host)
    with pytest.raises(WriteRefused, match=r"would displace .*protocol.*nothing was changed"):
        write(routes=[{"destination": destination, "via": via(destination, 9)}])
    assert kernel(host) == before
    changes, (left,) = write(delete_routes=[{"destination": destination}])
    assert changes == [f"deleted route {destination} in table 254"]
    assert "protocol" in left
    assert gateways(host, destination) == [2 + protocols.split().index("bgp")]


def test_a_connected_route_is_not_replaced(host):
    host.ip("route append 10.0.1.0/24 dev far proto static")
    with pytest.raises(WriteRefused, match="protocol kernel"):
        write(routes=[{"destination": "10.0.1.0/24", "type": "blackhole"}])


@pytest.mark.parametrize(
    ("destination", "protocols"),
    [(V4, "static boot bgp static boot"), (V6, "bgp static boot"), (V6, "static static")],
)
def test_deletions_are_undone_in_their_order(host, monkeypatch, destination, protocols):
    def refuse(writer, key):
        assert len(gateways(host, destination)) == protocols.count("bgp")
        raise WriteRefused("on purpose")

    stack(host, destination, *protocols.split())
    before = kernel(host)
    with pytest.raises(WriteRefused, match="named twice"):
        write(delete_routes=[{"destination": destination}] * 2)
    monkeypatch.setattr(batch._BatchWriter, "left", refuse)
    with pytest.raises(WriteRefused, match="on purpose; nothing was changed"):
        write(delete_routes=[{"destination": destination}])
    assert kernel(host) == before


def test_an_ipv6_multipath_route_is_replaced_and_put_back_with_its_weights(host):
    hops = [{"via": via(V6, n), "weight": n} for n in (4, 2, 3)]
    write(routes=[{"destination": V6, "hops": hops}])
    before = kernel(host)
    assert write(routes=[{"destination": V6, "hops": hops}]).changes == []
    with pytest.raises(WriteRefused, match="nothing was changed"):
        write(routes=[{"destination": V6, "hops": hops[1:]}, BAD])
    assert kernel(host) == before
    assert write(routes=[{"destination": V6, "via": via(V6, 4)}]).changes
    assert gateways(host, V6) == [4]


def test_a_deletion_names_the_routes_that_it_left(host):
    host.ip(f"route add {V4} dev e1 metric 100\nroute add {V4} dev e1 metric 20 proto bgp")
    assert write(delete_routes=[{"destination": V4}]) == (
        [],
        [
            f"route {V4} in table 254 with metric 20: its protocol is bgp; withdraw it there",
            f"route {V4} in table 254 with metric 100: to delete it, give its metric",
        ],
    )


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"route add {V4} nhid 1 proto bgp table 7", f"bgp route to {V4} in table 7"),
        (f"nexthop add id 9 group 1\nroute add {V4} nhid 9 proto bgp", "go with nexthop 9"),
        ("nexthop add id 9 group 1/2 proto zebra", "in group 9 of a routing daemon"),
    ],
)
def test_a_nexthop_that_a_daemon_uses_is_not_deleted(host, script, words):
    host.ip(f"nexthop add id 1 dev e1\nnexthop add id 2 dev e1\n{script}")
    before = kernel(host)
    with pytest.raises(WriteRefused, match=words):
        write(delete_nexthops=[1])
    assert kernel(host) == before


def test_a_nexthop_takes_its_static_routes_and_leaves_a_group_that_has_others(host):
    host.ip(f"""
        nexthop add id 1 via 10.0.1.2 dev e1
        nexthop add id 2 via 10.0.1.3 dev e1
        nexthop add id 9 group 1/2
        route add {V4} nhid 1
        route add {V4} nhid 9 metric 20 proto bgp
    """)
    assert write(delete_nexthops=[1]).changes == ["deleted nexthop 1"]
    assert gateways(host, V4) == [3]


@pytest.mark.parametrize("destination", [V4, V6])
def test_a_tenants_route_does_not_displace_anothers(host, destination):
    stack(host, destination, *(("102", "bgp") if ":" in destination else ("bgp", "102")), table=7)
    before = kernel(host)
    old, new = (TenantRoute(destination=destination, via=via(destination, n)) for n in (2, 9))
    own = ["10.0.1.1/24", "fc00:1::1/64"]
    for routes in [[new], []] if ":" in destination else [[new]]:
        wanted = {"port": "far", "vlan": 1, "link": "e1", "addresses": own, "routes": routes}
        with pytest.raises(WriteRefused, match="shares its metric"), transaction() as session:
            link = links.decode_link(links.existing(session.channel, "e1"))
            installed = InstalledTenant(
                "red", 7, link=link, addresses=set(own), routes={destination: old}
            )
            installed.sids["fc00::9"] = Behaviour.END_DT46
            TenantSteps(session, installed, dry_run=False).fill(
                Tenant(name="red", sid="fc00::9", **wanted)
            )
    assert kernel(host) == before


def test_a_check_of_tenants_names_the_feature_that_the_kernel_lacks(host):
    if "vrf" in features.present():
        pytest.skip("this kernel has VRFs")
    host.enable_forwarding()
    red = {"name": "red", "port": "e1", "vlan": 9, "sid": "fc00::9"}
    with pytest.raises(WriteRefused, match="this kernel has no VRFs"):
        gateway.apply(Gateway(tunnel_source="fc00::1", tenants=[red]), check=True)
