"""Runs the labs with routing daemons and SRv6. Each demo proves by counters who forwarded."""

import pytest

from rig import bmv2

pytestmark = pytest.mark.xdist_group("labs")

TARGETS = "bmv2 and xdp" if bmv2.installed() else "xdp"


def test_fabric_of_frr_and_bird_reconverges_in_the_data_planes(labs):
    printed = labs.demo("--lab=fabric")
    assert f"All 5 steps held on {TARGETS}:" in printed
    assert "proto bgp" in printed
    assert "proto bird" in printed


@pytest.mark.long
@pytest.mark.guest("srv6", "vrf", "vlan")
def test_tenants_cross_xdp_gateways_waypoints_and_plain_linux(labs):
    printed = labs.demo("--lab=srv6")
    assert f"All 7 steps held on {TARGETS}:" in printed
    assert printed.count("in segments of 8948 bytes") == 4


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.guest("srv6", "vrf", "vlan")
def test_l3vpn_from_frr_is_forwarded_by_the_data_planes(labs):
    assert f"All 4 steps held on {TARGETS}:" in labs.demo("--lab=l3vpn")
