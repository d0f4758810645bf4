"""Stores the entities of one loaded pipeline, within its P4Info and the limits of its server."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from finsy.proto import p4i, p4r
from grpc import StatusCode

from double import checks
from double.checks import Call, Key, require

MEMBERS, GROUPS = "members", "groups"


class EntryStore:
    def __init__(self, p4info: p4i.P4Info, limits: dict[str, int], *, is_sde: bool) -> None:
        """`limits` are those that the P4Info does not show, for MEMBERS, GROUPS or a table."""
        self.p4info = p4info
        self._limits, self._is_sde = limits, is_sde
        self._tables = {each.preamble.id: each for each in p4info.tables}
        self._actions = {each.preamble.id: each for each in p4info.actions}
        self._profiles = {each.preamble.id: each for each in p4info.action_profiles}
        self.entries: dict[int, dict[Key, p4r.TableEntry]] = defaultdict(dict)
        self.members: dict[int, dict[int, p4r.ActionProfileMember]] = defaultdict(dict)
        self.groups: dict[int, dict[int, p4r.ActionProfileGroup]] = defaultdict(dict)
        self.defaults: dict[int, Call] = {}
        self.meters: dict[int, p4r.MeterConfig | None] = {}  # None passes everything
        self.packets: Counter[tuple[int, Key]] = Counter()  # by table id and key
        # Stratum syncs a whole table for each entity that asks for a count, and holds up all writes
        # meanwhile: `ReadDirectCounterEntry` and `ReadTableEntry` in bfrt_table_manager.cc.
        self.counter_syncs = 0

    def table(self, name: str) -> p4i.Table:
        (found,) = (t for t in self.p4info.tables if t.preamble.name.endswith(f".{name}"))
        return found

    def packet_header(self, name: str) -> p4i.ControllerPacketMetadata:
        (found,) = (h for h in self.p4info.controller_packet_metadata if h.preamble.name == name)
        return found

    def calls(self, name: str) -> dict[Key, list[Call]]:
        """What each entry of a table does: one action, or one for each member of its group."""
        table = self.table(name)
        profile = table.implementation_id
        members, groups = self.members[profile], self.groups[profile]

        def actions(action: p4r.TableAction) -> list[p4r.Action]:
            if action.HasField("action"):
                return [action.action]
            group = groups.get(action.action_profile_group_id)
            ids = (
                [m.member_id for m in group.members] if group else [action.action_profile_member_id]
            )
            return [members[each].action for each in ids]

        return {
            key: [checks.call(self._actions, table, each) for each in actions(entry.action)]
            for key, entry in self.entries[table.preamble.id].items()
        }

    def write(self, update: p4r.Update) -> None:
        kind = str(update.entity.WhichOneof("entity"))
        writer = getattr(self, f"_write_{kind}", None)
        if writer is None:
            raise checks.StatusError(StatusCode.UNIMPLEMENTED, kind)
        writer(update.type, getattr(update.entity, kind))

    def _change(
        self, stored: dict[Any, Any], kind: int, key: object, new: object, size: int
    ) -> None:
        if kind == p4r.Update.INSERT:
            require(key not in stored, "it exists", StatusCode.ALREADY_EXISTS)
            require(len(stored) < size, "no space", StatusCode.RESOURCE_EXHAUSTED)
        else:
            require(key in stored, "it does not exist", StatusCode.NOT_FOUND)
        if kind == p4r.Update.DELETE:
            del stored[key]
        else:
            stored[key] = new

    def _take_values(self, table: p4i.Table, entry: p4r.TableEntry, action: p4r.Action) -> None:
        """The SDE's server takes and gives full widths. Stratum gives the shortest form."""
        for holder, attribute, bits in checks.byte_strings(table, self._actions, entry, action):
            raw = getattr(holder, attribute)
            if self._is_sde:
                checks.full_width(raw, bits)
            else:
                setattr(holder, attribute, raw[:-1].lstrip(b"\0") + raw[-1:])

    def _write_table_entry(self, kind: int, entry: p4r.TableEntry) -> None:
        require(entry.table_id in self._tables, "no such table", StatusCode.NOT_FOUND)
        table = self._tables[entry.table_id]
        self._take_values(table, entry, entry.action.action)
        if entry.is_default_action:
            require(kind == p4r.Update.MODIFY and not entry.match, "a default is only modified")
            require(not table.const_default_action_id, "a const default")
            self.defaults.pop(entry.table_id, None)
            if entry.HasField("action"):
                call = checks.call(self._actions, table, entry.action.action, default=True)
                self.defaults[entry.table_id] = call
            return
        require(not table.is_const_table, "a const table", StatusCode.PERMISSION_DENIED)
        key = checks.key(table, entry)
        if kind != p4r.Update.DELETE:
            self._check_action(table, entry.action)
        limits = [n for name, n in self._limits.items() if table.preamble.name.endswith(f".{name}")]
        self._change(self.entries[entry.table_id], kind, key, entry, min([table.size, *limits]))

    def _check_action(self, table: p4i.Table, action: p4r.TableAction) -> None:
        form, profile = action.WhichOneof("type"), table.implementation_id
        require(form != "action_profile_action_set", "a one-shot set", StatusCode.UNIMPLEMENTED)
        require((form == "action") != bool(profile), "the wrong form of action for the table")
        if form == "action":
            checks.call(self._actions, table, action.action)
        elif form == "action_profile_group_id":
            group = self.groups[profile].get(action.action_profile_group_id)
            require(group and group.members, "no such group, or an empty one", StatusCode.NOT_FOUND)
        else:
            there = action.action_profile_member_id in self.members[profile]
            require(there, "no such member", StatusCode.NOT_FOUND)

    def _profile(self, number: int) -> tuple[p4i.ActionProfile, p4i.Table]:
        require(number in self._profiles, "no such action profile", StatusCode.NOT_FOUND)
        return self._profiles[number], self._tables[self._profiles[number].table_ids[0]]

    def users(self, profile: int) -> tuple[Counter[int], Counter[int]]:
        """How often each member and each group of a selector is referred to."""
        table = self._profile(profile)[1]
        actions = [entry.action for entry in self.entries[table.preamble.id].values()]
        members = Counter(action.action_profile_member_id for action in actions)
        members.update(m.member_id for g in self.groups[profile].values() for m in g.members)
        return members, Counter(action.action_profile_group_id for action in actions)

    def orphans(self) -> list[int]:
        """The ids of the members and groups that nothing refers to."""
        found = []
        for profile in self._profiles:
            members, groups = self.users(profile)
            found += [number for number in self.members[profile] if not members[number]]
            found += [number for number in self.groups[profile] if not groups[number]]
        return found

    def _write_action_profile_member(self, kind: int, member: p4r.ActionProfileMember) -> None:
        profile, table = self._profile(number := member.action_profile_id)
        require(member.member_id, "member id 0")
        if kind == p4r.Update.DELETE:
            used = self.users(number)[0][member.member_id]
            require(not used, "the member is in use", StatusCode.FAILED_PRECONDITION)
        else:
            self._take_values(table, p4r.TableEntry(), member.action)
            checks.call(self._actions, table, member.action)
        size = self._limits.get(MEMBERS, profile.size)
        self._change(self.members[number], kind, member.member_id, member, size)

    def _write_action_profile_group(self, kind: int, group: p4r.ActionProfileGroup) -> None:
        profile, table = self._profile(number := group.action_profile_id)
        require(group.group_id, "group id 0")
        if kind == p4r.Update.DELETE:
            used = self.users(number)[1][group.group_id]
            require(not used, "the group is in use", StatusCode.FAILED_PRECONDITION)
        else:
            ids = [member.member_id for member in group.members]
            require(all(m.weight == 1 for m in group.members), "a weight", StatusCode.UNIMPLEMENTED)
            require(not any(m.WhichOneof("watch_kind") for m in group.members), "a watch port")
            require(len(set(ids)) == len(ids), "a member is listed twice")
            require(self.members[number].keys() >= set(ids), "no such member", StatusCode.NOT_FOUND)
            # The chip's driver refuses it, under either server: "Adding member with incompatible
            # action" in open-p4studio's bf-drivers/src/pipe_mgr/pipe_mgr_select_tbl.c.
            kinds = {self.members[number][each].action.action_id for each in ids}
            require(len(kinds) < 2, "a group of members with different actions")
            require(0 < len(ids) <= group.max_size <= profile.max_group_size, "a bad group size")
        stated = re.search(r"@max_groups\((\d+)\)", " ".join(profile.preamble.annotations))
        size = self._limits.get(GROUPS, int(stated[1]) if stated else table.size)
        self._change(self.groups[number], kind, group.group_id, group, size)

    def _write_meter_entry(self, kind: int, entry: p4r.MeterEntry) -> None:
        sizes = {meter.preamble.id: meter.size for meter in self.p4info.meters}
        require(kind == p4r.Update.MODIFY, "a meter is only modified")
        require(entry.index.index < sizes.get(entry.meter_id, 0), "no such meter cell")
        require(entry.config.cir <= entry.config.pir, "a committed rate above the peak")
        # `meter_write` in device_mgr.cpp of the SDE's PI reads an absent config as zeros.
        resets = not (entry.HasField("config") or self._is_sde)
        self.meters[entry.index.index] = None if resets else entry.config

    def read(self, wanted: p4r.Entity) -> Iterator[p4r.Entity]:
        """Whole tables, selectors and counters, and single direct counters."""
        kind = wanted.WhichOneof("entity")
        if kind == "table_entry":
            require(wanted.table_entry.table_id in self._tables, "no such table")
            counted = wanted.table_entry.HasField("counter_data")
            self.counter_syncs += counted and not self._is_sde
            for key, entry in self.entries[wanted.table_entry.table_id].items():
                found = p4r.Entity(table_entry=entry)
                # PI does not sync for such a read, so its counts are as old as the last sync.
                if counted and not self._is_sde:
                    found.table_entry.counter_data.packet_count = self.packets[entry.table_id, key]
                yield found
        elif kind == "action_profile_member":
            profile = self._profile(wanted.action_profile_member.action_profile_id)[0].preamble.id
            yield from (p4r.Entity(action_profile_member=m) for m in self.members[profile].values())
        elif kind == "action_profile_group":
            profile = self._profile(wanted.action_profile_group.action_profile_id)[0].preamble.id
            yield from (p4r.Entity(action_profile_group=g) for g in self.groups[profile].values())
        elif kind == "direct_counter_entry":
            entry = wanted.direct_counter_entry.table_entry
            self._take_values(self._tables[entry.table_id], entry, p4r.Action())
            key = checks.key(self._tables[entry.table_id], entry)
            require(key in self.entries[entry.table_id], "no such entry", StatusCode.NOT_FOUND)
            self.counter_syncs += not self._is_sde
            wanted.direct_counter_entry.data.packet_count = self.packets[entry.table_id, key]
            yield wanted
        else:
            require(kind == "counter_entry", str(kind), StatusCode.UNIMPLEMENTED)
            counters = {counter.preamble.id for counter in self.p4info.counters}
            require(wanted.counter_entry.counter_id in counters, "no such counter")
            yield wanted
