"""Stores the adjacencies, of which there is one for each of up to 65,535 neighbours.

Each is a trie with one value, which may be the index of a record. No two share a record, so all
that is kept for one is its action and that index.
"""

from array import array
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import cast

from fibmirror.kernel import prefix
from fibmirror.netlink.framing import U32
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Pool
from fibmirror.targets.xdp import encoding, structs
from fibmirror.targets.xdp.records import Records
from fibmirror.targets.xdp.trie import Packed, Tries

WHOLE = prefix.everything(tables.HASH_BYTES)
_FIRST_ROOT = encoding.root((tables.ADJACENCIES, 0))
ADJACENCY_ROOTS = range(_FIRST_ROOT, _FIRST_ROOT + Pool.ADJACENCY.size)


class AdjacencyTable:
    def __init__(self, tries: Tries, records: Records) -> None:
        self._tries = tries
        self._records = records
        self._actions: list[Action | None] = [None] * len(ADJACENCY_ROOTS)
        self._indexes = array("I", [0]) * len(ADJACENCY_ROOTS)
        self.left_out: set[int] = set()  # for lack of a record

    def write(self, number: int, action: Action | None) -> None:
        old = self._indexes[number]
        self._tries.write(ADJACENCY_ROOTS[number], self._encode(number, action))
        if old:
            self._records.retire(old)

    def _encode(self, number: int, action: Action | None) -> Packed:
        self._actions[number], self._indexes[number] = action, 0
        self.left_out.discard(number)
        if not (chain := structs.chain(action) if action else ()):
            return _whole(encoding.value(action))
        if not (index := self._records.take_one(chain[0])):
            self.left_out.add(number)
        self._indexes[number] = index
        return _whole(index or encoding.FULL)

    def retry_left_out(self) -> None:
        for number in list(self.left_out)[: self._records.free_count]:
            self.write(number, self._actions[number])

    def keep_found(self, wanted: Mapping[int, Action | None]) -> dict[int, int]:
        """Begins an adoption. Keeps those that are as wanted, and returns their records by root."""
        kept: dict[int, int] = {}
        taken: set[int] = set()
        for number, action in wanted.items():
            if chain := structs.chain(action) if action else ():
                index = self._tries.value_at_zero(root := ADJACENCY_ROOTS[number])
                if index not in taken and self._records.holds_one(index, chain[0]):
                    self._tries.recall(root, _whole(index))
                    if self._tries.agrees(root):
                        taken.add(index)
                        self._actions[number], self._indexes[number] = action, index
                        kept[root] = index
        return kept

    def recall_rest(self, wanted: Mapping[int, Action | None]) -> None:
        """Ends it, once the records know which are free. The tries may then need repair."""
        for number, action in wanted.items():
            if action and not self._indexes[number]:
                self._tries.recall(ADJACENCY_ROOTS[number], self._encode(number, action))

    def has_record(self, root: int) -> bool:
        return root in ADJACENCY_ROOTS and self._indexes[root - _FIRST_ROOT] != 0

    def is_intact(self, root: int) -> bool:
        """Whether the record that a trie should lead to, if any, is as it was written."""
        return not self.has_record(root) or self._records.holds_one(*self._record(root))

    def repair(self, root: int) -> None:
        if self.has_record(root):
            self._records.write_one(*self._record(root))

    def _record(self, root: int) -> tuple[int, bytes]:
        action = self._actions[root - _FIRST_ROOT]
        assert action
        return self._indexes[root - _FIRST_ROOT], structs.chain(action)[0]

    def items(self) -> Iterator[tuple[int, Action]]:
        """Each is true at the moment when it is given."""
        return cast(Iterator[tuple[int, Action]], filter(itemgetter(1), enumerate(self._actions)))


def _whole(value: int) -> Packed:
    return Packed(WHOLE, U32.pack(value))
