"""Replays samples of Zipf traffic into a table that is too small, on a simulated clock.

The frames pass through the controller's own code, down to the writes. The offloaded share is not
sampled: every destination is looked up in the written entries, and weighed by its probability.
"""

import asyncio
import gc
import time
from collections.abc import Iterator
from typing import cast

import numpy as np

from bench import names
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import Prefix, TableFamily
from bench.testbed import WrongAnswer
from bench.workload import Ranges, Workload
from fibmirror.errors import FibmirrorError
from fibmirror.kernel.values import Family
from fibmirror.mirror.busy import MOVES_IN_A_STEP, STEP_SECONDS, RouteDemand
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Order, Routed, UseNexthop
from fibmirror.pipeline.declaration import Changes, Entries, InterfaceKey, Key, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import Device
from fibmirror.traffic.copies import Copy, Purpose

# A smaller table than the Internet's gets its share of the room and of the samples.
ROOM, SAMPLES_IN_A_SECOND, _FULL_SIZE = 82_000, 10_000, 1_000_000
_LEARNING_SECONDS, _RECOVERY_SECONDS = 300, 60
_LEAST_ROUTES = 1000
_V4 = TableFamily.IPV4
_SECTION = tables.MAIN_ROUTES[Family.IPV4], 1
_WAY_IN = InterfaceKey(0, tables.ETHER_TYPES[Family.IPV4], 0)
_FRAME = bytes(12) + b"\x08\x00\x45" + bytes(7) + b"\x40\x11" + bytes(6)
_PUNTED = -1


class CountingDevice:
    """Refuses what would overfill the table of routes, or close the interface."""

    routes_in_order = 0

    def __init__(self, room: int) -> None:
        self._room = room

    def capacity(self, table: Table) -> int | None:
        return self._room if table is _SECTION[0] else None

    async def write(self, changes: Changes, installed: Entries) -> None:
        held = installed.get(_SECTION, {})
        if len(held) + sum(key not in held for key in changes.get(_SECTION, ())) > self._room:
            raise WrongAnswer("a write needed more entries than the table has")
        if (tables.INTERFACES, 1) in changes and (tables.INTERFACES, 1) in installed:
            raise WrongAnswer("the interface was closed")


class ZipfReplay:
    """There are as many destinations as routes, each a random address in a random route."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self._routes = routes = workload.routes[_V4]
        scale = min(len(routes) / _FULL_SIZE, 1)
        self.room, self.rate = round(ROOM * scale), round(SAMPLES_IN_A_SECOND * scale)
        self._chance = np.random.default_rng(seed)
        destinations = workload.destinations(_V4, len(routes))
        self._addresses = [each.address for each in destinations]
        self._hops = np.array([each.hop for each in destinations])
        matching = Ranges(_V4, {prefix: number for number, prefix in enumerate(routes)})
        self._matches = np.array([matching.hop(address) for address in self._addresses])
        self._by_rank = np.arange(len(routes))
        self._shares = 1 / np.arange(1, len(routes) + 1)
        self._shares /= self._shares.sum()
        self._cumulative = np.cumsum(self._shares)[:-1]
        self._sync = Synchronizer(cast(Device, CountingDevice(self.room)))
        self._demand = RouteDemand(self._sync)
        self._seen = np.zeros(len(routes))
        self.busy_seconds = self.longest_turn = 0.0
        self.writes: list[int] = []  # in each second

    async def load(self) -> None:
        actions = {hop: UseNexthop(hop + 1) for hop in set(self._routes.values())}
        routes: dict[Key, Action | None] = {
            _V4.pack(network) + bytes((length,)): actions[hop]
            for (network, length), hop in self._routes.items()
        }
        way_in = Routed(1, 0, Order.MAIN_FIRST, Reason.NO_ROUTE, 1, 0, 0, False, 0)
        await self._sync.apply({_SECTION: routes, (tables.INTERFACES, 1): {_WAY_IN: way_in}})

    def move_busiest(self, number: int) -> None:
        """Their traffic goes to destinations of the colder half."""
        ranks, half = self._by_rank, len(self._by_rank) // 2
        cold = half + self._chance.choice(half, number, replace=False)
        ranks[:number], ranks[cold] = ranks[cold], ranks[:number].copy()

    def shuffle(self) -> None:
        self._chance.shuffle(self._by_rank)

    async def run(self, seconds: int) -> None:
        self._seen[:] = 0
        steps = round(1 / STEP_SECONDS)
        for _ in range(seconds):
            before = self._sync.writes
            drawn = self._by_rank[np.searchsorted(self._cumulative, self._chance.random(self.rate))]
            np.add.at(self._seen, self._matches[drawn], 1)
            for part in np.array_split(drawn, steps):
                frames = (_FRAME + _V4.pack(self._addresses[n]) + bytes(8) for n in part.tolist())
                await self._step([Copy(0, 64, 1, 1, 0, 1, 0, Purpose.SAMPLE, 0, x) for x in frames])
            self.writes.append(self._sync.writes - before)

    async def _step(self, samples: list[Copy]) -> None:
        async def work() -> None:
            await self._demand.count(samples, [], is_sampled=True)
            await self._demand.move(MOVES_IN_A_STEP)

        task = asyncio.create_task(work())
        while not task.done():
            began = time.thread_time()
            await asyncio.sleep(0)
            spent = time.thread_time() - began
            self.busy_seconds += spent
            self.longest_turn = max(self.longest_turn, spent)
        task.result()

    def offloaded(self) -> float:
        """In per cent. Raises WrongAnswer unless all the rest meets a cover."""
        entries = {
            Prefix(int.from_bytes(key[:-1], "big"), key[-1]): (
                action.nexthop - 1 if isinstance(action, UseNexthop) else _PUNTED
            )
            for key, action in cast(dict[bytes, Action], self._sync.installed[_SECTION]).items()
        }
        found = np.array(list(map(Ranges(_V4, entries).hop, self._addresses)))
        if ((found != self._hops) & (found != _PUNTED)).any():
            raise WrongAnswer("a destination has an entry that is neither its route nor a cover")
        return 100 * float(self._shares[(found != _PUNTED)[self._by_rank]].sum())

    def bound(self, *, by_samples: bool = False) -> float:
        """What the busiest routes carry, if each takes one entry and the rest take none.

        No fixed choice does better. With `by_samples`, the last run's samples say which they are.
        """
        weights = np.bincount(self._matches[self._by_rank], self._shares, len(self._routes))
        ties = self._chance.random(len(weights))
        order = np.argsort(self._seen + ties if by_samples else weights)
        return 100 * float(weights[order[-self.room :]].sum())


def rows(workload: Workload, plan: BenchPlan) -> Iterator[Row]:
    if len(workload.routes.get(_V4, ())) < _LEAST_ROUTES:
        raise FibmirrorError(f"the part `busy` needs {_LEAST_ROUTES:,} IPv4 routes or more")
    yield from asyncio.run(_measure(ZipfReplay(workload, plan.seed)))


async def _measure(replay: ZipfReplay) -> list[Row]:
    def shortfall(key: str, note: str) -> Row:
        ours, best = replay.offloaded(), replay.bound()
        note += f" It offloads {ours:.1f}%, and no fixed choice more than {best:.1f}%."
        return Row(key, "points", samples={OURS: [best - ours]}, notes=[note], key=key)

    await replay.load()
    unaided, moved = replay.offloaded(), replay.room // 8
    # The controller hardly ever collects its tables either.
    gc.freeze()
    try:
        await replay.run(_LEARNING_SECONDS)
        setting = f"Room for {replay.room:,} entries, and {replay.rate:,} samples a second."
        made = [shortfall(names.BUSY_STEADY, f"{setting} Covers alone offload {unaided:.1f}%.")]
        steady = sum(replay.writes[-_RECOVERY_SECONDS:]) / _RECOVERY_SECONDS
        replay.move_busiest(moved)
        await replay.run(_RECOVERY_SECONDS)
        made.append(shortfall(names.BUSY_MOVED, f"The busiest {moved:,} destinations changed."))
        replay.shuffle()
        await replay.run(_RECOVERY_SECONDS)
        known = (
            f"The routes with the most samples since carry {replay.bound(by_samples=True):.1f}%."
        )
        made.append(shortfall(names.BUSY_SHUFFLED, known))
    finally:
        gc.unfreeze()
    costs = (
        ("Writes under steady traffic", "writes a second", steady),
        ("Most writes while routes move", "writes a second", max(replay.writes)),
        (names.BUSY_CPU, "% of a core", 100 * replay.busy_seconds / len(replay.writes)),
        (names.BUSY_TURN, "ms", 1000 * replay.longest_turn),
    )
    return made + [Row(key, unit, samples={OURS: [x]}, key=key) for key, unit, x in costs]
