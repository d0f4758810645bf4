"""Finds the destinations for which a cached exception overrules the route of forwarded packets.

Those are redirects, every IPv6 path MTU (ip6_finish_output), and an IPv4 path MTU that is locked
because it was too small (ip_dst_mtu_maybe_forward). None is announced. A dump repeats each one for
every route that shares its hop, and omits an IPv4 one that no lookup has used yet
(fnhe_dump_bucket). So a dump or an ICMP message gives only candidates, which are then queried.
"""

import struct
from contextlib import suppress
from itertools import islice

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Family
from fibmirror.netlink import framing, routes
from fibmirror.netlink.framing import Netlink, attributes, number, pack
from fibmirror.netlink.icmp import Hint

_REDIRECTED = 0x40000
_METRIC_LOCKS = 1
_DATAGRAMS_READ = 64
_CHECKED_AT_ONCE = 128
_MAX_CANDIDATES = 4096
_MAX_PREFIXES = 1024


def dump() -> set[Hint]:
    found = set()
    for family in Family:
        request = routes.RTMSG.pack(family, 0, 0, 0, 0, 0, 0, 0, routes.CLONED)
        with Netlink() as channel:
            datagrams = channel.dump_raw(routes.GET_ROUTE, request, most=_DATAGRAMS_READ)
        listed = {body for data in datagrams for body in _routes_in(data, family)}
        for body in filter(_overrules, listed):
            fields = attributes(body, routes.RTMSG.size)
            found.add(Hint(number(fields, routes.OIF), fields[routes.DESTINATION]))
    return found


def _routes_in(data: bytes, family: Family) -> list[bytes]:
    """A kernel without a family answers for all the others."""
    messages = framing.messages(data)
    return [body for kind, _, body in messages if kind == routes.NEW_ROUTE and body[0] == family]


@framing.decoder
def _overrules(body: bytes) -> bool:
    family, *_, flags = routes.RTMSG.unpack_from(body)
    if family == Family.IPV6:
        return bool(flags & routes.CLONED)
    found = attributes(body, routes.RTMSG.size)
    locks = number(attributes(found.get(routes.METRICS, b"")), _METRIC_LOCKS)
    # A route's own `mtu lock` does not expire.
    expires = struct.unpack_from("=i", found.get(routes.CACHE_INFO, bytes(12)), 8)[0]
    return bool(flags & _REDIRECTED or (locks & 1 << routes.METRIC_MTU and expires))


def _exists(channel: Netlink, hint: Hint) -> bool:
    """It belongs to one hop of one route, to which the link or else the source leads."""
    for source, link in {(b"", hint.link), (hint.source, hint.link), (hint.source, 0)}:
        bits, family = 8 * len(hint.destination), Family.of(hint.destination)
        request = routes.RTMSG.pack(family, bits, 8 * len(source), 0, 0, 0, 0, 0, 0)
        request += pack(routes.DESTINATION, hint.destination)
        request += pack(routes.SOURCE, source) if source else b""
        request += pack(routes.OIF, link) if link else b""
        with suppress(OSError):
            if _overrules(channel.request(routes.GET_ROUTE, request)[0]):
                return True
    return False


class ExceptionCache:
    def __init__(self, state: KernelState) -> None:
        self.candidates: dict[Hint, None] = {}
        self._state = state
        self._known: dict[Hint, None] = {}  # those that were checked longest ago come first

    def add_candidate(self, hint: Hint) -> bool:
        """False if there are too many to remember."""
        if fits := len(self.candidates) < _MAX_CANDIDATES:
            self.candidates[hint] = None
        return fits

    def recheck_oldest(self) -> None:
        """Exceptions also go without an event."""
        self.candidates.update(dict.fromkeys(islice(self._known, _CHECKED_AT_ONCE)))

    def check(self, channel: Netlink) -> None:
        changed = False
        for hint in list(islice(self.candidates, _CHECKED_AT_ONCE)):
            del self.candidates[hint]
            exists = _exists(channel, hint)
            changed |= exists != (hint in self._known)
            self._known.pop(hint, None)
            if exists:
                self._known[hint] = None
        for family in Family if changed else ():
            hosts = {x.destination for x in self._known if len(x.destination) == family.size}
            self._state.exceptions.put(family, covering(hosts, family) or None)


def covering(hosts: set[bytes], family: Family) -> frozenset[Prefix]:
    """Strangers can cause exceptions, so beyond some number they share shorter prefixes."""
    length = 8 * family.size
    while len(found := frozenset(prefix.make(host, length) for host in hosts)) > _MAX_PREFIXES:
        length -= 2
    return found
