"""Spreads a table at random over the nexthops, and picks destinations with their right answers.

The answers come from a plain search that shares nothing with any of the lookups being measured.
"""

import random
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from bench.table import Prefix, PrefixTable, TableFamily, parse_prefix
from fibmirror.errors import FibmirrorError

HOPS = 16
MOST_HOPS = 4000

# The testbed's own ranges, and what no router forwards. Routes inside them are left out.
RESERVED = [
    parse_prefix(text)
    for text in (
        *("198.18.0.0/15", "0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"),
        *("2001:2::/48", "::/8", "fe80::/9", "ff00::/8"),
    )
]


class Destination(NamedTuple):
    address: int
    hop: int


class Workload:
    """`routes` maps each prefix to a hop below `hops`. A family with no routes is absent.

    With `own_hops`, prefixes share a hop if the table gives them the same nexthop.
    """

    def __init__(self, table: PrefixTable, seed: int = 0, own_hops: bool = False) -> None:
        self.name = table.name
        self.own_hops = own_hops
        self.routes: dict[TableFamily, dict[Prefix, int]] = {}
        self._chance = random.Random(seed)
        for family, prefixes in table.prefixes.items():
            if usable := _outside_reserved(family, prefixes):
                if own_hops:
                    hops = _numbered_nexthops(table, family, usable)
                else:
                    hops = self._chance.choices(range(HOPS), k=len(usable))
                self.routes[family] = dict(zip(usable, hops, strict=True))
        self.size = sum(map(len, self.routes.values()))
        self.left_out = sum(map(len, table.prefixes.values())) - self.size
        if not self.size:
            raise FibmirrorError(f"every prefix of {self.name} is reserved; give routable ones")
        self.hops = 1 + max(max(r.values()) for r in self.routes.values()) if own_hops else HOPS

    def describe(self) -> str:
        families = " and ".join(
            f"{len(routes):,} {family.label}" for family, routes in self.routes.items()
        )
        left_out = f", leaving out {self.left_out:,} in reserved ranges" if self.left_out else ""
        spread = "over their own" if self.own_hops else "at random over"
        return f"{self.name}: {families} routes {spread} {self.hops:,} nexthops{left_out}"

    def destinations(self, family: TableFamily, count: int) -> list[Destination]:
        """Random addresses in random routes, so that a /24 is as likely a target as a /8."""
        routes = self.routes[family]
        reserved = {prefix: None for each, prefix in RESERVED if each is family}
        ranges = Ranges(family, {**routes, **reserved})
        prefixes = list(routes)
        found: list[Destination] = []
        while len(found) < count:
            before = len(found)
            for network, length in self._chance.choices(prefixes, k=max(count - before, 1000)):
                address = network | self._chance.getrandbits(family.bits - length)
                if (hop := ranges.hop(address)) is not None:
                    found.append(Destination(address, hop))
            if len(found) == before:
                raise FibmirrorError(f"{self.name} covers only reserved {family.label} addresses")
        return found[:count]


class Ranges:
    """Longest-prefix match, by bisecting the address ranges that the prefixes leave."""

    def __init__(self, family: TableFamily, routes: Mapping[Prefix, int | None]) -> None:
        self.starts = [0]
        self._hops: list[int | None] = [None]
        top = 1 << family.bits
        enclosing: list[tuple[int, int | None]] = [(top + 1, None)]
        for (network, length), hop in [*sorted(routes.items()), (Prefix(top, family.bits), None)]:
            while enclosing[-1][0] <= network:
                self.starts.append(enclosing.pop()[0])
                self._hops.append(enclosing[-1][1])
            enclosing.append((network + (top >> length), hop))
            self.starts.append(network)
            self._hops.append(hop)

    def hop(self, address: int) -> int | None:
        return self._hops[bisect_right(self.starts, address) - 1]


def _numbered_nexthops(
    table: PrefixTable, family: TableFamily, prefixes: list[Prefix]
) -> list[int]:
    named = table.nexthops.get(family, {})
    if bare := next((prefix for prefix in prefixes if prefix not in named), None):
        raise FibmirrorError(
            f"{table.name} gives no nexthop for {family.show(bare.network)}/{bare.length}; "
            "write one after each prefix, or leave out --own-nexthops"
        )
    numbers: dict[str, int] = {}
    hops = [numbers.setdefault(named[prefix], len(numbers)) for prefix in prefixes]
    if len(numbers) > MOST_HOPS:
        raise FibmirrorError(
            f"{table.name} has {len(numbers):,} {family.label} nexthops, and the testbed has room "
            f"for {MOST_HOPS:,}; leave out --own-nexthops"
        )
    return hops


def _outside_reserved(family: TableFamily, prefixes: list[Prefix]) -> list[Prefix]:
    for each, (start, shortest) in RESERVED:
        if each is family:
            end = start + (1 << family.bits - shortest)
            prefixes = [p for p in prefixes if not start <= p.network < end or p.length < shortest]
    return prefixes
