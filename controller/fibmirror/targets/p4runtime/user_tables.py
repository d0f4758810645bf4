"""Fills a user's own tables from an entries file. Any that it does not name is left alone."""

import logging
from pathlib import Path

from finsy.proto import p4r

from fibmirror.targets.p4runtime import entries_file, readback, replication
from fibmirror.targets.p4runtime.channel import Channel, UpdateRefused
from fibmirror.targets.p4runtime.entries_file import EntriesFile, TableEntries, identity
from fibmirror.targets.p4runtime.matches import number
from fibmirror.targets.p4runtime.wire import Schema

log = logging.getLogger(__name__)

# In controller_metadata, which the switch stores. It tells the file's entries from a client's.
_FROM_FILE = int.from_bytes(b"fibmirro", "big")


class UserTables:
    def __init__(self, schema: Schema, path: Path | None, *, shared: bool) -> None:
        """If they are `shared` with a user's controller, what that has added is kept."""
        self._path = path
        self._shared = shared
        self._wanted = entries_file.read(path, schema) if path else EntriesFile()
        for contents in self._wanted.tables if shared else ():
            for entry in contents.entries.values():
                entry.controller_metadata = _FROM_FILE

    async def fill(self, channel: Channel) -> None:
        """Writes the difference, so that a restart leaves no gap in an unchanged table."""
        for kind, wanted in self._wanted.replication.items():
            updates = await replication.difference(channel, kind, wanted, keep_others=self._shared)
            await self._write(channel, updates)
        for contents in self._wanted.tables:
            if count := await self._fill(channel, contents):
                name = contents.table.preamble.name
                log.info("changed %d entries of %s to match %s", count, name, self._path)

    async def _fill(self, channel: Channel, contents: TableEntries) -> int:
        table = contents.table
        whole = readback.whole(table.preamble.id)
        found = [] if table.is_const_table else await channel.read_all(whole)
        present = {identity(table, entity.table_entry): entity.table_entry for entity in found}
        inserts, changes, deletes = [], [], []
        for key, entry in contents.entries.items():
            if key not in present:
                inserts.append(_update(p4r.Update.INSERT, entry))
            elif _call(present[key]) != _call(entry) or self._is_clients(present[key]):
                changes.append(_update(p4r.Update.MODIFY, entry))
        for key in present.keys() - contents.entries.keys():
            if not self._is_clients(present[key]):
                deletes.append(_update(p4r.Update.DELETE, present[key]))
        if contents.default or not (table.const_default_action_id or self._shared):
            # With no action, this restores the program's own default.
            default = p4r.TableEntry(table_id=table.preamble.id, is_default_action=True)
            await self._write(channel, [_update(p4r.Update.MODIFY, contents.default or default)])
        tight = len(present) + len(inserts) > table.size
        for updates in (deletes, inserts + changes) if tight else (inserts + changes, deletes):
            await self._write(channel, updates)
        return len(inserts) + len(changes) + len(deletes)

    def _is_clients(self, entry: p4r.TableEntry) -> bool:
        return self._shared and entry.controller_metadata != _FROM_FILE

    async def _write(self, channel: Channel, updates: list[p4r.Update]) -> None:
        try:
            await channel.write(updates)
        except UpdateRefused as refusal:
            # A client may have filled the table or got there first, and must not stop the mirror.
            if not self._shared:
                raise
            log.warning("%s was not applied in full: %s", self._path, refusal)


def _call(entry: p4r.TableEntry) -> tuple[int, dict[int, int]]:
    action = entry.action.action
    return action.action_id, {each.param_id: number(each.value) for each in action.params}


def _update(kind: p4r.Update.Type.ValueType, entry: p4r.TableEntry) -> p4r.Update:
    return p4r.Update(type=kind, entity=p4r.Entity(table_entry=entry))
