"""Represents a set of numbers by its edges: where each run starts, and where it ends.

A run ends one past its last number. The edges ascend, so equal sets are equal tuples.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Intervals = tuple[int, ...]


def between(first: int, last: int) -> Intervals:
    return (first, last + 1) if first <= last else ()


def of(numbers: Iterable[int]) -> Intervals:
    return merged((number, number + 1) for number in numbers)


def merged(runs: Iterable[tuple[int, int]]) -> Intervals:
    """The runs may overlap, and come in any order."""
    edges: list[int] = []
    for start, end in sorted(runs):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        elif start < end:
            edges += start, end
    return tuple(edges)


def runs(values: Intervals) -> Iterator[tuple[int, int]]:
    return zip(values[::2], values[1::2], strict=True)


def numbers(values: Intervals) -> Iterator[int]:
    return (number for run in runs(values) for number in range(*run))


def contains(values: Intervals, number: int) -> bool:
    return bisect_right(values, number) % 2 == 1


def union(sets: Iterable[Intervals]) -> Intervals:
    return merged(run for each in sets for run in runs(each))


def complement(values: Intervals, end: int) -> Intervals:
    """Within the numbers from 0 up to, and not including, `end`."""
    edges = values[1:] if values[:1] == (0,) else (0, *values)
    return edges[:-1] if edges[-1:] == (end,) else (*edges, end)


def intersection(one: Intervals, other: Intervals) -> Intervals:
    """It takes time by the smaller set, and by the result."""
    if len(one) > len(other):
        one, other = other, one
    if len(other) == 2 and one:
        start, end = max(one[0], other[0]), min(one[1], other[1])
        return (start, end) if start < end else ()
    edges: list[int] = []
    for start, end in runs(one):
        first, last = bisect_right(other, start), bisect_left(other, end)
        edges += (start,) * (first % 2) + other[first:last] + (end,) * (last % 2)
    return tuple(edges)


def difference(one: Intervals, other: Intervals) -> Intervals:
    return intersection(one, complement(other, max(one[-1:] + other[-1:], default=1)))
