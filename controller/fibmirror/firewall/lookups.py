"""Turns a lookup in a set or a verdict map into the packets that find each result.

A concatenation is taken apart one field at a time, with its most varied address last. So a set of
many addresses and a few ports becomes one large set of addresses for each port.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from fibmirror.firewall.cubes import (
    ADDRESSES,
    NO,
    UNUSUAL,
    YES,
    AddressGroup,
    Match,
    Member,
    TestedCube,
)
from fibmirror.firewall.cubes import product as narrowed
from fibmirror.firewall.domains import Direct, Domain
from fibmirror.kernel import intervals
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import Code, Element, Lookup, NftSet, Verdict, number

# A set of addresses with more runs than this is kept out of the cubes.
MOST_RUNS = 4
_MOST_CHOICES = 4096
_WORK_FOR_EACH_ELEMENT = 16
_FOUND = Verdict(Code.CONTINUE)
_UNSURE = Verdict(Code.OTHER, "unsure")

Intern = Callable[[Intervals], AddressGroup]
# None for the packets that find no element.
Results = dict[Verdict | None, Match]


class _SetRow(NamedTuple):
    spans: tuple[tuple[int, int], ...]
    result: Verdict


class _TooCostly(Exception):
    pass


def is_address(domain: Domain) -> bool:
    return isinstance(domain, Direct) and domain.field in ADDRESSES and domain.is_whole


def is_plain(lookup: Lookup, found: NftSet, domains: Sequence[Domain]) -> bool:
    """Whether it is a named set of addresses, whose elements can come and go by themselves."""
    simple = not (found.anonymous or found.catch_all or lookup.gives_verdict)
    return simple and len(domains) == 1 and is_address(domains[0])


def in_plain(found: AddressGroup, domain: Domain) -> Results:
    assert isinstance(domain, Direct)
    member = Member(domain.field, found)
    return {_FOUND: [TestedCube({member: YES})], None: [TestedCube({member: NO})]}


def in_elements(
    lookup: Lookup, found: NftSet, domains: Sequence[Domain], intern: Intern
) -> Results:
    assert found.elements is not None
    sizes = [each.size for each in lookup.operands]
    starts = accumulate((-(-size // 4) * 4 for size in sizes), initial=0)
    cuts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
    elements = list(found.elements.values())
    order = sorted(
        range(len(cuts)),
        key=lambda n: (is_address(domains[n]), len({each.first[cuts[n]] for each in elements})),
    )
    rows = [
        _SetRow(
            tuple((number(x.first[cuts[n]]), number(x.last[cuts[n]]) + 1) for n in order),
            _result(lookup, x),
        )
        for x in elements
    ]
    missing = _result(lookup, found.catch_all) if found.catch_all else None
    splitter = _Splitter([(domains[n], 1 << 8 * sizes[n]) for n in order], missing, intern)
    try:
        return splitter.split(rows)
    except _TooCostly:
        # Only its last field is then used, to tell which packets are certainly not in it.
        coarse = [_SetRow(row.spans[-1:], _UNSURE) for row in rows]
        last = [(domains[order[-1]], 1 << 8 * sizes[order[-1]])]
        doubt = f"@{found.name.name}, which has too many combinations"
        return _Splitter(last, missing, intern, doubt).split_one(coarse)


def _result(lookup: Lookup, element: Element) -> Verdict:
    return _UNSURE if element.unsure else (lookup.gives_verdict and element.verdict) or _FOUND


class _Splitter:
    def __init__(
        self,
        fields: list[tuple[Domain, int]],
        missing: Verdict | None,
        intern: Intern,
        doubt: str = UNUSUAL,
    ) -> None:
        """Each field is a domain, and the number of its values."""
        self._fields = fields
        self._missing = missing
        self._intern = intern
        self._doubt = doubt
        self._results: defaultdict[Verdict | None, Match] = defaultdict(list)
        self._choices = self._work = 0

    def split(self, rows: list[_SetRow]) -> Results:
        self._work = _WORK_FOR_EACH_ELEMENT * (len(rows) + _MOST_CHOICES)
        self._descend(rows, 0, [TestedCube({})])
        return self._finished()

    def split_one(self, rows: list[_SetRow]) -> Results:
        """For one field, and rows that all have one result."""
        inside = intervals.merged(row.spans[0] for row in rows)
        outside = intervals.complement(inside, self._fields[0][1])
        self._results[_UNSURE] += self._where(0, inside)
        self._results[self._missing] += self._where(0, outside)
        return self._finished()

    def _finished(self) -> Results:
        """Whoever wants only the packets that find nothing must doubt the unsure ones as well."""
        unsure = [TestedCube(each.cube, self._doubt) for each in self._results.pop(_UNSURE, ())]
        for result in (_FOUND, None) if unsure else ():
            self._results[result] = unsure + self._results[result]
        return dict(self._results)

    def _descend(self, rows: list[_SetRow], depth: int, so_far: Match) -> None:
        if depth == len(self._fields) - 1:
            runs: defaultdict[Verdict | None, list[tuple[int, int]]] = defaultdict(list)
            for run, inside in self._sweep(rows, depth):
                results: set[Verdict | None] = {row.result for row in inside} or {self._missing}
                runs[results.pop() if len(results) == 1 else _UNSURE].append(run)
            for result, some in runs.items():
                found = narrowed(so_far, self._where(depth, intervals.merged(some)))
                self._results[result] += found
                self._choices += len(found)
            if self._choices > _MOST_CHOICES:
                raise _TooCostly
            return
        # Values of this field after which the same is left go together.
        alike: defaultdict[frozenset[_SetRow], list[tuple[int, int]]] = defaultdict(list)
        for run, inside in self._sweep(rows, depth):
            done = ((0, 0),) * (depth + 1)
            alike[frozenset(_SetRow(done + x.spans[depth + 1 :], x.result) for x in inside)].append(
                run
            )
        for rest, some in alike.items():
            if found := narrowed(so_far, self._where(depth, intervals.merged(some))):
                self._descend(list(rest), depth + 1, found)

    def _sweep(
        self, rows: list[_SetRow], depth: int
    ) -> Iterator[tuple[tuple[int, int], set[_SetRow]]]:
        """Every run of a field's values between two edges, with the rows that it is in."""
        opening: defaultdict[int, list[_SetRow]] = defaultdict(list)
        closing: defaultdict[int, list[_SetRow]] = defaultdict(list)
        for row in rows:
            opening[row.spans[depth][0]].append(row)
            closing[row.spans[depth][1]].append(row)
        inside: set[_SetRow] = set()
        for run in pairwise(sorted({0, *opening, *closing, self._fields[depth][1]})):
            inside.update(opening.get(run[0], ()))
            inside.difference_update(closing.get(run[0], ()))
            self._work -= 1 + len(inside)
            if self._work < 0:
                raise _TooCostly
            yield run, inside

    def _where(self, depth: int, values: Intervals) -> Match:
        domain, end = self._fields[depth]
        if not (isinstance(domain, Direct) and is_address(domain) and len(values) > 2 * MOST_RUNS):
            return domain.where(values) if values else []
        if values[0] == 0 and values[-1] == end:
            outside = self._intern(intervals.complement(values, end))
            return [TestedCube({Member(domain.field, outside): NO})]
        return [TestedCube({Member(domain.field, self._intern(values)): YES})]
