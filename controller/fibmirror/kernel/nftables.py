"""Defines an nftables ruleset, with each rule decoded into tests and statements.

A test compares an operand's bytes as one big-endian number, which is the order of the kernel's
memcmp. What the kernel holds in its own byte order, such as an ifindex, is compared like that too.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.values import Family


class NftFamily(IntEnum):
    INET = 1
    IP = 2
    ARP = 3
    NETDEV = 5
    BRIDGE = 7
    IP6 = 10

    @property
    def sees(self) -> tuple[Family, ...]:
        """The families of the routed packets that its chains see."""
        if self in (NftFamily.INET, NftFamily.NETDEV):
            return tuple(Family)
        return (Family(self),) if self in (NftFamily.IP, NftFamily.IP6) else ()


class Name(NamedTuple):
    """Of a chain or a set."""

    family: NftFamily
    table: str
    name: str

    def sibling(self, name: str) -> "Name":
        return Name(self.family, self.table, name)

    def __str__(self) -> str:
        return f"{self.family.name.lower()} {self.table} {self.name}"


class RuleId(NamedTuple):
    chain: Name
    handle: int  # 0 for the chain's policy
    table_handle: int  # a table that is made again gives out the same handles again

    def __str__(self) -> str:
        return f"{self.chain} " + (f"handle {self.handle}" if self.handle else "policy")


class Origin(Enum):
    NETWORK = auto()  # `key` is an offset into that header
    TRANSPORT = auto()
    META = auto()  # `key` is the name that nft has for it
    CT = auto()
    FIB = auto()
    EXTENSION = auto()  # 1 if the IPv6 header numbered `key` is present
    OPTION = auto()  # 1 if some option or chunk of the protocol numbered `key` is present
    CONSTANT = auto()  # `key` is the bytes
    MAP = auto()  # `key` is the name of the map that gave it
    UNKNOWN = auto()  # `key` says what it is


class Mask(NamedTuple):
    mask: bytes
    xor: bytes

    def apply(self, value: bytes) -> bytes:
        size = len(self.mask)
        bits = number(value.ljust(size, b"\0")[:size]) & number(self.mask) ^ number(self.xor)
        return bits.to_bytes(size, "big")


class ShiftRight(NamedTuple):
    bits: int

    def apply(self, value: bytes) -> bytes:
        shifted = int.from_bytes(value.ljust(4, b"\0"), sys.byteorder) >> self.bits
        return shifted.to_bytes(4, sys.byteorder)


@dataclass(frozen=True, slots=True)
class ToNetworkOrder:
    size: int

    def apply(self, value: bytes) -> bytes:
        own = int.from_bytes(value.ljust(self.size, b"\0")[: self.size], sys.byteorder)
        return own.to_bytes(self.size, "big")


class Operand(NamedTuple):
    origin: Origin
    key: int | str | bytes
    loaded: int  # how many bytes were loaded
    size: int  # and how many are compared
    steps: tuple[Mask | ShiftRight | ToNetworkOrder, ...] = ()

    @staticmethod
    def of(origin: Origin, key: int | str | bytes, size: int) -> "Operand":
        return Operand(origin, key, size, size)

    def then(self, step: Mask | ShiftRight | ToNetworkOrder) -> "Operand":
        return self._replace(steps=(*self.steps, step))

    def result(self, loaded: bytes) -> int:
        for step in self.steps:
            loaded = step.apply(loaded)
        return number(loaded.ljust(self.size, b"\0")[: self.size])


class Test(NamedTuple):
    operand: Operand
    values: Intervals


class AnyOf(NamedTuple):
    """Holds if all the tests of one choice do. No two choices hold at once."""

    choices: tuple[tuple[Test, ...], ...]


class Lookup(NamedTuple):
    operands: tuple[Operand, ...]  # each takes whole words of four bytes in a concatenation
    name: str
    inverted: bool = False
    gives_verdict: bool = False


class Code(IntEnum):
    DROP = 0
    ACCEPT = 1
    CONTINUE = -1
    JUMP = -3
    GOTO = -4
    RETURN = -5
    OTHER = 2  # such as queue


class Verdict(NamedTuple):
    code: Code
    chain: str = ""


class Mirrored(Enum):
    """The statements that a data plane can stand in for."""

    COUNTER = auto()
    NOTRACK = auto()
    HOTDROP = auto()  # an iptables match may drop a packet whose header it cannot read


class Statement(NamedTuple):
    """One that only Linux can carry out."""

    name: str
    # For NAT to addresses that need not be the router's own: the first and the last.
    addresses: tuple[Operand, Operand] | None = None
    changes_only_ports: bool = False
    needs_whole_flow: bool = False  # conntrack must see each packet, in both directions
    binds_flow: bool = False  # it may give the flow a helper or a flowtable, for good


Item = Test | AnyOf | Lookup | Verdict | Mirrored | Statement


class NftRule(NamedTuple):
    handle: int
    items: tuple[Item, ...]
    tracks: bool = False  # it turns connection tracking on


class NftHook(Enum):
    INGRESS = auto()
    PREROUTING = auto()
    FORWARD = auto()
    POSTROUTING = auto()
    EGRESS = auto()
    LOCAL = auto()  # input and output, and every hook of the bridge and ARP families


@dataclass
class Chain:
    name: Name
    table_handle: int = 0
    rules: list[NftRule] = field(default_factory=list)
    hook: NftHook | None = None
    priority: int = 0
    drops: bool = False  # by its policy
    is_nat: bool = False
    dormant: bool = False
    devices: frozenset[str] = frozenset()
    device_prefixes: tuple[str, ...] = ()

    def rule_id(self, handle: int = 0) -> RuleId:
        return RuleId(self.name, handle, self.table_handle)


class Element(NamedTuple):
    first: bytes
    last: bytes
    verdict: Verdict | None = None
    data: bytes = b""
    unsure: bool = False  # it is about to time out, or has a statement of its own


@dataclass(eq=False)
class NftSet:
    name: Name
    identity: tuple[int, int]  # its handle and its table's, which a set of the same name lacks
    key_size: int
    anonymous: bool = False
    has_intervals: bool = False
    dynamic: bool = False  # packets change it, or use a statement of its own
    counts: bool = False  # each element has a counter
    # None until they are read. They are changed in place, and each change is noted in `journal`.
    elements: dict[bytes, Element] | None = None
    catch_all: Element | None = None
    journal: list[tuple[Element | None, Element | None]] = field(default_factory=list)

    def put(self, key: bytes, element: Element | None) -> None:
        assert self.elements is not None
        old = self.elements.pop(key, None)
        if element:
            self.elements[key] = element
        if old != element:
            self.journal.append((old, element))


@dataclass
class Ruleset:
    chains: dict[Name, Chain] = field(default_factory=dict)
    sets: dict[Name, NftSet] = field(default_factory=dict)
    tracked: dict[Family, str] = field(default_factory=dict)  # a table that turns conntrack on

    def bases(self) -> list[Chain]:
        """The chains that are on a hook."""
        return [chain for chain in self.chains.values() if chain.hook and not chain.dormant]

    def reachable(self, bases: list[Chain]) -> Iterator[Chain]:
        """Those chains, and all that they lead to.

        The caller may read a chain's verdict maps when it is given the chain.
        """
        waiting, seen = list(bases), {chain.name for chain in bases}
        while waiting:
            yield (chain := waiting.pop())
            for name in {chain.name.sibling(each) for each in self._callees(chain)} - seen:
                seen.add(name)
                waiting.append(self.chains[name])

    def sets_of(self, chain: Chain) -> Iterator[NftSet]:
        lookups = (x for rule in chain.rules for x in rule.items if isinstance(x, Lookup))
        return (self.sets[chain.name.sibling(each.name)] for each in lookups)

    def _callees(self, chain: Chain) -> Iterator[str]:
        for item in (item for rule in chain.rules for item in rule.items):
            if isinstance(item, Verdict) and item.chain:
                yield item.chain
            elif isinstance(item, Lookup) and item.gives_verdict:
                found = self.sets[chain.name.sibling(item.name)]
                for each in (*(found.elements or {}).values(), found.catch_all):
                    # The elements are read after the chains, and so may name a newer one.
                    callee = each.verdict.chain if each and each.verdict else ""
                    if chain.name.sibling(callee) in self.chains:
                        yield callee


def number(value: bytes) -> int:
    return int.from_bytes(value, "big")
