"""Models Linux's forwarding of raw frames, for the one router that `STATE` describes.

It shares nothing with the controller or a data plane. It knows only the plain ways through Linux,
and has no answer for options, TLVs and the like, which no data plane may forward.
"""

import struct
from ipaddress import ip_address, ip_network

from scapy.utils import checksum

from fibmirror.kernel.values import RouteType
from harness import names
from harness.kernel import link, route, rule
from harness.names import GATEWAY, PORTS, V4, V6
from harness.packets import leaving
from harness.rewrites import TUNNEL_SOURCE
from harness.srv6 import FABRIC, path, seg6, sid

PLAIN, TAGGED, ENCAP, INLINE = (f"198.18.{n}.0/24" for n in range(4))
END, PSP, DT46, BINDING = (f"fc00:1::{name}" for name in "efdb")
CSID = "fcbb:bb00:1::/48"
POLICY = path(2)
STATE = (
    *FABRIC,
    rule(1000, l3mdev=True),
    link("eth1.100"),
    link("eth2.200"),
    link("eth3.10", vrf=10),
    route(PLAIN, "eth2"),
    route(TAGGED, "eth2.200"),
    route(ENCAP, seg6(POLICY)),
    route("2001:db8:c612:300::/56", seg6(POLICY, "inline")),
    route("fcbb:bb00:2::/48", "eth4"),
    route("0.0.0.0/0", type=RouteType.UNREACHABLE, table=10),
    route(PLAIN, "eth3.10", table=10),
    sid(END, "End"),
    sid(PSP, "End", psp=True),
    sid(DT46, "End.DT46", vrf=10),
    sid(BINDING, "End.B6.Encaps", segments=POLICY),
    sid(CSID, "End", csid=(32, 16)),
)


def _networks(text):
    packed = (names.prefix(family, text) for family in (V4, V6))
    return [ip_network((each[:-1], each[-1])) for each in packed]


def _table(routes):
    return [(network, result) for text, result in routes.items() for network in _networks(text)]


_MAIN = _table(
    {
        PLAIN: "eth2",
        TAGGED: "eth2.200",
        "fc00:2::/32": "eth2",
        "fc00:3::/32": "eth3",
        "fcbb:bb00:2::/48": "eth4",
    }
)
_VRF = _table({PLAIN: "eth3.10"})
_TUNNELS = _table({ENCAP: "encap", "2001:db8:c612:300::/56": "inline", CSID: CSID})
_SIDS = {ip_address(each).packed: each for each in (END, PSP, DT46, BINDING)}
_OWN = {ip_address(names.host_on(f"eth{port}", 1)) for port in PORTS}
_SEGMENTS = b"".join(ip_address(each).packed for each in reversed(POLICY))


class RefusedError(Exception):
    pass


def _require(condition):
    if not condition:
        raise RefusedError


def forwarded(frame):
    """For a frame from port 1: the behaviour, port and frame, or None if it may only be punted."""
    try:
        behaviour, out, ip = _receive(frame)
        _require(len(ip) <= 1500)
    except RefusedError:
        return None
    return behaviour, names.port_and_vlan(out)[0], leaving(ip, out, GATEWAY)


def _receive(frame):
    on, rest = "eth1", frame[12:]
    if rest[:2] == b"\x81\x00":
        _require(int.from_bytes(rest[2:4], "big") & 0xFFF == 100)
        on, rest = "eth1.100", rest[4:]
    _require(frame[:6] == names.mac(on) and rest[:2] in (b"\x08\x00", b"\x86\xdd"))
    ip = (_ipv4 if rest[0] == 8 else _ipv6)(rest[2:])
    special = _SIDS.get(_destination(ip)) or _find(_TUNNELS, ip)
    if special == "encap":
        return special, *_forward(_encapsulated(ip))
    if special == "inline":
        return special, *_forward(_with_srh(ip, ip[24:40] + _SEGMENTS, ip[6], ip[40:]))
    if special == DT46:
        return special, *_forward(_decapsulated(ip), _VRF)
    if special == CSID and any(ip[30:40]):
        return special, *_forward(ip[:28] + ip[30:40] + bytes(2) + ip[40:])
    if special == BINDING:
        return special, *_forward(_encapsulated(_advanced(ip, pop=False)))
    if special:
        return special, *_forward(_advanced(ip, pop=special == PSP))
    return f"IPv{ip[0] >> 4}", *_forward(ip)


def _ipv4(data):
    """ip_rcv_core, and the martians of ip_route_input_slow."""
    _require(len(data) >= 20 and data[0] == 0x45 and checksum(data[:20]) == 0)
    length, source = int.from_bytes(data[2:4], "big"), ip_address(data[12:16])
    _require(20 <= length <= len(data))
    _require(not (source.is_multicast or source.is_loopback or source in _OWN))
    _require(data[12:16] not in (bytes(4), b"\xff" * 4))
    return data[:length]


def _ipv6(data):
    """ip6_rcv_core, and the sources that ip6_forward refuses."""
    _require(len(data) >= 40 and data[0] >> 4 == 6 and data[6] != 0)
    length, source = 40 + int.from_bytes(data[4:6], "big"), ip_address(data[8:24])
    _require(length <= len(data) and int(source) > 1)
    _require(not (source.is_multicast or source.is_link_local))
    return data[:length]


def _destination(ip):
    return ip[16:20] if ip[0] >> 4 == 4 else ip[24:40]


def _find(table, ip):
    to = ip_address(_destination(ip))
    return next((result for network, result in table if to in network), None)


def _forward(ip, table=_MAIN):
    out, at = _find(table, ip), 8 if ip[0] >> 4 == 4 else 7
    _require(out and ip[at] > 1)
    ip = ip[:at] + bytes([ip[at] - 1]) + ip[at + 1 :]
    if at == 8:
        ip = ip[:10] + checksum(ip[:10] + ip[12:20]).to_bytes(2, "big") + ip[12:]
    return out, ip


def _with_srh(header, segments, protocol, payload):
    last = len(segments) // 16 - 1
    body = struct.pack("!5B3x", protocol, 2 * last + 2, 4, last, last) + segments + payload
    return header[:4] + struct.pack("!HB", len(body), 43) + header[7:24] + segments[-16:] + body


def _encapsulated(ip):
    source = ip_address(TUNNEL_SOURCE).packed
    if ip[0] >> 4 == 4:
        return _with_srh(b"\x60" + bytes(6) + b"\x40" + source, _SEGMENTS, 4, ip)
    return _with_srh(ip[:8] + source, _SEGMENTS, 41, ip)


def _srh(ip):
    """seg6_validate_srh. Returns the next header, the segments left, and where the SRH ends."""
    _require(ip[6] == 43 and len(ip) >= 48)
    protocol, words, kind, left, last = ip[40:45]
    _require(kind == 4 and words == 2 * (last + 1) and left <= last + 1)
    _require(48 + 8 * words <= len(ip))
    return protocol, left, 48 + 8 * words


def _advanced(ip, pop):
    protocol, left, end = _srh(ip)
    _require(left)
    segment = ip[32 + 16 * left :][:16]
    if pop and left == 1:
        return ip[:4] + struct.pack("!HB", len(ip) - end, protocol) + ip[7:24] + segment + ip[end:]
    return ip[:24] + segment + ip[40:43] + bytes([left - 1]) + ip[44:]


def _decapsulated(ip):
    protocol, left, end = _srh(ip) if ip[6] == 43 else (ip[6], 0, 40)
    _require(not left and protocol in (4, 41))
    inner = (_ipv4 if protocol == 4 else _ipv6)(ip[end:])
    _require(inner == ip[end:])
    return inner
