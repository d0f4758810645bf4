"""Runs `fibmirror lab`: opens a topology file, and leaves it at the prompt."""

import signal
import sys
from dataclasses import replace
from pathlib import Path

from fibmirror.errors import FibmirrorError
from fibmirror.mininet import bmv2
from fibmirror.mininet.lab import prompt, settings, topology
from fibmirror.mininet.lab.network import Network
from fibmirror.mininet.lab.routed import RoutedTopology
from fibmirror.mininet.lab.settings import LabSettings

ON_XDP = f"BMv2 ({bmv2.PROGRAM}) is not installed, so the lab runs on XDP."


def end_on_signals() -> None:
    """As an exit, which takes the lab down in order."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))


def run(file: Path, chosen: LabSettings, p4: Path | None) -> None:
    routed = RoutedTopology(topology.read(file))
    settings.check(chosen)
    if p4:
        from fibmirror.mininet import builds

        chosen = replace(chosen, pipeline=builds.pipeline(p4))
    plan = routed.plan(chosen)
    print(f"Starting the lab on {chosen.target}\n\n{plan.picture}", end="")
    end_on_signals()
    try:
        with Network(plan, chosen) as network:
            routed.warm_up(network)
            for note in network.notes:
                print(note)
            for name, router in network.routers.items():
                if router.p4runtime_socket:
                    print(f"{name} serves P4Runtime at unix:{router.p4runtime_socket}")
            prompt.run(network)
    except (RuntimeError, TimeoutError) as error:
        raise FibmirrorError(error) from None
