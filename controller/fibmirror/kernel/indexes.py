"""Collects the prefixes for a routing table's indexes, at eight bytes a prefix.

A set would take five times that. These are lists instead, so a removal only leaves a tombstone, and
later removals each sweep a few away. The caller adds only what is absent, and removes only what is
present.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, filterfalse, islice
from operator import attrgetter

from sortedcontainers import SortedList

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.process import heap

_SWEPT_AT_ONCE = 8
# A dictionary of more would take too long to grow. They are sparse then, so more are swept at once.
_MOST_TOMBSTONES, _SWEPT_WHEN_SPARSE = 50_000, 64
_FREED_AT_ONCE = 10_000
_IN_A_PIECE = 4096


def free(listed: "list[Prefix] | SortedList[Prefix]") -> None:
    """Empties it in pieces, between which other threads can run."""
    while listed:
        del listed[-_FREED_AT_ONCE:]


class PrefixBag:
    """Prefixes in no order."""

    __slots__ = ("_cursor", "_listed", "_tombstones")

    def __init__(self) -> None:
        self._listed: list[Prefix] = []
        self._tombstones: dict[Prefix, None] = {}  # when empty, a third of the size of a set
        self._cursor = 0

    def __len__(self) -> int:
        return len(self._listed) - len(self._tombstones)

    def __iter__(self) -> Iterator[Prefix]:
        return filterfalse(self._tombstones.__contains__, self._listed)

    def pieces(self) -> Iterator[list[Prefix]]:
        """Copies of short parts of it. It must not change meanwhile."""
        for at in range(0, len(self._listed), _IN_A_PIECE):
            piece = self._listed[at : at + _IN_A_PIECE]
            heap.note_growth(len(piece))
            yield (
                list(filterfalse(self._tombstones.__contains__, piece))
                if self._tombstones
                else piece
            )

    def add(self, prefix: Prefix) -> None:
        if self._tombstones and prefix in self._tombstones:
            del self._tombstones[prefix]
        else:
            self._listed.append(prefix)

    def add_all(self, added: Collection[Prefix]) -> None:
        if self._tombstones and not self._tombstones.keys().isdisjoint(added):
            for prefix in added:
                self.add(prefix)
        else:
            self._listed += added

    @staticmethod
    def add_each(bags: Sequence["PrefixBag"], added: Sequence[Prefix]) -> None:
        """Adds each prefix to its own bag, without a call in Python for each."""
        if any(map(attrgetter("_tombstones"), bags)):
            deque(map(PrefixBag.add, bags, added), maxlen=0)
        else:
            deque(map(list.append, map(attrgetter("_listed"), bags), added), maxlen=0)

    def remove(self, prefix: Prefix) -> None:
        if self._listed and self._listed[-1] == prefix:
            self._listed.pop()
        else:
            self._tombstones[prefix] = None
        if len(self._tombstones) > _MOST_TOMBSTONES:
            self._sweep(_SWEPT_WHEN_SPARSE)
        elif self._tombstones and 3 * len(self._tombstones) > len(self):
            self._sweep(_SWEPT_AT_ONCE)

    def _sweep(self, most: int) -> None:
        listed, tombstones, at = self._listed, self._tombstones, self._cursor
        end = at if 0 < at <= len(listed) else len(listed)
        self._cursor = start = max(end - most, 0)
        found = compress(range(start, end), map(tombstones.__contains__, listed[start:end]))
        for at in reversed(list(found)):
            del tombstones[listed[at]]
            listed[at] = listed[-1]
            listed.pop()

    def free(self) -> None:
        free(self._listed)
        self._tombstones.clear()


class PrefixOrder(PrefixBag):
    """Prefixes that wait in a bag until someone asks for their order."""

    __slots__ = ("_sorted",)

    def __init__(self) -> None:
        super().__init__()
        self._sorted: SortedList[Prefix] = SortedList()

    def free(self) -> None:
        super().free()
        free(self._sorted)

    def __len__(self) -> int:
        return len(self._sorted) + len(self._listed) - len(self._tombstones)

    def __iter__(self) -> Iterator[Prefix]:
        self.sort()
        return iter(self._sorted)

    def remove_all(self, removed: Collection[Prefix]) -> None:
        self._tombstones.update(dict.fromkeys(removed))

    def _sweep(self, most: int) -> None:
        if self._sorted:
            self.sort_some(_SWEPT_AT_ONCE)
        else:
            super()._sweep(most)

    def sort_some(self, most: int) -> bool:
        """Works off up to `most` additions and removals. True if none is left."""
        listed, tombstones = self._listed, self._tombstones
        batch = listed[-most:]
        del listed[-most:]
        heap.note_growth(len(batch))
        for prefix in sorted(batch):
            if prefix in tombstones:
                del tombstones[prefix]
            else:
                self._sorted.add(prefix)
        # With the bag empty, the tombstones that remain are of sorted prefixes.
        for _ in range(min(most - len(batch), len(tombstones))):
            self._sorted.remove(tombstones.popitem()[0])
        return not (listed or tombstones)

    def sort(self) -> None:
        waiting = len(self._listed) + len(self._tombstones)
        if 4 * waiting > len(self._sorted):
            everything = [*self._sorted, *self._listed]
            self._sorted = SortedList(filterfalse(self._tombstones.__contains__, everything))
            self._listed, self._tombstones = [], {}
        elif waiting:
            self.sort_some(waiting)

    def walk(self, after: Prefix | None, within: Prefix | None, limit: int | None) -> list[Prefix]:
        self.sort()
        # Prefixes sort by address and then by length, so those inside one lie together.
        last = prefixes.last_host(within) if within else None
        resumes = after is not None and not (within and after < within)
        found = self._sorted.irange(after if resumes else within, last, (not resumes, True))
        return list(islice(found, limit))
