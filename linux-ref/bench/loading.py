"""What a table costs to load: time and memory, in Linux alone and under a controller."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from bench.results import OURS, Row
from bench.testbed import PATIENCE, Testbed, batch_of, require_offloaded
from bench.workload import Workload
from rig.router import Router
from rig.waiting import until

MIB = 2**20
BATCH = "ip -batch alone"


class Loading:
    def __init__(self, workload: Workload, flags: Sequence[str]) -> None:
        self._size = workload.size
        self._batch = batch_of(workload.routes)
        self._flags = flags
        self._structures = Row("Memory of the lookup structures", "MiB")
        self._following = Row("From `ip -batch` until `wait` returns", "seconds")
        self._cold_start = Row("Cold start on a kernel that holds the table", "seconds")
        self._controller = Row("The controller's resident memory", "bytes a route")
        self.rows = [self._structures, self._following, self._cold_start, self._controller]

    def measure(self) -> None:
        """Takes one sample of every row, in two fresh routers."""
        with Testbed() as bed:
            bed.add_nexthops()
            before = _settled_kernel_memory()
            started = time.monotonic()
            bed.load(self._batch)
            alone = time.monotonic() - started
            kernel_bytes = _settled_kernel_memory() - before

            started = time.monotonic()
            router = bed.start_controller(self._flags)
            self._cold_start.add(OURS, time.monotonic() - started)
            resident = self._inspect(router)
            _empty(router)

        with Testbed() as bed:
            router = bed.start_controller(self._flags)
            bed.add_nexthops()
            router.wait()
            started = time.monotonic()
            bed.load(self._batch)
            router.wait(PATIENCE)
            self._following.add(OURS, time.monotonic() - started)
            resident = max(resident, self._inspect(router))
            self._structures.add(OURS, router.status()["memory"]["trie_bytes"] / MIB)
            _empty(router)

        self._structures.add("the kernel's FIB", kernel_bytes / MIB)
        self._following.add(BATCH, alone)
        self._cold_start.add(BATCH, alone)
        self._controller.add(OURS, resident / self._size)

    def _inspect(self, router: Router) -> int:
        """Checks that the table arrived, and returns the controller's resident bytes."""
        require_offloaded(router, self._size)
        assert router.controller
        return resident_bytes(router.controller.pid)


def resident_bytes(pid: int) -> int:
    return _proc_bytes(Path(f"/proc/{pid}/status"), "VmRSS")


def _empty(router: Router) -> None:
    """Frees the routes now. A closed namespace would free them during the next measurement."""
    router.stop_controller()
    router.namespace.sysctl("ipv4/nexthop_compat_mode", 0)
    router.namespace.run("ip nexthop flush", timeout=PATIENCE)


def _settled_kernel_memory() -> int:
    """The memory that FIBs are made of, once RCU has finished freeing what it was given."""
    readings: list[tuple[float, int]] = []

    def settled() -> bool:
        now = time.monotonic()
        readings.append((now, _proc_bytes(Path("/proc/meminfo"), "SUnreclaim|VmallocUsed|Percpu")))
        recent = [size for when, size in readings if when > now - 0.5]
        waited = now - readings[0][0]
        # A busy machine never settles. Its noise then shows in the row's spread.
        return waited > 5 or (waited > 0.5 and max(recent) - min(recent) < MIB)

    until(settled, "the kernel's memory to settle")
    return readings[-1][1]


def _proc_bytes(path: Path, names: str) -> int:
    """The sum of the named lines, in bytes."""
    return 1024 * sum(map(int, re.findall(rf"^(?:{names}):\s*(\d+) kB", path.read_text(), re.M)))
