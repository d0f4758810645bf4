"""Measures the time and memory that loading a table takes, with and without a controller."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from bench import bare_writer, fulltable, names
from bench.results import OURS, Row
from bench.testbed import PATIENCE, Testbed, batch_of, require_offloaded
from bench.workload import Workload
from fibmirror.mininet.namespace import stop
from fibmirror.process.resident import GUARD, PUNT
from rig.router import RigRouter
from rig.waiting import until

MIB = 2**20
_LABELS = {"xdp": "XDP", "bmv2": "BMv2"}
_PROBES = 200


class Loading:
    def __init__(self, workload: Workload, targets: Sequence[str], flags: Sequence[str]) -> None:
        self._workload = workload
        self._batch = batch_of(workload.routes)
        self._probes = fulltable.choose_probes(workload, _PROBES)
        self._targets = targets
        self._flags = flags
        self._structures = Row(names.STRUCTURES, "MiB", key=names.STRUCTURES)
        self._following = _for_each_target(names.FOLLOWING, "seconds")
        self._cold_start = _for_each_target(names.COLD_START, "seconds")
        self._resident = _for_each_target(names.RESIDENT, "bytes a route")

    def rows(self, target: str) -> list[Row]:
        rows = [self._following[target], self._cold_start[target], self._resident[target]]
        return [self._structures, *rows] if target == "xdp" else rows

    def measure(self) -> None:
        """Takes one sample of every row. The targets share one run of the batch alone."""
        resident: dict[str, list[int]] = {target: [] for target in self._targets}
        with Testbed(hops=self._workload.hops) as bed:
            bed.add_nexthops()
            before = _stable_kernel_memory()
            started = time.monotonic()
            bed.load(self._batch)
            alone = time.monotonic() - started
            kernel_bytes = _stable_kernel_memory() - before
            if "xdp" in self._targets:
                started = time.monotonic()
                router = bed.start_controller(self._flags)
                self._cold_start["xdp"].add(OURS, time.monotonic() - started)
                resident["xdp"].append(self._inspect(bed, router))
                self._structures.add(OURS, structure_bytes(router) / MIB)
                self._structures.add(names.FIB, kernel_bytes / MIB)
                router.stop_controller()
            bed.empty()

        for target in self._targets:
            with Testbed(target, hops=self._workload.hops) as bed:
                router = bed.start_controller(self._flags if target == "xdp" else ())
                bed.add_nexthops()
                router.wait()
                started = time.monotonic()
                bed.load(self._batch)
                router.wait(PATIENCE)
                self._following[target].add(OURS, time.monotonic() - started)
                resident[target].append(self._inspect(bed, router))
                if target == "xdp":
                    # Whichever way of loading leaves the larger trie.
                    samples = self._structures.samples[OURS]
                    samples[-1] = max(samples[-1], structure_bytes(router) / MIB)
                else:
                    self._cold_start[target].add(OURS, _start_on_new_switch(router))
                    resident[target].append(self._inspect(bed, router))
                router.stop_controller()
                bed.empty()
            if target == "bmv2":
                seconds, setting = bare_writer.measure(self._workload)
                self._cold_start[target].add(names.BARE_WRITER, seconds)
                self._cold_start[target].notes = [f"The bare writer was quickest with {setting}."]
            self._following[target].add(names.BATCH, alone)
            self._cold_start[target].add(names.BATCH, alone)
            self._resident[target].add(OURS, max(resident[target]) / self._workload.size)

    def _inspect(self, bed: Testbed, router: RigRouter) -> int:
        """Checks that the table arrived and forwards. Returns the controller's resident bytes."""
        require_offloaded(router, self._workload.size)
        assert router.controller
        processes = [router.controller.pid, *router.residents(GUARD), *router.residents(PUNT)]
        resident = sum(map(resident_bytes, processes))
        fulltable.check_forwarding(bed, router, self._probes)
        return resident


def _for_each_target(measure: str, unit: str) -> dict[str, Row]:
    titles = {target: f"{measure}, {label}" for target, label in _LABELS.items()}
    return {target: Row(title, unit, key=title) for target, title in titles.items()}


def _start_on_new_switch(router: RigRouter) -> float:
    """Seconds to fill an empty switch. Routes need the ports, which only a controller can make."""
    assert router.switch
    router.stop_controller()
    stop(router.switch)
    # Returns once the switch listens and the controller has been started.
    router.launch()
    started = time.monotonic()
    router.start(PATIENCE)
    return time.monotonic() - started


def structure_bytes(router: RigRouter) -> int:
    """What lookups read: the part of the trie in use."""
    return int(router.status()["memory"]["trie_bytes"])


def resident_bytes(pid: int, kind: str = "VmRSS") -> int:
    return proc_bytes(Path(f"/proc/{pid}/status"), kind)


def _stable_kernel_memory() -> int:
    """The memory that FIBs are made of, once RCU has finished freeing what it was given."""
    readings: list[tuple[float, int]] = []

    def is_stable() -> bool:
        now = time.monotonic()
        readings.append((now, proc_bytes(Path("/proc/meminfo"), "SUnreclaim|VmallocUsed|Percpu")))
        recent = [size for when, size in readings if when > now - 0.5]
        waited = now - readings[0][0]
        # A busy machine never stabilises. Its noise then shows in the row's spread.
        return waited > 5 or (waited > 0.5 and max(recent) - min(recent) < MIB)

    until(is_stable, "the kernel's memory to stabilise")
    return readings[-1][1]


def proc_bytes(path: Path, lines: str) -> int:
    """The sum of the named lines, in bytes."""
    return 1024 * sum(map(int, re.findall(rf"^(?:{lines}):\s*(\d+) kB", path.read_text(), re.M)))
