"""Measures latency through the router, with one packet in flight so that none waits in a queue.

The reflector times each lap. A lap includes both veths, which the blind forwarder shows alone.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bench import bpf, ring, slices
from bench.plan import BenchPlan
from bench.results import Row
from bench.ring import Circuit, Ring
from bench.table import TableFamily

PERCENTILES = {"median": 50, "99th percentile": 99}
_MOST_PACKETS = 10_000


def rows(
    circle: Ring, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    count = slices.count(plan.packets)
    packets = min(plan.packets // count, _MOST_PACKETS)
    turns = {name: partial(laps, circle, name, family, targets, packets) for name in ring.ENTRIES}
    made = {
        percent: Row(f"{family.label} latency through the router, {name}", "ns")
        for name, percent in PERCENTILES.items()
    }
    circle.reflect("sink0", "reflect_timed")
    try:
        for taken in slices.rounds(turns, plan.runs, count):
            for percent, row in made.items():
                for name, delays in taken.items():
                    row.add(name, float(np.percentile(np.concatenate(delays), percent)))
    finally:
        circle.reflect("sink0", "reflect")
    yield from made.values()


def laps(
    circle: Ring, contender: str, family: TableFamily, targets: bpf.Destinations, packets: int
) -> NDArray[np.uint32]:
    """The nanoseconds of each lap, behind `reflect_timed`."""
    circle.circulate(Circuit(contender, ring.seed_of(family), in_flight=1), targets, packets)
    return circle.delays(packets)
