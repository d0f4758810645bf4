"""Declares what a compilation knows besides the ruleset, and where in its way a packet is."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from fibmirror.kernel import intervals
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.values import Family, Link


@dataclass(frozen=True, eq=False)
class Environment:
    links: Mapping[int, Link]
    ports: frozenset[int]
    capacity: Mapping[Family, int]  # in rows
    asks_conntrack: bool
    checks_sources: bool  # whether the target can look the route to a source up
    # The families in which the local table has its turn before any other.
    local_first: frozenset[Family] = frozenset(Family)
    has_br_netfilter: bool = False

    @cached_property
    def listed(self) -> list[Link]:
        return [self.links[index] for index in sorted(self.links)]

    @cached_property
    def everywhere(self) -> Intervals:
        return intervals.between(0, len(self.links) - 1)

    @cached_property
    def interfaces(self) -> Intervals:
        """The ports and their VLANs."""
        listed = enumerate(self.listed)
        return intervals.of(n for n, x in listed if self.ports & {x.index, x.parent})

    @property
    def nowhere(self) -> Intervals:
        """The way out of a packet that has none, because of its route or its neighbour."""
        return intervals.of([len(self.links)])

    @cached_property
    def ways_out(self) -> Intervals:
        return intervals.union((self.interfaces, self.nowhere))

    def vrf_of(self, link: Link) -> Link | None:
        """A VRF is its own, for the packets that SRv6 uncovers in it."""
        found = link if link.vrf_table else self.links.get(link.master)
        return found if found and found.vrf_table else None

    def is_bridge(self, link: Link) -> bool:
        return self.links.get(link.parent, link).kind == "bridge"


class Seen(Enum):
    """Which link a hook is told of, for a packet that comes in or leaves by some link."""

    NONE = auto()
    LINK = auto()
    PARENT = auto()
    VRF = auto()  # or the link itself, outside a VRF
    UNKNOWN = auto()


class Tracking(Enum):
    NOT_YET = auto()
    UNTRACKED = auto()
    # The field STATE holds a `State`, as it does in the data plane.
    ASKED = auto()
    # The field holds Linux's own state, and the packet may be one that Linux has changed.
    ANY = auto()


@dataclass(frozen=True)
class Context:
    family: Family
    inward: Seen
    outward: Seen
    tracking: Tracking = Tracking.NOT_YET
    on_device: bool = False
    beside_conntrack: bool = False  # at its very priority, and so before it or after
    forwarded: bool = False  # its TTL is one less
    any_packet: bool = False  # and not only one that the data plane could forward
