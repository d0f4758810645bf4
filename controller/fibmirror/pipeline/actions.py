"""What a table entry does. Classes and fields have the names that they have in the P4 program."""

import re
from dataclasses import dataclass
from enum import IntFlag

from fibmirror.pipeline.reasons import Reason

MAX_MTU = 16383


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
    hash_seed: int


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
    mtu: int


@dataclass(frozen=True, slots=True)
class Connected(Action):
    interface: int
    mtu: int


@dataclass(frozen=True, slots=True)
class Group(Action):
    """An action selector's members with their weights. Not itself an action of the program."""

    members: tuple[tuple[Action, int], ...]

    @staticmethod
    def of(weights: dict[Action, int]) -> "Group":
        return Group(tuple(sorted(weights.items(), key=repr)))


@dataclass(frozen=True, slots=True)
class UseAdjacency(Action):
    adjacency: int


@dataclass(frozen=True, slots=True)
class Forward(Action):
    port: int
    interface: int
    vlan: int
    source_mac: int
    destination_mac: int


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
