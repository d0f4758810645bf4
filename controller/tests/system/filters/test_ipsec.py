"""Checks which IPsec policies count as filters of transit traffic."""

import socket
import struct

from fibmirror.kernel.filters import Reach
from rig.waiting import until
from system.filters.cases import BOTH, IN, OUT, V4, V6, ipsec_case, on


def ipsec_default_case(direction):
    found = on([0], BOTH, f"the default IPsec policy {direction} block")
    command = f"ip xfrm policy setdefault {direction}"
    return [f"{command} block"], found, f"{command} accept"


ANNOUNCED = {
    "ipsec fwd": ipsec_case(
        "src 192.0.2.0/24 dst 198.51.100.0/25 dir fwd", V4, [Reach.DESTINATIONS]
    ),
    "ipsec out": ipsec_case("src 2001:db8:1::/48 dst ::/0 dir out", V6, [Reach.SOURCES]),
    "ipsec for all": ipsec_case("src ::/0 dst ::/0 dir fwd", V6, IN + OUT),
    "ipsec for errors": ipsec_case("src ::/0 dst 2001:db8::/32 dir out", V6, IN + OUT, "flag icmp"),
    "ipsec default fwd": ipsec_default_case("fwd"),
    "ipsec default out": ipsec_default_case("out"),
}

HARMLESS = {
    "ipsec in": ["ip xfrm policy add dst 192.0.2.0/24 dir in action block"],
    "ipsec default in": ["ip xfrm policy setdefault in block"],
    "ipsec for an xfrm link": ["ip xfrm policy add dst 192.0.2.0/24 dir out if_id 7"],
}


def test_expired_ipsec_policy_is_forgotten(box):
    box.run("ip xfrm policy add dst 192.0.2.0/24 dir fwd limit time-hard 2")
    assert box.scan()
    until(lambda: not box.scan(), "the policy to expire")


def test_ipsec_policy_of_one_socket_is_not_a_filter(box):
    ip_xfrm_policy, out = 17, 1
    bypass = struct.pack("=40xH118xB7x", socket.AF_INET, out)
    with box.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as daemon:
        daemon.setsockopt(socket.IPPROTO_IP, ip_xfrm_policy, bypass)
        assert "socket out" in box.namespace.run("ip xfrm policy").stdout
        assert box.first_scan() == {}


def test_ipsec_policies_are_narrowed_to_their_addresses(box):
    selectors = "dst 192.0.2.9/24", "src 10.0.0.0/8 dst 198.51.100.1", "src 203.0.113.0/25"
    box.run(*(f"ip xfrm policy add {each} dir fwd action block" for each in selectors))
    assert box.prefixes(Reach.DESTINATIONS, *V4) == {"192.0.2.0/24", "198.51.100.1/32"}
    assert box.prefixes(Reach.SOURCES, *V4) == {"203.0.113.0/25"}
