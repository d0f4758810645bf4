"""Writes the difference between the wanted and the installed entries, in a safe order.

An entry counts as installed when the device has said so, or has queued it while more routes are to
come. `compression/` and then `capacity/` decide what the tables are to hold, and `ordering/` in
what order they get it. Where no order would be safe, every interface punts until the work is done.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import TypeVar, cast

from fibmirror.errors import TableFull
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Search, Stop, Throw
from fibmirror.pipeline.declaration import Changes, Entries, Key, Layer, Section, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.process.pacing import in_turns
from fibmirror.sync import comparison
from fibmirror.sync.capacity.planner import CapacityPlanner
from fibmirror.sync.compression.compressor import COMPRESSED, Compressor
from fibmirror.sync.compression.routes import CompressedRoutes
from fibmirror.sync.ordering import plan
from fibmirror.sync.ordering.device_state import DeviceState
from fibmirror.sync.ordering.neutral import Neutral, find_neutral
from fibmirror.sync.target import LARGEST_WRITE, Device

T = TypeVar("T")

# A section, such as a nexthop's, costs as much as this many routes.
_SECTION = 15
_WORTH_QUEUEING = 2000


class Synchronizer:
    def __init__(
        self, device: Device, capacities: Mapping[str, int] | None = None, *, compress: bool = False
    ) -> None:
        """`capacities` makes tables, by name, smaller than the device has them."""
        self.device = device
        self._limits = dict(capacities or {})
        self._state = DeviceState({})
        self.planner = CapacityPlanner(self.capacity)
        self.compression = CompressedRoutes(self.planner) if compress else None
        self.writes = 0
        self.added_in_order = 0  # the new routes of the last changes, if one write took them all
        self._queued = False  # the device has yet to confirm some routes
        self._unpaused = 0  # the cost of the writes since other tasks had their turn
        self.observers: list[Callable[[Changes], None]] = []

    @property
    def installed(self) -> Entries:
        return self._state.installed

    @property
    def used(self) -> Counter[Table]:
        return self._state.used

    def capacity(self, table: Table) -> int | None:
        limits = self.device.capacity(table), self._limits.get(table.name)
        return min((each for each in limits if each is not None), default=None)

    def adopt(self, installed: Entries, wanted: Entries) -> None:
        """For a device that holds `installed`, which is kept. `apply` writes the difference."""
        state, planner = DeviceState(installed), CapacityPlanner(self.capacity)
        compression = self.compression and CompressedRoutes(planner)
        fitted = (compression or planner).fit_all(wanted, state.installed)
        for section, (key, action, _) in comparison.differences(fitted, state.installed):
            comparison.with_room(cast(Entries, state.pending), section)[key] = cast(Action, action)
        if compression:
            compression.note_adoption(state)
        self._state, self.planner, self.compression = state, planner, compression

    def correct(self, found: Changes) -> None:
        """For entries that someone else changed to `found`. The next `apply` puts them back."""
        state = self._state
        self.planner.stop_preparing()
        for section, entries in found.items():
            installed = state.installed.get(section, {})
            not_pending = entries.keys() - state.pending.get(section, {}).keys()
            olds = {key: installed.get(key) for key in not_pending}
            deferred = state.deferred.pop(section, None)
            state.record({section: entries})
            state.want({section: olds})
            state.prune((section,))
            if deferred:
                state.deferred[section] = deferred

    def fitted(self, wanted: Entries, *, is_compressed: bool = False) -> Entries:
        """What the device should hold if just this is wanted, given what was left out so far."""
        if self.compression and not is_compressed:
            wanted = Compressor().update_all(wanted)
        return CapacityPlanner(self.capacity).fit_all(wanted, self.installed)

    def prepare(self) -> bool:
        """Does a short step of the work that a table's overflow needs. True if routes must wait."""
        return self.planner.prepare(self._state)

    async def apply(self, changes: Changes, *, behind: bool = False, afresh: bool = False) -> None:
        """`behind` says that more routes are to come, and `afresh` that ids have new meanings."""
        state, self._unpaused = self._state, 0
        compression = self.compression
        compressed = await compression.compress(changes) if compression else changes
        fitted = self.planner.fit(compressed, state)
        for observer in self.observers:
            observer(changes)
            observer(fitted)
        state.want(fitted)
        if compression:
            compression.note_fitted(fitted)
        try:
            await self._write_pending(behind, afresh)
        except TableFull:
            # Until the tables have been read and covered, a refused route's packets would follow a
            # shorter prefix. Closing only modifies entries, so it needs no room.
            await self._close_interfaces()
            raise
        if compression:
            await compression.note_written(fitted, state)

    async def _write_pending(self, behind: bool, afresh: bool) -> None:
        state = self._state
        if afresh:
            await self._close_interfaces()
            await in_turns(state.resume())
        if not behind:
            await in_turns(state.resume())
        neutral = await self._neutral(behind)
        if behind:
            self._defer(neutral)
        if not state.pending:
            if self._queued and (state.open or not behind):
                self._queued = False
                await self.device.write({}, state.installed)
            return

        batches = plan.in_one_write(state, self.device.routes_in_order) if state.open else None
        is_ordered = batches is not None
        self.added_in_order = sum(map(len, state.pending.values())) if is_ordered else 0
        if state.open and not is_ordered:
            batches = await self._plan(
                partial(
                    plan.under_traffic, state, self.capacity, hops_first=behind, neutral=neutral
                )
            )
        if batches is None:
            await self._close_interfaces()
            if any(table.layer is Layer.ROUTE for table, _ in state.deferred):
                # The punts that stand for them take room, so the interfaces wait in their place.
                await in_turns(state.resume())
                self._defer({})
            batches = await self._plan(partial(plan.behind_closed_interfaces, state.pending))
        try:
            for batch in batches:
                await self._write(batch, may_queue=behind and (is_ordered or not state.open))
            state.pending = {}
        finally:
            state.prune(state.pending)

    async def _plan(self, make: Callable[[], T]) -> T:
        """Nothing changes the state meanwhile, since only one `apply` runs at a time."""
        is_large = _cost(self._state.pending) > 2 * LARGEST_WRITE
        return await asyncio.to_thread(make) if is_large else make()

    async def follow_traffic(self, section: Section, most: int) -> int:
        """Moves up to `most` busy pieces into a crowded section, and returns how many moved.

        Room is made by a write of its own, so that there is always a safe order.
        """
        covers = self.planner.crowded.get(section)
        if covers is None or self._state.pending or any(self._state.deferred.values()):
            return 0
        if moved := covers.make_room(most):
            self.planner.refit(section)
            await self.apply({})
            covers.move_in()
            self.planner.refit(section)
            await self.apply({})
        return moved

    async def _neutral(self, behind: bool) -> Neutral:
        """The compressed tables' neutral changes, wherever their entries may have to punt first."""
        state, found = self._state, Neutral()
        if self.compression and state.open:
            among = COMPRESSED.intersection(plan.may_punt_first(state, deferring=behind))
            await in_turns(find_neutral(state, among, found))
        return found

    def _defer(self, neutral: Neutral) -> None:
        """Keeps back, and punts meanwhile, what would lead packets into half-filled tables."""
        state = self._state
        for section, entries in list(state.pending.items()):
            table, installed = section[0], state.installed.get(section, {})
            unreachable = not state.open or (table in plan.DEFINED_BY and not installed)
            if unreachable and table is not tables.INTERFACES:
                continue
            deferred: dict[Key, Action | None] = {}
            if table.layer > Layer.ROUTE:
                deferred = {key: new for key, new in entries.items() if isinstance(new, Search)}
            elif table in tables.OTHER_ROUTES.values():
                deferred = {
                    k: new for k, new in entries.items() if not new or isinstance(new, Throw)
                }
                for key in neutral.get(section, ()):
                    deferred.pop(key, None)
            if deferred:
                state.defer(section, deferred)

    async def _close_interfaces(self) -> None:
        """Makes them all punt, and leaves pending what they should do afterwards."""
        state = self._state
        stops: Changes = defaultdict(dict)
        afterwards: Changes = defaultdict(dict)
        for section, key in state.open:
            stops[section][key] = Stop(Reason.SYNCING)
            if key not in state.deferred.get(section, ()):
                pending = state.pending.get(section, {})
                afterwards[section][key] = pending.get(key, state.installed[section][key])
        await self._write(stops)
        state.want(afterwards)
        state.prune(stops)

    async def _write(self, changes: Changes, *, may_queue: bool = False) -> None:
        state = self._state
        for batch in _slices(changes):
            if self._unpaused and self._unpaused + _cost(batch) > LARGEST_WRITE:
                self._unpaused = 0
                await asyncio.sleep(0)
            self._unpaused += _cost(batch)
            # A switch that is being loaded would otherwise stand idle while more is translated.
            is_large = sum(map(len, batch.values())) >= _WORTH_QUEUEING
            if may_queue and state.open and self._queued:
                await self.device.write({}, state.installed)  # no request may overtake another
            self._queued = may_queue and (is_large or bool(state.open))
            await (self.device.queue if self._queued else self.device.write)(batch, state.installed)
            state.record(batch)
            self.writes += sum(map(len, batch.values()))


def _cost(changes: Changes) -> int:
    return sum(map(len, changes.values())) + _SECTION * len(changes)


def _slices(changes: Changes) -> Iterator[Changes]:
    batch: Changes = {}
    size = 0
    for section, entries in changes.items():
        remaining = iter(entries.items())
        for _ in range(0, len(entries), LARGEST_WRITE):
            is_short = type(entries) is dict and len(entries) <= LARGEST_WRITE
            batch[section] = entries if is_short else dict(islice(remaining, LARGEST_WRITE))
            size += len(batch[section]) + _SECTION
            if size >= LARGEST_WRITE:
                yield batch
                batch, size = {}, 0
    if batch:
        yield batch
