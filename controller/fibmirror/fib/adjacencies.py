"""Neighbours as adjacencies: the port, tag and MACs with which a packet leaves."""

from dataclasses import dataclass

from fibmirror import prefix
from fibmirror.fib.graph import Build, Recipe
from fibmirror.fib.placement import InterfaceId, place
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Stop, UseAdjacency
from fibmirror.pipeline.reasons import Reason


@dataclass(frozen=True)
class Adjacency(Recipe):
    """Exists, resolved or not, while a nexthop or a neighbour entry refers to it."""

    pool = tables.Pool.ADJACENCY
    link: int
    address: bytes

    def build(self, build: Build) -> Action:
        at = place(build, self.link)
        neighbour = build.read(build.state.neighbours, (self.link, self.address))
        action: Action
        if not (at and at.live):
            action = Stop(Reason.LINK_DOWN)
        elif not (neighbour and neighbour.mac):
            action = Stop(Reason.UNRESOLVED)
        else:
            action = Forward(
                port=at.port.number,
                interface=build.refer(InterfaceId(self.link)),
                vlan=at.link.vlan,
                source_mac=int.from_bytes(at.link.mac, "big"),
                destination_mac=int.from_bytes(neighbour.mac, "big"),
            )
        build.put(tables.ADJACENCIES, build.id, (), action)
        return action


@dataclass(frozen=True)
class NeighbourEntry(Recipe):
    """Lets routes without a gateway reach a neighbour. It is never a route of its own."""

    link: int
    address: bytes

    def build(self, build: Build) -> None:
        neighbour = build.read(build.state.neighbours, (self.link, self.address))
        if neighbour and neighbour.mac and place(build, self.link):
            build.put(
                tables.NEIGHBOURS[Family.of(self.address)],
                build.refer(InterfaceId(self.link)),
                prefix.host(self.address),
                UseAdjacency(build.refer(Adjacency(self.link, self.address))),
            )
