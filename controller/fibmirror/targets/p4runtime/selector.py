"""Plans the updates to an action selector's members and groups, and to its table's entries.

A group is never modified: a switch would show traffic every step, an empty group among them. A new
one is made and the entry is repointed. What is no longer used stays until it is collected, which
keeps deletions off the path of a failover. This file plans the updates, and does no I/O.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from finsy.proto import p4r

from fibmirror.pipeline.actions import Action, Group, PortVia, Stop, Via
from fibmirror.pipeline.declaration import Place, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.p4runtime.batches import update_type
from fibmirror.targets.p4runtime.matches import number, padded
from fibmirror.targets.p4runtime.wire import Foreign, Schema

_FULL = Stop(Reason.TABLE_FULL)
_MISSING = Foreign("no member")
_LAST_ID = (1 << 24) - 1
_PORT_BITS = 16
# In the id of a group with watch ports, since PI does not read them back.
_WATCHING = 1 << 24


class Ref(NamedTuple):
    is_group: bool
    id: int


class SelectorUpdates(NamedTuple):
    """Each list of updates needs the ones before it."""

    members: list[p4r.Update]
    groups: list[p4r.Update]
    entries: list[p4r.Update]
    left_out: dict[Place, Group]


def group_limit(schema: Schema, table: Table) -> int:
    """P4Info has no field for it, so a selector with fewer groups than entries is annotated."""
    described = schema.selectors[table].preamble.annotations
    stated = re.search(r"@max_groups\(\s*([0-9]+)\s*\)", " ".join(described))
    return int(stated[1]) if stated else schema.tables[table].size


def without_watch_ports(group: Group) -> Group:
    weights: Counter[Action] = Counter()
    for each, weight in group.members:
        weights[each.member if isinstance(each, PortVia) else each] += weight
    return Group.of(weights)


class Selector:
    """Takes its own plans as carried out. If one is not, it must be told what the switch holds."""

    def __init__(self, schema: Schema, table: Table, *, takes_weights: bool) -> None:
        self._schema, self._table, self._takes_weights = schema, table, takes_weights
        self.profile = schema.selectors[table]
        self._most_groups = group_limit(schema, table)
        # What an entry that found no room holds instead. A miss may punt by itself.
        self.stand_in = None if table.miss_punts else Group.of({_FULL: 1})
        self._contents: dict[Ref, Action] = {}
        self._copies: dict[Action, list[Ref]] = {}
        self._members_of: dict[Ref, list[Ref]] = {}
        self._points: dict[Place, Ref] = {}
        self._users: Counter[Ref] = Counter()
        self.unused: set[Ref] = set()
        self._last_id = 0

    def learn(self, entity: p4r.Entity) -> None:
        """Takes over what a switch holds: first its members, then its groups, then its entries."""
        if entity.HasField("action_profile_member"):
            listed = entity.action_profile_member
            # PI makes copies of a member that has a weight, and lists each under the member's id.
            if (ref := Ref(False, listed.member_id)) not in self._contents:
                self._add(ref, self._schema.action_of(listed.action), [])
        elif entity.HasField("action_profile_group"):
            group = entity.action_profile_group
            refs = [Ref(False, each.member_id) for each in group.members]
            weights: Counter[Action] = Counter()
            untold = group.group_id & _WATCHING and not any(x.watch_port for x in group.members)
            for ref, each in zip(refs, group.members, strict=True):
                member = self._contents.get(ref, _MISSING)
                if (each.watch_port or untold) and isinstance(member, Via):
                    member = PortVia(member.adjacency, member.mtu, number(each.watch_port))
                weights[member] += each.weight or 1
            self._add(Ref(True, group.group_id), Group.of(weights), refs)
        else:
            entry = entity.table_entry
            group_id = entry.action.action_profile_group_id
            ref = Ref(bool(group_id), group_id or entry.action.action_profile_member_id)
            self._points[self._schema.key_of(self._table, entry)] = ref
            self._use(ref, 1)

    def present(self) -> Iterable[tuple[Place, Group]]:
        for place, ref in self._points.items():
            content = self._contents.get(ref, _MISSING)
            yield place, content if isinstance(content, Group) else Group(((content, 1),))

    @property
    def use(self) -> str:
        groups = len(self._members_of)
        members = len(self._contents) - groups
        return f"{members} of {self.profile.size} members, {groups} of {self._most_groups} groups"

    def can_fit(self, groups: Iterable[Group | None]) -> bool:
        """Errs on the side of no, since these groups may share what they lack."""
        lacking = [part for group in groups if group for part in self._lacking(group)]
        new_groups = sum(isinstance(part, Group) for part in lacking)
        members = len(self._contents) - len(self._members_of) + len(lacking) - new_groups
        fits = len(self._members_of) + new_groups <= self._most_groups
        return not lacking or (fits and members <= self.profile.size)

    def plan(self, changes: Mapping[Place, Group | None], *, may_grow: bool) -> SelectorUpdates:
        plan = SelectorUpdates([], [], [], {})
        if self.stand_in:
            self._obtain(self.stand_in, plan)
        for place, wanted in changes.items():
            if wanted and not (self.can_fit([wanted]) if may_grow else not self._lacking(wanted)):
                plan.left_out[place], wanted = wanted, self.stand_in
            self._point(place, self._obtain(wanted, plan) if wanted else None, plan)
        return plan

    def collect(self) -> SelectorUpdates:
        """Deletes what is unused. Here the groups go before the members."""
        plan = SelectorUpdates([], [], [], {})
        for is_group, updates in ((True, plan.groups), (False, plan.members)):
            for ref in [ref for ref in self.unused if ref.is_group == is_group]:
                updates.append(self._update(p4r.Update.DELETE, ref))
                self._remove(ref)
        return plan

    def _needs(self, group: Group) -> list[tuple[Action, int]]:
        """How many members each action must have."""
        return [
            (each.member if isinstance(each, PortVia) else each, 1 if self._takes_weights else n)
            for each, n in group.members
        ]

    def _lacking(self, group: Group) -> list[Action]:
        """A single hop needs no group: its entry points at the member."""
        if len(group.members) > 1 and group in self._copies:
            return []
        lacking = [
            action
            for action, count in self._needs(group)
            for _ in range(count - len(self._copies.get(action, ())))
        ]
        return [*lacking, group] if len(group.members) > 1 else lacking

    def _obtain(self, group: Group, plan: SelectorUpdates) -> Ref:
        for part in self._lacking(group):
            ref = self._fresh(part)
            update = self._update(p4r.Update.INSERT, ref)
            if isinstance(part, Group):
                self._add(ref, part, self._fill(update.entity.action_profile_group, part))
                plan.groups.append(update)
            else:
                action = self._schema.action(self._table, part)
                update.entity.action_profile_member.action.CopyFrom(action)
                self._add(ref, part, [])
                plan.members.append(update)
        return self._copies[group if len(group.members) > 1 else group.members[0][0]][0]

    def _fill(self, message: p4r.ActionProfileGroup, group: Group) -> list[Ref]:
        refs = []
        for (action, count), (each, weight) in zip(self._needs(group), group.members, strict=True):
            for ref in self._copies[action][:count]:
                member = message.members.add(member_id=ref.id, weight=weight // count)
                if isinstance(each, PortVia):
                    member.watch_port = padded(each.port, _PORT_BITS)
                refs.append(ref)
        message.max_size = sum(weight for _, weight in group.members)
        return refs

    def _point(self, place: Place, ref: Ref | None, plan: SelectorUpdates) -> None:
        old = self._points.get(place)
        if ref == old:
            return
        update = p4r.Update(type=update_type(ref is not None, old is not None))
        entry = update.entity.table_entry
        self._schema.set_key(entry, *place)
        if ref is None:
            del self._points[place]
        else:
            self._points[place] = ref
            self._use(ref, 1)
            if ref.is_group:
                entry.action.action_profile_group_id = ref.id
            else:
                entry.action.action_profile_member_id = ref.id
        if old:
            self._use(old, -1)
        plan.entries.append(update)

    def _fresh(self, part: Action) -> Ref:
        members = part.members if isinstance(part, Group) else ()
        mark = _WATCHING * any(isinstance(each, PortVia) for each, _ in members)
        while True:
            self._last_id = self._last_id % _LAST_ID + 1
            if (ref := Ref(isinstance(part, Group), self._last_id | mark)) not in self._contents:
                return ref

    def _add(self, ref: Ref, content: Action, members: list[Ref]) -> None:
        self._contents[ref] = content
        self._copies.setdefault(content, []).append(ref)
        if ref.is_group:
            self._members_of[ref] = members
        for member in members:
            self._use(member, 1)
        # The stand-in is kept, so that it is there when there is no room to make it.
        self._use(ref, 1 if content == _FULL and len(self._copies[content]) == 1 else 0)

    def _remove(self, ref: Ref) -> None:
        content = self._contents.pop(ref)
        self._copies[content].remove(ref)
        if not self._copies[content]:
            del self._copies[content]
        self.unused.remove(ref)
        del self._users[ref]
        for member in self._members_of.pop(ref, ()):
            self._use(member, -1)

    def _use(self, ref: Ref, change: int) -> None:
        self._users[ref] += change
        if self._users[ref]:
            self.unused.discard(ref)
        elif ref in self._contents:
            self.unused.add(ref)

    def _update(self, kind: p4r.Update.Type.ValueType, ref: Ref) -> p4r.Update:
        update = p4r.Update(type=kind)
        if ref.is_group:
            group = update.entity.action_profile_group
            group.action_profile_id, group.group_id = self.profile.preamble.id, ref.id
        else:
            member = update.entity.action_profile_member
            member.action_profile_id, member.member_id = self.profile.preamble.id, ref.id
        return update
