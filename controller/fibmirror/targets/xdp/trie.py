"""Wraps the C builder, which keeps the tries of all tables in one array of words."""

import itertools
import mmap
import struct
from array import array
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from threading import Event
from typing import Any, NamedTuple

from fibmirror.kernel.prefix import Prefix
from fibmirror.targets.xdp.native import ffi, lib

WORD = 8
Memory = mmap.mmap | bytes | bytearray
Ranges = list[tuple[int, int]]  # where each starts, left-aligned in 128 bits, and its value
_PREFIXES_IN_A_PIECE = 5000


class Packed(NamedTuple):
    """Prefixes of one size and their values, as the builder takes them. The value 0 removes."""

    keys: bytes
    values: bytes

    @staticmethod
    def of(prefixes: Collection[Prefix], values: Iterable[int]) -> "Packed":
        return Packed(b"".join(prefixes), array("I", values).tobytes())

    @property
    def size(self) -> int:
        return len(self.values) // 4

    def numbers(self) -> list[int]:
        return array("I", self.values).tolist()

    def prefixes(self) -> list[Prefix]:
        step = len(self.keys) // self.size
        return [self.keys[at : at + step] for at in range(0, len(self.keys), step)]


class Tries:
    def __init__(self, memory: Memory, roots: int, full: int, grace: Callable[[], None]) -> None:
        self._words = ffi.from_buffer("__u64[]", memory)
        self._skips_grace = skips = Event()
        self._grace = ffi.callback("void(void)", lambda: None if skips.is_set() else grace())
        self._builder = lib.builder_new(self._words, len(self._words), roots, full, self._grace)
        if not self._builder:
            raise MemoryError("no memory for the trie builder")
        self._roots = roots
        self._buffers = [self._words]
        self.size_bytes = WORD * len(self._words)
        self.starved: set[int] = set()

    def close(self) -> None:
        lib.builder_free(self._builder)
        for each in self._buffers:
            ffi.release(each)

    def widen(self, root: int, bits: int) -> None:
        """Gives a table a root of at least this width."""
        lib.builder_widen(self._builder, root, bits)

    def sift(self, memory: Memory) -> None:
        """Keeps the sieves of the firewall's sets in this memory."""
        self._buffers.append(ffi.from_buffer("__u64[]", memory))
        lib.builder_sift(self._builder, self._buffers[-1])

    @property
    def used_bytes(self) -> int:
        return WORD * int(lib.builder_used_words(self._builder))

    @property
    def count(self) -> int:
        """The prefixes of all tables."""
        return int(lib.builder_prefixes(self._builder))

    def is_empty(self, root: int) -> bool:
        return not self._words[root]

    def update(self, root: int, prefixes: Collection[Prefix], values: Iterable[int]) -> None:
        self.write(root, Packed.of(prefixes, values))

    def write(self, root: int, changes: Packed) -> None:
        self._set(lib.builder_update, root, changes)
        self._note_starvation(root)

    def recall(self, root: int, changes: Packed) -> None:
        """For changes that an earlier builder made to these words."""
        self._set(lib.builder_recall, root, changes)

    def _set(self, function: Any, root: int, changes: Packed) -> None:
        if not (size := changes.size):
            return
        step, rest = divmod(len(changes.keys), size)
        assert not rest
        numbers = ffi.from_buffer("__u32[]", changes.values)
        if function(self._builder, root, step - 1, changes.keys, numbers, size):
            raise MemoryError("no memory for the trie builder")

    @property
    def sweep_needs_grace(self) -> bool:
        return bool(lib.builder_sweep_needs_grace(self._builder))

    def sweep_some(self, *, after_grace: bool = False) -> bool:
        """Goes on clearing the sieves of removed prefixes. False if there was nothing to do.

        `after_grace` says that a grace period has passed since `sweep_needs_grace` was true.
        """
        if after_grace:
            self._skips_grace.set()
        try:
            return bool(lib.builder_sweep(self._builder))
        finally:
            self._skips_grace.clear()

    def set_aside(self) -> bool:
        return bool(lib.builder_set_aside(self._builder))

    def free_set_aside(self) -> None:
        lib.builder_free_set_aside(self._builder)

    def claim(self) -> None:
        """After a grace period, takes the words that no root leads to as free."""
        lib.builder_claim(self._builder)

    def roots(self, but: Container[int] = ()) -> Iterator[int]:
        """Of the tables that have prefixes or words."""
        root = 0
        while (root := lib.builder_next_table(self._builder, root)) < self._roots:
            if root not in but:
                yield root
            root = next(itertools.filterfalse(but.__contains__, itertools.count(root + 1)))

    def prefixes(self, root: int, key_bytes: int) -> Iterator[Packed]:
        """A table in pieces, between which it may change."""
        step, after, limit = key_bytes + 1, ffi.NULL, 16
        while True:
            keys, values = ffi.new("char[]", limit * step), ffi.new("__u32[]", limit)
            count = lib.builder_list(self._builder, root, after, keys, values, limit)
            piece = Packed(ffi.buffer(keys)[: count * step], ffi.buffer(values)[: count * 4])
            if count:
                yield piece
            if count < limit:
                return
            after, limit = piece.keys[-step:], _PREFIXES_IN_A_PIECE

    def check(self, root: int) -> Iterator[bool]:
        """Whether a table's words agree with its prefixes, in steps between which it may change."""
        place = 0
        while (place := lib.builder_check(self._builder, root, place)) > 0:
            yield True
        self._note_starvation(root)
        yield place == lib.CHECK_AGREES

    def agrees(self, root: int) -> bool:
        """A quicker `check`, for a table of one prefix. It may say False of a sound one."""
        return bool(lib.builder_check(self._builder, root, 0) == lib.CHECK_AGREES)

    def ranges(self, root: int) -> Ranges:
        return _ranges(self._words, root)

    def value_at_zero(self, root: int) -> int:
        return int(lib.trie_lookup(self._words, len(self._words), root, 0, 0))

    def replace(self, root: int) -> None:
        """Builds a table afresh. Its old words stay taken until `claim`."""
        lib.builder_replace(self._builder, root)
        self._note_starvation(root)

    def retry_starved(self) -> None:
        for root in list(self.starved):
            lib.builder_retry(self._builder, root)
            self._note_starvation(root)

    def left_out(self, root: int) -> int:
        return int(lib.builder_left_out(self._builder, root))

    def _note_starvation(self, root: int) -> None:
        if lib.builder_starved(self._builder, root):
            self.starved.add(root)
        else:
            self.starved.discard(root)


def lookup(memory: Memory, root: int, address: bytes) -> int:
    """Runs the very code that the XDP program does."""
    high, low = struct.unpack(">QQ", address.ljust(16, b"\0"))
    with ffi.from_buffer("__u64[]", memory) as words:
        return int(lib.trie_lookup(words, len(words), root, high, low))


def read_ranges(memory: Memory, root: int) -> Ranges:
    with ffi.from_buffer("__u64[]", memory) as words:
        return _ranges(words, root)


def _ranges(words: Any, root: int) -> Ranges:
    count = lib.trie_ranges(words, len(words), root, ffi.NULL, 0)
    ranges = ffi.new("struct range[]", count)
    lib.trie_ranges(words, len(words), root, ranges, count)
    found = struct.iter_unpack("=QQQ", ffi.buffer(ranges))
    return [(high << 64 | low, value) for high, low, value in found]
