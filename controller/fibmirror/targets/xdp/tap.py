"""Tells the XDP program which frames to copy, and reads the copies from its rings."""

import mmap
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.program import XdpProgram
from fibmirror.traffic.copies import CapturePlan, Copy, Missed

_HEAD = struct.Struct("=QIIIIHHBB2x")  # struct copy
_RECORD = struct.Struct("=I4x")
_BUSY = 1 << 31
_AT_ONCE = 128
_LEASE_NANOSECONDS = 10 * 10**9


class _RingBuffer:
    """A BPF ring buffer. Its data is mapped twice in a row, so no record wraps."""

    def __init__(self, fd: int, size: int) -> None:
        page, self._size = mmap.PAGESIZE, size
        with ExitStack() as undo:
            keep = undo.enter_context
            ours = keep(mmap.mmap(fd, page))
            self._theirs = keep(mmap.mmap(fd, page + 2 * size, prot=mmap.PROT_READ, offset=page))
            # Through these, a position is read or written whole.
            self._consumer = keep(memoryview(ours).cast("L"))
            self._producer = keep(memoryview(self._theirs).cast("L"))
            self._resources = undo.pop_all()

    def close(self) -> None:
        self._resources.close()

    def records(self, most: int) -> Iterator[bytes]:
        for _ in range(most):
            if (position := self._consumer[0]) == self._producer[0]:
                return
            start = mmap.PAGESIZE + position % self._size
            (length,) = _RECORD.unpack_from(self._theirs, start)
            if length & _BUSY:
                return
            record = self._theirs[start + _RECORD.size : start + _RECORD.size + length]
            self._consumer[0] = position + _RECORD.size + length + -length % 8
            yield record

    def discard(self) -> None:
        for _ in self.records(self._size // _HEAD.size):
            pass


class XdpTap:
    """Implements `copies.Tap`, for one program after another."""

    most_samples = 10_000
    lossless_bytes: int = lib.CAPTURED_BYTES

    def __init__(self) -> None:
        self._program: XdpProgram | None = None
        self._rings: list[_RingBuffer] = []
        self._capture: CapturePlan | None = None
        self._missed = Missed()

    def open(self, program: XdpProgram, resources: ExitStack) -> None:
        """Stops and forgets what an earlier controller asked for. It closes with `resources`."""
        keep, size = resources.enter_context, ffi.sizeof("struct watch")
        memory = keep(mmap.mmap(program.maps["watch"], size))
        self._watch = keep(ffi.from_buffer("struct watch *", memory))
        sizes = {"samples": lib.SAMPLES_BYTES, "captured": lib.CAPTURED_BYTES}
        self._rings = [keep(closing(_RingBuffer(program.maps[x], n))) for x, n in sizes.items()]
        self._program, self._capture = program, None
        program.control.watching = 0
        self._watch.missed_samples, self._watch.missed_frames = self._missed
        for ring in self._rings:
            ring.discard()
        resources.callback(self._close, program)

    def _close(self, program: XdpProgram) -> None:
        program.control.watching = 0
        self._missed = Missed(self._watch.missed_samples, self._watch.missed_frames)
        self._program, self._rings = None, []

    def obstacle(self) -> str:
        if self._program and self._program.control.load_error:
            return "XDP can copy frames only on Linux 5.18 or later; see `fibmirror status`"
        return ""

    async def watch(self, sample_rate: int, capture: CapturePlan | None) -> None:
        if self._program is None:
            return
        control, watching = self._program.control, sample_rate << lib.RATE_SHIFT
        if capture and capture != self._capture:
            control.watching = watching
            self._describe(capture)
        self._capture = capture
        self._watch.until = time.monotonic_ns() + _LEASE_NANOSECONDS
        control.watching = watching | (int(capture.directions) if capture else 0)

    def _describe(self, capture: CapturePlan) -> None:
        ports = bytearray([capture.everywhere]) * lib.PORT_SCOPES
        interfaces = bytearray(lib.INTERFACE_IDS)
        for marks, numbers in ((ports, capture.ports), (interfaces, capture.interfaces)):
            for number in numbers:
                marks[number % len(marks)] = 1
        self._watch.ports, self._watch.interfaces = bytes(ports), bytes(interfaces)
        self._watch.snap_length = capture.snap_length
        self._watch.filter = capture.program

    def take(self) -> list[Copy]:
        epoch, copies = time.time_ns() - time.monotonic_ns(), []
        for ring in self._rings:
            for record in ring.records(_AT_ONCE):
                when, *fields = _HEAD.unpack_from(record)
                copies.append(Copy._make((epoch + when, *fields, record[_HEAD.size :])))
        return copies

    def take_punts(self) -> list[Copy]:
        """They go straight to the kernel."""
        return []

    async def missed(self) -> Missed:
        if self._program:
            self._missed = Missed(self._watch.missed_samples, self._watch.missed_frames)
        return self._missed
