"""Builds segment routing headers (RFC 8754) for test packets, valid and malformed."""

import socket
import struct
from collections.abc import Sequence

ROUTING = 43
_HMAC_FLAG = 0x08
_TLVS = {
    "padded": bytes([4, 6]) + bytes(6),
    "hmac": struct.pack("!BBxxI", 5, 38, 7) + bytes(32),
    "long-tlv": bytes([4, 40]) + bytes(6),
}
# `tagged` is sound. `short` has no room for its last entry, and `cut` runs past the packet's end.
ODDITIES = (*_TLVS, "tagged", "short", "cut", "type-0")


def build(segments: Sequence[str], left: int, following: int, oddity: str = "") -> bytes:
    """The segments are in the order of their visits, as `ip` takes them."""
    body = b"".join(socket.inet_pton(socket.AF_INET6, sid) for sid in reversed(segments))
    body += _TLVS.get(oddity, b"")
    length = 255 if oddity == "cut" else len(body) // 8
    kind = 0 if oddity == "type-0" else 4
    last = len(segments) - (oddity != "short")
    flags = {"hmac": _HMAC_FLAG, "tagged": 0x20}.get(oddity, 0)
    tag = 0xBEEF if oddity == "tagged" else 0
    return struct.pack("!6BH", following, length, kind, left, last, flags, tag) + body
