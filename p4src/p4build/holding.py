"""Estimates how much of a routing table each Tofino build holds, and prints that as Markdown."""

import argparse
import gc
import random
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from bench import table as table_file
from bench.table import TableFamily
from fibmirror.compiler import tofino
from fibmirror.compiler.tofino_tables import AlpmShape
from fibmirror.errors import FibmirrorError
from p4build import fitted
from p4build.alpm import AlpmFull, AlpmTable, Node, node

# A made-up prefix is in the same block as a real one, and the block is this many bits shorter.
_NEARBY_BITS = 8


def keys_of(table: table_file.PrefixTable, family: TableFamily, shape: AlpmShape) -> list[Node]:
    """What is longer than the key has a table of its own, which is a TCAM and fills whole."""
    spare, every = family.bits - shape.key_bits, table.prefixes[family]
    return [node(address >> spare, n) for address, n in every if n <= shape.key_bits]


def first_refusal(shape: AlpmShape, prefixes: Iterable[Node]) -> int:
    """How many the table takes before it refuses one."""
    table = AlpmTable(shape)
    with suppress(AlpmFull):
        for prefix in prefixes:
            table.add(prefix)
    return table.count


def grown(prefixes: list[Node], bits: int, size: int) -> list[Node]:
    """With more, each as long as one of them and near it. There may be room for too few."""
    found, rng = set(prefixes), random.Random(0)
    for _ in range(20 * size):
        if len(found) >= size:
            break
        length = (model := rng.choice(prefixes)) & 0xFF
        found.add(model ^ node(rng.getrandbits(min(length, _NEARBY_BITS)) << bits - length, 0))
    return sorted(found)


def held(shape: AlpmShape, prefixes: list[Node]) -> int:
    """The worse of two orders: by address, as at a start, and at random, as BGP may give them."""
    ordered = grown(prefixes, shape.key_bits, shape.slots)
    shuffled = random.Random(0).sample(ordered, len(ordered))
    return min(first_refusal(shape, ordered), first_refusal(shape, shuffled))


def text(table: table_file.PrefixTable) -> str:
    families = [family for family in TableFamily if table.prefixes[family]]

    @cache
    def cells(family: TableFamily, shape: AlpmShape) -> str:
        keys = keys_of(table, family, shape)
        count = held(shape, keys) if keys else 0
        share = f"{100 * count // len(keys)}%" if keys else "-"
        return f" {shape.slots:,} | {count // 1000 * 1000:,} | {share} |"

    lines = [
        "| Build |" + "".join(f" {each.label} slots | Prefixes | Share |" for each in families),
        "|---" * (1 + 3 * len(families)) + "|",
    ]
    for build in tofino.BUILDS:
        if fit := fitted.recorded(build):
            shapes = ((each, fit.alpm[f"main.{each.name.lower()}_routes"]) for each in families)
            lines.append(f"| `{build.name}` |" + "".join(cells(*each) for each in shapes))
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="p4build.holding", description=__doc__)
    parser.add_argument("table", type=Path, help="a file with one prefix a line, perhaps gzipped")
    arguments = parser.parse_args()
    gc.disable()  # it would search millions of prefixes for cycles, again and again
    try:
        print(text(table_file.read(arguments.table)))
    except FibmirrorError as error:
        sys.exit(f"p4build: {error}")


if __name__ == "__main__":
    main()
