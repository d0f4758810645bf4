"""Answers the API's questions and commands from the parts of the loop."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from fibmirror.errors import TargetError
from fibmirror.kernel.nftables import RuleId
from fibmirror.mirror import verify
from fibmirror.mirror.interface import Comparison
from fibmirror.mirror.loop import Mirror
from fibmirror.mirror.monitor import TrafficMonitor
from fibmirror.mirror.punts import PuntWatch
from fibmirror.mirror.settings import LiveSettings
from fibmirror.mirror.snapshot import FibView, GuardStatus, Snapshot, SyncStatus, TablesView
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.target import Ports
from fibmirror.traffic.tally import Traffic

_COUNTERS_TIMEOUT_SECONDS = 0.04


class MirrorService:
    """Implements `interface.Controller`."""

    def __init__(
        self,
        mirror: Mirror,
        watcher: Watcher,
        ports: Ports,
        settings: LiveSettings,
        monitor: TrafficMonitor,
    ) -> None:
        self.monitor = monitor
        self.settings = settings
        self._mirror = mirror
        self._watcher = watcher
        self._ports = ports
        self._device = mirror.writer.sync.device
        self._connection = mirror.writer.connection
        self._last_counters: Mapping[Reason, int] | None = None
        self.punts = PuntWatch(mirror.writer)
        self.warning_sources: list[Callable[[], list[str]]] = [settings.warnings, monitor.warnings]

    def snapshot(self) -> Snapshot:
        mirror, device, state = self._mirror, self._device, self._watcher.state
        sync, guard = mirror.writer.sync, mirror.guard.client
        return Snapshot(
            target=device.name,
            sync=self.sync_status(),
            kernel=state,
            fib=FibView(mirror.writer.fib),
            tables=TablesView(
                installed=MappingProxyType(sync.installed),
                used=sync.used.copy(),
                planner=sync.planner,
                compression=sync.compression,
                routes_left_out=device.routes_left_out(),
                is_route_left_out=device.is_route_left_out,
                entries_left_out=device.entries_left_out(),
            ),
            ports=self._ports.describe(state),
            memory=device.health().memory,
            writes=sync.writes,
            resyncs=self._watcher.resyncs,
            stats=replace(mirror.stats),
            guard=GuardStatus(guard.closed, guard.closures) if guard else None,
            warnings=[
                *mirror.warnings.current(),
                *(warning for source in self.warning_sources for warning in source()),
            ],
            punts=self.punts.history.status(),
        )

    def sync_status(self) -> SyncStatus:
        convergence, writer = self._mirror.convergence, self._mirror.writer
        return SyncStatus(
            waiting_for=convergence.waiting_for,
            lag=convergence.lag,
            backlog=writer.backlog,
            filled=writer.filled.is_set(),
            connected=not self._connection.lost,
        )

    async def wait(self, timeout: float) -> None:
        await self._mirror.waiters.wait(timeout)

    async def verify(self) -> Comparison:
        return await verify.verify(self._watcher, self._mirror.writer, self._mirror.waiters)

    def set_carrier(self, port: str, up: bool) -> bool:
        was_up = self._watcher.state.is_live(port)
        self._ports.set_carrier(port, up)
        return was_up != up

    async def counters(self) -> Mapping[Reason, int]:
        self._last_counters = await self._device.counters()
        return self._last_counters

    async def recent_counters(self) -> Mapping[Reason, int] | None:
        if self._connection.lost:
            return None
        reading = asyncio.create_task(self.counters())
        try:
            await asyncio.wait([reading], timeout=_COUNTERS_TIMEOUT_SECONDS)
            # A switch may serve no read until a slow write is done.
            if not reading.done() and self._connection.write_lock.locked() and self._last_counters:
                return self._last_counters
            await self.punts.catch_up(counts := await reading)
            return counts
        except TargetError:
            return None
        finally:
            reading.cancel()

    async def firewall_hits(self) -> Mapping[RuleId, int] | None:
        return await self._mirror.hits.collect()

    async def traffic(self) -> Traffic | None:
        return await self._mirror.totals.collect()
