"""States the project's speed goals, and compares a run with each."""

import math
import statistics
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from bench import names
from bench.results import OURS, Row
from fibmirror.sync.compression.compressor import MOST_WRITES


class Kind(Enum):
    TIMES = auto()  # fibmirror's advantage is at least the bound
    SHARE = auto()  # it takes at most that share of what the other takes
    AT_MOST = auto()  # its own figure, in the row's unit


class Goal(NamedTuple):
    key: str
    against: str
    kind: Kind
    bound: float


_FAMILIES = "IPv4", "IPv6"
COMPRESSION = (
    Goal(names.OWN_ENTRIES, "", Kind.AT_MOST, 38),
    Goal(names.WRITES, "", Kind.AT_MOST, 2),
    Goal(names.MOST_WRITES, "", Kind.AT_MOST, MOST_WRITES),
    Goal(names.DRIFT, "", Kind.AT_MOST, 110),
    Goal(names.COMPRESSED_LOADING, names.WITHOUT, Kind.SHARE, 1.5),
)
LOOP = (
    *(Goal(x, "", Kind.AT_MOST, names.LONGEST_HOLD_MS) for x in (names.HOLD, names.NEIGHBOUR_HOLD)),
    Goal(names.NEIGHBOUR_MEMORY, "", Kind.AT_MOST, 2048),
    Goal(names.NEIGHBOUR_IDLE, "", Kind.AT_MOST, 2),
    Goal(names.NEIGHBOUR_RESTART, names.FIRST_LOAD, Kind.SHARE, 1),
)
BUSY = (
    *(
        Goal(key, "", Kind.AT_MOST, 3)
        for key in (names.BUSY_STEADY, names.BUSY_MOVED, names.BUSY_SHUFFLED)
    ),
    Goal(names.BUSY_CPU, "", Kind.AT_MOST, 25),
    Goal(names.BUSY_TURN, "", Kind.AT_MOST, 20),
)
GOALS = (
    *(Goal(f"{family} lookup", names.FIB_LOOKUP, Kind.TIMES, 25) for family in _FAMILIES),
    Goal(names.WORST_SHAPE, names.FIB_LOOKUP, Kind.TIMES, 6),
    Goal(names.STRUCTURES, names.FIB, Kind.SHARE, 1 / 3),
    Goal(names.STRUCTURES, "", Kind.AT_MOST, 20),
    *(
        Goal(f"{family} forwarding", against, Kind.TIMES, bound)
        for family, times, share in (("IPv4", 6.5, 0.6), ("IPv6", 8, 0.52))
        for against, bound in ((names.KERNEL, times), (names.BY_FIB, 2.5), (names.BLIND, share))
    ),
    *(
        Goal(f"{family} {flows}", names.BY_FIB, Kind.TIMES, 1.5)
        for family in _FAMILIES
        for flows in (names.ONE_FLOW, names.MANY_FLOWS)
    ),
    *(
        Goal(f"{family} {row}", against, Kind.TIMES, bound)
        for family in _FAMILIES
        for row, against, bound in (
            (names.BORDER, names.KERNEL, 6),
            (names.BORDER, names.NO_RULESET, 0.75),
            (names.DROP, names.KERNEL, 5),
            (names.ESTABLISHED, names.KERNEL, 2.5),
        )
    ),
    *(
        Goal(f"{family} {row}", names.WITHOUT, Kind.TIMES, bound)
        for family in _FAMILIES
        for row, bound in (
            (names.COUNTERS, 0.95),
            (names.IDLE_COPIES, 0.98),
            (names.SAMPLING, 0.95),
        )
    ),
    Goal(names.GATEWAY, names.PLAIN_IPV6, Kind.TIMES, 3.5),
    Goal(names.SRV6, names.KERNEL_SRV6, Kind.TIMES, 5),
    *(Goal(f"{family} on two cores", names.ONE_CORE, Kind.TIMES, 1.8) for family in _FAMILIES),
    *(Goal(f"Many {kind}", names.WITH_ONE, Kind.TIMES, 0.9) for kind in (names.RULES, names.VRFS)),
    *(Goal(f"{names.FOLLOWING}, {to}", names.BATCH, Kind.SHARE, 1.2) for to in ("XDP", "BMv2")),
    Goal(f"{names.COLD_START}, XDP", names.BATCH, Kind.SHARE, 0.25),
    Goal(f"{names.COLD_START}, BMv2", names.BATCH, Kind.SHARE, 2 / 3),
    Goal(f"{names.COLD_START}, BMv2", names.BARE_WRITER, Kind.SHARE, 1.15),
    *LOOP,
    *(Goal(f"{names.RESIDENT}, {to}", "", Kind.AT_MOST, 400) for to in ("XDP", "BMv2")),
    *COMPRESSION,
    *BUSY,
)


class GoalResult(NamedTuple):
    goal: Goal
    row: Row | None
    values: list[float]  # one for each round, in the goal's terms

    @property
    def verdict(self) -> str:
        if not self.values:
            return "lost in noise" if self.row else "not measured"
        return "met" if self.margin >= 0 else "missed"

    @property
    def margin(self) -> float:
        """How far the median is on the good side of the bound. Noise counts as the worst."""
        if not self.values:
            return -math.inf
        above = statistics.median(self.values) - self.goal.bound
        return above if self.goal.kind is Kind.TIMES else -above


def standings(rows: Sequence[Row]) -> Iterator[GoalResult]:
    """A goal that has several rows is judged by the worst of them."""
    for goal in GOALS:
        found = (
            GoalResult(goal, row, _values(goal, row))
            for row in rows
            if row.key == goal.key and {OURS, goal.against or OURS} <= row.samples.keys()
        )
        yield min(found, key=lambda each: each.margin, default=GoalResult(goal, None, []))


def _values(goal: Goal, row: Row) -> list[float]:
    if goal.kind is Kind.AT_MOST:
        return row.samples[OURS]
    ratios = row.advantage(goal.against)
    return ratios if goal.kind is Kind.TIMES else [1 / ratio for ratio in ratios]
