"""The controller's one loop: read the kernel's changes, translate them, write them."""

import asyncio
import logging
import time
from contextlib import suppress

from fibmirror.errors import FibmirrorError, TargetError
from fibmirror.fib.config import Config
from fibmirror.fib.fib import Fib
from fibmirror.keepalive import Keepalive
from fibmirror.linux.filters import Filters
from fibmirror.linux.watcher import Watcher
from fibmirror.sync import Sync
from fibmirror.targets.base import Device, Ports

log = logging.getLogger(__name__)

# Between rounds of this many routes, nexthops and neighbours get their turn.
_ROUTES_IN_A_ROUND = 10_000
_TICK_SECONDS = 1
_THOROUGH_SECONDS = 5
_LONGEST_BACKOFF = 5
_PAUSE_BETWEEN_DUMPS = 0.2


class Mirror:
    def __init__(self, watcher: Watcher, device: Device, ports: Ports, config: Config) -> None:
        self.watcher = watcher
        self.state = watcher.state
        self.device = device
        self.ports = ports
        self.fib = Fib(self.state, config)
        self.sync = Sync(device)
        self.lost = ""  # why the device cannot be written to
        self._filters = Filters()
        self._keepalive = Keepalive(self.fib, device, watcher.channel)
        self._wake = asyncio.Event()
        self._doubt = asyncio.Event()
        self._asked: list[asyncio.Future[None]] = []
        self._polled_for: list[asyncio.Future[None]] = []
        self._caught_up = False
        self._filled = False
        self._next_tick = self._next_thorough = 0.0
        self._logged: set[str] = set()

    @property
    def waiting_for(self) -> str:
        """Empty when the device holds what the kernel held at the last look."""
        backlog = sum(len(table.backlog) for table in self.fib.tables.values())
        return (
            self.lost
            or self.watcher.waiting_for
            or (f"{backlog} routes to be written" if backlog else "")
            or ("" if self._caught_up else "changes to be written")
        )

    def warnings(self) -> list[str]:
        overflow = [f"every packet is punted, because {self.sync.overflow}; remove some"]
        absent = (n for n in self.fib.graph.config.no_offload if not self.state.link_named(n))
        return [
            *(overflow if self.sync.overflow else ()),
            *(f"--no-offload {name} names no link yet" for name in sorted(absent)),
            *sorted(self.fib.graph.warnings),
            *self.ports.warnings(),
            *self.device.health().warnings,
        ]

    async def wait(self, timeout: float) -> None:
        """Returns once all that the kernel holds now is mirrored."""
        done = asyncio.get_running_loop().create_future()
        self._asked.append(done)
        self._wake.set()
        try:
            # Even no patience at all must allow for one look at the kernel.
            await asyncio.wait_for(done, max(timeout, 0.5))
        except asyncio.TimeoutError:
            raise FibmirrorError(
                f"not in sync after {timeout:.3g} s; waiting for {self.waiting_for or 'a round'}"
            ) from None

    async def connect(self) -> None:
        await self.device.connect(self._lose)
        self.sync.restart(self.fib.entries())
        self.lost = ""

    def _lose(self, cause: str) -> None:
        if not self.lost:
            log.error("%s", cause)
        self.lost = f"the device: {cause}"
        self._wake.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self.ports.start(self._ports_changed)
        tasks = [loop.create_task(self._rounds()), loop.create_task(self._dumps())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._filters.close()

    def _ports_changed(self) -> None:
        self.ports.tend(self.state, self._filled)
        self._wake.set()

    async def _dumps(self) -> None:
        while True:
            await self._doubt.wait()
            self._doubt.clear()
            if self.state.doubt:
                await self.watcher.resync()
                self._wake.set()
            if self.state.doubt:
                await asyncio.sleep(_PAUSE_BETWEEN_DUMPS)

    async def _rounds(self) -> None:
        backoff, next_attempt = 0.1, 0.0
        while True:
            try:
                if self.lost and time.monotonic() >= next_attempt:
                    backoff = min(2 * backoff, _LONGEST_BACKOFF)
                    next_attempt = time.monotonic() + backoff
                    await self.connect()
                    log.info("reconnected; reloaded the pipeline and am refilling it")
                await self._round()
                if not self.waiting_for:
                    backoff = 0.1
            except TargetError as error:
                self._lose(str(error))
            await self._rest()

    async def _rest(self) -> None:
        if not self._caught_up and self.watcher.ready and not self.lost:
            await asyncio.sleep(0)
            return
        loop = asyncio.get_running_loop()
        sources = self.watcher.fileno(), *self._filters.filenos()
        for source in sources:
            loop.add_reader(source, self._wake.set)
        due = min(self._next_tick, self.watcher.next_deadline or self._next_tick)
        timer = loop.call_later(max(due - time.monotonic(), 0), self._wake.set)
        try:
            await self._wake.wait()
        finally:
            timer.cancel()
            for source in sources:
                loop.remove_reader(source)

    async def _round(self) -> None:
        self._wake.clear()
        now = time.monotonic()
        tick = now >= self._next_tick
        if tick:
            self._next_tick = now + _TICK_SECONDS
        try:
            drained = self._look(tick)
        except OSError as error:
            log.warning("could not read the kernel, and will try again: %s", error)
            self.state.doubt, drained = "a request failed", False
            await asyncio.sleep(_PAUSE_BETWEEN_DUMPS)
        if self.state.doubt:
            self._doubt.set()
        if not self.watcher.ready:
            return

        self._caught_up = False
        exact = not self.watcher.waiting_for
        changes = self.fib.update(_ROUTES_IN_A_ROUND)
        if self.lost:
            return
        await self.sync.apply(
            changes, behind=self.fib.behind, no_ids=self.fib.graph.ids.exhausted()
        )
        if drained and not self.fib.behind:
            self._settle(exact)
        if tick and not self.sync.overflow:
            self.device.tidy()
            await self._keepalive.run()

    def _settle(self, exact: bool) -> None:
        """Follows a round that left nothing to do."""
        if not self._filled:
            self._filled = True
            self.ports.tend(self.state, filled=True)
            log.info("mirroring %d entries into %s", self.sync.used.total(), self.device.name)
            return
        self._caught_up = not (self.state.changed or self.fib.must_renumber)
        self._log_warnings()
        if exact and self._caught_up:
            for done in self._polled_for:
                with suppress(asyncio.InvalidStateError):
                    done.set_result(None)
            self._polled_for.clear()

    def _look(self, tick: bool) -> bool:
        """Brings the kernel's state up to date. False if there are more events to read."""
        if not self.watcher.ready:
            return self.watcher.drain()
        asked = bool(self._asked)
        self._polled_for = [done for done in self._polled_for + self._asked if not done.done()]
        self._asked.clear()
        began = time.monotonic()
        thorough = asked or began >= self._next_thorough
        if tick or thorough:
            self.watcher.poll(thorough=thorough)
        drained = self.watcher.drain()
        links_changed = any(name == self.state.links.name for name, _ in self.state.changed)
        if tick or thorough or links_changed:
            self.ports.tend(self.state, self._filled)
            drained = self.watcher.drain()
        if self._filters.changed() or tick or thorough or links_changed:
            self.state.filters.become(self._filters.scan(self.state.links))
        if thorough:
            # With thousands of links it takes long, so it is done less often.
            self._next_thorough = began + max(_THOROUGH_SECONDS, 20 * (time.monotonic() - began))
        return drained

    def _log_warnings(self) -> None:
        current = self.warnings()
        for warning in current:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(current)
