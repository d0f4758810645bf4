"""Declares the copies of frames that a data plane makes, and how they are asked for."""

from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple, Protocol

from fibmirror.traffic.filters import EVERYTHING, Program

SAMPLE_BYTES = 128  # sFlow's usual header size
MAX_SNAP_LENGTH = 16384


class Purpose(IntFlag):
    SAMPLE = 1
    IN = 2
    OUT = 4


class Copy(NamedTuple):
    """Ports and interfaces have the data plane's numbers. Only a forwarded frame has a way out."""

    time: int  # nanoseconds since the epoch
    length: int  # of the whole frame, without its FCS
    weight: int  # the frames that a sample stands for
    in_port: int
    out_port: int
    in_interface: int  # 0 if no routed interface took it
    out_interface: int
    purpose: int
    reason: int
    frame: bytes


@dataclass(frozen=True)
class CapturePlan:
    """A frame is captured on any of `ports` and `interfaces`, or with `everywhere` on all."""

    directions: Purpose = Purpose.IN | Purpose.OUT
    snap_length: int = MAX_SNAP_LENGTH
    program: Program = EVERYTHING
    everywhere: bool = True
    ports: frozenset[int] = frozenset()
    interfaces: frozenset[int] = frozenset()


class Missed(NamedTuple):
    """Copies that were due and did not reach the controller. Neither count ever falls."""

    samples: int = 0
    frames: int = 0


class Tap(Protocol):
    """A data plane's means of copying frames. It never delays a frame in order to copy it."""

    most_samples: int  # in a second, that it can deliver with room to spare
    lossless_bytes: int  # of a capture's first copies, among which it can miss none

    def obstacle(self) -> str:
        """Why this data plane can make no copies, with the remedy. Empty if it can."""

    async def watch(self, sample_rate: int, capture: CapturePlan | None) -> None:
        """A rate of 0 takes no samples. It must be repeated each second, or the copies may stop."""

    def take(self) -> list[Copy]:
        """The next few copies. Those of a capture are in order, and have passed its filter."""

    def take_punts(self) -> list[Copy]:
        """Some of the frames that a cover may have punted. They have no interface or weight."""

    async def missed(self) -> Missed: ...
