"""The steps that send packets, and what may become of a packet."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fibmirror.pipeline.reasons import Reason
from harness.names import GATEWAY
from harness.packets import Packet


@dataclass(frozen=True)
class Out:
    """Forwarded by the data plane to a neighbour on a link."""

    link: str
    host: int = GATEWAY


# A Reason means that its counter rises, and that Linux gets the very frame, unless it is a drop.
Outcome = Out | Reason


def outcome(short):
    """A link's name is short for its gateway."""
    return Out(short) if isinstance(short, str) else short


@dataclass(frozen=True)
class Send:
    packet: Packet
    expected: Outcome | str
    unless_reverse_path_is_checked: Outcome | None = None


@dataclass(frozen=True)
class Spread:
    """Flows that must leave by these hops, in proportion to their weights.

    With `moves`, the flows that left otherwise in the case's last Spread made just those moves.
    """

    packets: Sequence[Packet]
    weights: Mapping[str, int]
    moves: Collection[tuple[str, str]] | None = None


@dataclass(frozen=True)
class Together:
    """Sets of packets that must each stay on one hop, and between them use every hop."""

    sets: Sequence[Sequence[Packet]]
    links: Collection[str]


@dataclass(frozen=True)
class FromLinux:
    """A frame that Linux sends on a port, which must reach the wire untouched and uncounted."""

    packet: Packet
