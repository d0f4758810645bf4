"""Packets as values, and the frames in which they arrive and should leave."""

import struct
from dataclasses import dataclass, replace

from scapy.utils import checksum

from harness import names
from harness.names import V4

ICMP, TCP, UDP, SCTP = 1, 6, 17, 132
MORE_FRAGMENTS, DONT_FRAGMENT = 0x2000, 0x4000
DOT1Q, DOT1AD = 0x8100, 0x88A8

_FILLER = bytes(range(251)) * 40


@dataclass(frozen=True)
class Packet:
    to: str = "198.18.0.1"
    source: str = "192.0.2.1"
    on: str = "eth1"
    ttl: int = 64
    tos: int = 0
    protocol: int = UDP
    ports: tuple[int, int] = (1024, 2048)  # the first four bytes after the IP header
    length: int = 100  # of the IP packet
    label: int = 0
    fragment: int = 0  # IPv4's flags and offset
    options: bytes = b""
    checksum: int | None = None  # the IPv4 id is chosen to make this the right one

    mac: bytes = b""  # in place of the link's own
    tags: tuple[tuple[int, int], ...] | None = None  # type and control, in place of the link's
    ether_type: int = 0
    padding: int = 0

    version: int | None = None
    header_words: int | None = None
    claimed_length: int | None = None
    checksum_error: int = 0
    cut_to: int | None = None  # how many bytes of the IP packet are sent

    def arriving(self, family):
        own = self.mac or names.mac(self.on)
        tags = _tags(self.on) if self.tags is None else self.tags
        header = _ethernet(own, names.mac(self.on, 99), tags, self.ether_type or _type(family))
        return header + self._ip(family)[: self.cut_to] + b"\xee" * self.padding

    def leaving(self, family, link, host):
        """As Linux forwards it: without padding or priority, and with a fresh checksum."""
        ip = bytearray(self._ip(family))
        ip[8 if family is V4 else 7] -= 1
        if family is V4:
            ip[10:12] = bytes(2)
            ip[10:12] = checksum(bytes(ip[:20])).to_bytes(2, "big")
        return _ethernet(names.mac(link, host), names.mac(link), _tags(link), _type(family)) + ip

    def _ip(self, family):
        addresses = names.address(family, self.source) + names.address(family, self.to)
        length = self.length if self.claimed_length is None else self.claimed_length
        header = self._ipv4(length, addresses) if family is V4 else self._ipv6(length, addresses)
        return (header + struct.pack("!HH", *self.ports) + _FILLER)[: self.length]

    def _ipv4(self, length, addresses):
        words = 5 + len(self.options) // 4 if self.header_words is None else self.header_words
        first = (4 if self.version is None else self.version) << 4 | words

        def header(identifier, check):
            fields = first, self.tos, length, identifier, self.fragment, self.ttl, self.protocol
            return struct.pack("!BBHHHBBH", *fields, check) + addresses + self.options

        if self.checksum is None:
            return header(1, checksum(header(1, 0)) ^ self.checksum_error)
        return header(checksum(header(0, self.checksum)), self.checksum)

    def _ipv6(self, length, addresses):
        first = (6 if self.version is None else self.version) << 28 | self.tos << 20 | self.label
        return struct.pack("!IHBB", first, length - 40, self.protocol, self.ttl) + addresses


def flows(count, like=None):
    """Packets that differ in their source address alone."""
    like = like or Packet()
    return [replace(like, source=f"198.19.{n >> 8}.{n & 255}") for n in range(count)]


def _type(family):
    return 0x0800 if family is V4 else 0x86DD


def _tags(link):
    vlan = names.port_and_vlan(link)[1]
    return ((DOT1Q, vlan),) if vlan else ()


def _ethernet(to, source, tags, ether_type):
    packed = b"".join(struct.pack("!HH", *tag) for tag in tags)
    return to + source + packed + struct.pack("!H", ether_type)
