"""Turns pending changes into batches, such that each packet meets the old state or the new.

A device may apply a batch in any order, and may stop anywhere. Three things are safe all the same:

- Entries that nothing refers to can be added, and removed.
- Any entry can be made to punt. Once *all* changed entries do, they can get their new values in any
  order, since a packet that meets no punt has met only entries of the new state.
- A packet passes each stage once, so one stage's changes need not punt first.
"""

from collections import Counter
from collections.abc import Callable, Collection
from functools import cache, cached_property
from itertools import chain
from operator import itemgetter, not_
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import get_all, select
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Routed
from fibmirror.pipeline.declaration import (
    Changes,
    Entries,
    Layer,
    LiveUpdate,
    Reached,
    Section,
    Table,
    WriteStage,
)
from fibmirror.pipeline.firewall_tables import FIREWALL, ZONES
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.ordering import nesting
from fibmirror.sync.ordering.device_state import DeviceState
from fibmirror.sync.ordering.neutral import Neutral, split_neutral
from fibmirror.sync.ordering.punts import punt, punts

Capacity = Callable[[Table], int | None]

_BY_FIREWALL = frozenset((*FIREWALL.values(), ZONES))


@cache
def _in_stage(stage: WriteStage | None) -> tuple[Table, ...]:
    return tuple(table for table in tables.TABLES if stage and table.stage is stage)


def _defining(table: Table) -> tuple[Table, ...]:
    match table.reached:
        case Reached.ALWAYS:
            return ()
        case Reached.BY_ID:
            return (table,)
        case Reached.BY_NEXTHOP:
            return _in_stage(WriteStage.HOPS)


# For the tables that are reached only by an id: those in which an id that is in use has entries.
DEFINED_BY = {table: defining for table in tables.TABLES if (defining := _defining(table))}


def behind_closed_interfaces(pending: Changes) -> list[Changes]:
    """While no interface lets a packet in, only the interfaces have to wait."""
    deletions: Changes = {}
    inside: Changes = {}
    interfaces: Changes = {}
    for section, entries in sorted(pending.items(), key=lambda each: each[0][0].layer):
        if not all(entries.values()):
            deletions[section], entries = select(entries, not_), select(entries, bool)
        (interfaces if section[0] is tables.INTERFACES else inside)[section] = entries
    return [deletions, inside, interfaces]


def in_one_write(state: DeviceState, most: int) -> list[Changes] | None:
    """For a few new routes in main, on a device that adds `most` in order: the longest go first.

    Other changes cannot share that write, since they would go on after a full table's refusal.
    """
    batch: Changes = {}
    for section, entries in state.pending.items():
        most -= len(entries)
        if most < 0 or section[0] not in tables.MAIN_ROUTES.values():
            return None
        prefixes = sorted(cast(dict[Prefix, object], entries), key=itemgetter(-1), reverse=True)
        if any(get_all(state.installed.get(section, {}), prefixes)):
            return None
        batch[section] = {prefix: entries[prefix] for prefix in prefixes}
    return [batch]


def under_traffic(
    state: DeviceState, capacity: Capacity, *, hops_first: bool, neutral: Neutral
) -> list[Changes] | None:
    """None if there is no safe order, or none within the capacities.

    With `hops_first`, changes to nexthops and below count as an earlier change than the rest.
    """
    plan = _WritePlan(state, capacity, neutral)
    if any(plan.needs_closing(section) for section in plan.live):
        return None
    if plan.tight:
        return next(filter(plan.fits, (f() for f in (plan.in_portions, plan.freeing_first))), None)
    if not hops_first:
        return [*plan.around_one_stage(plan.fresh, plan.live), plan.gone]
    (fresh_low, fresh), (live_low, live) = _split(plan.fresh), _split(plan.live)
    low, high = plan.around_one_stage(fresh_low, live_low), plan.around_one_stage(fresh, live)
    return [*low, *high, plan.gone]


def may_punt_first(state: DeviceState, *, deferring: bool) -> set[Table]:
    """At least those tables of routes whose changes will not go straight from old to new."""
    changed = {
        section[0]
        for section, entries in state.pending.items()
        if section[0].layer is Layer.ROUTE or (section in state.installed and any(entries.values()))
    }
    stages = {table.stage for table in changed if table.stage}
    return {
        table
        for table in changed
        if stages != {table.stage} or (deferring and table.stage is WriteStage.OTHER_ROUTES)
    }


def _split(changes: Changes) -> tuple[Changes, Changes]:
    low = {section: each for section, each in changes.items() if section[0].layer <= Layer.POLICY}
    return low, {section: each for section, each in changes.items() if section not in low}


class _WritePlan:
    def __init__(self, state: DeviceState, capacity: Capacity, neutral: Neutral) -> None:
        self._neutral, self._open = neutral, state.open
        self._installed: Entries = state.installed
        self._pending, self._used, self._capacity = state.pending, state.used, capacity
        self.fresh: Changes = {}  # nothing refers to these yet
        self.gone: Changes = {}  # and nothing will to these
        self.live: Changes = {}
        sizes: Counter[Table] = Counter()
        for section, entries in self._pending.items():
            sizes[section[0]] += len(entries)
            self._sort(section)
        self.tight = {table for table, size in sizes.items() if self._is_tight(table, size)}

    def _sort(self, section: Section) -> None:
        (table, scope), entries = section, self._pending[section]
        if table.live_update is LiveUpdate.ADD_FIRST:
            self.fresh[section], self.gone[section] = select(entries, bool), select(entries, not_)
            return
        defining = [(each, scope) for each in DEFINED_BY.get(table, ())]
        if defining and not any(each in self._installed for each in defining):
            self.fresh[section] = entries
        elif defining and not any(map(self._remains, defining)):
            self.gone[section] = entries
        elif table in _BY_FIREWALL and scope not in self._firewalls_in_use:
            self.fresh[section] = entries  # a part of one that is coming or going
        elif table in _BY_FIREWALL and scope not in self._firewalls_to_be_used:
            self.gone[section] = entries
        else:
            self.live[section] = entries

    @cached_property
    def _firewalls_in_use(self) -> set[int]:
        ways_in = (self._installed[section][key] for section, key in self._open)
        return {each.firewall for each in ways_in if isinstance(each, Routed)}

    @cached_property
    def _firewalls_to_be_used(self) -> set[int]:
        changed = {at: x for at, x in self._pending.items() if at[0] is tables.INTERFACES}
        kept = (
            self._installed[at][key] for at, key in self._open if key not in changed.get(at, ())
        )
        ways_in = chain(kept, *(entries.values() for entries in changed.values()))
        return {each.firewall for each in ways_in if isinstance(each, Routed)}

    def _remains(self, section: Section) -> bool:
        entries = self._pending.get(section, {})
        return any(entries.values()) or len(entries) < len(self._installed.get(section, ()))

    def _free_entries(self, table: Table) -> int:
        capacity = self._capacity(table)
        return 1 << 62 if capacity is None else capacity - self._used[table]

    def _is_tight(self, table: Table, changes: int) -> bool:
        free = self._free_entries(table)
        return changes > free and free < sum(
            len(entries) - sum(map(self._installed.get(section, {}).__contains__, entries))
            for section, entries in self._pending.items()
            if section[0] is table
        )

    def needs_closing(self, section: Section) -> bool:
        """Only an id that has changed its meaning does this to a tunnel or a rule set."""
        if section[0].live_update is LiveUpdate.ACTIONS:
            return not self.live[section].keys() <= self._installed[section].keys()
        return section[0].live_update is LiveUpdate.NONE

    def around_one_stage(self, fresh: Changes, live: Changes) -> list[Changes]:
        stage = _in_stage(self._busiest(live))
        punted = {at: keys for at, keys in self._neutral.items() if at[0] not in stage}
        first, live, last = split_neutral(live, punted)
        closing, direct, opening = self._phases(live, stage)
        return [first, closing | fresh, *nesting.waves(direct), opening, last]

    def in_portions(self) -> list[Changes] | None:
        """For a table of prefixes with no room for both its old entries and its new ones."""
        first = min(self.tight, key=repr)
        stage = _in_stage(first.stage) or (first,)
        if not all(table in stage and table.address_bytes for table in self.tight):
            return None
        closing, direct, opening = self._phases(self.live, stage)
        fitting = {
            section: each for section, each in direct.items() if section[0] not in self.tight
        }
        batches = [closing | self.fresh, *nesting.waves(fitting)]
        for table in self.tight:
            own = {section: each for section, each in direct.items() if section[0] is table}
            for portion in nesting.portions(own, self._installed, self._free_entries(table)):
                batches += nesting.waves(portion)
        return [*batches, opening, self.gone]

    def freeing_first(self) -> list[Changes]:
        """Once all that is changed punts, old entries can go before new ones come."""
        closing, _, opening = self._phases(self.live, ())
        return [closing, self.gone, self.fresh, opening]

    def _busiest(self, live: Changes) -> WriteStage | None:
        """The stage that is to go straight from old to new."""
        routes: Counter[WriteStage] = Counter()
        found: set[WriteStage] = set()
        for section, entries in live.items():
            table, old = section[0], self._installed.get(section, {})
            if table.stage is None:
                continue
            if table.layer is Layer.ROUTE:
                routes[table.stage] += len(entries)
            elif table.stage not in found and any(
                not (punts(table, new) or punts(table, old.get(key)))
                for key, new in entries.items()
            ):
                found.add(table.stage)
        found.update(stage for stage, _ in routes.most_common(1))
        return min(found, default=None)

    def _phases(self, live: Changes, stage: Collection[Table]) -> tuple[Changes, Changes, Changes]:
        closing: Changes = {}
        direct: Changes = {}
        opening: Changes = {}
        for section, entries in live.items():
            table, old = section[0], self._installed.get(section, {})
            if table in stage:
                direct[section] = entries
                continue
            meanwhile = punt(table, Reason.SYNCING)
            first, last = type(entries)(), type(entries)()  # a large section stays in shards
            for key, new in entries.items():
                if punts(table, new):
                    first[key] = new
                    continue
                last[key] = new
                if not punts(table, old.get(key)):
                    first[key] = meanwhile
            for phase, its in ((closing, first), (opening, last)):
                if its:
                    phase[section] = its
        return closing, direct, opening

    def fits(self, batches: list[Changes] | None) -> bool:
        """Whatever the order within each batch."""
        if batches is None:
            return False
        free = {table: self._free_entries(table) for table in self.tight}
        written: dict[Section, dict[object, bool]] = {}
        for batch in batches:
            freed: Counter[Table] = Counter()
            for section, entries in batch.items():
                table, old = section[0], self._installed.get(section, {})
                present = written.setdefault(section, {})
                for key, new in entries.items() if table in free else ():
                    free[table] -= not present.get(key, key in old)
                    freed[table] += new is None
                    present[key] = new is not None
            if min(free.values()) < 0:
                return False
            for table, count in freed.items():
                free[table] += count
        return True
