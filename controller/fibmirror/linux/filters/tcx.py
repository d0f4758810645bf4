"""The BPF programs on tcx hooks. They have no events, and each link must be asked by itself."""

import ctypes
import errno
import os
import platform
from collections.abc import Mapping

from fibmirror.kernel.values import Family, Link
from fibmirror.linux.filters.source import Findings, Source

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

    def scan(self, links: Mapping[int, Link]) -> Findings:
        return {
            (index, family): f"a tcx {side} program on {link.name}"
            for index, link in links.items()
            for side, hook in _SIDES.items()
            if self._programs(index, hook)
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
