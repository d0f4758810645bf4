"""Reads a switch's tables back, and compares them with the expected entries."""

import asyncio
from dataclasses import fields

from finsy.proto import p4r

from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.declaration import Entries, Key, Table
from fibmirror.sync import comparison
from fibmirror.sync.target import EntryDifference
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.wire import Foreign, Schema, show_call


def whole(table_id: int) -> p4r.Entity:
    return p4r.Entity(table_entry=p4r.TableEntry(table_id=table_id))


async def entries(channel: Channel, schema: Schema, table: Table) -> Entries:
    """Those of a table that has no selector."""
    found: Entries = {}
    decoded: dict[bytes, Action] = {}
    read_key = schema.keys[table].read
    async for some in channel.read(whole(schema.tables[table].preamble.id)):
        by_scope: dict[int, dict[Key, Action]] = {}
        for entity in some:
            entry = entity.table_entry
            scope, key = read_key(entry)
            message = entry.action.action
            if (action := decoded.get(raw := message.SerializeToString())) is None:
                action = decoded[raw] = schema.action_of(message)
            by_scope.setdefault(scope, {})[key] = action
        for scope, piece in by_scope.items():
            comparison.with_room(found, (table, scope)).update(piece)
    return found


async def differences(expected: Entries, actual: Entries) -> list[EntryDifference]:
    """Takes `actual` apart."""
    return await asyncio.to_thread(comparison.described, expected, actual, _show)


def _show(action: Action) -> str:
    if isinstance(action, Foreign):
        return action.text
    if isinstance(action, Group):
        return " + ".join(f"{weight} x {_show(member)}" for member, weight in action.members)
    return show_call(action.name(), {f.name: int(getattr(action, f.name)) for f in fields(action)})
