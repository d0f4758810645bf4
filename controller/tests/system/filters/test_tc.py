"""Checks which tc filters and qdiscs count as filters of transit traffic."""

import os
import socket

import pytest

from system.filters.cases import (
    BOTH,
    IN,
    OUT,
    PAIR,
    V4,
    V6,
    A,
    B,
    on,
    tc_case,
)

TBF = "tbf rate 1mbit burst 10k limit 10k"


def qdisc_case(kind, *commands):
    found = on([A], BOTH, f"{kind} qdisc on a", OUT)
    return [f"tc {command}" for command in commands], found, "tc qdisc del dev a root"


ANNOUNCED = {
    "tbf": qdisc_case("the tbf", f"qdisc add dev a root {TBF}"),
    "htb": qdisc_case("the htb", "qdisc add dev a root htb"),
    "tbf under mq": qdisc_case(
        "the tbf", "qdisc add dev a root handle 1: mq", f"qdisc add dev a parent 1:2 {TBF}"
    ),
    "fifo with no room": qdisc_case("the pfifo", "qdisc add dev a root pfifo limit 0"),
    "tc ingress qdisc": tc_case("ingress", "ingress", "ip", V4),
    "tc clsact ingress": tc_case("clsact", "ingress", "all", BOTH),
    "tc clsact egress": tc_case("clsact", "egress", "ipv6", V6),
    "tc tagged frames": tc_case("clsact", "ingress", "802.1q", BOTH),
    "tc qdisc deleted": (*tc_case("clsact", "egress", "ip", V4)[:2], "tc qdisc del dev a clsact"),
    "tc shared block": (
        [
            "tc qdisc add dev a ingress_block 7 clsact",
            "tc qdisc add dev b ingress_block 7 clsact",
            "tc filter add block 7 protocol ip u32 match u32 0 0",
        ],
        on([A], V4, "a tc ingress filter on a", IN) | on([B], V4, "a tc ingress filter on b", IN),
        "tc filter del block 7",
    ),
}

HARMLESS = {
    "fifo": ["tc qdisc add dev a root pfifo", "tc qdisc add dev b root bfifo"],
    "mq": ["tc qdisc add dev a root mq"],
    "tc empty qdisc": ["tc qdisc add dev a clsact"],
    "tc arp": tc_case("clsact", "ingress", "arp", [])[0],
}


def test_new_link_does_not_inherit_the_filters_of_its_index(box):
    commands, found, _ = ANNOUNCED["tc clsact ingress"]
    box.run(*commands)
    assert box.scan() == found
    box.ip(f"link del dev a\n{PAIR}")
    assert box.scan() == {}


def test_filter_is_found_although_its_event_was_lost(box):
    noise = (
        "filter add dev b ingress protocol arp prio 1 u32 match u32 0 0\nfilter del dev b ingress\n"
    )
    box.run("tc qdisc add dev b clsact", "tc qdisc add dev a clsact")
    box.scan()
    for fileno in box.filters.filenos():
        with socket.socket(fileno=os.dup(fileno)) as events:
            events.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    box.namespace.run("tc -batch -", stdin=noise * 10)
    commands, found, _ = ANNOUNCED["tc clsact egress"]
    box.run(commands[1])
    assert box.scan() == found


@pytest.mark.long
@pytest.mark.guest("fq_codel", "fq", "cake", "netem", "prio", "sfq")
def test_only_qdiscs_that_just_queue_are_passed_over(box):
    for qdisc in ("fq_codel", "fq", "sfq", "cake", "pfifo_fast"):
        box.run(f"tc qdisc replace dev a root {qdisc}")
        assert box.scan() == {}, qdisc
    for qdisc in ("fq maxrate 1mbit", "cake bandwidth 1mbit", "netem", "cake wash", "prio"):
        box.run(f"tc qdisc replace dev a root {qdisc}")
        assert box.scan() == on([A], BOTH, f"the {qdisc.split()[0]} qdisc on a", OUT)
    box.run("tc qdisc replace dev a root handle 5: fq_codel")
    assert box.scan() == {}
    box.run("tc filter add dev a parent 5: protocol arp u32 match u32 0 0")
    assert box.scan() == on([A], BOTH, "a filter of the fq_codel qdisc on a", OUT)
