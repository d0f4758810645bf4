"""Comparing what a switch reads back with the entries that it should hold."""

from collections.abc import Iterable, Iterator
from functools import cache

from finsy.proto import p4r

from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.tables import Entries, Key, Section, Table
from fibmirror.targets.base import Difference
from fibmirror.targets.p4runtime.wire import Schema

_NOTHING = "nothing"


def entities(replies: Iterable[p4r.ReadResponse]) -> Iterator[p4r.Entity]:
    return (entity for reply in replies for entity in reply.entities)


def differences(
    schema: Schema, table: Table, expected: Entries, replies: list[p4r.ReadResponse]
) -> list[Difference]:
    """The replies hold the table's entries, and the selector's members and groups if it has any."""
    members: dict[int, str] = {}
    groups: dict[int, list[tuple[int, int]]] = {}
    shown: dict[bytes, str] = {}
    held: dict[Section, dict[Key, str | tuple[int, int]]] = {}
    for entity in entities(replies):
        if entity.HasField("table_entry"):
            section, key = schema.key_of(table, entity.table_entry)
            action = entity.table_entry.action
            if action.HasField("action"):
                if (raw := action.SerializeToString()) not in shown:
                    shown[raw] = schema.show_action(action.action)
                held.setdefault(section, {})[key] = shown[raw]
            else:
                ids = action.action_profile_member_id, action.action_profile_group_id
                held.setdefault(section, {})[key] = ids
        elif entity.HasField("action_profile_member"):
            member = entity.action_profile_member
            members[member.member_id] = schema.show_action(member.action)
        else:
            group = entity.action_profile_group
            groups[group.group_id] = [(each.member_id, each.weight) for each in group.members]

    def show_held(value: str | tuple[int, int]) -> str:
        if isinstance(value, str):
            return value
        weighted = groups.get(value[1], []) if value[1] else [(value[0], 1)]
        return _show_group((members.get(number, _NOTHING), weight) for number, weight in weighted)

    @cache
    def show_wanted(action: Action | None) -> str:
        if isinstance(action, Group):
            return _show_group((show_wanted(member), weight) for member, weight in action.members)
        return schema.show_action(schema.action(table, action)) if action else _NOTHING

    found = []
    for section in held.keys() | {section for section in expected if section[0] is table}:
        wanted, present = expected.get(section, {}), held.get(section, {})
        for key in wanted.keys() | present.keys():
            should, does = show_wanted(wanted.get(key)), show_held(present.get(key, _NOTHING))
            if should != does:
                found.append(Difference(section, key, should, does))
    return found


def _show_group(weighted: Iterable[tuple[str, int]]) -> str:
    return " + ".join(f"{weight} x {action}" for action, weight in sorted(weighted))
