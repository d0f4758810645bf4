"""Reads a switch's packet counters. One that the pipeline lacks counts nothing."""

from collections.abc import Collection

from finsy.proto import p4r

from fibmirror.pipeline import tables
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.wire import Schema, first_named

VERDICTS, BY_INTERFACE, BY_SID = "verdicts", "interface_packets", "sid_packets"


async def indexed(channel: Channel, schema: Schema, name: str) -> dict[int, int]:
    """The counts that are not zero."""
    described = first_named(schema.p4info.counters, name)
    if described is None:
        return {}
    wanted = p4r.Entity(counter_entry=p4r.CounterEntry(counter_id=described.preamble.id))
    return {
        entity.counter_entry.index.index: count
        async for some in channel.read(wanted)
        for entity in some
        if (count := entity.counter_entry.data.packet_count)
    }


class AdjacencyUse:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        table_id = schema.tables[tables.ADJACENCIES].preamble.id
        self._counted = any(c.direct_table_id == table_id for c in schema.p4info.direct_counters)
        # Only installed adjacencies are here, since asking for another fails the whole read.
        self._counts: dict[int, int] = {}

    def note(self, number: int, installed: bool) -> None:
        if installed:
            self._counts.setdefault(number, 0)
        else:
            self._counts.pop(number, None)

    def keep_only(self, installed: Collection[int]) -> None:
        self._counts = {number: self._counts.get(number, 0) for number in installed}

    async def used(self, channel: Channel, among: Collection[int]) -> set[int]:
        """Without a counter, every adjacency may be in use."""
        asked = self._counts.keys() & among
        if not (asked and self._counted):
            return asked
        wanted = [p4r.Entity() for _ in asked]
        for entity, number in zip(wanted, asked, strict=True):
            entry = entity.direct_counter_entry.table_entry
            self._schema.set_key(entry, (tables.ADJACENCIES, number), ())
        used = set()
        for entity in await channel.read_all(*wanted):
            counter = entity.direct_counter_entry
            (_, number), _ = self._schema.key_of(tables.ADJACENCIES, counter.table_entry)
            if self._counts.get(number, counter.data.packet_count) != counter.data.packet_count:
                self._counts[number] = counter.data.packet_count
                used.add(number)
        return used
