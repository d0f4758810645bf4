"""Builds the answers to `status`, `counters` and `table list`."""

from collections import Counter
from collections.abc import Mapping

from fibmirror.mirror.snapshot import Snapshot
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import TABLES
from fibmirror.report import alerts, hashing, shapes, shortage


def counters(counts: Mapping[Reason, int]) -> shapes.Counters:
    stopped = {reason: count for reason, count in counts.items() if reason and count}
    return {
        "forwarded": counts[Reason.FORWARDED],
        "punted": {reason.label: count for reason, count in stopped.items() if not reason.drops},
        "dropped": {reason.label: count for reason, count in stopped.items() if reason.drops},
    }


def tables(snapshot: Snapshot) -> dict[str, shapes.TableUse]:
    device = snapshot.tables
    written = Counter(table for (table, _), _ in device.entries_left_out)
    uses: dict[str, shapes.TableUse] = {
        table.name: {
            "used": device.used[table],
            "capacity": device.planner.capacity(table),
            "left_out": device.planner.left_out(table) + written[table],
        }
        for table in TABLES
    }
    for table in TABLES:
        if device.compression and (routes := device.compression.routes(table)):
            uses[table.name]["uncompressed"] = routes
    return uses


def _routes(snapshot: Snapshot) -> shapes.RouteCounts:
    routes = snapshot.fib.route_counts()
    left_out = shortage.count(snapshot) + snapshot.tables.routes_left_out
    if left_out := min(left_out, routes.offloaded):
        routes.offloaded -= left_out
        routes.punted[Reason.TABLE_FULL] += left_out
    return {
        "total": routes.offloaded + routes.punted.total(),
        "offloaded": routes.offloaded,
        "punted": routes.punted.total(),
        "local": routes.local,
        "punted_by_reason": {reason.label: count for reason, count in routes.punted.items()},
    }


def status(snapshot: Snapshot, counts: Mapping[Reason, int] | None) -> shapes.Status:
    sync, guard = snapshot.sync, snapshot.guard
    return {
        "target": snapshot.target,
        "in_sync": not sync.waiting_for,
        "waiting_for": sync.waiting_for or None,
        "sync_lag": sync.lag,
        "backlog": sync.backlog,
        "routes": _routes(snapshot),
        "ports": list(snapshot.ports),
        "packets": None if counts is None else counters(counts),
        "tables": tables(snapshot),
        "memory": dict(snapshot.memory),
        "writes": snapshot.writes,
        "resyncs": snapshot.resyncs,
        "faults": snapshot.stats,
        "guard": {"closed": guard.closed, "closures": guard.closures} if guard else None,
        "multipath_hash": hashing.multipath_hash(snapshot),
        "bypassed": snapshot.fib.bypassed_filters(),
        "warnings": list(snapshot.warnings),
        "alerts": alerts.alerts(snapshot),
    }
