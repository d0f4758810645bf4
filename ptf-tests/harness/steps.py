"""Defines the steps that send packets, and the outcomes that they can expect."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fibmirror.pipeline.reasons import Reason
from harness.names import GATEWAY
from harness.packets import Packet
from harness.rewrites import Forwarded


@dataclass(frozen=True)
class Out:
    """Forwarded by the data plane to a neighbour on a link."""

    link: str
    host: int = GATEWAY
    rewrite: Callable = Forwarded()  # noqa: RUF009


def out(link, rewrite, host=GATEWAY):
    return Out(link, host, rewrite)


# A Reason means that its counter rises, and that Linux gets the very frame, unless it is a drop.
Outcome = Out | Reason
# For a packet that must reach Linux, where more than one reason would be true.
PUNTED = "punted"


def outcome(short):
    """A link's name is short for its gateway."""
    return Out(short) if isinstance(short, str) and short != PUNTED else short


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
    weights: Mapping[Out | str, int]
    moves: Collection[tuple[str, str]] | None = None


@dataclass(frozen=True)
class Together:
    """Sets of packets that must each stay on one hop, and between them use every hop."""

    sets: Sequence[Sequence[Packet]]
    links: Collection[Out | str]


@dataclass(frozen=True)
class Labelled:
    """Sets of packets whose outer flow label is a hash: one for each set, and seldom another's."""

    sets: Sequence[Sequence[Packet]]
    expected: Out


@dataclass(frozen=True)
class Counted:
    """What these packets add to `traffic()`, by the link that they came in on and by SID."""

    sends: Sequence[Send]
    by_link: Mapping[str, int]
    by_sid: Mapping[str, int]


@dataclass(frozen=True)
class Flood:
    """Punts beyond the rate of their class, among which others must all reach Linux."""

    flood: Send
    spared: Sequence[Send]


@dataclass(frozen=True)
class FromLinux:
    """A frame that Linux sends on a port, which must reach the wire untouched and uncounted."""

    packet: Packet


@dataclass(frozen=True)
class WriteEntries:
    """Fills a user's own tables from what an entries file would hold."""

    document: Mapping[str, object]
