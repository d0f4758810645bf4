"""Decodes the matches and targets of iptables that iptables-nft leaves inside a rule.

Each comes as a name, a revision and a struct from the kernel's `linux/netfilter/xt_*.h`.
"""

import struct
import sys
from collections.abc import Callable, Iterator

from fibmirror.kernel import intervals
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import (
    AnyOf,
    Item,
    Mask,
    Mirrored,
    Operand,
    Origin,
    Statement,
    Test,
    ToNetworkOrder,
    number,
)

_PORTS = Operand.of(Origin.TRANSPORT, 0, 2), Operand.of(Origin.TRANSPORT, 2, 2)
_ANY_ICMP_TYPE = 0xFF
_BY_STATE, _STATE_ALIAS = 1, 1 << 13
_TRACKED_STATES, _NAT_STATES, _UNTRACKED, _NFT_UNTRACKED = 0xF, 0xC0, 0x100, 0x40
_ROUTE_TYPES = range(12)
_MAPS_ADDRESSES = 1
_NOTRACK = 3

# These change nothing, so the matches after one of them still narrow its rule.
_WITHOUT_EFFECT = {
    *("bpf", "cgroup", "connmark", "cpu", "helper", "ipv6header", "mac", "owner", "physdev"),
    *("policy", "realm", "set", "string", "time", "u32"),
}
# These drop a packet whose transport header is cut short or is in an overlapping fragment.
_HOTDROPS = "tcp", "udp", "multiport", "icmp", "icmp6"
# These match only a packet that has that IPv6 header.
_EXTENSIONS = {"hbh": 0, "rt": 43, "srh": 43, "frag": 44, "dst": 60}

_Tests = Iterator[Test | AnyOf | Statement]


def match(name: str, revision: int, info: bytes, ipv6: bool) -> list[Item]:
    if decode := _MATCHES.get((name, revision)):
        return [*[Mirrored.HOTDROP] * (name in _HOTDROPS), *decode(info, ipv6)]
    if name in _EXTENSIONS:
        present = Test(Operand.of(Origin.EXTENSION, _EXTENSIONS[name], 1), (1, 2))
        return [present, Statement(f"-m {name}")]
    if name in _WITHOUT_EFFECT:
        return [_maybe(name, Origin.CT if name in ("connmark", "helper") else Origin.UNKNOWN)]
    return [Statement(f"-m {name}", needs_whole_flow=name == "connbytes")]


def target(name: str, revision: int, info: bytes, ipv6: bool) -> Item:
    label = f"-j {name}"
    if name == "NOTRACK" or (name == "CT" and struct.unpack_from("=H", info)[0] & _NOTRACK):
        return Mirrored.NOTRACK
    if name == "CT":
        return Statement(
            label, needs_whole_flow=revision > 0 and any(info[28:60]), binds_flow=any(info[12:28])
        )
    if name not in ("DNAT", "SNAT", "NETMAP"):
        return Statement(label)
    # IPv4's first revisions have a count, flags and two addresses. The others have room for IPv6.
    old = not ipv6 and revision == 0
    flags, first, last = struct.unpack_from("=4xI4s4s" if old else "=I16s16s", info)
    size = 16 if ipv6 else 4
    low, high = (Operand.of(Origin.CONSTANT, each[:size], size) for each in (first, last))
    return (
        Statement(label, (low, high)) if flags & _MAPS_ADDRESSES else Statement(label, None, True)
    )


def _maybe(name: str, origin: Origin = Origin.UNKNOWN) -> Test:
    return Test(Operand.of(origin, f"-m {name}", 1), (1, 2))


def _test(operand: Operand, values: Intervals, inverted: object = False) -> Test:
    end = 1 << 8 * operand.size
    return Test(operand, intervals.complement(values, end) if inverted else values)


def _masked(operand: Operand, mask: int, value: int, inverted: object) -> Test:
    bits = Mask(mask.to_bytes(operand.size, "big"), bytes(operand.size))
    return _test(operand.then(bits), intervals.of([value]), inverted)


def _host_number(origin: Origin, name: str) -> Operand:
    return Operand.of(origin, name, 4).then(ToNetworkOrder(4))


def _port_ranges(ends: list[int], inverted: int) -> _Tests:
    """Both are tested even if they allow every port, since a later fragment matches neither."""
    for side, operand in enumerate(_PORTS):
        yield _test(operand, intervals.between(*ends[2 * side :][:2]), inverted >> side & 1)


def _tcp(info: bytes, ipv6: bool) -> _Tests:
    *ends, option, mask, flags, inverted = struct.unpack_from("=4H4B", info)
    yield from _port_ranges(ends, inverted)
    yield _masked(Operand.of(Origin.TRANSPORT, 13, 1), mask, flags, inverted & 4)
    if option:
        yield Statement("--tcp-option")  # it drops a segment with a bad data offset


def _udp(info: bytes, ipv6: bool) -> _Tests:
    *ends, inverted = struct.unpack_from("=4HB", info)
    return _port_ranges(ends, inverted)


def _multiport(info: bytes, ipv6: bool) -> _Tests:
    side, count, *rest, inverted = struct.unpack_from("=BB15H15BB", info)
    listed = iter(zip(rest[:count], rest[15:], strict=False))
    ports = intervals.merged((at, (next(listed)[0] if opens else at) + 1) for at, opens in listed)
    source, destination = _PORTS
    if side < len(_PORTS):
        yield _test(_PORTS[side], ports, inverted)
    elif inverted:
        yield from (_test(each, ports, True) for each in _PORTS)
    else:
        only_second = _test(source, ports, True), Test(destination, ports)
        yield AnyOf(((Test(source, ports),), only_second))


def _icmp(info: bytes, ipv6: bool) -> _Tests:
    kind, first, last, inverted = struct.unpack_from("=4B", info)
    values = intervals.between(kind << 8 | first, kind << 8 | last)
    is_any = kind == _ANY_ICMP_TYPE and not ipv6
    yield _test(_PORTS[0], intervals.between(0, 0xFFFF) if is_any else values, inverted & 1)


def _iprange(info: bytes, ipv6: bool) -> _Tests:
    *ends, flags = struct.unpack_from("=16s16s16s16sB", info)
    start, size = (8, 16) if ipv6 else (12, 4)
    for side in (0, 1):
        if flags >> side & 1:
            values = intervals.between(*(number(each[:size]) for each in ends[2 * side :][:2]))
            address = Operand.of(Origin.NETWORK, start + side * size, size)
            yield _test(address, values, flags >> 4 + side & 1)


def _length(info: bytes, ipv6: bool) -> _Tests:
    first, last, inverted = struct.unpack_from("=HHB", info)
    yield _test(_host_number(Origin.META, "length"), intervals.between(first, last), inverted)


def _ttl(info: bytes, ipv6: bool) -> _Tests:
    mode, ttl = struct.unpack_from("=BB", info)
    ends = (ttl, ttl), (ttl, ttl), (0, ttl - 1), (ttl + 1, 255)
    operand = Operand.of(Origin.NETWORK, 7 if ipv6 else 8, 1)
    yield _test(operand, intervals.between(*ends[mode]), mode == 1)


def _traffic_class(mask: int, value: int, inverted: int, ipv6: bool) -> Test:
    if ipv6:
        return _masked(Operand.of(Origin.NETWORK, 0, 2), mask << 4, value << 4, inverted)
    return _masked(Operand.of(Origin.NETWORK, 1, 1), mask, value, inverted)


def _dscp(info: bytes, ipv6: bool) -> _Tests:
    yield _traffic_class(0xFC, info[0] << 2, info[1], ipv6)


def _tos(info: bytes, ipv6: bool) -> _Tests:
    yield _traffic_class(info[0], info[1], info[2], ipv6)


def _mark(info: bytes, ipv6: bool) -> _Tests:
    mark, mask, inverted = struct.unpack_from("=IIB", info)
    yield _masked(_host_number(Origin.META, "mark"), mask, mark, inverted)


def _pkttype(info: bytes, ipv6: bool) -> _Tests:
    kind, inverted = struct.unpack_from("=ii", info)
    yield _test(Operand.of(Origin.META, "pkttype", 1), intervals.of([kind]), inverted)


def _devgroup(info: bytes, ipv6: bool) -> _Tests:
    flags, *rest = struct.unpack_from("=5I", info)
    for side, name in enumerate(("iifgroup", "oifgroup")):
        group, mask = rest[2 * side :][:2]
        if flags >> 2 * side & 1:
            operand = _host_number(Origin.META, name)
            yield _masked(operand, mask, group & mask, flags >> 2 * side & 2)


def _addrtype(info: bytes, ipv6: bool) -> _Tests:
    *masks, flags = struct.unpack_from("=HHI", info)
    for side, (address, mask) in enumerate(zip(("saddr", "daddr"), masks, strict=True)):
        # For IPv6 only this one type is found as it is for IPv4.
        if ipv6 and mask not in (0, 1 << 2):
            yield _maybe("addrtype")
        elif mask:
            types = intervals.of(each for each in _ROUTE_TYPES if mask >> each & 1)
            yield _test(_host_number(Origin.FIB, f"{address} type"), types, flags >> side & 1)


def _rpfilter(info: bytes, ipv6: bool) -> _Tests:
    passes = Operand.of(Origin.FIB, "rpfilter", 4)
    yield _test(passes, intervals.of([number((1).to_bytes(4, sys.byteorder))]), info[0] & 8)


def _state(info: bytes, ipv6: bool) -> _Tests:
    (mask,) = struct.unpack_from("=I", info)
    yield _masked(_host_number(Origin.CT, "state"), mask, 0, True)


def _conntrack(info: bytes, ipv6: bool) -> _Tests:
    flags, inverted, mask = struct.unpack_from("=HHH", info, 146)
    if flags & _BY_STATE:
        operand = _host_number(Origin.CT, "state or NAT" if mask & _NAT_STATES else "state")
        states = mask & _TRACKED_STATES | (_NFT_UNTRACKED if mask & _UNTRACKED else 0)
        yield _masked(operand, states, 0, not inverted & _BY_STATE)
    if flags & ~(_BY_STATE | _STATE_ALIAS):
        yield _maybe("conntrack", Origin.CT)


_MATCHES: dict[tuple[str, int], Callable[[bytes, bool], _Tests]] = {
    ("comment", 0): lambda *_: iter(()),
    ("tcp", 0): _tcp,
    ("udp", 0): _udp,
    ("multiport", 1): _multiport,
    ("icmp", 0): _icmp,
    ("icmp6", 0): _icmp,
    ("iprange", 1): _iprange,
    ("length", 0): _length,
    ("ttl", 0): _ttl,
    ("hl", 0): _ttl,
    ("dscp", 0): _dscp,
    ("tos", 1): _tos,
    ("mark", 1): _mark,
    ("pkttype", 0): _pkttype,
    ("devgroup", 0): _devgroup,
    ("addrtype", 1): _addrtype,
    ("rpfilter", 0): _rpfilter,
    ("state", 0): _state,
    ("conntrack", 2): _conntrack,
    ("conntrack", 3): _conntrack,
}
