"""Plays the written cases and a short seeded soak, on each target."""

from collections import defaultdict
from dataclasses import replace

import pytest

from differential import capped, casebook, needs, soak
from differential.compare import TABLE_FULL
from differential.pair import Subject
from differential.player import Player
from differential.script import Setup
from guest import machine
from rig import bmv2

NATIVE_CHANGES = {"xdp": 500, "bmv2": 250}
FEW_CHANGES = 150
GUEST_CHANGES = 140
CAPPED_CHANGES = {"xdp": 250, "bmv2": 80}
SEED = 1
# The guest is slow, so of the cases that need it only these run by default.
IN_THE_GUEST = {
    "srv6_headend/jumbo_frames_are_pushed_and_popped",
    "srv6_endpoints/a_sid_that_outlives_its_vrf_does_not_lead_into_the_next_one",
    "vrfs/tenants_share_ports_by_vlan_and_rules_see_the_vrf",
}
# BMv2 has the same translation as XDP and its own PTF run, so it plays this many of each file.
BMV2_CASES_OF_A_FILE = 4
# It is slow with the many flows of a multipath case.
BMV2_MULTIPATH = "multipath/object_weights_one_and_three_then_nearly_equal"

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")


def on(target, *values, marks=()):
    group = pytest.mark.xdist_group(f"differential-{target}-{'cases' if values else 'soaks'}")
    return pytest.param(target, *values, marks=[group, *marks, *[NEEDS_BMV2] * (target == "bmv2")])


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


def sample_for_bmv2():
    """Of the cases that need no routers of their own."""
    files, usual = defaultdict(list), Setup()
    for name in casebook.names("bmv2"):
        case = casebook.load()[name]
        if case.setup == usual and not case.fresh and not casebook.lacking(name):
            files[name.partition("/")[0]].append(name)
    files["multipath"] = [BMV2_MULTIPATH]
    return {name for names in files.values() for name in names[:BMV2_CASES_OF_A_FILE]}


def cases(target):
    sample = sample_for_bmv2()

    def marks(name):
        if casebook.lacking(name):
            yield pytest.mark.guest
            if target == "bmv2" or name not in IN_THE_GUEST:
                yield pytest.mark.long
        elif target == "bmv2" and name not in sample:
            yield pytest.mark.long

    return [on(target, name, marks=marks(name)) for name in casebook.names(target)]


def test_the_cases_that_always_run_exist():
    assert IN_THE_GUEST.issubset(casebook.names("xdp"))
    assert BMV2_MULTIPATH in casebook.names("bmv2")


@pytest.mark.parametrize(("target", "name"), cases("xdp") + cases("bmv2"))
def test_written_case(target, name, player):
    if machine.inside() and (missing := casebook.lacking(name)):
        pytest.skip(f"even in the guest, {casebook.LACKS}{', '.join(missing)}")
    player(target).play(casebook.load()[name], strict=True)


@pytest.mark.long
@pytest.mark.guest(*needs.GENERATED)
@pytest.mark.parametrize("target", [pytest.param("bmv2", marks=NEEDS_BMV2), "xdp"])
def test_generated_srv6_vrfs_and_vlans_show_no_difference(target, player, tmp_path):
    options = soak.SoakOptions(Subject(target), SEED, 0, needs.GENERATED, tmp_path, 0)
    script = soak.episode(replace(options, episode_changes=GUEST_CHANGES), 0)
    kept = player(target)
    kept.tally.by_behaviour.clear()
    soak.play(kept, replace(script, fresh=False), options, 0)
    assert len(kept.tally.by_behaviour) >= 5, kept.tally.by_behaviour


@pytest.mark.long
@pytest.mark.guest(*needs.GENERATED, "bridge-vlans")
@pytest.mark.parametrize("target", [pytest.param("bmv2", marks=NEEDS_BMV2), "xdp"])
def test_generated_vlan_aware_bridges_show_no_difference(target, player, tmp_path):
    options = soak.SoakOptions(Subject(target), SEED, 0, needs.GENERATED, tmp_path, 0)
    options = replace(options, episode_changes=GUEST_CHANGES, only_stacks=True)
    # Not every episode's bridge filters VLANs.
    scripts = (soak.episode(options, number) for number in range(1, 99, 2))
    script = next(each for each in scripts if "vlan_filtering 1" in str(each))
    kept = player(target)
    kept.tally.by_link.clear()
    soak.play(kept, replace(script, fresh=False), options, 0)
    crossed = kept.tally.by_link
    assert all(crossed[f"{way} by a VLAN-aware bridge"] for way in ("in", "out")), crossed


@pytest.mark.long("bmv2", "many")
@pytest.mark.parametrize("size", ["few", "many"])
@pytest.mark.parametrize("target", [on("xdp"), on("bmv2")])
def test_generated_changes_show_no_difference(target, size, tmp_path):
    changes = FEW_CHANGES if size == "few" else NATIVE_CHANGES[target]
    features = needs.GENERATED & needs.met()
    options = soak.SoakOptions(Subject(target), SEED, changes, features, tmp_path, 120)
    # Episode 0 has no bridge or macvlan, and BMv2 may get no other.
    tally = soak.soak(replace(options, first_episode=1))
    assert tally.changes >= changes
    assert tally.offloaded > changes
    assert tally.verified > 0
    kinds = [f"{way} by a {kind}" for way in ("in", "out") for kind in ("macvlan", "bridge")]
    assert all(tally.by_link[each] for each in kinds), tally.by_link
    assert tally.looked_up > tally.packets / 4


@pytest.mark.long
@pytest.mark.parametrize("target", [on("xdp"), on("bmv2")])
def test_tables_a_tenth_of_their_need_punt_and_never_misroute(target, tmp_path):
    features = needs.GENERATED & needs.met()
    options = soak.SoakOptions(
        Subject(target), SEED, CAPPED_CHANGES[target], features, tmp_path, 120
    )
    all_capped, few_capped = capped.run(replace(options, episode_changes=120)).values()
    assert all_capped.punted_because[TABLE_FULL] > 0
    assert few_capped.punted_because[TABLE_FULL] > 0
    assert few_capped.offloaded > 0


@pytest.mark.long
@pytest.mark.guest(*needs.GENERATED)
@pytest.mark.parametrize("target", [on("xdp"), on("bmv2")])
def test_small_tables_never_misroute_srv6_vrfs_or_vlans(target, tmp_path):
    options = soak.SoakOptions(Subject(target), SEED, 1, needs.GENERATED, tmp_path, 0)
    all_capped, _ = capped.run(replace(options, episode_changes=GUEST_CHANGES)).values()
    assert all_capped.punted_because[TABLE_FULL] > 0
