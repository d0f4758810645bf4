"""Plays generated rulesets on each target."""

import pytest

from differential.pair import Subject
from differential.rulesets import soak
from rig import bmv2

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
BMV2 = pytest.param("bmv2", marks=NEEDS_BMV2)
SHORT, LONG = {"xdp": 30, "bmv2": 12}, {"xdp": 500, "bmv2": 100}


def check(target, totals):
    assert totals.share >= soak.LEAST_SHARE
    assert totals.counts["dropped by the data plane"] > totals.rulesets
    assert totals.counts["stateful rulesets"] > 0
    assert totals.counts["offloaded under a stateful ruleset"] > 0 or target == "bmv2"


@pytest.mark.long("bmv2")
@pytest.mark.parametrize("target", ["xdp", BMV2])
def test_generated_rulesets_show_no_difference(target):
    check(target, soak.run(Subject(target), 1, range(SHORT[target])))


@pytest.mark.long
@pytest.mark.parametrize("target", ["xdp", BMV2])
def test_many_more_rulesets_show_no_difference(target):
    check(target, soak.run(Subject(target), 2, range(LONG[target])))


@pytest.mark.long
@pytest.mark.guest("vlan", "vrf")
@pytest.mark.parametrize("target", ["xdp", BMV2])
def test_rulesets_over_vlans_and_a_vrf_show_no_difference(target):
    check(target, soak.run(Subject(target), 1, range(5, 15)))
