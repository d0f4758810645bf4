"""Lets a million prefixes change their routes at once, and rewrites their entries afterwards."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import compress
from typing import Any

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.kernel.routeset import RouteSet


class MovingRoutes(MutableMapping[Prefix, RouteSet]):
    """Stands in for a table's map until that is swept, and reads each old set as its successor."""

    def __init__(self, stored: PrefixMap[RouteSet]) -> None:
        self.stored = stored
        self._unswept = PrefixQueue()
        # It is replaced and never changed, since a thread may be reading. No successor is a key.
        self._successors: Mapping[Any, RouteSet] = {}

    def move(self, successors: Mapping[RouteSet, RouteSet], users: list[list[Prefix]]) -> None:
        """None of the successors may have a successor here."""
        self._free(successors.values())
        earlier = {old: successors.get(new, new) for old, new in self._successors.items()}
        self._successors = {**earlier, **successors}
        self._unswept.extend_by_each(users)

    def sweep(self, most: int) -> bool:
        """True once the stored map is right by itself."""
        some = self._unswept.take(most)
        new = list(map(self._successors.get, self.stored.get_all(some)))
        self.stored.set_all(list(compress(some, new)), filter(None, new))
        return not self._unswept

    def _free(self, wanted: Iterable[RouteSet]) -> None:
        """A set that is coming back into use must mean itself again."""
        if not self._successors.keys().isdisjoint(wanted):
            self.sweep(len(self._unswept))
            self._successors = {}

    def __getitem__(self, key: Prefix) -> RouteSet:
        successors, found = self._successors, self.stored[key]
        return successors.get(found, found)

    def get_all(self, keys: Sequence[Prefix]) -> list[RouteSet | None]:
        successors, found = self._successors, self.stored.get_all(keys)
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
        self._free((value,))
        self.stored[key] = value

    def set_all(self, keys: Sequence[Prefix], values: Iterable[RouteSet]) -> None:
        listed = [value for _, value in zip(keys, values, strict=False)]
        self._free(listed)
        self.stored.set_all(keys, listed)

    def add_all(self, keys: Sequence[Prefix], values: Sequence[RouteSet]) -> bool:
        self._free(values)
        return self.stored.add_all(keys, values)

    def pop_all(self, keys: Sequence[Prefix]) -> None:
        self.stored.pop_all(keys)

    def __delitem__(self, key: Prefix) -> None:
        del self.stored[key]

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
