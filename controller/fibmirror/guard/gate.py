"""What the guard needs from a data plane."""

from collections.abc import Set
from typing import Protocol


class Gate(Protocol):
    """Interfaces are given by id, and 0 is all of them. A method may raise TargetError."""

    key: str  # equal for two gates of one data plane

    def close(self, interfaces: Set[int]) -> None:
        """Makes these punt, in both directions, and opens none."""

    def open(self, but: Set[int]) -> None: ...

    def lease(self, until: float) -> None:
        """Has the data plane close by itself at that time, if it can."""

    def release(self) -> None:
        """Lets go of the data plane, and leaves it as it is."""


def of(kind: str, settings: str, fd: int) -> Gate:
    """Each target is imported only when it is asked for, since gRPC is slow to load."""
    if kind == "xdp":
        from fibmirror.targets.xdp.gate import XdpGate

        return XdpGate(fd)
    from fibmirror.targets.p4runtime.gate import P4Gate

    return P4Gate(settings)
