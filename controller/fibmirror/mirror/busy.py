"""Tells the crowded route tables where the traffic goes, and has them move the busy routes in.

It takes samples only while a table is crowded. A pipeline that cannot sample has its punts alone.
"""

import asyncio
import time
from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import AsyncIterator, Iterable

from fibmirror.errors import TargetError
from fibmirror.kernel.values import Family
from fibmirror.mirror.monitor import TrafficMonitor
from fibmirror.mirror.writer import FibWriter
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Routed
from fibmirror.pipeline.declaration import EntriesView, InterfaceKey, Section
from fibmirror.pipeline.reasons import PuntClass, Reason
from fibmirror.pipeline.search import Searcher, Stage, TracedPacket
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.traffic import headers
from fibmirror.traffic.copies import Copy

STEP_SECONDS, _IDLE_SECONDS = 0.05, 0.25
MOVES_IN_A_STEP, _SECTIONS_IN_A_STEP = 100, 4
# Other tasks get their turn after so many.
_FRAMES_AT_ONCE, _SECTIONS_AT_ONCE = 125, 16
_INTERFACES_SECONDS = 1
_NOT_LOOKED_UP = {each for each in Reason if each.punt_class is PuntClass.CONTROL}


class RouteDemand:
    """Turns frames into the addresses that they look up in each crowded section."""

    def __init__(self, sync: Synchronizer) -> None:
        self._sync = sync
        self._admissions: dict[tuple[int, Family | None], Routed] = {}
        self._turns: deque[Section] = deque()
        self._learned_at = -float("inf")

    async def count(self, samples: list[Copy], punts: list[Copy], *, is_sampled: bool) -> None:
        """Punts are only hints if there are samples, since those stand for the punts too."""
        counted, hints = (samples, punts) if is_sampled else (punts, [])
        async for section, addresses in self._in_parts(counted):
            if covers := self._sync.planner.crowded.get(section):
                covers.count(addresses, sees_hits=is_sampled)
        async for section, addresses in self._in_parts(hints):
            if covers := self._sync.planner.crowded.get(section):
                covers.hint(addresses)

    async def move(self, most: int) -> int:
        """Moves up to `most` pieces of the next section that has any to move."""
        self._turns = self._turns or deque(self._sync.planner.crowded)
        for _ in range(min(len(self._turns), _SECTIONS_AT_ONCE)):
            if moved := await self._sync.follow_traffic(self._turns.popleft(), most):
                return moved
        return 0

    async def _in_parts(self, copies: list[Copy]) -> AsyncIterator[tuple[Section, Counter[bytes]]]:
        for start in range(0, len(copies), _FRAMES_AT_ONCE):
            for each in self._addresses(copies[start : start + _FRAMES_AT_ONCE]).items():
                yield each
            await asyncio.sleep(0)

    def _addresses(self, copies: Iterable[Copy]) -> dict[Section, Counter[bytes]]:
        self._learn_interfaces()
        installed, crowded = self._sync.installed, self._sync.planner.crowded
        # A cover would end the search, so it is made in what is wanted.
        entries = ChainMap({section: each.wanted for section, each in crowded.items()}, installed)
        found: defaultdict[Section, Counter[bytes]] = defaultdict(Counter)
        for copy in copies:
            flow = None if copy.reason in _NOT_LOOKED_UP else headers.flow(copy.frame)
            if flow is None:
                continue
            family = Family.IPV4 if len(flow.destination) == 4 else Family.IPV6
            if (way_in := self._admission(copy, family)) is None:
                continue
            filtered = family is Family.IPV4 and (tables.RP_FILTERS, way_in.interface) in installed
            for each in (flow, flow.reply()) if filtered or way_in.checks_source else (flow,):
                for section in _searched(entries, way_in, family, each):
                    found[section][each.destination] += 1
        return found

    def _admission(self, copy: Copy, family: Family) -> Routed | None:
        if copy.in_interface:
            return self._admissions.get((copy.in_interface, family))
        mac = int.from_bytes(copy.frame[:6], "big")
        key = InterfaceKey(headers.vlan(copy.frame), tables.ETHER_TYPES[family], mac)
        found = self._sync.installed.get((tables.INTERFACES, copy.in_port), {}).get(key)
        return found if isinstance(found, Routed) else None

    def _learn_interfaces(self) -> None:
        if (now := time.monotonic()) < self._learned_at + _INTERFACES_SECONDS:
            return
        self._learned_at, families = now, {x: family for family, x in tables.ETHER_TYPES.items()}
        self._admissions = {
            (action.interface, families.get(key.ether_type)): action
            for (table, _), entries in self._sync.installed.items()
            if table is tables.INTERFACES
            for key, action in entries.items()
            if isinstance(key, InterfaceKey) and isinstance(action, Routed)
        }


def _searched(
    entries: EntriesView, way_in: Routed, family: Family, flow: headers.SampledFlow
) -> list[Section]:
    """The sections of routes that the flow's destination is looked up in."""
    if not way_in.other_table and (tables.RULES[family], way_in.rule_set) not in entries:
        return [(tables.MAIN_ROUTES[family], way_in.main_table)]
    ports = int.from_bytes(flow.ports[:2], "big"), int.from_bytes(flow.ports[2:], "big")
    packet = TracedPacket(flow.destination, flow.source, flow.tos, flow.protocol, *ports)
    searcher = Searcher(entries)
    searcher.find(packet, way_in, way_in.rule_set)
    # No two tables have the same id, so one of each pair does not exist.
    scopes = {step.scope for step in searcher.steps if step.stage is Stage.TABLE}
    return [(x[family], n) for x in (tables.MAIN_ROUTES, tables.OTHER_ROUTES) for n in scopes]


class BusyRoutes:
    def __init__(self, writer: FibWriter, monitor: TrafficMonitor) -> None:
        self._writer = writer
        self._monitor = monitor
        self._demand = RouteDemand(writer.sync)

    async def run(self) -> None:
        writer = self._writer
        connection, tap = writer.connection, writer.sync.device.tap
        await writer.filled.wait()
        while True:
            if not (connection.in_use and writer.sync.planner.crowded):
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            samples, punts = self._monitor.new_samples(), tap.take_punts()
            await self._demand.count(samples or [], punts, is_sampled=samples is not None)
            if samples or punts:
                await self._move()
            await asyncio.sleep(STEP_SECONDS)

    async def _move(self) -> None:
        """A change in the kernel waits for one section's move at the most."""
        connection, left = self._writer.connection, MOVES_IN_A_STEP
        for _ in range(min(len(self._writer.sync.planner.crowded), _SECTIONS_IN_A_STEP)):
            async with connection.write_lock:
                if left <= 0 or not connection.in_use or self._writer.fib.behind:
                    return
                try:
                    left -= await self._demand.move(left)
                except TargetError as error:
                    connection.mark_lost(str(error))
            await asyncio.sleep(0)
