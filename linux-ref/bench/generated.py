"""Generates a table with the Internet's mix of families and prefix lengths, as of 2026.

The shape matters to a trie as much as the lengths do. Real prefixes cluster in allocations, a few
of which hold very many, so these do too.
"""

import itertools
import random
from dataclasses import dataclass

from bench.table import Prefix, PrefixTable, TableFamily, parse_prefix

FULL_SIZE = 1_288_500


@dataclass(frozen=True)
class TableShape:
    share: float
    regions: list[str]
    allocation_length: int
    routes_per_allocation: int
    weight_of_length: dict[int, int]


# fmt: off
SHAPES = {
    TableFamily.IPV4: TableShape(
        share=0.809,
        regions=[f"{octet}.0.0.0/8" for octet in range(1, 224) if octet not in (10, 127, 198)],
        allocation_length=16,
        routes_per_allocation=30,
        weight_of_length={
            8: 1, 9: 1, 10: 4, 11: 9, 12: 29, 13: 56, 14: 115, 15: 204, 16: 1310, 17: 800,
            18: 1280, 19: 2450, 20: 4380, 21: 5030, 22: 10900, 23: 10350, 24: 63070,
        },
    ),
    TableFamily.IPV6: TableShape(
        share=0.191,
        regions=["2400::/12", "2600::/12", "2800::/12", "2a00::/12", "2a10::/12", "2c00::/12"],
        allocation_length=32,
        routes_per_allocation=8,
        weight_of_length={
            20: 10, 24: 30, 28: 70, 29: 2210, 30: 340, 31: 140, 32: 10860, 33: 2200, 34: 2110,
            35: 750, 36: 3830, 37: 490, 38: 1090, 39: 740, 40: 9380, 41: 690, 42: 1190, 43: 590,
            44: 10100, 45: 1830, 46: 2290, 47: 3630, 48: 45440,
        },
    ),
}
# fmt: on


def table(size: int = FULL_SIZE, seed: int = 0) -> PrefixTable:
    chance = random.Random(seed)
    ipv4 = round(size * SHAPES[TableFamily.IPV4].share)
    counts = {TableFamily.IPV4: ipv4, TableFamily.IPV6: size - ipv4}
    return PrefixTable(
        "generated", {family: _prefixes(family, count, chance) for family, count in counts.items()}
    )


def _prefixes(family: TableFamily, count: int, chance: random.Random) -> list[Prefix]:
    shape = SHAPES[family]
    regions = [parse_prefix(region)[1] for region in shape.regions]
    allocations = [
        _inside(family, chance.choice(regions), shape.allocation_length, chance)
        for _ in range(count // shape.routes_per_allocation + 1)
    ]
    popularity = list(itertools.accumulate(chance.lognormvariate(0, 1.5) for _ in allocations))

    def candidate(length: int) -> Prefix:
        if length <= shape.allocation_length:
            return _inside(family, chance.choice(regions), length, chance)
        (allocation,) = chance.choices(allocations, cum_weights=popularity)
        return _inside(family, allocation, length, chance)

    found: set[Prefix] = set()
    lengths, weights = zip(*shape.weight_of_length.items(), strict=True)
    for length in chance.choices(lengths, weights, k=count):
        # A table far beyond today's size runs out of short prefixes, and gets longer ones.
        tries = (candidate(min(length + n // 20, family.bits)) for n in itertools.count())
        found.add(next(prefix for prefix in tries if prefix not in found))
    return sorted(found)


def _inside(family: TableFamily, outer: Prefix, length: int, chance: random.Random) -> Prefix:
    subnet = chance.getrandbits(length - outer.length)
    return Prefix(outer.network | subnet << family.bits - length, length)
