"""Checks which BPF programs on tcx and netfilter hooks count as filters of transit traffic."""

import sys

import pytest

from fibmirror.kernel.values import Family
from fibmirror.mininet.namespace import Namespace
from rig.programs import attach_netfilter, attach_tcx
from rig.waiting import until
from system.filters.cases import BOTH, SCAN, SIDES, V4, V6, A, B, on, reassembly


@pytest.mark.parametrize(("side", "hook"), [("ingress", 46), ("egress", 47)])
def test_tcx_programs_are_polled(box, side, hook):
    with attach_tcx(box.namespace, B, hook):
        assert box.scan() == on([B], BOTH, f"a tcx {side} program on b", SIDES[side])
    until(lambda: not box.scan(), "the program to go")


def test_one_scan_finds_the_tcx_programs_of_every_link(box):
    box.scan()
    with attach_tcx(box.namespace, A, 46), attach_tcx(box.namespace, B, 47):
        assert {index for _, index, _ in box.scan()} == {A, B}


def test_bpf_on_a_netfilter_hook_counts_only_in_its_own_namespace(box):
    with Namespace() as other, attach_netfilter(other, Family.IPV4, 2):
        assert box.scan() == {}
        with attach_netfilter(box.namespace, Family.IPV6, 2):
            assert box.scan().keys() == on([0], V6, "").keys()
    until(lambda: not box.scan(), "the program to go")


@pytest.mark.parametrize(("flags", "families"), [(0, []), (1, V4)])
def test_bpf_on_the_input_hook_matters_only_if_it_asks_for_reassembly(box, flags, families):
    with attach_netfilter(box.namespace, Family.IPV4, 1, flags):
        assert box.scan().keys() == reassembly(families, "").keys()


def test_without_the_right_to_list_bpf_links_they_are_found_or_that_is_said(box):
    with attach_netfilter(box.namespace, Family.IPV4, 2):
        said = box.namespace.run(
            ["setpriv", "--bounding-set=-sys_admin", sys.executable, "-c", SCAN]
        )
    assert ("forward hook" in said.stdout) != ("CAP_SYS_ADMIN" in said.stdout)
