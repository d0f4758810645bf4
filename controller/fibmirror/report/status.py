"""The controller's state, as `status` shows it."""

from dataclasses import asdict
from typing import Any

from fibmirror.errors import TargetError
from fibmirror.fib import census
from fibmirror.fib.choice import Choice
from fibmirror.fib.srv6.policies import Policy
from fibmirror.mirror import Mirror
from fibmirror.pipeline.actions import UseNexthop
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import POLICIES, TABLES, Layer
from fibmirror.targets.base import Traffic


async def counters(mirror: Mirror) -> dict[str, Any]:
    counts = await mirror.device.counters()
    stopped = {reason: count for reason, count in counts.items() if reason and count}
    return {
        "forwarded": counts[Reason.FORWARDED],
        "punted": {reason.label: count for reason, count in stopped.items() if not reason.drops},
        "dropped": {reason.label: count for reason, count in stopped.items() if reason.drops},
    }


async def traffic(mirror: Mirror) -> Traffic | None:
    try:
        return None if mirror.lost else await mirror.device.traffic()
    except TargetError:
        return None


def tables(mirror: Mirror) -> dict[str, dict[str, int | None]]:
    sync = mirror.sync
    return {
        table.name: {
            "used": sync.used[table],
            "capacity": sync.room.capacity(table),
            "left_out": sync.room.left_out(table),
        }
        for table in TABLES
    }


def _routes_left_out(mirror: Mirror) -> int:
    """With those that are installed, and punt because an adjacency or a policy is not."""
    room = mirror.sync.room
    count = sum(room.left_out(table) for table in TABLES if table.layer is Layer.ROUTE)
    stopped = room.stopped_nexthops()
    graph = mirror.fib.graph
    for _, policy in graph.instances(Policy) if room.left_out(POLICIES) else ():
        stopped |= {at[1] for at, key in policy.built.entries if room.is_left_out(at, key)}
    for choice, node in graph.instances(Choice) if stopped else ():
        if isinstance(node.value, UseNexthop) and node.value.nexthop in stopped:
            count += node.users * len(choice.routes.routes)
    return count + mirror.device.routes_left_out()


async def status(mirror: Mirror) -> dict[str, Any]:
    try:
        packets = None if mirror.lost else await counters(mirror)
    except TargetError:
        packets = None
    routes = census.take(mirror.fib.graph)
    if left_out := min(_routes_left_out(mirror), routes.offloaded):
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
        "faults": asdict(mirror.figures),
        "warnings": mirror.warnings(),
    }
