"""Checks that a whole table reaches a data plane through the kernel, is forwarded there as the
kernel says, and leaves a nexthop as cheap to replace as it is with a few routes.
"""

import argparse
import json
import select
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

from bench import frames, options
from bench.table import TableFamily
from bench.testbed import (
    GATEWAYS,
    PATIENCE,
    ROUTER_MAC,
    Testbed,
    WrongAnswer,
    batch_of,
    nexthop_id,
    require_offloaded,
)
from bench.workload import HOPS, Workload
from fibmirror.errors import FibmirrorError
from rig import bmv2
from rig.router import RigRouter

FEW_ROUTES = 100
# The last of the hops that carry routes is made a group of two spare gateways.
PLAIN, GROUP = 0, HOPS - 1
# Half of one of BMv2's egress queues, which drop silently when full.
IN_FLIGHT = 32


class ProbeTarget(NamedTuple):
    family: TableFamily
    address: int


class TableChange(NamedTuple):
    do: str
    undo: str


def check(
    workload: Workload,
    target: str,
    packets: int,
    say: Callable[[str], None],
    flags: Sequence[str] = (),
) -> None:
    """Raises WrongAnswer at the first thing that does not hold."""
    probes = choose_probes(workload, packets)
    few = {f: dict(islice(hops.items(), FEW_ROUTES)) for f, hops in workload.routes.items()}
    rest = {f: dict(islice(hops.items(), FEW_ROUTES, None)) for f, hops in workload.routes.items()}
    batch = batch_of(rest)

    with Testbed(target, exits=2) as bed:
        router = bed.start_controller(flags)
        bed.add_nexthops()
        changes = _prepare_changes(bed, list(workload.routes))
        bed.load(batch_of(few))
        cheap = {name: _writes(router, change.do) for name, change in changes.items()}
        bed.router.ip("\n".join(change.undo for change in changes.values()))

        started = time.monotonic()
        bed.load(batch)
        router.wait(PATIENCE)
        say(f"in the kernel and in {target} after {time.monotonic() - started:.1f} s")
        require_offloaded(router, workload.size)
        _verify(router, say)
        say(check_forwarding(bed, router, probes))

        for name, change in changes.items():
            writes = _writes(router, change.do)
            say(
                f"device writes to replace {name}: {writes} with {workload.size:,} routes, "
                f"{cheap[name]} with {sum(map(len, few.values()))}"
            )
            if not 0 < writes == cheap[name]:
                raise WrongAnswer(f"replacing {name} took {writes} writes, not {cheap[name]}")
        _verify(router, say)
        say(check_forwarding(bed, router, probes))


def choose_probes(workload: Workload, count: int) -> list[ProbeTarget]:
    """`count` destinations, shared evenly between the table's families."""
    families = list(workload.routes)
    return [
        ProbeTarget(family, destination.address)
        for index, family in enumerate(families)
        for destination in workload.destinations(family, len(range(index, count, len(families))))
    ]


def time_loading(
    bed: Testbed, router: RigRouter, batch: str, size: int, probes: Sequence[ProbeTarget]
) -> float:
    """The seconds until the data plane has a batch of `size` routes, which is then checked."""
    started = time.monotonic()
    bed.load(batch)
    router.wait(PATIENCE)
    seconds = time.monotonic() - started
    require_offloaded(router, size)
    check_forwarding(bed, router, probes)
    return seconds


def check_forwarding(bed: Testbed, router: RigRouter, probes: Sequence[ProbeTarget]) -> str:
    """Each probe must leave the data plane as a whole frame for a hop that the kernel names."""
    allowed = [
        {
            (gateway.sink, _frame(probe, number, gateway.mac))
            for gateway in (bed.gateway(probe.family, hop) for hop in hops)
        }
        for number, (probe, hops) in enumerate(zip(probes, _ask_kernel(bed, probes), strict=True))
    ]
    plane_before, kernel_before = router.forwarded(), bed.router.kernel_forwarded()
    _exchange(bed, probes, allowed)
    by_plane = router.forwarded() - plane_before
    by_kernel = bed.router.kernel_forwarded() - kernel_before
    counted = f"forwarded by the data plane: {by_plane:,}, by the kernel: {by_kernel:,}"
    if (by_plane, by_kernel) != (len(probes), 0):
        raise WrongAnswer(f"of {len(probes):,} packets, {counted}")
    return f"{len(probes):,} random destinations left by the kernel's hop ({counted})"


def _ask_kernel(bed: Testbed, probes: Sequence[ProbeTarget]) -> list[list[int]]:
    """The gateways of the route that the kernel matches for each probe."""
    questions = "".join(f"route get fibmatch {f.show(address)}\n" for f, address in probes)
    answers = bed.router.run("ip -json -batch -", stdin=questions).stdout
    numbers = {
        bed.gateway(f, number).address: number
        for f in TableFamily
        for number in range(bed.gateways)
    }
    return [
        [numbers[hop["gateway"]] for hop in route.get("nexthops", [route])]
        for (route,) in map(json.loads, answers.splitlines())
    ]


def _frame(probe: ProbeTarget, number: int, gateway_mac: str | None = None) -> bytes:
    """A probe as it is sent, or as it should leave for a gateway."""
    payload = number.to_bytes(4, "big")
    if gateway_mac is None:
        return frames.udp(*probe, payload)
    return frames.udp(*probe, payload, to_mac=gateway_mac, from_mac=ROUTER_MAC, ttl=frames.TTL - 1)


def _exchange(
    bed: Testbed, probes: Sequence[ProbeTarget], allowed: Sequence[set[tuple[str, bytes]]]
) -> None:
    with ExitStack() as stack:
        sender = stack.enter_context(frames.sender(bed.wire, "gen0"))
        names = [f"sink{number}" for number in range(bed.exits)]
        sinks = {stack.enter_context(frames.tap(bed.wire, name)): name for name in names}
        for first in range(0, len(probes), IN_FLIGHT):
            awaited = set(range(first, min(first + IN_FLIGHT, len(probes))))
            owners = {output: number for number in awaited for output in allowed[number]}
            for number in awaited:
                sender.send(_frame(probes[number], number))
            while awaited:
                ready, _, _ = select.select(list(sinks), [], [], 20)
                if not ready:
                    family, address = probes[min(awaited)]
                    raise WrongAnswer(f"the packet to {family.show(address)} never came out")
                for sink in ready:
                    frame = sink.recv(2048)
                    # The router's own ND and MLD share the link.
                    if frame[0] & 1:
                        continue
                    if (owner := owners.get((sinks[sink], frame))) not in awaited:
                        raise WrongAnswer(f"a wrong frame came out at {sinks[sink]}: {frame.hex()}")
                    awaited -= {owner}


def _prepare_changes(bed: Testbed, families: Sequence[TableFamily]) -> Mapping[str, TableChange]:
    changes = {}
    for family in families:
        plain, group = nexthop_id(family, PLAIN), nexthop_id(family, GROUP)
        a, b, c, d = (nexthop_id(family, HOPS + spare) for spare in range(4))
        bed.router.ip(f"nexthop del id {group}\nnexthop add id {group} group {a}/{b}")
        changes[f"an {family.label} nexthop"] = TableChange(
            do=f"nexthop replace id {plain} {bed.via(family, GATEWAYS - 1)}",
            undo=f"nexthop replace id {plain} {bed.via(family, PLAIN)}",
        )
        changes[f"an {family.label} group"] = TableChange(
            do=f"nexthop replace id {group} group {c},1/{d},3",
            undo=f"nexthop replace id {group} group {a}/{b}",
        )
        # So that both are in use with few routes too, whichever hops those happen to have.
        ranges = ("198.19.0.0/24", "198.19.1.0/24", "2001:2:0:100::/64", "2001:2:0:101::/64")
        first, second = ranges[:2] if family is TableFamily.IPV4 else ranges[2:]
        bed.router.ip(f"route add {first} nhid {plain}\nroute add {second} nhid {group}")
    return changes


def _writes(router: RigRouter, command: str) -> int:
    router.wait(PATIENCE)
    before = router.status()["writes"]
    router.namespace.ip(command)
    router.wait(PATIENCE)
    return int(router.status()["writes"] - before)


def _verify(router: RigRouter, say: Callable[[str], None]) -> None:
    started = time.monotonic()
    done = router.cli("verify")
    if done.returncode:
        raise WrongAnswer(f"verify failed:\n{done.stdout}{done.stderr}")
    say(f"verify is clean ({time.monotonic() - started:.1f} s)")


def _job(arguments: argparse.Namespace) -> None:
    if arguments.target == "bmv2" and not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2, or use --target xdp")
    workload = options.workload(arguments)
    print(workload.describe(), flush=True)
    check(
        workload,
        arguments.target,
        arguments.packets,
        lambda line: print(f"  {line}", flush=True),
        options.controller_flags(arguments),
    )
    print(f"Everything held on {arguments.target}.")


if __name__ == "__main__":
    parser = options.parser("bench.fulltable", __doc__)
    parser.add_argument("--target", choices=("xdp", "bmv2"), default="xdp")
    parser.add_argument("--packets", type=options.positive, default=10_000, metavar="N")
    sys.exit(options.run(_job, parser.parse_args()))
