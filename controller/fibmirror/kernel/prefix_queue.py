"""Queues prefixes in pieces, so that a whole table joins a queue without being copied."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from fibmirror.kernel.prefix import Prefix
from fibmirror.process import heap

_WORTH_A_PIECE = 128
_FEW_PIECES = 16


class PrefixQueue(Collection[Prefix]):
    """A prefix may be in it more than once. It never changes a piece, so queues can share one."""

    __slots__ = ("_counted", "_head", "_pieces", "_tail", "_taken")

    def __init__(self) -> None:
        self._head: list[Prefix] = []
        self._taken = 0  # of the head
        self._pieces: deque[tuple[Collection[Prefix], int]] = deque()
        self._counted = 0  # the sizes that the pieces had when they came
        self._tail: list[Prefix] = []

    def __del__(self) -> None:
        if len(self._pieces) > _FEW_PIECES:
            heap.free_later(self._pieces)

    def __len__(self) -> int:
        return len(self._head) - self._taken + self._counted + len(self._tail)

    def __iter__(self) -> Iterator[Prefix]:
        return chain.from_iterable(self._parts())

    def __contains__(self, prefix: object) -> bool:
        return any(prefix in part for part in self._parts())

    def _parts(self) -> list[Collection[Prefix]]:
        return [self._head[self._taken :], *(piece for piece, _ in self._pieces), self._tail]

    def append(self, prefix: Prefix) -> None:
        self._tail.append(prefix)

    def extend(self, prefixes: Collection[Prefix]) -> None:
        """A large collection is not copied, so what it gains or loses, the queue may too."""
        if isinstance(prefixes, PrefixQueue):
            prefixes._end_tail()
            self.extend_by_each(prefixes._parts())
        elif len(prefixes) < _WORTH_A_PIECE:
            self._tail += prefixes
        else:
            self._end_tail()
            self._add_piece(prefixes)

    def extend_by_each(self, collections: Iterable[Collection[Prefix]]) -> None:
        for each in collections:
            self.extend(each)

    def _add_piece(self, piece: Collection[Prefix]) -> None:
        self._pieces.append((piece, len(piece)))
        self._counted += len(piece)

    def _end_tail(self) -> None:
        if self._tail:
            self._add_piece(self._tail)
            self._tail = []

    def take(self, most: int) -> list[Prefix]:
        """Removes the first ones."""
        taken: list[Prefix] = []
        while len(taken) < most and self:
            if not self._head:
                if not self._pieces:
                    self._end_tail()
                piece, size = self._pieces.popleft()
                self._counted -= size
                self._head = piece if isinstance(piece, list) else list(piece)
            some = self._head[self._taken : self._taken + most - len(taken)]
            taken += some
            self._taken += len(some)
            if self._taken >= len(self._head):
                self._head, self._taken = [], 0
        return taken
