"""Wanted against installed: writing the difference in an order that no packet can trip over.

An entry counts as installed when the device has said so. What is referred to is written first and
removed last. Where no order would be safe, the interfaces concerned punt until the work is done.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from fibmirror.pipeline.actions import Action, Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Changes, Entries, Key, Layer, Pool, Section, Table
from fibmirror.targets.base import Device


class Sync:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.installed: Entries = {}
        self.used: Counter[Table] = Counter()
        self.writes = 0
        self.overflow = ""  # why nothing is offloaded, if the tables are too small
        self.observers: list[Callable[[Changes], None]] = []
        self._pending: Changes = {}

    def restart(self, wanted: Entries) -> None:
        """For a device that has just been emptied."""
        self.adopt({}, wanted)

    def adopt(self, installed: Entries, wanted: Entries) -> None:
        """For a device that holds `installed`, which Sync keeps. `apply` writes the difference."""
        self.installed = {section: entries for section, entries in installed.items() if entries}
        self.used.clear()
        self._pending = {}
        for section, entries in self.installed.items():
            self.used[section[0]] += len(entries)
            self._pending[section] = dict.fromkeys(entries.keys() - wanted.get(section, {}).keys())
        for section, entries in wanted.items():
            held = self.installed.get(section, {})
            self._pending.setdefault(section, {}).update(
                (key, action) for key, action in entries.items() if held.get(key) != action
            )

    async def apply(
        self, changes: Changes, *, behind: bool = False, no_ids: Pool | None = None
    ) -> None:
        """`behind` says that more routes are to come, and `no_ids` which ids have run out."""
        for observer in self.observers:
            observer(changes)
        for section, entries in changes.items():
            self._pending.setdefault(section, {}).update(entries)
        grows, shrinks = self._drop_what_is_installed()

        self.overflow = self._exceeded(grows - shrinks)
        if no_ids:
            self.overflow = f"all {no_ids.size - 1} {no_ids.name.lower()} ids are in use"
        tight = bool(self._exceeded(grows))
        await self._write(self._take(Layer.INTERFACE, _closes))
        if self.overflow or tight:
            await self._suspend(Reason.TABLE_FULL, everywhere=True)
            if self.overflow:
                return
            await self._remove()
        elif behind or any(table.layer is Layer.ROUTE for table, _ in self._pending):
            # Under its old rules or its new ones, an interface would search half-changed tables.
            await self._suspend(Reason.SYNCING, everywhere=False)

        for layer in Layer:
            if layer is Layer.ROUTE:
                await self._write(self._take(layer))
            elif layer is not Layer.INTERFACE or not behind:
                await self._write(self._take(layer, lambda old, new: new is not None))
        await self._remove()

    async def _remove(self) -> None:
        for layer in reversed(Layer):
            await self._write(self._take(layer, lambda old, new: new is None))

    def _drop_what_is_installed(self) -> tuple[Counter[Table], Counter[Table]]:
        """Returns how many entries each table is to gain and to lose."""
        grows: Counter[Table] = Counter()
        shrinks: Counter[Table] = Counter()
        for section, entries in list(self._pending.items()):
            installed = self.installed.get(section, {})
            present = installed.keys() & entries.keys()
            for key in [key for key, new in entries.items() if new is None and key not in present]:
                del entries[key]
            grows[section[0]] += len(entries) - len(present)
            for key in present:
                if entries[key] is None:
                    shrinks[section[0]] += 1
                elif entries[key] == installed[key]:
                    del entries[key]
            if not entries:
                del self._pending[section]
        return grows, shrinks

    def _exceeded(self, growth: Counter[Table]) -> str:
        for table, count in growth.items():
            capacity, needed = self.device.capacity(table), self.used[table] + count
            if capacity is not None and needed > capacity:
                return f"table {table.name} holds {capacity} entries, and {needed} are needed"
        return ""

    def _take(
        self, layer: Layer, wanted: Callable[[Action | None, Action | None], bool] | None = None
    ) -> Changes:
        """Takes a layer's pending changes: all, or those chosen by their old and new action."""
        taken: Changes = {}
        for section in [section for section in self._pending if section[0].layer is layer]:
            entries, installed = self._pending.pop(section), self.installed.get(section, {})
            if wanted:
                left = {k: new for k, new in entries.items() if not wanted(installed.get(k), new)}
                entries = {key: new for key, new in entries.items() if key not in left}
                if left:
                    self._pending[section] = left
            if entries:
                taken[section] = entries
        return taken

    async def _suspend(self, reason: Reason, *, everywhere: bool) -> None:
        """Makes interfaces punt, and leaves pending what they should do afterwards."""
        stops: Changes = defaultdict(dict)
        for section in list(self.installed if everywhere else self._pending):
            if section[0].layer is not Layer.INTERFACE:
                continue
            pending = self._pending.setdefault(section, {})
            for key, old in self.installed.get(section, {}).items():
                if (everywhere or key in pending) and not isinstance(old, Stop):
                    pending.setdefault(key, old)
                    stops[section][key] = Stop(reason)
        await self._write(stops)

    async def _write(self, changes: Changes) -> None:
        if not changes:
            return
        await self.device.write(changes, self.installed)
        for section, entries in changes.items():
            self._record(section, entries)

    def _record(self, section: Section, entries: dict[Key, Action | None]) -> None:
        installed = self.installed.setdefault(section, {})
        before = len(installed)
        for key, action in entries.items():
            if action is None:
                del installed[key]
            else:
                installed[key] = action
        self.used[section[0]] += len(installed) - before
        self.writes += len(entries)
        if not installed:
            del self.installed[section]


def _closes(old: Action | None, new: Action | None) -> bool:
    return old is not None and (new is None or isinstance(new, Stop))
