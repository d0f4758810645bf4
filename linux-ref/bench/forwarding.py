"""Measures forwarding on one core and on two, with frames of each size, and by a small table."""

from collections.abc import Iterator
from functools import partial

from bench import bpf, cores, frames, generated, names, ring
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.ring import Circuit, Ring
from bench.table import TableFamily
from bench.testbed import Testbed, batch_of, require_offloaded
from bench.workload import Workload

SMALL_TABLE = 1000


def one_core(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    key = f"{family.label} forwarding"
    title = f"{key} on one core, {len(ring.seed_of(family))}-byte frames"
    row = Row(title, "Mpps", higher_is_better=True, key=key)
    turns = {name: partial(circle.time, name, family, targets) for name in ring.ENTRIES}
    circle.compare(row, turns, plan.runs, plan.packets)
    yield row


def small_table(plan: BenchPlan) -> Iterator[Row]:
    """The table fits in the caches, so what shows is each forwarder's fixed cost."""
    workload = Workload(generated.table(SMALL_TABLE, plan.seed), plan.seed)
    with Testbed() as bed:
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        router = bed.start_controller()
        require_offloaded(router, workload.size)
        with ring.prepared(bed, router) as circle:
            for family in workload.routes:
                many = bpf.packed(family, workload.destinations(family, plan.sweep_destinations))
                for flows, targets in ((names.ONE_FLOW, many[:1]), (names.MANY_FLOWS, many)):
                    (row,) = one_core(circle, family, targets, plan)
                    row.key = f"{family.label} {flows}"
                    row.title = f"{family.label} forwarding of {flows}"
                    row.workload = workload.describe()
                    yield row


def two_cores(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    """The rig's limit shows how well the machine itself scales."""
    key = f"{family.label} on two cores"
    row = Row(f"{family.label} forwarding of many flows on two cores", "Mpps", True, key=key)
    rings = {
        OURS: (OURS, cores.PAIR),
        names.ONE_CORE: (OURS, cores.PAIR[-1:]),
        names.BLIND: (names.BLIND, cores.PAIR),
        f"{names.BLIND} on one core": (names.BLIND, cores.PAIR[-1:]),
    }
    turns = {
        name: partial(circle.circulate_on, on, Circuit(contender, ring.seed_of(family)), targets)
        for name, (contender, on) in rings.items()
    }
    circle.reflect("sink0", "reflect_by_core")
    try:
        circle.compare(row, turns, plan.runs, plan.packets)
    finally:
        circle.reflect("sink0", "reflect")
    yield row


def sizes(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    seeds = {len(seed): seed for seed in (ring.seed_of(family, n) for n in plan.frame_sizes)}
    for flows, chosen in (("one flow", targets[:1]), ("many flows", targets)):
        for length, seed in seeds.items():
            row = Row(f"{family.label} forwarding of {flows} on one core", "Mpps", True)
            row.axis, row.point = "bytes with the FCS", length + frames.FCS_BYTES
            turns = {
                name: partial(circle.circulate, Circuit(name, seed), chosen)
                for name in (OURS, names.KERNEL)
            }
            circle.compare(row, turns, plan.runs, plan.sweep_packets)
            yield row
