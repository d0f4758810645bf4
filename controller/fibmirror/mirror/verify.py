"""Comparing the device with a fresh dump of the kernel, translated from nothing."""

import asyncio
from dataclasses import dataclass

from fibmirror.errors import FibmirrorError
from fibmirror.mirror.audit import touches
from fibmirror.mirror.loop import Mirror
from fibmirror.pipeline.tables import Entries, Key, Section
from fibmirror.sync.target import EntryDifference
from fibmirror.translate.translator import Translator

_ATTEMPTS = 3
_PATIENCE = 300


@dataclass
class Verdict:
    entries: int
    differences: list[EntryDifference]


async def verify(mirror: Mirror) -> Verdict:
    """The mirror keeps running, so entries that change meanwhile are left out of the comparison."""
    suspects: set[tuple[Section, Key]] | None = None
    for _ in range(_ATTEMPTS):
        await mirror.wait(_PATIENCE)
        fib = mirror.fib
        verdict, disturbed = await _compare(mirror)
        if mirror.fib is not fib:
            raise FibmirrorError("the device was reconnected during the comparison; try again")
        if suspects is not None:
            verdict.differences = [each for each in verdict.differences if each[:2] in suspects]
        if not (verdict.differences and disturbed):
            break
        suspects = {each[:2] for each in verdict.differences}
    return verdict


async def _compare(mirror: Mirror) -> tuple[Verdict, bool]:
    with touches(mirror.sync) as touched:
        snapshot = await mirror.watcher.snapshot()
        fresh, ids = snapshot.state, mirror.fib.graph.ids.clone()
        fresh.ports.become(mirror.state.ports)
        fresh.filters.become(mirror.state.filters)

        def translate() -> Entries:
            fresh.mark_all_changed()
            fib = Translator(fresh, mirror.fib.graph.config, ids)
            fib.update()
            return fib.entries()

        expected = await asyncio.to_thread(translate)
        await asyncio.to_thread(snapshot.discard)
        # The snapshot may show events that the mirror has yet to write.
        await mirror.wait(_PATIENCE)
        async with mirror.connection.writing:
            expected = await asyncio.to_thread(mirror.sync.fitted, expected)
        for section, keys in touched.items():
            installed = mirror.sync.installed.get(section, {})
            entries = expected.setdefault(section, {})
            for key in keys:
                if key in installed:
                    entries[key] = installed[key]
                else:
                    entries.pop(key, None)
        found = await mirror.device.differences(expected)
    differences = [each for each in found if each.key not in touched.get(each.section, ())]
    disturbed = bool(touched) or not snapshot.exact
    return Verdict(sum(map(len, expected.values())), differences), disturbed
