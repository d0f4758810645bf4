"""Tests the probe of the kernel's multipath hash, and what `status` claims from it."""

import subprocess
import sys
from pathlib import Path

import pytest

from fibmirror.kernel import multipath
from fibmirror.kernel.values import Family
from fibmirror.netlink import hash_probe, netns, sysctls

pytestmark = pytest.mark.skipif(
    not sysctls.exists("ipv4/fib_multipath_hash_seed"), reason="this kernel has no hash seed"
)
probe = hash_probe.obstacle.__wrapped__


def test_the_probe_passes_and_leaves_its_callers_namespace_alone():
    def seen():
        links = Path("/proc/thread-self/net/dev").read_text().count("\n")
        return netns.OWN.stat().st_ino, links, sysctls.read("ipv4/fib_multipath_hash_seed")

    before = seen()
    assert [probe(family, policy) for family in Family for policy in (0, 1)] == [""] * 4
    assert seen() == before


@pytest.mark.parametrize("family", Family)
def test_another_hash_than_the_kernels_is_noticed(family, monkeypatch):
    siphash = multipath.siphash
    monkeypatch.setattr(multipath, "siphash", lambda data, *key: siphash(data + bytes(4), *key))
    assert "does not know" in probe(family, 0)


def test_without_the_right_to_make_a_namespace_nothing_is_claimed():
    code = "from fibmirror.netlink.hash_probe import *; print(obstacle(Family.IPV4, 0))"
    command = ["setpriv", "--bounding-set=-sys_admin", sys.executable, "-c", code]
    assert "could not be tested (Operation not permitted)" in subprocess.check_output(
        command, text=True
    )


@pytest.mark.long("bmv2")
def test_status_claims_linuxs_hop_only_on_xdp_with_a_seed_and_under_policy_0(net):
    def claims():
        assert net.router.cli("wait").returncode == 0
        return [each["same_as_linux"] for each in net.router.status()["multipath_hash"].values()]

    on_xdp = net.router.target == "xdp"
    net.namespace.sysctl("ipv4/fib_multipath_hash_seed", 0)
    assert claims() == [False, False]
    net.namespace.sysctl("ipv4/fib_multipath_hash_seed", 7)
    net.namespace.sysctl("ipv6/fib_multipath_hash_policy", 1)
    assert claims() == [on_xdp, False]
    said = "ipv4: each flow takes the hop" if on_xdp else "this target has no SipHash"
    assert said in net.router.cli("status").stdout
