"""Tests the tenant recipe against a real kernel."""

import copy
import re

import pytest

from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink import links, routes
from fibmirror.netlink.framing import Netlink
from fibmirror.provision.fields import packed
from fibmirror.provision.session import WriteRefused
from fibmirror.provision.tenants import gateway
from fibmirror.provision.tenants.specs import Gateway
from rig.router import FIBMIRROR

pytestmark = pytest.mark.guest("srv6", "vrf", "vlan")

RED = {
    "name": "red",
    "port": "e1",
    "vlan": 100,
    "addresses": ["10.1.0.1/24", "fd01::1/64"],
    "sid": "fc00:1::100",
    "routes": [
        {"destination": "10.2.0.0/24", "segments": ["fc00:2::100"]},
        {"destination": "10.3.0.0/24", "via": "10.1.0.9"},
        {"destination": "fd02::/64", "segments": ["fc00:2::100"]},
    ],
}
BLUE = {
    "name": "blue",
    "port": "e1",
    "vlan": 200,
    "addresses": ["10.1.0.1/24"],
    "sid": "fc00:1::200",
    "ipv4_only": True,
    "routes": [{"destination": "0.0.0.0/0", "segments": ["fc00:9::1", "fc00:2::200"]}],
}
FILE = """
tunnel_source = "fc00:1::1"

[[tenants]]
name = "red"
port = "e1"
vlan = 100
sid = "FC00:1::100"
routes = [{ destination = "10.2.0.0/24", segments = ["fc00:2::100"] }]
"""


@pytest.fixture
def host():
    with Namespace() as namespace:
        namespace.enable_forwarding()
        namespace.sysctl("ipv6/conf/default/addr_gen_mode", 1)
        namespace.ip("link add e1 type veth peer name far\nlink set e1 up\nlink set far up")
        yield namespace


def apply(host, *tenants, source="fc00:1::1", **flags):
    with host.entered():
        return gateway.apply(Gateway(tunnel_source=source, tenants=list(tenants)), **flags)


def installed_tenants(host):
    with host.entered():
        return {t.name: t.spec().model_dump(exclude_defaults=True) for t in gateway.read()}


def seen_by_ip(host):
    """All that `ip` shows, less what differs between two makings of the same thing."""
    text = host.ip("address\nroute show table all\nsr tunsrc show")
    noise = r"^\d+: |link/ether \S+|state \w+|linkdown|NO-CARRIER,|,LOWER_UP|^multicast .*"
    return sorted(filter(None, map(str.strip, re.sub(noise, "", text, flags=re.M).splitlines())))


def changed(tenant, **fields):
    return copy.deepcopy(tenant) | fields


def test_tenants_are_made_read_back_and_removed_without_a_trace(host):
    apply(host)
    empty = seen_by_ip(host)
    assert apply(host, RED, BLUE, check=True)[-2:] == ["added tenant red", "added tenant blue"]
    assert seen_by_ip(host) == empty
    apply(host, RED, BLUE)
    routes = host.ip("route show table all")
    for line in (
        "unreachable default table 1100 proto 102 metric 4278198272",
        "unreachable default dev lo table 1100 proto 102 metric 4278198272",
        "throw fc00:2::100 dev lo table 1100",
        "10.2.0.0/24  encap seg6 mode encap.red segs 1 [ fc00:2::100 ] dev red table 1100",
        "default  encap seg6 mode encap.red segs 2 [ fc00:9::1 fc00:2::200 ] dev blue table 1200",
        "10.3.0.0/24 via 10.1.0.9 dev e1.100 table 1100",
        "fc00:1::100  encap seg6local action End.DT46 vrftable 1100 dev red",
        "fc00:1::200  encap seg6local action End.DT4 vrftable 1200 dev blue",
    ):
        assert line in routes
    assert installed_tenants(host) == {
        "red": RED | {"link": "e1.100", "table": 1100},
        "blue": BLUE | {"link": "e1.200", "table": 1200},
    }
    assert apply(host, RED, BLUE) == []
    assert apply(host, RED, prune=True) == ["removed tenant blue"]
    assert apply(host, remove=["red", "absent"]) == ["removed tenant red"]
    assert seen_by_ip(host) == empty


def test_a_tenant_is_changed_in_place_and_repaired(host):
    apply(host, RED)
    index = host.ip("link show e1.100").split(":")[0]
    route = {"destination": "10.2.0.0/24", "segments": ["fc00:3::100"]}
    new = changed(RED, addresses=["10.1.0.2/24", "fd01::1/80"], sid="fc00:1::101", routes=[route])
    (change,) = apply(host, new)
    assert change.startswith("changed tenant red: remove SID fc00:1::100")
    assert installed_tenants(host)["red"] == new | {"link": "e1.100", "table": 1100}
    assert "fc00:2::100" not in host.ip("route show table all")
    assert host.ip("link show e1.100").split(":")[0] == index

    whole = seen_by_ip(host)
    host.ip("route del unreachable default table 1100\nlink set e1.100 down")
    assert "close 0.0.0.0/0" in apply(host, new)[0]
    assert seen_by_ip(host) == whole


def test_a_write_refused_at_its_last_step_leaves_everything_as_it_was(host):
    apply(host, RED, BLUE)
    host.ip("route add fc00:1::300 dev e1")
    before = seen_by_ip(host)
    green = {"name": "green", "port": "e1", "vlan": 300, "sid": "fc00:1::300"}
    with pytest.raises(WriteRefused, match=r"add SID fc00:1::300 .*exists.*nothing was changed"):
        apply(host, changed(RED, routes=[]), green, source="fc00:1::2", prune=True)
    assert seen_by_ip(host) == before


def test_clashes_are_refused(host):
    apply(host, RED, BLUE)
    host.ip("route add blackhole 10.0.0.0/8 table 77\nlink set far master blue")
    before = seen_by_ip(host)
    green = {"name": "green", "port": "e1", "vlan": 300, "sid": "fc00:1::300"}

    def toward(segment):
        return {"routes": [{"destination": "10.2.0.0/24", "segments": [segment]}]}

    for fields, words in [
        ({"vlan": 100}, "both have VLAN 100"),
        ({"sid": RED["sid"]}, "both have SID"),
        ({"sid": "fc00:2::100"}, "would reach each other"),
        (toward("fc00:2::100"), "would reach each other"),
        (toward("fc00:9::1"), "would reach each other"),
        (toward(BLUE["sid"]) | {"ipv4_only": True}, "would reach each other"),
        ({"table": 1100}, "in use by VRF red"),
        ({"table": 77}, "in use by routes"),
        ({"name": "far"}, "link far exists"),
        ({"port": "e9"}, "port e9"),
    ]:
        with pytest.raises(WriteRefused, match=words):
            apply(host, green | fields)
    with pytest.raises(WriteRefused, match="far is in the VRF of tenant blue"):
        apply(host, remove=["blue"])
    assert seen_by_ip(host) == before
    assert apply(host, green | toward("fc00:9::1") | {"ipv4_only": True}) == ["added tenant green"]


def test_tenants_are_refused_while_lo_is_down(host):
    host.ip("link set lo down")
    with pytest.raises(WriteRefused, match="ip link set lo up"):
        apply(host, RED)


def test_no_step_lets_a_tenant_reach_main_or_another_tenants_segment(host, monkeypatch):
    """After each request, asks the kernel where every VLAN's packets would go."""
    host.ip("route add default dev far\nroute add ::/0 dev far")
    request, asking, looks = Netlink.request, [], []

    def reaches_main(channel, link, destination):
        source = packed("fd01::9" if ":" in destination else "10.1.0.9")
        try:
            return routes.ask(channel, packed(destination), source, link.index).table[1] == 254
        except OSError:
            return False

    def watched(channel, kind, body, flags=0):
        replies = request(channel, kind, body, flags)
        if not asking and kind in (16, 17, 19, 24, 25):
            asking.append(True)
            vlans = [x for x in map(links.decode_link, links.dump(channel)) if x.vlan and x.up]
            for destination, allowed in aims.items():
                looks.append(sum(reaches_main(channel, link, destination) for link in vlans))
                assert looks[-1] <= allowed, destination
            # A route that is left without its throw could send its own tunnel through itself.
            for each in gateway.read():
                assert {r.segments[0] for r in each.routes.values() if r.segments} <= each.throws
            asking.clear()
        return replies

    aims = {"192.0.2.1": 0, "fc00:1::100": 0, "fc00:2::100": 1, "fc00:2::200": 1}
    monkeypatch.setattr(Netlink, "request", watched)

    def tenant(name, vlan, segment):
        route = {"destination": "10.2.0.0/24", "segments": [segment]}
        return changed(RED, name=name, vlan=vlan, sid=f"fc00:1::{vlan}", routes=[route])

    apply(host, tenant("red", 100, "fc00:2::100"), tenant("blue", 200, "fc00:2::200"))
    apply(host, tenant("red", 100, "fc00:2::200"), tenant("blue", 200, "fc00:2::100"))
    apply(host, prune=True)
    assert 1 in looks


def test_other_links_keep_their_rp_filter(host):
    host.sysctl("ipv4/conf/all/rp_filter", 1)
    apply(host, RED)
    names = (
        f"net/ipv4/conf/{link}/rp_filter" for link in ("all", "red", "e1.100", "e1", "default")
    )
    assert host.run(["sysctl", "-n", *names]).stdout.split() == ["0", "0", "0", "1", "1"]


@pytest.mark.long
def test_apply_needs_no_controller_and_says_whether_anything_changed(host, tmp_path):
    (path := tmp_path / "tenants.toml").write_text(FILE)
    limits = "setpriv --bounding-set=-all,+net_admin"
    checked = host.run([FIBMIRROR, "apply", "--check", path], check=False)
    assert (checked.returncode, installed_tenants(host)) == (3, {})
    assert "would have added tenant red" in checked.stdout
    assert "added tenant red" in host.run(f"{limits} {FIBMIRROR} apply {path}").stdout
    assert host.run([FIBMIRROR, "apply", path]).stdout == "nothing changed\n"
