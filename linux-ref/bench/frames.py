"""Builds and sends the testbed's small UDP frames. It avoids scapy, which is slow at that."""

import socket
import struct

from bench.table import TableFamily
from bench.testbed import ROUTER_MAC, SENDER_MAC, SOURCES
from fibmirror.mininet.namespace import Namespace

TTL = 64
SHORTEST_FRAME = 60
DISCARD_PORT = 9
FCS_BYTES = 4
_SOL_PACKET, _PACKET_QDISC_BYPASS = 263, 20
_ETH_P_ALL = 3
_ETH_P_8021Q = 0x8100


def udp(
    family: TableFamily,
    destination: int,
    payload: bytes,
    *,
    to_mac: str = ROUTER_MAC,
    from_mac: str = SENDER_MAC,
    ttl: int = TTL,
    source: str = "",
) -> bytes:
    """A frame with no UDP checksum, which routers do not read. A short payload is filled out."""
    addresses = family.pack(family.parse(source or SOURCES[family])) + family.pack(destination)
    if family is TableFamily.IPV4:
        payload = payload.ljust(SHORTEST_FRAME - 42, b"\0")
    datagram = struct.pack("!4H", DISCARD_PORT, DISCARD_PORT, 8 + len(payload), 0) + payload
    if family is TableFamily.IPV4:
        start = struct.pack("!BxH4xBB", 0x45, 20 + len(datagram), ttl, socket.IPPROTO_UDP)
        header = b"\x08\x00" + start + _checksum(start + addresses)
    else:
        header = b"\x86\xdd" + struct.pack("!B3xHBB", 0x60, len(datagram), socket.IPPROTO_UDP, ttl)
    return bytes.fromhex((to_mac + from_mac).replace(":", "")) + header + addresses + datagram


def filled(family: TableFamily, payload: bytes, size: int) -> bytes:
    """The payload of a frame that has `size` bytes with its FCS, or as few more as it can."""
    headers = 42 if family is TableFamily.IPV4 else 62
    return payload.ljust(size - FCS_BYTES - headers, b"\0")


def tagged(frame: bytes, vlan: int) -> bytes:
    return frame[:12] + struct.pack("!HH", _ETH_P_8021Q, vlan) + frame[12:]


def sender(namespace: Namespace, link: str) -> socket.socket:
    """Sends whole frames. Unlike a tap it receives nothing, so the kernel clones nothing for it."""
    return _raw(namespace, link, 0)


def bypass_qdisc(raw: socket.socket) -> None:
    """Its frames then go straight to the driver, unseen by the link's taps."""
    raw.setsockopt(_SOL_PACKET, _PACKET_QDISC_BYPASS, 1)


def tap(namespace: Namespace, link: str) -> socket.socket:
    """Receives every frame on a link."""
    return _raw(namespace, link, _ETH_P_ALL)


def _raw(namespace: Namespace, link: str, protocol: int) -> socket.socket:
    with namespace.entered():
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        raw.bind((link, protocol))
    return raw


def _checksum(header: bytes) -> bytes:
    # RFC 1071: the one's complement sum of the words is the whole number modulo 0xffff.
    return (-int.from_bytes(header, "big") % 0xFFFF).to_bytes(2, "big")
