"""Has a switch clone frames to its CPU port, and reads the copies that the punt process passes on.

The switch cannot run a filter, so it copies all the frames of a captured link. Meters keep the
copies from crowding out the punts.
"""

import asyncio
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from finsy.proto import p4r

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime import counters, ownership, readback, relay, replication
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.matches import padded
from fibmirror.targets.p4runtime.wire import Schema, first_named, last_word
from fibmirror.traffic import filters
from fibmirror.traffic.copies import SAMPLE_BYTES, CapturePlan, Copy, Missed, Purpose

# As in p4src/copies.p4.
TABLES = SAMPLED, ARRIVALS, DEPARTURES = (
    "sampled_frames",
    "captured_arrivals",
    "captured_departures",
)
_DRAWS = 1 << 20
_HEAD = struct.Struct("!BBHHHHHI")
_STAMP = relay.STAMP

_COPIES_IN_A_SECOND, _BURST = 1000, 1000
_QUEUE_SHARE = 64
_AT_ONCE, _PUNTS_AT_ONCE = 128, 250
_CLOSING_SECONDS = 2

_Entry = tuple[str, tuple[tuple[str, int, int], ...], int]  # a table, its matches, and a weight


class P4Tap:
    """Implements `copies.Tap`. The clone session exists only while something is watched."""

    most_samples = _COPIES_IN_A_SECOND // 2
    lossless_bytes = 0

    def __init__(self, schema: Schema, cpu_port: int, channel: Callable[[], Channel]) -> None:
        self._schema, self._channel = schema, channel
        self._session, self._cpu_port = ownership.copy_session(schema) or 0, cpu_port
        found = {name: first_named(schema.p4info.tables, name) for name in TABLES}
        self._tables = {name: table for name, table in found.items() if table}
        self._copies: relay.RelayEnd | None = None
        self._punts: relay.RelayEnd | None = None
        self._written: set[_Entry] | None = None  # None while that is not known
        self._capture = CapturePlan()
        self._matches = filters.matcher(filters.EVERYTHING)
        self._missed = self._received = Missed()
        self._due: Missed | None = None  # by the switch's count, at the last reading
        self._owed = Missed()

    def obstacle(self) -> str:
        if len(self._tables) == len(TABLES):
            return ""
        return (
            "this pipeline cannot copy frames; use a build that has the feature `traffic`, as "
            "docs/traffic.md says"
        )

    async def open(self, lend: Callable[[int, int], None]) -> None:
        """For a new connection. Stops whatever an earlier controller asked for."""
        self._hang_up()
        self._copies, inlet = relay.pair()
        self._punts, punt_inlet = relay.pair()
        with closing(inlet), closing(punt_inlet):
            lend(inlet.fileno(), punt_inlet.fileno())
        self._written, self._due = None, None
        await self.watch(0, None)

    async def close(self) -> None:
        """A switch has no lease on its copies, so it must be told to stop."""
        if self._written:
            with suppress(TargetError, asyncio.TimeoutError):
                await asyncio.wait_for(self.watch(0, None), _CLOSING_SECONDS)
        self._hang_up()

    def _hang_up(self) -> None:
        for end in filter(None, (self._copies, self._punts)):
            end.close()
        self._copies = self._punts = None

    async def watch(self, sample_rate: int, capture: CapturePlan | None) -> None:
        if capture and capture != self._capture:
            self._matches, self._capture = filters.matcher(capture.program), capture
        wanted = set(_entries(sample_rate, capture))
        if self.obstacle() or wanted == self._written:
            return
        channel, written, self._written = self._channel(), self._written, None
        if written is None:
            written = set()
            await self._clear(channel)
        if wanted and not written:
            await self._set_session(channel, wanted=True)
            await channel.write(list(self._limits()))
            await self.missed()
        await channel.write([self._update(p4r.Update.INSERT, x) for x in wanted - written])
        await channel.write([self._update(p4r.Update.DELETE, x) for x in written - wanted])
        if written and not wanted:
            await self._set_session(channel, wanted=False)
        self._written = wanted

    async def _clear(self, channel: Channel) -> None:
        tables = (readback.whole(table.preamble.id) for table in self._tables.values())
        if found := await channel.read_all(*tables):
            await channel.write([p4r.Update(type=p4r.Update.DELETE, entity=x) for x in found])
            await self._set_session(channel, wanted=False)

    async def _set_session(self, channel: Channel, *, wanted: bool) -> None:
        replicas = [p4r.Replica(egress_port=self._cpu_port)]
        session = p4r.CloneSessionEntry(session_id=self._session, replicas=replicas)
        ours = {self._session: replication.ReplicationEntry(clone_session_entry=session)}
        updates = await replication.difference(
            channel, replication.SESSION, ours if wanted else {}, keep_others=False
        )
        entries = ((x, x.entity.packet_replication_engine_entry) for x in updates)
        await channel.write(
            [x for x, entry in entries if entry.clone_session_entry.session_id == self._session]
        )

    def _limits(self) -> Iterator[p4r.Update]:
        # On Tofino, the copies of four pipes share the server's short queue with the punts.
        queue, rate = self._channel().endpoint.punt_queue, _COPIES_IN_A_SECOND
        burst = queue // _QUEUE_SHARE if queue else _BURST
        meters = (first_named(self._schema.p4info.meters, name) for name in counters.COPY_METERS)
        for meter in filter(None, meters):
            config = p4r.MeterConfig(cir=rate, pir=rate, cburst=burst, pburst=burst)
            entry = p4r.MeterEntry(meter_id=meter.preamble.id, index=p4r.Index(), config=config)
            yield p4r.Update(type=p4r.Update.MODIFY, entity=p4r.Entity(meter_entry=entry))

    def _update(self, verb: p4r.Update.Type.ValueType, wanted: _Entry) -> p4r.Update:
        name, matches, weight = wanted
        table = self._tables[name]
        entry = p4r.TableEntry(table_id=table.preamble.id, priority=1)
        fields = {field.name: field for field in table.match_fields}
        for key, low, high in matches:
            match, bits = entry.match.add(field_id=fields[key].id), fields[key].bitwidth
            if name == SAMPLED:
                match.range.low, match.range.high = padded(low, bits), padded(high, bits)
            else:
                match.ternary.value = padded(low, bits)
                match.ternary.mask = padded((1 << bits) - 1, bits)
        offered = (self._schema.actions[each.id] for each in table.action_refs)
        action = next(each for each in offered if last_word(each).startswith("take_"))
        entry.action.action.action_id = action.preamble.id
        for param in action.params:
            entry.action.action.params.add(param_id=param.id, value=padded(weight, param.bitwidth))
        return p4r.Update(type=verb, entity=p4r.Entity(table_entry=entry))

    def take(self) -> list[Copy]:
        copies, (samples, frames) = [], self._received
        for message in _waiting(self._copies, _AT_ONCE, _STAMP.size + _HEAD.size):
            (when,), head = _STAMP.unpack_from(message), _HEAD.unpack_from(message, _STAMP.size)
            purposes, reason, length, in_port, out_port, into, out, weight = head
            frame = message[_STAMP.size + _HEAD.size :][: length or None]
            way = (in_port, 0, into, 0) if reason else (in_port, out_port, into, out)
            copy = Copy._make((when, length or len(frame), weight, *way, purposes, reason, frame))
            if purposes & Purpose.SAMPLE:
                samples += 1
                copies.append(copy._replace(purpose=Purpose.SAMPLE, frame=frame[:SAMPLE_BYTES]))
            if direction := purposes & (Purpose.IN | Purpose.OUT):
                frames += 1
                if self._matches(frame):
                    copies.append(copy._replace(purpose=direction))
        self._received = Missed(samples, frames)
        return copies

    def take_punts(self) -> list[Copy]:
        punts, size = [], relay.PUNT_HEAD.size
        for message in _waiting(self._punts, _PUNTS_AT_ONCE, size):
            port, reason = relay.PUNT_HEAD.unpack_from(message)
            punts.append(Copy(0, 0, 0, port, 0, 0, 0, Purpose.SAMPLE, reason, message[size:]))
        return punts

    async def missed(self) -> Missed:
        """A copy is missed if it was due at the reading before this one, and has not come."""
        samples, arrivals, departures = [
            sum((await counters.indexed(self._channel(), self._schema, name)).values())
            for name in counters.COPIES_DUE
        ]
        due = Missed(samples, arrivals + departures)
        if self._due is None:
            self._due = due
            self._owed = Missed(*map(sum, zip(self._received, self._missed, strict=True)))
        by_kind = zip(self._missed, self._owed, self._received, strict=True)
        self._missed = Missed(*(max(missed, owed - come) for missed, owed, come in by_kind))
        by_kind = zip(self._owed, due, self._due, strict=True)
        self._owed = Missed(*(owed + now - before for owed, now, before in by_kind))
        self._due = due
        return self._missed


def _waiting(end: relay.RelayEnd | None, most: int, shortest: int) -> Iterator[bytes]:
    with suppress(BlockingIOError):
        for _ in range(most):
            if end is None or len(message := end.receive()) < shortest:
                return
            yield message


def _entries(sample_rate: int, capture: CapturePlan | None) -> Iterator[_Entry]:
    if sample_rate:
        chosen = round(_DRAWS / sample_rate)
        # P4Runtime wants a match that takes every value left out.
        matches = (("draw", 0, chosen - 1),) if chosen < _DRAWS else ()
        yield SAMPLED, matches, round(_DRAWS / chosen)
    for direction, table in ((Purpose.IN, ARRIVALS), (Purpose.OUT, DEPARTURES)):
        if capture and direction in capture.directions:
            if capture.everywhere:
                yield table, (), 0
            for key, numbers in (("port", capture.ports), ("interface", capture.interfaces)):
                yield from ((table, ((key, number, number),), 0) for number in numbers)
