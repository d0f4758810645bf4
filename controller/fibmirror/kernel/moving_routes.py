"""Lets a million prefixes change their routes at once, and rewrites their entries afterwards."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import compress
from typing import Any

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.kernel.routeset import RouteSet


class MovingRoutes(MutableMapping[Prefix, RouteSet]):
    """Stands in for a table's map until that is swept, and reads each old set as its successor.

    An old set that comes back into use is stored as a *proxy*, an empty set whose successor it is.
    A second sweep puts it in the proxy's place, once the first has left no prefix that has moved.
    """

    def __init__(self, stored: PrefixMap[RouteSet]) -> None:
        self.stored = stored
        self._unswept = PrefixQueue()
        # It is replaced and never changed, since a thread may be reading.
        self._successors: Mapping[Any, RouteSet] = {}
        self._proxies: dict[RouteSet, RouteSet] = {}  # by the set that each is to be read as
        self._next_sweep = PrefixQueue()
        self._moved: set[RouteSet] = set()  # the keys of the successors that this sweep removes

    def move(self, successors: Mapping[RouteSet, RouteSet], users: list[list[Prefix]]) -> None:
        """None of the successors may have a successor here."""
        earlier = {old: successors.get(new, new) for old, new in self._successors.items()}
        self._successors = {**successors, **earlier}
        self._moved.update(successors)
        self._proxies = {new: x for new, x in self._proxies.items() if new not in successors}
        self._unswept.extend_by_each(users)

    def sweep(self, most: int) -> bool:
        """True once the stored map is right by itself."""
        some = self._unswept.take(most)
        new = list(map(self._successors.get, self.stored.get_all(some)))
        self.set_all(list(compress(some, new)), filter(None, new))
        if not self._unswept:
            left = {old: new for old, new in self._successors.items() if old not in self._moved}
            self._successors, self._moved, self._proxies = left, set(left), {}
            self._unswept, self._next_sweep = self._next_sweep, PrefixQueue()
        return not self._unswept

    def _to_store(self, keys: Sequence[Prefix], values: Sequence[RouteSet]) -> Sequence[RouteSet]:
        if self._moved.isdisjoint(values):
            return values
        made = {each: RouteSet() for each in self._moved.intersection(values) - set(self._proxies)}
        if made:
            self._proxies |= made
            self._successors = {**self._successors, **{x: each for each, x in made.items()}}
        self._next_sweep.extend(list(compress(keys, map(self._moved.__contains__, values))))
        return list(map(self._proxies.get, values, values))

    def __getitem__(self, key: Prefix) -> RouteSet:
        while True:
            successors, found = self._successors, self.stored[key]
            if successors is self._successors:
                return successors.get(found, found)

    def get_all(self, keys: Sequence[Prefix]) -> list[RouteSet | None]:
        while True:
            successors, found = self._successors, self.stored.get_all(keys)
            if successors is self._successors:
                return list(map(successors.get, found, found))

    def pieces(self) -> Iterator[dict[Prefix, RouteSet]]:
        for shard in self.stored.shards:
            successors, piece = self._successors, dict(shard)
            values = map(successors.get, piece.values(), piece.values())
            yield dict(zip(piece, values, strict=True))

    @property
    def shards(self) -> Sequence[Mapping[Prefix, RouteSet]]:
        """Only their keys are of use."""
        return self.stored.shards

    def __setitem__(self, key: Prefix, value: RouteSet) -> None:
        self.stored[key] = self._to_store((key,), (value,))[0]

    def set_all(self, keys: Sequence[Prefix], values: Iterable[RouteSet]) -> None:
        listed = [value for _, value in zip(keys, values, strict=False)]
        self.stored.set_all(keys, self._to_store(keys, listed))

    def add_all(self, keys: Sequence[Prefix], values: Sequence[RouteSet]) -> bool:
        return self.stored.add_all(keys, self._to_store(keys, values))

    def pop_all(self, keys: Sequence[Prefix]) -> None:
        self.stored.pop_all(keys)

    def __delitem__(self, key: Prefix) -> None:
        del self.stored[key]

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
