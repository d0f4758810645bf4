"""Measures forwarding by the table: on one core, on two, and with frames of each size."""

from collections.abc import Iterator

from bench import bpf, cores, frames, names, ring
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.ring import Circuit, Ring
from bench.table import TableFamily


def one_core(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    key = f"{family.label} forwarding"
    title = f"{key} on one core, {len(ring.seed_of(family))}-byte frames"
    row = Row(title, "Mpps", higher_is_better=True, key=key)
    for _ in range(plan.runs):
        for contender in ring.ENTRIES:
            circle.record(row, contender, circle.time(contender, family, targets, plan.packets))
    yield row


def two_cores(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    """The rig's limit shows how well the machine itself scales."""
    key = f"{family.label} on two cores"
    row = Row(f"{family.label} forwarding of many flows on two cores", "Mpps", True, key=key)
    turns = {
        OURS: (OURS, cores.PAIR),
        names.ONE_CORE: (OURS, cores.PAIR[-1:]),
        names.BLIND: (names.BLIND, cores.PAIR),
        f"{names.BLIND} on one core": (names.BLIND, cores.PAIR[-1:]),
    }
    circle.reflect("sink0", "reflect_by_core")
    try:
        for _ in range(plan.runs):
            for name, (contender, chosen) in turns.items():
                circuit = Circuit(contender, ring.seed_of(family))
                circle.record(
                    row, name, circle.circulate_on(chosen, circuit, targets, plan.packets)
                )
    finally:
        circle.reflect("sink0", "reflect")
    yield row


def sizes(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    seeds = {len(seed): seed for seed in (ring.seed_of(family, n) for n in plan.frame_sizes)}
    # Each run starts at the head of the list, so a short run must not be given the same one.
    shares = [targets[number :: plan.runs] for number in range(min(plan.runs, len(targets)))]
    for flows, count in (("one flow", 1), ("many flows", len(targets))):
        for length, seed in seeds.items():
            row = Row(f"{family.label} forwarding of {flows} on one core", "Mpps", True)
            row.axis, row.point = "bytes with the FCS", length + frames.FCS_BYTES
            for share in shares:
                for name in (OURS, names.KERNEL):
                    rate = circle.circulate(Circuit(name, seed), share[:count], plan.sweep_packets)
                    circle.record(row, name, rate)
            yield row
