"""Tests the pure parts with which the tester builds, reads and generates SRv6."""

import re
from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrSegmentRouting

from differential import casebook, generate, needs, prefixes, script
from differential.outcome import Frame, Outcome
from differential.probe import Probe

A, B, C = "2001:db8:a::1", "2001:db8:b::1", "2001:db8:c::1"
PLAIN = Probe("e1", "198.18.0.1")


def leaving(probe, as_probe):
    return Outcome(probe, (Frame("e2", as_probe.frame(1)),), None)


@pytest.mark.parametrize(("segs", "left"), [([A, B, C], 2), ([B, C], 2), ([B, A], 0)])
def test_scapy_builds_the_same_srh_around_a_packet(segs, left):
    probe = Probe.parse(f"e1 to={A} segs={','.join(segs)} carrying to=198.18.0.1".split())
    routing = IPv6ExtHdrSegmentRouting(addresses=segs[::-1], segleft=left)
    expected = IPv6(src="fc00:1::2", dst=A) / routing / IP(PLAIN.packet(7))
    assert probe.packet(7) == bytes(expected)
    assert IPv6(probe.packet(7))[UDP].dport == 9


def test_only_a_label_that_the_router_hashed_is_masked():
    def same(probe, one, other, hashed=True):
        return leaving(probe, one).comparable(False, hashed) == leaving(probe, other).comparable(
            False, hashed
        )

    tunnel = Probe("e1", B, A, label=1, inner=PLAIN)
    assert same(PLAIN, tunnel, replace(tunnel, label=0xFFFFF))
    assert not same(PLAIN, tunnel, replace(tunnel, label=2), hashed=False)
    assert not same(PLAIN, tunnel, replace(tunnel, tos=1))
    assert not same(PLAIN, tunnel, replace(tunnel, inner=replace(PLAIN, ttl=63)))
    assert not same(tunnel, tunnel, replace(tunnel, label=2))


def test_a_ping_that_leaves_a_tunnel_is_no_answer_of_the_routers():
    ping = replace(PLAIN, proto="icmp")
    assert leaving(Probe("e1", A, inner=ping), ping).words() == "e2"
    assert leaving(PLAIN, Probe("e1", A, inner=replace(ping, source="10.0.1.1"))).words() != "e2"


def test_each_detail_of_an_expectation_can_fail():
    seen = leaving(PLAIN, Probe("e1", B, A, inner=PLAIN))
    assert seen.contradicts([("to", B), ("from", f"{C}|{A}"), ("grown", "40")]) is None
    for wrong, right in ((("to", C), B), (("from", C), A), (("grown", "64"), "40")):
        assert seen.contradicts([wrong]) == f"{wrong[0]}={right}"
    answered = leaving(PLAIN, Probe("e1", "10.0.1.2", "10.0.1.1", proto="icmp"))
    assert answered.contradicts([("back", "e1")]) == "back=e2"


@pytest.mark.parametrize("seed", range(4))
def test_no_generated_segment_leads_into_another_policy_or_sid(seed):
    text = str(generate.episode(str(seed), 300, needs.GENERATED))
    steered = re.findall(r"-6 route replace (\S+) .*(?:encap|nhid [45]\d)", text)
    segments = ",".join(re.findall(r"(?:segs|nh6) (\S+)", text)).split(",")
    assert len(steered) > 10
    assert all(ip_network(prefix).subnet_of(prefixes.STEERED) for prefix in steered)
    assert not any(ip_address(segment) in prefixes.STEERED for segment in segments)


def test_a_part_stands_in_for_its_name():
    text = "part one\nverify\ncase first\nuse one\nstop\n"
    assert [(name, body.split()) for name, body in casebook.split(text)] == [
        ("first", ["verify", "stop"])
    ]
    with pytest.raises(script.BadScript, match="use two"):
        list(casebook.split("case first\nuse two\n"))
