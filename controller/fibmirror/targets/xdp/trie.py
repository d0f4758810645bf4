"""The tries of all tables in one array of words, kept by the C builder."""

import mmap
import struct
from array import array
from collections.abc import Callable, Collection, Iterable

from fibmirror.prefix import Prefix
from fibmirror.targets.xdp.native import ffi, lib

WORD = 8
Memory = mmap.mmap | bytes | bytearray
Ranges = list[tuple[int, int]]  # where each starts, left-aligned in 128 bits, and its value


class Tries:
    def __init__(self, memory: Memory, roots: int, full: int, grace: Callable[[], None]) -> None:
        self._words = ffi.from_buffer("__u64[]", memory)
        self._grace = ffi.callback("void(void)", grace)
        self._builder = lib.builder_new(self._words, len(self._words), roots, full, self._grace)
        if not self._builder:
            raise MemoryError("no memory for the trie builder")
        self.starved: set[int] = set()

    def close(self) -> None:
        lib.builder_free(self._builder)
        ffi.release(self._words)

    @property
    def used_bytes(self) -> int:
        return WORD * int(lib.builder_used_words(self._builder))

    def update(self, root: int, prefixes: Collection[Prefix], values: Iterable[int]) -> None:
        """Sets each prefix's value, where 0 removes it."""
        if not prefixes:
            return
        keys, numbers = b"".join(prefixes), ffi.from_buffer("__u32[]", array("I", values))
        key_bytes = len(next(iter(prefixes))) - 1
        assert len(keys) == len(numbers) * (key_bytes + 1)
        if lib.builder_update(self._builder, root, key_bytes, keys, numbers, len(numbers)):
            raise MemoryError("no memory for the trie builder")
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
        count = lib.trie_ranges(words, len(words), root, ffi.NULL, 0)
        ranges = ffi.new("struct range[]", count)
        lib.trie_ranges(words, len(words), root, ranges, count)
    found = struct.iter_unpack("=QQQ", ffi.buffer(ranges))
    return [(high << 64 | low, value) for high, low, value in found]
