"""Decodes route messages, and asks the kernel which route a packet takes."""

import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel import routeset
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family, Hop, Route, RouteType
from fibmirror.netlink import encapsulations, framing
from fibmirror.netlink.framing import Attributes, Netlink, number, sized, whole_attributes

NEW_ROUTE, DEL_ROUTE, GET_ROUTE = 24, 25, 26
RTMSG = struct.Struct("=BBBBBBBBI")

DESTINATION, SOURCE, _IIF, OIF, _GATEWAY, _METRIC, _PREFERRED_SOURCE, METRICS = range(1, 9)
_MULTIPATH, _FLOW, CACHE_INFO, TABLE, _VIA, _PREFERENCE = 9, 11, 12, 15, 18, 20
_ENCAP_TYPE, _ENCAP, _NEXTHOP_ID = 21, 22, 30
_NEWEST_KNOWN = 31
_HOP = struct.Struct("=HBBi")
_DEAD, _ONLINK, _LINKDOWN = 0x1, 0x4, 0x10
CLONED, _MATCH_FIB, _SHOW_TABLE = 0x200, 0x2000, 0x1000
METRIC_MTU, _METRIC_HOP_LIMIT = 2, 10
_PREFERENCES = {1: 1, 3: -1}  # RFC 4191 §2.1
_TYPES = {each.value: each for each in RouteType}


@dataclass(frozen=True, slots=True)
class HopFacts:
    """What a message says of its hops that is no part of the route's value."""

    dead_links: tuple[int, ...]  # of the multipath hops that are marked dead
    # Of the IPv6 hops that are not marked as having a link down.
    unmarked_links: tuple[int, ...] = field(compare=False)
    shown: Hop | None = field(compare=False)  # the IPv6 hop whose attributes the route has


class RouteMessage(NamedTuple):
    table: TableKey
    destination: Prefix
    route: Route
    hops: HopFacts


def dump_request(family: Family) -> bytes:
    return RTMSG.pack(family, 0, 0, 0, 0, 0, 0, 0, 0)


@framing.decoder
def decode(body: bytes) -> RouteMessage | None:
    """None for cached exceptions, and for multicast and MPLS routes."""
    code, length, source_length, tos, table, protocol, scope, kind, flags = RTMSG.unpack_from(body)
    if code not in (Family.IPV4, Family.IPV6) or flags & CLONED:
        return None
    family = Family(code)
    found = whole_attributes(body, RTMSG.size)
    nexthop = number(found, _NEXTHOP_ID)
    flagged = [] if nexthop else list(_hops(found, flags, family))
    ticks = struct.unpack_from("=i", found[CACHE_INFO], 8)[0] if CACHE_INFO in found else 0
    ipv4 = family is Family.IPV4
    if ipv4 and source_length:
        raise ValueError("an IPv4 route has a source")
    metrics = whole_attributes(found.get(METRICS, b""))
    route = Route(
        type=_TYPES.get(kind, RouteType.OTHER),
        hops=tuple(hop for hop, _ in flagged),
        nexthop=nexthop,
        metric=number(found, _METRIC),
        source=_prefix(found[SOURCE], source_length, 16) if source_length else b"",
        tos=tos,
        mtu=number(metrics, METRIC_MTU),
        hop_limit=number(metrics, _METRIC_HOP_LIMIT) if ipv4 else 0,
        preference=_PREFERENCES.get(number(found, _PREFERENCE), 0),
        # The kernel rounds down, so the route has certainly expired two ticks after that.
        deadline=time.monotonic() + (ticks + 2) / framing.TICKS if ticks > 0 else 0,
        expired=ticks < 0,
        unsupported=max(found, default=0) > _NEWEST_KNOWN,
        protocol=protocol,
        scope=scope,
        preferred_source=found.get(_PREFERRED_SOURCE, b"") if ipv4 else b"",
        identity=found.get(METRICS, b"") + found.get(_FLOW, b"") if ipv4 else b"",
    )
    if not ipv4:
        route = routeset.with_hops(route, route.hops) or route
    dead = (hop.link for hop, bits in flagged if bits & _DEAD)
    unmarked = (hop.link for hop, bits in flagged if not bits & _LINKDOWN)
    return RouteMessage(
        table=(family, number(found, TABLE, table)),
        destination=_prefix(
            found[DESTINATION] if length else bytes(family.size), length, family.size
        ),
        route=route,
        hops=HopFacts(
            dead_links=tuple(dead) if len(flagged) > 1 else (),
            unmarked_links=tuple(unmarked) if not ipv4 and route.type is RouteType.UNICAST else (),
            shown=flagged[0][0] if flagged else None,
        ),
    )


def _prefix(address: bytes, length: int, size: int) -> Prefix:
    return prefixes.make(sized(address, size), length)


def _hops(found: Attributes, flags: int, family: Family) -> Iterator[tuple[Hop, int]]:
    data, offset = found.get(_MULTIPATH, b""), 0
    if not data and OIF in found:
        yield _hop(found, number(found, OIF), 1, flags, family), flags
    while offset < len(data):
        length, flags, extra, index = _HOP.unpack_from(data, offset)
        if not _HOP.size <= length <= len(data) - offset:
            raise ValueError("a hop has the wrong length")
        own = whole_attributes(data[offset + _HOP.size : offset + length])
        yield _hop(own, index, extra + 1, flags, family), flags
        offset += length + 3 & ~3


def _hop(found: Attributes, index: int, weight: int, flags: int, family: Family) -> Hop:
    return Hop(
        link=index,
        gateway=sized(found.get(_GATEWAY) or found.get(_VIA, b"")[2:], 0, family.size, 16),
        encapsulation=encapsulations.decode(number(found, _ENCAP_TYPE), found.get(_ENCAP, b"")),
        weight=weight,
        onlink=family is Family.IPV4 and bool(flags & _ONLINK),
    )


def ask(
    channel: Netlink, destination: bytes, source: bytes, iif: int, tos: int = 0, flow: bytes = b""
) -> RouteMessage:
    """The route that the kernel itself picks for a packet. Raises OSError if it refuses one.

    `flow` holds the attributes of its protocol and ports.
    """
    bits = 8 * len(destination)
    family = Family.of(destination)
    flags = _MATCH_FIB | (_SHOW_TABLE if family is Family.IPV4 else 0)
    request = RTMSG.pack(family, bits, bits if source else 0, tos, 0, 0, 0, 0, flags) + flow
    request += framing.pack(DESTINATION, destination)
    request += framing.pack(SOURCE, source) if source else b""
    request += framing.pack(_IIF, iif) if iif else b""
    reply = channel.request(GET_ROUTE, request)[0]
    *fields, flags = RTMSG.unpack_from(reply)
    answer = decode(RTMSG.pack(*fields, flags & ~CLONED) + reply[RTMSG.size :])
    assert answer
    return answer
