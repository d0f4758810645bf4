"""Turns entries into the rows of a ternary table: links become zones, and large sets bits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod

from fibmirror.firewall import cubes, patterns
from fibmirror.firewall.cubes import ADDRESSES, NO, YES, AddressGroup, Cube, Field, Member
from fibmirror.firewall.steps import StepResolver
from fibmirror.firewall.walk import Ending
from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import RANGE_FIELDS, SET_BITS, Fate, FirewallKey, Pair, Ruling
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import number
from fibmirror.kernel.values import Family

# A test of an address that takes more rows than this is worth a bit.
_MOST_PREFIXES = 4
# An entry that would take more rows becomes a punt of some more packets.
_MOST_ROWS = 4096
_PLACES = {
    field: FirewallKey._fields.index(
        f"{field.name.lower()}_zone" if field in (Field.IN, Field.OUT) else field.name.lower()
    )
    for field in Field
}
_SET_PLACES = {x: FirewallKey._fields.index(f"{x.name.lower()}_sets") for x in ADDRESSES}
_RANGES = {Field[name.upper()] for name in RANGE_FIELDS}
_ANYTHING = [[each] for each in FirewallKey()[:-1]]

Row = tuple[FirewallKey, Ruling]
Bits = Mapping[Field, Mapping[AddressGroup, int]]


class Zoning:
    """Divides links into zones, such that no entry tells two links of a zone apart."""

    def __init__(self, field: Field, entries: Iterable[Ending], links: Intervals) -> None:
        signatures: dict[int, list[int]] = {each: [] for each in intervals.numbers(links)}
        tested = dict.fromkeys(each.cube.get(field, links) for each in entries)
        for place, values in enumerate(tested):
            for each in intervals.numbers(intervals.intersection(values, links)):
                signatures[each].append(place)
        kinds = {x: n for n, x in enumerate(sorted(set(map(tuple, signatures.values()))))}
        self.zones = {link: kinds[tuple(each)] for link, each in signatures.items()}
        self._links, self._count = links, len(kinds)

    def patterns(self, values: Intervals) -> list[Pair]:
        links = intervals.numbers(intervals.intersection(values, self._links))
        zones, bits = {self.zones[each] for each in links}, (self._count - 1).bit_length()
        # The numbers that no zone has may as well go with the last.
        spare = range(self._count, 1 << bits) if self._count - 1 in zones else ()
        return patterns.ternary(intervals.of((*zones, *spare)), bits)


def with_sets(entries: list[Ending], resolver: StepResolver, family: Family) -> list[Ending]:
    """Makes a set of each test of an address that takes many prefixes, as a `!=` does."""
    bits = 8 * family.size

    @cache
    def as_set(field: Field, values: Intervals) -> Cube:
        if len(patterns.prefixes(values, bits)) <= _MOST_PREFIXES:
            return {field: values}
        if values[0] == 0 and values[-1] == 1 << bits:
            return {Member(field, resolver.intern(intervals.complement(values, 1 << bits))): NO}
        return {Member(field, resolver.intern(values)): YES}

    found = []
    for entry in entries:
        cube: Cube | None = entry.cube
        for field in ADDRESSES:
            if cube and field in cube and field not in (other := as_set(field, cube[field])):
                cube = cubes.both(cubes.without(cube, field), other)
        if cube is not None:
            found.append(entry._replace(cube=cube))
    return found


def wanted_sets(entries: Iterable[Ending], field: Field, family: Family) -> list[AddressGroup]:
    """Those that get a bit: the ones that change by themselves, and then the costliest to list."""
    uses: Counter[AddressGroup] = Counter()
    negated: set[AddressGroup] = set()
    for tested, values in (each for entry in entries for each in entry.cube.items()):
        if isinstance(tested, Member) and tested.field is field:
            uses[tested.addresses] += 1
            negated.update([tested.addresses] if values == NO else [])

    def worth(each: AddressGroup) -> tuple[bool, int, bool]:
        size = len(each.named.elements or ()) if each.named else len(each.fixed) // 2
        rows = uses[each] * size * (4 * family.size if each in negated else 1)
        return bool(each.routed), rows, bool(each.named)

    return sorted(uses, key=worth, reverse=True)[:SET_BITS]


class RowMaker:
    def __init__(
        self, resolver: StepResolver, family: Family, bits: Bits, zonings: Mapping[Field, Zoning]
    ) -> None:
        self.coarsened: set[Ruling] = set()
        self._resolver = resolver
        self._family = family
        self._bits = bits
        self._zonings = zonings
        self._patterns: Callable[[Field, Intervals], list[Pair]] = cache(self._of_field)
        self._contents: Callable[[AddressGroup], Intervals | None] = cache(self._of_set)

    def rows(self, entries: Sequence[Ending], capacity: int) -> tuple[list[Row], int]:
        """Also gives how many entries fit. A row that punts everything stands for the others."""
        keys: list[tuple[tuple[Pair, ...], Ruling]] = []
        fitted = 0
        for entry in entries:
            made = list(self._expand(entry))
            if len(keys) + len(made) > capacity - (fitted + 1 < len(entries)):
                keys.append((FirewallKey()[:-1], Ruling(Fate.LEFT_OUT)))
                break
            keys += made
            fitted += 1
        made_key: Callable[..., FirewallKey] = FirewallKey
        return [(made_key(*key, len(keys) - n), x) for n, (key, x) in enumerate(keys)], fitted

    def _expand(self, entry: Ending) -> Iterator[tuple[tuple[Pair, ...], Ruling]]:
        choices, outcome = list(_ANYTHING), entry.outcome
        plain: Cube | None = {x: v for x, v in entry.cube.items() if isinstance(x, Field)}
        sets: defaultdict[Field, Pair] = defaultdict(lambda: (0, 0))
        exact = True
        for tested, values in entry.cube.items():
            if not isinstance(tested, Member) or plain is None:
                continue
            field, bit = tested.field, self._bits[tested.field].get(tested.addresses)
            if bit is not None:
                sets[field] = sets[field][0] | (values == YES) << bit, sets[field][1] | 1 << bit
            elif (listed := self._contents(tested.addresses)) is None:
                exact = False
            else:
                outside = intervals.complement(listed, 1 << 8 * self._family.size)
                plain = cubes.both(plain, {field: listed if values == YES else outside})
        if plain is None:
            return
        for tested, values in plain.items():
            assert isinstance(tested, Field)
            choices[_PLACES[tested]] = self._patterns(tested, values)
        for field, pair in sets.items():
            choices[_SET_PLACES[field]] = [pair]
        while prod(map(len, choices)) > _MOST_ROWS:
            widest = choices.index(max(choices, key=len))
            choices[widest], exact = _ANYTHING[widest], False
        if not exact:
            self.coarsened.add(outcome)
            outcome = Ruling(Fate.LEFT_OUT, outcome.rules[-1:])
        yield from ((key, outcome) for key in product(*choices))

    def _of_field(self, field: Field, values: Intervals) -> list[Pair]:
        if field in self._zonings:
            return self._zonings[field].patterns(values)
        if field in _RANGES:
            return [(start, end - 1) for start, end in intervals.runs(values)]
        cover = patterns.prefixes if field in ADDRESSES else patterns.ternary
        return cover(values, field.bits(self._family))

    def _of_set(self, addresses: AddressGroup) -> Intervals | None:
        """For a set that got no bit. None if it cannot be listed."""
        if not addresses.named:
            return addresses.fixed
        self._resolver.unfolded.add(addresses.named.name)
        elements = (addresses.named.elements or {}).values()
        if len(elements) > _MOST_ROWS or any(each.unsure for each in elements):
            return None
        return intervals.merged((number(x.first), number(x.last) + 1) for x in elements)
