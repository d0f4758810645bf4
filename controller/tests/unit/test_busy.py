"""Traffic decides what stays in a full table of routes, and never how a packet is forwarded."""

import asyncio
import random
from collections import Counter
from collections.abc import Sized

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop, Throw, UseNexthop
from fibmirror.pipeline.reasons import Reason
from fibmirror.process.pacing import at_once
from fibmirror.sync.capacity.busy import BusyCovers
from fibmirror.sync.capacity.popularity import Popularity
from fibmirror.sync.synchronizer import Synchronizer

MAIN = tables.MAIN_ROUTES[Family.IPV4]
COVER, FULL = Stop(Reason.TABLE_FULL), {"table_full": 1}


def packed(text):
    return prefix.parse(text)[:-1]


def match(entries, address):
    around = prefix.enclosing(prefix.host(address))
    return next((entries[each] for each in around if each in entries), Throw())


def some_address(rng, size):
    return bytes((rng.choice((10, 200)), rng.randrange(4), rng.randrange(16))) + rng.choice(
        (bytes(size - 3), b"\xff" * (size - 3), rng.randbytes(size - 3))
    )


@pytest.mark.parametrize("family", Family)
@pytest.mark.parametrize("seed", range(2))
def test_every_address_has_its_own_route_or_a_cover_whatever_comes_and_goes(seed, family):
    rng, table, bits = random.Random(seed), tables.MAIN_ROUTES[family], 8 * family.size
    covers, wanted, shown, gaps = BusyCovers(table, COVER), {}, {}, 0
    probes = [some_address(rng, family.size) for _ in range(60)]

    def settle():
        nonlocal shown
        covers.fit(size)
        shown = {key: new for key, new in (shown | covers.take_changes()).items() if new}
        assert len(shown) == covers.size <= size

    for _ in range(60):
        changes = dict.fromkeys(rng.sample(list(wanted), min(len(wanted), rng.choice((0, 2, 25)))))
        for _ in range(rng.choice((0, 2, 40))):
            length = rng.choice((24, 24, 24, 22, bits, rng.randrange(25)))
            key = prefix.make(some_address(rng, family.size), length)
            changes[key] = COVER if rng.random() < 0.02 else UseNexthop(rng.randrange(99))
        size = rng.choice((1, 12, *[40] * 20, 60, 300))
        wanted = {key: new for key, new in (wanted | changes).items() if new}
        covers.update(changes)
        settle()
        for _ in range(6 if covers.follows_traffic else 0):
            covers.count(Counter(rng.choices(probes, k=8)), sees_hits=True)
            covers.make_room(100)
            settle()
            covers.move_in()
            settle()

        assert shown == covers.shown()
        assert all(match(shown, each) in (match(wanted, each), COVER) for each in probes)
        assert all(shown.get(key) == wanted[key] for key in wanted if not covers.hides(key))
        assert covers.hidden == sum(map(covers.hides, wanted))
        assert shown == wanted or len(wanted) > size
        gaps += any(key not in wanted and action != COVER for key, action in shown.items())
        if COVER not in wanted.values():
            successor = BusyCovers(table, COVER)
            at_once(successor.recall(wanted))
            successor.resume(shown)
            successor.fit(size)
            assert successor.shown() == shown
    assert gaps > 10


class Crowded:
    """Room for 40 of 400 routes, which lead to links 2 and 3 in turn, under a default route."""

    def __init__(self, model):
        self.model = model
        model.device.capacities[MAIN] = 40
        model.add("0.0.0.0/0", 1)
        self.fates = {"20.1.33.1": {1: 1}}
        for n in range(400):
            model.add(f"20.{n // 50}.{n % 50 * 2}.0/24", 2 + n % 2)
            self.fates[f"20.{n // 50}.{n % 50 * 2}.1"] = {2 + n % 2: 1}
        model.step()
        (self.section,) = model.sync.planner.crowded

    def punted(self):
        return [each for each in self.fates if self.model.fate(each) == FULL]

    def carry(self, traffic, steps, sees_hits=True):
        """Returns the writes of each step."""
        sync, writes = self.model.sync, []
        for _ in range(steps):
            seen = {x: n for x, n in traffic().items() if sees_hits or self.model.fate(x) == FULL}
            samples = {packed(each): number for each, number in seen.items()}
            sync.planner.crowded[self.section].count(samples, sees_hits=sees_hits)
            before = sync.writes
            asyncio.run(sync.follow_traffic(self.section, 100))
            writes.append(sync.writes - before)
        return writes

    def offloads(self, addresses):
        return all(self.model.fate(each) == self.fates[each] for each in addresses)


@pytest.mark.parametrize("sees_hits", [True, False], ids=["samples", "punts"])
def test_busy_routes_move_in_and_no_packet_meets_a_wrong_entry(model, sees_hits):
    table = Crowded(model)
    punted = table.punted()
    first, second = punted[::12][:30], punted[5::12][:30]
    assert "20.1.33.1" in first

    def check():
        assert all(model.fate(x) in (table.fates[x], FULL) for x in (*first[:5], *second[:5]))
        assert model.sync.used[MAIN] <= 40

    model.device.batches.clear()
    model.device.after_write = check
    writes = table.carry(lambda: dict.fromkeys(first, 3), 35, sees_hits)
    assert table.offloads(first)
    writes += table.carry(lambda: dict.fromkeys(second, 9), 50, sees_hits)
    assert table.offloads(second)
    assert max(writes) <= 12
    assert {each for batch in model.device.batches for each, _ in batch} == {MAIN}
    routes = [prefix.make(packed(each), 24) for each in table.punted() if each != "20.1.33.1"]
    assert all(model.sync.planner.is_left_out(table.section, each) for each in routes)
    assert model.sync.planner.left_out(MAIN) - len(routes) in (0, 1)  # with the default route


def test_busy_routes_move_into_a_compressed_table_and_stay_over_a_restart(model):
    model.sync = Synchronizer(model.device, compress=True)
    table = Crowded(model)
    busy = table.punted()[::12][:30]
    table.carry(lambda: dict.fromkeys(busy, 3), 35)
    assert table.offloads(busy)
    assert table.offloads(set(table.fates) - set(table.punted()))
    assert model.sync.fitted(model.fib.entries()) == model.sync.installed
    installed, model.sync = model.sync.installed, Synchronizer(model.device, compress=True)
    model.sync.adopt(installed, model.fib.entries())
    assert model.step() == 0


@pytest.mark.parametrize("seed", [10, 12])
def test_a_compressed_route_counts_as_held_just_if_it_is_forwarded(model, seed):
    rng, held = random.Random(seed), {}
    model.sync = Synchronizer(model.device, compress=True)
    model.device.capacities[MAIN] = rng.choice((24, 50, 60))

    def change(numbers):
        for n in numbers:
            if n in held:
                model.state.routes.remove(*held.pop(n))
            if rng.random() < 0.98:
                link = 1 if rng.random() < 0.85 else rng.randint(2, 3)
                held[n] = model.add(f"20.0.{n}.0/24", link)
        model.step()

    change(range(256))
    (table,), busy = model.fib.tables.values(), rng.sample(range(256), 10)
    for step in range(13):
        if covers := model.sync.planner.crowded.get(table.section):
            covers.count({packed(f"20.0.{n}.1"): 5 for n in busy}, sees_hits=True)
            asyncio.run(model.sync.follow_traffic(table.section, 10))
        first = rng.randrange(256)
        if not step % 3:
            change(range(first, min(first + rng.choice((1, 8, 40)), 256)))
        if step == 9:
            installed, model.sync = model.sync.installed, Synchronizer(model.device, compress=True)
            model.sync.adopt(installed, model.fib.entries())
            model.step()
    for n, (_, route, _) in held.items():
        holds = model.sync.compression.holds(table.section, route, table.nodes[route].value)
        assert holds == (model.fate(f"20.0.{n}.1") != FULL)


def test_a_busy_route_that_is_installed_is_not_punted_while_room_is_made(model):
    table = Crowded(model)
    punted = table.punted()
    staying = [each for each in table.fates if each not in punted][-5:]
    table.carry(lambda: dict.fromkeys(staying, 50), 6)
    seen = []
    model.device.after_write = lambda: seen.append(table.offloads(staying))
    table.carry(lambda: dict.fromkeys(staying, 50) | dict.fromkeys(punted[::7], 2), 45)
    assert len(seen) > 40
    assert all(seen)


def test_routes_that_are_equally_busy_do_not_take_turns(model):
    table, rng = Crowded(model), random.Random(1)
    busy = table.punted()[::5]
    table.carry(lambda: Counter(rng.choices(busy, k=500)), 80)
    assert sum(table.carry(lambda: Counter(rng.choices(busy, k=500)), 100)) <= 20


def test_a_restart_keeps_the_busy_routes_and_a_scan_does_not_displace_them(model):
    table = Crowded(model)
    punted = table.punted()
    busy = punted[::9][:38]
    table.carry(lambda: dict.fromkeys(busy, 3), 45)
    assert model.sync.fitted(model.fib.entries()) == model.sync.installed
    installed, model.sync = model.sync.installed, Synchronizer(model.device)
    model.sync.adopt(installed, model.fib.entries())
    assert model.step() == 0
    scan = iter(punted[1::9])
    assert not any(table.carry(lambda: {next(scan): 1}, 30))
    assert table.offloads(busy)


def test_a_kept_gap_follows_the_routes_around_it_and_in_it(model):
    table = Crowded(model)
    table.carry(lambda: {"20.1.33.1": 5}, 2)
    assert model.fate("20.1.33.1") == {1: 1}
    around = model.add("20.1.0.0/16", 3)
    model.step()
    assert model.fate("20.1.33.1") == {3: 1}
    model.state.routes.remove(*around)
    model.step()
    assert model.fate("20.1.33.1") == {1: 1}
    model.add("20.1.33.0/25", 2)
    model.step()
    assert model.fate("20.1.33.1") == FULL
    table.carry(lambda: {"20.1.33.1": 5}, 2)
    assert model.fate("20.1.33.1") == {2: 1}


def test_a_scan_of_many_prefixes_is_remembered_in_bounded_memory():
    scores = Popularity()
    scores.resize(10)
    for start in range(0, 40_000, 500):
        scores.count({b"%d" % n: 1 for n in range(start, start + 500)}, sees_hits=True)
        scores.swap(1)
    assert sum(len(x) for x in vars(scores).values() if isinstance(x, Sized)) < 15_000
