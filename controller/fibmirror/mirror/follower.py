"""Keeps our copy of the kernel's state up to date by events, polls and dumps.

Every read of the events is followed by a failover if one is needed. Events are read while a request
to the kernel waits in its thread, and after it. So a failure never waits for the kernel.
"""

import asyncio
import logging
import time
from collections.abc import Iterable

from fibmirror.mirror.convergence import Convergence
from fibmirror.mirror.failover import Failover
from fibmirror.mirror.guarding import GuardReporter
from fibmirror.mirror.poller import KernelPoller, PollStep
from fibmirror.mirror.stats import Stats
from fibmirror.mirror.wakeup import TICK_SECONDS, Wakeup
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink.watcher import Watcher
from fibmirror.process.pacing import in_turns
from fibmirror.sync.target import Ports

log = logging.getLogger(__name__)

# More than a round's routes, so that a burst waits in the backlog and does not overrun the socket.
_EVENTS_IN_A_ROUND = 1000
# Beyond this, fewer events are read than routes are written, and the rest wait in the kernel.
_MAX_BACKLOG = 2_000_000
_MANY_TOPICS, _MANY_NEXTHOPS = 100, 2000
_RETRY_SECONDS = 0.2
# A busy loop would make a request's thread wait for the interpreter after each system call.
_PAUSE_FOR_A_REQUEST = 0.002


class KernelFollower:
    def __init__(
        self,
        watcher: Watcher,
        ports: Ports,
        writer: FibWriter,
        convergence: Convergence,
        guard: GuardReporter,
        stats: Stats,
        wakeup: Wakeup,
    ) -> None:
        self._watcher = watcher
        self._writer = writer
        self._convergence = convergence
        self._guard = guard
        self._stats = stats
        self._wakeup = wakeup
        self._poller = KernelPoller(watcher, ports, writer.fib.graph.config.mirrors_firewall)
        self._failover = Failover(watcher.state)
        self._uncounted: tuple[float, int] | None = None  # a failure's time, and the writes by then
        self._hosts_queued_at = -1  # a version of the neighbours

    def start(self) -> None:
        self._poller.watch_ports(self._wakeup.set)

    def close(self) -> None:
        self._poller.filters.close()

    def filenos(self) -> tuple[int, ...]:
        return self._watcher.fileno(), *self._poller.filters.filenos()

    @property
    def has_work(self) -> bool:
        return self._watcher.ready and (not self._watcher.drained or self._poller.ports_changed)

    @property
    def is_settled(self) -> bool:
        poller = self._poller
        return poller.has_seen_links and not (poller.ports_changed or self._watcher.must_fetch)

    @property
    def filters_scanned_at(self) -> float:
        return self._poller.scanned_at

    def distrust(self, cause: str) -> None:
        """Has the kernel dumped again."""
        self._watcher.state.resync_reason = cause
        self._guard.distrust()

    def note_translation(self) -> None:
        self._failover.translated()

    async def activate_ports(self) -> None:
        """The tables are filled, so the ports may begin to use them."""
        self._poller.filled = True
        await self._run_step(self._poller.reconcile)

    async def read_events(self) -> None:
        """Reads some events, and writes at once what a failure among them calls for."""
        await self._read_once()
        # Linux must first be told of a switch's failed port, or it would send the punts there.
        while self._is_failing_over and not self._poller.must_tell_linux:
            await asyncio.sleep(0)
            await self._read_once()
        await self._catch_up()
        if not self._watcher.drained:
            await asyncio.sleep(0)  # the read may have taken a turn's worth of time

    @property
    def _is_failing_over(self) -> bool:
        return self._writer.fib.is_failing_over and self._writer.connection.in_use

    async def _catch_up(self) -> None:
        """Rewrites the routes that Linux flushed, before the next step does so in one go."""
        routes = self._watcher.state.routes
        while routes.has_postponed:
            await asyncio.sleep(0)
            if routes.has_postponed:
                routes.catch_up_some()

    async def _read_once(self) -> None:
        watcher, writer, state = self._watcher, self._writer, self._watcher.state
        if state.routes.has_postponed and watcher.has_events:
            await self._catch_up()
        since, self._wakeup.unread_since = self._wakeup.unread_since, time.monotonic()
        if not self._convergence.waiting_for:
            self._convergence.in_sync_at = self._wakeup.unread_since
        pace = _EVENTS_IN_A_ROUND if writer.backlog < _MAX_BACKLOG else _EVENTS_IN_A_ROUND // 10
        version = state.nexthops.version
        drained = watcher.read(pace, briefly=True)
        self._stats.overruns = watcher.overruns
        changed = state.changed or state.routes.changed or state.removal
        if changed or not drained or watcher.must_fetch:
            writer.caught_up = False
        if state.removal:
            await in_turns(state.removal)
        if state.nexthops.version - version > _MANY_NEXTHOPS:
            await asyncio.sleep(0)  # one event can change every group
        if len(state.changed) > _MANY_TOPICS and state.neighbours.version != self._hosts_queued_at:
            self._hosts_queued_at = state.neighbours.version
            writer.fib.queue_hosts()
        if writer.connection.in_use:
            await self._fail_over(since)

    async def _fail_over(self, since: float) -> None:
        writer, stats = self._writer, self._stats
        goes_on = writer.fib.is_failing_over
        await in_turns(self._failover.prepare(writer.fib, self._poller.failing_ports()))
        if not goes_on:
            self._uncounted = since, writer.sync.writes
        if changes := self._failover.changes(writer.fib, self._poller.failing_ports()):
            await writer.write(changes, behind=True)
        # The traffic has moved once the failed hops are stopped, or else with the last nexthop.
        if self._uncounted and (writer.fib.stopped_hops or not writer.fib.is_failing_over):
            began, writes = self._uncounted
            if writer.sync.writes > writes:
                self._uncounted = None
                stats.failovers += 1
                stats.last_failover_writes = writer.sync.writes - writes
                stats.last_failover_seconds = time.monotonic() - began

    async def poll(self, *, tick: bool, asked: bool, alarmed: bool) -> None:
        """Brings up to date what events do not carry."""
        await self.run_steps(self._poller.due(tick=tick, asked=asked, alarmed=alarmed))
        # An update before the kernel's own word on a failed port would undo the failover.
        while self._poller.failing_ports():
            await self.run_steps([self._poller.reconcile] if self._poller.ports_changed else [])
            await asyncio.sleep(0)
            await self.read_events()
        self._watcher.mark_overdue_routes()

    async def run_steps(self, steps: Iterable[PollStep]) -> None:
        """Makes requests to the kernel, and reads events during each and after it."""
        try:
            for step in steps:
                await self._run_step(step)
                await self.read_events()
        except OSError as error:
            log.warning("could not read the kernel, and will try again: %s", error)
            self.distrust("a request failed")
            await asyncio.sleep(_RETRY_SECONDS)

    async def _run_step(self, step: PollStep) -> None:
        """Goes on reading events for as long as the kernel is too busy to answer."""
        watcher, wakeup = self._watcher, self._wakeup
        task = asyncio.create_task(step())
        task.add_done_callback(lambda _: wakeup.set())
        try:
            while not task.done():
                wakeup.clear()
                if watcher.drained and not self._is_failing_over:
                    await wakeup.sleep([watcher.fileno()], TICK_SECONDS)
                else:
                    await asyncio.wait([task], timeout=_PAUSE_FOR_A_REQUEST)
                if not task.done():
                    await self.read_events()
        finally:
            # A thread cannot be cancelled, and what it uses must stay open until it ends.
            await asyncio.gather(task, return_exceptions=True)
            # Whoever asked for a round meanwhile still needs one.
            wakeup.set()
        task.result()


class Resynchronizer:
    """Dumps the kernel in a task of its own, so that the rounds go on meanwhile."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._wanted = asyncio.Event()

    def start_if_needed(self) -> None:
        if self._watcher.state.resync_reason:
            self._wanted.set()

    async def run(self) -> None:
        state = self._watcher.state
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            if state.resync_reason:
                await self._watcher.resync()
            if state.resync_reason:
                await asyncio.sleep(_RETRY_SECONDS)
