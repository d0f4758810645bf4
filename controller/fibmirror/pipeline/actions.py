"""Defines the actions of table entries, under the names that they have in the P4 program.

A field is a bool, an enum, a number with its bits, or an `int` that a Pool names as one of its ids.
"""

import re
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import Annotated

from fibmirror.kernel.firewall import SET_BITS, ZONE_BITS, Reverse
from fibmirror.pipeline.reasons import Reason

MAX_MTU = 16383
MAX_TRACKED_SECONDS = (1 << 32) // 1000  # the kernel takes milliseconds
STATION_MARKS = 1 << 16
MAX_SEGMENTS = 6  # that a tunnel adds

Byte = Annotated[int, 8]
Mtu = Annotated[int, MAX_MTU.bit_length()]
MacBits = Annotated[int, 48]
Ipv6Bits = Annotated[int, 128]
Zone = Annotated[int, ZONE_BITS]


class Order(IntFlag):
    """How the results from the main table and the other table are ranked.

    A *short* result is one that a rule's suppress_prefixlength would suppress. It is taken in its
    turn, or with SKIP passed over, or with SKIP and LAST taken once both tables have had a turn.
    """

    OTHER_FIRST = 0
    MAIN_FIRST = 1
    MAIN_SKIP = 2
    MAIN_LAST = 4
    OTHER_SKIP = 8
    OTHER_LAST = 16


class Inspected(IntFlag):
    """Kinds of packet that are punted as FIREWALL, also when SRv6 uncovers them.

    Either IPv6 kind includes the packets whose extension headers could hide it.
    """

    NOTHING = 0
    IPV4_FRAGMENTS = 1
    IPV6_FRAGMENTS = 2
    IPV4_ICMP = 4
    IPV6_ICMP = 8


@dataclass(frozen=True, slots=True)
class Action:
    @classmethod
    def name(cls) -> str:
        return re.sub("(?<=.)([A-Z])", r"_\1", cls.__name__).lower()


@dataclass(frozen=True, slots=True)
class Stop(Action):
    reason: Reason


@dataclass(frozen=True, slots=True)
class Search(Action):
    main_table: int  # 0 for none
    other_table: int
    order: Order
    fallback: Reason


@dataclass(frozen=True, slots=True)
class Routed(Search):
    """Accepts a packet. The search applies unless an entry of the rule set gives another."""

    interface: int
    vrf: int
    rule_set: int
    hash_ports: bool
    hash_seed: Annotated[int, 32]
    view: int = 0  # shared by interfaces that route alike; with 0 no SID or policy applies
    inspected: Inspected = Inspected.NOTHING
    firewall: int = 0  # 0 if no rule touches what comes in on it
    zone: Zone = 0
    checks_source: bool = False  # whether the firewall wants the route to the source
    bridge_port: int = 0  # unless it is 0, the source MAC must be among that one's stations
    proxy_ndp: bool = False  # punts neighbour discovery, and what could hide it
    linux_seed: Annotated[int, 32] = 0  # with it, flows are hashed as Linux hashes them


@dataclass(frozen=True, slots=True)
class Heard(Action):
    """Lets a station's frame in, and sets a mark by which the controller keeps it from ageing."""

    mark: Annotated[int, (STATION_MARKS - 1).bit_length()]  # 0 is never read


@dataclass(frozen=True, slots=True)
class UseNexthop(Action):
    nexthop: int
    is_short: bool = False


@dataclass(frozen=True, slots=True)
class UseSubtree(Action):
    subtree: int


@dataclass(frozen=True, slots=True)
class Throw(Action):
    pass


@dataclass(frozen=True, slots=True)
class Via(Action):
    adjacency: int
    mtu: Mtu


@dataclass(frozen=True, slots=True)
class WatchedVia(Via):
    """A Via that is passed over while its adjacency's watch has failed. P4 has no such action."""


@dataclass(frozen=True, slots=True)
class PortVia(Via):
    """A group's Via with a P4Runtime `watch_port`, which the switch skips while it is down."""

    port: Annotated[int, 32]

    @property
    def member(self) -> Via:
        return Via(self.adjacency, self.mtu)


@dataclass(frozen=True, slots=True)
class Watch(Action):
    """The hop has failed while this port has no carrier."""

    port: Annotated[int, 28]


@dataclass(frozen=True, slots=True)
class Backup(Action):
    """Takes over once every member has failed. Each has more than 2^-sweep_bits of the hashes."""

    nexthop: int  # 0 for a group that has no backup, and needs a longer sweep than is usual
    sweep_bits: Annotated[int, 4]  # 0 for a single member


@dataclass(frozen=True, slots=True)
class Connected(Action):
    interface: int
    mtu: Mtu


@dataclass(frozen=True, slots=True)
class Group(Action):
    """An action selector's members with their weights. Not itself an action of the program."""

    members: tuple[tuple[Action, int], ...]

    @staticmethod
    def of(weights: dict[Action, int]) -> "Group":
        return Group(tuple(sorted(weights.items(), key=repr)))


@dataclass(frozen=True, slots=True)
class OrderedGroup(Group):
    """Members that divide Linux's hash in this order, as its hops do. A member may recur."""


@dataclass(frozen=True, slots=True)
class Modulo(Action):
    """Linux takes the remainder of its hash by this for the bucket of a resilient group."""

    buckets: Annotated[int, 16]


@dataclass(frozen=True, slots=True)
class UseAdjacency(Action):
    adjacency: int


@dataclass(frozen=True, slots=True)
class Forward(Action):
    port: Annotated[int, 32]
    interface: int
    vlan: Annotated[int, 12]
    source_mac: MacBits
    destination_mac: MacBits
    # As a gateway, the neighbour is named in a redirect only for IPv6 to this address, unless that
    # is 0, and only for IPv4 from this subnet.
    gateway: Ipv6Bits = 0
    subnet: Annotated[int, 32] = 0
    netmask: Annotated[int, 32] = 0


@dataclass(frozen=True, slots=True)
class Shadow(Action):
    """Inside a SID's prefix but not the SID's: routed as if the table had missed."""


@dataclass(frozen=True, slots=True)
class Endpoint(Search):
    """Takes the place of the interface's search and rule set, and leaves the packet no view.

    The screens, rules, routes and neighbours then see the packet as this action will leave it.
    A search of no table that falls back to FORWARDED sends the packet to `nexthop`.
    """

    rule_set: int
    nexthop: int
    sid: int  # the counter of forwarded packets


@dataclass(frozen=True, slots=True)
class NextSegment(Endpoint):
    pop: bool  # also removes the SRH; only for Shape.LAST_SEGMENT


@dataclass(frozen=True, slots=True)
class Bind(Endpoint):
    """Goes to the next segment, and then as Push."""

    tunnel: int
    overhead: Annotated[int, 16]


class Csid(IntEnum):
    """The bits of a compressed SID's locator block and of its function."""

    F32_16 = 0
    F32_32 = 1
    F48_16 = 2

    @property
    def bits(self) -> tuple[int, int]:
        block, function = self.name.removeprefix("F").split("_")
        return int(block), int(function)


@dataclass(frozen=True, slots=True)
class ShiftSid(Endpoint):
    """Moves the bits after the function up to the block, and fills the end with zeros."""

    format: Csid


@dataclass(frozen=True, slots=True)
class Decapsulate(Endpoint):
    """The inner packet must fill the outer one. Of the outer header only the source is screened."""

    vrf: int
    hash_ports: bool


@dataclass(frozen=True, slots=True)
class Push(Action):
    """A member of a policy. The hop of `nexthop` is chosen by a second hash, with the ports."""

    tunnel: int
    nexthop: int
    overhead: Annotated[int, 16]  # the bytes that the tunnel adds, counted against the MTU


class Label(IntEnum):
    """The outer flow label."""

    ZERO = 0
    COPY = 1  # the inner one, and zero for IPv4
    HASH = 2  # of the inner addresses, protocol and ports


@dataclass(frozen=True, slots=True)
class Encapsulate(Action):
    """Adds an IPv6 header, and unless `count` is 0 an SRH with that many of the tunnel's segments.

    The inner header keeps its TTL. Around IPv6 the traffic class is copied and the hop limit is
    the inner one less 1. Around IPv4 they are 0 and `hop_limit`.
    """

    source: Ipv6Bits
    destination: Ipv6Bits
    hop_limit: Byte
    label: Label
    count: Byte
    segments_left: Byte


@dataclass(frozen=True, slots=True)
class Insert(Action):
    """Adds an SRH with the old destination and then `count` segments, all of them left."""

    destination: Ipv6Bits
    count: Byte


@dataclass(frozen=True, slots=True)
class Segments(Action):
    """In the order of the SRH, so the last to be visited comes first."""

    s0: Ipv6Bits
    s1: Ipv6Bits = 0
    s2: Ipv6Bits = 0
    s3: Ipv6Bits = 0
    s4: Ipv6Bits = 0
    s5: Ipv6Bits = 0


@dataclass(frozen=True, slots=True)
class RpFilter(Action):
    strict: bool


@dataclass(frozen=True, slots=True)
class ReversePath(Search):
    """How Linux looks a source up: as if the reply came in on the packet's *outgoing* interface."""

    vrf: int
    rule_set: int
    named_by_rules: bool


@dataclass(frozen=True, slots=True)
class Accept(Action):
    pass


@dataclass(frozen=True, slots=True)
class Permit(Action):
    """Leaves a packet to its route."""

    hits: int  # the counter, or 0


@dataclass(frozen=True, slots=True)
class Intercept(Action):
    """With CONNTRACK, a target that can ask it does, and looks the packet up again."""

    reason: Reason
    hits: int


@dataclass(frozen=True, slots=True)
class InZone(Action):
    zone: Zone


@dataclass(frozen=True, slots=True)
class InSets(Action):
    sets: Annotated[int, SET_BITS]


@dataclass(frozen=True, slots=True)
class Leads(Action):
    reverse: Reverse


@dataclass(frozen=True, slots=True)
class Track(Action):
    """Each packet of an established flow gives it this timeout, if its checksum passes."""

    seconds: Annotated[int, MAX_TRACKED_SECONDS.bit_length()]
    checksum: bool
