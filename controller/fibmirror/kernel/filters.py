"""Describes what Linux does to transit packets besides routing them."""

from dataclasses import dataclass
from enum import Enum, auto

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family

EVERY_LINK = 0


class Reach(Enum):
    """Which packets a filter could touch. Only the first two can be limited to one link."""

    INGRESS = auto()
    EGRESS = auto()
    FRAGMENTS = auto()
    ICMP = auto()
    SOURCES = auto()  # those from the filter's prefixes
    DESTINATIONS = auto()
    UNKNOWN = auto()  # none that we know of: the operator has withheld the right to read them


@dataclass(frozen=True, slots=True)
class Filter:
    name: str
    bypassable: bool = True  # by --bypass-netfilter
    prefixes: frozenset[Prefix] = frozenset()
    sees_tunnels: bool = True  # its prefixes also apply to the outer headers of SRv6


FilterKey = tuple[Reach, int, Family]  # with a link, or EVERY_LINK
