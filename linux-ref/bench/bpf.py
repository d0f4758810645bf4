"""Loads the benchmarks' BPF objects, and binds the two libbpf calls that only they need."""

import mmap
import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from ctypes.util import find_library
from pathlib import Path
from typing import Any

import cffi
import numpy as np
from numpy.typing import NDArray

from bench.table import TableFamily
from bench.workload import Destination
from fibmirror.errors import FibmirrorError
from fibmirror.targets.xdp import arrays, libbpf

# As in bench.h.
DESTINATIONS_MAX = 1 << 20
DESTINATION = np.dtype([("address", "S16"), ("hop", "u4")])
Destinations = NDArray[np.void]

_WORD = 8
_MOST_GROWTH = 256
_COUNT_AND_NEXT = struct.Struct("=II")

_ffi: Any = cffi.FFI()
_ffi.cdef("""
    struct run { size_t size; const void *data_in; void *data_out; uint32_t size_in, size_out;
                 const void *context_in; void *context_out; uint32_t context_sizes[2], result;
                 int repeat; };
    struct map_info { uint32_t type, id, key_size, value_size, entries, flags; char name[16]; };
    int bpf_prog_test_run_opts(int fd, struct run *);
    int bpf_map_get_fd_by_id(uint32_t id);
    int bpf_obj_get_info_by_fd(int fd, void *info, uint32_t *length);
""")
_lib = _ffi.dlopen(find_library("bpf"))


class Globals:
    """A struct in an object's one global: the named 64-bit fields, then a `struct destinations`."""

    def __init__(self, memory: mmap.mmap, fields: Sequence[str], start: int) -> None:
        self._memory = memory
        self._fields = fields
        self._start = start
        self._header = start + _WORD * len(fields)
        self._list = self._header + _COUNT_AND_NEXT.size
        self._loaded: Destinations | None = None

    def __getitem__(self, field: str) -> int:
        return self._words()[self._fields.index(field)]

    def __setitem__(self, field: str, value: int) -> None:
        self._words()[self._fields.index(field)] = value

    def _words(self) -> memoryview:
        # A typed view moves whole words, so a running program never sees half of a value.
        return memoryview(self._memory)[self._start : self._header].cast("Q")

    @property
    def position(self) -> int:
        """The index of the next destination."""
        return int(_COUNT_AND_NEXT.unpack_from(self._memory, self._header)[1])

    def reset(self, destinations: Destinations, position: int | None = None) -> None:
        """By default it goes on from where it was, so that short runs meet new destinations.

        The list that it already has is not copied again, since that would empty the caches.
        """
        position = self.position if position is None else position
        self._memory[self._start : self._header] = bytes(self._header - self._start)
        count = len(destinations)
        _COUNT_AND_NEXT.pack_into(self._memory, self._header, count, position % count)
        if destinations is not self._loaded:
            self._memory[self._list : self._list + destinations.nbytes] = destinations.tobytes()
            self._loaded = destinations

    def hops(self, first: int, count: int) -> NDArray[np.uint32]:
        return self._listed(first, count)["hop"].copy()

    def set_hops(self, first: int, count: int, hop: int) -> None:
        self._listed(first, count)["hop"] = hop

    def _listed(self, first: int, count: int) -> Destinations:
        offset = self._list + first * DESTINATION.itemsize
        return np.frombuffer(self._memory, DESTINATION, count, offset)


def opened(name: str, shared_maps: Mapping[str, int] | None = None) -> libbpf.Object:
    path = Path(__file__).with_name(f"{name}.bpf.o")
    if not path.exists():
        raise FibmirrorError(f"{path.name} has not been built; run `make setup`")
    return arrays.open_on(path, shared_maps or {})


@contextmanager
def loaded(
    name: str, fields: Sequence[str], shared_maps: Mapping[str, int] | None = None, structs: int = 1
) -> Iterator[tuple[libbpf.Object, list[Globals]]]:
    with closing(opened(name, shared_maps)) as programs:
        programs.load()
        header = _WORD * len(fields) + _COUNT_AND_NEXT.size
        size = header + DESTINATIONS_MAX * DESTINATION.itemsize
        with programs.map_memory(f"{name}.bss", size * structs) as memory:
            yield programs, [Globals(memory, fields, size * n) for n in range(structs)]


def packed(family: TableFamily, destinations: Sequence[Destination]) -> Destinations:
    return np.array([(family.pack(address), hop) for address, hop in destinations], DESTINATION)


def repeat(program_fd: int, times: int, frame: bytes = bytes(64)) -> None:
    """Runs an XDP program as if on the calling thread's loopback."""
    _run(program_fd, frame, repeat=times)


def run_once(program_fd: int, frame: bytes, metadata: int = 0, port: int = 0) -> bytes:
    """The frame as the program leaves it. `metadata` takes up that much of its headroom."""
    given, out = bytes(metadata) + frame, _ffi.new("char[]", len(frame) + _MOST_GROWTH)
    context = _ffi.new("uint32_t[6]", [metadata, len(given), 0, port])
    run = _run(
        program_fd,
        given,
        data_out=out,
        size_out=len(out),
        context_in=context,
        context_sizes=[_ffi.sizeof(context), 0],
    )
    return bytes(_ffi.buffer(out)[metadata : run.size_out])


def _run(program_fd: int, frame: bytes, **options: object) -> Any:
    data = _ffi.from_buffer(frame)
    options |= {"size": _ffi.sizeof("struct run"), "data_in": data, "size_in": len(frame)}
    run = _ffi.new("struct run *", options)
    _checked(_lib.bpf_prog_test_run_opts(program_fd, run))
    return run


@contextmanager
def map_of(pid: int, name: str) -> Iterator[int]:
    """A descriptor for a map that another process has open."""
    for description in Path(f"/proc/{pid}/fdinfo").iterdir():
        try:
            found = re.search(r"^map_id:\s*(\d+)", description.read_text(), re.MULTILINE)
        except FileNotFoundError:
            continue
        if found:
            fd = _checked(_lib.bpf_map_get_fd_by_id(int(found[1])))
            try:
                if _map_name(fd) == name:
                    yield fd
                    return
            finally:
                os.close(fd)
    raise RuntimeError(f"process {pid} has no BPF map named {name}")


def _map_name(fd: int) -> str:
    info = _ffi.new("struct map_info *")
    length = _ffi.new("uint32_t *", _ffi.sizeof("struct map_info"))
    _checked(_lib.bpf_obj_get_info_by_fd(fd, info, length))
    return str(_ffi.string(info.name).decode())


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(_ffi.errno, os.strerror(_ffi.errno))
    return result
