"""Sets DPDK's `rte_fib` and `rte_fib6` beside our lookup, on the same routes and addresses.

DPDK gets its best: the narrowest entries that hold the table, huge pages where the machine gives
them, and in batches the faster of its scalar and vector code. dpdk.c is the other end.
"""

import errno
import os
import statistics
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from bench import bpf, cores, loading, lookups, results
from bench.loading import MIB
from bench.lookups import Answered, Lookups, LookupSpan
from bench.results import OURS, Row
from bench.table import Prefix, TableFamily
from bench.workload import Workload
from fibmirror.mininet.namespace import stop

PROGRAM = results.PROJECT / "build/dpdk/peer"
BATCH = 64
BATCHED, SINGLY = f"DPDK, in batches of {BATCH}", "DPDK, singly"
BOTH = "DPDK's rte_fib and rte_fib6"

_EAL_FLAGS = (
    *("--no-huge", "--no-pci", "--no-shconf", "--no-telemetry", "-m", "32", "--iova-mode=va"),
    *("--force-max-simd-bitwidth=512", "--log-level=error"),
)
# As in dpdk.c.
_TABLE, _REQUEST, _ROUTE = struct.Struct("=7I"), struct.Struct("=5I"), struct.Struct("=16sII")
_HUGE_PAGE = 2 * MIB
_FIRST_BITS, _GROUP_BITS = 24, 8
_ENTRY_BYTES = {TableFamily.IPV4: (1, 2, 4), TableFamily.IPV6: (2, 4)}
# DPDK wants some while it adds a route.
_SPARE_GROUPS = 64
_RIB_BYTES_A_ROUTE = 1024
_TRIALS = 5


class FibSize(NamedTuple):
    entry_bytes: int
    groups: int
    # rte_fib6 reserves groups for each route as if it shared none, and then uses fewer.
    reserved: int

    @property
    def bytes(self) -> int:
        """What lookups read. DPDK's RIB, which only updates read, is left out as our ledger is."""
        return self.entry_bytes * ((1 << _FIRST_BITS) + (self.groups << _GROUP_BITS))


def sizes_for(family: TableFamily, routes: Mapping[Prefix, int]) -> list[FibSize]:
    """Those that may hold the table, narrowest first."""
    # There is a group below each prefix of 24, 32, 40... bits that has a longer route inside.
    inside = [
        [network >> family.bits - depth for network, length in routes if length > depth]
        for depth in range(_FIRST_BITS, family.bits, _GROUP_BITS)
    ]
    groups, unshared = sum(len(set(each)) for each in inside), sum(map(len, inside))
    # An entry holds a hop or a group's number, and a bit that tells which.
    limits = {width: (1 << 8 * width - 1) - 1 for width in _ENTRY_BYTES[family]}
    return [
        FibSize(width, groups, min(unshared + _SPARE_GROUPS, limit))
        for width, limit in limits.items()
        if max(max(routes.values()), groups) < limit
    ]


class DpdkPeer:
    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._process, self._errors = process, errors
        self._requests, self._replies = process.stdin, process.stdout

    def load(
        self,
        family: TableFamily,
        routes: Mapping[Prefix, int],
        targets: bpf.Destinations,
        size: FibSize,
    ) -> None:
        self.size, room = size, size._replace(groups=size.reserved)
        pages = (room.bytes + _RIB_BYTES_A_ROUTE * len(routes)) // _HUGE_PAGE + 8
        octets = family.bits // 8
        counts = octets, len(routes), len(targets)
        shift, no_route = size.entry_bytes.bit_length() - 1, max(routes.values()) + 1
        self._send(
            _TABLE.pack(*counts, shift, room.groups, no_route, pages),
            *(_ROUTE.pack(family.pack(start), bits, hop) for (start, bits), hop in routes.items()),
            targets["address"].astype(f"S{octets}").tobytes(),
        )
        if not (version := self._replies.readline()):
            raise self._failure()
        self.version = version.decode().strip()
        summary = Path(f"/proc/{self._process.pid}/smaps_rollup")
        huge = loading.proc_bytes(summary, "AnonHugePages|Private_Hugetlb")
        self.huge_share = min(huge / (pages * _HUGE_PAGE), 1)

    def look_up(self, span: LookupSpan, batch: int = 1, vector: bool = False) -> Answered:
        self._send(_REQUEST.pack(span.first, span.size, span.warm_up, batch, vector))
        wanted = 8 * (1 + span.size)
        with cores.pinned(cores.OTHERS):
            reply = self._replies.read(wanted)
        if len(reply) < wanted:
            raise self._failure()
        words = np.frombuffer(reply, np.uint64)
        return Answered(int(words[0]) / span.size, words[1:].astype(np.uint32))

    def prefers_vectors(self, count: int) -> bool:
        costs: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(_TRIALS):
            for vector, found in costs.items():
                found.append(self.look_up(LookupSpan(0, count, 0), BATCH, vector).nanoseconds)
        return statistics.median(costs[True]) < statistics.median(costs[False])

    def _send(self, *parts: bytes) -> None:
        try:
            self._requests.write(b"".join(parts))
            self._requests.flush()
        except BrokenPipeError:
            raise self._failure() from None

    def _failure(self) -> RuntimeError:
        status = self._process.wait()
        self._errors.seek(0)
        said = "; ".join(self._errors.read().decode(errors="replace").splitlines()[-3:])
        return RuntimeError(f"DPDK ended with status {status}: {said}")


@contextmanager
def loaded(
    family: TableFamily, routes: Mapping[Prefix, int], targets: bpf.Destinations
) -> Iterator[DpdkPeer]:
    """With the narrowest entries in which DPDK finds room."""
    sizes = sizes_for(family, routes)
    for size in sizes:
        with _started() as peer:
            try:
                peer.load(family, routes, targets, size)
            except RuntimeError as error:
                if size == sizes[-1] or os.strerror(errno.ENOSPC) not in str(error):
                    raise
            else:
                yield peer
                return


@contextmanager
def _started() -> Iterator[DpdkPeer]:
    command = [str(PROGRAM), *_EAL_FLAGS, f"--lcores=0@{max(cores.MEASURED)}"]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            # Otherwise EAL makes a folder in /var/run.
            env=os.environ | {"RUNTIME_DIRECTORY": scratch},
        )
        try:
            yield DpdkPeer(process, errors)
        finally:
            stop(process)
            with suppress(BrokenPipeError):
                process.communicate()


def rows(
    ours: Lookups,
    our_bytes: int,
    workload: Workload,
    destinations: Mapping[TableFamily, bpf.Destinations],
    runs: int,
) -> Iterator[Row]:
    memory = Row("Memory of the lookup structures, beside DPDK's", "MiB")
    theirs = 0
    for family, targets in destinations.items():
        with loaded(family, workload.routes[family], targets) as peer:
            yield _of_family(ours, peer, family, targets, runs)
        theirs += peer.size.bytes
        memory.notes.append(
            f"For {family.label}, DPDK has {peer.size.bytes / MIB:,.1f} MiB, "
            f"in entries of {8 * peer.size.entry_bytes} bits."
        )
    memory.samples = {OURS: [our_bytes / MIB], BOTH: [theirs / MIB]}
    yield memory


def _of_family(
    ours: Lookups, peer: DpdkPeer, family: TableFamily, targets: bpf.Destinations, runs: int
) -> Row:
    vector = peer.prefers_vectors(len(targets))
    contenders = ours.contenders(family, targets, (OURS, lookups.EMPTY))
    contenders[SINGLY] = peer.look_up
    contenders[BATCHED] = partial(peer.look_up, batch=BATCH, vector=vector)
    row = Row(f"{family.label} lookup beside DPDK's, ours singly and net of {lookups.EMPTY}", "ns")
    for costs in lookups.rounds(contenders, targets, runs):
        costs[OURS] -= costs.pop(lookups.EMPTY)
        for name, cost in costs.items():
            row.add(name, cost)
    row.notes.append(
        f"For {family.label}, {peer.version} had {peer.huge_share:.0%} of its heap in huge pages, "
        f"and ran batches with its {'default' if vector else 'scalar'} code. "
        "BPF maps have no huge pages."
    )
    return row
