"""Tests what Linux changes with no netlink event: link states, lifetimes and exceptions.

Host 1 sends each packet, and hosts 2 and 3 are the gateways. One router serves all of a target's
tests, so each uses prefixes of its own.
"""

import select
import socket
import struct
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from rig import bmv2
from rig.triangle import triangle
from rig.waiting import until

ETHER_TYPES = {4: b"\x08\x00", 6: b"\x86\xdd"}
ROUTER = "fe80::99"  # as which host 2 advertises
HIGH, LOW = 0x08, 0x18
FOR_EVER = 0xFFFFFFFF
NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")


def packed(text):
    return ip_address(text).packed


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    return struct.pack("!H", -total % 0xFFFF)


def ip_packet(source, to, protocol, payload, ttl=64):
    ends = packed(source) + packed(to)
    if ":" in to:
        return struct.pack("!IHBB", 6 << 28, len(payload), protocol, ttl) + ends + payload
    start = struct.pack("!BBHHHBB", 0x45, 0, 20 + len(payload), 1, 0x4000, ttl, protocol)
    return start + checksum(start + ends) + ends + payload


class Lab:
    def __init__(self, net, stack):
        self.net, self.ip, self.sysctl = net, net.namespace.ip, net.namespace.sysctl
        self.wait = net.router.wait
        self.taps, self.macs, self.sent = {}, {}, 0
        for n, host in net.hosts.items():
            with host.entered():
                tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
            self.taps[n] = stack.enter_context(tap)
            tap.bind(("eth0", 3))
            shown = self.ip(f"link show e{n}").split("link/ether ")[1].split()[0]
            self.macs[n] = bytes.fromhex(shown.replace(":", ""))
            own = tap.getsockname()[4].hex(":")
            # The collector removes IPv6 exceptions whose gateway is not marked as a router.
            for address in (f"10.0.{n}.2", f"fc00:{n}::2", ROUTER):
                self.ip(f"neigh replace {address} dev e{n} lladdr {own} nud permanent router")
        self.ip("route add default via 10.0.3.2\nroute add default via fc00:3::2 metric 2000")
        self.sysctl("ipv6/conf/e2/accept_ra", 2)

    def send(self, host, packet):
        tap = self.taps[host]
        tap.send(self.macs[host] + tap.getsockname()[4] + ETHER_TYPES[packet[0] >> 4] + packet)

    def verdict(self, to, size=100):
        """Who forwarded a packet, and which host got it. A host's own MAC is left out."""
        self.sent += 1
        mark = f"packet {self.sent}.".encode().ljust(size - (40 if ":" in to else 20), b".")
        packet = ip_packet("fc00:1::2" if ":" in to else "10.0.1.2", to, 253, mark)
        passed_on = ip_packet("fc00:1::2" if ":" in to else "10.0.1.2", to, 253, mark, ttl=63)
        before = self.net.router.forwarded()
        self.send(1, packet)
        while ready := select.select(self.taps.values(), [], [], 10)[0]:
            for host, tap in self.taps.items():
                frame = tap.recv(2000) if tap in ready else b""
                who = "kernel"
                if frame[14:] == passed_on:
                    who = "dataplane" if self.net.router.forwarded() > before else who
                    mac = frame[:6]
                    return (who, host) if mac == tap.getsockname()[4] else (who, host, mac.hex())
                if host == 1 and frame[6:12] == self.macs[1] and mark[:12] in frame:
                    return who, "error"
        raise AssertionError(f"nothing came of a packet to {to}")

    def icmp6(self, source, to, kind, body):
        start = bytes([kind, 0])
        pseudo = packed(source) + packed(to) + struct.pack("!II", 4 + len(body), 58)
        message = start + checksum(pseudo + start + body) + body
        self.deliver("Icmp6InMsgs", ip_packet(source, to, 58, message, ttl=255))

    def icmp(self, kind, code, body):
        start = bytes([kind, code])
        message = start + checksum(start + body) + body
        self.deliver("InMsgs", ip_packet("10.0.2.2", "10.0.2.1", 1, message))

    def deliver(self, counter, packet):
        def count():
            if packet[0] >> 4 == 6:
                return self.net.namespace.ipv6_counter(counter)
            rows = self.net.namespace.run("grep Icmp: /proc/net/snmp").stdout.splitlines()
            return int(dict(zip(*map(str.split, rows), strict=True))[counter])

        before = count()
        self.send(2, packet)
        until(lambda: count() > before, "the kernel to get the message")

    def advertise(self, lifetime, *options, flags=0):
        body = struct.pack("!BBHII", 0, flags, lifetime, 0, 0) + b"".join(options)
        self.icmp6(ROUTER, "fc00:2::1", 134, body)

    def await_expiry(self, to):
        until(lambda: "dev e3" in self.ip(f"route get {to}"), "the route to expire")
        until(lambda: (self.wait(), self.verdict(to))[1] == ("dataplane", 3), "the backup", 5)


@pytest.fixture(scope="module", params=["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def lab(request):
    with triangle(request.param) as net, ExitStack() as stack:
        yield Lab(net, stack)


def route_option(network, lifetime, flags=0):
    return struct.pack("!BBBBI", 24, 3, 48, flags, lifetime) + packed(network)


def prefix_option(network, lifetime):
    return struct.pack("!BBBBIII", 3, 4, 64, 0x80, lifetime, 0, 0) + packed(network)


@pytest.mark.parametrize("state", ["dormant", "testing"])
def test_a_link_that_is_not_operational_is_down_for_inline_ipv6_alone(lab, state):
    for family in ("ipv4", "ipv6"):
        lab.sysctl(f"{family}/conf/e2/ignore_routes_with_linkdown", 1)
    lab.ip(
        "route replace 198.18.1.0/24 via 10.0.2.2\n"
        "route replace 2001:db8:1::/48 via fc00:2::2\n"
        "nexthop replace id 1 via fc00:2::2 dev e2\n"
        "route replace 2001:db8:2::/48 nhid 1\n"
        f"link set e2 state {state}"
    )
    try:
        lab.wait()
        assert lab.verdict("2001:db8:1::1") == ("dataplane", 3)
        assert lab.verdict("198.18.1.1") == lab.verdict("2001:db8:2::1") == ("dataplane", 2)
        # Linux does not mark a route that comes later, so the link no longer tells which are.
        lab.ip("route replace 2001:db8:3::/48 via fc00:2::2 dev e2 onlink")
        lab.wait()
        assert lab.verdict("2001:db8:3::1") == ("kernel", 2)
        assert lab.verdict("2001:db8:1::1") == ("kernel", 3)
    finally:
        lab.ip("link set e2 state up")
    lab.wait()
    assert lab.verdict("2001:db8:1::1") == ("dataplane", 2)


def test_lifetimes_that_are_shortened_and_renewed_in_place_are_followed(lab):
    def announce(lifetime, default):
        options = route_option("2001:db8:10::", lifetime), prefix_option("2001:db8:11::", lifetime)
        lab.advertise(default, *options)

    lab.sysctl("ipv6/conf/e2/accept_ra_rt_info_max_plen", 64)
    announce(FOR_EVER, 1800)
    lab.ip("address add 2001:db8:12::1/64 dev e2")
    lab.ip("route add 2001:db8:13::/48 via fc00:2::2 expires 1800")
    places = ["2001:db8:f::2", *(f"2001:db8:{n}::2" for n in (10, 11, 12, 13))]
    mac = lab.taps[2].getsockname()[4].hex(":")
    for to in places[2:4]:
        lab.ip(f"neigh add {to} dev e2 lladdr {mac}")
    lab.wait()
    assert {lab.verdict(to) for to in places} == {("dataplane", 2)}

    announce(1, 1)
    lab.ip("address change 2001:db8:12::1/64 dev e2 valid_lft 1 preferred_lft 1")
    # The kernel refuses this one, but takes its lifetime.
    lab.net.namespace.run("ip route append 2001:db8:13::/48 via fc00:2::2 expires 1", check=False)
    for to in places:
        lab.await_expiry(to)

    announce(1800, 1800)
    lab.wait()
    assert {lab.verdict(to) for to in places[:3]} == {("dataplane", 2)}
    announce(0, 0)


def test_an_advertised_preference_is_followed(lab):
    lab.sysctl("ipv6/conf/e2/accept_ra_rt_info_max_plen", 64)
    lab.ip("route add 2001:db8:20::/48 via fc00:3::2")
    for preference, host in ((HIGH, 2), (LOW, 3)):
        lab.advertise(0, route_option("2001:db8:20::", FOR_EVER, preference))
        lab.wait()
        assert lab.verdict("2001:db8:20::1") == ("dataplane", host)


def test_an_advertised_mtu_is_followed_down_and_up(lab):
    lab.ip("route add 2001:db8:31::/48 via fc00:2::2 mtu 1450")
    lab.wait()
    for mtu, expected in ((1300, ("kernel", "error")), (1500, ("dataplane", 2))):
        lab.advertise(1800, struct.pack("!BBHI", 5, 1, 0, mtu))
        lab.wait()
        assert lab.verdict("2001:db8:30::1", 1400) == expected
    # A route's own MTU went down with the link's, and did not come back up.
    assert lab.verdict("2001:db8:31::1", 1400) == ("kernel", "error")
    lab.advertise(0)


def test_a_cached_redirect_is_left_to_linux_until_it_goes(lab):
    for scope in ("all", "e2"):
        lab.sysctl(f"ipv4/conf/{scope}/accept_redirects", 1)
    lab.ip("route add 198.18.4.0/24 via 10.0.2.2")
    lab.ip("neigh add 10.0.2.3 dev e2 lladdr 02:00:00:00:02:03")
    quoted = ip_packet("10.0.2.1", "198.18.4.1", 1, bytes(8))
    lab.icmp(5, 1, packed("10.0.2.3") + quoted)
    lab.wait()
    assert lab.verdict("198.18.4.1") == ("kernel", 2, "020000000203")
    assert lab.verdict("198.18.4.2") == ("dataplane", 2)
    lab.ip("route flush cache")
    lab.wait()
    assert lab.verdict("198.18.4.1") == ("dataplane", 2)


def test_an_ipv4_path_mtu_counts_only_if_it_is_locked(lab):
    lab.ip("route add 198.18.5.0/24 via 10.0.2.2")
    for to, mtu in (("198.18.5.1", 1000), ("198.18.5.2", 300)):
        lab.icmp(3, 4, struct.pack("!I", mtu) + ip_packet("10.0.2.1", to, 1, bytes(8)))
    lab.wait()
    assert lab.verdict("198.18.5.1", 1200) == ("dataplane", 2)
    # ip_mtu_locked makes Linux 6.1 and 6.12 refuse it, so the choice is the kernel's.
    assert lab.verdict("198.18.5.2", 1200)[0] == "kernel"


def test_a_path_mtu_and_the_mtu_of_one_hop_are_found_at_a_start(lab):
    def shrink(to):
        quoted = ip_packet("fc00:2::1", to, 58, bytes([129, 0, 0, 0, 0, 0, 0, 0]))
        lab.icmp6("fc00:2::2", "fc00:2::1", 2, struct.pack("!I", 1300) + quoted)

    lab.ip("route add 2001:db8:40::/48 via fc00:2::2")
    shrink("2001:db8:40::1")
    lab.net.router.stop_controller()
    lab.ip("route add 2001:db8:41::/48 via fc00:2::2")
    lab.ip("route append 2001:db8:41::/48 via fc00:3::2 mtu 1300")
    lab.net.router.start()
    shrink("2001:db8:40::2")
    lab.wait()
    assert lab.verdict("2001:db8:40::1", 1400) == ("kernel", "error")
    assert lab.verdict("2001:db8:40::2", 1400) == ("kernel", "error")
    assert lab.verdict("2001:db8:40::3", 1400) == ("dataplane", 2)
    verdicts = {lab.verdict(f"2001:db8:41::{n}", 1400) for n in range(24)}
    assert verdicts == {("kernel", 2), ("kernel", "error")}
