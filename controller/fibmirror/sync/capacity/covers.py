"""Shrinks a section of prefixes, by putting one *cover* in the place of many.

A *block* is a prefix with all that is wanted inside it, and is as small as can hold those. A cover
is one entry at a block's prefix that punts. Nothing inside it is installed, and no address inside
it can reach a shorter prefix, so only the addresses of covered blocks are treated differently.

Blocks are runs of the sorted prefixes. Each operation costs in proportion to the entries that it
changes, and not to the size of the table.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any, cast

from sortedcontainers import SortedList

from fibmirror.kernel import indexes
from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Key
from fibmirror.process import heap, pacing
from fibmirror.process.pacing import Steps
from fibmirror.sync.ordering.nesting import end

# A *cell* is an IPv4 /16 or an IPv6 /32. Covering the fullest ones frees many entries and punts few
# addresses, for as long as they have this many entries and covers are no more than this share.
_FULL_CELL, _COVER_SHARE = 16, 0.25
_MOST_UNCOUNTED = 64
_AT_ONCE, _CELLS_AT_ONCE = 2000, 200
_SHARDED_CHANGES = 10_000  # only a whole table has as many


class Covers:
    def __init__(self, cover: Action, address_bytes: int) -> None:
        self.wanted = cast(dict[Key, Action], PrefixMap())
        self.hidden = 0
        self._cover = cover
        self._changes: dict[Prefix, Action | None] = {}
        self._order: SortedList[Prefix] = SortedList()
        self._covers: list[Prefix] = []
        self._counts: dict[Prefix, int] = {}  # how many prefixes each cover hides: two or more
        self._by_count: SortedList[tuple[int, Prefix]] = SortedList()
        self._fitted_to = -1

        self._cell_bytes = 4 if address_bytes == 16 else 2
        self._cell_tail = bytes(address_bytes - self._cell_bytes) + bytes((8 * self._cell_bytes,))
        self._cells: dict[bytes, int] = {}  # the entries of the full ones
        self._by_entries: SortedList[tuple[int, bytes]] = SortedList()
        self._uncounted: set[bytes] = set()

    def __del__(self) -> None:
        if len(order := self._order) > _AT_ONCE:
            heap.call_later(partial(indexes.free, order))

    def recall(self, given: Mapping[Key, Action]) -> Steps[None]:
        """Begins with the entries that the table has been given so far."""
        for some in map(dict, pacing.portions(given.items(), _AT_ONCE)):
            keys = cast(list[Prefix], list(some))
            self.wanted.update(some)
            self._order.update(keys)
            self._uncounted.update(key[: self._cell_bytes] for key in keys)
            yield
        yield from pacing.for_each(self._uncounted, self._count, _CELLS_AT_ONCE)
        self._uncounted.clear()

    @property
    def size(self) -> int:
        return len(self.wanted) - self.hidden + len(self._covers)

    def cover_of(self, key: Prefix) -> Prefix | None:
        place = bisect_right(self._covers, key)
        return self._covers[place - 1] if place and key <= end(self._covers[place - 1]) else None

    def piece_at(self, address: bytes) -> Prefix:
        """The largest prefix around the address that has no wanted prefix strictly inside it."""
        bits, number = 8 * len(address), int.from_bytes(address, "big")
        host, length = address + bytes((bits,)), 0
        for key in self._order.irange(maximum=host, reverse=True):
            shared = bits - (number ^ int.from_bytes(key[:-1], "big")).bit_length()
            length = min(shared + 1, key[-1])
            break
        for key in self._order.irange(host, inclusive=(False, True)):
            shared = bits - (number ^ int.from_bytes(key[:-1], "big")).bit_length()
            length = max(length, shared + 1)
            break
        return prefixes.make(address, length)

    def shown(self) -> dict[Key, Action]:
        found = PrefixMap[Action]()
        for some in pacing.portions(self._uncovered(range(len(self._order))), _AT_ONCE):
            found.set_all(some, map(self.wanted.__getitem__, some))
        found.set_all(self._covers, repeat(self._cover))
        return cast(dict[Key, Action], found if len(found) > _AT_ONCE else dict(found.items()))

    def take_changes(self) -> dict[Key, Action | None]:
        """What has changed among the entries shown."""
        self._note_cells()
        # Else the next small change might have to count the cells of many large ones.
        if len(self._uncounted) > _MOST_UNCOUNTED:
            self._count_cells()
        changes, self._changes = self._changes, {}
        return cast(dict[Key, Action | None], changes)

    def update(self, entries: Mapping[Key, Action | None]) -> None:
        self._fitted_to = -1
        added: list[Prefix] = []
        resized = set()
        if len(entries) > _SHARDED_CHANGES:
            self._changes = cast(Any, PrefixMap(self._changes))
        for key, action in cast(Mapping[Prefix, Action | None], entries).items():
            known = key in self.wanted
            if action:
                self.wanted[key] = action
                if not known:
                    added.append(key)
                    if len(added) == _AT_ONCE:
                        self._order.update(added)
                        added.clear()
            elif known:
                del self.wanted[key]
                self._order.remove(key)
            if cover := self.cover_of(key):
                resized.add(cover)
            else:
                self._changes[key] = action
        self._order.update(added)
        for cover in resized:
            self._lift(cover)
            self._place(self._run(cover))

    def resume(self, earlier: Mapping[Key, Action]) -> None:
        """Takes over the covers among entries that were chosen before."""
        for key in sorted(cast(Prefix, k) for k, old in earlier.items() if old == self._cover):
            run = self._run(key)
            if len(run) > 1 and not self.cover_of(key) and self._was_cover(key, earlier):
                self._hide(run)

    def _was_cover(self, key: Prefix, earlier: Mapping[Key, Action]) -> bool:
        """A wanted entry may look like one. But a cover hides something, and has none inside."""
        if self.wanted.get(key) != self._cover:
            return True
        inside = list(self._order.irange(key, end(key), inclusive=(False, True)))
        held = [earlier.get(each) for each in inside]
        return None in held and self._cover not in held

    def fit(self, size: int) -> None:
        """Shows as many entries as it can, up to `size`, which is at least 1."""
        if size != self._fitted_to:
            if self.size > size:
                self._shrink(size)
            while self.size < size and self._grow(size - self.size):
                pass
        self._fitted_to = size

    def _shrink(self, size: int) -> None:
        self._note_cells()
        self._count_cells()
        while self.size > size and self._cells and len(self._covers) <= _COVER_SHARE * size:
            entries, cell = self._by_entries[-1]
            self._free(self._run(cell + self._cell_tail), min(entries - 1, self.size - size))
            self._count(cell)
        self._free(range(len(self._order)), max(self.size - size, 0))

    def _note_cells(self) -> None:
        self._uncounted.update(key[: self._cell_bytes] for key in self._changes)

    def _count_cells(self) -> None:
        while self._uncounted:
            self._count(self._uncounted.pop())

    def _count(self, cell: bytes) -> None:
        if cell in self._cells:
            self._by_entries.remove((self._cells.pop(cell), cell))
        block = cell + self._cell_tail
        run = self._run(block)
        if len(run) < _FULL_CELL or self.cover_of(block):
            return
        if (entries := self._entries_of(run)) >= _FULL_CELL:
            self._cells[cell] = entries
            self._by_entries.add((entries, cell))

    def _free(self, run: range, excess: int) -> None:
        """Covers the denser half first, since that punts the fewest addresses for each entry."""
        while excess:
            for half in sorted(self._halves(run), key=self._density, reverse=True):
                gain = self._entries_of(half) - 1
                if gain >= excess:
                    run = half
                    break
                if gain:
                    self._hide(half)
                    excess -= gain
            else:
                self._hide(run)
                return

    def _grow(self, free: int) -> bool:
        """Lifts or halves the smallest cover that it can, so that covers stay few."""
        for _, cover in self._by_count:
            run = self._run(cover)
            if len(run) - 1 <= free:
                self._lift(cover)
                self._show(run)
                return True
            halves = self._halves(run)
            own = range(run.start, halves[0].start)
            if len(own) + len(halves) - 1 <= free:
                self._lift(cover)
                for part in (own, *halves):
                    self._place(part)
                return True
        return False

    def _run(self, block: Prefix) -> range:
        return range(self._order.bisect_left(block), self._order.bisect_right(end(block)))

    def _block(self, run: range) -> Prefix:
        first, last = self._order[run[0]], self._order[run[-1]]
        differing = int.from_bytes(first[:-1], "big") ^ int.from_bytes(last[:-1], "big")
        shared = 8 * (len(first) - 1) - differing.bit_length()
        return prefixes.make(first[:-1], min(shared, first[-1]))

    def _halves(self, run: range) -> list[range]:
        """The blocks directly inside one that has two or more prefixes."""
        block = self._block(run)
        start = run.start + (self._order[run.start] == block)
        middle = self._order.bisect_right(end(block[:-1] + bytes((block[-1] + 1,))))
        return [half for half in (range(start, middle), range(middle, run.stop)) if half]

    def _density(self, run: range) -> int:
        return len(run) << self._block(run)[-1]

    def _covers_in(self, run: range) -> list[Prefix]:
        block = self._block(run)
        covers = self._covers
        return covers[bisect_left(covers, block) : bisect_right(covers, end(block))]

    def _entries_of(self, run: range) -> int:
        return len(run) - sum(self._counts[cover] - 1 for cover in self._covers_in(run))

    def _uncovered(self, run: range) -> Iterator[Prefix]:
        start = run.start
        for inside in map(self._run, self._covers_in(run) if run else ()):
            yield from self._order.islice(start, inside.start)
            start = inside.stop
        yield from self._order.islice(start, run.stop)

    def _hide(self, run: range) -> None:
        self._changes.update(dict.fromkeys(self._uncovered(run)))
        for cover in self._covers_in(run):
            self._lift(cover)
        self._place(run)

    def _show(self, run: range) -> None:
        keys = self._order.islice(run.start, run.stop)
        self._changes.update((key, self.wanted[key]) for key in keys)

    def _place(self, run: range) -> None:
        """Gives one entry to a block that has none."""
        if len(run) < 2:
            self._show(run)
            return
        block = self._block(run)
        self._covers.insert(bisect_left(self._covers, block), block)
        self._counts[block] = len(run)
        self._by_count.add((len(run), block))
        self.hidden += len(run)
        self._changes[block] = self._cover

    def _lift(self, cover: Prefix) -> None:
        del self._covers[bisect_left(self._covers, cover)]
        self._by_count.remove((self._counts[cover], cover))
        self.hidden -= self._counts.pop(cover)
        self._changes[cover] = None
