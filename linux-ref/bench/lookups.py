"""Times one route lookup in the controller's trie, the kernel's FIB and BPF's LPM trie."""

import mmap
import socket
import statistics
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench import bpf, cores, names, slices
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import WrongAnswer
from bench.workload import Workload
from fibmirror.targets.xdp import libbpf
from fibmirror.targets.xdp.native import lib
from rig.router import RigRouter

EMPTY = "the empty program"
PROGRAMS = {
    OURS: "by_fibmirror",
    names.FIB_LOOKUP: "by_fib",
    "BPF's LPM trie": "by_lpm",
    EMPTY: "by_nothing",
}
# As in lookup.bpf.c.
FIELDS = ("root", "ifindex", "first", "last", "started", "ended")
NO_ANSWER = 0xFFFFFFFF
_LOOKUPS_IN_A_SLICE = 50_000


class LookupSpan(NamedTuple):
    """Destinations that are timed. The `warm_up` before them, round the list's end, are not."""

    first: int
    size: int
    warm_up: int


class Answered(NamedTuple):
    nanoseconds: float  # for each lookup
    hops: NDArray[np.uint32]


LookUp = Callable[[LookupSpan], Answered]


class Lookups:
    def __init__(
        self, router: RigRouter, trie_fd: int, programs: libbpf.Object, state: bpf.Globals
    ) -> None:
        self._namespace = router.namespace
        self._trie_fd = trie_fd
        self._programs = programs
        self._state = state

    def fill_lpm_tries(self, workload: Workload) -> None:
        for family, routes in workload.routes.items():
            fd = self._programs.map_fd(f"lpm_{family.name.lower()}")
            for (network, length), hop in routes.items():
                key = struct.pack("=I", length) + family.pack(network)
                libbpf.update(fd, key, struct.pack("=I", hop))

    def compare(
        self,
        family: TableFamily,
        destinations: bpf.Destinations,
        runs: int,
        contenders: Sequence[str] = tuple(PROGRAMS),
    ) -> list[Row]:
        gross = Row(f"{family.label} lookup", "ns")
        net = Row(f"{gross.title}, net of the empty program", "ns", key=gross.title)
        for costs in rounds(self.contenders(family, destinations, contenders), destinations, runs):
            for name, cost in costs.items():
                gross.add(name, cost)
                if name != EMPTY:
                    net.add(name, cost - costs[EMPTY])
        return [gross, net]

    def time(self, contender: str, family: TableFamily, destinations: bpf.Destinations) -> float:
        """Nanoseconds a lookup, once every answer has been found right."""
        (costs,) = rounds(self.contenders(family, destinations, [contender]), destinations, 1)
        return costs[contender]

    def contenders(
        self, family: TableFamily, destinations: bpf.Destinations, chosen: Sequence[str]
    ) -> dict[str, LookUp]:
        return {name: partial(self._look_up, name, family, destinations) for name in chosen}

    def _look_up(
        self, contender: str, family: TableFamily, destinations: bpf.Destinations, span: LookupSpan
    ) -> Answered:
        state = self._state
        state.reset(destinations, span.first - span.warm_up)
        state.set_hops(span.first, span.size, NO_ANSWER)
        state["first"], state["last"] = span.first, (span.first + span.size) % len(destinations)
        state["root"] = self._main_root(family)
        program = self._programs.program_fd(f"{PROGRAMS[contender]}_{family.name.lower()}")
        with self._namespace.entered(), cores.pinned(cores.MEASURED):
            state["ifindex"] = socket.if_nametoindex("in0")
            bpf.repeat(program, span.warm_up + span.size)
        spent = state["ended"] - state["started"]
        return Answered(spent / span.size, state.hops(span.first, span.size))

    def _main_root(self, family: TableFamily) -> int:
        """The controller picks the main table's id. It is the only one with routes here."""
        first = int(getattr(lib, f"MAIN_{family.name}_ROUTES"))
        with mmap.mmap(self._trie_fd, 8 * lib.DIRECTORY_WORDS) as directory:
            roots = np.frombuffer(directory[:], np.uint64, lib.TABLE_IDS, 8 * first)
        (table_id,) = np.flatnonzero(roots)
        return first + int(table_id)


def rounds(
    contenders: Mapping[str, LookUp], destinations: bpf.Destinations, runs: int
) -> Iterator[dict[str, float]]:
    """Nanoseconds a lookup. In a round each contender answers for every destination, rightly."""
    total = len(destinations)
    count = max(total // _LOOKUPS_IN_A_SLICE, 1)
    edges = [total * number // count for number in range(count + 1)]
    turns = {name: _turn(look_up, edges) for name, look_up in contenders.items()}
    for taken in slices.rounds(turns, runs, count):
        for name, found in taken.items():
            if name != EMPTY:
                _check(name, np.concatenate([each.hops for each in found]), destinations["hop"])
        yield {
            name: statistics.median(each.nanoseconds for each in found)
            for name, found in taken.items()
        }


def _turn(look_up: LookUp, edges: Sequence[int]) -> Callable[[], Answered]:
    """Looks up the next slice, after a warm-up that never meets the slice's own destinations."""
    spans, warm_up = cycle(pairwise(edges)), _LOOKUPS_IN_A_SLICE

    def turn() -> Answered:
        nonlocal warm_up
        first, end = next(spans)
        found = look_up(LookupSpan(first, end - first, min(warm_up, edges[-1] - (end - first))))
        warm_up = int(1e9 * slices.SECONDS / found.nanoseconds)
        return found

    return turn


def _check(contender: str, answers: NDArray[np.uint32], right: NDArray[np.uint32]) -> None:
    if contender == OURS:
        # The trie answers with the controller's own ids, which must stand for one hop each.
        pairs = np.unique(answers.astype(np.uint64) << np.uint64(32) | right)
        one_to_one = len(pairs) == len(np.unique(answers)) == len(np.unique(right))
        correct = one_to_one and NO_ANSWER not in answers
    else:
        correct = np.array_equal(answers, right)
    if not correct:
        raise WrongAnswer(f"some answers of {contender} are not the longest match's hop")


@contextmanager
def prepared(router: RigRouter, workload: Workload | None = None) -> Iterator[Lookups]:
    """Without the workload, BPF's LPM tries stay empty."""
    assert router.controller
    with (
        bpf.map_of(router.controller.pid, "trie") as trie_fd,
        bpf.loaded("lookup", FIELDS, {"trie": trie_fd}) as (programs, (state,)),
    ):
        lookups = Lookups(router, trie_fd, programs, state)
        if workload:
            lookups.fill_lpm_tries(workload)
        yield lookups
