"""Polls for what IPVS does to transit packets. IPVS sends no events.

Requests are for an address of the router, and so are punted anyway. At the forward hook IPVS
translates the replies of masqueraded servers, and ICMP errors about any of its connections, whoever
sends them. It also reassembles fragments.

All is read from /proc, since asking over netlink would load the module.
"""

import re
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fibmirror.kernel import prefix
from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink.filters.source import Findings, RateLimitedRead, Source, at

_FOLDER = Path("/proc/thread-self/net")
# A line without its weight and its counts of connections.
_SERVER = re.compile(rb"^(  ->|\w+) +([0-9A-F]{8}|\[[0-9a-f:]+\])(?::[0-9A-F]{4})? +(\w+)", re.M)
_CONNECTION = re.compile(rb"^(?:\S+ +){5}([0-9A-F]{8}|[0-9a-f:]{39}) ", re.M)
_REAL, _BY_MARK, _MASQUERADED = b"  ->", b"FWM", b"Masq"


class Ipvs(Source):
    subject = "IPVS services"
    bypassable = False

    def __init__(self) -> None:
        self._connected = RateLimitedRead(_connected)
        self._translated: set[bytes] = set()
        self._reassembles: set[Family] = set()

    def scan(self, links: Mapping[int, Link]) -> Findings:
        listed = servers()
        # The listing does not give the family of a service that goes by a mark.
        families = {Family.of(_address(address)) for _, address, _ in listed}
        families.update(Family if any(kind == _BY_MARK for kind, _, _ in listed) else ())
        # ip_vs_add_service turns on the reassembly of IPv6, and nothing turns it off again.
        self._reassembles = families | self._reassembles & {Family.IPV6}
        ipvs = Filter("IPVS", bypassable=False, sees_tunnels=False)
        found = at(Reach.FRAGMENTS, self._reassembles, ipvs) + at(Reach.ICMP, families, ipvs)
        if not listed:
            self._connected.forget()
            return found

        real = [(_address(address), how) for kind, address, how in listed if kind == _REAL]
        direct = {address for address, how in real if how != _MASQUERADED} - self._translated
        # Connections outlive their server's entry, and keep the method that they began with.
        self._translated = self._connected.get(listed) - direct
        self._translated.update(address for address, how in real if how == _MASQUERADED)
        for family in families:
            if own := frozenset(prefix.host(x) for x in self._translated if len(x) == family.size):
                found += at(Reach.SOURCES, [family], replace(ipvs, prefixes=own))
        return found


def servers() -> list[tuple[bytes, bytes, bytes]]:
    """Each one's protocol or an arrow, its address, and its scheduler or forwarding method."""
    try:
        return _SERVER.findall((_FOLDER / "ip_vs").read_bytes())
    except FileNotFoundError:
        return []


def _connected() -> set[bytes]:
    """The real servers that have connections."""
    return set(map(_address, set(_CONNECTION.findall((_FOLDER / "ip_vs_conn").read_bytes()))))


def _address(listed: bytes) -> bytes:
    text = listed.decode().strip("[]")
    return socket.inet_pton(socket.AF_INET6, text) if ":" in text else bytes.fromhex(text)
