"""Runs the parts of a benchmark in order, with one loaded testbed for those that can share it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from bench import (
    bpf,
    busy,
    cores,
    dpdk,
    firewall,
    forwarding,
    gateway,
    growth,
    holds,
    insertion,
    latency,
    lookups,
    model,
    names,
    neighbours,
    ring,
    rules,
    srv6,
    watching,
)
from bench.loading import MIB, Loading, structure_bytes
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.testbed import Testbed, batch_of, require_offloaded
from bench.workload import Workload
from guest import image
from rig import bmv2

_LOADING = {"loading": "xdp", "loading-bmv2": "bmv2"}
_IN_THE_RING = {
    "forwarding": forwarding.one_core,
    "latency": latency.rows,
    "cores": forwarding.two_cores,
    "sizes": forwarding.sizes,
}
_ON_ONE_LOAD = {"lookup", "dpdk", *_IN_THE_RING, "firewall"}
ON_THE_TABLE = {*_LOADING, "holds", *_ON_ONE_LOAD, "compression", "busy"}
_APART: dict[str, Callable[[BenchPlan], Iterator[Row]]] = {
    "small": forwarding.small_table,
    "watching": watching.rows,
    "rules": rules.rows,
    "gateway": gateway.rows,
    "srv6": srv6.rows,
    "bmv2": model.rows,
    "tables": growth.by_size,
    "shapes": growth.by_shape,
    "insertion": insertion.rows,
    "neighbours": neighbours.rows,
}


def obstacle(part: str) -> str | None:
    """Why this machine cannot take a part."""
    if part in ("loading-bmv2", "bmv2") and not bmv2.installed():
        return f"{bmv2.PROGRAM} is not on PATH"
    if part == "dpdk" and not dpdk.PROGRAM.exists():
        return "DPDK's peer has not been built; `make dpdk` does that"
    if part == "cores" and len(cores.PAIR) < 2:
        return "it needs an even and an odd core"
    if part == "srv6" and not srv6.is_native():
        return image.obstacle()
    return None


def on_the_table(
    chosen: Collection[str], workload: Workload, plan: BenchPlan, flags: Sequence[str]
) -> Iterator[Row]:
    for rows in (_loading, _holds, _speed, _busy):
        for row in rows(chosen, workload, plan, flags):
            row.workload = workload.describe()
            # The goals are set for 16 nexthops.
            yield replace(row, part=names.OWN_NEXTHOPS, key="") if workload.own_hops else row


def apart(chosen: Collection[str], plan: BenchPlan) -> Iterator[Row]:
    for part, rows in _APART.items():
        if part in chosen:
            yield from _of(part, rows(plan))


def _loading(
    chosen: Collection[str], workload: Workload, plan: BenchPlan, flags: Sequence[str]
) -> Iterator[Row]:
    if targets := {part: target for part, target in _LOADING.items() if part in chosen}:
        loading = Loading(workload, list(targets.values()), flags)
        for _ in range(plan.runs):
            loading.measure()
        for part, target in targets.items():
            yield from _of(part, loading.rows(target))


def _holds(
    chosen: Collection[str], workload: Workload, plan: BenchPlan, flags: Sequence[str]
) -> Iterator[Row]:
    if "holds" in chosen:
        yield from _of("holds", holds.rows(workload, plan, flags))


def _speed(
    chosen: Collection[str], workload: Workload, plan: BenchPlan, flags: Sequence[str]
) -> Iterator[Row]:
    in_the_ring = {part: rows for part, rows in _IN_THE_RING.items() if part in chosen}
    if _ON_ONE_LOAD.isdisjoint(chosen):
        return
    routed = {each: workload.destinations(each, plan.destinations) for each in workload.routes}
    destinations = {family: bpf.packed(family, listed) for family, listed in routed.items()}
    with Testbed(hops=workload.hops, queues=2 if "cores" in chosen else 1) as bed:
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        router = bed.start_controller(flags)
        require_offloaded(router, workload.size)
        structures = structure_bytes(router)
        if "lookup" in chosen:
            with lookups.prepared(router, workload) as bench:
                for family, targets in destinations.items():
                    yield from _of("lookup", bench.compare(family, targets, plan.runs))
            size = {OURS: [structures / MIB]}
            title = f"{names.STRUCTURES} after a cold start"
            yield Row(title, "MiB", samples=size, key=names.STRUCTURES, part="lookup")
        if "dpdk" in chosen:
            with lookups.prepared(router) as bench:
                beside = dpdk.rows(bench, structures, workload, destinations, plan.runs)
                yield from _of("dpdk", beside)
        if in_the_ring or "firewall" in chosen:
            with ring.prepared(bed, router) as circle:
                for part, rows in in_the_ring.items():
                    for family, targets in destinations.items():
                        yield from _of(part, rows(circle, family, targets, plan))
                if "firewall" in chosen:
                    yield from _of("firewall", firewall.rows(circle, router, routed, plan))
        router.stop_controller()
        bed.empty()


def _busy(
    chosen: Collection[str], workload: Workload, plan: BenchPlan, flags: Sequence[str]
) -> Iterator[Row]:
    if "busy" in chosen:
        yield from _of("busy", busy.rows(workload, plan))


def _of(part: str, rows: Iterable[Row]) -> Iterator[Row]:
    return (replace(row, part=part) for row in rows)
