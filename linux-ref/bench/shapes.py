"""Generates tables that are unlike the Internet's, and that tries tend to handle badly."""

import random
from collections.abc import Iterator

from bench.table import Prefix, PrefixTable, TableFamily

MOST = 1 << 20  # the addresses in a /108
DENSITIES = 1, 16, 4096
_HOSTS = TableFamily.IPV4.parse("100.64.0.0")
_SITES = TableFamily.IPV6.parse("2a00::")
_SUBNET = TableFamily.IPV6.parse("2001:db8::")


def tables(hosts: int, seed: int = 0) -> Iterator[PrefixTable]:
    """With that many host routes, or a fifth as many /48s."""
    chance = random.Random(seed)
    packed = [Prefix(_HOSTS + number, 32) for number in range(hosts)]
    yield PrefixTable(f"{hosts:,} packed /32s", {TableFamily.IPV4: packed})
    sites = max(hosts // 5, 1)
    for density in DENSITIES:
        chosen = sorted(chance.sample(range(sites * density), sites))
        name = f"{sites:,} /48s, one in {density:,}" if density > 1 else f"{sites:,} packed /48s"
        yield PrefixTable(
            name, {TableFamily.IPV6: [Prefix(_SITES + (n << 80), 48) for n in chosen]}
        )
    scattered = [Prefix(_SUBNET + n, 128) for n in chance.sample(range(MOST), hosts)]
    yield PrefixTable(f"{hosts:,} random /128s in a /108", {TableFamily.IPV6: scattered})
