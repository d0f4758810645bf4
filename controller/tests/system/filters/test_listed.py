"""Runs the cases that the module of each kind of filter lists as ANNOUNCED or HARMLESS."""

import pytest

from system.filters import test_ipsec, test_iptables, test_nftables, test_tc

ANNOUNCED = [
    pytest.param(*case, id=name)
    for kind in (test_ipsec, test_nftables, test_tc)
    for name, case in kind.ANNOUNCED.items()
]
HARMLESS = [
    pytest.param(commands, id=name)
    for kind in (test_ipsec, test_iptables, test_nftables, test_tc)
    for name, commands in kind.HARMLESS.items()
]


@pytest.mark.parametrize(("commands", "found", "undo"), ANNOUNCED)
def test_filter_is_announced_found_and_forgotten(box, commands, found, undo):
    for command in commands:
        box.scan()
        box.run(command)
    assert box.announced()
    assert box.scan() == found
    assert not box.filters.changed()
    assert box.scan() == box.first_scan() == found
    box.run(undo)
    assert box.announced()
    assert box.scan() == {}


@pytest.mark.parametrize("commands", HARMLESS)
def test_what_transit_packets_never_meet_is_not_a_filter(box, commands):
    box.run(*commands)
    assert box.scan() == box.first_scan() == {}
