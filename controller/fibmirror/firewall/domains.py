"""Turns a test of an operand's values into the packets that it holds for."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from fibmirror.firewall.cubes import Cube, Field, Match, TestedCube, both
from fibmirror.kernel import intervals
from fibmirror.kernel.intervals import Intervals
from fibmirror.process.pacing import in_order


class Domain(Protocol):
    def where(self, values: Intervals) -> Match: ...


@dataclass(frozen=True)
class Unknown:
    doubt: str

    def where(self, values: Intervals) -> Match:
        return [TestedCube({}, self.doubt)] if values else []


@dataclass(frozen=True)
class Direct:
    """The operand is the top `bits` of a field, of which the last `masked` are set to 0."""

    field: Field
    field_bits: int
    bits: int
    masked: int = 0

    def where(self, values: Intervals) -> Match:
        shift = self.field_bits - self.bits + self.masked
        if shift:
            edges = tuple(-(-edge >> self.masked) << shift for edge in values)
            values = intervals.merged(intervals.runs(edges))
        if values == (0, 1 << self.field_bits):
            return [TestedCube({})]
        return [TestedCube({self.field: values})] if values else []

    @property
    def is_whole(self) -> bool:
        return self.bits == self.field_bits and not self.masked


class ListedValues:
    """Has every result that each value of a small field can give. None stands for any result."""

    def __init__(
        self, field: Field | None, results: Iterable[tuple[int, int | None]], doubt: str
    ) -> None:
        """With no field, every value is 0."""
        self._field = field
        self._doubt = doubt
        pairs = set(results)
        known = in_order((result, value) for value, result in pairs if result is not None)
        self._results = [result for result, _ in known]
        self._values = [value for _, value in known]
        self._unknown = {value for value, result in pairs if result is None}
        self._possible = Counter(value for value, _ in pairs)
        self._answers: dict[Intervals, Match] = {}

    def where(self, values: Intervals) -> Match:
        if values not in self._answers:
            self._answers[values] = self._answer(values)
        return self._answers[values]

    def _answer(self, values: Intervals) -> Match:
        hits: Counter[int] = Counter()
        for run in intervals.runs(values):
            start, end = (bisect_left(self._results, edge) for edge in run)
            hits.update(self._values[start:end])
        sure = {value for value, count in hits.items() if count == self._possible[value]}
        kinds = ((hits.keys() | self._unknown) - sure, self._doubt), (sure, "")
        return [TestedCube(self._cube(some), doubt) for some, doubt in kinds if some]

    def _cube(self, some: set[int]) -> Cube:
        whole = self._field is None or len(some) == len(self._possible)
        return {} if whole or self._field is None else {self._field: intervals.of(some)}


@dataclass(frozen=True)
class Within:
    """Another domain for some packets. For the `others`, any test may hold."""

    inner: Domain
    cube: Cube
    others: Match

    def where(self, values: Intervals) -> Match:
        found = ((both(self.cube, each.cube), each.doubt) for each in self.inner.where(values))
        return [
            *self.others,
            *(TestedCube(cube, doubt) for cube, doubt in found if cube is not None),
        ]
