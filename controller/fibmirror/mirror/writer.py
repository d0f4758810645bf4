"""Translates the kernel's state and writes it to the device, after adopting what that has."""

import asyncio
from dataclasses import replace

from fibmirror.mirror.connection import DeviceConnection
from fibmirror.mirror.stats import Stats
from fibmirror.mirror.wakeup import Wakeup
from fibmirror.pipeline.declaration import Changes
from fibmirror.process.pacing import in_turns
from fibmirror.sync import adoption
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import LARGEST_WRITE
from fibmirror.translate.translator import Translator

# A failure waits for one round at the most. While the device is first filled it forwards nothing.
_ROUTES_IN_A_ROUND = 300
_ROUTES_IN_A_FILLING_ROUND = LARGEST_WRITE


class FibWriter:
    def __init__(self, fib: Translator, sync: Synchronizer, stats: Stats, wakeup: Wakeup) -> None:
        self.fib = fib  # replaced by each adoption
        self.sync = sync
        self.connection = DeviceConnection(sync.device, stats, wakeup.set)
        self.filled = asyncio.Event()  # the device has been in sync once
        self.caught_up = False  # nothing that has been read is still to be written
        self.restoring = False  # entries that the guard stopped are still to be written
        self._no_offload = fib.graph.config.no_offload
        self._stats = stats
        self._wakeup = wakeup
        self._filling = self._translated_all = self._distrusted = False

    @property
    def backlog(self) -> int:
        """The changed routes and neighbours that have yet to be translated."""
        routes = sum(len(table.backlog) for table in self.fib.tables.values())
        return routes + len(self.fib.hosts.backlog)

    @property
    def has_work(self) -> bool:
        return (self.connection.in_use and not self.caught_up) or self.fib.behind

    @property
    def can_work_ahead(self) -> bool:
        """Whether an empty device can be given a round of a first dump that is yet to end."""
        found = self.connection.unadopted
        is_new = self.connection.in_use or (found is not None and not any(found.values()))
        return is_new and self._waiting >= _ROUTES_IN_A_FILLING_ROUND

    @property
    def has_rounds_in_hand(self) -> bool:
        """Whether a first dump could pause, and leave the device no less to do."""
        return self.connection.in_use and self._waiting >= 4 * _ROUTES_IN_A_FILLING_ROUND

    @property
    def _waiting(self) -> int:
        return sum(map(len, self.fib.state.routes.changed.values())) + self.backlog

    def distrust(self, cause: str) -> None:
        """Has the device read again, and the next round translate from nothing."""
        self.connection.mark_lost(cause)
        self._distrusted = True

    def keep_in_kernel(self, names: frozenset[str]) -> None:
        """Gives `--no-offload` a new value, which the next round applies."""
        self._no_offload = names
        self._wakeup.set()

    def begin_round(self) -> None:
        graph, links = self.fib.graph, self.fib.state.links
        if changed := graph.config.no_offload ^ self._no_offload:
            graph.config = replace(graph.config, no_offload=self._no_offload)
            for link in links.values():
                if not changed.isdisjoint((link.name, *link.altnames)):
                    links.touch(link.index)
        if self._distrusted:
            self._distrusted = self._translated_all = False
            self._restart_translation()

    def _restart_translation(self) -> None:
        self.fib = Translator(self.fib.state, self.fib.graph.config)
        self.fib.state.mark_all_changed()

    async def adopt_if_ready(self) -> bool:
        """Takes over the entries of a device that has just been read. False if it did not."""
        connection, found = self.connection, self.connection.unadopted
        # What the translation does not have yet would be deleted from the device.
        if found is None or (any(found.values()) and not self._translated_all):
            return False
        size = sum(map(len, found.values()))
        self.caught_up, self._filling = False, not size
        if not size:
            self._restart_translation()
        else:
            compress = self.sync.compression is not None
            self.fib = await adoption.retranslate(self.fib, found, compress=compress)
        self._stats.adopted_entries = size
        await asyncio.to_thread(
            lambda: self.sync.adopt(found, self.fib.entries(like=found) if size else {})
        )
        if connection.unadopted is found:
            connection.unadopted, connection.in_use = None, True
        return True

    async def restore_stopped_entries(self) -> None:
        """Has the next write put back the entries that the guard stopped."""
        self.caught_up, self.restoring = False, True
        async with self.connection.write_lock:
            if self.connection.in_use:
                self.sync.correct(await self.sync.device.stopped_by_guard())

    def repair(self, found: Changes) -> None:
        """Puts back entries that someone else changed to `found`. Not during a write."""
        self.sync.correct(found)
        self.caught_up = False
        self._wakeup.set()

    async def translate(self, *, state_is_whole: bool) -> Changes:
        """Translates one round's worth of changes."""
        quick = self.connection.in_use and not self._filling
        limit = _ROUTES_IN_A_ROUND if quick else _ROUTES_IN_A_FILLING_ROUND
        if quick and self.sync.added_in_order >= limit:
            limit *= 2  # a round of only new routes is one request, and others are several
        if self.connection.in_use and self.fib.has_routes and self.sync.prepare():
            limit = 0
        steps = self.fib.update_in_steps(limit, draft=not self.connection.in_use)
        changes = await in_turns(steps)
        self._translated_all = state_is_whole and not self.fib.behind
        return changes

    async def write_translation(self, changes: Changes, *, is_dumping: bool) -> bool:
        """Writes what `translate` returned. False if the device is not in use."""
        behind = self.fib.behind if self._filling else self.fib.routes_behind
        if await self.write(changes, behind=behind or is_dumping):
            self.restoring = False
            return True
        if self.connection.unadopted is not None and self._translated_all:
            self._wakeup.set()
        return False

    async def write(self, changes: Changes, *, behind: bool) -> bool:
        """False if the device is not in use. It gets all that it missed when it is adopted."""
        if not self.connection.in_use:
            return False
        if any(changes.values()):
            self.caught_up = False
        async with self.connection.write_lock:
            if self.connection.in_use:
                await self.sync.apply(changes, behind=behind, afresh=self.fib.take_renumbered())
        return self.connection.in_use

    def end_fill(self) -> None:
        """The device has taken the whole translation, so any adoption or first fill is over."""
        self._filling = False
        self.fib.graph.ids.end_inheritance()
        self.connection.reset_backoff()
