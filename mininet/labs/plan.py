"""What a lab is made of. A plan is data, and names no target, so it runs on any of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """`hosts` and `routers` give each node's `ip` commands, one a line.

    A host's links are eth0, eth1, ... and a router's are swp1, swp2, ..., in the order of `cables`.
    """

    picture: str
    hosts: Mapping[str, str]
    routers: Mapping[str, str]
    cables: Sequence[tuple[str, str]]
