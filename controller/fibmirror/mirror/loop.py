"""The controller's one loop: read the kernel's changes, translate them, write them.

A round is short, and each of its steps is followed by a look for failures, which are written before
anything else is done.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from fibmirror.errors import FibmirrorError, TargetError, internal
from fibmirror.guard import coverage
from fibmirror.guard.client import GuardClient
from fibmirror.guard.pending import ChangeKind
from fibmirror.guard.progress import Progress
from fibmirror.mirror import forwarding
from fibmirror.mirror.connection import DeviceConnection
from fibmirror.mirror.failover import Failover
from fibmirror.mirror.keepalive import Keepalive
from fibmirror.mirror.poller import KernelPoller, PollStep, await_rtnl
from fibmirror.mirror.stats import Stats
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline.tables import Changes, Entries
from fibmirror.sync import adoption
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import Ports
from fibmirror.translate.config import Config
from fibmirror.translate.translator import Translator

log = logging.getLogger(__name__)

# A failure waits for one round at the most. While the device is first filled it forwards nothing.
_ROUTES_IN_A_ROUND = 300
_ROUTES_IN_A_FILLING_ROUND = 2500
# More than the routes, so that a burst waits in the backlog and does not overrun the socket.
_EVENTS_IN_A_ROUND = 1000
# A round costs as much as a hundred routes. After one with this many, events may gather.
_STREAM, _GATHERING_SECONDS = 8, 0.002
# Beyond this, fewer events are read than routes are written, and the rest wait in the kernel.
_MAX_BACKLOG = 2_000_000
_TICK_SECONDS = 1
_STRICT_ATTEMPTS = 3
_PAUSE_BETWEEN_DUMPS = 0.2


class Mirror:
    def __init__(
        self,
        watcher: Watcher,
        sync: Synchronizer,
        ports: Ports,
        config: Config,
        guard: GuardClient | None = None,
    ) -> None:
        self.watcher = watcher
        self.state = watcher.state
        self.device = device = sync.device
        self.ports = ports
        self.fib = Translator(self.state, config)
        self.sync = sync
        self.stats = Stats()
        self.last_counters: dict[str, Any] | None = None
        self.filled = asyncio.Event()  # the device has been in sync once
        self.background: list[Callable[[], Coroutine[None, None, None]]] = []
        self._wake = asyncio.Event()
        self.connection = DeviceConnection(device, self.stats, self._wake.set)
        watcher.wake = self._wake.set
        self._poller = KernelPoller(watcher, ports)
        self._failover = Failover(self.state)
        self._keepalive = Keepalive(self.state, device, watcher.channel)
        self.guard = guard
        self._progress = Progress(watcher)
        if guard:
            guard.wake = self._wake.set
            self.connection.connected = partial(guard.hand_over, device.gate)
            self.background += guard.run, self._relieve_old_guards
        self._resync_wanted = asyncio.Event()
        self._asked: list[asyncio.Future[None]] = []
        self._polled_for: list[asyncio.Future[None]] = []
        self._caught_up = self._filling = self._translated_all = self._rtnl_was_free = False
        self._in_sync_at = self._looked_at = time.monotonic()
        self._next_tick = 0.0
        self._start_afresh = self._restoring = False
        self._logged: set[str] = set()

    @property
    def lost(self) -> str:
        return self.connection.lost

    @property
    def _backlog(self) -> int:
        return sum(len(table.backlog) for table in self.fib.tables.values())

    @property
    def waiting_for(self) -> str:
        """Empty when the device holds what the kernel held at the last look."""
        backlog = self._backlog
        return (
            self.lost
            or self.watcher.waiting_for
            or ("" if self.connection.in_use else "the device's entries to be adopted")
            or (f"{backlog} routes to be written" if backlog else "")
            or ("" if self._caught_up else "changes to be written")
            or (self.guard.waiting_for if self.guard else "")
        )

    @property
    def sync_lag(self) -> float:
        """For how many seconds the device has been behind the kernel."""
        return time.monotonic() - self._in_sync_at if self.waiting_for else 0

    def warnings(self) -> list[str]:
        absent = (n for n in self.fib.graph.config.no_offload if not self.state.link_named(n))
        return [
            *self.sync.planner.warnings(),
            *(f"--no-offload {name} names no link yet" for name in sorted(absent)),
            *sorted(self.fib.graph.warnings),
            *forwarding.warnings(self.state),
            *self.ports.warnings(),
            *self.device.health().warnings,
            *(self.guard.warnings() if self.guard else ()),
        ]

    async def wait(self, timeout: float) -> None:
        """Returns once all that the kernel holds now is mirrored."""
        try:
            # Even no patience at all must allow for one look at the kernel.
            await asyncio.wait_for(self._level_and_open(), max(timeout, 0.5))
        except asyncio.TimeoutError:
            raise FibmirrorError(
                f"not in sync after {timeout:.3g} s; waiting for {self.waiting_for or 'a round'}"
            ) from None

    async def _level_and_open(self) -> None:
        for attempt in count():
            done = asyncio.get_running_loop().create_future()
            self._asked = [each for each in self._asked if not each.done()] + [done]
            self._wake.set()
            await done
            # Changes that keep coming would keep the guard from ever having none.
            strictly = attempt < _STRICT_ATTEMPTS
            clear = not self.guard or await self.guard.is_clear(strictly=strictly)
            if clear and not self._restoring:
                return
            await asyncio.sleep(min(attempt * _GATHERING_SECONDS, _PAUSE_BETWEEN_DUMPS))

    async def _relieve_old_guards(self) -> None:
        await self.filled.wait()
        if self.guard:
            await self.guard.relieve_predecessors()

    def correct(self, found: Changes) -> None:
        """Puts back entries that someone else changed to `found`. Not during a write."""
        self.sync.correct(found)
        self._caught_up = False
        self._wake.set()

    async def run(self) -> None:
        self.ports.start(self._ports_changed)
        jobs = self._rounds, self._dumps, self.connection.run, *self.background
        tasks = [asyncio.create_task(self._keep_going(job)) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._poller.filters.close()

    async def _keep_going(self, job: Callable[[], Coroutine[None, None, None]]) -> None:
        """After a fault of our own, nothing that we hold is trusted until it is read again."""
        while True:
            try:
                return await job()
            except Exception as error:
                if isinstance(error, FibmirrorError) and not self.filled.is_set():
                    raise
                self.stats.internal_errors += 1
                self._progress.distrust()
                self.state.resync_reason = "an internal error"
                self.connection.lose(f"{internal(error)}; reading the kernel and the device again")
                self._start_afresh = True
            await asyncio.sleep(_TICK_SECONDS)

    def _ports_changed(self) -> None:
        self._poller.ports_changed = True
        self._wake.set()

    async def _dumps(self) -> None:
        while True:
            await self._resync_wanted.wait()
            self._resync_wanted.clear()
            if self.state.resync_reason:
                await self.watcher.resync()
            if self.state.resync_reason:
                await asyncio.sleep(_PAUSE_BETWEEN_DUMPS)

    async def _rounds(self) -> None:
        while True:
            self._wake.clear()
            routes = self.fib.routes_translated
            try:
                await self._round()
            except TargetError as error:
                self.connection.lose(str(error))
            unfinished = self.connection.in_use and not self._caught_up
            unread = not self.watcher.drained or self._poller.ports_changed
            if unfinished or self.fib.behind or (unread and self.watcher.ready):
                await asyncio.sleep(0)
            elif self.fib.routes_translated - routes >= _STREAM:
                await asyncio.sleep(_GATHERING_SECONDS)
            else:
                due = min(self._next_tick, self.watcher.next_deadline or self._next_tick)
                await self._rest(self._poller.filters.filenos(), due - time.monotonic())

    async def _rest(self, more_sources: Iterable[int], seconds: float) -> None:
        loop = asyncio.get_running_loop()

        def readable() -> None:
            self._looked_at = time.monotonic()
            self._wake.set()

        sources = self.watcher.fileno(), *more_sources
        for source in sources:
            loop.add_reader(source, readable)
        timer = loop.call_later(max(seconds, 0), self._wake.set)
        self._looked_at = 0
        try:
            await self._wake.wait()
        finally:
            self._looked_at = self._looked_at or time.monotonic()
            timer.cancel()
            for source in sources:
                loop.remove_reader(source)

    async def _round(self) -> None:
        now = time.monotonic()
        if tick := now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
        self._rtnl_was_free = False
        self._progress.begin()
        if self._start_afresh:
            self._start_afresh = self._translated_all = False
            self._forget_translation()
        await self._hear()
        if self.watcher.ready:
            await self._look(tick)
        if self.state.resync_reason:
            self._resync_wanted.set()
        if not self.watcher.ready:
            return

        connection = self.connection
        if connection.held is not None and self._can_adopt(connection.held):
            await self._adopt(connection.held)
        await self._restore()
        exact = not self.watcher.waiting_for
        self._progress.translating(self._poller.scanned_at)
        quick = connection.in_use and not self._filling
        changes = self.fib.update(_ROUTES_IN_A_ROUND if quick else _ROUTES_IN_A_FILLING_ROUND)
        self._failover.translated()
        self._translated_all = self.watcher.whole and not self.fib.behind
        if self.guard and connection.in_use and self._progress.must_cover(changes):
            self.guard.cover(coverage.of(self.fib))
        if not await self._write(changes, behind=self.fib.behind):
            if connection.held is not None and self._translated_all:
                self._wake.set()
            return
        self._restoring = False
        if self.guard and self.filled.is_set():
            applied = self._progress.applied(routes_too=not self.fib.behind)
            self.guard.report(applied, self.watcher.next_deadline or 0)
        if self.watcher.drained and not (self.fib.behind or self.watcher.must_fetch):
            self._settle(exact)
        if tick:
            self.device.housekeep()
        if tick or self.state.unweighed:
            await self._do(await self._keepalive.due(self.fib, self.sync.installed))

    async def _restore(self) -> None:
        """Has the next write put back the entries that the guard stopped, once it allows that."""
        if not (self.guard and self.guard.must_restore and self.connection.in_use):
            return
        self.guard.must_restore = False
        self._caught_up, self._restoring = False, True
        async with self.connection.writing:
            if self.connection.in_use:
                self.sync.correct(await self.device.stopped_by_guard())

    async def _hear(self) -> None:
        """Reads some events, and writes at once what a failure among them calls for."""
        state, since, self._looked_at = self.state, self._looked_at, time.monotonic()
        if not self.waiting_for:
            self._in_sync_at = self._looked_at
        pace = _EVENTS_IN_A_ROUND if self._backlog < _MAX_BACKLOG else _EVENTS_IN_A_ROUND // 10
        drained = self.watcher.read(pace)
        self.stats.overruns = self.watcher.overruns
        if not drained or state.changed or state.routes.changed or self.watcher.must_fetch:
            self._caught_up = False
        if not self.connection.in_use:
            return
        if changes := self._failover.changes(self.fib, self._poller.failing_ports()):
            self._rtnl_was_free, writes = False, self.sync.writes
            await self._write(changes, behind=True)
            if self.sync.writes > writes:
                self.stats.failovers += 1
                self.stats.last_failover_writes = self.sync.writes - writes
                self.stats.last_failover_seconds = time.monotonic() - since

    async def _look(self, tick: bool) -> None:
        """Brings up to date what events do not carry."""
        asked = bool(self._asked)
        self._polled_for = [done for done in self._polled_for + self._asked if not done.done()]
        self._asked = []
        alarmed = bool(self.guard and self.filled.is_set() and self.guard.wants(ChangeKind.FILTERS))
        await self._do(self._poller.due(tick=tick, asked=asked, alarmed=alarmed))
        # An update before the kernel's own word on a failed port would undo the failover.
        while self._poller.failing_ports():
            await self._do([self._poller.reconcile] if self._poller.ports_changed else [])
            await asyncio.sleep(0)
            await self._hear()
        self.watcher.mark_overdue_routes()

    async def _do(self, steps: Iterable[PollStep]) -> None:
        try:
            for step in steps:
                if not self._rtnl_was_free:
                    await self._await_rtnl()
                step()
                await asyncio.sleep(0)
                await self._hear()
        except OSError as error:
            log.warning("could not read the kernel, and will try again: %s", error)
            self.state.resync_reason = "a request failed"
            self._progress.distrust()
            await asyncio.sleep(_PAUSE_BETWEEN_DUMPS)

    async def _await_rtnl(self) -> None:
        """Goes on hearing while the kernel is too busy to answer."""
        free = asyncio.get_running_loop().run_in_executor(None, await_rtnl)
        free.add_done_callback(lambda _: self._wake.set())
        while not free.done():
            self._wake.clear()
            await self._rest((), _TICK_SECONDS if self.watcher.drained else 0)
            await self._hear()
        self._rtnl_was_free = True
        free.result()
        # Whoever asked for a round meanwhile still needs one.
        self._wake.set()

    async def _write(self, changes: Changes, *, behind: bool) -> bool:
        """False if the device is not in use. It gets all that it missed when it is adopted."""
        if not self.connection.in_use:
            return False
        if any(changes.values()):
            self._caught_up = False
        async with self.connection.writing:
            if self.connection.in_use:
                await self.sync.apply(changes, behind=behind, afresh=self.fib.take_renumbered())
        return self.connection.in_use

    def _forget_translation(self) -> None:
        self.fib = Translator(self.state, self.fib.graph.config)
        self.state.mark_all_changed()

    def _can_adopt(self, held: Entries) -> bool:
        """What the translation does not have yet would be deleted from the device."""
        return self._translated_all or not any(held.values())

    async def _adopt(self, held: Entries) -> None:
        connection, size = self.connection, sum(map(len, held.values()))
        self._caught_up, self._filling = False, not size
        if not size:
            self._forget_translation()
        else:
            self.fib = await adoption.retranslate(self.fib, held)
        self.stats.adopted_entries = size
        self._progress.uncovered = True
        await asyncio.to_thread(lambda: self.sync.adopt(held, self.fib.entries() if size else {}))
        if connection.held is held:
            connection.held, connection.in_use = None, True

    def _settle(self, exact: bool) -> None:
        """Follows a round that left nothing to do."""
        self._filling = False
        self.fib.graph.ids.end_inheritance()
        self.connection.proved()
        if not self.filled.is_set():
            self._poller.filled = True
            self._poller.reconcile()
            self.filled.set()
            log.info(
                "mirroring %d entries into %s, which had %d and took %d writes",
                *(self.sync.used.total(), self.device.name),
                *(self.stats.adopted_entries, self.sync.writes),
            )
            return
        self._caught_up = not (self.state.changed or self.fib.must_renumber)
        self._log_warnings()
        if exact and self._caught_up:
            self._in_sync_at = time.monotonic()
            for done in self._polled_for:
                with suppress(asyncio.InvalidStateError):
                    done.set_result(None)
            self._polled_for.clear()

    def _log_warnings(self) -> None:
        current = self.warnings()
        for warning in current:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(current)
