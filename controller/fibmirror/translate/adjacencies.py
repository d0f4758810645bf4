"""Translates neighbours into adjacencies: the port, tag and MACs with which a packet leaves."""

from dataclasses import dataclass
from typing import NamedTuple

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, ReversePath, Stop, UseAdjacency
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import bridging, macvlans, redirects
from fibmirror.translate.graph import Build, Recipe, Urgency
from fibmirror.translate.placement import InterfaceId, TableId, place
from fibmirror.translate.routing import Routing

# A resilient group has up to this many adjacencies for a member, to tell which buckets are busy.
LANES = 64


@dataclass(frozen=True)
class EgressLink(InterfaceId):
    """A second id for a link, by which a packet may leave although it came in on that link."""

    def build(self, build: Build) -> None:
        super().build(build)
        at = place(build, self.link)
        if at and build.config.checks_reverse_path:
            routing = Routing.of(build, at, Family.IPV4)
            main, other, order, fallback, rule_set = routing.searching(build)
            vrf = build.refer(TableId(at.vrf.vrf_table)) if at.vrf else 0
            named = routing.named_by_rules
            path = ReversePath(main, other, order, fallback, vrf, rule_set, named)
            build.put(tables.REVERSE_PATHS, build.id, (), path)


@dataclass(frozen=True, slots=True)
class Adjacency(Recipe):
    """Exists, resolved or not, while a nexthop or a neighbour entry refers to it."""

    pool = Pool.ADJACENCY
    urgency = Urgency.ADJACENCY
    link: int
    address: bytes
    turns_back: bool = False  # it also forwards the packets that came in on its link
    group: int = 0  # with `lane`, the buckets of a resilient group that alone use it
    lane: int = 0
    any_target: bool = False  # it punts all that any gateway on its link might redirect
    nexthop: int = 0  # the object that it is watched for

    def build(self, build: Build) -> Action:
        action: Action
        if isinstance(way := _way_to(build, self.link, self.address), Stop):
            action = way
        else:
            turns_back = self.turns_back or redirects.needs_second_id(
                build, self.link, self.address
            )
            action = Forward(
                port=way.port,
                interface=build.refer((EgressLink if turns_back else InterfaceId)(self.link)),
                vlan=way.vlan,
                source_mac=int.from_bytes(way.source_mac, "big"),
                destination_mac=int.from_bytes(way.destination_mac, "big"),
            )
            if not self.any_target:
                action = redirects.limit(build, action, self.link, self.address)
        build.put(tables.ADJACENCIES, build.id, (), action)
        return action


def obstacle(build: Build, link: int, address: bytes) -> Stop | None:
    """Why the data plane cannot send to a neighbour now."""
    way = _way_to(build, link, address)
    return way if isinstance(way, Stop) else None


class _Way(NamedTuple):
    port: int
    vlan: int
    source_mac: bytes
    destination_mac: bytes


def _way_to(build: Build, link: int, address: bytes) -> _Way | Stop:
    at = place(build, link)
    neighbour = build.read(build.state.neighbours, (link, address))
    if not (at and at.live):
        return Stop(Reason.LINK_DOWN)
    if not (neighbour and neighbour.mac):
        return Stop(Reason.UNRESOLVED)
    if macvlans.is_sibling(build, at, neighbour.mac):
        return Stop(Reason.FOREIGN_LINK)
    out = bridging.way_out(build, at, neighbour.mac) if at.is_bridged else (at.port.number, at.vlan)
    return out if isinstance(out, Stop) else _Way(*out, at.link.mac, neighbour.mac)


@dataclass(frozen=True)
class NeighbourEntry(Recipe):
    """Lets routes without a gateway reach a neighbour. `hosts.py` says when one is needed."""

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
