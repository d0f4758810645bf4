"""Reads the routes that FRR's zebra sends to its forwarding plane manager, and encodes the replies.

A frame is a version, a type and a length, and then one or more netlink messages. Only the identity
of a route is read. Its hops, and the messages about nexthop groups, are the kernel's to tell.
"""

import struct
from typing import NamedTuple

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import MAIN_TABLE, Family, RouteType
from fibmirror.netlink import framing
from fibmirror.netlink.framing import MalformedError
from fibmirror.netlink.routes import DEL_ROUTE, DESTINATION, NEW_ROUTE, RTMSG, SOURCE, TABLE

_FRAME = struct.Struct("!BBH")
_VERSION, _NETLINK = 1, 1
_REQUEST = 0x1  # zebra passes over a message that lacks it
_OFFLOAD, _OFFLOAD_FAILED = 0x4000, 0x20000000
_FAMILIES = {each.value: each for each in Family}


class FpmRoute(NamedTuple):
    table: TableKey
    destination: Prefix
    source: Prefix  # empty if it has none
    protocol: int


class FpmUpdate(NamedTuple):
    route: FpmRoute
    is_added: bool


def read(data: bytes) -> tuple[list[FpmUpdate], bytes]:
    """The updates in the whole frames, and the bytes that are left. Raises MalformedError."""
    updates: list[FpmUpdate] = []
    start = 0
    while start + _FRAME.size <= len(data):
        version, kind, length = _FRAME.unpack_from(data, start)
        if (version, kind) != (_VERSION, _NETLINK):
            raise MalformedError(
                f"a frame has version {version} and type {kind}, and not 1 and 1; "
                "start zebra with -M dplane_fpm_nl"
            )
        if length < _FRAME.size:
            raise MalformedError(f"a frame has the length {length}")
        if start + length > len(data):
            break
        updates += _updates(data[start + _FRAME.size : start + length])
        start += length
    return updates, data[start:]


@framing.decoder
def _updates(payload: bytes) -> list[FpmUpdate]:
    updates, start = [], 0
    while start < len(payload):
        length, kind, *_ = framing.HEADER.unpack_from(payload, start)
        if not framing.HEADER.size <= length <= len(payload) - start:
            raise ValueError("it does not fit its frame")
        body = payload[start + framing.HEADER.size : start + length]
        if kind in (NEW_ROUTE, DEL_ROUTE) and (route := _route(body)):
            updates.append(FpmUpdate(route, kind == NEW_ROUTE))
        start += length + 3 & ~3
    return updates


def _route(body: bytes) -> FpmRoute | None:
    """None for an MPLS route."""
    code, length, source_length, _, table, protocol, *_ = RTMSG.unpack_from(body)
    if (family := _FAMILIES.get(code)) is None:
        return None
    found = framing.whole_attributes(body, RTMSG.size)

    def prefix_in(attribute: int, bits: int) -> Prefix:
        address = found[attribute] if bits else bytes(family.size)
        return prefix.make(framing.sized(address, family.size), bits)

    if len(found.get(TABLE, bytes(4))) != 4:
        raise ValueError("its table is not a number of 32 bits")
    key = family, framing.number(found, TABLE, table) or MAIN_TABLE
    source = prefix_in(SOURCE, source_length) if source_length else b""
    return FpmRoute(key, prefix_in(DESTINATION, length), source, protocol)


def reply(route: FpmRoute, *, is_offloaded: bool) -> bytes:
    """zebra finds its route by the table, the prefixes and the protocol."""
    (family, table), destination, source, protocol = route
    lengths = destination[-1], source[-1] if source else 0
    flags = _OFFLOAD if is_offloaded else _OFFLOAD_FAILED
    body = RTMSG.pack(family, *lengths, 0, 0, protocol, 0, RouteType.UNICAST, flags)
    body += framing.pack(DESTINATION, destination[:-1]) + framing.pack(TABLE, table)
    body += framing.pack(SOURCE, source[:-1]) if source else b""
    message = framing.HEADER.pack(framing.HEADER.size + len(body), NEW_ROUTE, _REQUEST, 0, 0) + body
    return _FRAME.pack(_VERSION, _NETLINK, _FRAME.size + len(message)) + message
