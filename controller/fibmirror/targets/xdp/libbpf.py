"""Binds the few calls of the system's libbpf that we need. All exist from libbpf 0.5 on."""

import errno
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cffi

from fibmirror.errors import FibmirrorError

_ffi = cffi.FFI()
_ffi.cdef("""
    struct bpf_object; struct bpf_program; struct bpf_map;
    struct open_options { size_t size; const char *name; };
    struct bpf_object *bpf_object__open_mem(const void *, size_t, const struct open_options *);
    int bpf_object__load(struct bpf_object *);
    void bpf_object__close(struct bpf_object *);
    struct bpf_program *bpf_object__find_program_by_name(const struct bpf_object *, const char *);
    struct bpf_map *bpf_object__find_map_by_name(const struct bpf_object *, const char *);
    int bpf_program__set_autoload(struct bpf_program *, bool);
    int bpf_program__fd(const struct bpf_program *);
    int bpf_map__fd(const struct bpf_map *);
    int bpf_map__reuse_fd(struct bpf_map *, int fd);
    int bpf_map_update_elem(int fd, const void *key, const void *value, uint64_t flags);
    int bpf_map_lookup_elem(int fd, const void *key, void *value);
    int bpf_map_delete_elem(int fd, const void *key);
    int bpf_map_get_next_key(int fd, const void *key, void *next);
    int bpf_raw_tracepoint_open(const char *name, int program_fd);
    int bpf_map_get_fd_by_id(uint32_t id);
    int bpf_prog_bind_map(int program_fd, int map_fd, const void *options);
    int bpf_prog_get_fd_by_id(uint32_t id);
    int bpf_obj_get_info_by_fd(int fd, void *info, uint32_t *length);
    int libbpf_num_possible_cpus(void);
    long libbpf_get_error(const void *);
    void *libbpf_set_print(void *);

    struct btf;
    struct btf_type { uint32_t name, info, type; };
    struct btf_member { uint32_t name, type, offset; };
    struct btf *btf__load_vmlinux_btf(void);
    void btf__free(struct btf *);
    int btf__find_by_name_kind(const struct btf *, const char *name, uint32_t kind);
    int btf__resolve_type(const struct btf *, uint32_t id);
    const struct btf_type *btf__type_by_id(const struct btf *, uint32_t id);
    const char *btf__name_by_offset(const struct btf *, uint32_t offset);

    struct program_info { uint32_t type, id; char unused[44]; uint32_t maps; uint64_t map_ids;
                          char name[16]; };
    struct map_info { uint32_t type, id, key_size, value_size, entries, flags; char name[16]; };
""")
_BTF_STRUCT, _BTF_UNION = 4, 5


@cache
def _library() -> Any:
    for name in ("libbpf.so.1", "libbpf.so.0"):
        try:
            library: Any = _ffi.dlopen(name)
        except OSError:
            continue
        if not os.environ.get("FIBMIRROR_LIBBPF_LOG"):
            library.libbpf_set_print(_ffi.NULL)
        return library
    raise FibmirrorError("libbpf is not installed; install your system's libbpf package")


def _checked(result: int) -> int:
    if result < 0:
        code = _ffi.errno or errno.EINVAL
        raise OSError(code, os.strerror(code))
    return result


class Object:
    """A BPF object file. Its descriptors close with it, and what is attached stays."""

    def __init__(self, path: Path, image: bytes | None = None) -> None:
        """`image` stands for the file's contents."""
        self._lib = _library()
        self._image = image = path.read_bytes() if image is None else image  # libbpf reads it late
        name = _ffi.new("char[]", os.fsencode(path.name.partition(".")[0]))
        options = _ffi.new("struct open_options *", [_ffi.sizeof("struct open_options"), name])
        self._object = self._lib.bpf_object__open_mem(image, len(image), options)
        if self._lib.libbpf_get_error(self._object):
            raise OSError(errno.ENOEXEC, "not a BPF object")

    def close(self) -> None:
        self._lib.bpf_object__close(self._object)

    def _named(self, finder: Any, name: str) -> Any:
        found = finder(self._object, name.encode())
        if not found:
            raise OSError(errno.ENOENT, f"it has nothing named {name}")
        return found

    def _map(self, name: str) -> Any:
        return self._named(self._lib.bpf_object__find_map_by_name, name)

    def _program(self, name: str) -> Any:
        return self._named(self._lib.bpf_object__find_program_by_name, name)

    def has_map(self, name: str) -> bool:
        return bool(self._lib.bpf_object__find_map_by_name(self._object, name.encode()))

    def reuse(self, map_name: str, fd: int) -> None:
        _checked(self._lib.bpf_map__reuse_fd(self._map(map_name), fd))

    def leave_out(self, program_name: str) -> None:
        _checked(self._lib.bpf_program__set_autoload(self._program(program_name), False))

    def load(self) -> None:
        _checked(self._lib.bpf_object__load(self._object))

    def program_fd(self, name: str) -> int:
        return _checked(self._lib.bpf_program__fd(self._program(name)))

    def map_fd(self, name: str) -> int:
        return _checked(self._lib.bpf_map__fd(self._map(name)))

    def map_memory(self, name: str, size: int) -> mmap.mmap:
        return mmap.mmap(self.map_fd(name), size)


def update(map_fd: int, key: bytes, value: bytes) -> None:
    _checked(_library().bpf_map_update_elem(map_fd, key, value, 0))


def lookup(map_fd: int, key: bytes, size: int) -> bytes:
    value = _ffi.new("char[]", size)
    _checked(_library().bpf_map_lookup_elem(map_fd, key, value))
    return bytes(_ffi.buffer(value))


def delete(map_fd: int, key: bytes) -> bool:
    """False if it was not there."""
    return bool(_library().bpf_map_delete_elem(map_fd, key) == 0)


def keys(map_fd: int, size: int) -> Iterator[bytes]:
    key: Any = _ffi.NULL
    following = _ffi.new("char[]", size)
    while _library().bpf_map_get_next_key(map_fd, key, following) == 0:
        yield (key := bytes(_ffi.buffer(following)))


def trace(tracepoint: str, program_fd: int) -> int:
    """Runs the program at the tracepoint until the returned descriptor is closed."""
    return _checked(_library().bpf_raw_tracepoint_open(tracepoint.encode(), program_fd))


@cache
def kernel_offsets(*paths: str) -> list[int]:
    """Where the running kernel keeps each field, named as in `net.ns.inum`, in bytes."""
    library = _library()
    types = library.btf__load_vmlinux_btf()
    if library.libbpf_get_error(types):
        raise OSError(errno.ENOENT, "the kernel has no BTF")

    def find(type_id: int, names: list[str]) -> int | None:
        found = library.btf__type_by_id(types, library.btf__resolve_type(types, type_id))
        if not found or found.info >> 24 & 0x1F not in (_BTF_STRUCT, _BTF_UNION):
            return None
        for member in _ffi.cast("struct btf_member *", found + 1)[0 : found.info & 0xFFFF]:
            name = library.btf__name_by_offset(types, member.name)
            if _ffi.string(name) in (b"", names[0].encode()):
                rest = names[1:] if member.name else names
                if (within := find(member.type, rest) if rest else 0) is not None:
                    return int(member.offset & 0xFFFFFF) // 8 + within
        return None

    def offset(path: str) -> int:
        struct, *names = path.split(".")
        type_id = library.btf__find_by_name_kind(types, struct.encode(), _BTF_STRUCT)
        if type_id < 0 or (found := find(type_id, names)) is None:
            raise OSError(errno.ENOENT, f"the kernel has no {path}")
        return found

    try:
        return [offset(path) for path in paths]
    finally:
        library.btf__free(types)


def bind(program_fd: int, map_fd: int) -> None:
    """Makes a map that the program does not use live as long as it, and be found through it."""
    _checked(_library().bpf_prog_bind_map(program_fd, map_fd, _ffi.NULL))


def possible_cpus() -> int:
    return _checked(_library().libbpf_num_possible_cpus())


def read_per_cpu(map_fd: int, key: bytes, size: int) -> list[bytes]:
    cpus = possible_cpus()
    values = lookup(map_fd, key, size * cpus)
    return [values[cpu * size : (cpu + 1) * size] for cpu in range(cpus)]


def _info(fd: int, kind: str, **asked: object) -> Any:
    info = _ffi.new(f"struct {kind}_info *", asked)
    length = _ffi.new("uint32_t *", _ffi.sizeof(f"struct {kind}_info"))
    _checked(_library().bpf_obj_get_info_by_fd(fd, info, length))
    return info


def _name(info: Any) -> str:
    return bytes(_ffi.buffer(info.name)).partition(b"\0")[0].decode()


def program_identity(fd: int) -> tuple[int, str]:
    """A loaded program's id and name."""
    info = _info(fd, "program")
    return info.id, _name(info)


def map_id(map_fd: int) -> int:
    return int(_info(map_fd, "map").id)


def value_size(map_fd: int) -> int:
    return int(_info(map_fd, "map").value_size)


class Map(NamedTuple):
    fd: int
    value_size: int


@contextmanager
def opened_program(program_id: int) -> Iterator[tuple[int, dict[str, Map]]]:
    """Descriptors for a loaded program, and for its maps by name."""
    with ExitStack() as stack:
        fd = _checked(_library().bpf_prog_get_fd_by_id(program_id))
        stack.callback(os.close, fd)
        ids = _ffi.new("uint32_t[]", _info(fd, "program").maps)
        _info(fd, "program", maps=len(ids), map_ids=int(_ffi.cast("uintptr_t", ids)))
        maps = {}
        for number in ids:
            map_fd = _checked(_library().bpf_map_get_fd_by_id(number))
            stack.callback(os.close, map_fd)
            info = _info(map_fd, "map")
            maps[_name(info)] = Map(map_fd, info.value_size)
        yield fd, maps


def program_name(program_id: int) -> str:
    fd = _checked(_library().bpf_prog_get_fd_by_id(program_id))
    try:
        return program_identity(fd)[1]
    finally:
        os.close(fd)
