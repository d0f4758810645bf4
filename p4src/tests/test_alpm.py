"""Tests the model of the driver's algorithmic LPM, and the estimates that are made with it."""

import random
from dataclasses import replace

import pytest

from bench import generated
from bench.table import Prefix, PrefixTable, TableFamily
from fibmirror.compiler import tofino
from fibmirror.compiler.tofino_tables import AlpmShape
from p4build import fitted, holding
from p4build.alpm import AlpmFull, AlpmTable, node
from p4build.definitions import ROOT

WHOLE_KEY = AlpmShape(32, partitions=40, depth=16, subtrees=2, subset_bits=32, granularity=32)
NARROW = replace(WHOLE_KEY, subtrees=3, subset_bits=12, granularity=1)
STEPPED = replace(NARROW, granularity=2)


def slash_24s(numbers):
    return [node(10 << 24 | n << 8, 24) for n in numbers]


def filled(shape, prefixes):
    table = AlpmTable(shape)
    for prefix in prefixes:
        table.add(prefix)
    return table


def holds(outer, inner):
    spare = 8 + 32 - (outer & 0xFF)
    return outer & 0xFF <= inner & 0xFF and outer >> spare == inner >> spare


def test_a_full_subtree_gives_its_fuller_half_to_an_empty_partition():
    # The root's copy of a shorter prefix takes one slot of the 16, and the new root's one of the 8.
    assert len(filled(WHOLE_KEY, slash_24s(range(15))).layout()) == 1
    assert filled(WHOLE_KEY, slash_24s(range(16))).layout() == [
        {node(0, 0): slash_24s([*range(4), *range(8, 16)])},
        {node(10 << 24 | 4 << 8, 22): slash_24s(range(4, 8))},
    ]


def test_a_narrow_slot_needs_a_root_within_its_reach():
    table = filled(NARROW, [node(0, 0), *slash_24s([0, 1 << 10, 1 << 11])])
    assert table.layout() == [
        {node(0, 0): [node(0, 0)]},
        {node(10 << 24, 13): slash_24s([0, 1 << 10])},
        {node(10 << 24 | 1 << 19, 13): slash_24s([1 << 11])},
    ]


def test_scattered_prefixes_run_out_of_subtrees_long_before_slots():
    hosts = [node(n << 24 | 1, 32) for n in range(200)]
    assert holding.first_refusal(NARROW, hosts) == NARROW.partitions * NARROW.subtrees - 2
    assert holding.first_refusal(WHOLE_KEY, hosts) == len(hosts)


def test_a_second_subtree_in_each_partition_uses_the_slots_that_splits_left_free():
    prefixes = slash_24s(random.Random(1).sample(range(4096), 1000))
    one, two = (holding.first_refusal(replace(WHOLE_KEY, subtrees=n), prefixes) for n in (1, 2))
    assert one < 0.7 * WHOLE_KEY.slots < two < WHOLE_KEY.slots


@pytest.mark.parametrize("shape", [WHOLE_KEY, NARROW, STEPPED], ids=["whole", "narrow", "stepped"])
def test_through_adds_deletes_and_refusals_the_layout_is_one_that_the_chip_can_hold(shape):
    rng, table, present, refusals = random.Random(2), AlpmTable(shape), set(), 0
    for _ in range(3000):
        length = rng.choice([12, 16, 20, 22, 24, 24, 24, 28])
        prefix = node((10 << 24 | rng.getrandbits(21)) >> 32 - length << 32 - length, length)
        if present and rng.random() < 0.3:
            present.remove(gone := rng.choice(sorted(present)))
            table.remove(gone)
        elif prefix not in present:
            try:
                table.add(prefix)
                present.add(prefix)
            except AlpmFull:
                refusals += 1
    layout = table.layout()
    roots = {root: members for partition in layout for root, members in partition.items()}
    assert refusals > 0
    assert sorted(each for members in roots.values() for each in members) == sorted(present)
    assert table.count == len(present)
    assert len(layout) <= shape.partitions
    for partition in layout:
        assert len(partition) <= shape.subtrees
        assert sum(len({root, *members}) for root, members in partition.items()) <= shape.depth
    for root, members in roots.items():
        for prefix in members:
            assert root == max(each for each in roots if holds(each, prefix))
            assert (prefix & 0xFF) - (root & 0xFF) < shape.subset_bits


def test_a_table_grows_by_prefixes_like_its_own_and_stops_when_there_is_no_room():
    real = slash_24s([0, 1 << 12])
    more = holding.grown(real, 32, 100)
    assert len(more) == 100
    assert set(real) < set(more) < set(slash_24s([*range(256), *range(1 << 12, (1 << 12) + 256)]))
    assert len(holding.grown(real, 32, 1000)) == 512


def test_the_estimate_is_a_share_of_the_prefixes_that_the_key_can_hold(monkeypatch):
    shape = replace(WHOLE_KEY, key_bits=64, subset_bits=64, depth=100)
    fit = tofino.Fit("", {}, {"main.ipv6_routes": shape})
    monkeypatch.setattr(
        fitted, "recorded", lambda build: fit if build.profile == "border" else None
    )
    sites = [Prefix(0x20010DB8 << 96 | n << 80, 48) for n in range(0, 56000, 7)]
    hosts = [Prefix(each.network | 1, 128) for each in sites]
    table = PrefixTable("sites", {TableFamily.IPV4: [], TableFamily.IPV6: sites + hosts})
    name, slots, prefixes, share = holding.text(table).splitlines()[-1].strip("| ").split(" | ")
    count = holding.held(shape, [node(each.network >> 64, 48) for each in sites])
    assert 2000 <= count < 4000
    assert (name, slots, prefixes) == ("`tofino2-border`", "4,000", f"{count // 1000},000")
    assert share == f"{count // 80}%"


@pytest.mark.parametrize("build", tofino.BUILDS, ids=lambda build: build.name)
def test_the_manuals_estimates_are_for_the_present_sizes(build):
    lines = (ROOT / "docs/tofino.md").read_text().splitlines()
    (cells,) = (line.split(" | ") for line in lines if line.startswith(f"| `{build.name}` |"))
    shapes = fitted.recorded(build).alpm
    assert [cells[1], cells[4]] == [f"{shapes[f'main.ipv{n}_routes'].slots:,}" for n in (4, 6)]


@pytest.mark.long
@pytest.mark.parametrize("family", TableFamily)
def test_tofino_2_holds_a_generated_internet_with_a_fifth_to_spare(family):
    fit = fitted.recorded(tofino.TofinoBuild("tofino2", "internet"))
    shape = fit.alpm[f"main.{family.name.lower()}_routes"]
    keys = holding.keys_of(generated.table(generated.FULL_SIZE), family, shape)
    assert holding.held(shape, keys) >= 1.25 * len(keys)
