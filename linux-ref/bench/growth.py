"""Measures how time and memory grow with a table's size, and change with its shape.

Each table is loaded once, so only its lookups have several rounds.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

from bench import bpf, generated, loading, lookups, names, shapes
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import PrefixTable
from bench.testbed import Testbed, batch_of, require_offloaded
from bench.workload import Workload
from fibmirror.config.options import DEFAULT_TRIE_MIB

_CONTENDERS = OURS, names.FIB_LOOKUP, lookups.EMPTY
_TRIE_BYTES_A_ROUTE = 256
_LARGEST_TRIE_MIB = 2048


def by_size(plan: BenchPlan) -> Iterator[Row]:
    for size in plan.table_sizes:
        for row in measure(generated.table(size, plan.seed), plan):
            yield replace(row, axis="generated routes", point=size)


def by_shape(plan: BenchPlan) -> Iterator[Row]:
    for table in shapes.tables(plan.shape_routes, plan.seed):
        for row in measure(table, plan):
            # A shape has one family, so both can share a table.
            named = replace(row, title="Lookup", key=names.WORST_SHAPE) if row.unit == "ns" else row
            yield replace(named, axis="shape", point=table.name)


def measure(table: PrefixTable, plan: BenchPlan) -> list[Row]:
    workload = Workload(table, plan.seed)
    size, batch = workload.size, batch_of(workload.routes)
    trie_mib = min(DEFAULT_TRIE_MIB + (size * _TRIE_BYTES_A_ROUTE >> 20), _LARGEST_TRIE_MIB)
    with Testbed() as bed:
        bed.add_nexthops()
        started = time.monotonic()
        bed.load(batch)
        loaded = time.monotonic()
        router = bed.start_controller([f"--trie-mib={trie_mib}"])
        seconds = {OURS: [time.monotonic() - loaded], names.BATCH: [loaded - started]}
        require_offloaded(router, size)
        assert router.controller
        structures = loading.structure_bytes(router)
        heap = loading.resident_bytes(router.controller.pid, "RssAnon")
        rows = [
            Row(names.COLD_START, "seconds", samples=seconds),
            Row(names.STRUCTURES, "MiB", samples={OURS: [structures / loading.MIB]}),
            Row(
                "The controller's memory, less the BPF maps",
                "MiB",
                samples={OURS: [heap / loading.MIB]},
            ),
        ]
        with lookups.prepared(router) as bench:
            for family in workload.routes:
                targets = bpf.packed(family, workload.destinations(family, plan.sweep_destinations))
                gross, _ = bench.compare(family, targets, plan.runs, _CONTENDERS)
                rows.append(gross)
        router.stop_controller()
        bed.empty()
    return rows
