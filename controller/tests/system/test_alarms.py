"""What raises an alarm about filters, against the real kernel in a namespace of its own."""

import os
import select
import socket
from contextlib import closing, contextmanager

import pytest

from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink.filters.alarms import Alarms
from rig.programs import attach_netfilter, attach_tcx

A, B = 11, 12
SHAPER = "tc qdisc add dev b root tbf rate 1mbit burst 10k limit 10k"


@pytest.fixture
def box():
    with Namespace() as namespace:
        namespace.ip(f"link add name a index {A} type veth peer name b index {B}")
        yield namespace


@contextmanager
def watching(box, *, bypass=False):
    with box.entered(), closing(Alarms(bypass)) as alarms:
        assert alarms.poll() == alarms.poll_links([A, B]) == set()
        yield alarms


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("iptables-nft -A FORWARD -j DROP", {0}),
        ("ip xfrm policy add dst 192.0.2.0/24 dir fwd action block", {0}),
        ("ip xfrm policy setdefault fwd block", {0}),
        ("tc filter add dev a egress u32 match u32 0 0", {A}),
        ("tc filter add block 7 u32 match u32 0 0", {0}),
    ],
)
def test_event_names_its_link_unless_it_is_bypassed(box, change, named):
    box.run("tc qdisc add dev a ingress_block 7 clsact")
    with watching(box) as alarms, watching(box, bypass=True) as bypassing:
        box.run(change)
        assert select.select(alarms.filenos(), [], [], 0)[0]
        assert (alarms.read(), alarms.read(), bypassing.read()) == (named, set(), set())


def test_shaper_is_not_bypassed(box):
    with watching(box, bypass=True) as alarms:
        box.run(SHAPER)
        assert alarms.read() == {B}


def test_set_elements_raise_no_alarm(box):
    box.run("nft 'table ip t { set banned { type ipv4_addr; }; }'")
    with watching(box) as alarms:
        box.run("nft 'add element ip t banned { 192.0.2.1 }'")
        assert alarms.read() == set()


def test_lost_events_name_every_link(box):
    with watching(box, bypass=True) as alarms:
        with socket.socket(fileno=os.dup(*alarms.filenos())) as events:
            events.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        box.run("tc -batch -", stdin="qdisc add dev a clsact\nqdisc del dev a clsact\n" * 9)
        assert alarms.read() == {0}


@pytest.mark.parametrize("change", ["-P FORWARD DROP", "-A FORWARD -j DROP"])
def test_legacy_iptables_is_polled(box, change):
    box.run("iptables-legacy -A INPUT -j ACCEPT")
    with watching(box) as alarms, watching(box, bypass=True) as bypassing:
        box.run(f"iptables-legacy {change}")
        assert (alarms.poll(), alarms.poll(), bypassing.poll()) == ({0}, set(), set())


def test_tcx_is_polled_on_the_links_that_were_seen_before(box):
    with watching(box) as alarms:
        alarms.poll_links([A])
        with attach_tcx(box, A, 46), attach_tcx(box, B, 47):
            assert (alarms.poll_links([A, B]), alarms.poll_links([A, B])) == ({A}, set())


def test_bpf_on_a_netfilter_hook_is_polled(box):
    with watching(box) as alarms, attach_netfilter(box, socket.AF_INET, 2):
        assert alarms.poll() == {0}


@pytest.mark.parametrize(("mode", "named"), [("passthru", {A}), ("bridge", set())])
def test_macvlan_that_moves_to_another_namespace_is_polled(box, mode, named):
    with Namespace() as other, watching(box) as alarms:
        box.ip(f"link add link a name up0 type macvlan mode {mode}")
        assert alarms.poll_links([]) == set()
        with other.entered(), open("/proc/thread-self/ns/net") as there:
            path = f"/proc/{os.getpid()}/fd/{there.fileno()}"
            box.ip(f"link set dev up0 netns {path}")
        assert (alarms.poll_links([]), alarms.poll_links([])) == (named, set())
