"""Measures what counters, sampling and a capture cost on XDP, as shares of the packet rate.

The table is small, so that no cache miss hides a cost. The differences are small too, so each round
is many short runs of each contender in turn, of which the median counts.
"""

import asyncio
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

from bench import bpf, generated, names, ring
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import Testbed, WrongAnswer, batch_of, require_offloaded
from bench.workload import Workload
from fibmirror.config.options import DEFAULT_SAMPLE_RATE, DEFAULT_TRIE_MIB
from fibmirror.targets.xdp import native, program
from fibmirror.targets.xdp.tallies import Tallies
from fibmirror.targets.xdp.tap import XdpTap
from fibmirror.traffic import filters
from fibmirror.traffic.copies import CapturePlan

_ROUTES = 1000
_TURNS = 9
_PORT = ring.ENTRIES[OURS].port
_UNMATCHED = "tcp port 179"


class _Contender(NamedTuple):
    baseline: str = ""  # a program of baselines.bpf.c, in place of the product's
    sample_rate: int = 0
    filter: str = ""


_BARE, _COUNTING = _Contender("without_bytes"), _Contender("without_copies")
_IDLE, _SAMPLING = _Contender(), _Contender(sample_rate=DEFAULT_SAMPLE_RATE)
_CAPTURING = _Contender(filter=_UNMATCHED)
_CONTENDERS = _BARE, _COUNTING, _IDLE, _SAMPLING, _CAPTURING
# Each row's key, what it measures, and what that is compared with.
_ROWS = (
    (names.COUNTERS, _COUNTING, _BARE),
    (names.IDLE_COPIES, _IDLE, _COUNTING),
    (names.SAMPLING, _SAMPLING, _IDLE),
    (f"with a capture of `{_UNMATCHED}` that matches nothing", _CAPTURING, _IDLE),
)


class _Bench:
    """The controller fills the maps and is stopped, so that it does not put its program back."""

    def __init__(self, bed: Testbed, stack: ExitStack) -> None:
        self._bed = bed
        with bed.router.entered():
            found = program.attached([_PORT], native.OBJECT, DEFAULT_TRIE_MIB << 20)
        assert found
        self._program = stack.enter_context(closing(found))
        self._tap = XdpTap()
        self._tap.open(found, stack)
        self._baselines = stack.enter_context(closing(bpf.opened("baselines", found.maps)))
        for name in program.TRACERS:
            self._baselines.leave_out(name)
        self._baselines.load()
        self._circle = stack.enter_context(ring.rigged(bed, self._forwarded))

    def _forwarded(self) -> int:
        return Tallies(self._program.maps["tallies"]).packets()

    def time(
        self, contender: _Contender, family: TableFamily, targets: bpf.Destinations, packets: int
    ) -> float:
        name = contender.baseline
        fd = self._baselines.program_fd(name) if name else self._program.fd
        ring.put_program(self._bed.router, _PORT, fd)
        capture = CapturePlan(program=filters.compiled(contender.filter))
        asyncio.run(self._tap.watch(contender.sample_rate, capture if contender.filter else None))
        before = self._forwarded()
        rate = self._circle.time(OURS, family, targets, packets)
        sent, sampled = self._forwarded() - before, 0
        while copies := self._tap.take():
            sampled += sum(each.weight for each in copies)
        # After a missed sample, the next one comes much later.
        slack = sent / 4 + 200 * contender.sample_rate
        if abs(sampled - sent) > slack if contender.sample_rate else sampled:
            raise WrongAnswer(f"the copies stand for {sampled:,} of {sent:,} packets")
        return rate


def rows(plan: BenchPlan) -> Iterator[Row]:
    workload = Workload(generated.table(_ROUTES, plan.seed), plan.seed)
    with Testbed() as bed, ExitStack() as stack:
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        router = bed.start_controller(["--stale-after=0"])
        require_offloaded(router, workload.size)
        router.stop_controller()
        bench = _Bench(bed, stack)
        for family in workload.routes:
            targets = bpf.packed(family, workload.destinations(family, _ROUTES))
            yield from _of_family(bench, family, targets, plan)


def _of_family(
    bench: _Bench, family: TableFamily, targets: bpf.Destinations, plan: BenchPlan
) -> Iterator[Row]:
    rates: dict[_Contender, list[float]] = {each: [] for each in _CONTENDERS}
    turns = max(min(_TURNS, plan.packets // 50_000), 1)
    for _ in range(plan.runs):
        taken: dict[_Contender, list[float]] = {each: [] for each in _CONTENDERS}
        for turn in range(turns):
            for each in _CONTENDERS[:: -1 if turn % 2 else 1]:
                taken[each].append(bench.time(each, family, targets, plan.packets // turns))
        for each, found in taken.items():
            rates[each].append(statistics.median(found))
    for what, ours, other in _ROWS:
        key = f"{family.label} {what}"
        samples = {OURS: rates[ours], names.WITHOUT: rates[other]}
        yield Row(f"{family.label} forwarding {what}", "Mpps", True, samples, key=key)
