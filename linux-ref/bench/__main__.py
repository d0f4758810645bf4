"""Measures fibmirror's XDP target side by side with Linux, on one table and in one run."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from bench import bpf, gateway, lookups, options, results, ring, tenants
from bench.loading import Loading
from bench.results import Row
from bench.testbed import PATIENCE, Testbed, batch_of, require_offloaded
from bench.workload import Workload
from fibmirror.errors import FibmirrorError

PARTS = ("lookup", "forwarding", "gateway", "loading")
BUILD = Path(__file__).parents[2] / "build"


def speed_rows(workload: Workload, arguments: argparse.Namespace) -> Iterator[Row]:
    destinations = {
        family: bpf.packed(family, workload.destinations(family, arguments.destinations))
        for family in workload.routes
    }
    with Testbed() as bed:
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        router = bed.start_controller(options.controller_flags(arguments))
        router.wait(PATIENCE)
        require_offloaded(router, workload.size)
        if "lookup" in arguments.only:
            with lookups.prepared(router, workload) as bench:
                for family, targets in destinations.items():
                    yield from bench.compare(family, targets, arguments.runs)
        if "forwarding" in arguments.only:
            with ring.prepared(bed, router) as circle:
                for family, targets in destinations.items():
                    yield circle.compare(family, targets, arguments.packets, arguments.runs)


def all_rows(workload: Workload, arguments: argparse.Namespace) -> Iterator[Row]:
    # First, since it reads the whole machine's memory, and the others leave much to be freed.
    if "loading" in arguments.only:
        loading = Loading(workload, options.controller_flags(arguments))
        for _ in range(arguments.runs):
            loading.measure()
        yield from loading.rows
    if {"lookup", "forwarding"} & set(arguments.only):
        yield from speed_rows(workload, arguments)
    if "gateway" in arguments.only:
        with gateway.prepared(arguments.tenants, arguments.seed) as bench:
            yield bench.compare(arguments.destinations, arguments.packets, arguments.runs)


def job(arguments: argparse.Namespace) -> None:
    if arguments.destinations > bpf.DESTINATIONS_MAX:
        raise FibmirrorError(f"--destinations can be at most {bpf.DESTINATIONS_MAX}")
    if arguments.tenants > tenants.MOST:
        raise FibmirrorError(f"--tenants can be at most {tenants.MOST}")
    workload = options.workload(arguments)
    results.check_writable(arguments.json)
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(workload.describe())
    console.print("Linux {kernel}, {cores} cores of {cpu}".format(**results.machine()))
    console.print(f"Rounds of each measure: {arguments.runs}. A full table takes minutes.\n")

    rows = []
    for row in all_rows(workload, arguments):
        rows.append(row)
        console.print(results.show(row))
    setting = {
        "table": workload.name,
        "routes": {family.label: len(routes) for family, routes in workload.routes.items()},
        **{name: getattr(arguments, name) for name in ("seed", "runs", "destinations", "packets")},
    }
    results.save(arguments.json, setting, rows)
    console.print(f"Every lookup and packet was checked. The samples are in {arguments.json}.")


if __name__ == "__main__":
    parser = options.parser("bench", __doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    for flag, default, meaning in (
        ("--runs", 5, "rounds of each measure"),
        ("--destinations", 1_000_000, "random destinations in each family"),
        ("--packets", 2_000_000, "packets timed in each round"),
        ("--tenants", 1000, "tenants of the gateway"),
    ):
        parser.add_argument(
            flag, type=options.positive, default=default, metavar="N", help=f"{meaning} ({default})"
        )
    parser.add_argument("--json", type=Path, default=BUILD / "bench.json", metavar="FILE")
    sys.exit(options.run(job, parser.parse_args()))
