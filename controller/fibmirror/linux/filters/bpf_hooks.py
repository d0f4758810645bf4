"""The BPF programs on netfilter hooks (Linux 6.4). They have no events."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from fibmirror.linux.filters import bpf

_GET_INFO, _LINK_BY_ID, _NEXT_LINK = 15, 30, 31
_NETFILTER_LINK = 10
# Of struct bpf_link_info: the type, the program, and a netfilter link's own fields.
_INFO = struct.Struct("=I4xI4xIIiI")


class Hook(NamedTuple):
    program: int
    family: int
    number: int
    priority: int
    flags: int


def links_after(last: int) -> Iterator[int]:
    """The ids of the machine's BPF links, which count up."""
    attributes = bpf.words(struct.pack("=III", last, 0, 0))
    while True:
        try:
            bpf.call(_NEXT_LINK, attributes)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL, errno.ENOSYS):
                return
            raise
        attributes[0] = attributes[1]
        yield attributes[0]


def hook_of(link: int) -> Hook | None:
    """None for a link of another type, or one that has gone. BlockingIOError while it is made."""
    try:
        handle = bpf.call(_LINK_BY_ID, bpf.words(struct.pack("=I", link)))
    except FileNotFoundError:
        return None
    info = ctypes.create_string_buffer(_INFO.size)
    try:
        question = struct.pack("=IIQ", handle, _INFO.size, ctypes.addressof(info))
        bpf.call(_GET_INFO, bpf.words(question))
    finally:
        os.close(handle)
    kind, *fields = _INFO.unpack(info.raw)
    return Hook(*fields) if kind == _NETFILTER_LINK else None
