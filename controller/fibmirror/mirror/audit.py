"""Audits the kernel and the device for drift now and then, while the loop carries on."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from fibmirror.errors import TargetError
from fibmirror.mirror.stats import Stats
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Changes, Entries, Key, Place, Section
from fibmirror.process import heap, pacing
from fibmirror.process.pacing import Steps
from fibmirror.sync import comparison
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import EntryDifference

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 600
_DIFFERENCES_AT_ONCE = 1000


@contextmanager
def changed_keys(sync: Synchronizer) -> Iterator[dict[Section, set[Key]]]:
    """Gathers the keys that are changed during the block."""
    touched: defaultdict[Section, set[Key]] = defaultdict(set)

    def note(changes: Changes) -> None:
        for section, entries in changes.items():
            if entries:
                touched[section].update(entries)

    sync.observers.append(note)
    try:
        yield touched
    finally:
        sync.observers.remove(note)


class Audit:
    def __init__(
        self, watcher: Watcher, writer: FibWriter, stats: Stats, every: float | None
    ) -> None:
        self._watcher = watcher
        self._writer = writer
        self._stats = stats
        self._rescheduled = asyncio.Event()
        self.set_period(every)

    def set_period(self, every: float | None) -> None:
        self._every = DEFAULT_SECONDS if every is None else every
        self._rescheduled.set()

    async def run(self) -> None:
        await self._writer.filled.wait()
        took = 0.0
        while True:
            self._rescheduled.clear()
            # However short the period, half of the time is left for other work.
            pause = max(self._every, took) if self._every else None
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._rescheduled.wait(), pause)
                continue
            began = time.monotonic()
            await self._audit_kernel()
            # A device that is lost is read in full when it comes back.
            with suppress(TargetError):
                await self._audit_device()
            self._stats.audits += 1
            took = time.monotonic() - began

    async def _audit_kernel(self) -> None:
        watcher = self._watcher
        if not watcher.waiting_for and (wrong := await watcher.audit()):
            self._stats.kernel_drift_repaired += wrong
            log.warning("the audit corrected %d things that no event had told of", wrong)

    async def _audit_device(self) -> None:
        """Reads twice, since the first read changes nothing and the second may be costly."""
        writer = self._writer
        async with self._baseline() as (expected, unchanged):
            differences = await writer.sync.device.differences(expected)
            suspects = await pacing.in_turns(_left_alone(differences, unchanged))
        if not suspects:
            return
        async with self._baseline() as (expected, unchanged):
            found = await asyncio.to_thread(_differing, await writer.sync.device.read(), expected)
            async with writer.connection.write_lock:
                drift = {
                    section: {
                        key: actual for key, actual in entries.items() if unchanged(section, key)
                    }
                    for section, entries in found.items()
                }
                if not any(drift.values()):
                    return
                writer.repair(drift)
        self._stats.device_drift_repaired += len(suspects)
        example = tables.describe(*suspects[0])
        log.warning("repairing %d entries that someone changed, such as %s", len(suspects), example)

    @asynccontextmanager
    async def _baseline(self) -> AsyncIterator[tuple[Entries, Callable[[Section, Key], bool]]]:
        """A copy of what is installed, and a test of whether an entry was left alone since."""
        writer, sync = self._writer, self._writer.sync

        def unchanged(section: Section, key: Key) -> bool:
            then, now = (each.get(section, {}).get(key) for each in (expected, sync.installed))
            same_device = writer.connection.in_use and writer.fib is fib
            return same_device and key not in touched.get(section, ()) and then == now

        with changed_keys(sync) as touched:
            # A write that began earlier is over once the lock is free, and any later one is noted.
            async with writer.connection.write_lock:
                if not writer.connection.in_use:
                    raise TargetError("the device is not in use")
                fib = writer.fib
            expected = await asyncio.to_thread(comparison.copied, sync.installed)
            yield expected, unchanged
            await asyncio.to_thread(heap.empty, expected)


def _left_alone(
    differences: list[EntryDifference], unchanged: Callable[[Section, Key], bool]
) -> Steps[list[Place]]:
    """Empties the list. A large change during the read makes a difference of each of its routes."""
    found: list[Place] = []
    while differences:
        found += (each[:2] for each in differences[-_DIFFERENCES_AT_ONCE:] if unchanged(*each[:2]))
        del differences[-_DIFFERENCES_AT_ONCE:]
        yield
    return found


def _differing(actual: Entries, expected: Entries) -> Changes:
    found: Changes = {}
    for section, (key, _, action) in comparison.differences(expected, actual):
        found.setdefault(section, {})[key] = action
    return found
