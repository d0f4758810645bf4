"""Comparing the device with a fresh dump of the kernel, translated from nothing."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from fibmirror.errors import FibmirrorError
from fibmirror.fib.fib import Fib
from fibmirror.mirror import Mirror
from fibmirror.pipeline.tables import Changes, Entries, Key, Section
from fibmirror.targets.base import Difference

_ATTEMPTS = 3
_PATIENCE = 300


@dataclass
class Verdict:
    entries: int
    differences: list[Difference]


async def verify(mirror: Mirror) -> Verdict:
    """The mirror keeps running, so entries that change meanwhile are left out of the comparison."""
    suspects: set[tuple[Section, Key]] | None = None
    for _ in range(_ATTEMPTS):
        await mirror.wait(_PATIENCE)
        if mirror.sync.overflow:
            raise FibmirrorError(f"nothing is offloaded, because {mirror.sync.overflow}")
        verdict, disturbed = await _compare(mirror)
        if suspects is not None:
            verdict.differences = [each for each in verdict.differences if each[:2] in suspects]
        if not (verdict.differences and disturbed):
            break
        suspects = {each[:2] for each in verdict.differences}
    return verdict


async def _compare(mirror: Mirror) -> tuple[Verdict, bool]:
    touched: defaultdict[Section, set[Key]] = defaultdict(set)

    def note(changes: Changes) -> None:
        for section, entries in changes.items():
            if entries:
                touched[section].update(entries)

    mirror.sync.observers.append(note)
    try:
        snapshot = await mirror.watcher.snapshot()
        fresh, ids = snapshot.state, mirror.fib.graph.ids.clone()
        fresh.ports.become(mirror.state.ports)
        fresh.filters.become(mirror.state.filters)

        def translate() -> Entries:
            fresh.mark_all_changed()
            fib = Fib(fresh, mirror.fib.graph.config, ids)
            fib.update()
            return fib.entries()

        expected = await asyncio.to_thread(translate)
        # Taking the snapshot may have read events that the mirror has not acted on yet.
        await mirror.wait(_PATIENCE)
        for section, keys in touched.items():
            installed = mirror.sync.installed.get(section, {})
            settled = {k: a for k, a in expected.get(section, {}).items() if k not in keys}
            expected[section] = settled | {key: installed[key] for key in keys & installed.keys()}
        found = await mirror.device.differences(expected)
    finally:
        mirror.sync.observers.remove(note)
    differences = [each for each in found if each.key not in touched.get(each.section, ())]
    disturbed = bool(touched) or not snapshot.exact
    return Verdict(sum(map(len, expected.values())), differences), disturbed
