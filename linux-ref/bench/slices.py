"""Cuts a round into short slices, in which the contenders take turns.

A slow spell of the machine then falls on all of them alike, and the median of a contender's slices
leaves out those that were interrupted. Each slice follows an untimed run, which refills the caches
that the other contenders have emptied.
"""

import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from bench.results import Row

Outcome = TypeVar("Outcome")

SECONDS = 0.05
MOST = 9
_PACKETS_FOR_A_SLICE = 20_000
# However slow a contender is, a slice has many times the packets that are in flight.
_FEWEST_PACKETS = 2000


def rounds(
    turns: Mapping[str, Callable[[], Outcome]], runs: int, slices: int
) -> Iterator[dict[str, list[Outcome]]]:
    """What each contender's slices gave, round by round."""
    for _ in range(runs):
        taken: dict[str, list[Outcome]] = {name: [] for name in turns}
        for _ in range(slices):
            for name, turn in turns.items():
                taken[name].append(turn())
        yield taken


def count(packets: int) -> int:
    """The slices in a round of at most that many packets."""
    return max(min(packets // _PACKETS_FOR_A_SLICE, MOST), 1)


def paced(run: Callable[[int], float], packets: int) -> Callable[[], float]:
    """Sizes a contender's slices by its latest rate, so that a slow one takes no longer.

    `run` forwards that many packets and gives their Mpps. A round has at most `packets`.
    """
    slices = count(packets)
    if slices == 1:
        return lambda: run(packets)
    rate = 0.0

    def turn() -> float:
        nonlocal rate
        fitting = int(1e6 * SECONDS * (rate or run(_FEWEST_PACKETS)))
        rate = run(max(min(fitting, packets // slices), _FEWEST_PACKETS))
        return rate

    return turn


def add_rates(
    row: Row, contenders: Mapping[str, Callable[[int], float]], runs: int, packets: int
) -> None:
    """Adds each contender's Mpps to a row, once for each round."""
    turns = {name: paced(run, packets) for name, run in contenders.items()}
    for taken in rounds(turns, runs, count(packets)):
        for name, rates in taken.items():
            row.add(name, statistics.median(rates))
