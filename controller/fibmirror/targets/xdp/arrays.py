"""Makes the program's large arrays, as arrays.h describes them, and opens objects on them."""

import os
import struct
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from fibmirror.netlink.filters import bpf
from fibmirror.targets.xdp import libbpf, slices
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.trie import WORD

ELEMENT_BYTES = {
    "trie": WORD,
    "records": ffi.sizeof("union record"),
    "slices": ffi.sizeof("struct slice"),
    "sieves": 64,
}
# The verifier takes no greater offset into a value.
LARGEST_DIRECT = 512 << 20
# A smaller trie has no memory to spend on speed.
SMALLEST_WITH_SIEVES = 16 << 20

_CREATE_MAP, _ARRAY, _MAPPABLE = 0, 2, 1 << 10
_NEW_MAP = struct.Struct("=7I16s")
_INSTRUCTION = struct.Struct("=BBhI")
_IMMEDIATE_AT, _REGISTERS = 4, 10
_AND, _LOAD_WIDE, _FROM_MAP_VALUE = 0x57, 0x18, 2 << 4
_NO_MASK = 0x7FFF_FFFF


def lengths(trie_bytes: int) -> dict[str, int]:
    """The bytes of each array that are in use."""
    return {
        "trie": trie_bytes,
        "records": lib.RECORDS * ELEMENT_BYTES["records"],
        "slices": slices.room(trie_bytes) * ELEMENT_BYTES["slices"],
        "sieves": WORD * lib.sieves_size() if trie_bytes >= SMALLEST_WITH_SIEVES else 64,
    }


def create(trie_bytes: int, direct: bool, closer: ExitStack) -> dict[str, int]:
    """Their descriptors, by name."""
    made = {}
    for name, length in lengths(trie_bytes).items():
        size = ELEMENT_BYTES[name]
        count = length // size
        if direct:
            masked = count if name == "sieves" else 1 << (count - 1).bit_length()
            size, count = size * masked, 1
        request = _NEW_MAP.pack(_ARRAY, 4, size, count, _MAPPABLE, 0, 0, name.encode())
        made[name] = bpf.call(_CREATE_MAP, bpf.words(request))
        closer.callback(os.close, made[name])
    return made


def are_direct(maps: Mapping[str, int]) -> bool:
    return libbpf.value_size(maps["trie"]) > WORD


def _linked(image: bytes, name: str, fd: int) -> bytes:
    """Replaces an array's markers."""
    last = libbpf.value_size(fd) // ELEMENT_BYTES[name] - 1
    marker = getattr(lib, f"MARKER_{name}")
    # A line's number is within the sieves by the way that it is made.
    image = _patched(image, marker, _NO_MASK if last and name == "sieves" else last, fd)
    return _patched(image, marker + lib.MARKER_OF_BYTES, last * ELEMENT_BYTES[name], fd)


def _patched(image: bytes, marker: int, mask: int, fd: int) -> bytes:
    patched, mark = bytearray(image), _INSTRUCTION.pack(0, 0, 0, marker)[_IMMEDIATE_AT:]
    found = image.find(mark, _IMMEDIATE_AT)
    while found > 0:
        start = found - _IMMEDIATE_AT
        code, register, offset, _ = _INSTRUCTION.unpack_from(image, start)
        if code in (_AND, _LOAD_WIDE) and register < _REGISTERS and not offset:
            fields = (register, 0, mask) if code == _AND else (register | _FROM_MAP_VALUE, 0, fd)
            _INSTRUCTION.pack_into(patched, start, code, *fields)
        found = image.find(mark, found + 1)
    return bytes(patched)


def open_on(path: Path, maps: Mapping[str, int]) -> libbpf.Object:
    """An object that is to use those of these maps that it has. Keep them open until it loads."""
    image = path.read_bytes()
    for name in maps.keys() & ELEMENT_BYTES.keys():
        image = _linked(image, name, maps[name])
    with ExitStack() as undo:
        opened = undo.enter_context(closing(libbpf.Object(path, image)))
        for name in filter(opened.has_map, maps):
            opened.reuse(name, maps[name])
        undo.pop_all()
    return opened
