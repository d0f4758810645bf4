"""Checks what a scan for filters reads again, and what it does when it cannot read."""

import sys

import pytest

from fibmirror.kernel.filters import Reach
from fibmirror.netlink.framing import Netlink
from system.filters.cases import BOTH, SCAN, V4, V6, A, B, ipsec_case, nft_case, on, tc_case


def test_nothing_is_dumped_again_until_something_relevant_changes(box, monkeypatch):
    for commands, _, _ in (
        nft_case("netdev", "ingress devices = { a, b }", [A, B], BOTH),
        ipsec_case("src 192.0.2.0/24 dst 198.51.100.0/25 dir fwd", V4, [Reach.DESTINATIONS]),
        tc_case("clsact", "egress", "ipv6", V6),
    ):
        box.run(*commands)
    box.run("nft 'add set netdev t banned { type ipv4_addr; }'")
    found = box.scan()
    monkeypatch.setattr(Netlink, "dump", lambda *_: pytest.fail("dumped again"))
    box.run("nft 'add element netdev t banned { 192.0.2.1 }'")
    box.run("ip link set dev a mtu 1400")
    assert not box.filters.changed()
    assert box.scan() == found


def test_what_cannot_be_read_counts_as_a_filter_everywhere(box):
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", sys.executable, "-c", SCAN]
    unread = "any nftables rules (which cannot be read: Operation not permitted)"
    lines = box.namespace.run(powerless).stdout.splitlines()
    assert all(any(str(key) in x and unread in x for x in lines) for key in on([0], BOTH, ""))


def test_reading_recovers_after_a_failure(box, monkeypatch):
    def fail(*_):
        raise TimeoutError("timed out")

    box.run("tc qdisc add dev a clsact")
    with monkeypatch.context() as patch:
        patch.setattr(Netlink, "dump", fail)
        assert box.scan() == on(
            [0], BOTH, "any tc filters and qdiscs (which cannot be read: timed out)"
        )
    assert box.scan() == {}
