"""Puts a large ruleset on the device before any interface is given it.

Its rows are written a portion in each round, and the device prepares them meanwhile, so a failover
waits for neither. Until then the old ruleset applies, as it does while the new one is compiled.
"""

import asyncio
from collections.abc import Mapping

from fibmirror.kernel.firewall import Classifier, FirewallState
from fibmirror.kernel.values import Family
from fibmirror.mirror.hits import HitCounts
from fibmirror.mirror.wakeup import Wakeup
from fibmirror.mirror.writer import FibWriter
from fibmirror.pipeline.firewall_tables import FIREWALL
from fibmirror.translate.firewall import is_large


class FirewallStaging:
    def __init__(
        self, state: FirewallState, writer: FibWriter, hits: HitCounts, wakeup: Wakeup
    ) -> None:
        self.made_room = False  # the old ruleset is gone, so every interface must punt
        self._state = state
        self._writer = writer
        self._hits = hits
        self._wakeup = wakeup
        self._preparing: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._preparing:
            self._preparing.cancel()

    def advance(self, classifiers: Mapping[Family, Classifier]) -> bool:
        """Comes before each translation. True once the classifiers can be put into use."""
        state, wanted = self._state, {}
        for family, new in classifiers.items():
            old = state.classifiers.get(family)
            if old and old.rows == new.rows:
                continue
            capacity = self._writer.sync.capacity(FIREWALL[family])
            is_tight = old and capacity and len(old.rows.rows) + len(new.rows.rows) > capacity
            if old and is_tight and (is_large(old.rows) or is_large(new.rows)):
                state.classifiers.put(family, None)
                self.made_room = True
            if self.made_room or is_large(new.rows):
                wanted[family] = new.rows
        if wanted != state.staged:
            state.staged.become(wanted)
            self._wakeup.set()
            return False
        if wanted and not self._is_prepared():
            return False
        state.staged.become({})
        self.made_room = False
        return True

    def _is_prepared(self) -> bool:
        if self._preparing is None:
            if self._writer.fib.rows.behind:
                self._wakeup.set()  # this round may write the last portion
            else:
                self._preparing = asyncio.create_task(self._prepare())
                self._preparing.add_done_callback(lambda _: self._wakeup.set())
            return False
        if not self._preparing.done():
            return False
        done, self._preparing = self._preparing, None
        done.result()
        return True

    async def _prepare(self) -> None:
        # The new rows may have taken over counters that still hold the old ones' packets.
        await self._hits.collect()
        await self._writer.sync.device.prepare()
