"""Putting an XDP program on a link and taking it off. Done by netlink, it outlives its owner."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fibmirror.errors import FibmirrorError
from fibmirror.linux import links, netlink
from fibmirror.linux.netlink import Netlink
from fibmirror.targets.xdp import libbpf

NATIVE, GENERIC = "native", "generic"

_FD, _FLAGS, _NATIVE_ID, _GENERIC_ID = 1, 3, 5, 6
_MODE_FLAGS = {GENERIC: 1 << 1, NATIVE: 1 << 2}
_OUR_NAME = "fibmirror"


class Attached(NamedTuple):
    mode: str
    program_id: int

    @property
    def is_ours(self) -> bool:
        try:
            return libbpf.program_name(self.program_id).startswith(_OUR_NAME)
        except PermissionError:
            raise FibmirrorError(
                "telling whose XDP program is attached needs CAP_SYS_ADMIN; run as root"
            ) from None


def attached(body: bytes) -> Attached | None:
    """What a link's message says that it runs."""
    found = netlink.attributes(links.link_attributes(body).get(links.IFLA_XDP, b""))
    for mode, kind in ((NATIVE, _NATIVE_ID), (GENERIC, _GENERIC_ID)):
        if kind in found:
            return Attached(mode, netlink.number(found, kind))
    return None


def set_program(channel: Netlink, index: int, fd: int, mode: str) -> None:
    """Replaces the link's program of that mode in one step. An fd of -1 removes it."""
    program = netlink.pack(_FD, struct.pack("=i", fd)), netlink.pack(_FLAGS, _MODE_FLAGS[mode])
    links.change(channel, index, netlink.nest(links.IFLA_XDP, *program))


def remove_ours(channel: Netlink, bodies: Iterable[bytes]) -> list[str]:
    """Takes our program off those of these links that run it, and returns their names."""
    names = []
    for body in bodies:
        link, current = links.decode_link(body), attached(body)
        if current and current.is_ours:
            set_program(channel, link.index, -1, current.mode)
            names.append(link.name)
    return names


def detach_all(names: Sequence[str]) -> list[str]:
    """From the named links, or from all. Returns what it did."""
    with Netlink() as channel:
        bodies = [links.existing(channel, name) for name in names] or links.dump(channel)
        return [f"removed the XDP program from {name}" for name in remove_ours(channel, bodies)]
