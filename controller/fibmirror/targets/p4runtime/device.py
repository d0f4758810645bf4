"""A P4Runtime switch's tables."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice

from finsy.proto import p4r

from fibmirror.errors import TargetError
from fibmirror.options import DEFAULT_GRPC
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Changes, Entries, Table
from fibmirror.targets.base import Difference, Health, Traffic
from fibmirror.targets.p4runtime import channel, readback
from fibmirror.targets.p4runtime.channel import BATCH, Channel
from fibmirror.targets.p4runtime.program import Program
from fibmirror.targets.p4runtime.selector import Selector
from fibmirror.targets.p4runtime.stream import Stream
from fibmirror.targets.p4runtime.wire import Schema

_INSERT, _MODIFY, _DELETE = p4r.Update.INSERT, p4r.Update.MODIFY, p4r.Update.DELETE


class P4Device:
    name = "bmv2"
    checks_reverse_path = False
    features = (
        Feature.RULES | Feature.OTHER_TABLES | Feature.SOURCE_ROUTES | Feature.RESILIENT_GROUPS
    )

    def __init__(self, address: str | None, far_ends: Mapping[int, str]) -> None:
        """`far_ends` names, by port number, the links that punted packets are sent out of."""
        self._address = address or DEFAULT_GRPC
        self._far_ends = far_ends
        self._program = Program.load()
        self._schema = Schema(self._program.p4info)
        self.max_group_weight = self._schema.selector.max_group_size
        self._selector = Selector(self._schema)
        self._open_channel: Channel | None = None
        self._stream: Stream | None = None
        self._last_counts: dict[int, int] = {}

    @property
    def _channel(self) -> Channel:
        if self._open_channel is None:
            raise TargetError(f"not connected to the switch at {self._address}; see `status`")
        return self._open_channel

    async def reach(self) -> None:
        await channel.reach(self._address)

    async def connect(self, on_loss: Callable[[str], None]) -> None:
        await self.close()
        self._stream = await Stream.open(self._address, self._far_ends, on_loss)
        self._open_channel = Channel(self._address)
        await self._channel.load(self._program)
        self._selector = Selector(self._schema)
        self._last_counts.clear()

    async def read(self) -> Entries:
        return {}

    async def traffic(self) -> Traffic:
        return Traffic()

    async def close(self) -> None:
        calls, stream = self._open_channel, self._stream
        self._open_channel = self._stream = None
        if stream:
            await stream.close()
        if calls:
            await calls.close()

    def capacity(self, table: Table) -> int | None:
        return self._schema.tables[table].size if table in self._schema.tables else 0

    async def write(self, changes: Changes, installed: Entries) -> None:
        new, old = [], []
        for section, entries in changes.items():
            if section[0] is tables.NEXTHOPS:
                new += _groups(entries.values())
                old += _groups(installed.get(section, {}).values())
        for updates in self._selector.acquire(new):
            await self._send(_batches(updates))
        await self._send(self._entry_batches(changes, installed))
        for updates in self._selector.release(old):
            await self._send(_batches(updates))

    async def _send(self, requests: Iterator[p4r.WriteRequest]) -> None:
        """Makes each request while the switch is at work on the one before."""
        request = next(requests, None)
        while request:
            writing = asyncio.ensure_future(self._channel.write(request))
            try:
                more = len(request.updates) == BATCH
                request = await asyncio.to_thread(next, requests, None) if more else None
            finally:
                await writing

    def _entry_batches(self, changes: Changes, installed: Entries) -> Iterator[p4r.WriteRequest]:
        request = p4r.WriteRequest()
        for section, entries in changes.items():
            present = installed.get(section, {})
            for key, action in entries.items():
                update = request.updates.add()
                entry = update.entity.table_entry
                self._schema.set_key(entry, section, key)
                update.type = _DELETE if action is None else _MODIFY if key in present else _INSERT
                if isinstance(action, Group):
                    self._selector.point(entry.action, action)
                elif action:
                    entry.action.action.CopyFrom(self._schema.action(section[0], action))
                if len(request.updates) == BATCH:
                    yield request
                    request = p4r.WriteRequest()
        if request.updates:
            yield request

    async def differences(self, expected: Entries) -> list[Difference]:
        found: list[Difference] = []
        for table, described in self._schema.tables.items():
            wanted = [p4r.Entity(table_entry=p4r.TableEntry(table_id=described.preamble.id))]
            if profile := described.implementation_id:
                wanted += (
                    p4r.Entity(
                        action_profile_member=p4r.ActionProfileMember(action_profile_id=profile)
                    ),
                    p4r.Entity(
                        action_profile_group=p4r.ActionProfileGroup(action_profile_id=profile)
                    ),
                )
            replies = await self._channel.read(*wanted)
            found += await asyncio.to_thread(
                readback.differences, self._schema, table, expected, replies
            )
        return found

    async def counters(self) -> dict[Reason, int]:
        wanted = p4r.CounterEntry(counter_id=self._schema.verdicts.preamble.id)
        replies = await self._channel.read(p4r.Entity(counter_entry=wanted))
        cells = (entity.counter_entry for entity in readback.entities(replies))
        counts = {cell.index.index: cell.data.packet_count for cell in cells}
        return {reason: counts.get(reason, 0) for reason in Reason}

    async def used_adjacencies(self, among: Collection[int]) -> set[int]:
        wanted = [p4r.Entity() for _ in among]
        for entity, number in zip(wanted, among, strict=True):
            entry = entity.direct_counter_entry.table_entry
            self._schema.set_key(entry, (tables.ADJACENCIES, number), ())
        used = set()
        for entity in readback.entities(await self._channel.read(*wanted) if wanted else ()):
            counter = entity.direct_counter_entry
            (_, number), _ = self._schema.key_of(tables.ADJACENCIES, counter.table_entry)
            if counter.data.packet_count != self._last_counts.get(number, 0):
                used.add(number)
            self._last_counts[number] = counter.data.packet_count
        return used

    def tidy(self) -> None:
        """A switch has nothing to tidy."""

    def routes_left_out(self) -> int:
        return 0

    def health(self) -> Health:
        return Health()


def _groups(actions: Iterable[Action | None]) -> list[Group]:
    return [action for action in actions if isinstance(action, Group)]


def _batches(updates: list[p4r.Update]) -> Iterator[p4r.WriteRequest]:
    remaining = iter(updates)
    while batch := list(islice(remaining, BATCH)):
        yield p4r.WriteRequest(updates=batch)
