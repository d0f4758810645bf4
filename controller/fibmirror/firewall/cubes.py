"""Describes a set of packets as a cube: for each of some fields, the values that it may have."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from fibmirror.kernel import intervals
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import NftSet
from fibmirror.kernel.values import Family


class Field(IntEnum):
    """Those of FirewallKey, but that IN and OUT are positions in the list of all links."""

    IN = auto()
    OUT = auto()
    SOURCE = auto()
    DESTINATION = auto()
    PROTOCOL = auto()
    TOS = auto()
    TTL = auto()
    TCP_FLAGS = auto()
    FRAGMENT = auto()
    OPAQUE = auto()
    TUNNEL = auto()
    STATE = auto()
    REVERSE = auto()
    LENGTH = auto()
    SOURCE_PORTS = auto()
    DESTINATION_PORTS = auto()

    def bits(self, family: Family) -> int:
        return 8 * family.size if self in ADDRESSES else _BITS[self]


ADDRESSES = Field.SOURCE, Field.DESTINATION
PORTS = Field.SOURCE_PORTS, Field.DESTINATION_PORTS
_BITS = {
    **dict.fromkeys((Field.IN, Field.OUT), 32),
    **dict.fromkeys((Field.PROTOCOL, Field.TOS, Field.TTL, Field.TCP_FLAGS), 8),
    **dict.fromkeys((Field.OPAQUE, Field.TUNNEL), 1),
    **dict.fromkeys((Field.STATE, Field.REVERSE), 2),
    **dict.fromkeys((Field.LENGTH, *PORTS), 16),
    Field.FRAGMENT: 4,
}


@dataclass(frozen=True, eq=False)
class AddressGroup:
    """Too many to list in each cube, or such that they change with no new compilation.

    They are fixed values, the elements of a named set, or what the kernel's routes say.
    """

    fixed: Intervals = ()
    named: NftSet | None = None
    routed: str = ""


# The sources that are routed out of a link on which state matters, and the router's own addresses.
TRACKED_SOURCES, OWN_ADDRESSES = AddressGroup(routed="tracked"), AddressGroup(routed="own")


class Member(NamedTuple):
    """As a field, it is 1 if that address of the packet is among these."""

    field: Field
    addresses: AddressGroup


Cube = dict[Field | Member, Intervals]
NO, YES = intervals.of([0]), intervals.of([1])


def both(one: Cube, other: Cube) -> Cube | None:
    """None if no packet is in both. It is `one` itself if the other takes nothing from it."""
    found = one
    for field, values in other.items():
        held = one.get(field)
        if held is not None:
            values = values if held == values else intervals.intersection(held, values)
            if values == held:
                continue
        if not values:
            return None
        if found is one:
            found = dict(one)
        found[field] = values
    return found


def without(cube: Cube, *fields: Field) -> Cube:
    return {field: values for field, values in cube.items() if field not in fields}


def distinct(cubes: Iterable[Cube]) -> list[Cube]:
    return list({frozenset(cube.items()): cube for cube in cubes}.values())


class TestedCube(NamedTuple):
    """Packets that a test holds for, or with a `doubt` may hold for."""

    cube: Cube
    doubt: str = ""


# Doubts that only unusual packets raise, so that the rule still counts as offloaded.
OPAQUE, UNASKED, UNUSUAL = "no transport header", "conntrack", "an unusual packet"
MINOR_DOUBTS = OPAQUE, UNASKED, UNUSUAL

Match = list[TestedCube]
ALWAYS: Match = [TestedCube({})]


def product(one: Match, other: Match) -> Match:
    return [
        TestedCube(cube, _graver(left.doubt, right.doubt))
        for left in one
        for right in other
        if (cube := both(left.cube, right.cube)) is not None
    ]


def _graver(one: str, other: str) -> str:
    return other if other and (not one or one in MINOR_DOUBTS) else one
