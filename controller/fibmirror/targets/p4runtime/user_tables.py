"""Fills a user's own tables from an entries file. Any that it does not name is left alone."""

import logging
from pathlib import Path

from finsy.proto import p4r

from fibmirror.targets.p4runtime import entries_file, readback
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.entries_file import TableEntries, identity
from fibmirror.targets.p4runtime.matches import number
from fibmirror.targets.p4runtime.wire import Schema

log = logging.getLogger(__name__)


class UserTables:
    def __init__(self, schema: Schema, path: Path | None) -> None:
        self._path = path
        self._wanted = entries_file.read(path, schema) if path else []

    async def fill(self, channel: Channel) -> None:
        """Writes the difference, so that a restart leaves no gap in an unchanged table."""
        for contents in self._wanted:
            if count := await _fill(channel, contents):
                name = contents.table.preamble.name
                log.info("changed %d entries of %s to match %s", count, name, self._path)


async def _fill(channel: Channel, contents: TableEntries) -> int:
    table = contents.table
    found = (
        [] if table.is_const_table else await channel.read_all(readback.whole(table.preamble.id))
    )
    present = {identity(table, entity.table_entry): entity.table_entry for entity in found}
    inserts, changes, deletes = [], [], []
    for key, entry in contents.entries.items():
        if key not in present:
            inserts.append(_update(p4r.Update.INSERT, entry))
        elif _call(present[key]) != _call(entry):
            changes.append(_update(p4r.Update.MODIFY, entry))
    for key in present.keys() - contents.entries.keys():
        deletes.append(_update(p4r.Update.DELETE, present[key]))
    if not table.const_default_action_id:
        # With no action, this restores the program's own default.
        default = p4r.TableEntry(table_id=table.preamble.id, is_default_action=True)
        await channel.write([_update(p4r.Update.MODIFY, contents.default or default)])
    tight = len(present) + len(inserts) > table.size
    for updates in (deletes, inserts + changes) if tight else (inserts + changes, deletes):
        await channel.write(updates)
    return len(inserts) + len(changes) + len(deletes)


def _call(entry: p4r.TableEntry) -> tuple[int, dict[int, int]]:
    action = entry.action.action
    return action.action_id, {each.param_id: number(each.value) for each in action.params}


def _update(kind: p4r.Update.Type.ValueType, entry: p4r.TableEntry) -> p4r.Update:
    return p4r.Update(type=kind, entity=p4r.Entity(table_entry=entry))
