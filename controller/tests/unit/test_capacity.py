"""Full tables, from kernel state to the fate of a packet."""

import asyncio
import random
from itertools import product

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family, Rule
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop, UseNexthop
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.capacity.covers import Covers
from fibmirror.sync.synchronizer import Synchronizer

V4 = Family.IPV4
MAIN, OTHER = tables.MAIN_ROUTES[V4], tables.OTHER_ROUTES[V4]
FULL = {"table_full": 1}


def host_of(route):
    return prefix.show_address(route[1][:-1])


def test_a_route_that_does_not_fit_never_falls_to_a_shorter_one(model):
    model.device.capacities[MAIN] = 3
    model.add("0.0.0.0/0", 1)
    model.add("10.0.0.0/8", 3)
    spare = model.add("198.18.1.0/24", 3)
    model.step()
    model.add("198.18.0.0/24", 2)
    model.step()
    assert (model.fate("198.18.0.1"), model.fate("198.18.1.1")) == (FULL, FULL)
    assert (model.fate("198.18.2.1"), model.fate("10.0.0.1")) == ({1: 1}, {3: 1})
    assert model.sync.planner.left_out(MAIN) == 2
    (warning,) = model.sync.planner.warnings()
    assert warning.startswith("table main.ipv4_routes holds 3 entries and more are needed")

    model.state.routes.remove(*spare)
    model.step()
    assert model.fate("198.18.0.1") == {2: 1}
    assert not model.sync.planner.warnings()


def test_a_flag_makes_a_table_smaller_and_never_larger(model):
    model.device.capacities.update({MAIN: 10, OTHER: 10})
    room = Synchronizer(model.device, {MAIN.name: 5, OTHER.name: 50, "nexthops": 7}).planner
    shown = map(room.capacity, (MAIN, OTHER, tables.NEXTHOPS, tables.BUCKETS))
    assert list(shown) == [5, 10, 7, None]


def many_routes(model, rng, count, **fields):
    texts = {f"{rng.randrange(11, 99)}.{rng.randrange(256)}.{n % 256}.0/24" for n in range(count)}
    return [model.add(text, 2, **fields) for text in sorted(texts)]


@pytest.mark.parametrize("limit", [100, 1 << 30])
def test_nearly_all_of_a_full_table_is_real_routes(model, limit):
    model.device.capacities[MAIN] = 500
    model.add("0.0.0.0/0", 1)
    routes = many_routes(model, random.Random(1), 5000)
    while model.step(limit) and model.fib.behind:
        pass
    fates = [model.fate(host_of(route)) for route in routes]
    assert fates.count({2: 1}) >= 475
    assert (
        fates.count(FULL) == len(routes) - fates.count({2: 1}) == model.sync.planner.left_out(MAIN)
    )
    assert model.fate("198.18.0.1") == {1: 1}


def test_crowded_blocks_give_way_before_routes_that_hold_more_addresses(model):
    model.device.capacities[MAIN] = 200
    wide = [model.add(f"{first}.{n}.0.0/16", 2) for first in (20, 130) for n in range(0, 240, 4)]
    for first, n in product((20, 130), range(400)):
        model.add(f"{first}.{1 + 4 * (n // 40)}.{n % 40}.0/24", 3)
    model.step()
    assert all(model.fate(host_of(route)) == {2: 1} for route in wide)
    assert model.sync.used[MAIN] == 199


@pytest.mark.parametrize("seed", range(6))
def test_covers_hide_exactly_what_is_not_shown_whatever_comes_and_goes(seed):
    rng, cover = random.Random(seed), Stop(Reason.TABLE_FULL)
    covers, wanted, shown = Covers(cover, 4), {}, {}
    for _ in range(60):
        changes = dict.fromkeys(rng.sample(list(wanted), min(len(wanted), rng.choice((0, 1, 60)))))
        for _ in range(rng.choice((0, 1, 80))):
            address = bytes((rng.choice((10, 200)), rng.randrange(6), *rng.randbytes(2)))
            length = rng.choice((24, 24, 20, rng.randrange(33)))
            changes[prefix.make(address, length)] = UseNexthop(rng.randrange(99))
        size = rng.choice((1, 2, 30, 100, 100, 300))
        covers.update(changes)
        covers.fit(size)
        wanted = {key: new for key, new in (wanted | changes).items() if new}
        shown = {key: new for key, new in (shown | covers.take_changes()).items() if new}

        assert shown == covers.shown()
        assert min(size, len(wanted)) - 1 <= len(shown) <= size
        blocks = [key for key, action in shown.items() if action == cover]
        hidden = {key for key in wanted if not set(blocks).isdisjoint(prefix.enclosing(key))}
        assert covers.hidden == len(hidden)
        real = {key: action for key, action in wanted.items() if key not in hidden}
        assert shown == real | dict.fromkeys(blocks, cover)


def test_churn_in_a_full_table_costs_a_few_writes_and_closes_no_interface(model):
    rng = random.Random(2)
    model.device.capacities[MAIN] = 500
    routes = many_routes(model, rng, 2000)
    model.step()
    model.device.batches.clear()
    writes = 0
    for _ in range(300):
        if rng.random() < 0.5:
            routes += [model.add(f"{rng.randrange(1, 99)}.{rng.randrange(256)}.0.0/16", 2)]
        else:
            model.state.routes.remove(*routes.pop(rng.randrange(len(routes))))
        writes += model.step()
        assert model.sync.used[MAIN] >= 498
    assert writes < 4 * 300
    assert {table for batch in model.device.batches for table, _ in batch} == {MAIN}


def test_a_restarted_controller_leaves_out_the_same_routes(model):
    model.device.capacities[MAIN] = 100
    for seed in range(5):
        many_routes(model, random.Random(seed), 100)
        model.step()
    successor = Synchronizer(model.device)
    successor.adopt(model.sync.installed, model.fib.entries())
    asyncio.run(successor.apply({}))
    assert successor.writes == 0
    assert successor.planner.left_out(MAIN) == model.sync.planner.left_out(MAIN) > 400


def test_the_largest_table_gives_way_and_none_falls_through_to_main(model):
    model.device.capacities[OTHER] = 100
    model.add("0.0.0.0/0", 1)
    model.set_rules(V4, Rule(5, table=7, iif="e3"), Rule(6, table=8, iif="e4"))
    large = many_routes(model, random.Random(3), 300, table=7)
    model.step()
    small = many_routes(model, random.Random(4), 40, table=8)
    model.step()
    assert all(model.fate(host_of(route), link=4) == {2: 1} for route in small)
    fates = [model.fate(host_of(route), link=3) for route in large]
    assert fates.count({2: 1}) > 45
    assert fates.count({2: 1}) + fates.count(FULL) == len(large)


@pytest.mark.parametrize("table", [tables.NEXTHOPS, tables.ADJACENCIES])
def test_a_route_waits_for_room_for_what_it_refers_to(model, table):
    for key in list(model.state.neighbours):
        if key[1] != model.hop(1).gateway:
            model.state.neighbours.put(key, None)
    model.device.capacities[table] = 2
    model.add("0.0.0.0/0", 1)
    spare = model.add("198.19.0.0/16", 3)
    model.step()
    model.add("198.18.0.0/16", 2)
    model.step()
    assert (model.fate("198.18.0.1"), model.fate("10.9.9.9")) == (FULL, {1: 1})
    assert bool(model.sync.planner.stopped_nexthops()) == (table is tables.ADJACENCIES)
    model.state.routes.remove(*spare)
    model.step()
    assert model.fate("198.18.0.1") == {"unresolved": 1}


def test_only_what_needs_too_wide_an_id_is_punted_until_the_rest_would_fit(model):
    model.add("0.0.0.0/0", 1)
    model.step()
    added = [model.add("198.18.0.0/16", 2, table=1000 + n) for n in range(4200)]
    model.set_rules(V4, Rule(5, table=5199, iif="e4"))
    model.step()
    assert (model.fate("198.18.0.1"), model.fate("198.18.0.1", link=3)) == (FULL, {1: 1})
    assert model.sync.planner.warnings()[0].startswith("all 4095 table ids are in use")
    assert max(scope for _, scope in model.sync.installed) == 4095

    for route in added[:4000]:
        model.state.routes.remove(*route)
    seen = []
    model.device.after_write = lambda: seen.append(model.fate("198.18.0.1", link=3))
    model.step()
    while model.step(limit=50) and model.fib.behind:
        pass
    assert all(fate in ({1: 1}, {"syncing": 1}) for fate in seen)
    assert model.fate("198.18.0.1") == {2: 1}
    assert not model.sync.planner.warnings()
    assert model.sync.installed == {s: e for s, e in model.fib.entries().items() if e}
