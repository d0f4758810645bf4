"""Checks what a routing daemon is told over FPM, with frames made by hand and with a real FRR."""

import ipaddress
import json
import select
import shutil
import signal
import socket
import struct
import tempfile
from contextlib import ExitStack

import pytest

from rig import bmv2, frr
from rig.triangle import triangle
from rig.waiting import until

ADDRESS = "127.0.0.1", 2620
FPM = "--fpm", "127.0.0.1:2620"
NEW, DELETE, NEW_NEXTHOP, BGP = 24, 25, 104, 186
CONFIRMED, REFUSED = 0x4000, 0x20000000
ROOM = "--capacity", "main.ipv4_routes=20"


def attribute(kind, value):
    return struct.pack("=HH", 4 + len(value), kind) + value


def message(destination, table=254, source=None, kind=NEW):
    """As zebra sends it with nexthop groups."""
    to, origin = ipaddress.ip_network(destination), source and ipaddress.ip_network(source)
    family = socket.AF_INET if to.version == 4 else socket.AF_INET6
    lengths = to.prefixlen, origin.prefixlen if origin else 0
    body = struct.pack("=8BI", family, *lengths, 0, table if table < 256 else 0, BGP, 0, 1, 0)
    body += attribute(1, to.network_address.packed) + attribute(30, struct.pack("=I", 77))
    body += attribute(2, origin.network_address.packed) if origin else b""
    body += attribute(15, struct.pack("=I", table)) if table >= 256 else b""
    return struct.pack("=IHHII", 16 + len(body), kind, 0x401, 0, 0) + body


def frame(*messages):
    return struct.pack("!BBH", 1, 1, 4 + sum(map(len, messages))) + b"".join(messages)


class HandMadeZebra:
    def __init__(self, net):
        with net.namespace.entered():
            self.socket = socket.create_connection(ADDRESS, timeout=60)
        self.told = {}

    def close(self):
        self.socket.close()

    def ask(self, *messages):
        self.socket.sendall(b"".join(map(frame, messages)))

    def hear(self):
        """The next reply: its destination, table, source and flags."""
        *head, length = struct.unpack("!BBH", self._exactly(4))
        data = self._exactly(length - 4)
        assert (*head, *struct.unpack_from("=IHH", data)) == (1, 1, length - 4, NEW, 1)
        _, bits, source_bits, _, _, protocol, _, kind, flags = struct.unpack_from("=8BI", data, 16)
        assert (protocol, kind) == (BGP, 1)
        found, at = {}, 28
        while at < len(data):
            size, name = struct.unpack_from("=HH", data, at)
            found[name], at = data[at + 4 : at + size], at + size
        destination = f"{ipaddress.ip_address(found[1])}/{bits}"
        source = f"{ipaddress.ip_address(found[2])}/{source_bits}" if source_bits else None
        self.told[destination] = flags
        return destination, *struct.unpack("=I", found[15]), source, flags

    def having(self, flags):
        while select.select([self.socket], [], [], 0)[0]:
            self.hear()
        return {destination for destination, each in self.told.items() if each == flags}

    def _exactly(self, size):
        data = b""
        while len(data) < size:
            data += (more := self.socket.recv(size - len(data)))
            assert more, "the controller hung up"
        return data


def offloaded(net):
    routes = net.router.api.every("routes")
    return {x["destination"] for x in routes if x["protocol"] == "bgp" and x["offloaded"]}


def warnings(net):
    return "\n".join(net.router.status()["warnings"])


@pytest.fixture(scope="module")
def served():
    with triangle("xdp", (*FPM, *ROOM)) as net:
        yield net


@pytest.fixture
def zebra(served):
    made = HandMadeZebra(served)
    yield made
    made.close()
    served.namespace.ip("nexthop flush")
    for family in ("-4", "-6"):
        served.namespace.run(f"ip {family} route flush table all proto bgp")


def test_a_route_is_confirmed_if_the_device_has_it_or_punts_it_for_its_kind(served, zebra):
    served.namespace.ip(
        "link add foreign up type veth peer name other\n"
        "nexthop add id 1 via 10.0.2.2 dev e2\n"
        "nexthop add id 2 via 10.0.3.2 dev e3\n"
        "nexthop add id 77 group 1/2\n"
        "route add 198.18.0.0/24 nhid 77 proto bgp\n"
        "route add 198.18.1.0/24 dev foreign proto bgp\n"
        "route add unreachable 198.18.2.0/24 proto bgp\n"
        "route add 0.0.0.0/0 via 10.0.2.2 table 1000 proto bgp\n"
        "route add 2001:db8::/32 from 2001:db8:1::/48 via fc00:2::2 proto bgp"
    )
    asked = [
        *((f"198.18.{n}.0/24", 254, None) for n in range(3)),
        ("0.0.0.0/0", 1000, None),
        ("2001:db8::/32", 254, "2001:db8:1::/48"),
    ]
    group = struct.pack("=IHHII8x", 24, NEW_NEXTHOP, 1, 0, 0)
    update = message("198.18.0.0/24", kind=DELETE) + message("198.18.0.0/24")
    stream = b"".join(map(frame, (group, update, *(message(*each) for each in asked[1:]))))
    for start in range(0, len(stream), 7):
        zebra.socket.sendall(stream[start : start + 7])
    assert {zebra.hear() for _ in asked} == {(*each, CONFIRMED) for each in asked}
    assert offloaded(served) == {"198.18.0.0/24", "0.0.0.0/0", "2001:db8::/32"}


def test_a_route_that_the_kernel_lacks_is_neither_installed_nor_confirmed(served, zebra):
    served.namespace.ip(
        "route add 198.18.1.0/24 via 10.0.2.2 proto static\n"
        "route add 198.18.2.0/24 via 10.0.2.2 proto bgp\n"
        "route add 198.18.3.0/24 via 10.0.2.2 proto bgp"
    )
    zebra.ask(message("198.18.0.0/24"), message("198.18.1.0/24"), message("198.18.2.0/24", 7))
    zebra.ask(message("198.18.3.0/24"))
    assert zebra.hear() == ("198.18.3.0/24", 254, None, CONFIRMED)
    zebra.ask(message("198.18.3.0/24"))
    assert zebra.hear() == ("198.18.3.0/24", 254, None, CONFIRMED)
    assert "198.18.0.0/24" not in {x["destination"] for x in served.router.api.every("routes")}
    served.namespace.ip("route del 198.18.1.0/24")


def test_what_a_full_table_leaves_out_is_refused_or_taken_back_until_it_has_room(served, zebra):
    def add(names):
        served.namespace.ip("\n".join(f"route add {x} via 10.0.2.2 proto bgp" for x in names))
        zebra.ask(*map(message, names))
        return {zebra.hear()[3] for _ in names}

    first, more = (
        [f"198.18.{n}.0/24" for n in each] for each in (range(0, 60, 6), range(1, 60, 2))
    )
    assert add(first) == {CONFIRMED}
    assert REFUSED in add(more)
    assert set(first) - offloaded(served)
    until(lambda: zebra.having(CONFIRMED) == offloaded(served), "routes to be taken back", 30)
    assert f"that {len(zebra.having(REFUSED))} routes have no room" in warnings(served)

    served.namespace.ip("\n".join(f"route del {each}" for each in more))
    zebra.ask(*(message(each, kind=DELETE) for each in more))
    until(lambda: zebra.having(CONFIRMED) >= set(first), "routes to be confirmed again", 30)
    assert "have no room" not in warnings(served)


GOOD = message("198.18.0.0/24")


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        pytest.param(b"\x01\x02\x00\x04", "start zebra with -M dplane_fpm_nl", id="protobuf"),
        pytest.param(b"\x01\x01\x00\x00", "a frame has the length 0", id="empty"),
        pytest.param(frame(GOOD[:-4]), "does not fit its frame", id="cut"),
        pytest.param(frame(GOOD[:17] + b"\x21" + GOOD[18:]), "is malformed", id="length 33"),
    ],
)
def test_a_malformed_frame_ends_its_connection_and_says_why(served, zebra, sent, cause):
    zebra.socket.sendall(sent)
    with pytest.raises((AssertionError, ConnectionResetError)):
        zebra.hear()
    assert cause in warnings(served)


def test_idle_connections_do_not_displace_the_daemon(served, zebra):
    served.namespace.ip("route add 198.18.0.0/24 via 10.0.2.2 proto bgp")
    zebra.ask(GOOD)
    zebra.hear()
    idle = [HandMadeZebra(served) for _ in range(8)]
    zebra.ask(GOOD)
    assert zebra.hear()[3] == CONFIRMED
    until(lambda: len(select.select([x.socket for x in idle], [], [], 0)[0]) == 5, "five to close")
    for each in idle:
        each.close()
    listening = served.namespace.run("ss -Hltn").stdout
    assert [line.split()[3] for line in listening.splitlines()] == [FPM[1]]


@pytest.mark.long
@pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")
def test_nothing_is_confirmed_while_the_switch_takes_no_writes():
    with triangle("bmv2", FPM) as net:
        zebra = HandMadeZebra(net)
        net.router.switch.send_signal(signal.SIGSTOP)
        try:
            net.namespace.ip("route add 198.18.0.0/24 via 10.0.2.2 proto bgp")
            zebra.ask(GOOD)
            assert not select.select([zebra.socket], [], [], 2)[0]
        finally:
            net.router.switch.send_signal(signal.SIGCONT)
        assert zebra.hear() == ("198.18.0.0/24", 254, None, CONFIRMED)
        zebra.close()


ROUTER = """
fpm address 127.0.0.1 port 2620
router bgp 64501
  bgp suppress-fib-pending
  no bgp ebgp-requires-policy
  neighbor 10.0.2.2 remote-as 64502
  neighbor 10.0.3.2 remote-as 64503
"""
PEER = """
router id 10.0.{n}.2;
protocol device {{ }}
protocol kernel {{ learn; scan time 1; ipv4 {{ import where net ~ 198.18.0.0/15; export all; }}; }}
protocol bgp {{
    local 10.0.{n}.2 as 6450{n};
    neighbor 10.0.{n}.1 as 64501;
    connect delay time 1;
    connect retry time 1;
    ipv4 {{ import all; export all; }};
}}
"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("bird"), reason="bird is not installed")
@pytest.mark.parametrize("flags", [(), ("--compress",)], ids=["plain", "compressed"])
def test_frr_advertises_only_what_the_device_has(tmp_path, flags):
    """Host 2 announces routes, and host 3 learns them from the router."""
    if obstacle := frr.obstacle():
        pytest.skip(obstacle)

    def learned(namespace, protocol):
        routes = json.loads(namespace.run(f"ip -j route show proto {protocol}").stdout)
        return {route["dst"] for route in routes}

    def announce(verb, names):
        net.hosts[2].ip("\n".join(f"route {verb} blackhole {each}" for each in names))

    def agree(count):
        known, advertised = learned(net.namespace, "bgp"), learned(net.hosts[3], "bird")
        return len(known) == count and advertised == offloaded(net)

    first, second, *more = (f"198.18.{2 * n}.0/24" for n in range(60))
    with ExitStack() as stack:
        net = stack.enter_context(triangle("xdp", (*FPM, *ROOM, *flags)))
        zebra = stack.enter_context(frr.running(net.namespace, ROUTER))
        log = stack.enter_context(tempfile.TemporaryFile())
        for n in (2, 3):
            (config := tmp_path / f"{n}.conf").write_text(PEER.format(n=n))
            net.hosts[n].start(["bird", "-f", "-c", config, "-s", tmp_path / f"{n}.ctl"], log)
        announce("add", [first])
        until(lambda: learned(net.hosts[3], "bird") == {first}, "the first route", 90)
        assert json.loads(zebra.vtysh(f"show ip route {first} json"))[first][0]["offloaded"]

        # A withdrawal needs no answer, so it shows that updates still get through.
        net.router.kill_controller()
        announce("add", [second])
        until(lambda: second in learned(net.namespace, "bgp"), "zebra to install it", 30)
        announce("del", [first])
        until(lambda: first not in learned(net.hosts[3], "bird"), "the withdrawal", 30)
        assert not learned(net.hosts[3], "bird")
        net.router.start()
        until(lambda: learned(net.hosts[3], "bird") == {second}, "zebra to ask again", 60)

        announce("add", more)
        until(lambda: agree(59), "only the offloaded routes to be advertised", 60)
        assert 0 < len(learned(net.hosts[3], "bird")) < 20
        announce("del", more[5:])
        until(lambda: agree(6), "the rest to be advertised", 60)
        assert learned(net.hosts[3], "bird") == {second, *more[:5]}
