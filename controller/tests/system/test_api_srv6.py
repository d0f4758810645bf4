"""Tests tenants, policies and SIDs through the API, and what `lookup` says of their packets."""

import pytest

from fibmirror.errors import FibmirrorError
from fibmirror.mininet.namespace import Namespace
from rig.cables import cable
from rig.router import RigRouter

pytestmark = [pytest.mark.guest("srv6", "vrf", "vlan"), pytest.mark.long]

RED = {
    "port": "e1",
    "vlan": 100,
    "addresses": ["10.1.0.1/24"],
    "sid": "fc00:1::100",
    "routes": [{"destination": "10.2.0.0/24", "segments": ["fc00:2::100"]}],
    "tunnel_source": "fc00:1::1",
}


@pytest.fixture(scope="module")
def router():
    with Namespace() as namespace, Namespace() as outside:
        namespace.enable_forwarding()
        for name in ("e1", "e2"):
            cable(namespace, name, outside, name)
        namespace.ip("""
            addr add 2001:db8::1/64 dev e2
            neigh add 2001:db8::2 lladdr 02:00:00:00:00:02 dev e2
            route add fc00::/16 via 2001:db8::2
        """)
        with RigRouter(namespace, "xdp", {"e1": "e1", "e2": "e2"}) as running:
            yield running


def story(router, destination, **packet):
    plane = router.api.lookup(destination, **packet)["data_plane"]
    (branch,) = plane["hops"]
    steps = [f"{step['stage']} {step['detail']}" for step in plane["steps"] + branch["steps"]]
    return [*steps, branch.get("reason", "forward")]


def test_a_tenant_is_added_explained_and_removed(router):
    api = router.api
    assert api.call("PUT", "tenants/red", RED)["changes"][-1] == "added tenant red"
    assert not api.call("PUT", "tenants/red", RED)["changed"]
    (listed,) = api.every("tenants")
    assert (listed["offloaded"], listed["table"], listed["sid"]) == (True, 1100, RED["sid"])
    (vrf,) = api.every("vrfs")
    assert (vrf["name"], vrf["links"], vrf["offloaded"]) == ("red", ["e1.100"], True)
    assert [each["destination"] for each in api.every("policies", vrf="red")] == ["10.2.0.0/24"]
    assert (
        b'sid_packets_total{sid="fc00:1::100/128",table="254"}' in api.request("GET", "/metrics")[1]
    )
    with pytest.raises(FibmirrorError, match="or a tenant"):
        api.call("PUT", "routes", {"destination": "10.2.0.0/24", "table": 1100, "dev": "e2"})

    router.namespace.ip("neigh replace 10.1.0.2 lladdr 02:00:00:00:00:03 dev e1.100")
    router.wait()
    out = story(router, "10.2.0.9", iif="e1.100")
    assert "policy encapsulate from fc00:1::1 segs fc00:2::100, 40 bytes more" in out
    assert out[-1] == "forward"
    assert story(router, "10.2.0.9", iif="e1.100", size=1461)[-1] == "too_big"
    assert story(router, "fc00:1::100", iif="e1.100", inner="10.1.0.2")[-1] == "unreachable"
    back = story(router, "fc00:1::100", iif="e2", inner="10.1.0.2")
    assert back[1] == "sid fc00:1::100/128: decapsulate, which uncovers 10.1.0.2"
    assert back[-2].endswith("to 02:00:00:00:00:03, VLAN 100")
    assert story(router, "fc00:1::100", iif="e2")[-1] == "encapsulation"

    router.namespace.ip("route del unreachable default table 1100")
    assert api.call("GET", "tenants/red")["reason"] == "unfinished"
    assert api.call("DELETE", "tenants/red")["changes"] == ["removed tenant red"]
    assert list(api.every("sids")) == list(api.every("vrfs")) == []


def test_policies_and_sids_are_written_as_ip_writes_them(router):
    path, segs = ["fc00:2::1", "fc00:2::2"], "segs fc00:2::1,fc00:2::2"
    sids = {
        "End": {"behaviour": "End"},
        "End flavors next-csid lblen 32 nflen 16": {"behaviour": "End", "flavour": "next-csid"},
        "End.X nh6 2001:db8::2": {"behaviour": "End.X", "via": "2001:db8::2"},
        "End.T table 254": {"behaviour": "End.T", "lookup_table": 254},
        "End.DX4 nh4 10.0.0.2": {"behaviour": "End.DX4", "via": "10.0.0.2"},
        "End.DT6 table 254": {"behaviour": "End.DT6", "lookup_table": 254},
        f"End.B6.Encaps srh {segs}": {"behaviour": "End.B6.Encaps", "segments": path},
    }
    modes = "encap", "encap.red", "inline"
    batch = {
        "sids": [
            {"sid": f"fc00:0:a{n}::/48", "dev": "e2", **s} for n, s in enumerate(sids.values())
        ],
        "policies": [
            {"destination": f"fd0{n}::/16", "segments": path, "mode": mode, "dev": "e2"}
            for n, mode in enumerate(modes)
        ],
        "nexthops": [{"id": 1, "dev": "e2", "segments": path}],
        "routes": [{"destination": "10.9.0.0/16", "nexthop": 1}],
    }
    router.namespace.ip("sr tunsrc set fc00:1::1")
    script = [
        f"nexthop add id 1 encap seg6 mode encap {segs} dev e2",
        "route add 10.9.0.0/16 nhid 1",
    ]
    script += [
        f"route add fc00:0:a{n}::/48 encap seg6local action {s} dev e2" for n, s in enumerate(sids)
    ]
    script += [
        f"route add fd0{n}::/16 encap seg6 mode {m} {segs} dev e2" for n, m in enumerate(modes)
    ]
    router.namespace.ip("\n".join(f"{line} proto static" for line in script))
    assert router.api.call("POST", "batch", batch)["changes"] == []

    def punted(objects):
        return [each["destination"] for each in router.api.every(objects, offloaded=False)]

    assert (punted("policies"), punted("sids")) == ([], ["fc00:0:a4::/48"])
    assert [each["offloaded"] for each in router.api.every("nexthops")] == [True]
    psp = {"sid": "fc00:0:b::/48", "dev": "e2", "behaviour": "End", "flavour": "psp"}
    router.api.call("PUT", "sids", psp)
    for destination, packet, step in (
        ("fc00:0:b::", {"segment": ["fc00:2::9"]}, "next segment fc00:2::9, and pop the SRH"),
        ("fc00:0:a1:7:8::", {}, "shift the uSID, to fc00:0:7:8::"),
        ("fc00:0:a6::", {"segment": path}, f"then encapsulate from fc00:1::1 {segs}"),
        ("fd01::1", {}, f"encapsulate from fc00:1::1 {segs}, 64 bytes more"),
        ("fd02::1", {}, f"insert {segs}, 56 bytes more"),
    ):
        steps = story(router, destination, iif="e1", **packet)
        assert any(each.endswith(step) for each in steps), steps
        assert steps[-1] == "forward"
    with pytest.raises(FibmirrorError, match="is not a policy"):
        router.api.call("DELETE", "policies", destination="fc00:0:b::/48")
    for objects, destination in (("sids", "fc00:0:b::/48"), ("policies", "10.9.0.0/16")):
        assert router.api.call("DELETE", objects, destination=destination)["changed"]
