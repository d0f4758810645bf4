"""The encapsulation attribute of a route or a nexthop object."""

import struct

from fibmirror.kernel.srv6 import Behaviour, Encapsulation, Headend, LocalSid, Mode
from fibmirror.netlink import framing
from fibmirror.netlink.framing import Attributes, number, whole_attributes

SEG6, SEG6_LOCAL = 5, 7

# Next header, length, type, segments left, last entry, flags and tag.
SRH = struct.Struct("!BBBBBBH")
SRH_TYPE = 4
TUNNEL = 1
ACTION, LOCAL_SRH, TABLE, NH4, NH6 = range(1, 6)
VRF_TABLE, COUNTERS, FLAVOURS = 9, 10, 11
FLAVOUR_BITS, BLOCK_BITS, FUNCTION_BITS = 1, 2, 3
PSP, NEXT_CSID = 1 << 1, 1 << 4

_MODE = struct.Struct("=i")
_KNOWN = {ACTION, LOCAL_SRH, TABLE, NH4, NH6, VRF_TABLE, FLAVOURS}


def decode(kind: int, data: bytes) -> Encapsulation:
    """What is not understood in every part stays as bytes."""
    if not (kind or data):
        return b""
    try:
        if kind == SEG6:
            return _headend(whole_attributes(data))
        if kind == SEG6_LOCAL:
            found = whole_attributes(data)
            # Its packet counts would make the same route look new each time.
            found.pop(COUNTERS, None)
            data = b"".join(framing.pack(*each) for each in found.items())
            return _local_sid(found)
    except (KeyError, ValueError, struct.error):
        pass
    return f"{kind}:".encode() + data


def _headend(found: Attributes) -> Headend:
    if found.keys() != {TUNNEL}:
        raise ValueError("an attribute newer than this code")
    mode = Mode(_MODE.unpack_from(found[TUNNEL])[0])
    segments = _segments(found[TUNNEL][_MODE.size :])
    if mode is Mode.INLINE and (len(segments) == 1 or any(segments[-1])):
        raise ValueError("no place is kept for the destination")
    return Headend(mode, segments[:-1] if mode is Mode.INLINE else segments)


def _local_sid(found: Attributes) -> LocalSid:
    flavours = whole_attributes(found.get(FLAVOURS, b""))
    bits = number(flavours, FLAVOUR_BITS)
    via = found.get(NH4) or found.get(NH6, b"")
    if found.keys() - _KNOWN or bits & ~(PSP | NEXT_CSID) or len(via) not in (0, 4, 16):
        raise ValueError("an attribute or a flavour newer than this code")
    csid = number(flavours, BLOCK_BITS), number(flavours, FUNCTION_BITS)
    vrf_table = number(found, VRF_TABLE)
    return LocalSid(
        behaviour=Behaviour(number(found, ACTION)),
        table=0 if vrf_table else number(found, TABLE),
        vrf_table=vrf_table,
        via=via,
        segments=_segments(found[LOCAL_SRH]) if LOCAL_SRH in found else (),
        psp=bool(bits & PSP),
        csid=csid if bits & NEXT_CSID else None,
    )


def _segments(header: bytes) -> tuple[bytes, ...]:
    _, words, kind, left, last, flags, tag = SRH.unpack_from(header)
    count = last + 1
    plain = (words, kind, left, flags, tag) == (2 * count, SRH_TYPE, last, 0, 0)
    if not plain or len(header) != SRH.size + 16 * count:
        raise ValueError("an SRH with flags, a tag or TLVs")
    return tuple(header[at : at + 16] for at in range(len(header) - 16, 0, -16))
