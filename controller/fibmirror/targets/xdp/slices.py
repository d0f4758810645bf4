"""Encodes the firewall's rows as the blocks and slices that classifier.h searches."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import product

from fibmirror.kernel.firewall import RANGE_FIELDS, FirewallKey, Pair
from fibmirror.kernel.values import Family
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

# For each byte of the key that it tests, the values that a row allows.
_Tests = tuple[tuple[int, frozenset[int]], ...]


def room(trie_bytes: int) -> int:
    """How many slices there are beside a trie of that size."""
    return max(trie_bytes // 3 // _SLICE_BYTES, 64)


def blocks(rows: Sequence[tuple[FirewallKey, int]], family: Family) -> Iterator[Chain]:
    """The rows come first match first, each with the value of its action."""
    flat = [(tests, action) for key, action in rows for tests in _by_bytes(key, family)]
    for start in range(0, min(len(flat), lib.MAX_BLOCKS * lib.BLOCK_ROWS), lib.BLOCK_ROWS):
        yield _block(flat[start : start + lib.BLOCK_ROWS])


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


def _block(rows: list[tuple[_Tests, int]]) -> Chain:
    tested: defaultdict[int, defaultdict[frozenset[int], int]] = defaultdict(
        lambda: defaultdict(int)
    )
    for position, (tests, _) in enumerate(rows):
        for offset, allowed in tests:
            tested[offset][allowed] |= 1 << position
    # One slice at least clears the bits of the rows that a short block lacks.
    tested = tested or defaultdict(lambda: defaultdict(int), {0: defaultdict(int)})
    made = []
    # The bytes that tell the most rows apart come first, so that a search can soon give a block up.
    for offset in sorted(tested, key=lambda each: (-len(tested[each]), each)):
        vectors = [(1 << len(rows)) - 1 - sum(tested[offset].values())] * 256
        for allowed, bits in tested[offset].items():
            for value in allowed:
                vectors[value] |= bits
        words = {each: _words(each) for each in set(vectors)}
        made.append(_slice(offset, b"".join(map(words.__getitem__, vectors))))
    actions = array("I", (action for _, action in rows)).tobytes()
    return *made, _slice(ffi.sizeof(_KEY), actions)


def _words(vector: int) -> bytes:
    return array("Q", (vector >> 64 * n & (1 << 64) - 1 for n in range(lib.BLOCK_WORDS))).tobytes()


def _slice(offset: int, contents: bytes) -> bytes:
    head = contents.ljust(ffi.offsetof("struct slice", "offset"), b"\0")
    return (head + array("I", [offset]).tobytes()).ljust(_SLICE_BYTES, b"\0")
