"""Measures fibmirror side by side with Linux, and sets the results beside the project's goals."""

import argparse
import random
import sys
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path

from rich.console import Console

from bench import (
    bpf,
    compression,
    generated,
    layout,
    names,
    neighbours,
    options,
    parts,
    plots,
    results,
    shapes,
    srv6,
    table,
    tenants,
    updates,
)
from bench.plan import QUICK, BenchPlan
from bench.results import Row
from bench.table import PrefixTable
from bench.workload import Workload
from fibmirror.errors import FibmirrorError

_SWEEPS = {"sizes", "tables", "shapes", "insertion", "holds", "neighbours", "compression", "busy"}
_LIMITS = {
    "destinations": bpf.DESTINATIONS_MAX,
    "tenants": tenants.MOST,
    "shape_routes": shapes.MOST,
    "neighbours": neighbours.MOST,
}
# Wide enough for the goals, when the output is a file.
_COLUMNS = 160


def plan_of(arguments: argparse.Namespace) -> BenchPlan:
    given = {each.name: getattr(arguments, each.name) for each in fields(BenchPlan)}
    given = {name: value for name, value in given.items() if value is not None}
    plan = replace(QUICK if arguments.quick else BenchPlan(), **given)
    for name, most in _LIMITS.items():
        if getattr(plan, name) > most:
            raise FibmirrorError(f"--{name.replace('_', '-')} can be at most {most:,}")
    return plan


def choose(arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The parts to take, and a line for each that is left out. One that is named never is."""
    wanted = list(names.PARTS)
    if arguments.only:
        wanted = arguments.only
    elif arguments.speed:
        wanted = list(names.SPEED)
    elif arguments.own_nexthops:
        wanted = ["lookup", "forwarding"]
    elif arguments.quick:
        wanted = [part for part in wanted if part not in _SWEEPS]
    obstacles = {part: reason for part in wanted if (reason := parts.obstacle(part))}
    if arguments.only and obstacles:
        raise FibmirrorError("cannot measure {}: {}".format(*obstacles.popitem()))
    if arguments.quick and not arguments.only and "srv6" in wanted and not srv6.is_native():
        obstacles["srv6"] = "on this kernel it needs the guest, which is slow"
    left_out = [f"Leaving out {part}: {reason}." for part, reason in obstacles.items()]
    return [part for part in wanted if part not in obstacles], left_out


def workload_of(arguments: argparse.Namespace, plan: BenchPlan) -> Workload:
    if not arguments.table:
        return Workload(generated.table(plan.routes, plan.seed), plan.seed)
    read = table.read(arguments.table)
    size = sum(map(len, read.prefixes.values()))
    if arguments.quick and size > plan.routes:
        chance = random.Random(plan.seed)
        kept = {
            family: sorted(chance.sample(prefixes, len(prefixes) * plan.routes // size))
            for family, prefixes in read.prefixes.items()
        }
        read = PrefixTable(f"a sample of {read.name}", kept, read.nexthops)
    return Workload(read, plan.seed, arguments.own_nexthops)


def job(arguments: argparse.Namespace) -> None:
    if arguments.own_nexthops and not arguments.table:
        raise FibmirrorError("--own-nexthops needs a table that has some; give TABLE=file")
    plan = plan_of(arguments)
    chosen, left_out = choose(arguments)
    needs_table = arguments.table or parts.ON_THE_TABLE.intersection(chosen)
    workload = workload_of(arguments, plan) if needs_table else None
    lender = table.read(arguments.nexthops_from) if arguments.nexthops_from else None
    inputs = compression.CompressionInputs(lender, updates.read(arguments.updates))
    compression.check(inputs)
    results.check_writable(arguments.json)
    run = results.begin(asdict(plan) | {"parts": chosen, "table": workload and workload.name})

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _COLUMNS
    if workload:
        console.print(workload.describe())
    console.print(f"fibmirror {run.release} on {run.machine.describe()}")
    console.print(*left_out, f"{plan.runs} rounds of: {', '.join(chosen)}.\n", sep="\n")

    def rows() -> Iterator[Row]:
        flags = options.controller_flags(arguments)
        if workload:
            yield from parts.on_the_table(chosen, workload, plan, flags)
        if workload and "compression" in chosen:
            for row in compression.rows(workload, inputs, plan, flags):
                yield replace(row, part="compression", workload=workload.describe())
        yield from parts.apart(chosen, plan)

    for row in rows():
        run.rows.append(row)
        results.save(arguments.json, run)
        console.print(layout.of_row(row).rich())
    if any(row.key for row in run.rows):
        console.print(layout.of_goals(run.rows)._replace(title="Goals").rich())
        if arguments.quick or not arguments.table:
            console.print("The goals are set for a full run on a real table, which this was not.")
    folder = arguments.plots or arguments.json.with_name(f"{arguments.json.stem}-plots")
    plots.draw({run.label: run.rows}, folder)
    console.print("Every lookup and packet was checked.")
    console.print(f"The samples are in {arguments.json}, and the plots in {folder}.")


def parser() -> argparse.ArgumentParser:
    made = options.parser("bench", __doc__)
    made.set_defaults(routes=None)
    which = made.add_mutually_exclusive_group()
    which.add_argument(
        "--only", nargs="+", choices=names.PARTS, metavar="PART", help=", ".join(names.PARTS)
    )
    which.add_argument("--speed", action="store_true", help=f"only {', '.join(names.SPEED)}")
    made.add_argument("--quick", action="store_true", help="small sizes, no sweeps and no guest")
    made.add_argument("--own-nexthops", action="store_true", help="keep those of the table's file")
    made.add_argument(
        "--nexthops-from", type=Path, metavar="FILE", help="a table with some, for `compression`"
    )
    options.add_updates(made)
    for name, kind, meaning in (
        ("runs", options.positive, "rounds of each measure"),
        ("destinations", options.positive, "random destinations in each family"),
        ("packets", options.positive, "the most packets timed in a round"),
        ("tenants", options.positive, "tenants of the gateway, rules and VRFs"),
        ("blocked", options.positive, "prefixes in the firewall's blocklist"),
        ("flows", options.positive, "established flows, for `firewall`"),
        ("frame_sizes", options.frame_sizes, "bytes with the FCS, for `sizes`"),
        ("table_sizes", options.numbers, "routes, for `tables`"),
        ("shape_routes", options.positive, "host routes, for `shapes`"),
        ("insertions", options.positive, "routes, for `insertion`"),
        ("neighbours", options.positive, "how many, for `neighbours`"),
    ):
        default = getattr(BenchPlan(), name)
        several = isinstance(default, tuple)
        made.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar="N,N" if several else "N",
            help=f"{meaning} ({','.join(map(str, default)) if several else default})",
        )
    made.add_argument(
        "--json", type=Path, default=results.PROJECT / "build/bench.json", metavar="FILE"
    )
    made.add_argument("--plots", type=Path, metavar="DIR", help="by default beside the JSON")
    return made


if __name__ == "__main__":
    sys.exit(options.run(job, parser().parse_args()))
