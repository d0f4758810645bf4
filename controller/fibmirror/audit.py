"""Looking for drift now and then, on both sides, while the mirror carries on."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fibmirror.errors import TargetError
from fibmirror.mirror import Mirror
from fibmirror.pipeline import tables
from fibmirror.pipeline.tables import Changes, Key, Section
from fibmirror.sync import Sync

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 600


@contextmanager
def touches(sync: Sync) -> Iterator[dict[Section, set[Key]]]:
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
    def __init__(self, mirror: Mirror, every: float | None) -> None:
        self._mirror = mirror
        self._every = DEFAULT_SECONDS if every is None else every

    async def run(self) -> None:
        await self._mirror.filled.wait()
        took = 0.0
        while self._every:
            # However short the period, half of the time is left for other work.
            await asyncio.sleep(max(self._every, took))
            began = time.monotonic()
            await self._audit_kernel()
            # A device that is lost is read in full when it comes back.
            with suppress(TargetError):
                await self._audit_device()
            self._mirror.figures.audits += 1
            took = time.monotonic() - began

    async def _audit_kernel(self) -> None:
        watcher = self._mirror.watcher
        if not watcher.waiting_for and (wrong := await watcher.audit()):
            self._mirror.figures.kernel_drift_repaired += wrong
            log.warning("the audit corrected %d things that no event had told of", wrong)

    async def _audit_device(self) -> None:
        # What was written and put back during one reading is unlikely to be during two.
        if (suspects := await self._drift()) and (drift := suspects & await self._drift()):
            example = tables.describe(*next(iter(drift)))
            log.warning("repairing %d entries that someone changed, as %s", len(drift), example)
            self._mirror.connection.read_again()
            self._mirror.figures.device_drift_repaired += len(drift)

    async def _drift(self) -> set[tuple[Section, Key]]:
        mirror, sync = self._mirror, self._mirror.sync
        async with mirror.connection.writing:
            if not mirror.connection.in_use:
                return set()
            fib, expected = mirror.fib, {at: each.copy() for at, each in sync.installed.items()}
        with touches(sync) as touched:
            found = await mirror.device.differences(expected)
            async with mirror.connection.writing:
                if not (mirror.connection.in_use and mirror.fib is fib):
                    return set()
        return {
            (section, key)
            for section, key, _, _ in found
            if key not in touched.get(section, ())
            and expected.get(section, {}).get(key) == sync.installed.get(section, {}).get(key)
        }
