"""Keeps the busy parts of a section of prefixes installed, inside the covers that punt the rest.

A *piece* is the largest prefix around an address that has no wanted prefix strictly inside it. It
is either a wanted prefix or a *gap* between some. All its addresses have the same longest match, so
one entry with that action is right wherever it stands, and depends on no other. Kept pieces do not
overlap. They have the first claim on the room, and `Covers` gets what they leave.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import cast

from sortedcontainers import SortedDict, SortedList

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.pipeline.actions import Action, Throw
from fibmirror.pipeline.declaration import Key, Table
from fibmirror.pipeline.tables import MAIN_ROUTES, OTHER_ROUTES
from fibmirror.sync.capacity.covers import Covers
from fibmirror.sync.capacity.popularity import Popularity
from fibmirror.sync.ordering.nesting import end

_ROUTES = {*MAIN_ROUTES.values(), *OTHER_ROUTES.values()}
# A smaller table has no spare entry with which to change its covers under traffic.
_LEAST_SIZE = 7
# One step may move a piece for each so many entries.
_ENTRIES_FOR_A_MOVE = 800
# Covering frees no entry of a kept piece, so it may take several tries to make room.
_TRIES = 3
_NO_MATCH = -1, Throw()


class BusyCovers:
    """Does what `Covers` does. It keeps pieces only in a table of routes."""

    def __init__(self, table: Table, cover: Action) -> None:
        self._cover = cover
        self._of_routes = table in _ROUTES
        self._covers = Covers(cover, table.address_bytes)
        self.wanted = self._covers.wanted
        self.cover_of = self._covers.cover_of
        self.recall = self._covers.recall
        self._room = 0
        self._changes: dict[Key, Action | None] = {}
        self._start_over()

    def _start_over(self) -> None:
        self._popularity = Popularity()
        self._pieces: SortedList[Prefix] = SortedList()
        self._extra: PrefixMap[None] = PrefixMap()  # those that the covers alone would not show
        self._gaps: SortedDict[Prefix, tuple[int, Action]] = SortedDict()  # the longest match
        self._coming: list[Prefix] = []

    @property
    def size(self) -> int:
        return self._covers.size + len(self._extra)

    @property
    def hidden(self) -> int:
        return self._covers.hidden - len(self._extra) + len(self._gaps)

    @property
    def follows_traffic(self) -> bool:
        return self._of_routes and len(self.wanted) > self._room >= _LEAST_SIZE

    def hides(self, key: Prefix) -> bool:
        return key not in self._extra and self.cover_of(key) is not None

    def is_gap(self, key: Prefix) -> bool:
        return key in self._gaps

    def shown(self) -> dict[Key, Action]:
        shown = self._covers.shown()
        shown.update((piece, self._action(piece)) for piece in self._extra)
        return shown

    def take_changes(self) -> dict[Key, Action | None]:
        changes, self._changes = self._changes, {}
        return changes

    def update(self, entries: Mapping[Key, Action | None]) -> None:
        self._covers.update(entries)
        if self._pieces:
            for key, action in cast(Mapping[Prefix, Action | None], entries).items():
                self._follow(key, action)
        self._absorb()

    def resume(self, earlier: Mapping[Key, Action]) -> None:
        """Takes over the covers and the pieces among entries that were chosen before."""
        self._covers.resume(earlier)
        self._absorb()
        shown = self._covers.shown()
        for key in sorted(cast(Prefix, each) for each in earlier if each not in shown):
            is_whole = self._covers.piece_at(key[:-1])[-1] <= key[-1]
            if is_whole and (self.cover_of(key) or earlier[key] == self._match(key)[1]):
                self._keep(key, inherited=True)

    def fit(self, size: int) -> None:
        """Shows as many entries as it can, up to `size`, less the room for pieces that wait."""
        self._room = size
        if not self.follows_traffic and self._pieces:
            self._changes.update(dict.fromkeys(self._extra))
            self._start_over()
        self._drop_coldest(self._popularity.resize(size - 1), self._popularity.kept)
        target = size - len(self._coming)
        for _ in range(_TRIES):
            self._fit_covers(target)
            if self.size <= target:
                break
        self._drop_coldest(self.size - size, self._extra)
        while self.size < target and self._fit_covers(target):
            pass

    def count(self, addresses: Mapping[bytes, int], *, sees_hits: bool) -> None:
        samples: Counter[Prefix] = Counter()
        for address, number in addresses.items():
            samples[self._covers.piece_at(address)] += number
        if samples := self._worth_keeping(samples):
            self._popularity.count(samples, sees_hits=sees_hits)

    def hint(self, addresses: Iterable[bytes]) -> None:
        for address in addresses if self._popularity.has_room else ():
            self._popularity.hint(self._covers.piece_at(address))

    def make_room(self, most: int) -> int:
        """Begins a step, which needs `fit`, `move_in` and `fit` again. Returns how many move."""
        most = min(most, 1 + self._room // _ENTRIES_FOR_A_MOVE)
        leaving, coming = self._popularity.swap(most)
        for piece in leaving:
            self._drop(piece)
        # The routes may have changed since the samples were counted.
        for piece in (each for each in coming if self._covers.piece_at(each[:-1]) == each):
            if self.cover_of(piece):
                self._coming.append(piece)
            elif piece in self.wanted:
                self._keep(piece)
        return max(len(leaving), len(coming))

    def move_in(self) -> None:
        coming, self._coming = self._coming, []
        for piece in coming[: max(self._room - self.size, 0)]:
            self._keep(piece)

    def _worth_keeping(self, samples: Counter[Prefix]) -> Counter[Prefix]:
        """A gap outside the covers would cost an entry, and is forwarded without one."""
        kept, wanted = self._popularity.kept, self.wanted
        for piece in [x for x in samples if not (x in kept or x in wanted or self.cover_of(x))]:
            del samples[piece]
        return samples

    def _fit_covers(self, target: int) -> bool:
        """Whether that changed how many entries the pieces take."""
        before = len(self._extra)
        self._covers.fit(max(target - before, 1))
        self._absorb()
        return len(self._extra) != before

    def _absorb(self) -> None:
        changes, kept = self._covers.take_changes(), self._popularity.kept
        if self._changes:
            self._changes.update(changes)
        else:
            self._changes = changes
        for key in [cast(Prefix, each) for each in changes if each in kept] if kept else ():
            if changes[key]:
                self._extra.pop(key, None)
            else:
                self._extra[key] = None
                self._changes[key] = self._action(key)

    def _follow(self, key: Prefix, action: Action | None) -> None:
        """Corrects the pieces for a change to a wanted entry."""
        around = next(self._pieces.irange(maximum=key, reverse=True), None)
        if around == key and action and action != self._cover:
            self._gaps.pop(key, None)
            self._changes[key] = action
        elif around and key <= end(around) and (action or around == key):
            self._drop(around)
        inside = self._gaps.irange(key, end(key))
        if affected := [gap for gap in inside if self._gaps[gap][0] <= key[-1]]:
            match = self._match(key)
            for gap in affected:
                self._gaps[gap], self._changes[gap] = match, match[1]
                if match[1] == self._cover:
                    self._drop(gap)

    def _match(self, key: Prefix) -> tuple[int, Action]:
        """The length and the action of the longest wanted prefix that holds it."""
        found = next(filter(self.wanted.__contains__, prefixes.enclosing(key)), None)
        return (found[-1], self.wanted[found]) if found else _NO_MATCH

    def _action(self, piece: Prefix) -> Action:
        return self._gaps[piece][1] if piece in self._gaps else self.wanted[piece]

    def _keep(self, piece: Prefix, *, inherited: bool = False) -> None:
        match = self._match(piece)
        if match[1] == self._cover:
            return
        # These were as large as they could be, until a route between them went.
        for smaller in list(self._pieces.irange(piece, end(piece))):
            self._drop(smaller)
        before = next(self._pieces.irange(maximum=piece, reverse=True), None)
        if before and piece <= end(before):
            return
        self._popularity.keep(piece, inherited=inherited)
        self._pieces.add(piece)
        if piece not in self.wanted:
            self._gaps[piece] = match
        if piece in self._gaps or self.cover_of(piece):
            self._extra[piece] = None
            self._changes[piece] = match[1]

    def _drop(self, piece: Prefix) -> None:
        self._popularity.drop(piece)
        self._pieces.remove(piece)
        self._gaps.pop(piece, None)
        if piece in self._extra:
            del self._extra[piece]
            self._changes[piece] = None

    def _drop_coldest(self, number: int, among: Mapping[Prefix, object]) -> None:
        for piece in self._popularity.coldest(number, among) if number > 0 else ():
            self._drop(piece)
