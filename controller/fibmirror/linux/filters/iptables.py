"""The legacy iptables and ip6tables chains that transit packets pass. They have no events.

Only the tables that /proc lists are asked about, since asking for another would load its module.
"""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fibmirror.kernel.values import Family, Link
from fibmirror.linux.filters.source import EVERY_LINK, Findings, Source

_GET_INFO, _GET_ENTRIES = 64, 65
_INFO = struct.Struct("32sI5I5III")
_ENTRIES = struct.Struct("32sI0Q")
_TRANSIT_HOOKS = {0: "PREROUTING", 2: "FORWARD", 4: "POSTROUTING"}
_VERDICT_IN_TARGET = 32
_ACCEPT = -2
_ATTEMPTS = 5

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class _Dialect:
    tool: str
    listing: str
    level: int
    target_offset: int  # where an entry says at which offset its target is


_DIALECTS = {
    Family.IPV4: _Dialect("iptables-legacy", "ip_tables_names", socket.IPPROTO_IP, 88),
    Family.IPV6: _Dialect("ip6tables-legacy", "ip6_tables_names", socket.IPPROTO_IPV6, 140),
}


class LegacyIptables(Source):
    subject = "legacy iptables rules"

    def scan(self, links: Mapping[int, Link]) -> Findings:
        found: Findings = {}
        for family, dialect in _DIALECTS.items():
            for table in _tables(dialect):
                with socket.socket(family, socket.SOCK_DGRAM) as handle:
                    chain = _filtering_chain(handle, dialect, table)
                if chain:
                    found[EVERY_LINK, family] = f"{dialect.tool} chain {table.decode()} {chain}"
                    break
        return found


def _tables(dialect: _Dialect) -> list[bytes]:
    try:
        return sorted(Path("/proc/thread-self/net", dialect.listing).read_bytes().split())
    except FileNotFoundError:
        return []


def _filtering_chain(handle: socket.socket, dialect: _Dialect, table: bytes) -> str | None:
    for _ in range(_ATTEMPTS):
        info = _ask(handle, dialect, _GET_INFO, table, _INFO.size)
        _, valid, *offsets, _, size = _INFO.unpack(info)
        # A built-in chain is its rules, and then one entry that holds its policy.
        starts, policies = offsets[:5], offsets[5:]
        hooks = [hook for hook in _TRANSIT_HOOKS if valid >> hook & 1]
        for hook in hooks:
            if starts[hook] != policies[hook]:
                return _TRANSIT_HOOKS[hook]
        try:
            question = _ENTRIES.pack(table, size)
            entries = _ask(handle, dialect, _GET_ENTRIES, question, _ENTRIES.size + size)
        except BlockingIOError:
            continue
        if _ask(handle, dialect, _GET_INFO, table, _INFO.size) != info:
            continue
        for hook in hooks:
            if _verdict(entries, _ENTRIES.size + policies[hook], dialect) != _ACCEPT:
                return _TRANSIT_HOOKS[hook]
        return None
    raise InterruptedError(errno.EINTR, "they keep changing")


def _verdict(entries: bytes, entry: int, dialect: _Dialect) -> int | None:
    """None if no policy is there, as when the table was replaced while it was read."""
    try:
        (target,) = struct.unpack_from("H", entries, entry + dialect.target_offset)
        return int(struct.unpack_from("i", entries, entry + target + _VERDICT_IN_TARGET)[0])
    except struct.error:
        return None


def _ask(
    handle: socket.socket, dialect: _Dialect, option: int, question: bytes, size: int
) -> bytes:
    """A getsockopt whose buffer carries the question in, which Python's own cannot do."""
    buffer = ctypes.create_string_buffer(question, size)
    length = ctypes.c_uint32(size)
    if _libc.getsockopt(handle.fileno(), dialect.level, option, buffer, ctypes.byref(length)):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return buffer.raw
