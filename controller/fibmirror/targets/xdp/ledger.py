"""Records every write to the tables in a BPF map, for the next controller to read.

A trie gives back neither its prefixes nor a group's weights. So each batch is appended here before
it is applied, and counts from the one store that moves the end past it. A controller that is killed
at any instruction thus leaves a ledger that says what the tries hold or were about to.

The pages are kernel memory, allocated as they are needed.
"""

import struct
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from fibmirror.targets.xdp import ledger_format, libbpf
from fibmirror.targets.xdp.ledger_format import Batch
from fibmirror.targets.xdp.native import lib

_PAGE: int = lib.LEDGER_PAGE_BYTES
_NUMBER = struct.Struct("=Q")
_FRAME = struct.Struct("=II")  # a batch's length and checksum


class Unreadable(Exception):
    pass


class Ledger:
    def __init__(self, fd: int, control: Any) -> None:
        self._fd = fd
        self._control = control
        self._unused: deque[int] = deque()
        self._tail = b""  # what the last page holds

    @property
    def end(self) -> int:
        return int(self._control.ledger_end)

    @property
    def size(self) -> int:
        return self.end - int(self._control.ledger_start)

    @property
    def whole(self) -> bool:
        return bool(self._control.ledger_whole)

    def append(self, batch: Batch) -> bool:
        """False if the kernel had no room, after which the ledger is not whole."""
        body = ledger_format.encode(batch)
        pending = self._tail + _FRAME.pack(len(body), zlib.crc32(body)) + body
        first = self.end // _PAGE
        try:
            for number, at in enumerate(range(0, len(pending), _PAGE), first):
                page = pending[at : at + _PAGE].ljust(_PAGE, b"\0")
                libbpf.update(self._fd, _NUMBER.pack(number), page)
        except OSError:
            self._control.ledger_whole = False
            self._forget_before(self.end)
            self.free(len(self._unused))
            return False
        self._control.ledger_end = first * _PAGE + len(pending)
        self._tail = pending[len(pending) - len(pending) % _PAGE :]
        return True

    def begin_at(self, position: int) -> None:
        """For when the batches from there on say everything."""
        self._forget_before(position)
        self._control.ledger_whole = True

    def _forget_before(self, position: int) -> None:
        self._unused += range(self._control.ledger_start // _PAGE, position // _PAGE)
        self._control.ledger_start = position

    def free(self, most: int) -> None:
        """Deletes some of the pages before its start, the oldest first."""
        for _ in range(min(most, len(self._unused))):
            libbpf.delete(self._fd, _NUMBER.pack(self._unused.popleft()))

    def replay(self) -> Iterator[Batch]:
        """Reads what an earlier controller left, and readies the ledger to go on from there."""
        if not self.whole:
            raise Unreadable("it is not whole")
        first, skipped = divmod(self._control.ledger_start, _PAGE)
        numbers = range(first, -(-self.end // _PAGE))
        try:
            pages = b"".join(libbpf.lookup(self._fd, _NUMBER.pack(n), _PAGE) for n in numbers)
        except OSError as error:
            raise Unreadable("a page is missing") from error
        text = memoryview(pages)[: self.end - first * _PAGE]
        self._tail = bytes(text[len(text) - len(text) % _PAGE :])
        # It may have been killed while it deleted these.
        while first and libbpf.delete(self._fd, _NUMBER.pack(first - 1)):
            first -= 1

        text = text[skipped:]
        while text:
            length, checksum = _FRAME.unpack(bytes(text[: _FRAME.size]).ljust(_FRAME.size, b"\1"))
            body, text = text[_FRAME.size : _FRAME.size + length], text[_FRAME.size + length :]
            if not length or len(body) != length or zlib.crc32(body) != checksum:
                raise Unreadable("a checksum is wrong")
            try:
                batch = ledger_format.decode(bytes(body))
            except ValueError as error:
                raise Unreadable(f"a batch is malformed ({error})") from error
            yield batch
