"""Sync against a plain model of the pipeline, which is checked after every single entry.

The tables are made up at random, and change in place far more than a translation's do.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from fibmirror.pipeline import actions as a
from fibmirror.pipeline import tables as t
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from unit.made_up_tables import (
    ADDRESSES,
    AROUND,
    MAIN,
    OTHER,
    OTHERS,
    PROBES,
    PUNT,
    USED,
    Walk,
    World,
    copy,
    fates,
)

LONG = pytest.mark.long


class KilledError(Exception):
    pass


class Device:
    """Applies each batch in any order, and notes every fate that a probe has on the way."""

    routes_in_order = 0

    def __init__(self, rng, capacities):
        self.rng, self.capacities = rng, capacities
        self.entries, self.seen, self.life = {}, [], None

    def capacity(self, table):
        return self.capacities.get(table)

    async def write(self, changes, installed):
        assert installed == copy(self.entries)
        updates = [(s, key, new) for s, each in changes.items() for key, new in each.items()]
        are_new = all(s[0] is MAIN and k not in installed.get(s, ()) for s, k, _ in updates)
        if not (are_new and len(updates) <= self.routes_in_order):
            self.rng.shuffle(updates)
        for section, key, new in updates:
            if self.life == 0:
                raise KilledError
            self.life = self.life and self.life - 1
            entries = self.entries.setdefault(section, {})
            assert entries.get(key) != new
            if new:
                entries[key] = new
            else:
                del entries[key]
            used = sum(len(each) for at, each in self.entries.items() if at[0] is section[0])
            assert used <= self.capacities.get(section[0], used), section
            self.seen.append((t.describe(section, key), fates(self.entries)))

    def check(self, old, new, also=PUNT):
        for written, seen in self.seen:
            for probe, was, now, will in zip(PROBES, old, seen, new, strict=True):
                assert now in (also, was, will), f"{probe} after {written}"
        self.seen.clear()


def apply(sync, changes, **flags):
    old = fates(sync.device.entries)
    asyncio.run(sync.apply(changes, **flags))
    sync.device.check(old, fates(sync.device.entries))


def started(seed, limit=lambda rng, need: {}, compress=False):
    rng = random.Random(seed)
    world = World(rng)
    need = Counter()
    for (table, _), entries in world.entries.items():
        need[table] += len(entries)
    sync = Synchronizer(Device(rng, limit(rng, need)), compress=compress)
    apply(sync, copy(world.entries))
    return rng, world, sync


def some_tables_short(rng, need):
    return {table: int(need[table] * rng.uniform(0, 1.2)) for table in rng.sample(USED, 2)}


def routes_short(rng, need):
    return {MAIN: rng.randint(1, 14), OTHER: rng.randint(1, 20)}


def check_fit(sync, world):
    installed, room = sync.installed, sync.planner
    for probe in PROBES:
        wanted, found = Walk(world.entries, probe), Walk(installed, probe)
        # A SID's own route punts, which the made-up routes do not know.
        assert found.fate in (PUNT, wanted.fate) or (wanted.sid and not found.sid), probe
    left_out = Counter()
    for section, entries in world.entries.items():
        for key, action in entries.items():
            left_out[section[0]] += (out := room.is_left_out(section, key))
            assert out or installed[section][key] == action
    assert +left_out == +Counter({table: room.left_out(table) for table in USED})
    assert bool(room.warnings()) == any(left_out.values())
    assert sync.fitted(world.entries) == installed
    if not room.warnings():
        assert installed == world.entries


@pytest.mark.parametrize("seed", range(8))
def test_each_packet_follows_the_old_state_or_the_new_or_is_punted(seed):
    rng, world, sync = started(seed)
    for _ in range(25):
        kinds = rng.choice((range(17), range(9), (0, 6), rng.sample(range(17), 2)))
        apply(sync, world.change(rng.randint(1, 8), kinds))
        assert sync.installed == world.entries


@pytest.mark.parametrize("seed", range(4))
def test_changes_to_one_table_of_routes_punt_nothing_on_the_way(seed):
    _, world, sync = started(seed)
    for _ in range(15):
        old = fates(sync.installed)
        asyncio.run(sync.apply(world.change(8, (0, 17))))
        sync.device.check(old, fates(world.entries), also=None)


@pytest.mark.parametrize(("in_order", "is_one_write"), [(5, True), (4, False)])
def test_new_nested_routes_share_a_write_where_the_device_keeps_its_order(in_order, is_one_write):
    _, world, sync = started(0)
    apply(sync, {(MAIN, 1): dict.fromkeys(world.entries[MAIN, 1])})
    writes, write, device = [], sync.device.write, sync.device
    device.routes_in_order = in_order
    device.write = lambda changes, installed: writes.append(changes) or write(changes, installed)
    nested = AROUND[ADDRESSES[0]][::-1]
    for reasons in (Reason.BLACKHOLE, Reason.LOCAL), (Reason.LOCAL, Reason.BLACKHOLE):
        old = fates(device.entries)
        routes = {each: a.Stop(reasons[each[-1] % 2]) for each in nested}
        asyncio.run(sync.apply({(MAIN, 1): routes}))
        device.check(old, fates(device.entries), also=None)
    keys = [[*each[MAIN, 1]] for each in writes if each]
    one_by_one = [[each] for each in nested[::-1]]
    assert keys == [*([nested[::-1]] if is_one_write else one_by_one), *one_by_one]


@pytest.mark.parametrize("limit", [some_tables_short, routes_short])
@pytest.mark.parametrize("seed", range(10))
def test_what_does_not_fit_is_punted_and_moves_in_when_it_can(seed, limit):
    rng, world, sync = started(seed, limit)
    for _ in range(15):
        check_fit(sync, world)
        apply(sync, world.change(rng.randint(1, 6), rng.choice((range(17), range(9)))))


@pytest.mark.parametrize("limit", [lambda rng, need: {}, some_tables_short])
@pytest.mark.parametrize("seed", range(4))
def test_a_successor_finishes_whatever_a_killed_controller_left(seed, limit):
    rng, world, sync = started(seed, limit)
    device = sync.device
    for _ in range(6):
        old, changes = fates(device.entries), world.change(10)
        device.life = rng.randrange(12)
        try:
            asyncio.run(sync.apply(changes))
        except KilledError:
            device.seen.clear()
        device.life = None
        if not device.capacities:
            device.seen.append(("the kill", fates(device.entries)))
            device.check(old, fates(world.entries))
        device.seen.clear()
        if rng.random() < 0.3:
            world = World(rng)  # in which every id means something else
        sync = Synchronizer(device)
        sync.adopt(copy(device.entries), copy(world.entries))
        apply(sync, {})
        check_fit(sync, world)


@pytest.mark.parametrize("limit", [some_tables_short, routes_short])
@pytest.mark.parametrize("seed", range(4))
def test_what_is_held_while_routes_are_to_come_is_written_in_the_end(seed, limit):
    _, world, sync = started(seed, limit)
    for _ in range(5):
        for _ in range(3):
            asyncio.run(sync.apply(world.change(4), behind=True))
        asyncio.run(sync.apply({}))
        check_fit(sync, world)


def route_actions(entries, probe):
    sections = (MAIN, 1), *((OTHER, scope) for scope in OTHERS)
    return [Walk(entries, probe)._longest(*section, probe[1]) for section in sections]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=LONG) for n in range(2, 8))])
def test_compression_punts_on_the_way_only_packets_whose_routes_change(seed):
    _, world, sync = started(seed, compress=True)
    for step in range(10):
        before = copy(world.entries)
        # With an adjacency or both tables among the changes, some routes must punt first.
        changes = world.change(5, (0, 4, 10, 17)) if step % 5 else world.crowd()
        old, new = fates(before), fates(world.entries)
        asyncio.run(sync.apply(changes))
        for _, seen in sync.device.seen:
            for probe, was, now, will in zip(PROBES, old, seen, new, strict=True):
                if now not in (was, will):
                    assert now == PUNT
                    assert route_actions(before, probe) != route_actions(world.entries, probe)
        sync.device.seen.clear()
        assert fates(sync.installed) == new
    assert sync.used[MAIN] < len(world.entries[MAIN, 1])


@pytest.mark.parametrize("limit", [lambda rng, need: {}, some_tables_short, routes_short])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=LONG) for n in range(1, 12))])
def test_compressed_tables_keep_the_promise_through_backlogs_kills_and_shortages(seed, limit):
    rng, world, sync = started(seed, limit, compress=True)
    device = sync.device
    for step in range(12):
        apply(sync, world.change(rng.randint(1, 8)) if step % 4 else world.crowd())
        if step % 4 == 1:
            asyncio.run(sync.apply(world.change(4), behind=True))
            asyncio.run(sync.apply({}))
        elif step % 4 == 2:
            device.life = rng.randrange(6)
            with suppress(KilledError):
                asyncio.run(sync.apply(world.change(10)))
            device.life, sync = None, Synchronizer(device, compress=True)
            device.seen.clear()
            sync.adopt(copy(device.entries), copy(world.entries))
            apply(sync, {})
        device.seen.clear()
        assert sync.fitted(copy(world.entries)) == sync.installed
        for probe in PROBES:
            wanted, found = Walk(world.entries, probe), Walk(sync.installed, probe)
            if sync.planner.warnings():
                assert found.fate in (PUNT, wanted.fate) or (wanted.sid and not found.sid), probe
            else:
                assert found.fate == wanted.fate, probe
