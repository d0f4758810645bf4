"""Tests how topology.json is read, and the addresses and routes that it is given."""

import json

import pytest

from fibmirror.errors import FibmirrorError
from fibmirror.mininet.lab import runtime_files, topology
from fibmirror.mininet.lab.layout import Addressing
from fibmirror.mininet.lab.settings import LabSettings

SMALL = {"hosts": ["h1", "h2"], "switches": ["s1"], "links": [["h1", "s1"], ["s1", "h2"]]}


@pytest.fixture
def laid_out(tmp_path):
    def read(content=None, version=4, **changes):
        path = tmp_path / "topology.json"
        path.write_bytes(content or json.dumps(SMALL | changes).encode())
        return Addressing(topology.read(path), version)

    return read


def with_h1(**settings):
    return {"hosts": {"h1": settings, "h2": {"ip": "10.0.2.2/24"}}}


def with_link(*link):
    return {"links": [*SMALL["links"], list(link)], "switches": ["s1", "s2"]}


def test_bare_names_get_addresses_ports_and_every_shortest_path(laid_out):
    square = [["s1", "s2"], ["s1", "s3"], ["s4", "s2"], ["s3", "s4"], ["s2", "s3"]]
    layout = laid_out(
        switches=["s1", "s2", "s3", "s4"], links=[*square, ["s1", "h1"], ["h2", "s4"]]
    )
    assert list(layout.switch_commands("s1")) == [
        "address add 172.16.0.5/30 dev swp2",
        "address add 172.16.0.9/30 dev swp3",
        "address add 10.0.1.254/24 dev swp1",
        "route add 10.0.2.0/24 nexthop via 172.16.0.6 nexthop via 172.16.0.10",
    ]
    assert "route add 10.0.2.0/24 nexthop via 172.16.0.13" in layout.switch_commands("s2")


def test_gateway_is_taken_from_the_commands_and_none_is_run(laid_out):
    commands = ["route add default gw 10.0.1.0 dev eth0", "arp -s 10.0.1.0 02::1", "reboot"]
    layout = laid_out(**with_h1(ip="10.0.1.1/31", mac="08-00-00-00-01-AA", commands=commands))
    assert list(layout.host_commands("h1")) == [
        "link set eth0 address 08:00:00:00:01:aa",
        "address add 10.0.1.1/31 dev eth0",
        "route add default via 10.0.1.0 dev eth0 onlink",
    ]
    assert layout.topology.ignored == ["the command 'reboot'"]


def test_hosts_that_share_a_subnet_are_routed_one_by_one(laid_out):
    assert list(laid_out(**with_h1(ip="10.0.2.1/24")).switch_commands("s1")) == [
        "address add 10.0.2.254 peer 10.0.2.1/32 dev swp1",
        "address add 10.0.2.254 peer 10.0.2.2/32 dev swp2",
    ]


def test_links_keep_out_of_the_hosts_subnets(laid_out):
    layout = laid_out(**with_h1(ip="172.16.0.1/12"), **with_link("s1", "s2"))
    assert "address add 100.64.0.6/30 dev swp1" in layout.switch_commands("s2")


@pytest.mark.parametrize(
    "host",
    [
        {"ip": "2001:DB8:1::9/64"},
        {"ip": "10.0.1.1/24", "ipv6": "2001:db8:1::9/64"},
        {"commands": ["ip -6 addr add 2001:db8:1::9/64 dev eth0"]},
    ],
)
def test_ipv6_address_is_taken_and_the_other_hosts_keep_out_of_its_subnet(laid_out, host):
    layout = laid_out(version=6, **with_h1(**host), **with_link("s1", "s2"))
    assert list(layout.host_commands("h1")) == [
        "address add 2001:db8:1::9/64 dev eth0",
        "route add default via 2001:db8:1::fe dev eth0 onlink",
    ]
    assert list(layout.switch_commands("s2")) == [
        "address add fd00:0:1::2/64 dev swp1",
        "route add 2001:db8:1::/64 nexthop via fd00:0:1::1",
        "route add 2001:db8:2::/64 nexthop via fd00:0:1::1",
    ]


def test_ipv6_command_that_cannot_be_followed_is_only_named(laid_out):
    commands = ["ip -6 route add default via ff02::2", "ip addr add fe80::9/64 dev eth0"]
    layout = laid_out(version=6, **with_h1(commands=commands))
    assert layout.sites == laid_out(version=6).sites
    assert layout.topology.ignored == [f"the command {each!r}" for each in commands]


GROUPS = {"multicast_group_entries": [{"multicast_group_id": 1, "replicas": []}]}


@pytest.mark.parametrize("place", ["exercise/topo", "elsewhere", "exercise"])
def test_runtime_json_is_found_beside_the_file_or_as_in_the_tutorials(tmp_path, monkeypatch, place):
    for folder in ("exercise/topo", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    (entries := tmp_path / place / "s1.json").write_text(json.dumps(GROUPS))
    file = tmp_path / "exercise/topo/topology.json"
    file.write_text(json.dumps(SMALL | {"switches": {"s1": {"runtime_json": "s1.json"}}}))
    found = runtime_files.usable(topology.read(file), LabSettings("bmv2", tmp_path))
    assert found == ({"s1": entries}, [])


@pytest.mark.parametrize(
    ("given", "settings", "warning"),
    [
        ("gone.json", {}, "s1 starts without its runtime_json: there is no file gone.json in"),
        ("s1.json", {}, "entry 1: 'MyIngress.ipv4_lpm' is not a table"),
        (["s1.json"], {}, "['s1.json'] is not the name of a file"),
        ("s1.json", {"entries": "all.json"}, "of s1 is not used: all.json takes its place"),
    ],
)
def test_runtime_json_that_cannot_be_used_is_a_warning(
    laid_out, tmp_path, given, settings, warning
):
    tutorial = {"table_entries": [{"table": "MyIngress.ipv4_lpm"}], **GROUPS}
    (tmp_path / "s1.json").write_text(json.dumps(tutorial))
    read = laid_out(switches={"s1": {"runtime_json": given}}).topology
    files, (said,) = runtime_files.usable(read, LabSettings("bmv2", tmp_path, **settings))
    assert (files, warning in said) == ({}, True)


@pytest.mark.parametrize(
    ("rest", "netem"),
    [(["0", 0.5], "rate 500000bit"), ([5], "delay 5ms"), (["2.5 ms", None], "delay 2.5ms")],
)
def test_delay_and_bandwidth(laid_out, rest, netem):
    assert laid_out(**with_link("s1", "s2", *rest)).topology.cables[-1].netem == netem


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_from_windows(laid_out, encoding):
    content = json.dumps(SMALL, indent=2).replace("\n", "\r\n").encode(encoding)
    assert laid_out(content).sites == laid_out().sites


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"content": b'{\n"hosts": [,]}'}, "line 2: not valid JSON"),
        ({"content": b"[]"}, "a topology is an object"),
        ({"content": b'{"hosts": {"h1": {}, "h1": {}}}'}, "the key 'h1' is given twice"),
        ({"links": []}, "it has no 'links'"),
        ({"hosts": ["h1", "h2", "h3"]}, "h3 has no link"),
        ({"hosts": ["h1", "h 2"]}, "'h 2' is not a name"),
        ({"hosts": ["h1", "h2", "s1"]}, "s1 is both a host and a switch"),
        (with_h1(ip="10.0.1.300/24"), "host h1: '10.0.1.300/24' is not an address"),
        (with_h1(ip="127.0.0.2/8"), "127.0.0.2 cannot be routed"),
        (with_h1(ip="10.0.2.2/16"), "two hosts have the address 10.0.2.2"),
        (with_h1(ipv6="2001:db8::g/64"), "is not an address like 2001:db8:1::1/64"),
        (with_h1(ipv6="fe80::1/64"), "fe80::1 cannot be routed"),
        (with_h1(ip="fc00::1/64", ipv6="fc00::2/64"), '"ip" and "ipv6" are both IPv6'),
        (with_h1(IP="10.0.1.1/24"), "did you mean ip?"),
        (with_h1(mac="01:00:00:00:00:01"), "is not a unicast MAC"),
        (with_h1(commands=["route add default gw 10.0.2.2"]), "gateway 10.0.2.2 is a host's"),
        (with_link("s1", "s22"), "did you mean s2?"),
        (with_link("s1-p1", "s1-p2"), "a link joins a switch to a host or to another switch"),
        (with_link("h1", "s2"), "host h1 has more than one link"),
        (with_link("s1-p0", "s2"), "ports are numbered from 1 to 64"),
        (with_link("s1", "s2", "soon"), "'soon' is not a delay"),
        (with_link("s1", "s2", 0, "fast"), "'fast' is not a bandwidth"),
        ({"links": [["h1", "s1-p1"], ["h2", "s1-p1"]]}, "two links use the port s1-p1"),
        ({"switches": ["s1", "s2"], "links": [["h1", "s1"], ["h2", "s2"]]}, "no path from s1"),
    ],
)
def test_mistake_is_named(laid_out, changes, complaint):
    with pytest.raises(FibmirrorError) as refusal:
        laid_out(**changes)
    assert complaint in str(refusal.value)
