"""Finds what connection tracking does to transit packets that no rule sees.

Any rule that needs it, in any chain, turns on reassembly at prerouting for its whole family. And
a connection keeps its translation after the rule has gone, while its family has a NAT chain.
"""

import os
import platform
import re
from collections.abc import Collection, Iterable, Mapping

from fibmirror.kernel import prefix
from fibmirror.kernel.filters import EVERY_LINK, Filter, FilterKey, Reach
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink import connections
from fibmirror.netlink.filters.source import Findings, RateLimitedRead, Source, at, everywhere

_MOST_ADDRESSES = 256


def reassembly(families: Iterable[Family], cause: str) -> Findings:
    return at(Reach.FRAGMENTS, families, Filter(f"the reassembly of fragments for {cause}"))


def linux_is_before(major: int, minor: int) -> bool:
    return [int(n) for n in re.findall(r"\d+", platform.release())[:2]] < [major, minor]


class OpenVswitch(Source):
    """In older kernels ovs_ct_limit_init turns tracking on in every namespace."""

    subject = "kernel modules"

    def scan(self, links: Mapping[int, Link]) -> Findings:
        tracks = linux_is_before(6, 12) and os.path.exists("/sys/module/openvswitch")
        return reassembly(Family, "the openvswitch module") if tracks else []


class NatConnections:
    """The tracked connections that are still translated although no transit chain has rules."""

    def __init__(self) -> None:
        self._addresses = {
            Family.IPV4: RateLimitedRead(lambda: _translated(Family.IPV4)),
            Family.IPV6: RateLimitedRead(lambda: _translated(Family.IPV6)),
        }

    def scan(self, nat_hooks: Collection[Family], others: Collection[FilterKey]) -> Findings:
        found: Findings = []
        for family, addresses in self._addresses.items():
            tracked = (Reach.FRAGMENTS, EVERY_LINK, family) in others
            punted = (Reach.INGRESS, EVERY_LINK, family) in others
            if punted or not tracked or family not in nat_hooks:
                addresses.forget()
                continue
            name = "the NAT of connections that have outlived their rule"
            try:
                ends = addresses.get(None)
            except OSError as error:
                unread = f"{name} (which cannot be read: {error.strerror or error})"
                found += everywhere([family], Filter(unread))
                continue
            if len(ends) > _MOST_ADDRESSES:
                found += everywhere([family], Filter(name))
            elif ends:
                # Every packet of a connection, and every ICMP error about it, goes to one of these.
                found += at(Reach.DESTINATIONS, [family], Filter(name, prefixes=ends))
        return found


def _translated(family: Family) -> frozenset[Prefix]:
    """The addresses of the translated connections, or at least more than are worth listing."""
    ends: set[Prefix] = set()
    for flow in connections.translated(family):
        ends.add(prefix.host(flow.source.to_bytes(family.size, "big")))
        ends.add(prefix.host(flow.destination.to_bytes(family.size, "big")))
        if len(ends) > _MOST_ADDRESSES:
            break
    return frozenset(ends)
