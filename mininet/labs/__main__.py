"""Implements `python -m labs demo|open|shell|stop`, which the Makefile's targets run."""

import argparse
import os
import signal
import sys
from pathlib import Path

from rich.console import Console

from fibmirror.errors import FibmirrorError
from guest import features, machine
from guest.image import NoGuest
from labs import (
    custom,
    demo,
    fabric,
    l3vpn,
    pipeline,
    prompt,
    registry,
    settings,
    shell,
    srv6,
    topology,
    triangle,
)
from labs.network import Network
from labs.proof import Disproved
from labs.settings import LabSettings
from rig import bmv2

LABS = {"triangle": triangle.LAB, "fabric": fabric.LAB, "srv6": srv6.LAB, "l3vpn": l3vpn.LAB}

console = Console(highlight=False, soft_wrap=True, emoji=False)


def choose_lab(name: str | None, file: Path | None) -> tuple[str, demo.Lab]:
    if name and file:
        raise FibmirrorError("LAB and TOPO each name a lab; give one of them")
    if file:
        return file.name, custom.lab(topology.read(file))
    name = name or "triangle"
    if name not in LABS:
        raise FibmirrorError(f"there is no lab {name!r}; choose from: {', '.join(LABS)}")
    return name, LABS[name]


def choose_settings(arguments: argparse.Namespace) -> LabSettings:
    target = settings.choose_target(arguments.target)
    if target != "bmv2" and (arguments.p4 or arguments.entries):
        raise FibmirrorError("P4 and ENTRIES are for BMv2, and this lab would run on XDP")
    if arguments.entries and not arguments.entries.is_file():
        raise FibmirrorError(f"there is no entries file {arguments.entries}")
    if arguments.pcap:
        settings.require("tcpdump", "tcpdump")
    require_root()
    if target == "xdp" and not arguments.target:
        console.print(f"BMv2 ({bmv2.PROGRAM}) is not installed, so the lab runs on XDP.")
    compiled = pipeline.current(arguments.p4, console) if target == "bmv2" else None
    return LabSettings(target, arguments.pcap, arguments.log, compiled, arguments.entries)


def run_lab(arguments: argparse.Namespace) -> int:
    name, lab = choose_lab(arguments.lab, arguments.topology)
    chosen = choose_settings(arguments)
    with registry.Record() as record:
        if not machine.inside() and wants_guest(lab, arguments.guest):
            return run_in_guest(arguments.command == "open", chosen.target)
        console.print(f"[bold]Starting the {name} lab on {chosen.target}[/]\n")
        console.print(lab.plan.picture, markup=False, end="")
        with Network(lab.plan, chosen) as network:
            lab.warm_up(network)
            record.update()
            for note in network.notes:
                console.print(note, markup=False)
            for folder, kept in (("pcaps", chosen.pcap), ("logs", chosen.log)):
                if kept:
                    console.print(f"The {folder} are in {settings.output(folder)}", markup=False)
            if arguments.command == "demo":
                return 0 if demo.run(lab, network, console) else 1
            prompt.run(lab, network, record, console)
            return 0


def wants_guest(lab: demo.Lab, asked: bool) -> bool:
    missing = lab.plan.needs and lab.plan.needs - features.present()
    if missing:
        console.print(f"This kernel lacks {', '.join(sorted(missing))}.")
    return asked or bool(missing)


def run_in_guest(interactive: bool, target: str) -> int:
    console.print("The lab starts in a guest with the distribution's kernel. It can take minutes.")
    folder = settings.output()
    command = ["env", f"{settings.OUTPUT}={folder}", sys.executable, "-m", "labs", *sys.argv[1:]]
    return machine.run([*command, f"--target={target}"], shared=[folder], interactive=interactive)


def require_root() -> None:
    if os.geteuid():
        raise FibmirrorError("a lab is made of network namespaces; run as root, or through make")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m labs")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, job in (("demo", "run a lab's steps"), ("open", "leave a lab at the Mininet prompt")):
        command = commands.add_parser(name, help=job)
        command.add_argument("--lab", help=f"{', '.join(LABS)}; by default the first")
        command.add_argument("--topology", type=Path, help="a topology.json of the P4 tutorials")
        command.add_argument("--target", help="bmv2 or xdp; by default bmv2 if it is installed")
        command.add_argument("--pcap", action="store_true", help="capture every cable")
        command.add_argument("--log", action="store_true", help="keep BMv2's trace and all logs")
        command.add_argument("--guest", action="store_true", help="run under the guest's kernel")
        command.add_argument("--p4", type=Path, help="a folder of files that replace p4src's")
        command.add_argument("--entries", type=Path, help="entries for the tables that they add")
    command = commands.add_parser("shell", help="open p4runtime-shell on a switch of an open lab")
    command.add_argument("--router", help="by default the first")
    commands.add_parser("stop", help="end every lab, and what a dead one left behind")
    return parser.parse_args()


def main() -> int:
    arguments = parse()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        if arguments.command in ("demo", "open"):
            return run_lab(arguments)
        require_root()
        if arguments.command == "shell":
            shell.open_on(arguments.router)
        print("\n".join(registry.stop_all()) or "No lab is running, and none left anything.")
        return 0
    except (FibmirrorError, NoGuest, Disproved, RuntimeError, TimeoutError) as error:
        print(f"labs: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
