"""What is planned for drivers that no test has, held to what their source says."""

from dataclasses import replace
from pathlib import Path

import pytest

from fibmirror.kernel.values import Link
from fibmirror.netlink.ethtool import Features
from fibmirror.targets.xdp import advice, drivers, plan
from fibmirror.targets.xdp.attach import GENERIC, NATIVE
from fibmirror.targets.xdp.features import Xdp
from fibmirror.targets.xdp.losses import Losses
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.survey import Facts

PAGE = Path(__file__).parents[3] / "docs/drivers.md"
EVERYTHING = Xdp.BASIC | Xdp.REDIRECT | Xdp.SENDS | Xdp.SENDS_PIECES
RXVLAN = frozenset({"rx-vlan-hw-parse"})


def nic(driver, index=2, **facts):
    """By default on a kernel before 6.3, which does not say what a driver can do."""
    return Facts(Link(index, f"eth{index}", bytes(6)), drivers.named(driver), **facts)


def bond(*members):
    return Facts(Link(9, "bond0", bytes(6), kind="bond"), drivers.named("bonding"), members=members)


def refuses(port, trait, cpus=8):
    return bool(plan.egress(port, NATIVE, cpus).refuses & trait)


def test_the_manual_has_the_table_that_run_and_doctor_use():
    table = PAGE.read_text().partition("| Driver |")[2].partition("\n\n")[0]
    assert table.splitlines()[2:] == [driver.row for driver in drivers.DRIVERS]


@pytest.mark.parametrize("driver", ["mlx4_en", "nfp", "nicvf", "ixgbevf"])
@pytest.mark.parametrize("xdp", [None, Xdp.BASIC | Xdp.REDIRECT])
def test_a_driver_with_ndo_bpf_and_no_ndo_xdp_xmit_gets_no_native_frame(driver, xdp):
    weak = nic(driver, xdp=xdp)
    for port in (weak, bond(nic("ice", 3, xdp=xdp and EVERYTHING), weak)):
        assert "cannot send" in plan.native_obstacle(port)
        assert refuses(port, lib.NATIVE_FRAME)
    assert not refuses(nic("ice", xdp=xdp and EVERYTHING), lib.NATIVE_FRAME)


@pytest.mark.parametrize("driver", ["mlx5_core", "i40e"])
def test_a_driver_that_sends_on_the_queue_of_the_cpu_needs_one_for_each(driver, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    few, enough = nic(driver, queues=4), nic(driver, 3, queues=8)
    assert few.driver.queue_per_cpu
    assert (refuses(few, lib.HIGH_CPU), refuses(enough, lib.HIGH_CPU)) == (True, False)
    assert plan.egress(bond(few, enough), NATIVE, 8).queues == 4
    (warning,) = advice.ways_out([few, enough], {2: NATIVE, 3: NATIVE})
    assert "ethtool -L eth2 combined 8" in warning


@pytest.mark.parametrize(
    ("xdp", "refused"), [(None, True), (EVERYTHING & ~Xdp.SENDS_PIECES, True), (EVERYTHING, False)]
)
def test_a_frame_in_pieces_needs_linux_6_3_and_a_driver_that_says_so(xdp, refused):
    assert refuses(nic("ena", xdp=xdp), lib.NATIVE_PIECES) == refused


@pytest.mark.parametrize(
    ("mtu", "xdp", "drops"),
    [
        (3490, None, False),
        (3491, None, True),
        (9000, EVERYTHING, True),
        (9000, EVERYTHING | Xdp.TAKES_PIECES, False),
    ],
)
def test_virtio_leaves_native_mode_at_an_mtu_whose_frames_it_would_drop(mtu, xdp, drops):
    wire = nic("virtio_net", xdp=xdp)
    wire = replace(wire, link=Link(2, "eth2", bytes(6), mtu=mtu))
    for port in (wire, bond(wire)):
        assert ("drops packets over 3490" in plan.drops_long_frames(port)) == drops
        # The MTU may rise later, and the program can then no longer be removed.
        assert bool(plan.native_obstacle(port)) == (Xdp.TAKES_PIECES not in (xdp or Xdp(0)))


def test_short_frames_are_padded_for_every_driver_but_those_that_linux_does_not_pad_for():
    padded = [refuses(nic(each), lib.SHORT_FRAME) for each in ("bnxt_en", "new", "virtio_net")]
    assert padded == [True, True, False]


def test_fixed_stripping_takes_generic_mode_where_the_tag_can_be_seen():
    fixed = nic("hv_netvsc", offloads=Features(RXVLAN), xdp=EVERYTHING)
    assert "will not stop stripping" in plan.native_obstacle(fixed)
    assert plan.traits(fixed, fixed, GENERIC) & lib.HIDDEN_TAG
    assert plan.stripping(fixed) == []
    free = replace(fixed, offloads=Features(RXVLAN, RXVLAN))
    assert (plan.native_obstacle(free), plan.stripping(free)) == ("", [free])


def test_virtio_hands_over_unfinished_packets_only_in_generic_mode_and_if_the_host_may():
    def unfinished(mode, defers):
        return plan.may_be_unfinished(nic("virtio_net", host_defers_checksums=defers), mode)

    assert unfinished(GENERIC, True)
    assert not (unfinished(NATIVE, True) or unfinished(GENERIC, False))


def test_a_way_out_that_keeps_failing_is_tried_ever_more_rarely():
    class AlwaysFailing:
        def failed(self, index):
            return lib.NATIVE_FRAME if now not in tries else 0

        def forget(self, indexes):
            tries.append(now)

    losses, tries, port = Losses(), [], nic("new")
    for now in range(5000):
        assert bool(losses.review(port, AlwaysFailing(), {}, now)) == (now not in tries)
    assert tries == [60, 541, 4382]
