"""Runs the controller's one loop: read the kernel's changes, translate them, and write them.

A round is short, and the order of its steps matters. Events are read during each request to the
kernel, and the way around a failure is written before anything else is done.
"""

import asyncio
import logging
import time

from fibmirror.errors import FibmirrorError, TargetError, internal
from fibmirror.guard.client import GuardClient
from fibmirror.mirror.convergence import Convergence, SyncWaiters
from fibmirror.mirror.firewall import FirewallFollower
from fibmirror.mirror.follower import KernelFollower, Resynchronizer
from fibmirror.mirror.guarding import GuardReporter
from fibmirror.mirror.hits import HitCounts
from fibmirror.mirror.keepalive import Keepalive
from fibmirror.mirror.stats import Stats
from fibmirror.mirror.supervisor import Job, supervise
from fibmirror.mirror.totals import TrafficTotals
from fibmirror.mirror.wakeup import Wakeup
from fibmirror.mirror.warnings import Warnings
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink.watcher import Watcher
from fibmirror.process import heap
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import Ports
from fibmirror.translate.config import Config
from fibmirror.translate.translator import Translator

log = logging.getLogger(__name__)

# A round costs as much as a hundred routes. After one with this many, events may gather.
_STREAM, _GATHERING_SECONDS = 8, 0.002


class Mirror:
    def __init__(
        self,
        watcher: Watcher,
        sync: Synchronizer,
        ports: Ports,
        config: Config,
        guard: GuardClient | None = None,
    ) -> None:
        self._watcher = watcher
        self._wakeup = wakeup = Wakeup()
        watcher.wake = wakeup.set
        self.stats = Stats()
        self.writer = writer = FibWriter(
            Translator(watcher.state, config), sync, self.stats, wakeup
        )
        watcher.is_far_ahead = lambda: writer.has_rounds_in_hand
        self.guard = GuardReporter(guard, watcher, writer, wakeup)
        self.hits = HitCounts(writer)
        self.firewall = FirewallFollower(watcher.state, config, writer, self.hits, wakeup)
        self.totals = TrafficTotals(writer)
        self.convergence = Convergence(watcher, writer, self.guard, self.firewall)
        self.waiters = SyncWaiters(self.convergence, wakeup)
        self.warnings = Warnings(writer, ports, self.guard, self.firewall)
        self._follower = KernelFollower(
            watcher, ports, writer, self.convergence, self.guard, self.stats, wakeup
        )
        self._resync = Resynchronizer(watcher)
        self._keepalive = Keepalive(watcher.state, sync.device)

    async def run(self, *background: Job) -> None:
        self._follower.start()
        own = (
            self._rounds,
            self._resync.run,
            self.writer.connection.run,
            self.hits.run,
            self.totals.run,
            *self.guard.jobs(),
        )
        try:
            await supervise((*own, *background), self._recover)
        finally:
            self._follower.close()
            self.firewall.close()

    def _recover(self, error: Exception) -> None:
        """After a fault of our own, nothing that we know is trusted until it is read again."""
        if isinstance(error, FibmirrorError) and not self.writer.filled.is_set():
            raise error
        self.stats.internal_errors += 1
        self._follower.distrust("an internal error")
        self.writer.distrust(f"{internal(error)}; reading the kernel and the device again")

    async def _rounds(self) -> None:
        while True:
            self._wakeup.clear()
            routes_before = self.writer.fib.routes_translated
            try:
                await self._round()
            except TargetError as error:
                self.writer.connection.mark_lost(str(error))
            if self._has_work():
                await asyncio.sleep(0)
            elif self.writer.fib.routes_translated - routes_before >= _STREAM:
                await asyncio.sleep(_GATHERING_SECONDS)
            else:
                tick = self._wakeup.next_tick
                due = min(tick, self._watcher.next_deadline or tick)
                if self._watcher.ready:
                    due = min(due, self.firewall.next_deadline or tick)
                filenos = *self._follower.filenos(), *self.firewall.filenos()
                await self._wakeup.sleep(filenos, due - time.monotonic())

    def _has_work(self) -> bool:
        if not self._watcher.ready:
            return self.writer.can_work_ahead or self.firewall.has_work
        writing = self.writer.fib.behind if self._awaits_a_thread else self.writer.has_work
        return writing or self._follower.has_work or self.firewall.has_work

    @property
    def _awaits_a_thread(self) -> bool:
        """No round can bring the device in sync until that ends, and wakes the loop."""
        return self.firewall.pending or self.writer.sync.device.is_loading

    async def _round(self) -> None:
        watcher, follower, writer, guard = self._watcher, self._follower, self.writer, self.guard
        tick = self._wakeup.take_tick()
        guard.begin_round()
        writer.begin_round()

        # Bring our copy of the kernel's state up to date.
        await follower.read_events()
        ready = watcher.ready
        asked = ready and self.waiters.begin_poll()
        if ready:
            await follower.poll(tick=tick, asked=asked, alarmed=guard.wants_filter_scan)
        self._resync.start_if_needed()
        if ready:
            await self.firewall.follow(poll=tick or asked)
        else:
            # The first dump's routes are written as they come. No port is known until the first
            # poll, so no packet can meet them.
            self.firewall.read_events()
            if not writer.can_work_ahead:
                return

        # Learn what the device has, if it is new to us or the guard has written to it.
        if await writer.adopt_if_ready():
            guard.note_adoption()
            self.hits.note_adoption()
            self.totals.note_adoption()
        if guard.take_restore_request():
            await writer.restore_stopped_entries()

        # Translate and write. The guard learns first what the write depends on.
        exact = not watcher.waiting_for
        guard.before_translation(min(follower.filters_scanned_at, self.firewall.safe_until))
        changes = await writer.translate(
            state_is_whole=ready and watcher.whole and self.firewall.has_begun
        )
        follower.note_translation()
        guard.before_write(changes)
        if not await writer.write_translation(changes, is_dumping=not ready):
            return
        guard.after_write(self.firewall.expiry)
        self.hits.note_write(changes)
        self.totals.note_write(changes)
        if not ready:
            return
        unsettled = writer.fib.behind or not follower.is_settled or self._awaits_a_thread
        if watcher.drained and not unsettled:
            await self._converge(exact)

        # Periodic work comes last, so that it delays no change.
        if tick:
            writer.sync.device.housekeep()
            await asyncio.sleep(0)
        if tick or watcher.state.unweighed:
            await follower.run_steps(await self._keepalive.due(writer.fib, writer.sync.installed))

    async def _converge(self, exact: bool) -> None:
        """Follows a round that left nothing to do. `exact` says that it needed no dump either."""
        writer = self.writer
        writer.end_fill()
        if not writer.filled.is_set():
            await self._follower.activate_ports()
            writer.filled.set()
            asyncio.get_running_loop().run_in_executor(None, heap.trim)
            log.info(
                "mirroring %d entries into %s, which had %d and took %d writes",
                *(writer.sync.used.total(), writer.sync.device.name),
                *(self.stats.adopted_entries, writer.sync.writes),
            )
            return
        writer.caught_up = not (self._watcher.state.changed or writer.fib.must_renumber)
        self.warnings.log_new()
        if exact and writer.caught_up:
            self.convergence.in_sync_at = time.monotonic()
            self.waiters.release()
