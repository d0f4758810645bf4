"""Polls for BPF programs on netfilter hooks (Linux 6.4), which send no events.

The machine's BPF links can be listed, but bpf_nf_link_fill_link_info does not say which namespace
a link is in. What tells is that nf_hook_entries_grow refuses a second program at one priority.
Listing needs CAP_SYS_ADMIN. Without that we ask nfnetlink_hook, which not every kernel has.
"""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink.filters import bpf, conntrack
from fibmirror.netlink.filters.source import Findings, Source, at, everywhere
from fibmirror.netlink.framing import NETLINK_NETFILTER, Netlink, attributes, pack

_GET_INFO, _LINK_BY_ID, _NEXT_LINK = 15, 30, 31
_LOAD, _CREATE_LINK = 5, 28
_NETFILTER_LINK, _NETFILTER_PROGRAM, _NETFILTER_HOOK = 10, 32, 45
_TRANSIT_HOOKS = {0: "prerouting", 2: "forward", 4: "postrouting"}
_REASSEMBLES = 1
_GET_HOOKS = 12 << 8
_HOOK_NUMBER, _HOOK_OWNER, _OWNER_DETAILS, _OWNER_TYPE, _PROGRAM_ID = 1, 6, 1, 2, 1
_OWNED_BY_BPF = (2).to_bytes(4, "big")
_UNSEEN = Filter(
    "BPF programs on netfilter hooks cannot be seen, and offloaded packets would skip any; "
    "give fibmirror CAP_SYS_ADMIN",
    bypassable=False,
)
_ACCEPT_ALL = struct.pack("=B3xiB7x", 0xB7, 1, 0x95)  # r0 = NF_ACCEPT; exit
# Of struct bpf_link_info: the type, the program, and a netfilter link's own fields.
_INFO = struct.Struct("=I4xI4xIIiI")


class Hook(NamedTuple):
    program: int
    family: int
    number: int
    priority: int
    flags: int


class BpfHooks(Source):
    subject = "BPF programs on netfilter hooks"

    def __init__(self) -> None:
        self._by_link: dict[int, Findings] = {}
        self._listing = HookListing()

    def scan(self, links: Mapping[int, Link]) -> Findings:
        if conntrack.linux_is_before(6, 4):
            return []
        known, self._by_link = self._by_link, {}
        try:
            for link in links_after(0):
                with suppress(BlockingIOError):
                    self._by_link[link] = (
                        known[link] if link in known else _findings_here(hook_of(link))
                    )
        except PermissionError:
            if (hooks := self._listing.read()) is None:
                return at(Reach.UNKNOWN, Family, _UNSEEN)
            return [finding for hook in hooks for finding in _findings(hook)]
        return [finding for found in self._by_link.values() for finding in found]


class HookListing:
    """The programs on this namespace's transit hooks, as `nft list hooks` finds them."""

    def __init__(self) -> None:
        self._absent = conntrack.linux_is_before(6, 4)

    def read(self) -> list[Hook] | None:
        """None if the kernel cannot list them. It is not asked again, as that runs modprobe."""
        if self._absent:
            return None
        try:
            with Netlink(NETLINK_NETFILTER) as channel:
                places = ((family, number) for family in Family for number in _TRANSIT_HOOKS)
                return [hook for place in places for hook in _listed(channel, *place)]
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EPROTONOSUPPORT):
                raise
            self._absent = True
            return None


def _listed(channel: Netlink, family: Family, number: int) -> Iterator[Hook]:
    request = bytes([family, 0, 0, 0]) + pack(_HOOK_NUMBER, number.to_bytes(4, "big"))
    for body in channel.dump(_GET_HOOKS, request):
        owner = attributes(attributes(body, 4).get(_HOOK_OWNER, b""))
        if owner.get(_OWNER_TYPE) == _OWNED_BY_BPF:
            program = attributes(owner[_OWNER_DETAILS])[_PROGRAM_ID]
            yield Hook(int.from_bytes(program, "big"), family, number, priority=0, flags=0)


def _findings_here(hook: Hook | None) -> Findings:
    found = _findings(hook) if hook else []
    return found if hook and found and _may_be_here(hook) else []


def _findings(hook: Hook) -> Findings:
    name, families = f"BPF program {hook.program}", [Family(hook.family)]
    if hook.number in _TRANSIT_HOOKS:
        name += f" on netfilter's {_TRANSIT_HOOKS[hook.number]} hook"
        return everywhere(families, Filter(name))
    return conntrack.reassembly(families, name) if hook.flags & _REASSEMBLES else []


def _may_be_here(hook: Hook) -> bool:
    """Tries the hook's place with a program that accepts everything, and takes that off again."""
    code, licence = ctypes.create_string_buffer(_ACCEPT_ALL), ctypes.create_string_buffer(b"")
    pointers = ctypes.addressof(code), ctypes.addressof(licence)
    load = struct.pack("=IIQQ44xI", _NETFILTER_PROGRAM, 2, *pointers, _NETFILTER_HOOK)
    try:
        with open(bpf.call(_LOAD, bpf.words(load)), "rb", buffering=0) as program:
            place = _NETFILTER_HOOK, 0, hook.family, hook.number, hook.priority
            link = struct.pack("=I4x4Ii", program.fileno(), *place)
            os.close(bpf.call(_CREATE_LINK, bpf.words(link)))
    except OSError:
        return True
    return False


def links_after(last: int) -> Iterator[int]:
    """The ids of the machine's BPF links, which count up."""
    ids = bpf.words(struct.pack("=III", last, 0, 0))
    while True:
        try:
            bpf.call(_NEXT_LINK, ids)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL, errno.ENOSYS):
                return
            raise
        ids[0] = ids[1]
        yield ids[0]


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
