"""Keeps the ledger short, by writing everything to it again and dropping what came before.

Each piece is true when it is appended, so other batches may come in between.
"""

from collections.abc import Iterator

from fibmirror.targets.xdp.ledger import Ledger
from fibmirror.targets.xdp.ledger_format import Batch, Line
from fibmirror.targets.xdp.store import XdpTables
from fibmirror.targets.xdp.trie import Packed

_SLACK = 20_000
_LEAST_STEP = 20_000
_MOST_OWED = 2000
_PAGES_FREED_AT_ONCE = 200
# What an entry costs to write when it is an object, against one that is packed.
_OBJECT_COST = 100


def _size(line: Line) -> int:
    return line.changes.size if isinstance(line.changes, Packed) else len(line.changes)


def _cost(line: Line) -> int:
    return _size(line) * (1 if isinstance(line.changes, Packed) else _OBJECT_COST)


class Checkpointer:
    def __init__(self, ledger: Ledger, store: XdpTables) -> None:
        self._ledger = ledger
        self._store = store
        self._logged = 0  # the entries in the ledger
        self._owed = 0  # the cost of what was logged since the last step
        self._pieces: Iterator[Line] | None = None
        self._start = self._logged_before_start = 0

    def adopt(self) -> None:
        self._store.adopt(map(self._counted, self._ledger.replay()))

    def write(self, batch: Batch) -> None:
        self._log(batch)
        self._owed += sum(map(_cost, batch))
        self._store.apply(batch)
        if self._owed > _MOST_OWED:
            self.step(least=0)

    def _counted(self, batch: Batch) -> Batch:
        self._logged += sum(map(_size, batch))
        return batch

    def _log(self, batch: Batch) -> None:
        if not self._ledger.append(self._counted(batch)):
            self._pieces = None

    def step(self, least: int = _LEAST_STEP) -> None:
        """Goes twice as fast as the writes, so that a checkpoint ends however many there are."""
        budget, self._owed = least + 2 * self._owed, 0
        self._ledger.free(_PAGES_FREED_AT_ONCE)
        if self._pieces is None:
            held = self._store.tries.count + self._store.row_count
            if self._ledger.whole and self._logged < 2 * held + _SLACK:
                return
            self._pieces = self._store.lines()
            self._start, self._logged_before_start = self._ledger.end, self._logged
        batch = []
        while budget > 0 and (line := next(self._pieces, None)):
            batch.append(line)
            budget -= _cost(line)
        self._log(batch)
        if budget > 0 and self._pieces:
            self._ledger.begin_at(self._start)
            self._logged -= self._logged_before_start
            self._pieces = None
