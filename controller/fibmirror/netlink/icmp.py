"""Listens for the ICMP messages on which the kernel changes routes without a netlink event.

A message is only a hint of what to query. What it did, if anything, is asked of the kernel.
"""

import socket
import struct
from contextlib import suppress
from typing import NamedTuple

_UNREACHABLE, _FRAGMENTATION_NEEDED, _REDIRECT = 3, 4, 5
_TOO_BIG, _ADVERTISEMENT, _REDIRECT_6 = 2, 134, 137
_SOL_RAW, _FILTER, _IP_PKTINFO = 255, 1, 8
_ENOUGH = 128  # bytes of a message
_AT_ONCE = 64


class Hint(NamedTuple):
    link: int
    destination: bytes = b""  # that may now have a cached exception; empty for an advertisement
    source: bytes = b""


class IcmpListener:
    """Raw sockets get a copy of each message, so the kernel's own handling is as it was."""

    def __init__(self) -> None:
        self.sockets: list[socket.socket] = []
        # Without CAP_NET_RAW, or without IPv6, some sockets cannot be opened.
        with suppress(OSError):
            ipv4 = self._open(socket.AF_INET, socket.IPPROTO_ICMP)
            ipv4.setsockopt(_SOL_RAW, _FILTER, _all_but(1, _UNREACHABLE, _REDIRECT))
            ipv4.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
            ipv6 = self._open(socket.AF_INET6, socket.IPPROTO_ICMPV6)
            blocked = _all_but(8, _TOO_BIG, _ADVERTISEMENT, _REDIRECT_6)
            ipv6.setsockopt(socket.IPPROTO_ICMPV6, _FILTER, blocked)
            ipv6.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)

    def _open(self, family: int, protocol: int) -> socket.socket:
        self.sockets.append(socket.socket(family, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol))
        return self.sockets[-1]

    def close(self) -> None:
        for each in self.sockets:
            each.close()

    def read(self) -> tuple[list[Hint], bool]:
        """With them, whether so many came that some may have been lost."""
        hints, flooded = [], False
        for each in self.sockets:
            decode = _ipv4 if each.family == socket.AF_INET else _ipv6
            with suppress(OSError):
                for _ in range(_AT_ONCE):
                    data, extras, _, _ = each.recvmsg(_ENOUGH, socket.CMSG_SPACE(20))
                    if extras and (hint := decode(data, extras[0][2])):
                        hints.append(hint)
                flooded = True
        return hints, flooded


def _all_but(words: int, *types: int) -> bytes:
    bits = ~sum(1 << each for each in types)
    return struct.pack(f"={words}I", *(bits >> 32 * word & 0xFFFFFFFF for word in range(words)))


def _ipv4(packet: bytes, packet_info: bytes) -> Hint | None:
    message = packet[4 * (packet[0] & 15) :]
    if len(message) < 28:
        return None
    if message[0] != _REDIRECT and message[1] != _FRAGMENTATION_NEEDED:
        return None
    return Hint(struct.unpack_from("=i", packet_info)[0], message[24:28], message[20:24])


def _ipv6(message: bytes, packet_info: bytes) -> Hint | None:
    link, kind = struct.unpack_from("=16xi", packet_info)[0], message[0] if message else 0
    if kind == _ADVERTISEMENT:
        return Hint(link)
    if kind == _REDIRECT_6 and len(message) >= 40:
        return Hint(link, message[24:40])
    if kind == _TOO_BIG and len(message) >= 48:
        return Hint(link, message[32:48], message[16:32])
    return None
