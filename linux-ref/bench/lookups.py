"""Times one route lookup in the controller's trie, the kernel's FIB and BPF's LPM trie."""

import mmap
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bench import bpf, cores, names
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
FIELDS = ("root", "ifindex", "started", "ended")
NO_ANSWER = 0xFFFFFFFF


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
        for _ in range(runs):
            costs = {name: self.time(name, family, destinations) for name in contenders}
            for name, cost in costs.items():
                gross.add(name, cost)
                if name != EMPTY:
                    net.add(name, cost - costs[EMPTY])
        return [gross, net]

    def time(self, contender: str, family: TableFamily, destinations: bpf.Destinations) -> float:
        """Nanoseconds a lookup, once every answer has been found right."""
        questions = destinations.copy()
        questions["hop"] = NO_ANSWER
        state = self._state
        state.reset(questions)
        state["root"] = self._main_root(family)
        program = self._programs.program_fd(f"{PROGRAMS[contender]}_{family.name.lower()}")
        with self._namespace.entered(), cores.pinned(cores.MEASURED):
            state["ifindex"] = socket.if_nametoindex("in0")
            bpf.repeat(program, len(questions))
        if contender != EMPTY:
            self._check(contender, destinations)
        return (state["ended"] - state["started"]) / len(questions)

    def _check(self, contender: str, destinations: bpf.Destinations) -> None:
        answers, right = self._state.hops(), destinations["hop"]
        if contender == OURS:
            # The trie answers with the controller's own ids, which must stand for one hop each.
            pairs = np.unique(answers.astype(np.uint64) << np.uint64(32) | right)
            one_to_one = len(pairs) == len(np.unique(answers)) == len(np.unique(right))
            correct = one_to_one and NO_ANSWER not in answers
        else:
            correct = np.array_equal(answers, right)
        if not correct:
            raise WrongAnswer(f"some answers of {contender} are not the longest match's hop")

    def _main_root(self, family: TableFamily) -> int:
        """The controller picks the main table's id. It is the only one with routes here."""
        first = int(getattr(lib, f"MAIN_{family.name}_ROUTES"))
        with mmap.mmap(self._trie_fd, 8 * lib.DIRECTORY_WORDS) as directory:
            roots = np.frombuffer(directory[:], np.uint64, lib.TABLE_IDS, 8 * first)
        (table_id,) = np.flatnonzero(roots)
        return first + int(table_id)


@contextmanager
def prepared(router: RigRouter, workload: Workload | None = None) -> Iterator[Lookups]:
    """Without the workload, BPF's LPM tries stay empty."""
    assert router.controller
    with (
        bpf.map_of(router.controller.pid, "trie") as trie_fd,
        bpf.map_of(router.controller.pid, "flat") as flat_fd,
        bpf.loaded("lookup", FIELDS, {"trie": trie_fd, "flat": flat_fd}) as (programs, (state,)),
    ):
        lookups = Lookups(router, trie_fd, programs, state)
        if workload:
            lookups.fill_lpm_tries(workload)
        yield lookups
