"""Measures failovers beside plain Linux, and fails unless they meet their goals.

It also times the router's answers during a load.
"""

import argparse
import re
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from bench import options
from bench.table import TableFamily
from bench.testbed import PATIENCE, SOURCES, Testbed, WrongAnswer
from chaos import failures
from chaos.failures import FailoverSample, Rig
from fibmirror.errors import FibmirrorError
from guest import features
from rig import bmv2

FEW, MANY = 1000, 1_000_000
LINUX = "Linux"
PARTS = "table", "gateways", "policies", "groups"
GATEWAYS, GROUPS = 128, 10_000
_MOST_ROUTES_OF_PAIRS = 100_000

# The goals. Writes in all may be so many for each pair or group, and a few for the link itself.
LOST_MS, URGENT_MS, URGENT_MS_OF_GROUPS = 1, 10, 100
WRITES_PER_NEXTHOP, WRITES_PER_LINK = 3, 1000


@dataclass
class FailoverRow:
    target: str
    routes: int
    samples: list[FailoverSample]

    def values(self, field: str) -> list[float]:
        found = (getattr(each, field) for each in self.samples)
        return [each for each in found if each is not None]

    def misses(self, *, timed: bool) -> Iterator[str]:
        """Counts are judged by their greatest, and times by their median."""
        first = self.samples[0]
        most = WRITES_PER_NEXTHOP * first.nexthops + WRITES_PER_LINK
        if (writes := max(self.values("writes"), default=0)) > most:
            yield f"{writes:,.0f} writes in all, against {most:,}"
        lost = statistics.median(self.values("lost_ms"))
        if timed and first.pulled and self.target == "xdp" and lost >= LOST_MS:
            yield f"{lost:,.1f} ms of traffic lost, against {LOST_MS}"
        goal = URGENT_MS if first.pulled or first.nexthops == 1 else URGENT_MS_OF_GROUPS
        if timed and (urgent := statistics.median(self.values("urgent_ms") or [0])) > goal:
            yield f"urgent writes in {urgent:,.1f} ms, against {goal}"


@contextmanager
def _pinging(bed: Testbed, milliseconds: list[float]) -> Iterator[None]:
    bed.wire.ip(f"address add {SOURCES[TableFamily.IPV4]}/24 dev gen0")
    bed.wire.run("ping -n -c 1 -w 20 198.18.0.1")
    command = f"ping -n -i 0.02 -w {PATIENCE} 198.18.0.1".split()
    with bed.wire.entered():
        ping = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with ThreadPoolExecutor() as pool:
        output = pool.submit(ping.communicate)
        try:
            yield
        finally:
            ping.send_signal(signal.SIGINT)
        answers = re.findall(r"icmp_seq=(\d+) .*time=([\d.]+)", output.result()[0])
    if not answers or len(answers) < int(answers[-1][0]):
        raise WrongAnswer("a ping to the router was lost during the load")
    milliseconds += (float(taken) for _, taken in answers)


def load(rig: Rig) -> dict[str, list[float]]:
    """Returns how many milliseconds each answer took meanwhile."""
    batch = failures.group_with_backup(rig)
    taken: dict[str, list[float]] = {"ping": [], "status": []}

    def work() -> None:
        rig.bed.load(batch)
        rig.wait_for_sync()

    if rig.router:
        rig.router.status()
    with _pinging(rig.bed, taken["ping"]), ThreadPoolExecutor() as pool:
        loading = pool.submit(work)
        time.sleep(0.05)
        while rig.router and not (loading.done() and taken["status"]):
            began = time.monotonic()
            rig.router.status()
            taken["status"].append(1000 * (time.monotonic() - began))
            time.sleep(0.05)
        loading.result()
    return taken


def _range(values: list[float], digits: int) -> str:
    if not values:
        return ""
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return middle if low == high else f"{middle} ({low}-{high})"


def _sizes(part: str, routes: int) -> list[int]:
    if part == "table":
        return sorted({min(FEW, routes), routes})
    return [min(routes, GROUPS if part == "groups" else _MOST_ROUTES_OF_PAIRS)]


def _measure(
    name: str, part: str, size: int, arguments: argparse.Namespace, answers: Table
) -> list[FailoverRow]:
    print(f"measuring {name}: {part}, with {size:,} routes", file=sys.stderr, flush=True)
    found, hops = defaultdict(list), 0 if part == "table" else GATEWAYS
    with Testbed("xdp" if name == LINUX else name, failures.EXITS, hops) as bed:
        rig = Rig(bed, None if name == LINUX else bed.start_controller(["--audit-every=0"]), size)
        samples: Iterable[FailoverSample]
        if part == "table":
            for request, taken in load(rig).items():
                if taken and size == arguments.routes:
                    answers.add_row(name, f"{size:,}", request, str(len(taken)), _range(taken, 1))
            samples = failures.one_group(rig, arguments.runs)
        elif part == "groups":
            samples = failures.many_groups(rig, min(arguments.runs, 3))
        else:
            policies = part == "policies"
            samples = failures.many_gateways(rig, min(arguments.runs, 3), policies=policies)
        for sample in samples:
            found[sample.what].append(sample)
        # Or the kernel would free the routes during the next measurement.
        if rig.router:
            rig.router.stop_controller()
        bed.empty()
        bed.router.run("ip link set out0 down", check=False, timeout=PATIENCE)
    return [FailoverRow(name, size, each) for each in found.values()]


def _table(rows: list[FailoverRow]) -> Table:
    table = Table(
        *("", "Routes", "What fails", "Urgent writes", "Urgent ms", "Writes in all"),
        *("Lost, ms", "Punted, ms"),
        title="Failover: median (least-greatest)",
        box=box.SIMPLE_HEAD,
    )
    digits = {"urgent_writes": 0, "urgent_ms": 1, "writes": 0, "lost_ms": 1, "punted_ms": 1}
    for row in rows:
        cells = [_range(row.values(field), places) for field, places in digits.items()]
        shown = cells[:-1] if row.target == LINUX else cells
        table.add_row(row.target, f"{row.routes:,}", row.samples[0].what, *shown)
    return table


def _job(arguments: argparse.Namespace) -> None:
    targets = [arguments.target] if arguments.target else ["xdp", "bmv2"][: 1 + bmv2.installed()]
    if "bmv2" in targets and not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2, or use --target xdp")
    if arguments.routes > failures.MOST_ROUTES:
        raise FibmirrorError(f"--routes must be at most {failures.MOST_ROUTES:,}")
    parts = list(dict.fromkeys(arguments.part or PARTS))
    if "policies" in parts and "srv6" not in features.present():
        if arguments.part:
            raise FibmirrorError("this kernel has no SRv6; run that part with `python -m guest`")
        print("skipping the policies, as this kernel has no SRv6", file=sys.stderr)
        parts.remove("policies")
    answers = Table(
        *("", "Routes", "Request", "Answers", "Milliseconds"),
        title="Answers during the load: median (least-greatest)",
        box=box.SIMPLE_HEAD,
    )
    rows = [
        row
        for name in (*targets, LINUX)
        for part in parts
        for size in _sizes(part, arguments.routes)
        for row in _measure(name, part, size, arguments, answers)
    ]
    Console(width=170).print(_table(rows), *[answers] * bool(answers.rows))
    misses = [
        f"{row.target}, {row.routes:,} routes, {row.samples[0].what}: {miss}"
        for row in rows
        for miss in row.misses(timed=not arguments.counts_only)
    ]
    if misses:
        raise FibmirrorError("\n  ".join(("some goals were missed:", *misses)))
    print("Every goal for counts is met." if arguments.counts_only else "Every goal is met.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m chaos.failover", description=__doc__)
    parser.add_argument("--target", choices=("xdp", "bmv2"), help="both unless given")
    parser.add_argument("--routes", type=options.positive, default=MANY, metavar="N")
    parser.add_argument("--runs", type=options.positive, default=7, metavar="N")
    parser.add_argument("--part", choices=PARTS, action="append", help="all unless given")
    parser.add_argument(
        "--counts-only", action="store_true", help="judge no time, as on a busy machine"
    )
    sys.exit(options.run(_job, parser.parse_args(), "failover"))
