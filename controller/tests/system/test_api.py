"""Tests the API's reads and writes, against a running controller and a real kernel."""

import json
import random
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from fibmirror.api.admission import MAX_BODY
from fibmirror.errors import FibmirrorError
from fibmirror.pipeline.reasons import Reason
from fibmirror.report import shapes
from guest import features
from rig.triangle import triangle

E2, E3 = {"via": "10.0.2.2", "dev": "e2"}, {"via": "10.0.3.2", "dev": "e3"}


@pytest.fixture(scope="module")
def shared():
    with triangle("xdp", ["--capacity=other.ipv6_routes=4"]) as running:
        running.hosts[2].ip("addr add 198.18.0.1/32 dev lo")
        running.namespace.ip("link add side up type veth peer name side-peer")
        yield running


@pytest.fixture
def net(shared):
    yield shared
    flushes = [f"route flush table all proto {name}" for name in ("static", "boot", "bgp")]
    shared.namespace.ip("\n".join(["nexthop flush", *flushes]))
    shared.namespace.run("ip -6 -batch -", stdin="\n".join(flushes) + "\n")


@pytest.fixture
def api(net):
    return net.router.api


def kernel(net):
    return sorted(net.namespace.ip("route show table all\nnexthop show").splitlines())


def punt_reasons(api, objects, key, **filters):
    return {each[key]: each["reason"] for each in api.every(objects, **filters)}


def test_a_write_is_answered_once_the_data_plane_forwards_by_it(net, api):
    route = {"destination": "198.18.0.0/16", "via": "10.0.2.2"}
    added = ["added route 198.18.0.0/16 in table 254"]
    assert api.call("PUT", "routes", route) == {
        "changed": True,
        "changes": added,
        "waiting_for": None,
    }
    assert net.forwarders("198.18.0.1") == (6, 0)
    assert not api.call("PUT", "routes", route)["changed"]
    assert api.call("DELETE", "routes", destination="198.18.0.0/16")["changed"]
    assert not api.call("DELETE", "routes", destination="198.18.0.0/16")["changed"]
    assert api.lookup("198.18.0.1")["data_plane"]["hops"][0]["reason"] == "no_route"


def test_a_batch_writes_what_ip_would(net, api):
    batch = {
        "nexthops": [{"id": 1, **E2}, {"id": 2, **E3}, {"id": 3, "blackhole": True}],
        "groups": [
            {"id": 10, "members": [{"id": 1, "weight": 3}, {"id": 2}]},
            {"id": 11, "members": [{"id": 1}, {"id": 2}], "buckets": 8},
        ],
        "routes": [
            {"destination": "198.18.0.0/16", "nexthop": 10, "table": 1000, "metric": 5},
            {"destination": "198.19.0.0/16", "hops": [E2, {**E3, "weight": 2}]},
            {"destination": "198.20.0.0/16", "via": "fc00:2::2"},
            {"destination": "198.21.0.1", "dev": "e3"},
            {"destination": "FD00::/16", "source": "fd01::/16", "via": "fc00:2::2"},
            {"destination": "fd02::/16", "hops": [{"via": "fc00:2::2"}, {"via": "fc00:3::2"}]},
            {"destination": "fd03::/16", "type": "prohibit"},
        ],
    }
    assert len(api.call("POST", "batch", batch)["changes"]) == 12
    assert api.call("POST", "batch", batch)["changes"] == []
    written = kernel(net)
    keys = ("destination", "source", "table", "metric")
    doomed = [{key: r[key] for key in keys if key in r} for r in batch["routes"]]
    api.call("POST", "batch", {"delete_routes": doomed, "delete_nexthops": [1, 2, 3, 10, 11]})
    net.namespace.ip("""
        nexthop add id 1 via 10.0.2.2 dev e2 proto static
        nexthop add id 2 via 10.0.3.2 dev e3 proto static
        nexthop add id 3 blackhole proto static
        nexthop add id 10 group 1,3/2 proto static
        nexthop add id 11 group 1/2 type resilient buckets 8 proto static
        route add 198.18.0.0/16 nhid 10 table 1000 metric 5 proto static
        route add 198.19.0.0/16 proto static nexthop via 10.0.2.2 nexthop via 10.0.3.2 weight 2
        route add 198.20.0.0/16 via inet6 fc00:2::2 proto static
        route add 198.21.0.1 dev e3 proto static
        route add fd00::/16 from fd01::/16 via fc00:2::2 proto static
        route add fd02::/16 proto static nexthop via fc00:2::2 nexthop via fc00:3::2
        route add prohibit fd03::/16 proto static
    """)
    assert written == kernel(net)


def test_a_batch_that_is_refused_at_its_end_leaves_nothing_behind(net, api):
    net.namespace.ip("""
        nexthop add id 1 via 10.0.2.2 dev e2
        nexthop add id 2 via 10.0.3.2 dev e3
        nexthop add id 10 group 1,3/2
        nexthop add id 11 group 1/2 type resilient buckets 8
        route add 198.18.0.0/16 nhid 10
        route add 198.19.0.0/16 mtu 1400 nexthop via 10.0.2.2 nexthop dev side weight 2
        route add 198.20.0.0/16 dev side
        route add fd00::/16 nexthop via fc00:2::2 nexthop via fc00:3::2
        route add unreachable fd01::/16
    """)
    before = kernel(net)
    replaced = "198.18.0.0/16", "198.19.0.0/16", "198.20.0.0/16", "fd00::/16", "fd01::/16"
    batch = {
        "nexthops": [{"id": 1, **E3}, {"id": 3, **E2}],
        "groups": [
            {"id": 10, "members": [{"id": 3}]},
            {"id": 11, "members": [{"id": 3}], "buckets": 8},
        ],
        "routes": [
            *({"destination": each, "via": "fc00:3::2"} for each in replaced),
            {"destination": "198.22.0.0/16", "nexthop": 3},
            {"destination": "198.23.0.0/16", "via": "10.9.9.9"},
        ],
        "delete_nexthops": [2],
    }
    with pytest.raises(
        FibmirrorError, match=r"198.23.0.0/16.*invalid gateway; nothing was changed"
    ):
        api.call("POST", "batch", batch)
    assert kernel(net) == before
    with pytest.raises(FibmirrorError, match="named twice"):
        api.call("POST", "batch", {"delete_routes": [{"destination": d} for d in replaced * 2]})
    assert kernel(net) == before


def test_what_a_daemon_wrote_is_left_alone(net, api):
    net.namespace.ip(
        "nexthop add id 1 dev e2 proto zebra\nroute add 198.18.0.0/16 dev e2 proto bgp"
    )
    before = kernel(net)
    for method, path, body in (
        ("PUT", "routes", {"destination": "198.18.0.0/16", **E3}),
        ("PUT", "nexthops", {"id": 1, **E3}),
        ("DELETE", "nexthops/1", None),
    ):
        with pytest.raises(FibmirrorError, match="routing daemon"):
            api.call(method, path, body)
    assert not api.call("DELETE", "routes", destination="198.18.0.0/16")["changed"]
    assert kernel(net) == before


def test_a_kernel_without_the_feature_is_named_as_the_cause(net, api):
    if {"srv6", "vrf"} & features.present():
        pytest.skip("this kernel has SRv6 or VRFs")
    policy = {"destination": "10.7.0.0/16", "segments": ["fc00:2::2"], "dev": "e2"}
    with pytest.raises(FibmirrorError, match="this kernel has no SRv6"):
        api.call("PUT", "policies", policy)
    tenant = {"port": "e1", "vlan": 9, "sid": "fc00::9", "tunnel_source": "fc00::1"}
    with pytest.raises(FibmirrorError, match=r"this kernel has no (VRFs|SRv6)"):
        api.call("PUT", "tenants/red", tenant)


@pytest.mark.parametrize(
    ("method", "target", "body", "code", "words"),
    [
        ("PUT", "routes", {"destination": "10.1.2.3/8", **E2}, 422, "write 10.0.0.0/8"),
        ("PUT", "routes", {"destination": "10.0.0.0/8", "vai": "x"}, 422, "did you mean via"),
        ("PUT", "routes", {"destination": "10.0.0.0/8"}, 422, "give one of"),
        ("PUT", "routes", {"destination": "10.0.0.0/8", "dev": "$(id)"}, 409, "$(id) does not"),
        ("PUT", "nexthops", {"id": 1, "dev": "e2", "segments": ["::1"] * 17}, 422, "at most 16"),
        ("POST", "batch", {"delete_nexthops": [1] * 10_001}, 422, "at most 10000"),
        ("POST", "batch", {"routes": [{"destination": "::", "hops": [{}]}]}, 422, "via or dev"),
        ("POST", "batch", {"routes": " " * MAX_BODY}, 413, str(MAX_BODY)),
        ("PUT", "tenants/e1.9", {"port": "e1", "vlan": 9, "sid": "::9"}, 422, "given 2 times"),
        ("PUT", "ports/e1/carrier", {"up": False}, 409, "driver"),
        ("GET", "routes?ofloaded=true", None, 422, "did you mean offloaded"),
        ("GET", "routes?limit=5001", None, 422, "limit"),
        ("GET", "routes?after=nonsense", None, 400, "next"),
        ("GET", "routes?reason=firewal", None, 422, "did you mean firewall"),
        ("GET", "tenants/red", None, 404, "no tenant"),
        ("GET", "routes?protocol=bpg", None, 422, "did you mean bgp"),
        ("GET", "routes?dev=e9", None, 400, "link e9 does not exist"),
        ("GET", "neighbours?dev=e9", None, 400, "link e9 does not exist"),
        ("GET", "interfaces?port=e9", None, 400, "link e9 does not exist"),
        ("PUT", "tenants?chek=true", {"tenants": []}, 422, "did you mean check"),
        ("DELETE", "routes?destination=::/0&table=7&table=8", None, 422, "given 2 times"),
        ("PUT", "routes", None, 422, "has no body"),
        ("POST", "batch", None, 422, "has no body"),
        ("PUT", "routes", E2, 422, "destination is missing"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(shared, method, target, body, code, words):
    found, text = shared.router.api.request(method, f"/v1/{target}", body and json.dumps(body))
    assert (found, words in json.loads(text)["detail"]) == (code, True), text


def test_every_call_refuses_a_parameter_that_it_does_not_declare(shared):
    api = shared.router.api
    paths = json.loads(api.request("GET", "/openapi.json")[1])["paths"]
    calls = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert {("POST", "/v1/batch"), ("GET", "/v1/status"), ("DELETE", "/v1/groups/{id}")} < {*calls}
    for method, path in calls:
        code, text = api.request(method, re.sub("{.*}", "1", path) + "?dry=true", "{}")
        assert (code, b"'dry'" in text) == (422, True), (method, path)


def test_an_object_is_not_deleted_as_one_of_another_kind(net, api):
    net.namespace.ip("""
        nexthop add id 1 dev e2
        nexthop add id 10 group 1
        route add 10.50.0.0/24 dev e2
        route add 10.51.0.0/24 nhid 10
    """)
    before = kernel(net)
    for target, words in (
        ("sids?destination=10.50.0.0/24", "is not a SID"),
        ("policies?destination=10.51.0.0/24", "is not a policy"),
        ("groups/1", "1 is a nexthop, not a group"),
        ("nexthops/10", "10 is a group, not a nexthop"),
    ):
        code, text = api.request("DELETE", f"/v1/{target}")
        assert (code, words in text.decode()) == (409, True), text
    assert kernel(net) == before
    assert api.call("DELETE", "groups/10")["changes"] == ["deleted group 10"]


def test_openapi_describes_every_field_of_status_counters_and_lookup(shared):
    api = shared.router.api
    paths = json.loads(api.request("GET", "/openapi.json")[1])["paths"]
    for path, shape, answers in (
        ("status", shapes.Status, [api.status()]),
        ("counters", shapes.Counters, [api.counters()]),
        ("lookup", shapes.Lookup, [api.lookup("10.0.2.2"), api.lookup("192.0.2.9")]),
    ):
        content = paths[f"/v1/{path}"]["get"]["responses"]["200"]["content"]
        assert content["application/json"]["schema"]["$ref"].endswith(f"/{shape.__name__}")
        adapter = TypeAdapter(shape)
        for answer in answers:
            assert adapter.dump_python(adapter.validate_python(answer)) == answer


@pytest.mark.parametrize(
    ("setting", "words", "stalled"),
    [
        ("ipv4/conf/all/forwarding", "IPv4 forwarding is off", ["e1", "e2", "e3"]),
        ("ipv6/conf/all/forwarding", "IPv6 forwarding is off", ["e1", "e2", "e3"]),
        ("ipv4/conf/e2/forwarding", "IPv4 forwarding is off on e2", ["e2"]),
    ],
)
def test_forwarding_that_is_off_is_a_warning_with_its_sysctl(net, api, setting, words, stalled):
    warning = f"{words}; run `sysctl -w net/{setting}=1`"
    net.namespace.sysctl(setting, 0)
    api.wait(60)
    warnings, punted = (
        api.status()["warnings"],
        punt_reasons(api, "interfaces", "name", offloaded=False),
    )
    net.namespace.run(warning.split("`")[1])
    api.wait(60)
    assert (warnings, punted) == ([warning], dict.fromkeys(stalled, "forwarding_off"))
    assert warning in net.router.log()
    assert api.status()["warnings"] == []


def test_every_object_says_whether_it_is_offloaded_and_why_not(net, api):
    net.namespace.ip("""
        link set side-peer up
        nexthop add id 1 via 10.0.2.2 dev e2
        nexthop add id 2 dev side
        nexthop add id 3 via 10.0.3.2 dev e3
        nexthop add id 10 group 1/2
        route add 198.18.0.0/16 nhid 1
        route add 198.19.0.0/16 nhid 10
        route add 198.20.0.0/16 dev e2 table 7
        route add prohibit 198.21.0.0/16
        neigh replace 10.8.0.1 lladdr 02:00:00:00:00:01 dev side
        rule add pref 5 to 100.64.0.0/10 fwmark 1 lookup 7
        rule add pref 6 to 100.64.0.0/10 dport 80-90 lookup 7
    """)
    api.wait(60)
    assert punt_reasons(api, "routes", "destination", within="198.16.0.0/12") == {
        "198.18.0.0/16": None,
        "198.19.0.0/16": "foreign_link",
        "198.20.0.0/16": None,
        "198.21.0.0/16": "prohibit",
    }
    assert punt_reasons(api, "nexthops", "id", limit=1) == {1: None, 2: "foreign_link", 3: "unused"}
    assert punt_reasons(api, "groups", "id") == {10: "foreign_link"}
    assert (
        punt_reasons(api, "neighbours", "address", offloaded=False, dev="side")["10.8.0.1"]
        == "foreign_link"
    )
    assert punt_reasons(api, "neighbours", "dev", address="10.0.2.2") == {"e2": None}
    rules = punt_reasons(api, "rules", "selector", family="ipv4")
    assert rules["to 100.64.0.0/10 fwmark"] == "unsupported_rule"
    assert rules["to 100.64.0.0/10 dport 80-90"] is None
    net.namespace.ip("rule del pref 5\nrule del pref 6\nlink set side-peer down\nlink set e3 down")
    api.wait(60)
    assert punt_reasons(api, "ports", "name") == {"e1": None, "e2": None, "e3": "not_routed"}
    net.namespace.ip("link set e3 up\naddr add fc00:3::1/64 dev e3")
    assert {reason.label for reason in Reason if reason} <= punt_reasons(
        api, "reasons", "reason"
    ).keys()


def test_routes_that_do_not_fit_are_listed_as_such(net, api):
    routes = [{"destination": f"fd0{n}::/16", "via": "fc00:2::2", "table": 7} for n in range(8)]
    api.call("POST", "batch", {"routes": routes})
    left_out = punt_reasons(api, "routes", "destination", table=7, offloaded=False)
    assert set(left_out.values()) == {"table_full"}
    (table,) = (each for each in api.every("tables") if each["name"] == "other.ipv6_routes")
    assert table["capacity"] == 4 >= table["used"]
    assert (
        table["left_out"]
        == len(left_out)
        == api.status()["routes"]["punted_by_reason"]["table_full"]
    )
    assert re.search(r"other.ipv6_routes \d of 4, \d left out", net.router.cli("status").stdout)


def test_pages_hold_each_route_once_and_in_order_while_the_table_changes(net, api):
    stable = [f"100.{a}.{b}.0/24" for a in range(64, 84) for b in range(256)]
    shuffled = random.Random(1).sample(stable, len(stable))
    net.namespace.ip("\n".join(f"route add {each} dev e2 proto bgp" for each in shuffled))
    api.wait(60)
    seen = []
    for position, route in enumerate(api.every("routes", protocol="bgp", limit=700)):
        seen.append(route["destination"])
        if position % 700 == 0:
            net.namespace.ip(f"route add 99.0.{position // 700}.0/24 dev e2 proto bgp")
    assert seen == stable
    inside = punt_reasons(
        api, "routes", "destination", within="100.65.0.0/16", offloaded=True, limit=100
    )
    assert list(inside) == stable[256:512]
    assert list(punt_reasons(api, "routes", "destination", within="100.65.0.0/25")) == []
    assert list(punt_reasons(api, "routes", "destination", family="ipv4", dev="e1")) == [
        "10.0.1.0/24"
    ]


def test_metrics_count_what_was_forwarded_and_punted(net, api):
    def scrape():
        families = text_string_to_metric_families(api.request("GET", "/metrics")[1].decode())
        return {
            (sample.name.removeprefix("fibmirror_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    before = scrape()
    api.call("PUT", "routes", {"destination": "198.19.0.0/16", "type": "blackhole"})
    api.call("PUT", "routes", {"destination": "198.20.0.0/16", "type": "prohibit"})
    assert net.ping("10.0.2.2", 4)
    net.hosts[1].run("ping -c 2 -i 0.02 -W 0.1 198.19.0.1", check=False)
    net.hosts[1].run("ping -c 1 -W 0.1 198.20.0.1", check=False)
    after = scrape()
    for key, growth in {
        ("forwarded_packets_total",): 8,
        ("interface_packets_total", "e1", "e1", "0"): 4,
        ("interface_packets_total", "e3", "e3", "0"): 0,
        ("dropped_packets_total", "blackhole"): 2,
        ("punted_packets_total", "prohibit"): 1,
    }.items():
        assert after[key] - before[key] == growth, key
    assert after["punted_routes", "prohibit"] == after["port_xdp_mode", "native", "e1"] == 1
    assert after["table_entries", "main.ipv4_routes"] == 5


def test_lookup_agrees_with_linux_on_rules_and_rp_filter(net, api):
    net.namespace.ip("rule add pref 5 dport 80 lookup 7\nroute add default via 10.0.3.2 table 7")
    net.namespace.sysctl("ipv4/conf/e1/rp_filter", 1)
    api.wait(60)
    found = api.lookup("10.0.2.2", iif="e1", protocol="tcp", destination_port=80)
    steps = {step["stage"]: step["detail"] for step in found["data_plane"]["steps"]}
    assert steps == {
        "interface": "e1",
        "rule": "dport 80: lookup 7, then lookup main",
        "table": "7: route 0.0.0.0/0",
    }
    assert found["linux"]["hops"][0]["dev"] == found["data_plane"]["hops"][0]["dev"] == "e3"

    forged = api.lookup("10.0.2.2", "10.0.3.9", "e1")
    assert "rp_filter" in forged["linux"]["type"]
    assert forged["data_plane"]["hops"][0]["reason"] == "rp_filter"
    assert (
        api.lookup("10.0.2.2", iif="e1", size=1500)["data_plane"]["hops"][0]["verdict"] == "forward"
    )
    assert (
        api.lookup("10.0.2.2", iif="e1", size=1501)["data_plane"]["hops"][0]["reason"] == "too_big"
    )
    net.namespace.sysctl("ipv4/conf/e1/rp_filter", 0)
    net.namespace.ip("rule del pref 5")


def test_the_docs_page_needs_nothing_from_elsewhere(shared):
    api = shared.router.api
    page = api.request("GET", "/docs")[1].decode()
    assert "://" not in page
    needed = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert len(needed) >= 3
    assert {api.request("GET", each)[0] for each in needed} == {200}
    assert "Warning" not in shared.router.log()


def test_routes_that_the_trie_has_no_room_for_are_listed_and_explained():
    with triangle("xdp", ["--trie-mib=4"]) as net:
        chance, api = random.Random(1), net.router.api
        hosts = (
            ":".join(f"{chance.randrange(1, 1 << 16):x}" for _ in range(7)) for _ in range(15000)
        )
        net.namespace.ip("\n".join(f"route add fd00:{host} via fc00:2::2" for host in hosts))
        api.wait(120)
        for offloaded, reason in ((True, None), (False, "table_full")):
            page = api.call("GET", "routes", within="fd00::/16", offloaded=offloaded, limit=1)
            (route,) = page["items"]
            (hop,) = api.lookup(route["destination"].removesuffix("/128"))["data_plane"]["hops"]
            assert route["reason"] == hop.get("reason") == reason
