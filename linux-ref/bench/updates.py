"""Reads a day of BGP updates from files, or generates one."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import table
from bench.table import Prefix, TableFamily, parse_prefix
from bench.workload import RESERVED
from fibmirror.errors import FibmirrorError

# As on a real day: updates for each route of the table, and the share that withdraw.
_UPDATES_A_ROUTE = 2
_WITHDRAWALS = 0.025


class Update(NamedTuple):
    announces: bool
    family: TableFamily
    prefix: Prefix


def read(paths: Sequence[Path]) -> list[Update]:
    """Files of `A prefix` and `W prefix` lines, interleaved so that they all end together."""
    days = [_read(path) for path in paths]
    timed = [(n / len(day), each) for day in days for n, each in enumerate(day)]
    return [each for _, each in sorted(timed, key=lambda pair: pair[0])]


def _read(path: Path) -> list[Update]:
    known: dict[str, Update | None] = {}
    day = []
    for number, line in enumerate(table.read_text(path).splitlines(), 1):
        if line not in known:
            try:
                known[line] = _parse(line)
            except ValueError as error:
                raise FibmirrorError(f"{path}, line {number}: {error}") from None
        if update := known[line]:
            day.append(update)
    if not day:
        raise FibmirrorError(f"{path} holds no updates; write one a line, such as A 192.0.2.0/24")
    return day


def _parse(line: str) -> Update | None:
    """None for a line with no update, or with one for the testbed's own ranges."""
    words = line.partition("#")[0].replace(",", " ").split()
    if not words:
        return None
    if len(words) != 2 or words[0].upper() not in ("A", "W"):
        raise ValueError(f"{line.strip()[:60]!r} is not A or W and then a prefix")
    family, prefix = parse_prefix(words[1])
    inside = (
        each is family
        and prefix.length >= length
        and prefix.network ^ network < 1 << family.bits - length
        for each, (network, length) in RESERVED
    )
    return None if any(inside) or not prefix.length else Update(words[0] in "Aa", family, prefix)


def generate(routes: Mapping[TableFamily, Mapping[Prefix, int]], seed: int) -> list[Update]:
    """As on a real day, most routes stay as they are and a few change again and again."""
    chance = random.Random(seed)
    every = [(family, prefix) for family, hops in routes.items() for prefix in hops]
    restless = chance.sample(every, len(every) // 4 + 1)
    weights = [chance.paretovariate(1.2) for _ in restless]
    chosen = chance.choices(restless, weights, k=_UPDATES_A_ROUTE * len(every))
    return [Update(chance.random() > _WITHDRAWALS, *each) for each in chosen]
