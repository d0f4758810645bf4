"""Compares the device with a fresh dump of the kernel, translated from nothing."""

import asyncio

from fibmirror.errors import FibmirrorError
from fibmirror.mirror.audit import changed_keys
from fibmirror.mirror.convergence import SyncWaiters
from fibmirror.mirror.interface import Comparison
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline.declaration import Entries, Key, Section
from fibmirror.process import heap
from fibmirror.sync.compression.compressor import Compressor
from fibmirror.translate.translator import Translator

_ATTEMPTS = 3
_ROUTES_AT_ONCE = 2500
_TIMEOUT_SECONDS = 300


async def verify(watcher: Watcher, writer: FibWriter, waiters: SyncWaiters) -> Comparison:
    """The mirror keeps running, so entries that change meanwhile are left out of the comparison."""
    suspects: set[tuple[Section, Key]] | None = None
    for _ in range(_ATTEMPTS):
        await waiters.wait(_TIMEOUT_SECONDS)
        fib = writer.fib
        result, disturbed = await _compare(watcher, writer, waiters)
        if writer.fib is not fib:
            raise FibmirrorError("the device was reconnected during the comparison; try again")
        if suspects is not None:
            again = [each for each in result.differences if each[:2] in suspects]
            result = Comparison(result.entries, again)
        if not (result.differences and disturbed):
            break
        suspects = {each[:2] for each in result.differences}
    return result


async def _compare(
    watcher: Watcher, writer: FibWriter, waiters: SyncWaiters
) -> tuple[Comparison, bool]:
    with changed_keys(writer.sync) as touched:
        snapshot = await watcher.snapshot()
        fresh, ids = snapshot.state, writer.fib.graph.ids.clone()
        inheritance = writer.fib.inheritance()
        fresh.ports.become(watcher.state.ports)
        fresh.filters.become(watcher.state.filters)
        fresh.firewall.become(watcher.state.firewall)
        # Most of its work is done before the lock is taken, since a failover needs that.
        compressor = Compressor() if writer.sync.compression else None

        def translate() -> Entries:
            fresh.mark_all_changed()
            fib = Translator(fresh, writer.fib.graph.config, ids)
            fib.inherit(inheritance)
            fib.update(_ROUTES_AT_ONCE)
            while fib.behind:
                fib.update(_ROUTES_AT_ONCE)
            entries = fib.entries()
            fib.discard()
            return compressor.update_all(entries) if compressor else entries

        expected = await asyncio.to_thread(translate)
        await asyncio.to_thread(snapshot.discard)
        # The snapshot may show events that the mirror has yet to write.
        await waiters.wait(_TIMEOUT_SECONDS)
        async with writer.connection.write_lock:
            if compressor and writer.sync.compression:
                await writer.sync.compression.bring_up_to_date(compressor, expected, touched)
            wanted = expected
            expected = await asyncio.to_thread(writer.sync.fitted, wanted, is_compressed=True)
        for section, keys in touched.items():
            installed = writer.sync.installed.get(section, {})
            entries = expected.setdefault(section, {})
            for key in keys:
                if key in installed:
                    entries[key] = installed[key]
                else:
                    entries.pop(key, None)
        found = await writer.sync.device.differences(expected)
    differences = [each for each in found if each.key not in touched.get(each.section, ())]
    disturbed = bool(touched) or not snapshot.exact
    size = sum(map(len, expected.values()))
    await asyncio.to_thread(heap.empty, wanted, expected)
    return Comparison(size, differences), disturbed
