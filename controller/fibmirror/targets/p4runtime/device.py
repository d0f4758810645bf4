"""Writes and reads a P4Runtime switch's tables, as a Device."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from finsy.proto import p4r

from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError, TableFull, TargetError
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import get_all
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.declaration import Changes, Entries, Place, Section, Table
from fibmirror.pipeline.long_routes import LONG_ROUTES
from fibmirror.pipeline.reasons import Reason
from fibmirror.process import resident
from fibmirror.sync.target import (
    EntryDifference,
    GatePlan,
    Health,
    PuntCounts,
    TrafficCounts,
    TrafficIds,
)
from fibmirror.targets.p4runtime import (
    arbitration,
    counters,
    gate,
    jumbo,
    long_routes,
    program,
    readback,
    replication,
)
from fibmirror.targets.p4runtime.batches import batches
from fibmirror.targets.p4runtime.channel import Channel, UpdateRefused
from fibmirror.targets.p4runtime.endpoint import BATCH, BMV2, QUEUED_BATCH, ServerEndpoint
from fibmirror.targets.p4runtime.ports import SwitchPorts
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.proxy.supervisor import ProxySupervisor
from fibmirror.targets.p4runtime.punt import Wiring
from fibmirror.targets.p4runtime.punt_setup import PuntSetup
from fibmirror.targets.p4runtime.selection import SelectorTable
from fibmirror.targets.p4runtime.stream import Stream
from fibmirror.targets.p4runtime.tallies import P4Tallies
from fibmirror.targets.p4runtime.tap import P4Tap
from fibmirror.targets.p4runtime.user_tables import UserTables
from fibmirror.targets.p4runtime.wire import Schema

log = logging.getLogger(__name__)

_USUAL_GROUP_WEIGHT = 256
# A table that was full early would refuse the next new entry too, and each refusal punts all
# traffic for a while. So this share of what it held is left free.
_SPARE_AFTER_REFUSAL = 0.05


class P4Device:
    checks_reverse_path = False
    has_lease = False
    is_loading = False
    adjacencies_in_a_poll = 1000

    def __init__(
        self, options: Options, ports: SwitchPorts | None = None, *, lasting: bool = False
    ) -> None:
        """Without `ports`, punted packets are dropped. With `lasting`, they outlive `close`."""
        if options.target == "tofino" and options.pipeline is None:
            raise FibmirrorError(
                "--target tofino needs the compiled pipeline; add --pipeline with a folder "
                "that `make tofino` wrote"
            )
        self.name = options.target
        self._endpoint = ServerEndpoint.of(options)
        self._ports = ports
        if ports:
            ports.on_new_far_ends = self._carry_ports
        self._lasting = lasting
        self._guarded = lasting and bool(options.stale_after)
        self._program = P4Program.load(options.pipeline or program.BMV2, self._endpoint.server)
        self._schema = schema = Schema(self._program.p4info)
        # A request is divided by table, so long routes would come after the short ones around them.
        in_order = self._endpoint.keeps_order and LONG_ROUTES not in schema.tables
        self.routes_in_order = BATCH if in_order else 0
        self._wiring = Wiring.of(schema.p4info)
        self._punt_setup = PuntSetup(schema, self._program.chip, self._endpoint, options)
        self._user_tables = UserTables(
            schema, options.entries, shared=bool(options.p4runtime_listen)
        )
        self._proxy = ProxySupervisor(options, self._endpoint, self._program)
        self.tap = P4Tap(schema, self._punt_setup.cpu_port, lambda: self._channel)
        self._tallies = P4Tallies(schema)
        self._queueable = (schema.tables.keys() & tables.MAIN_ROUTES.values()) - schema.lossy
        self.features = schema.features
        self.max_group_weight = min(
            each.max_group_size or _USUAL_GROUP_WEIGHT for each in schema.selectors.values()
        )
        self._open_channel: Channel | None = None
        self._stream: Stream | None = None
        self._is_new = False  # the pipeline has been loaded, and no table read or written since
        self._election_id = arbitration.ELECTION_ID
        self._selections: dict[Table, SelectorTable] = {}
        self._adjacency_use = counters.AdjacencyUse(schema)
        self._station_frames: dict[int, int] = {}
        self._collector: asyncio.Task[None] | None = None
        # What was written, for the entries that the pipeline holds less exactly.
        self._written: dict[Place, Action] = {}
        # Hashed and algorithmic tables can be full before they reach their size.
        self._refusals: Counter[Table] = Counter()
        self._full_at: dict[Table, int] = {}

    @property
    def _channel(self) -> Channel:
        if self._open_channel is None:
            address = self._endpoint.address
            raise TargetError(f"not connected to the switch at {address}; see `status`")
        return self._open_channel

    async def check_reachable(self) -> None:
        # The primary may be the punt process that an earlier controller left.
        if not resident.pids(resident.PUNT):
            await asyncio.to_thread(arbitration.check_vacant, self._endpoint)
        if self._ports:
            await self._ports.resolve(self._punt_setup.cpu_port)

    async def connect(self, on_loss: Callable[[str], None], *, empty: bool = False) -> None:
        """A stream that is still the primary's is kept, so that punting goes on meanwhile."""
        sound = self._open_channel is not None and not self._open_channel.cut
        await self._hang_up(keep_stream=sound and self._stream is not None and self._stream.alive)
        if self._stream is None:
            far_ends = self._ports.far_ends if self._ports else {}
            self._stream = await Stream.open(
                self._endpoint, self._wiring, far_ends, lasting=self._lasting
            )
            self._carry_ports()  # they may have changed meanwhile
        self._stream.on_loss = on_loss
        self._election_id = self._stream.election_id
        self._open_channel = channel = Channel(self._endpoint, self._election_id)
        self._selections = {
            t: SelectorTable(channel, self._schema, t) for t in self._schema.selectors
        }
        self._adjacency_use = counters.AdjacencyUse(self._schema)
        self._tallies = P4Tallies(self._schema)

        if self._lasting:
            await self._proxy.end_outdated()
        cookie, self._is_new = await channel.cookie(), False
        if empty or cookie != self._program.cookie:
            self._stream.let_packets_out(loaded=False)
            if cookie is not None and self._endpoint.server == BMV2:
                await replication.clear(channel)
            await channel.load(self._program)
            self._is_new = True
            self._written.clear()
            self._full_at.clear()
            if cookie is None:
                log.info("loaded the pipeline into the switch, which had none")
            elif not empty:
                log.warning("the switch ran another pipeline; reloaded it, and will refill it")
        await channel.write(self._punt_setup.updates())
        self._stream.let_packets_out(loaded=True)
        await self._user_tables.fill(channel)
        await self.tap.open(self._stream.send_copies_to)
        await self._proxy.start(self._stream)

    def _carry_ports(self) -> None:
        if self._stream and self._ports:
            self._stream.carry(self._ports.far_ends)

    def check_punt_rate(self, rate: int | None) -> None:
        self._punt_setup.check(rate)

    async def police(self, rate: int | None) -> None:
        self._punt_setup.rate = rate
        await self._channel.write(self._punt_setup.updates())

    async def close(self) -> None:
        await self.tap.close()
        await self._hang_up(keep_stream=True)
        if self._stream:
            stream, self._stream = self._stream, None
            await stream.close(leave_running=self._lasting)

    def gate(self) -> GatePlan:
        return GatePlan("p4", gate.settings(self._endpoint, self._schema.p4info, self._election_id))

    async def stopped_by_guard(self) -> Changes:
        found: Changes = {}
        for table in gate.BY_INTERFACE:
            for section, present in (
                await readback.entries(self._channel, self._schema, table)
            ).items():
                if stopped := [key for key, action in present.items() if action == gate.CLOSED]:
                    found[section] = dict.fromkeys(stopped, gate.CLOSED)
        return found

    async def _hang_up(self, *, keep_stream: bool) -> None:
        calls, self._open_channel = self._open_channel, None
        await self._proxy.stop()
        if self._collector:
            self._collector.cancel()
            await asyncio.wait([self._collector])
            self._collector = None
        if self._stream and not keep_stream:
            stream, self._stream = self._stream, None
            await stream.close()
        if calls:
            await calls.close()

    def capacity(self, table: Table) -> int | None:
        described = self._schema.tables.get(table)
        kept_for_guard = self._guarded and table in tables.SOURCE_SCREEN.values()
        if described is None:
            return None if table is LONG_ROUTES else 0
        size = described.size
        if (held := self._full_at.get(table, size)) < size:
            size = held - int(held * _SPARE_AFTER_REFUSAL)
        return size - kept_for_guard

    async def read(self) -> Entries:
        channel, present = self._channel, Entries()
        if self._is_new:
            self._is_new = False
            return present
        await channel.await_queued()
        for table in self._schema.tables:
            if selection := self._selections.get(table):
                found = await selection.read()
            else:
                found = await readback.entries(channel, self._schema, table)
            if self._refusals[table] > 1:
                self._full_at[table] = sum(map(len, found.values()))
                del self._refusals[table]
            if table is tables.ADJACENCIES:
                self._adjacency_use.keep_only({number for _, number in found})
            present.update(found)
        long_routes.join(present)
        for section, key in gate.SCREENS if self._guarded else ():
            if present.get(section, {}).get(key) == gate.CLOSED:
                del present[section][key]
                if not present[section]:
                    del present[section]
        for (section, key), action in self._written.items():
            if present.get(section, {}).get(key) == self._schema.as_read_back(section[0], action):
                present[section][key] = action
        return present

    async def queue(self, changes: Changes, installed: Entries) -> None:
        """Only new routes are left in flight, since no other change depends on their order."""
        for section, entries in changes.items():
            olds = get_all(installed.get(section, {}), list(entries))
            if section[0] not in self._queueable or any(olds):
                return await self.write(changes, installed)
        self._is_new = False
        if LONG_ROUTES in self._schema.tables:
            changes, _ = long_routes.divide(changes, {})
        with self._noting_refusals():
            await self._channel.queue(batches(self._schema, changes, {}, QUEUED_BATCH))

    @contextmanager
    def _noting_refusals(self) -> Iterator[None]:
        try:
            yield
        except UpdateRefused as refusal:
            if self._note_refusal(refusal):
                raise TableFull(str(refusal)) from None
            raise

    async def write(self, changes: Changes, installed: Entries) -> None:
        channel, plain, self._is_new = self._channel, Changes(), False
        with self._noting_refusals():
            await channel.flush()
        if LONG_ROUTES in self._schema.tables:
            changes, installed = long_routes.divide(changes, installed)
        selected: dict[Table, dict[Place, Group | None]] = {}
        for section, entries in changes.items():
            table = section[0]
            if table not in self._schema.tables:
                raise TargetError(f"the pipeline has no table {table.name}")
            if table not in self._selections:
                plain[section] = entries
            for key, action in entries.items() if table in self._schema.lossy else ():
                present = self._note_written((section, key), action)
                if table in self._selections:
                    assert present is None or isinstance(present, Group)
                    selected.setdefault(table, {})[section, key] = present
        for section, key in gate.SCREENS if self._guarded else ():
            # A full screen needs the guard's key, which may or may not be there.
            if changes.get(section, {}).get(key) and key not in installed.get(section, {}):
                with suppress(UpdateRefused):
                    await channel.write(
                        [gate.update(self._schema, p4r.Update.INSERT, (section, key))]
                    )
                installed = {**installed, section: {**installed.get(section, {}), key: gate.CLOSED}}
        with self._noting_refusals():
            for table, groups in selected.items():
                await self._selections[table].write(groups)
            await channel.write_batches(batches(self._schema, plain, installed))
        for (table, scope), entries in changes.items():
            if any(entries.values()):  # a deletion succeeds in a full table too
                self._refusals.pop(table, None)
            if table is tables.ADJACENCIES and entries:
                self._adjacency_use.note(scope, entries[()] is not None)

    def _note_written(self, place: Place, action: Action | None) -> Action | None:
        present = action and self._schema.as_read_back(place[0][0], action)
        if action is None or present == action:
            self._written.pop(place, None)
        else:
            self._written[place] = action
        return present

    def _note_refusal(self, refusal: UpdateRefused) -> bool:
        """Whether a table may be full. PI says UNKNOWN, which is believed the second time."""
        certainty = {"RESOURCE_EXHAUSTED": 2, "UNKNOWN": 1}.get(refusal.code, 0)
        table_id = refusal.update.entity.table_entry.table_id
        for table, described in self._schema.tables.items():
            if described.preamble.id == table_id and refusal.update.type == p4r.Update.INSERT:
                self._refusals[table] += certainty
                return certainty > 0
        return False

    async def differences(self, expected: Entries) -> list[EntryDifference]:
        return await readback.differences(expected, await self.read())

    async def counters(self) -> dict[Reason, int]:
        counts = await counters.indexed(self._channel, self._schema, counters.VERDICTS)
        return {reason: counts.get(reason, 0) for reason in Reason}

    async def traffic(self, among: TrafficIds | None = None) -> TrafficCounts:
        return await self._tallies.read(self._channel, among)

    async def punts(
        self, ports: Collection[int], reasons: Collection[Reason], interfaces: Collection[int]
    ) -> PuntCounts:
        return await counters.punts(self._channel, self._schema, ports, reasons, interfaces)

    async def hits(self, among: Collection[int] | None) -> dict[int, int]:
        return await counters.indexed(self._channel, self._schema, counters.HITS, among)

    async def used_adjacencies(self, among: Collection[int]) -> set[int]:
        return await self._adjacency_use.used(self._channel, among)

    async def heard_stations(self, among: Collection[int]) -> set[int]:
        now = await counters.indexed(self._channel, self._schema, counters.BY_STATION, among)
        heard = {mark for mark in among if now.get(mark, 0) != self._station_frames.get(mark, 0)}
        self._station_frames.update((mark, now.get(mark, 0)) for mark in heard)
        return heard

    async def prepare(self) -> None:
        """A switch takes rows as they are."""

    def housekeep(self) -> None:
        """Deletes the selectors' unused members and groups, a killed controller's among them."""
        has_garbage = [each for each in self._selections.values() if each.has_garbage]
        if (
            has_garbage
            and self._open_channel
            and (self._collector is None or self._collector.done())
        ):
            self._collector = asyncio.ensure_future(self._collect_garbage(has_garbage))

    async def _collect_garbage(self, selections: list[SelectorTable]) -> None:
        try:
            for selection in selections:
                await selection.collect_garbage()
        except TargetError as error:
            if self._stream:
                self._stream.on_loss(str(error))

    def routes_left_out(self) -> int:
        return 0

    def is_route_left_out(self, section: Section, route: Prefix) -> bool:
        return False

    def entries_left_out(self) -> set[Place]:
        return {place for each in self._selections.values() for place in each.waiting}

    def health(self) -> Health:
        warnings = [
            f"the switch's table {table.name} was full at {limit} entries, "
            f"of the {self._schema.tables[table].size} that its P4Info states"
            for table, limit in self._full_at.items()
        ]
        warnings += self._proxy.warnings()
        if self._stream and self._stream.too_long:
            warnings.append(jumbo.loss_warning(self._stream.too_long))
        return Health(
            [*warnings, *(w for each in self._selections.values() for w in each.warnings())]
        )
