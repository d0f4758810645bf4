"""Encodes routes and nexthops as the bodies of netlink requests."""

import struct
from collections.abc import Callable, Collection, Iterator

from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.kernel.values import Family, RouteType
from fibmirror.netlink import encapsulations, framing, nexthops, routes
from fibmirror.netlink.framing import nest, pack
from fibmirror.provision import specs
from fibmirror.provision.fields import packed, with_length

PROTOCOL_STATIC = 4
Index = Callable[[str], int]  # of the link with a name

_RTA_SOURCE, _RTA_OIF, _RTA_GATEWAY, _RTA_METRIC, _RTA_MULTIPATH, _RTA_CACHE_INFO = (
    2,
    4,
    5,
    6,
    9,
    12,
)
_RTA_VIA, _RTA_ENCAP_TYPE, _RTA_ENCAP, RTA_NEXTHOP = 18, 21, 22, 30
_RTA_OF_HOPS = _RTA_OIF, _RTA_GATEWAY, _RTA_MULTIPATH, _RTA_VIA, _RTA_ENCAP_TYPE, _RTA_ENCAP
_NHA_ID, _NHA_GROUP, _NHA_GROUP_TYPE, _NHA_BLACKHOLE, _NHA_OIF, _NHA_GATEWAY = range(1, 7)
_NHA_ENCAP_TYPE, _NHA_ENCAP, _NHA_RESILIENT = 7, 8, 12
_BUCKETS, _UNBALANCED_TIME = 1, 4
_HOP = struct.Struct("=HBBi")
_U16 = struct.Struct("=H")
_ONLINK, _SCOPE_LINK, _SCOPE_ANY = 0x4, 253, 255


def route(spec: specs.Route | specs.Policy, index: Index, protocol: int) -> bytes:
    if isinstance(spec, specs.Policy):
        hop = specs.Hop(dev=spec.dev, segments=spec.segments, mode=spec.mode)
        return _head(spec, protocol, RouteType.UNICAST, on_link=True) + _hop(spec, hop, index)
    on_link = spec.given and not spec.via
    head = _head(spec, protocol, RouteType[spec.type.upper()], on_link=on_link)
    if spec.nexthop:
        return head + pack(RTA_NEXTHOP, spec.nexthop)
    if not spec.hops:
        return head + _hop(spec, spec, index)
    parts = [(_hop(spec, hop, None), hop) for hop in spec.hops]
    paths = b"".join(
        _HOP.pack(_HOP.size + len(own), 0, hop.weight - 1, index(hop.dev) if hop.dev else 0) + own
        for own, hop in parts
    )
    return head + pack(_RTA_MULTIPATH, paths)


def sid(spec: specs.Sid, index: Index, protocol: int) -> bytes:
    behaviour = next(each for each in Behaviour if each.label == spec.behaviour)
    in_vrf = behaviour in (Behaviour.END_DT4, Behaviour.END_DT46)
    table = spec.lookup_table or 0
    value = LocalSid(
        behaviour,
        table=0 if in_vrf else table,
        vrf_table=table if in_vrf else 0,
        via=packed(spec.via) if spec.via else b"",
        segments=tuple(map(packed, spec.segments or ())),
        psp=spec.flavour == "psp",
        csid=(spec.block_bits, spec.function_bits) if spec.flavour == "next-csid" else None,
    )
    encapsulation = encapsulations.encode(value, _RTA_ENCAP_TYPE, _RTA_ENCAP)
    head = _head(spec.key, protocol, RouteType.UNICAST)
    return head + pack(_RTA_OIF, index(spec.dev)) + encapsulation


def route_key(key: specs.RouteKey, protocol: int) -> bytes:
    """Deletes that protocol's route, whatever its type and hops."""
    return _head(key, protocol, RouteType.OTHER)


def _head(key: specs.RouteKey, protocol: int, kind: RouteType, on_link: bool = False) -> bytes:
    destination, source = with_length(key.destination), with_length(key.source or "::/0")
    family = Family.of(destination[:-1])
    scope = _SCOPE_ANY if kind is RouteType.OTHER else _SCOPE_LINK if on_link else 0
    return (
        routes.RTMSG.pack(family, destination[-1], source[-1], 0, 0, protocol, scope, kind, 0)
        + pack(routes.TABLE, key.table)
        + pack(routes.DESTINATION, destination[:-1])
        + (pack(_RTA_SOURCE, source[:-1]) if source[-1] else b"")
        + pack(_RTA_METRIC, metric(key))
    )


def metric(key: specs.RouteKey) -> int:
    return key.metric or (1024 if ":" in key.destination else 0)


def _hop(key: specs.RouteKey, hop: specs.Hop, index: Index | None) -> bytes:
    body = pack(_RTA_OIF, index(hop.dev)) if index and hop.dev else b""
    if hop.via and (":" in hop.via) == (":" in key.destination):
        body += pack(_RTA_GATEWAY, packed(hop.via))
    elif hop.via:
        body += pack(_RTA_VIA, _U16.pack(Family.of(packed(hop.via))) + packed(hop.via))
    return body + _headend(hop, _RTA_ENCAP_TYPE, _RTA_ENCAP)


def _headend(hop: specs.Hop, type_attribute: int, attribute: int) -> bytes:
    if not hop.segments:
        return b""
    mode = next(each for each in Mode if each.label == hop.mode)
    value = Headend(mode, tuple(map(packed, hop.segments)))
    return encapsulations.encode(value, type_attribute, attribute)


def nexthop(spec: specs.Nexthop | specs.Group, index: Index) -> bytes:
    if isinstance(spec, specs.Group):
        members = b"".join(struct.pack("=IBxxx", m.id, m.weight - 1) for m in spec.members)
        body = nexthop_key(spec.id, 0, PROTOCOL_STATIC) + pack(_NHA_GROUP, members)
        if spec.buckets:
            body += pack(_NHA_GROUP_TYPE, _U16.pack(1))
            body += nest(_NHA_RESILIENT, pack(_BUCKETS, _U16.pack(spec.buckets)))
        return body
    ipv6 = ":" in spec.via if spec.via else spec.family == "ipv6"
    body = nexthop_key(spec.id, Family.IPV6 if ipv6 else Family.IPV4, PROTOCOL_STATIC)
    body += pack(_NHA_OIF, index(spec.dev)) if spec.dev else pack(_NHA_BLACKHOLE, b"")
    body += pack(_NHA_GATEWAY, packed(spec.via)) if spec.via else b""
    return body + _headend(spec, _NHA_ENCAP_TYPE, _NHA_ENCAP)


def nexthop_key(number: int, family: int = 0, protocol: int = 0) -> bytes:
    return nexthops.NHMSG.pack(family, 0, protocol, 0) + pack(_NHA_ID, number)


def route_again(dumped: bytes) -> bytes:
    """The request that makes a dumped route. A dump also holds state, which a request may not."""
    *fields, flags = routes.RTMSG.unpack_from(dumped)
    found = framing.attributes(dumped, routes.RTMSG.size)
    paths, offset = bytearray(found.get(_RTA_MULTIPATH, b"")), 0
    while offset < len(paths):
        paths[offset + 2] &= _ONLINK
        offset += _HOP.unpack_from(paths, offset)[0] + 3 & ~3
    if paths:
        found[_RTA_MULTIPATH] = bytes(paths)
    # IPv6 shows a route that leads nowhere as one to lo.
    hopless = RTA_NEXTHOP in found or fields[-1] != RouteType.UNICAST
    state = _RTA_CACHE_INFO, *(_RTA_OF_HOPS if hopless else ())
    return routes.RTMSG.pack(*fields, flags & _ONLINK) + _repack(found, state, [_RTA_ENCAP])


def hop_by_hop(request: bytes) -> Iterator[bytes]:
    """A request for a multipath route, as one for each of its hops."""
    found = framing.attributes(request, routes.RTMSG.size)
    paths, offset = found.pop(_RTA_MULTIPATH), 0
    rest = request[: routes.RTMSG.size] + _repack(found, [], [])
    while offset < len(paths):
        length = _HOP.unpack_from(paths, offset)[0]
        yield rest + pack(_RTA_MULTIPATH, paths[offset : offset + length])
        offset += length + 3 & ~3


def with_protocol(request: bytes, protocol: int) -> bytes:
    fields = list(routes.RTMSG.unpack_from(request))
    fields[5] = protocol
    return routes.RTMSG.pack(*fields) + request[routes.RTMSG.size :]


def nexthop_again(dumped: bytes) -> bytes:
    family, _, protocol, flags = nexthops.NHMSG.unpack_from(dumped)
    found = framing.attributes(dumped, nexthops.NHMSG.size)
    if _NHA_RESILIENT in found:
        found[_NHA_RESILIENT] = _repack(
            framing.attributes(found[_NHA_RESILIENT]), [_UNBALANCED_TIME], []
        )
    state = [kind for kind in found if kind > _NHA_RESILIENT]
    head = nexthops.NHMSG.pack(family, 0, protocol, flags & _ONLINK)
    return head + _repack(found, state, [_NHA_ENCAP, _NHA_RESILIENT])


def _repack(found: framing.Attributes, without: Collection[int], nested: Collection[int]) -> bytes:
    kept = ((kind, value) for kind, value in found.items() if kind not in without)
    return b"".join((nest if kind in nested else pack)(kind, value) for kind, value in kept)
