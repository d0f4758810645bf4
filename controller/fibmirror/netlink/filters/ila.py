"""Polls for the locators that ILA translates at prerouting (`ip ila`), which send no events."""

import os
from collections.abc import Mapping

from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink import framing
from fibmirror.netlink.filters.source import Findings, Source, at
from fibmirror.netlink.framing import GENERIC_HEADER, Netlink

_GET, _LOCATOR_MATCH = 3, 3
_LOCATOR_BITS = 64


class Ila(Source):
    subject = "ILA mappings"
    bypassable = False

    def scan(self, links: Mapping[int, Link]) -> Findings:
        found = Filter("an ILA mapping", bypassable=False, prefixes=locators())
        return at(Reach.DESTINATIONS, [Family.IPV6], found) if found.prefixes else []


def locators() -> frozenset[Prefix]:
    # Asking for a family that is not there would run modprobe each time.
    if not os.path.exists("/sys/module/ila/initstate"):
        return frozenset()
    with Netlink(framing.NETLINK_GENERIC) as channel:
        bodies = channel.dump(channel.generic_family("ila"), GENERIC_HEADER.pack(_GET, 1))
    matches = (framing.attributes(body, GENERIC_HEADER.size)[_LOCATOR_MATCH] for body in bodies)
    return frozenset(each.ljust(16, b"\0") + bytes([_LOCATOR_BITS]) for each in matches)
