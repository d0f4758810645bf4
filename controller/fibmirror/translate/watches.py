"""Lets the data plane pass over a failed hop by itself, wherever Linux would once it had noticed.

A hop is *watched* only if its packets have somewhere else to go. Its watch names the port whose
carrier it depends on. The controller can also mark a watch as failed, which takes one write however
many groups and backups have the hop.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fibmirror.kernel.values import Family, Hop
from fibmirror.pipeline.actions import Action, PortVia, Stop, Via, Watch
from fibmirror.pipeline.declaration import Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import hops
from fibmirror.translate.graph import Build, Recipe, Urgency
from fibmirror.translate.hops import HopSelection, ResolvedHop
from fibmirror.translate.placement import place, place_member

MAX_SWEEP_BITS, USUAL_SWEEP_BITS = 8, 4


class WatchedHop(NamedTuple):
    link: int
    nexthop: int  # the hop's object, or 0 for an inline hop


@dataclass(frozen=True)
class HopWatch(Recipe):
    urgency = Urgency.WATCH
    table: Table
    subject: Recipe  # the adjacency or the tunnel, under whose id the watch is
    watched: WatchedHop

    def build(self, build: Build) -> None:
        number, (index, nexthop) = build.refer(self.subject), self.watched
        link = build.read(build.state.links, index)
        gone = nexthop and build.read(build.state.nexthops, nexthop) is None
        if gone or not (link and link.up and link.carrier):
            build.put(self.table, number, (), Stop(Reason.LINK_DOWN))
        elif port := _sole_port(build, index):
            build.put(self.table, number, (), Watch(port))


def of_hops(build: Build, family: Family, found: HopSelection) -> list[WatchedHop | None]:
    """For each hop in use, what to watch if Linux gives the hop up with its port's carrier."""
    if not build.config.takes_detours:
        return [None] * len(found.used)
    numbers = found.objects or (0,) * len(found.used)
    return [
        WatchedHop(hop.link, number) if port else None
        for hop, number, port in zip(found.used, numbers, _ports(build, family, found), strict=True)
    ]


def with_ports(
    build: Build, family: Family, found: HopSelection, actions: list[Action]
) -> list[Action]:
    """Gives the members of a P4 group their watch ports.

    Those of one port go without, since BMv2 divides by zero once all of a group's are down.
    """
    ports = _ports(build, family, found)
    spared = min(port for port, hop in zip(ports, found.used, strict=True) if hop.weight)
    return [
        PortVia(each.adjacency, each.mtu, port) if port > spared and isinstance(each, Via) else each
        for each, port in zip(actions, ports, strict=True)
    ]


def may_fail(build: Build, family: Family, via: ResolvedHop) -> bool:
    """Whether a lost carrier could make Linux pass over the whole route."""
    heeded = via.nexthop or all(_heeds_carrier(build, family, hop) for hop in via.hops)
    return build.config.takes_detours and bool(heeded)


def sweep_bits(found: HopSelection) -> int | None:
    """None if the data plane could miss a hop that works, and so must not take the backup."""
    weights = [hop.weight for hop in found.used]
    if len(weights) == 1:
        return 0
    if found.resilient or not all(weights):
        return None
    bits = needed_bits(found)
    return bits if bits <= MAX_SWEEP_BITS else None


def needed_bits(found: HopSelection) -> int:
    """For a sweep of the hashes that meets every hop in use."""
    weights = [hop.weight for hop in found.used if hop.weight]
    return (sum(weights) // min(weights)).bit_length()


def _ports(build: Build, family: Family, found: HopSelection) -> list[int]:
    """For each hop in use, the port with whose carrier Linux gives it up, or 0."""
    return [
        _sole_port(build, hop.link) if found.objects or _heeds_carrier(build, family, hop) else 0
        for hop in found.used
    ]


def _heeds_carrier(build: Build, family: Family, hop: Hop) -> bool:
    """Not while only Linux knows whether it passes over the hop."""
    heeds = hops.ignores_linkdown(build, family, hop.link)
    return heeds and hops.is_dead(build, family, hop) is not None


def _sole_port(build: Build, index: int) -> int:
    """The port without whose carrier the link has none, or 0."""
    at = place(build, index)
    if at is None or any(link.unbound for link in at.stack[:-1]):
        return 0
    if not at.is_bridged:
        return at.port.number
    # A bridge keeps its carrier while any member forwards (br_port_state_selection).
    ports = set()
    for member in build.read(build.state.bridge_ports, at.base.index) or ():
        link = build.read(build.state.links, member)
        if link and link.up and link.carrier:
            below = place_member(build, member)
            follows = below and not any(each.unbound for each in below.stack[:-1])
            ports.add(below.port.number if below and follows else 0)
    return ports.pop() if len(ports) == 1 else 0
