"""Encodes the firewall's rows as the blocks and slices that classifier.h searches."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby, islice, product
from math import inf
from operator import ne
from typing import NamedTuple

from fibmirror.kernel.firewall import RANGE_FIELDS, FirewallKey, Pair
from fibmirror.kernel.values import Family
from fibmirror.process.pacing import portions
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.structs import Chain

_KEY = "struct firewall_key"
_SLICE_BYTES = ffi.sizeof("struct slice")
_TRAIT_SHIFTS = {
    "opaque": lib.TRAIT_OPAQUE.bit_length() - 1,
    "tunnel": lib.TRAIT_TUNNEL.bit_length() - 1,
    "state": lib.TRAIT_STATE_SHIFT,
    "reverse": lib.TRAIT_REVERSE_SHIFT,
}
_ANYTHING = FirewallKey()
_CHOSEN_WITH_CARE = 8
_MERGED_AT_ONCE = 4096
_MERGED_AMONG = 8  # the latest rows
_RARE = 1 / 64

_Row = tuple[FirewallKey, int]
# For each byte of the key that it tests, the values that a row allows.
_Tests = tuple[tuple[int, frozenset[int]], ...]


def room(trie_bytes: int) -> int:
    """How many slices there are beside a trie of that size."""
    return max(trie_bytes // 3 // _SLICE_BYTES, 64)


class EncodedRows(NamedTuple):
    blocks: list[Chain]
    ends: list[tuple[FirewallKey, float]]  # how many of the blocks' rows a search for each passes

    def from_block(self, block: int) -> Iterator[FirewallKey]:
        """The rows that a search finds only in that block or a later one."""
        return (key for key, end in self.ends if end > block * lib.BLOCK_ROWS)


def encode(rows: Sequence[_Row], family: Family, most_slices: float = inf) -> EncodedRows:
    """The rows come first match first, each with the value of its action.

    It stops after the first block that could never find room, since a search ends there.
    """
    ends: dict[int, int] = {}

    def flat() -> Iterator[tuple[_Tests, int]]:
        position = 0
        for (action, _), run in groupby(_readable_first(rows), lambda x: (x[1], x[0].opaque)):
            for keys in portions((key for key, _ in run), _MERGED_AT_ONCE):
                merged = _merged(keys, family)
                last = {x: n for n, (_, some) in enumerate(merged, position + 1) for x in some}
                ends.update({x: n for x, n in last.items() if x not in ends})
                position += len(merged)
                yield from ((tests, action) for tests, _ in merged)

    blocks = []
    for some in islice(portions(flat(), lib.BLOCK_ROWS), lib.MAX_BLOCKS):
        blocks.append(_block(some, family))
        hash(blocks[-1])  # bytes keep theirs, so that the loop need not work it out
        if (most_slices := most_slices - len(blocks[-1])) < 0:
            break
    return EncodedRows(blocks, [(key, ends.get(key.priority, inf)) for key, _ in rows])


def _readable_first(rows: Sequence[_Row]) -> Sequence[_Row]:
    """Moves the rows for opaque packets, which are rare, out of the blocks that others search."""
    either = sum(key.opaque == _ANYTHING.opaque for key, _ in rows)
    if 2 * either > len(rows):
        return rows
    return [
        (key._replace(opaque=(bit, 1)), action)
        for bit in (0, 1)
        for key, action in rows
        if key.opaque in (_ANYTHING.opaque, (bit, 1))
    ]


def _merged(keys: Iterable[FirewallKey], family: Family) -> list[tuple[_Tests, list[int]]]:
    """Joins rows of one action that differ in one byte. Each comes with its keys' priorities.

    A ternary table takes a row for each combination of its fields' ranges and masks, so a single
    rule can be thousands. A slice allows any set of values, so here they are few again.
    """
    merged: list[tuple[_Tests, list[int]]] = []
    for key in keys:
        for tests in _by_bytes(key, family):
            priorities, back = [key.priority], 1
            while back <= min(len(merged), _MERGED_AMONG):
                other, theirs = merged[-back]
                if joined := _join(other, tests):
                    del merged[-back]
                    theirs += priorities
                    tests, priorities, back = joined, theirs, 0
                back += 1
            merged.append((tests, priorities))
    return merged


def _join(one: _Tests, other: _Tests) -> _Tests:
    """Empty unless both test the same bytes, and allow other values in exactly one."""
    if len(one) != len(other) or sum(differs := list(map(ne, one, other))) != 1:
        return ()
    at = differs.index(True)
    (offset, mine), (its_offset, its) = one[at], other[at]
    return (*one[:at], (offset, mine | its), *one[at + 1 :]) if offset == its_offset else ()


def _by_bytes(key: FirewallKey, family: Family) -> Iterator[_Tests]:
    """A range of two bytes is up to three rows, each of which tests the bytes apart."""
    choices: list[tuple[_Tests, ...]] = []
    value = mask = 0
    pair: Pair
    for name, pair, anything in zip(FirewallKey._fields, key[:-1], _ANYTHING, strict=False):
        if pair == anything:
            continue
        if name in _TRAIT_SHIFTS:
            value |= pair[0] << _TRAIT_SHIFTS[name]
            mask |= pair[1] << _TRAIT_SHIFTS[name]
        elif name in RANGE_FIELDS:
            choices.append(_range(name, pair))
        else:
            choices.append((_ternary(name, pair, family),))
    choices.append((_ternary("traits", (value, mask), family),))
    return (sum(some, ()) for some in product(*choices))


@cache
def _place(name: str, family: Family) -> range:
    size = ffi.sizeof(dict(ffi.typeof(_KEY).fields)[name].type)
    start = ffi.offsetof(_KEY, name)
    return range(start, start + (family.size if name in ("source", "destination") else size))


@cache
def _allowed(value: int, mask: int) -> frozenset[int]:
    return frozenset(each for each in range(256) if each & mask == value)


@lru_cache(maxsize=4096)
def _ternary(name: str, pair: Pair, family: Family) -> _Tests:
    place = _place(name, family)
    values, masks = (each.to_bytes(len(place), "big") for each in pair)
    tested = zip(place, values, masks, strict=True)
    return tuple((offset, _allowed(value, mask)) for offset, value, mask in tested if mask)


@lru_cache(maxsize=4096)
def _range(name: str, pair: Pair) -> tuple[_Tests, ...]:
    high, low = _place(name, Family.IPV4)
    by_lows: defaultdict[range, set[int]] = defaultdict(set)
    for top in range(pair[0] >> 8, (pair[1] >> 8) + 1):
        by_lows[range(max(pair[0] - (top << 8), 0), min(pair[1] + 1 - (top << 8), 256))].add(top)
    return tuple(((high, frozenset(tops)), (low, frozenset(x))) for x, tops in by_lows.items())


def _block(rows: list[tuple[_Tests, int]], family: Family) -> Chain:
    tested: defaultdict[int, dict[int, frozenset[int]]] = defaultdict(dict)
    for position, (tests, _) in enumerate(rows):
        for offset, allowed in tests:
            tested[offset][position] = allowed
    made, later = [], 0
    # One slice at least clears the bits of the rows that a short block lacks.
    for offset in reversed(_order((tests for tests, _ in rows), family) or [0]):
        by_values: defaultdict[frozenset[int], int] = defaultdict(int)
        for position, allowed in tested[offset].items():
            by_values[allowed] |= 1 << position
        testing = sum(by_values.values())
        vectors = [(1 << len(rows)) - 1 - testing] * 256
        for allowed, bits in by_values.items():
            for value in allowed:
                vectors[value] |= bits
        words = {each: _words(each) for each in set(vectors)}
        body = b"".join(map(words.__getitem__, vectors)) + _words(later)
        made.append(body + array("I", [offset]).tobytes())
        later |= testing
    made.append(array("I", (action for _, action in rows)).tobytes())
    return tuple(each.ljust(_SLICE_BYTES, b"\0") for each in reversed(made))


class _AlikeRows:
    """Rows that test the same bytes, and a guess at how likely any of them is still in play."""

    def __init__(self, rows: list[_Tests], family: Family) -> None:
        self._chances: dict[int, tuple[float, float]] = {}
        for tests in zip(*rows, strict=True):
            offset, kinds = tests[0][0], {allowed for _, allowed in tests}
            of_one = sum(_chance(offset, each, family) for each in kinds) / len(kinds)
            self._chances[offset] = of_one, _chance(offset, frozenset().union(*kinds), family)
        # Two bounds on that: as if the rows had nothing in common, and from what any of them allow.
        self._apart, self._together = float(len(rows)), 1.0

    def gains(self) -> Iterator[tuple[int, float]]:
        """How much closer each untested byte brings it to being settled."""
        before = min(self._apart, self._together)
        for offset, (of_one, of_any) in self._chances.items():
            after = min(self._apart * of_one, self._together * of_any)
            yield offset, before - after + after / len(self._chances)

    def test(self, offset: int) -> None:
        of_one, of_any = self._chances.pop(offset, (1, 1))
        self._apart *= of_one
        self._together *= of_any


def _order(rows: Iterable[_Tests], family: Family) -> list[int]:
    """Each next byte is the one that should do most to end the search. Any order matches alike."""
    alike: defaultdict[tuple[int, ...], list[_Tests]] = defaultdict(list)
    for tests in rows:
        alike[tuple(offset for offset, _ in tests)].append(tests)
    shapes = [_AlikeRows(each, family) for each in alike.values()]
    chosen: list[int] = []
    while True:
        gains: defaultdict[int, float] = defaultdict(float)
        for offset, gain in (each for shape in shapes for each in shape.gains()):
            gains[offset] += gain
        best = sorted(gains, key=gains.__getitem__, reverse=True)
        if not best or len(chosen) == _CHOSEN_WITH_CARE:
            return chosen + best
        chosen.append(best[0])
        for shape in shapes:
            shape.test(best[0])


@lru_cache(maxsize=4096)
def _chance(offset: int, allowed: frozenset[int], family: Family) -> float:
    """A guess at how much of the traffic passes a test. Only addresses and ports vary widely."""
    name = next(name for name, _ in ffi.typeof(_KEY).fields if offset in _place(name, family))
    if name.endswith("_sets"):
        return 1 if 0 in allowed else _RARE
    if name not in ("source", "destination", "source_ports", "destination_ports"):
        return 1
    # Most services' ports begin alike. So do most IPv6 addresses, which also have many zeros.
    shared = 1 if name.endswith("_ports") else 2 if family is Family.IPV6 else 0
    common = offset in _place(name, family)[:shared] or (family is Family.IPV6 and 0 in allowed)
    return max(len(allowed) / 256, 0.5 if common else _RARE)


def _words(vector: int) -> bytes:
    return array("Q", (vector >> 64 * n & (1 << 64) - 1 for n in range(lib.BLOCK_WORDS))).tobytes()
