"""`python -m labs demo|open|shell`, which `make demo`, `make lab` and `make shell` run."""

import argparse
import os
import signal
import sys

from mininet.cli import CLI
from mininet.log import setLogLevel
from rich.console import Console

from fibmirror.errors import FibmirrorError
from labs import demo, registry, shell, triangle
from labs.network import Network
from rig import bmv2

LABS = {"triangle": triangle.LAB}
TARGETS = ("bmv2", "xdp")

console = Console(highlight=False, soft_wrap=True, emoji=False)


def choose_target(asked: str | None) -> str:
    if asked is None:
        if bmv2.installed():
            return "bmv2"
        console.print(f"BMv2 ({bmv2.PROGRAM}) is not installed, so the lab runs on XDP.")
        return "xdp"
    if asked not in TARGETS:
        raise FibmirrorError(f"there is no target {asked!r}; choose {' or '.join(TARGETS)}")
    if asked == "bmv2" and not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2, or use TARGET=xdp")
    return asked


def run_lab(command: str, name: str, asked_target: str | None) -> int:
    if name not in LABS:
        raise FibmirrorError(f"there is no lab {name!r}; choose from: {', '.join(LABS)}")
    lab, target = LABS[name], choose_target(asked_target)
    require_root()
    console.print(f"[bold]Starting the {name} lab on {target}[/]\n")
    console.print(lab.plan.picture, markup=False, end="")
    with Network(lab.plan, target) as network:
        lab.warm_up(network)
        if command == "demo":
            return 0 if demo.run(lab, network, console) else 1
        prompt(network)
        return 0


def prompt(network: Network) -> None:
    routers = {
        name: registry.OpenRouter(router.target, str(router.namespace.path))
        for name, router in network.routers.items()
    }
    router, (host, *_, far_host) = next(iter(routers)), network.plan.hosts
    console.print(
        f"\nTry [cyan]{router} ip route[/], [cyan]{router} fibmirror status[/] or "
        f"[cyan]{host} ping -c 3 {far_host}[/]. Ctrl-D ends the lab."
    )
    setLogLevel("output")
    with registry.announced(routers):
        CLI(network.mininet)


def require_root() -> None:
    if os.geteuid():
        raise FibmirrorError("a lab is made of network namespaces; run as root, or through make")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m labs")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, job in (("demo", "run a lab's steps"), ("open", "leave a lab at the Mininet prompt")):
        command = commands.add_parser(name, help=job)
        command.add_argument("--lab", default="triangle", help=", ".join(LABS))
        command.add_argument("--target", help="bmv2 or xdp; by default bmv2 if it is installed")
    command = commands.add_parser("shell", help="open p4runtime-shell on a switch of an open lab")
    command.add_argument("--router", help="by default the first")
    arguments = parser.parse_args()

    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        if arguments.command == "shell":
            require_root()
            shell.open_on(arguments.router)
        return run_lab(arguments.command, arguments.lab, arguments.target)
    except (FibmirrorError, RuntimeError, TimeoutError) as error:
        print(f"labs: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
