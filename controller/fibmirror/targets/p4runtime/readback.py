"""Reads a switch's tables back, and compares them with the expected entries."""

import asyncio
from dataclasses import fields

from finsy.proto import p4r

from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.declaration import Entries, Key, Section, Table
from fibmirror.sync.target import EntryDifference
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.wire import Foreign, Schema, show_call

_KEYS_IN_A_TURN = 2000


def whole(table_id: int) -> p4r.Entity:
    return p4r.Entity(table_entry=p4r.TableEntry(table_id=table_id))


async def entries(channel: Channel, schema: Schema, table: Table) -> Entries:
    """Those of a table that has no selector."""
    by_scope: dict[int, dict[Key, Action]] = {}
    decoded: dict[bytes, Action] = {}
    read_key = schema.keys[table].read
    async for some in channel.read(whole(schema.tables[table].preamble.id)):
        for entity in some:
            entry = entity.table_entry
            scope, key = read_key(entry)
            message = entry.action.action
            if (action := decoded.get(raw := message.SerializeToString())) is None:
                action = decoded[raw] = schema.action_of(message)
            by_scope.setdefault(scope, {})[key] = action
    return {(table, scope): present for scope, present in by_scope.items()}


async def differences(expected: Entries, actual: Entries) -> list[EntryDifference]:
    """Takes `actual` apart."""
    found: list[EntryDifference] = []
    compared = 0

    def note(section: Section, key: Key, should: Action | None, does: Action | None) -> None:
        found.append(EntryDifference(section, key, _show(should), _show(does)))

    for section, wanted in expected.items():
        present = actual.get(section, {})
        for key, should in wanted.items():
            if (does := present.pop(key, None)) != should:
                note(section, key, should, does)
            if (compared := compared + 1) % _KEYS_IN_A_TURN == 0:
                await asyncio.sleep(0)
    for section, present in actual.items():
        for key, does in present.items():
            note(section, key, None, does)
    return found


def _show(action: Action | None) -> str:
    if action is None:
        return "nothing"
    if isinstance(action, Foreign):
        return action.text
    if isinstance(action, Group):
        return " + ".join(f"{weight} x {_show(member)}" for member, weight in action.members)
    return show_call(action.name(), {f.name: int(getattr(action, f.name)) for f in fields(action)})
