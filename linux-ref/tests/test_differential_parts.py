"""Tests the pure parts of the differential tester."""

import ipaddress

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from differential import casebook, generate, needs, prefixes, script
from differential.outcome import Frame, Outcome
from differential.probe import Probe, serial_in
from differential.rule_walk import CannotEvaluate, tables
from differential.shrink import minimise
from differential.spread import FLOWS, wrong_shares


@pytest.mark.parametrize("to", ["198.18.0.1", "2001:db8::1"])
@pytest.mark.parametrize("proto", ["udp", "tcp", "icmp"])
def test_scapy_computes_the_same_lengths_and_checksums(to, proto):
    frame = Probe("e1.100", to, proto=proto, size=101, tos=0xB8).frame(7)
    parsed = Ether(frame)
    network = parsed[IPv6 if ":" in to else IP]
    assert (parsed[Dot1Q].vlan, network.dst, len(network), serial_in(frame)) == (100, to, 101, 7)
    assert network.haslayer({"udp": UDP, "tcp": TCP}.get(proto, type(network.payload)))
    for layer in (network, network.payload):
        for name in {"chksum", "cksum", "len", "plen"} & set(layer.fields):
            delattr(layer, name)
    assert bytes(parsed) == frame


def test_only_the_id_of_the_routers_own_icmp_is_masked():
    probe = Probe("e1", "198.18.0.1", proto="icmp")

    def seen(sender, serial_for_id):
        data = bytearray(Probe("e1", probe.to, sender, proto="icmp").frame(1))
        data[18:20] = serial_for_id.to_bytes(2, "big")
        return Outcome(probe, (Frame("e2", bytes(data)),), None).comparable()

    assert seen("10.0.1.1", 1) == seen("10.0.1.1", 2)
    assert seen(probe.sender, 1) != seen(probe.sender, 2)


def test_an_episode_depends_only_on_its_seed_and_survives_being_written_out():
    episode = generate.episode("1/0", 300, needs.GENERATED)
    assert episode == generate.episode("1/0", 300, needs.GENERATED)
    assert episode != generate.episode("1/1", 300, needs.GENERATED)
    assert script.parse(str(episode)) == episode
    assert needs.of(episode) == needs.GENERATED


@pytest.mark.parametrize("seed", range(8))
def test_an_episode_keeps_to_its_features_and_to_test_addresses(seed):
    episode = generate.episode(str(seed), 300, ())
    assert needs.of(episode) == set()
    ranges = (prefixes.DESTINATIONS, prefixes.CONNECTED, prefixes.SOURCES)
    for probe in (step.probe for step in episode.steps if isinstance(step, script.SendStep)):
        for address in map(ipaddress.ip_address, (probe.to, probe.sender)):
            assert any(address in allowed[probe.family] for allowed in ranges)


def test_every_written_packet_says_who_must_handle_it():
    for name, case in casebook.load().items():
        sends = [
            step for step in case.steps if isinstance(step, (script.SendStep, script.SpreadStep))
        ]
        assert sends, name
        assert all(isinstance(step, script.SpreadStep) or step.expected for step in sends), name


@pytest.mark.parametrize(
    "line",
    [
        "route add default via 10.0.1.2",
        "send e9 to=198.18.0.1",
        "send e1 to=nowhere",
        "send e1 to=198.18.0.1 colour=red",
        "send e1 to=198.18.0.1 ttl=300",
        "send e1 to=198.18.0.1 => somebody e2",
        "spread e1 to=198.18.0.1 => dataplane e2:100",
        "until ip link",
        "targets tofino",
    ],
)
def test_a_bad_line_is_named(line):
    with pytest.raises(script.BadScript, match=line):
        script.parse(line)


def test_minimise_keeps_exactly_the_items_that_matter():
    assert minimise(list(range(500)), lambda items: {3, 250, 499} <= set(items)) == [3, 250, 499]


def test_shares_tell_a_weight_that_is_off_by_one():
    wanted = {"e1": 0.25, "e2": 0.75}
    assert wrong_shares(["e1"] * 160 + ["e2"] * 440, wanted) is None
    for e1 in (0, 1 / 3):  # 0:2 and 2:4 for 1:3
        assert wrong_shares(["e1"] * round(FLOWS * e1) + ["e2"] * round(FLOWS * (1 - e1)), wanted)
    assert wrong_shares(["e1"] * 150 + ["e2"] * 449 + ["e4"], wanted)
    assert wrong_shares(["e1", "e2"], {})


def test_the_rule_walk_follows_goto_and_not_and_stops_at_a_reject():
    rules = [
        {"priority": 1, "src": "172.16.0.0", "srclen": 24, "goto": 3},
        {"priority": 2, "table": "7"},
        {"priority": 3, "not": None, "iif": "e2", "table": "8"},
        {"priority": 4, "dst": "198.18.0.9", "fwmark": "0x1", "table": "9"},
        {"priority": 5, "action": "6"},
        {"priority": 6, "table": "254"},
    ]

    def walk(*packet):
        return [rule["table"] for rule in tables(rules, Probe(*packet), None)]

    assert walk("e1", "198.18.0.1") == [7, 8]
    assert walk("e1", "198.18.0.1", "172.16.0.1") == [8]
    assert walk("e2", "198.18.0.1") == [7]
    with pytest.raises(CannotEvaluate):
        walk("e1", "198.18.0.9")
