"""Fits a full table first come, first served, and queues the entries that are left out."""

from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section, Table, WhenFull

Unit = tuple[Section, Key | None]


class BoundedTable:
    def __init__(self, table: Table, capacity: int, given: Entries) -> None:
        """`given` is what the table has been given so far, which fits."""
        self.wanted = {section: dict(entries) for section, entries in given.items()}
        self.need = self._used = sum(map(len, given.values()))
        self._capacity = capacity
        self._whole = table.when_full is not WhenFull.OMIT_ENTRIES
        self._queue: dict[Unit, None] = {}

    @property
    def left_out(self) -> int:
        return self.need - self._used

    def lacks(self, section: Section) -> bool:
        return (section, None) in self._queue

    def hides(self, section: Section, key: Key) -> bool:
        return (section, None if self._whole else key) in self._queue

    def entries(self, section: Section) -> dict[Key, Action]:
        return self.wanted.get(section, {})

    def update(self, changes: Changes, earlier: Entries) -> Changes:
        """What the table is to be given. New entries that are in `earlier` go first."""
        out: Changes = {section: {} for section in changes}
        stayed: list[Unit] = []
        new: list[Unit] = []
        for section, entries in changes.items():
            for key in [None] if self._whole else entries:
                unit = section, key
                before = self._contents(unit)
                if before and unit not in self._queue:
                    self._used -= len(before)
                    out[section].update(dict.fromkeys(before))
                self._change(section, entries if key is None else {key: entries[key]})
                if not self._contents(unit):
                    self._queue.pop(unit, None)
                elif unit not in self._queue:
                    was_in = section in earlier and (key is None or key in earlier[section])
                    (stayed if before or was_in else new).append(unit)
        self._queue.update(dict.fromkeys(unit for unit in stayed if not self._admit(unit, out)))
        self._queue.update(dict.fromkeys(new))
        admitted = []
        for unit in self._queue:
            if self._used == self._capacity:
                break
            if self._admit(unit, out):
                admitted.append(unit)
        for unit in admitted:
            del self._queue[unit]
        return out

    def _contents(self, unit: Unit) -> dict[Key, Action]:
        entries, key = self.entries(unit[0]), unit[1]
        if key is None:
            return dict(entries)
        return {key: entries[key]} if key in entries else {}

    def _change(self, section: Section, entries: dict[Key, Action | None]) -> None:
        wanted = self.wanted.setdefault(section, {})
        self.need -= len(wanted)
        for key, action in entries.items():
            if action:
                wanted[key] = action
            else:
                wanted.pop(key, None)
        self.need += len(wanted)
        if not wanted:
            del self.wanted[section]

    def _admit(self, unit: Unit, out: Changes) -> bool:
        contents = self._contents(unit)
        if self._used + len(contents) > self._capacity:
            return False
        self._used += len(contents)
        out.setdefault(unit[0], {}).update(contents)
        return True
