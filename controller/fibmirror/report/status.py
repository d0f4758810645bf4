"""The controller's state, as `status` shows it."""

import asyncio
from collections import Counter
from dataclasses import asdict
from typing import Any

from fibmirror.errors import TargetError
from fibmirror.mirror.loop import Mirror
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import TABLES
from fibmirror.report import shortage
from fibmirror.sync.target import TrafficCounts
from fibmirror.translate import bypass, counts

_PATIENCE_SECONDS = 0.04


async def counters(mirror: Mirror) -> dict[str, Any]:
    counts = await mirror.device.counters()
    stopped = {reason: count for reason, count in counts.items() if reason and count}
    mirror.last_counters = {
        "forwarded": counts[Reason.FORWARDED],
        "punted": {reason.label: count for reason, count in stopped.items() if not reason.drops},
        "dropped": {reason.label: count for reason, count in stopped.items() if reason.drops},
    }
    return mirror.last_counters


async def _prompt_counters(mirror: Mirror) -> dict[str, Any] | None:
    """A switch may serve no read until a slow write is done."""
    if mirror.lost:
        return None
    reading = asyncio.create_task(counters(mirror))
    try:
        await asyncio.wait([reading], timeout=_PATIENCE_SECONDS)
        if not reading.done() and mirror.connection.writing.locked() and mirror.last_counters:
            return mirror.last_counters
        return await reading
    except TargetError:
        return None
    finally:
        reading.cancel()


async def traffic(mirror: Mirror) -> TrafficCounts | None:
    try:
        return None if mirror.lost else await mirror.device.traffic()
    except TargetError:
        return None


def tables(mirror: Mirror) -> dict[str, dict[str, int | None]]:
    sync = mirror.sync
    groups = Counter(table for (table, _), _ in mirror.device.groups_left_out())
    return {
        table.name: {
            "used": sync.used[table],
            "capacity": sync.planner.capacity(table),
            "left_out": sync.planner.left_out(table) + groups[table],
        }
        for table in TABLES
    }


async def status(mirror: Mirror) -> dict[str, Any]:
    packets = await _prompt_counters(mirror)
    routes, guard = counts.take(mirror.fib.graph), mirror.guard
    short = shortage.count(mirror.fib.graph, mirror.sync.planner, mirror.device.groups_left_out())
    if left_out := min(short + mirror.device.routes_left_out(), routes.offloaded):
        routes.offloaded -= left_out
        routes.punted[Reason.TABLE_FULL] += left_out
    return {
        "target": mirror.device.name,
        "in_sync": not mirror.waiting_for,
        "waiting_for": mirror.waiting_for or None,
        "sync_lag": mirror.sync_lag,
        "backlog": sum(len(table.backlog) for table in mirror.fib.tables.values()),
        "routes": {
            "total": routes.offloaded + routes.punted.total(),
            "offloaded": routes.offloaded,
            "punted": routes.punted.total(),
            "local": routes.local,
            "punted_by_reason": {reason.label: count for reason, count in routes.punted.items()},
        },
        "ports": mirror.ports.describe(mirror.state),
        "packets": packets,
        "tables": tables(mirror),
        "memory": mirror.device.health().memory,
        "writes": mirror.sync.writes,
        "resyncs": mirror.watcher.resyncs,
        "faults": asdict(mirror.stats),
        "guard": {"closed": guard.closed, "closures": guard.closures} if guard else None,
        "bypassed": bypass.bypassed(mirror.state, mirror.fib.graph.config),
        "warnings": mirror.warnings(),
    }
