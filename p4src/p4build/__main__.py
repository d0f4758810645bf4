"""Generates the definitions that P4 and C share with Python, and compiles the P4 program."""

import argparse
import sys
from pathlib import Path

from fibmirror.compiler import bmv2, sources, tofino
from fibmirror.errors import FibmirrorError
from fibmirror.targets.p4runtime import program
from p4build import definitions, fitted, report


def _for_tofino(arguments: argparse.Namespace, own: bool) -> None:
    builds = [
        each
        for each in tofino.BUILDS
        if arguments.chip in (None, each.chip) and arguments.profile in (None, each.profile)
    ]
    if not builds:
        raise FibmirrorError(f"{arguments.chip} has no room for the profile {arguments.profile}")
    for each in builds:
        out = (arguments.out or definitions.ROOT / "build") / each.name
        fit = tofino.build(arguments.p4c, each, out, arguments.source)
        print(f"{each.name} fits, and is in {out}\n{fit.summary()}")
        if own:
            fitted.record(each, out, fit)
            report.write()


def main() -> None:
    parser = argparse.ArgumentParser(prog="p4build", description=__doc__)
    parser.add_argument("target", choices=("bmv2", "tofino", "definitions"))
    parser.add_argument("--p4c", default="p4c")
    parser.add_argument("--source", type=Path, default=sources.P4SRC, help="a copy of p4src")
    parser.add_argument(
        "--out",
        type=Path,
        help="the folder for `run --pipeline`; for Tofino it gets one folder for each build",
    )
    parser.add_argument("--chip", choices=tofino.CHIPS, help="default: both")
    parser.add_argument("--profile", choices=tofino.PROFILES, help="default: all that fit")
    arguments = parser.parse_args()

    is_p4src = arguments.source.resolve() == sources.P4SRC
    if arguments.target == "definitions" and (arguments.out or not is_p4src):
        parser.error("--source and --out are for bmv2 and tofino")
    if not (is_p4src or arguments.out):
        parser.error("--source needs --out, so that the shipped pipeline is not overwritten")
    if arguments.target != "tofino" and (arguments.chip or arguments.profile):
        parser.error("--chip and --profile are for tofino")
    try:
        if is_p4src:
            definitions.write()
        if arguments.target == "tofino":
            _for_tofino(arguments, own=not arguments.out)
        elif arguments.target == "bmv2":
            bmv2.build(arguments.p4c, arguments.out or program.BMV2, arguments.source)
    except (FibmirrorError, OSError) as error:
        sys.exit(f"p4build: {error}")


if __name__ == "__main__":
    main()
