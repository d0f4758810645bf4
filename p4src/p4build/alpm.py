"""Predicts when the Tofino driver finds an algorithmic LPM table full.

The driver cuts the trie of prefixes into *subtrees*. Each has a TCAM entry for its root, and keeps
its prefixes in one *partition* of SRAM, which only a few subtrees may share. So the table is full
while some of its slots are still free, and when depends on the prefixes and on their order.

This follows the rules of `pipe_mgr_alpm.c` in open-p4studio 1f97778, for one routing table. It
assumes a default route, so every subtree whose root is no route holds a copy of a shorter one.
"""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass, field

from fibmirror.compiler.tofino_tables import AlpmShape

# A prefix is its address, then its length in a byte. Those inside it follow it in numeric order.
Node = int

# Until this share of the partitions is in use, a full one is relieved into an empty one.
_PLENTY = 0.95


class AlpmFull(Exception):
    """The driver would refuse this prefix."""


@dataclass(eq=False, slots=True)
class _Partition:
    size: int = 0
    subtrees: list["_AlpmSubtree"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _AlpmSubtree:
    root: Node
    members: list[Node]
    partition: _Partition
    size: int  # with the copy of a shorter prefix


def node(address: int, length: int) -> Node:
    return address << 8 | length


class AlpmTable:
    def __init__(self, shape: AlpmShape) -> None:
        self.shape = shape
        self.count = 0
        self._narrow = shape.subset_bits < shape.key_bits
        self._roomy = min(int(shape.depth * 0.9), shape.depth - 3)
        self._subtrees: dict[Node, _AlpmSubtree] = {}
        self._partitions: list[_Partition] = []  # the driver searches the newest first
        self._masks = [-1 << shape.key_bits + 8 - n for n in range(shape.key_bits + 1)]
        self._root_lengths: list[int] = []

    def layout(self) -> list[dict[Node, list[Node]]]:
        """For each partition in use, the prefixes of its subtrees by root."""
        return [{each.root: each.members for each in p.subtrees} for p in self._partitions]

    def add(self, prefix: Node) -> None:
        """The prefix must be new. After AlpmFull, the table holds what it held before."""
        subtree, length = self._holder(prefix), prefix & 0xFF
        if subtree is None or (self._narrow and not self._reaches(subtree.root, length)):
            subtree = self._subtree_for(prefix, subtree)
        if prefix != subtree.root and subtree.partition.size >= self.shape.depth:
            self._make_room(subtree)
            subtree = self._holder(prefix) or subtree
        insort(subtree.members, prefix)
        self._resize(subtree, prefix != subtree.root)
        self.count += 1

    def remove(self, prefix: Node) -> None:
        subtree = self._holder(prefix)
        assert subtree is not None
        subtree.members.remove(prefix)
        self._resize(subtree, -(prefix != subtree.root))
        self._drop_if_empty(subtree)
        self.count -= 1

    def _holder(self, prefix: Node) -> _AlpmSubtree | None:
        length, masks, subtrees = prefix & 0xFF, self._masks, self._subtrees
        for n in self._root_lengths:
            if n <= length and (found := subtrees.get(prefix & masks[n] | n)):
                return found
        return None

    def _reaches(self, root: Node, length: int) -> bool:
        """With a narrow slot, a default route has a subtree to itself."""
        top = root & 0xFF
        return length < top + self.shape.subset_bits if top else length == 0

    def _may_be_root(self, length: int) -> bool:
        shape = self.shape
        return (
            not self._narrow
            or (length - 1) % shape.granularity == 0
            or length - 1 >= shape.key_bits - shape.subset_bits
        )

    def _ancestors(self, prefix: Node, levels: int) -> list[Node]:
        """Those that may be a root, from that many levels up, down to the prefix itself."""
        length = prefix & 0xFF
        lengths = filter(self._may_be_root, range(max(1, length - levels), length + 1))
        return [prefix & self._masks[n] | n for n in lengths]

    def _inside(self, subtree: _AlpmSubtree, block: Node) -> slice:
        last = block | ~self._masks[block & 0xFF]
        return slice(bisect_left(subtree.members, block), bisect_right(subtree.members, last))

    def _count(self, subtree: _AlpmSubtree, block: Node) -> int:
        inside = self._inside(subtree, block)
        return int(inside.stop - inside.start)

    def _subtree_for(self, prefix: Node, above: _AlpmSubtree | None) -> _AlpmSubtree:
        """For a prefix that no subtree reaches. Its new root is as high as can be."""
        width, length = self.shape.subset_bits, prefix & 0xFF
        if not (self._narrow and length):
            return self._plant(node(0, 0))
        if above is None or not 0 < (top := above.root & 0xFF) > length - 2 * width:
            return self._plant(self._ancestors(prefix, width - 1)[0])
        roots = self._ancestors(prefix, width - 2)
        root = roots[0]
        if not (count := self._count(above, root)):
            return self._plant(root)
        # The new subtree takes over some prefixes of the one above, and so needs room for them.
        partition, free = self._roomiest(above.partition, count + 1)
        if free <= count + 1:
            root = next((r for r in roots[1:] if self._count(above, r) + 1 < free), root)
            if not (count := self._count(above, root)):
                return self._plant(root)
        if partition is None or free <= count + 1:
            if len(self._partitions) == self.shape.partitions:
                return self._plant(prefix & self._masks[top + width] | top + width)
            partition = None
        self._check_tcam()
        subtree = self._cut(above, root, partition or self._new_partition())
        self._drop_if_empty(above)
        return subtree

    def _plant(self, root: Node) -> _AlpmSubtree:
        self._check_tcam()
        shape = self.shape
        if len(self._partitions) < shape.partitions:
            return self._create(root, [], self._new_partition())
        for partition in reversed(self._partitions):
            if len(partition.subtrees) < shape.subtrees and partition.size < shape.depth - 1:
                return self._create(root, [], partition)
        raise AlpmFull

    def _make_room(self, subtree: _AlpmSubtree) -> None:
        self._check_tcam()
        shape, in_use = self.shape, len(self._partitions)
        if shape.depth > 4 and in_use < shape.partitions * _PLENTY:
            half = shape.depth // 2
            root = None if subtree.size < half else self._cut_point(subtree, half)
            if root is None:
                self._move(subtree, self._new_partition())
            else:
                self._cut(subtree, root, self._new_partition())
        elif not (in_use < shape.partitions and subtree.size < self._roomy and self._swap(subtree)):
            partition, free = self._roomiest(subtree.partition, subtree.size)
            if partition is None:
                free = shape.depth
            if free > subtree.size:
                self._move(subtree, partition or self._new_partition())
            elif (root := self._cut_point(subtree, free - 1)) is not None:
                self._cut(subtree, root, partition or self._new_partition())
            else:
                raise AlpmFull

    def _swap(self, subtree: _AlpmSubtree) -> bool:
        """Changes places with the first smaller subtree whose partition can take this one."""
        own, size = subtree.partition, subtree.size
        rest = self.shape.depth - 1 - size
        for partition in reversed(self._partitions):
            for other in partition.subtrees:
                if (
                    partition.size - other.size < rest
                    and other.size < size
                    and partition is not own
                ):
                    self._move(other, own, keep=True)
                    self._move(subtree, partition)
                    return True
        return False

    def _roomiest(self, but: _Partition, enough: int) -> tuple[_Partition | None, int]:
        """Of those that can take a subtree: the first with more than enough, or the emptiest."""
        best, most = None, 0
        depth, roomy, subtrees = self.shape.depth, self._roomy, self.shape.subtrees
        for each in reversed(self._partitions):
            if len(each.subtrees) < subtrees and depth - most > each.size <= roomy:
                if each is not but:
                    best, most = each, depth - each.size
                if most > enough:
                    break
        return best, most

    def _cut_point(self, subtree: _AlpmSubtree, most: int) -> Node | None:
        """Follows the fuller child down to the first true part that takes at most `most` slots."""
        members, bits = subtree.members, self.shape.key_bits
        block, count, fits = subtree.root, len(members), False
        while count and (length := (block & 0xFF) + 1) <= bits:
            left = block + 1
            right = left | 1 << bits + 8 - length
            on_left, on_right = self._count(subtree, left), self._count(subtree, right)
            block, count = (left, on_left) if on_left > on_right else (right, on_right)
            if count:
                copy = members[bisect_left(members, block)] != block
                fits = fits or (count < len(members) and count + copy <= most)
                if fits and self._may_be_root(length):
                    return block
        return None

    def _check_tcam(self) -> None:
        if len(self._subtrees) >= self.shape.partitions * self.shape.subtrees - 2:
            raise AlpmFull

    def _new_partition(self) -> _Partition:
        if len(self._partitions) == self.shape.partitions:
            raise AlpmFull
        self._partitions.append(_Partition())
        return self._partitions[-1]

    def _create(self, root: Node, members: list[Node], partition: _Partition) -> _AlpmSubtree:
        subtree = self._subtrees[root] = _AlpmSubtree(root, members, partition, 0)
        partition.subtrees.append(subtree)
        self._resize(subtree, len(members) + (members[:1] != [root]))
        if root & 0xFF not in self._root_lengths:
            self._root_lengths = sorted((*self._root_lengths, root & 0xFF), reverse=True)
        return subtree

    def _cut(self, subtree: _AlpmSubtree, root: Node, partition: _Partition) -> _AlpmSubtree:
        inside = self._inside(subtree, root)
        taken = subtree.members[inside]
        del subtree.members[inside]
        self._resize(subtree, -len(taken))
        return self._create(root, taken, partition)

    def _move(self, subtree: _AlpmSubtree, partition: _Partition, *, keep: bool = False) -> None:
        self._leave(subtree, keep=keep)
        subtree.partition = partition
        partition.subtrees.append(subtree)
        partition.size += subtree.size

    def _drop_if_empty(self, subtree: _AlpmSubtree) -> None:
        if not subtree.members:
            del self._subtrees[subtree.root]
            self._leave(subtree)

    def _leave(self, subtree: _AlpmSubtree, *, keep: bool = False) -> None:
        partition = subtree.partition
        partition.subtrees.remove(subtree)
        partition.size -= subtree.size
        if not (partition.subtrees or keep):
            self._partitions.remove(partition)

    @staticmethod
    def _resize(subtree: _AlpmSubtree, by: int) -> None:
        subtree.size += by
        subtree.partition.size += by
