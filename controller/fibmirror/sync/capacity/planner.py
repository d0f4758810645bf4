"""Fits the wanted entries into the tables, such that whatever is left out is punted.

Tables are fitted from the bottom up, so an entry is fitted after all that it refers to. A table
with room to spare passes its changes straight on, and nothing about it is kept here.
"""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import select
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import (
    Changes,
    Entries,
    Key,
    Layer,
    Section,
    Table,
    WhenFull,
    WriteStage,
)
from fibmirror.pipeline.long_routes import LONG_ROUTES, SHORT_ROUTES
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps
from fibmirror.sync.capacity import bounded, needs
from fibmirror.sync.capacity.blocked import Blocked
from fibmirror.sync.capacity.busy import BusyCovers
from fibmirror.sync.capacity.long_routes import LongRoutes
from fibmirror.sync.capacity.shares import Shares
from fibmirror.sync.ordering.device_state import DeviceState
from fibmirror.sync.ordering.plan import DEFINED_BY

_BELOW_ROUTES = {
    needed
    for table in tables.TABLES
    if table.layer is Layer.ROUTE
    for kind in table.actions
    for needed, _ in needs.DEPENDENCIES[table, kind]
}
# A table is still treated as full until its need falls to this, since starting over is slow.
_RELIEF = 0.9
# A large table of routes is treated as full from this close to its capacity, which one round
# cannot pass. So there is time to sort its prefixes, which takes seconds, between the rounds.
_LARGE, _CLOSE, _CLOSE_SHARE = 10_000, 5000, 0.05
_MOST_UNDONE = 2
_ROUTES = *tables.MAIN_ROUTES.values(), *tables.OTHER_ROUTES.values()


class CapacityPlanner:
    def __init__(self, capacity: Callable[[Table], int | None]) -> None:
        self.capacity = capacity
        self._blocked = Blocked()
        self._long: LongRoutes | None = None
        self._full: dict[Table, bounded.BoundedTable | Shares] = {}
        self._left_out: dict[Table, int] = {}
        self._unfitted: Changes = {}
        self._preparing: dict[Table, Steps[Shares]] = {}
        self._undone: Counter[Table] = Counter()

    @property
    def crowded(self) -> Mapping[Section, BusyCovers]:
        """The sections in which traffic decides what is left out."""
        return ChainMap(*(full.crowded for full in self._full.values() if isinstance(full, Shares)))

    def refit(self, section: Section) -> None:
        """Has the next `fit` look at a crowded section, whose pieces have been changed."""
        self._unfitted[section] = {}

    def prepare(self, state: DeviceState) -> bool:
        """Does a short step for a table that is about to overflow. False if there is none to do.

        A change to that table undoes the steps so far, so routes should wait until it is False.
        """
        for table in _ROUTES:
            if (used := state.used[table]) < _LARGE or table in self._full:
                continue
            capacity = self.capacity(table)
            if capacity is None or capacity - used > min(_CLOSE, _CLOSE_SHARE * capacity):
                continue
            # An adoption may be about to remove many of its entries.
            if any(section[0] is table for section in state.pending):
                continue
            # Routes must not wait for ever behind a flapping link.
            if self._undone[table] >= _MOST_UNDONE:
                self._full[table] = self._start(table, state)
                del self._undone[table]
                return True
            if table not in self._preparing:
                self._preparing[table] = Shares(table, capacity).recall(state.goals(table))
            try:
                next(self._preparing[table])
            except StopIteration as end:
                self._full[table] = end.value
                del self._preparing[table], self._undone[table]
            return True
        return False

    def stop_preparing(self) -> None:
        """The installed entries have changed, and not through `fit`."""
        self._preparing.clear()

    def left_out(self, table: Table) -> int:
        """How many wanted entries have no room, or refer to something that has none."""
        if table not in self._left_out:
            count, full = self._blocked.counts[table], self._full.get(table)
            if full and full.left_out:
                blocked = (each for each in self._blocked.entries.items() if each[0][0] is table)
                twice = sum(full.hides(at, key) for at, entries in blocked for key in entries)
                count += full.left_out - twice
            self._left_out[table] = count
        long = self._long.left_out if self._long and table is SHORT_ROUTES else 0
        return self._left_out[table] + long

    def is_left_out(self, section: Section, key: Key) -> bool:
        if self._long and self._long.hides(section, key):
            return True
        full = self._full.get(section[0])
        blocked = key in self._blocked.entries.get(section, ())
        return blocked or (full is not None and full.hides(section, key))

    def is_full(self, table: Table) -> bool:
        return table in self._full or bool(
            table is SHORT_ROUTES and self._long and self._long.is_full
        )

    def lacks(self, section: Section) -> bool:
        """Whether the whole section is left out."""
        return section in self._blocked.missing or needs.scope_too_wide(section)

    def cover_of(self, section: Section, key: Prefix) -> Prefix | None:
        if self._long and (cover := self._long.cover_of(section, key)):
            return cover
        full = self._full.get(section[0])
        return full.cover_of(section, key) if isinstance(full, Shares) else None

    def is_gap(self, section: Section, key: Prefix) -> bool:
        """Whether it is a busy piece between the wanted prefixes, which no cover displaces."""
        full = self._full.get(section[0])
        return isinstance(full, Shares) and full.is_gap(section, key)

    def has_blocked(self, section: Section) -> bool:
        return section in self._blocked.entries

    def blocks(self, section: Section, action: Action) -> bool:
        """Whether a route with this action punts, for lack of something that it refers to."""
        return self.has_blocked(section) and bool(self._blocked.causes(section, {(): action}))

    def stopped_nexthops(self) -> set[int]:
        """Those that punt for lack of an adjacency, although their routes are installed."""
        return {scope for table, scope in self._blocked.entries if table.stage is WriteStage.HOPS}

    def warnings(self) -> list[str]:
        full = [
            f"table {table.name} holds {self.capacity(table)} entries and more are needed"
            for table, each in (*self._full.items(), (LONG_ROUTES, self._long))
            if each and each.left_out
        ]
        full += [
            f"all {pool.size - 1} {pool.name.lower()} ids are in use"
            for pool in self._blocked.exhausted
        ]
        return [f"{each}, so what is left out is punted" for each in full]

    def fit_all(self, wanted: Entries, earlier: Entries) -> Entries:
        """For a new planner. Where there is a choice, it keeps to what `earlier` holds."""
        fitted = self.fit(cast(Changes, wanted), DeviceState({}), earlier)
        for section, entries in fitted.items():
            if not all(entries.values()):
                fitted[section] = select(entries, bool)
        return {section: entries for section, entries in cast(Entries, fitted).items() if entries}

    def fit(self, changes: Changes, state: DeviceState, earlier: Entries | None = None) -> Changes:
        """The changes to make to the state's goal."""
        if (room := self.capacity(LONG_ROUTES)) is not None:
            self._long = self._long or LongRoutes(room)
            changes = self._long.fit(changes, earlier or {})
        by_table: defaultdict[Table, Changes] = defaultdict(dict)
        for section, entries in changes.items():
            if entries:
                by_table[section[0]][section] = entries
        while self._unfitted:
            section, nothing = self._unfitted.popitem()
            by_table[section[0]].setdefault(section, nothing)
        fitted: Changes = {}
        evicted: set[Table] = set()
        for table in tables.BOTTOM_UP:
            if evicted and (table.layer is not Layer.ROUTE or evicted & _BELOW_ROUTES):
                _add_older(by_table, self._newly_blocked(table, state))
            if table not in by_table:
                continue
            self._left_out.pop(table, None)
            if self._preparing.pop(table, None):
                self._undone[table] += 1
            own = {at: self._punt_blocked(at, each, state) for at, each in by_table[table].items()}
            if table not in self._full and self._overflows(table, own, state):
                self._full[table] = self._start(table, state)
            if full := self._full.get(table):
                own = full.update(own, earlier or {})
                for section in own:
                    if section in self._blocked.missing and not full.lacks(section):
                        _add_older(by_table, self._blocked.admit(section))
                    elif section not in self._blocked.missing and full.lacks(section):
                        self._blocked.missing.add(section)
                        if _may_be_in_use(section, state):
                            evicted.add(table)
                if not full.left_out and full.need <= _RELIEF * (self.capacity(table) or 0):
                    del self._full[table]
            fitted.update(own)
        return fitted

    def _punt_blocked(
        self, section: Section, entries: dict[Key, Action | None], state: DeviceState
    ) -> dict[Key, Action | None]:
        before: Mapping[Key, Action] = {}
        if section[0].when_full is WhenFull.ALL_OR_NONE and (
            self._blocked.missing or self._blocked.entries
        ):
            full = self._full.get(section[0])
            before = full.entries(section) if full else state.goal(section)
        return self._blocked.punt_blocked(section, entries, before)

    def _newly_blocked(self, table: Table, state: DeviceState) -> Changes:
        full = self._full.get(table)
        found: Changes = {}
        for section, entries in (full.wanted if full else state.goals(table)).items():
            if causes := self._blocked.causes(section, entries):
                found[section] = {key: action for key, (action, _) in causes.items()}
        return found

    def _overflows(self, table: Table, changes: Changes, state: DeviceState) -> bool:
        capacity = self.capacity(table)
        if capacity is None:
            return False
        at_most = state.used[table] + state.unwritten(table) + sum(map(len, changes.values()))
        if at_most <= capacity:
            return False
        need = state.goal_size(table)
        for section, entries in changes.items():
            goal = state.goal(section)
            need += sum((new is not None) - (key in goal) for key, new in entries.items())
        return need > capacity

    def _start(self, table: Table, state: DeviceState) -> bounded.BoundedTable | Shares:
        capacity, given = self.capacity(table) or 0, state.goals(table)
        if table.when_full in (WhenFull.COVER, WhenFull.SHADOW):
            return pacing.at_once(Shares(table, capacity).recall(given))
        return bounded.BoundedTable(table, capacity, given)


def _may_be_in_use(section: Section, state: DeviceState) -> bool:
    """An id that has never had an entry is referred to only by the changes that came with it."""
    table, scope = section
    return table not in DEFINED_BY or any(state.goal((t, scope)) for t in DEFINED_BY[table])


def _add_older(by_table: defaultdict[Table, Changes], older: Changes) -> None:
    for section, entries in older.items():
        own = by_table[section[0]]
        own[section] = entries | own.get(section, {})
