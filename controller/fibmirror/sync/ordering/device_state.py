"""Tracks the entries that are installed on a device, and the changes that are pending."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress
from operator import eq
from typing import cast

from fibmirror.kernel.prefix_map import get_all, pieces
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.process.pacing import Steps, portions
from fibmirror.sync.comparison import with_room
from fibmirror.sync.ordering.punts import punt, punts

_RESUMED_AT_ONCE = 1000


class DeviceState:
    """Every pending change differs from what is installed."""

    def __init__(self, installed: Entries) -> None:
        self.installed = {section: entries for section, entries in installed.items() if entries}
        self.used: Counter[Table] = Counter()
        self.open: set[tuple[Section, Key]] = set()  # the interface entries that let packets in
        self.pending: Changes = {}
        self.deferred: Changes = {}  # waiting for routes that are still to be translated
        for section, entries in self.installed.items():
            self.used[section[0]] += len(entries)
            self._note_open(section, entries)

    def want(self, changes: Changes) -> None:
        for section, entries in changes.items():
            if not entries:
                continue
            if deferred := self.deferred.get(section):
                for key in [key for key in entries if key in deferred]:
                    del deferred[key]
            self.pending.setdefault(section, {}).update(entries)
            self._prune(section, entries)

    def prune(self, among: Iterable[Section]) -> None:
        """Forgets the pending changes that have been written."""
        for section in [each for each in among if each in self.pending]:
            self._prune(section, self.pending[section])

    def _prune(self, section: Section, among: Mapping[Key, Action | None]) -> None:
        pending, installed = self.pending[section], self.installed.get(section, {})
        olds = get_all(installed, list(among))
        idle = []
        # Comparing two actions is slow, and while a table is filled there is none to compare.
        if any(olds) or not all(among.values()):
            idle = list(compress(among, map(eq, among.values(), olds)))
        for key in idle:
            del pending[key]
        if not pending:
            del self.pending[section]

    def defer(self, section: Section, entries: dict[Key, Action | None]) -> None:
        """Puts punts in the place of pending changes until `resume`."""
        table, installed = section[0], self.installed.get(section, {})
        olds, meanwhile = (
            ((key, installed.get(key)) for key in entries),
            punt(table, Reason.SYNCING),
        )
        self.want({section: {key: old if punts(table, old) else meanwhile for key, old in olds}})
        with_room(cast(Entries, self.deferred), section).update(cast(dict[Key, Action], entries))

    def resume(self) -> Steps[None]:
        """Makes the deferred changes pending. The goal is the same between any two steps."""
        for section, entries in self.deferred.items():
            for piece in pieces(entries):
                for some in portions(list(piece.items()), _RESUMED_AT_ONCE):
                    with_room(cast(Entries, self.pending), section)
                    self.want({section: dict(some)})
                    yield
        self.deferred = {}

    def record(self, changes: Changes) -> None:
        """For changes that the device has confirmed."""
        for section, entries in changes.items():
            installed = with_room(self.installed, section)
            before = len(installed)
            installed.update(cast(dict[Key, Action], entries))
            if not all(entries.values()):
                for key in [key for key, action in entries.items() if action is None]:
                    del installed[key]
            self.used[section[0]] += len(installed) - before
            self._note_open(section, entries)
            if not installed:
                del self.installed[section]

    def _note_open(self, section: Section, entries: Mapping[Key, Action | None]) -> None:
        if section[0] is tables.INTERFACES:
            for key, action in entries.items():
                note = self.open.discard if punts(tables.INTERFACES, action) else self.open.add
                note((section, key))

    def goal(self, section: Section) -> dict[Key, Action]:
        """What the section will hold in the end. It may be the installed dictionary itself."""
        installed = self.installed.get(section, {})
        if not (section in self.pending or self.deferred.get(section)):
            return installed
        merged = installed.copy()
        for key, action in (self.pending.get(section, {}) | self.deferred.get(section, {})).items():
            if action:
                merged[key] = action
            else:
                merged.pop(key, None)
        return merged

    def goals(self, table: Table) -> Entries:
        sections = {s for each in (self.installed, self.pending, self.deferred) for s in each}
        return {s: goal for s in sections if s[0] is table and (goal := self.goal(s))}

    def goal_size(self, table: Table) -> int:
        open_ended = (s for s in self.pending.keys() | self.deferred.keys() if s[0] is table)
        growth = (len(self.goal(s)) - len(self.installed.get(s, ())) for s in open_ended)
        return self.used[table] + sum(growth)

    def unwritten(self, table: Table) -> int:
        """No fewer than the table is yet to gain."""
        both = (*self.pending.items(), *self.deferred.items())
        return sum(len(entries) for section, entries in both if section[0] is table)
