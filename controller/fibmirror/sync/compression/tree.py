"""Wraps the C code in `c/`, which compresses one section of prefixes with numbers for actions."""

from array import array
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import cffi

from fibmirror.errors import FibmirrorError
from fibmirror.kernel.prefix import Prefix

_HERE = Path(__file__).parent
# The routes and changes of one step, which takes a few milliseconds.
_WORK = 6000


@cache
def load() -> tuple[Any, Any]:
    """The library's declarations and its functions. Raises FibmirrorError if it is not built."""
    ffi = cffi.FFI()
    try:
        lines = (_HERE / "c/api.h").read_text().splitlines()
        ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
        return ffi, ffi.dlopen(str(_HERE / "libcompress.so"))
    except OSError:
        raise FibmirrorError("the library for --compress is not built; run `make setup`") from None


@cache
def _uncleared() -> Any:
    return load()[0].new_allocator(should_clear_after_alloc=False)


class BlockTree:
    """A label is a number that stands for an action, and 0 for no route or no entry."""

    def __init__(self, address_bytes: int) -> None:
        self._ffi, self._lib = load()
        self._size = address_bytes + 1
        if not (tree := self._lib.tree_new(address_bytes)):
            raise MemoryError
        self._tree = self._ffi.gc(tree, self._lib.tree_free)

    @property
    def routes(self) -> int:
        return int(self._lib.tree_routes(self._tree))

    @property
    def covered(self) -> int:
        """How many of the routes `is_covered` holds for."""
        return int(self._lib.tree_covered(self._tree))

    def set_routes(self, prefixes: Collection[Prefix], labels: Iterable[int]) -> None:
        self._set(self._lib.ROUTES, prefixes, labels)

    def set_covers(self, prefixes: Collection[Prefix], present: Iterable[bool]) -> None:
        self._set(self._lib.COVERS, prefixes, present)

    def set_pieces(self, prefixes: Collection[Prefix], present: Iterable[bool]) -> None:
        """A piece is a prefix inside a cover that is forwarded all the same."""
        self._set(self._lib.PIECES, prefixes, present)

    def _set(self, kind: int, prefixes: Collection[Prefix], labels: Iterable[int]) -> None:
        joined, numbers = b"".join(prefixes), array("I", labels)
        assert len(joined) == len(numbers) * self._size
        pointer = self._ffi.from_buffer("uint32_t[]", numbers)
        if self._lib.tree_set(self._tree, kind, joined, pointer, len(numbers)) < 0:
            raise MemoryError

    def flush(self) -> Iterator[tuple[list[Prefix], list[int]]]:
        """The changes to the entries, in short steps. A later one replaces an earlier one."""
        ffi, lib, size = self._ffi, self._lib, self._size
        room = _WORK + 4 * lib.BLOCK_ROUTES
        keys, labels = _uncleared()("char[]", room * size), _uncleared()("uint32_t[]", room)
        while not lib.tree_is_flushed(self._tree):
            if (count := lib.tree_flush(self._tree, _WORK, keys, labels)) < 0:
                raise MemoryError
            joined = ffi.unpack(keys, count * size)
            prefixes = [joined[start : start + size] for start in range(0, len(joined), size)]
            yield prefixes, ffi.unpack(labels, count)

    def label(self, prefix: Prefix) -> int:
        return int(self._lib.tree_label(self._tree, prefix))

    def is_covered(self, prefix: Prefix) -> bool:
        """Whether a cover punts the route, or an entry that stands for a part of it."""
        return bool(self._lib.tree_is_covered(self._tree, prefix))

    def count(self, chosen: bytes) -> int:
        """The routes whose labels are chosen. `chosen` has a byte for every label."""
        return int(self._lib.tree_count(self._tree, chosen))
