"""Sums the device's counters of packets and bytes for each link, neighbour and SID."""

import asyncio
from collections.abc import Hashable, Mapping

from fibmirror.errors import TargetError
from fibmirror.kernel.prefix import Prefix
from fibmirror.mirror.writer import FibWriter
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Changes, Pool
from fibmirror.sync.target import TrafficIds
from fibmirror.traffic.tally import Tally, Totals, Traffic
from fibmirror.translate.adjacencies import Adjacency
from fibmirror.translate.placement import InterfaceId
from fibmirror.translate.srv6.sids import SidId

_WITH_IDS = tables.INTERFACES, tables.ADJACENCIES, tables.LOCAL_SIDS
_REST_SECONDS = 2


class TrafficTotals:
    def __init__(self, writer: FibWriter) -> None:
        self._writer = writer
        self._received, self._sent = Totals[int](), Totals[int]()
        self._neighbours = Totals[tuple[int, bytes]]()
        self._sids = Totals[tuple[int, Prefix]]()
        self._inherits = False  # the device may have counts under ids that we have not given out
        self._due = asyncio.Event()
        self._reading = asyncio.Lock()

    def note_adoption(self) -> None:
        self._inherits = any(self._writer.sync.installed.values())
        if self._inherits:
            self._due.set()
        else:
            for totals in (self._received, self._sent, self._neighbours, self._sids):
                totals.note_clearing()

    def note_write(self, changes: Changes) -> None:
        if any(table in _WITH_IDS and None in x.values() for (table, _), x in changes.items()):
            self._due.set()
        for pool, users in (
            (Pool.INTERFACE, (self._received, self._sent)),
            (Pool.ADJACENCY, (self._neighbours,)),
            (Pool.SID, (self._sids,)),
        ):
            if released := self._writer.fib.graph.ids.take_released(pool):
                self._due.set()
                for totals in users:
                    totals.note_release(released)

    async def run(self) -> None:
        """Reads the counters soon after ids are released. Until then, a new owner gains nothing."""
        while await self._due.wait():
            await asyncio.sleep(_REST_SECONDS)
            self._due.clear()
            await self.collect()

    async def collect(self) -> Traffic | None:
        """None unless the device is in use. Until then, its ids are not ours."""
        async with self._reading:
            fib, device = self._writer.fib, self._writer.sync.device
            if not self._writer.connection.in_use:
                return None
            instances = fib.graph.instances
            links = {node.id: each.link for each, node in instances(InterfaceId)}
            hops = {node.id: (each.link, each.address) for each, node in instances(Adjacency)}
            adjacencies = dict(fib.graph.ids.given(Pool.ADJACENCY))
            sids = {node.id: (each.table, each.route) for each, node in instances(SidId)}
            pools = Pool.INTERFACE, Pool.ADJACENCY, Pool.SID
            among = None if self._inherits else TrafficIds(*map(fib.graph.ids.so_far, pools))
            try:
                counts = await device.traffic(among)
            except TargetError:
                return None
            self._inherits &= among is not None
            self._received.add(links, counts.by_interface)
            self._sent.add(links, counts.by_way_out)
            await asyncio.to_thread(self._add_neighbours, hops, adjacencies, counts.by_adjacency)
            self._sids.add(sids, counts.by_sid)
            received, sent = self._received.by_owner, self._sent.by_owner
            return Traffic(
                received, sent, self._neighbours.by_owner, self._sids.by_owner, counts.has_bytes
            )

    def _add_neighbours(
        self,
        hops: dict[int, tuple[int, bytes]],
        adjacencies: Mapping[Hashable, int],
        counts: Mapping[int, Tally],
    ) -> None:
        """For a thread. A host that has had no traffic gets no total, which saves memory."""
        known = self._neighbours.by_owner
        for each, number in adjacencies.items():
            if isinstance(each, Adjacency):
                owner = each.link, each.address
                if number in counts or owner in known:
                    hops[number] = owner
        self._neighbours.add(hops, counts)
