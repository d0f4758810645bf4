"""Models how Linux rewrites a packet. Each function takes one and a family, and gives bytes."""

from dataclasses import dataclass, replace

from scapy.utils import checksum

from harness.names import V4, V6
from harness.packets import Packet, Srh

TUNNEL_SOURCE = "fc00:1:a1:a2:a3:a4:a5:a6"


@dataclass(frozen=True)
class Forwarded:
    def __call__(self, packet, family):
        ip = bytearray(packet.ip(family))
        if ip[0] >> 4 == 6:
            ip[7] -= 1
            return bytes(ip)
        ip[8] -= 1
        ip[10:12] = bytes(2)
        ip[10:12] = checksum(bytes(ip[:20])).to_bytes(2, "big")
        return bytes(ip)


forwarded = Forwarded()


@dataclass(frozen=True)
class Encapsulated:
    """The inner packet is not touched, and the outer one is then forwarded."""

    segments: tuple[str, ...]
    reduced: bool = False
    source: str = TUNNEL_SOURCE
    copies_label: bool = True
    hop_limit: int = 64  # that the outer header starts with around IPv4

    def __call__(self, packet, family):
        listed = self.segments[self.reduced :]
        srh = Srh(listed, len(self.segments) - 1) if listed else None
        outer = Packet(self.segments[0], self.source, ttl=self.hop_limit, srh=srh, inner=packet)
        if packet.family(family) is not V4:
            label = packet.label if self.copies_label else 0
            outer = replace(outer, ttl=packet.ttl, tos=packet.tos, label=label)
        return forwarded(outer, family)


@dataclass(frozen=True)
class Inserted:
    segments: tuple[str, ...]

    def __call__(self, packet, family):
        srh = Srh((*self.segments, packet.to), len(self.segments))
        # Written out, so that the packet stays IPv6 and may have an SRH already.
        ip = forwarded(packet, family)
        added = srh.packed(ip[6])
        length = (len(ip) - 40 + len(added)).to_bytes(2, "big")
        return ip[:4] + length + b"\x2b" + ip[7:24] + added[-16:] + added + ip[40:]


def _advance(packet):
    srh = packet.srh
    return replace(packet, to=srh.segments[-srh.left], only=V6, srh=replace(srh, left=srh.left - 1))


@dataclass(frozen=True)
class Advanced:
    pop: bool = False

    def __call__(self, packet, family):
        packet = _advance(packet)
        return forwarded(replace(packet, srh=None) if self.pop else packet, family)


@dataclass(frozen=True)
class Bound:
    tunnel: Encapsulated

    def __call__(self, packet, family):
        return self.tunnel(_advance(packet), family)


@dataclass(frozen=True)
class Shifted:
    to: str

    def __call__(self, packet, family):
        return forwarded(replace(packet, to=self.to), family)


@dataclass(frozen=True)
class Decapsulated:
    def __call__(self, packet, family):
        return forwarded(packet.inner, family)


@dataclass(frozen=True)
class Becomes:
    ip: bytes

    def __call__(self, packet, family):
        return self.ip
