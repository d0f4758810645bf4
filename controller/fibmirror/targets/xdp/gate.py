"""Closes the XDP program from the guard's process, through its control map."""

import mmap
import os
import re
from collections.abc import Set
from pathlib import Path

from fibmirror.targets.xdp.native import ffi, lib

_SECOND = 10**9


class XdpGate:
    def __init__(self, fd: int) -> None:
        self.key: str = re.findall(r"map_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())[
            0
        ]
        self._memory = mmap.mmap(fd, ffi.sizeof("struct control"))
        os.close(fd)
        self._control = ffi.from_buffer("struct control *", self._memory)

    def close(self, interfaces: Set[int]) -> None:
        for number in interfaces:
            self._control.closed[number % lib.INTERFACE_IDS] = 1

    def open(self, but: Set[int]) -> None:
        marks = bytearray(lib.INTERFACE_IDS)
        for number in but:
            marks[number % lib.INTERFACE_IDS] = 1
        ffi.memmove(self._control.closed, marks, len(marks))

    def lease(self, until: float) -> None:
        self._control.stale_at = int(until * _SECOND)

    def release(self) -> None:
        ffi.release(self._control)
        self._memory.close()
