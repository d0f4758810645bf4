"""Tests the fitting and writing of IPv6 routes for a device that keeps the long ones apart."""

import asyncio
import random

import pytest

from fibmirror.compiler.tofino import TofinoBuild
from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Order, Routed, Stop, UseNexthop
from fibmirror.pipeline.long_routes import LONG_ROUTES, SHORT_ROUTES
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.targets.p4runtime import long_routes
from fibmirror.targets.p4runtime.wire import Schema
from p4build import report

MAIN = SHORT_ROUTES, 1
FULL = Stop(Reason.TABLE_FULL)
ROUTED = Routed(1, 0, Order(0), Reason.NO_ROUTE, 1, 0, 0, False, 0)
ROOM = 6
PROBES = [prefix.parse(f"2001:db8:0:{net}::{host}") for net in range(4) for host in range(4)]
PREFIXES = sorted({prefix.make(x[:-1], n) for x in PROBES for n in (62, 63, 64, 65, 127, 128)})


def longest(entries, probe):
    return next((entries[each] for each in prefix.enclosing(probe) if each in entries), None)


class TwoTables:
    """Takes the updates of a batch in any order, and notes each probe's fate after each."""

    routes_in_order = 0

    def __init__(self, rng):
        self.rng, self.seen = rng, []
        self.held = {SHORT_ROUTES: {}, LONG_ROUTES: {}}

    def capacity(self, table):
        return ROOM if table is LONG_ROUTES else None

    def fates(self):
        long, short = self.held[LONG_ROUTES], self.held[SHORT_ROUTES]
        return [longest(long, probe) or longest(short, probe) for probe in PROBES]

    async def write(self, changes, installed):
        changes, installed = long_routes.divide(changes, installed)
        updates = [(at, key, new) for at, each in changes.items() for key, new in each.items()]
        for section, key, new in self.rng.sample(updates, len(updates)):
            if (held := self.held.get(section[0])) is not None:
                assert (key in held) == (key in installed[section])
                held[key] = new
                if new is None:
                    del held[key]
                assert len(self.held[LONG_ROUTES]) <= ROOM
                assert all(key[-1] <= 64 for key in self.held[SHORT_ROUTES])
                self.seen.append(self.fates())


def started(seed=0, **more):
    sync = Synchronizer(TwoTables(random.Random(seed)), **more)
    # With no interface open, there would be no traffic to keep an order for.
    asyncio.run(sync.apply({(tables.INTERFACES, 1): {(): ROUTED}}))
    return sync


@pytest.mark.parametrize("seed", range(5))
def test_each_packet_meets_the_old_route_or_the_new_and_only_a_subnet_without_room_punts(seed):
    sync, rng, wanted, punted = started(seed), random.Random(seed), {}, 0
    device = sync.device
    for _ in range(40):
        keys = rng.sample(PREFIXES, rng.randint(1, 8))
        changes = {key: rng.choice([None, UseNexthop(rng.randint(1, 99))]) for key in keys}
        wanted = {key: action for key, action in (wanted | changes).items() if action}
        for step in ({MAIN: changes}, {}):  # the second uses the room that the first freed
            old, device.seen = device.fates(), []
            asyncio.run(sync.apply(step))
            for seen in device.seen:
                assert all(x in ends for x, *ends in zip(seen, old, device.fates(), strict=True))

        free = ROOM - len(device.held[LONG_ROUTES])
        for probe, fate in zip(PROBES, device.fates(), strict=True):
            subnet = prefix.make(probe[:-1], 64)
            need = sum(prefix.covers(subnet, key) and key != subnet for key in wanted)
            assert need > free if fate == FULL else fate == longest(wanted, probe)
            punted += fate == FULL
        missing = {key for key in wanted if sync.installed[MAIN].get(key) != wanted[key]}
        assert {key for key in PREFIXES if sync.planner.is_left_out(MAIN, key)} == missing
        assert sync.planner.left_out(SHORT_ROUTES) == len(missing)
        assert bool(sync.planner.warnings()) == bool(missing)
        # What `verify` expects, and what a restart would keep.
        assert sync.fitted({MAIN: dict(sorted(wanted.items()))}) == {MAIN: sync.installed[MAIN]}
    assert punted > 0


def test_a_subnet_that_is_installed_keeps_its_place_while_it_fits():
    sync, hop = started(), UseNexthop(1)
    first, second = PROBES[:4], PROBES[4:8]
    asyncio.run(sync.apply({MAIN: dict.fromkeys(second[:3], hop)}))
    asyncio.run(sync.apply({MAIN: dict.fromkeys([*first[:3], second[3]], hop)}))
    assert sync.installed[MAIN] == dict.fromkeys(second, hop) | {
        prefix.make(first[0][:-1], 64): FULL
    }


def test_a_pipeline_with_half_a_key_and_no_table_for_long_routes_is_refused():
    p4info = report.p4info_of(TofinoBuild("tofino2", "internet"))
    p4info.tables.remove(Schema(p4info).tables[LONG_ROUTES])
    with pytest.raises(FibmirrorError, match=r"main\.ipv6_routes matches 64 bits .* needs 128"):
        Schema(p4info)


def test_under_compression_the_routes_of_a_subnet_without_room_are_reported_as_left_out():
    sync = started(compress=True)
    routes = {probe: UseNexthop(n) for n, probe in enumerate(PROBES[:8], 1)}
    asyncio.run(sync.apply({MAIN: dict(routes)}))
    held = [sync.compression.holds(MAIN, *route) for route in routes.items()]
    assert held == [fate != FULL for fate in sync.device.fates()[:8]]
    assert held.count(False) == sync.compression.left_out(SHORT_ROUTES) == 4
