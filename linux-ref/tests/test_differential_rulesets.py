"""Plays generated rulesets on each target, and on an XDP program with a planted fault."""

import pytest
from test_differential import NEEDS_BMV2
from test_differential_faults import faulty_xdp

from differential.divergence import Divergence
from differential.pair import Subject
from differential.rulesets import soak

BMV2 = pytest.param("bmv2", marks=NEEDS_BMV2)
SHORT, LONG = {"xdp": 50, "bmv2": 15}, {"xdp": 500, "bmv2": 100}


def check(target, totals):
    assert totals.share >= soak.LEAST_SHARE
    assert totals.counts["dropped by the data plane"] > totals.rulesets
    assert totals.counts["stateful rulesets"] > 0
    assert totals.counts["offloaded under a stateful ruleset"] > 0 or target == "bmv2"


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


def test_a_firewall_that_takes_one_port_for_the_other_is_caught(tmp_path):
    right = "key->destination_ports = words[1];"
    subject = faulty_xdp(tmp_path, "firewall.h", right, right.replace("1", "0"))
    with pytest.raises(Divergence) as caught:
        soak.run(subject, 1, range(SHORT["xdp"]))
    assert caught.value.kind == "frames"
