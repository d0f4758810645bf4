"""Polls each link for BPF programs on its tcx hooks, which send no events."""

import ctypes
import errno
from collections.abc import Mapping

from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink.filters import bpf
from fibmirror.netlink.filters.source import Findings, Source, at

_PROG_QUERY = 16
# The query as 32-bit words. The kernel writes a revision into its last two.
_Query = ctypes.c_uint32 * 16
_INDEX, _HOOK, _COUNT = 0, 1, 6
_SIDES = {Reach.INGRESS: 46, Reach.EGRESS: 47}
# No tcx before Linux 6.6, no BPF at all, or a link that has just gone.
_NOTHING_THERE = errno.EINVAL, errno.ENOSYS, errno.ENODEV


class Tcx(Source):
    subject = "tcx programs"

    def scan(self, links: Mapping[int, Link]) -> Findings:
        found: Findings = []
        for index, link in links.items():
            for side in occupied_sides(index):
                name = f"a tcx {side.name.lower()} program on {link.name}"
                found += at(side, Family, Filter(name), index)
        return found


def occupied_sides(index: int) -> list[Reach]:
    """Waits for the RTNL, without which no program can be attached either."""
    sides = []
    for side, hook in _SIDES.items():
        query = _Query()
        query[_INDEX], query[_HOOK] = index, hook
        try:
            bpf.call(_PROG_QUERY, query)
        except OSError as error:
            if error.errno in _NOTHING_THERE:
                break
            raise
        if query[_COUNT]:
            sides.append(side)
    return sides
