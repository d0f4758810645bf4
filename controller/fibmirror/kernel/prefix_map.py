"""Maps prefixes to values, as a dictionary does, with no step that grows with the table.

One dictionary of a million prefixes holds the interpreter for 40 ms or more whenever it grows, is
copied or is freed. So the prefixes are kept in *shards*, small dictionaries that each hold a range.
A dump comes nearly in order, so a shard also stays in the processor's cache while it is filled.

One thread may write while others read. A shard that is split is replaced, and not emptied. Between
any two shards of an iteration other threads can run, and the map may change.
"""

import random
from bisect import bisect_right
from collections import deque
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    Sequence,
    ValuesView,
)
from itertools import chain, compress, islice, repeat
from operator import contains, setitem
from typing import Any, TypeVar, cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.process import heap

K = TypeVar("K")
V = TypeVar("V")
W = TypeVar("W")

# The last shard is ended at this size, and any other is split at twice that.
SHARD = 5000
# So many keys in a row are first tried as being all of one shard.
_STRIDE = 256
_WRITTEN_AT_ONCE = 2560
_LATEST = 64


class PrefixMap(MutableMapping[Prefix, V]):
    """It iterates by range, and within a range in the order of insertion."""

    __slots__ = ("_layout",)

    def __init__(self, items: Mapping[Prefix, V] | None = None) -> None:
        # Where each shard but the first begins, and the shards. Neither list is ever changed.
        self._layout: tuple[list[Prefix], list[dict[Prefix, V]]] = [], [{}]
        if items:
            self.update(items)

    def __del__(self) -> None:
        if self._layout[0]:
            unwanted, self._layout = list(self._layout[1]), ([], [{}])
            heap.free_later(unwanted)

    def __getitem__(self, key: Prefix) -> V:
        starts, shards = self._layout
        return shards[bisect_right(starts, key)][key]

    def get(self, key: Prefix, default: Any = None) -> Any:
        starts, shards = self._layout
        return shards[bisect_right(starts, key)].get(key, default)

    def __contains__(self, key: Any) -> bool:
        starts, shards = self._layout
        return key in shards[bisect_right(starts, key)]

    def __setitem__(self, key: Prefix, value: V) -> None:
        starts, shards = self._layout
        shard = shards[bisect_right(starts, key)]
        shard[key] = value
        if len(shard) > SHARD and (shard is shards[-1] or len(shard) > 2 * SHARD):
            self.balance()

    def __delitem__(self, key: Prefix) -> None:
        starts, shards = self._layout
        del shards[bisect_right(starts, key)][key]

    def __len__(self) -> int:
        return sum(map(len, self._layout[1]))

    def __bool__(self) -> bool:
        return any(self._layout[1])

    def __iter__(self) -> Iterator[Prefix]:
        return chain.from_iterable(list(shard) for shard in self._layout[1])

    def keys(self) -> "_ShardKeys":
        return _ShardKeys(self)

    def values(self) -> "_ShardValues[V]":
        return _ShardValues(self)

    def items(self) -> "_ShardItems[V]":
        return _ShardItems(self)

    def __or__(self, other: Mapping[Prefix, V]) -> "PrefixMap[V]":
        merged = self.copy()
        merged.update(other)
        return merged

    def __ror__(self, other: Mapping[Prefix, V]) -> "PrefixMap[V]":
        return PrefixMap(other) | self

    @property
    def shards(self) -> Sequence[Mapping[Prefix, V]]:
        """The shards themselves. Each follows the changes to its range until it is split."""
        return self._layout[1]

    def pieces(self) -> Iterator[dict[Prefix, V]]:
        """A copy of each shard, made when it is asked for."""
        return (shard.copy() for shard in self._layout[1])

    def copy(self) -> "PrefixMap[V]":
        return self.derive(lambda piece: piece)

    def derive(self, make: Callable[[dict[Prefix, V]], dict[Prefix, W]]) -> "PrefixMap[W]":
        """A map of what `make` gives for a copy of each shard, which may leave out keys."""
        (starts, shards), made = self._layout, []
        for shard in shards:
            made.append(make(shard.copy()))
            heap.note_growth(len(shard))
        derived = PrefixMap[W]()
        derived._layout = starts, made
        return derived

    def _shard_of_all(self, keys: Sequence[Prefix]) -> dict[Prefix, V] | None:
        """The one shard whose range has all these keys, if there is one."""
        starts, shards = self._layout
        if not (starts and keys):
            return shards[0]
        # Keys in no order fail the first test, which costs nothing.
        first = bisect_right(starts, keys[0])
        if first != bisect_right(starts, keys[-1]) or (first and min(keys) < starts[first - 1]):
            return None
        return None if first < len(starts) and max(keys) >= starts[first] else shards[first]

    def shards_of(self, keys: Sequence[Prefix]) -> list[dict[Prefix, V]]:
        """The shard of each key. After adding keys to them, call `balance`."""
        starts, shards = self._layout
        found: list[dict[Prefix, V]] = []
        for at in range(0, len(keys), _STRIDE):
            some = keys[at : at + _STRIDE]
            if (shard := self._shard_of_all(some)) is not None:
                found += [shard] * len(some)
            else:
                found += map(shards.__getitem__, map(bisect_right, repeat(starts), some))
        return found

    def get_all(self, keys: Sequence[Prefix]) -> list[V | None]:
        starts, shards = self._layout
        found: list[V | None] = []
        for at in range(0, len(keys), _STRIDE):
            some = keys[at : at + _STRIDE]
            first = bisect_right(starts, some[0])
            if first == bisect_right(starts, some[-1]):
                # A key that is there was looked for in the right place.
                values = list(map(shards[first].get, some))
                if all(values) or self._shard_of_all(some) is shards[first]:
                    found += values
                    continue
            found += map(dict.get, self.shards_of(some), some)
        return found

    def pop_all(self, keys: Sequence[Prefix]) -> list[V | None]:
        return list(map(dict.pop, self.shards_of(keys), keys, repeat(None)))

    def set_all(self, keys: Sequence[Prefix], values: Iterable[V]) -> None:
        values = iter(values)
        for at in range(0, len(keys), _WRITTEN_AT_ONCE):
            some = keys[at : at + _WRITTEN_AT_ONCE]
            deque(map(setitem, self.shards_of(some), some, values), maxlen=0)
            self.balance()

    def add_all(self, keys: Sequence[Prefix], values: Iterable[V]) -> bool:
        """Does nothing, and returns False, unless the keys are all new and distinct."""
        if (shard := self._shard_of_all(keys)) is not None:
            size = len(shard)
            deque(map(shard.setdefault, keys, values), maxlen=0)
            if len(shard) < size + len(keys):
                while len(shard) > size:
                    shard.popitem()
                return False
        else:
            shards = self.shards_of(keys)
            if any(map(contains, shards, keys)) or len(set(keys)) < len(keys):
                return False
            deque(map(setitem, shards, keys, values), maxlen=0)
        self.balance()
        return True

    def update(self, other: Any = (), /) -> None:
        for piece in pieces(other if isinstance(other, Mapping) else dict(other)):
            is_short = len(piece) <= _WRITTEN_AT_ONCE
            if is_short and (shard := self._shard_of_all(list(piece))) is not None:
                shard.update(piece)
                self.balance()
            else:
                self.set_all(list(piece), piece.values())

    def balance(self) -> None:
        """Splits the shards that have grown too large, and then drops those that are empty."""
        starts, shards = self._layout
        if len(shards[-1]) <= SHARD and max(map(len, shards)) <= 2 * SHARD:
            return
        parts: list[tuple[Prefix, dict[Prefix, V]]] = []
        for start, shard in zip((b"", *starts), shards, strict=True):
            is_last = shard is shards[-1]
            if len(shard) > (SHARD if is_last else 2 * SHARD):
                below, middle, above = (_end(shard) if is_last else None) or _halve(shard)
                parts += (start, below), (middle, above)
            elif shard or is_last:
                parts.append((start, shard))
        self._layout = [start for start, _ in parts[1:]], [shard for _, shard in parts]
        heap.note_growth(SHARD)


def _end(shard: dict[Prefix, V]) -> tuple[dict[Prefix, V], Prefix, dict[Prefix, V]] | None:
    """Splits it after its latest keys if they come in order, so that few or none need move."""
    end = max(islice(reversed(shard), _LATEST)) + b"\0"
    if max(shard) < end:
        return shard, end, {}
    if len(beyond := list(filter(end.__le__, shard))) > _LATEST:
        return None
    below = shard.copy()
    return below, end, {key: below.pop(key) for key in beyond}


def _halve(shard: dict[Prefix, V]) -> tuple[dict[Prefix, V], Prefix, dict[Prefix, V]]:
    # Halves of one size would later all be split in the same moment.
    sample = sorted(random.sample(list(shard), min(len(shard), 9)))
    middle = sample[len(sample) // 2]
    below, above = map(middle.__gt__, shard), map(middle.__le__, shard)
    return dict(compress(shard.items(), below)), middle, dict(compress(shard.items(), above))


def pieces(items: Mapping[Any, V]) -> Iterator[Mapping[Any, V]]:
    """A PrefixMap a shard at a time, or any other mapping whole."""
    return items.pieces() if isinstance(items, PrefixMap) else iter((items,))


def select(items: dict[K, V], test: Callable[[V], object]) -> dict[K, V]:
    """Those whose values pass. A PrefixMap, passed as a dictionary, gives another."""

    def of_piece(piece: dict[Any, V]) -> dict[Any, V]:
        return dict(compress(piece.items(), map(test, piece.values())))

    is_large = isinstance(cast(object, items), PrefixMap)
    return cast(Any, items).derive(of_piece) if is_large else of_piece(items)


def in_order(items: Mapping[Any, object]) -> Iterator[Prefix]:
    return chain.from_iterable(map(sorted, pieces(items)))


def get_all(items: Mapping[Any, V], keys: Sequence[Any]) -> list[V | None]:
    return items.get_all(keys) if isinstance(items, PrefixMap) else list(map(items.get, keys))


class _ShardKeys(KeysView[Prefix]):
    _mapping: PrefixMap[Any]

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._mapping)


class _ShardValues(ValuesView[V]):
    _mapping: PrefixMap[V]

    def __iter__(self) -> Iterator[V]:
        return chain.from_iterable(list(shard.values()) for shard in self._mapping.shards)


class _ShardItems(ItemsView[Prefix, V]):
    _mapping: PrefixMap[V]

    def __iter__(self) -> Iterator[tuple[Prefix, V]]:
        return chain.from_iterable(map(dict.items, self._mapping.pieces()))
