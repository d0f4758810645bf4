"""Sums the device's counters into the hits of each firewall rule, across changes of the ruleset."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import cast

from fibmirror.errors import TargetError
from fibmirror.kernel.nftables import RuleId
from fibmirror.mirror.writer import FibWriter
from fibmirror.pipeline.declaration import Changes, Pool
from fibmirror.pipeline.firewall_tables import FIREWALL
from fibmirror.pipeline.tables import INTERFACES
from fibmirror.translate.firewall import Hits

_REST_SECONDS = 0.5


class HitCounts:
    def __init__(self, writer: FibWriter) -> None:
        self._writer = writer
        self._totals: Counter[RuleId] = Counter()
        # By counter. A meaning outlives its counter's use, until the last packets are read.
        self._meanings: dict[int, tuple[RuleId, ...]] = {}
        self._next_meanings: dict[int, tuple[RuleId, ...]] = {}  # for after that reading
        self._counts: dict[int, int] = {}
        self._inherits = False  # the device's counters may hold packets that are not ours to count
        self._has_news = False  # rows were written since the meanings were learnt
        self._due = asyncio.Event()
        self._reading = asyncio.Lock()

    def note_adoption(self) -> None:
        self._counts.clear()
        self._inherits = any(self._writer.sync.installed.values())
        self._meanings.update(self._in_use())
        self._learn()

    def note_write(self, changes: Changes) -> None:
        written = {table for table, _ in changes}
        self._has_news |= not written.isdisjoint(FIREWALL.values())
        # No packet meets the portions of a large ruleset, and learning walks all of it.
        if self._has_news and (INTERFACES in written or not self._writer.fib.rows.behind):
            self._has_news = False
            self._learn()

    def _learn(self) -> None:
        known = self._meanings.setdefault
        self._next_meanings = {n: x for n, x in self._in_use().items() if known(n, x) != x}
        if self._meanings:
            self._due.set()

    def _in_use(self) -> dict[int, tuple[RuleId, ...]]:
        given = self._writer.fib.graph.ids.given(Pool.HITS)
        return {number: cast(Hits, each).rules for each, number in given.items()}

    async def run(self) -> None:
        """Reads the counters that go out of use, before their ids are given to other rules."""
        while await self._due.wait():
            self._due.clear()
            await self.collect()
            await asyncio.sleep(_REST_SECONDS)

    async def collect(self) -> Mapping[RuleId, int] | None:
        async with self._reading:
            if not self._meanings:
                return self._totals
            meanings, inherits = dict(self._meanings), self._inherits
            following = self._next_meanings
            retired = meanings.keys() - self._in_use().keys()
            try:
                counts = await self._writer.sync.device.hits(None if inherits else meanings)
            except TargetError:
                return None
            self._inherits &= not inherits
            for number, count in counts.items():
                gained, self._counts[number] = count - self._counts.get(number, 0), count
                for rule in set(meanings.get(number, ())) if gained > 0 and not inherits else ():
                    self._totals[rule] += gained
            self._meanings.update(following)
            self._next_meanings = dict(self._next_meanings.items() - following.items())
            for number in retired - self._in_use().keys():
                self._meanings.pop(number, None)
            present = {each.rule for each in self._writer.fib.state.firewall.report.rules}
            self._totals = Counter({x: n for x, n in self._totals.items() if x in present})
            return self._totals
