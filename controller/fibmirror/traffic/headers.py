"""Reads the outer addresses and ports of a frame, which may be cut short or broken."""

from typing import NamedTuple

from fibmirror.kernel import prefix

_TAGS = b"\x81\x00", b"\x88\xa8"
_IPV4, _IPV6, _ARP = b"\x08\x00", b"\x86\xdd", b"\x08\x06"
_PROTOCOLS = {1: "icmp", 4: "ipip", 6: "tcp", 17: "udp", 41: "ipv6", 43: "routing", 58: "icmp6"}
_WITH_PORTS = 6, 17


class SampledFlow(NamedTuple):
    source: bytes
    destination: bytes
    protocol: int
    ports: bytes  # both, or empty
    tos: int

    def reply(self) -> "SampledFlow":
        ports = self.ports[2:] + self.ports[:2]
        return SampledFlow(self.destination, self.source, self.protocol, ports, self.tos)


def _payload(frame: bytes) -> tuple[bytes, bytes]:
    """The ether type after any tags, and what follows it."""
    at = 12
    while frame[at : at + 2] in _TAGS:
        at += 4
    return frame[at : at + 2], frame[at + 2 :]


def flow(frame: bytes) -> SampledFlow | None:
    """None unless it has a whole IP header."""
    ether_type, ip = _payload(frame)
    if ether_type == _IPV4 and len(ip) >= 20:
        is_first = not (ip[6] & 0x1F or ip[7])
        found, tos = (ip[12:16], ip[16:20], ip[9]), ip[1]
        ports = ip[4 * (ip[0] & 0xF) :][:4] if is_first else b""
    elif ether_type == _IPV6 and len(ip) >= 40:
        found, ports = (ip[8:24], ip[24:40], ip[6]), ip[40:44]
        tos = (ip[0] << 4 | ip[1] >> 4) & 0xFF
    else:
        return None
    return SampledFlow(*found, ports if found[2] in _WITH_PORTS and len(ports) == 4 else b"", tos)


def vlan(frame: bytes) -> int:
    """The id in the outer tag, or 0."""
    return int.from_bytes(frame[14:16], "big") & 0xFFF if frame[12:14] in _TAGS else 0


def summary(frame: bytes) -> str:
    tagged = frame[12:14] in _TAGS and len(frame) >= 16
    tag = f"vlan {vlan(frame)} " if tagged else ""
    if (found := flow(frame)) is None:
        ether_type, _ = _payload(frame)
        kind = "arp" if ether_type == _ARP else f"ethertype 0x{ether_type.hex()}"
        return f"{tag}{frame[6:12].hex(':')} > {frame[:6].hex(':')} {kind}"
    source, destination = (
        prefix.show_address(address) + (f".{int.from_bytes(port, 'big')}" if port else "")
        for address, port in ((found.source, found.ports[:2]), (found.destination, found.ports[2:]))
    )
    protocol = _PROTOCOLS.get(found.protocol, f"protocol {found.protocol}")
    return f"{tag}{source} > {destination} {protocol}"
