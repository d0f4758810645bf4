"""The BPF programs on tcx hooks. They have no events, and each link must be asked by itself.

A scan asks every new link, and a bounded number of the others in turn.
"""

import ctypes
import errno
import os
import platform
from collections.abc import Mapping

from fibmirror.kernel.values import Family, Link
from fibmirror.linux.filters.source import Findings, Source

LINKS_IN_A_SCAN = 256

_BPF_SYSCALLS = {
    "x86_64": 321,
    "aarch64": 280,
    "riscv64": 280,
    "loongarch64": 280,
    "ppc64le": 361,
    "s390x": 351,
    "armv7l": 386,
    "i686": 357,
}
_PROG_QUERY = 16
# The query as 32-bit words. The kernel writes a revision into its last two.
_Query = ctypes.c_uint32 * 16
_INDEX, _HOOK, _COUNT = 0, 1, 6
_SIDES = {"ingress": 46, "egress": 47}
# No tcx before Linux 6.6, no BPF at all, or a link that has just gone.
_NOTHING_THERE = errno.EINVAL, errno.ENOSYS, errno.ENODEV

_libc = ctypes.CDLL(None, use_errno=True)


class Tcx(Source):
    subject = "tcx programs"

    def __init__(self) -> None:
        if platform.machine() not in _BPF_SYSCALLS:
            raise OSError(errno.ENOSYS, f"the bpf call of {platform.machine()} is not known")
        self._syscall = _BPF_SYSCALLS[platform.machine()]
        self._known: set[int] = set()
        self._waiting: list[int] = []
        self._sides: dict[int, str] = {}

    def scan(self, links: Mapping[int, Link]) -> Findings:
        self._waiting = self._waiting or list(links)
        due = set(self._waiting[-LINKS_IN_A_SCAN:])
        del self._waiting[-LINKS_IN_A_SCAN:]
        if links.keys() != self._known:
            due |= links.keys() ^ self._known
            self._known = set(links)
        for index in due:
            self._sides.pop(index, None)
            for side, hook in _SIDES.items():
                if index in links and self._programs(index, hook):
                    self._sides.setdefault(index, side)
        return {
            (index, family): f"a tcx {side} program on {links[index].name}"
            for index, side in self._sides.items()
            for family in Family
        }

    def _programs(self, index: int, hook: int) -> int:
        query = _Query()
        query[_INDEX], query[_HOOK] = index, hook
        if _libc.syscall(self._syscall, _PROG_QUERY, query, ctypes.sizeof(query)):
            code = ctypes.get_errno()
            if code not in _NOTHING_THERE:
                raise OSError(code, os.strerror(code))
        return int(query[_COUNT])
