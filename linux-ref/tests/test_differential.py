"""The written cases and a short seeded soak, on each target."""

import pytest

from differential import casebook, needs, soak
from differential.pair import Subject
from differential.player import Player
from guest import machine
from rig import bmv2

NATIVE_CHANGES = {"xdp": 2500, "bmv2": 500}
GUEST_CHANGES = 200
SEED = 1

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")


def on(target, *values, lacking=()):
    marks = [NEEDS_BMV2] * (target == "bmv2") + [pytest.mark.guest] * bool(lacking)
    return pytest.param(target, *values, marks=marks)


@pytest.fixture(scope="module")
def player():
    """Routers are kept from test to test while the target stays the same."""
    with Player(Subject(None)) as kept:

        def for_target(target):
            if kept.subject.target != target:
                kept.close()
                kept.subject = Subject(target)
            return kept

        yield for_target


@pytest.mark.parametrize(
    ("target", "name"),
    [
        on(target, name, lacking=casebook.lacking(name))
        for target in ("xdp", "bmv2")
        for name in casebook.names(target)
    ],
)
def test_written_case(target, name, player):
    if machine.inside() and (missing := casebook.lacking(name)):
        pytest.skip(f"even in the guest, {casebook.LACKS}{', '.join(missing)}")
    player(target).play(casebook.load()[name], strict=True)


@pytest.mark.parametrize("target", [on("xdp"), on("bmv2")])
def test_generated_changes_show_no_difference(target, tmp_path):
    changes, features = NATIVE_CHANGES[target], needs.GENERATED & needs.met()
    tally = soak.soak(soak.Options(Subject(target), SEED, changes, features, tmp_path, 120))
    assert tally.changes >= changes
    assert tally.offloaded > changes
    assert tally.verified > 0


@pytest.mark.guest("vlan", "vrf")
def test_generated_changes_to_vrfs_and_vlans_show_no_difference(tmp_path):
    features = needs.GENERATED & needs.met()
    tally = soak.soak(soak.Options(Subject("xdp"), SEED, GUEST_CHANGES, features, tmp_path, 0))
    assert tally.offloaded > GUEST_CHANGES
