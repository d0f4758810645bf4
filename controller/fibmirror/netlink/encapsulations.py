"""Decodes and encodes the encapsulation attributes of routes and nexthop objects."""

import struct
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from typing_extensions import assert_never

from fibmirror.kernel.encapsulation import Encapsulation, EncapType, UnknownEncap
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.netlink.framing import Attributes, nest, number, pack, whole_attributes

_Value = TypeVar("_Value", bound=Encapsulation)

_TYPE = struct.Struct("=H")
_MODE = struct.Struct("=i")
# Next header, length, type, segments left, last entry, flags and tag.
_SRH = struct.Struct("!BBBBBBH")
_SRH_TYPE = 4
_TUNNEL = 1
_ACTION, _LOCAL_SRH, _TABLE, _NH4, _NH6 = range(1, 6)
_VRF_TABLE, _COUNTERS, _FLAVOURS = 9, 10, 11
_FLAVOUR_BITS, _BLOCK_BITS, _FUNCTION_BITS = 1, 2, 3
_PSP, _NEXT_CSID = 1 << 1, 1 << 4
_KNOWN = {_ACTION, _LOCAL_SRH, _TABLE, _NH4, _NH6, _VRF_TABLE, _FLAVOURS}


def decode(kind: int, data: bytes) -> Encapsulation | None:
    """Decodes the values of RTA_ENCAP_TYPE and RTA_ENCAP, or of their NHA_ counterparts."""
    if not (kind or data):
        return None
    try:
        codec = _codec(EncapType(kind))
        found = whole_attributes(data)
        for counter in codec.counters:
            found.pop(counter, None)
        data = b"".join(pack(*each) for each in found.items())
        value: Encapsulation = codec.decode(found)
    except (KeyError, ValueError, struct.error):
        return UnknownEncap(kind, data)
    return value


def encode(value: Encapsulation, type_attribute: int, attribute: int) -> bytes:
    """Returns both attributes, whose numbers differ between routes and nexthop objects."""
    if value.type is None:
        raise ValueError("an encapsulation that was not decoded cannot be encoded")
    parts = _codec(value.type).encode(value)
    return pack(type_attribute, _TYPE.pack(value.type)) + nest(attribute, *parts)


class _EncapCodec(ABC, Generic[_Value]):
    @property
    @abstractmethod
    def counters(self) -> tuple[int, ...]:
        """The attributes that count packets, which would make a route differ in every dump."""

    @abstractmethod
    def decode(self, found: Attributes) -> _Value:
        """Raises ValueError or KeyError unless every part is understood."""

    @abstractmethod
    def encode(self, value: _Value) -> list[bytes]: ...


def _codec(kind: EncapType) -> _EncapCodec[Any]:
    match kind:
        case EncapType.SEG6:
            return _Seg6Codec()
        case EncapType.SEG6_LOCAL:
            return _Seg6LocalCodec()
        case _:
            assert_never(kind)


class _Seg6Codec(_EncapCodec[Headend]):
    counters = ()

    def decode(self, found: Attributes) -> Headend:
        if found.keys() != {_TUNNEL}:
            raise ValueError("an attribute newer than this code")
        mode = Mode(_MODE.unpack_from(found[_TUNNEL])[0])
        segments = _decode_srh(found[_TUNNEL][_MODE.size :])
        if mode is Mode.INLINE and (len(segments) == 1 or any(segments[-1])):
            raise ValueError("no place is kept for the destination")
        return Headend(mode, segments[:-1] if mode is Mode.INLINE else segments)

    def encode(self, value: Headend) -> list[bytes]:
        # The kernel puts the packet's own destination in the last place.
        last = (bytes(16),) if value.mode is Mode.INLINE else ()
        return [pack(_TUNNEL, _MODE.pack(value.mode) + _encode_srh(value.segments + last))]


class _Seg6LocalCodec(_EncapCodec[LocalSid]):
    counters = (_COUNTERS,)

    def decode(self, found: Attributes) -> LocalSid:
        flavours = whole_attributes(found.get(_FLAVOURS, b""))
        bits = number(flavours, _FLAVOUR_BITS)
        via = found.get(_NH4) or found.get(_NH6, b"")
        if found.keys() - _KNOWN or bits & ~(_PSP | _NEXT_CSID) or len(via) not in (0, 4, 16):
            raise ValueError("an attribute or a flavour newer than this code")
        csid = number(flavours, _BLOCK_BITS), number(flavours, _FUNCTION_BITS)
        vrf_table = number(found, _VRF_TABLE)
        return LocalSid(
            behaviour=Behaviour(number(found, _ACTION)),
            table=0 if vrf_table else number(found, _TABLE),
            vrf_table=vrf_table,
            via=via,
            segments=_decode_srh(found[_LOCAL_SRH]) if _LOCAL_SRH in found else (),
            psp=bool(bits & _PSP),
            csid=csid if bits & _NEXT_CSID else None,
        )

    def encode(self, value: LocalSid) -> list[bytes]:
        parts = [pack(_ACTION, value.behaviour)]
        if value.via:
            parts.append(pack(_NH4 if value.behaviour is Behaviour.END_DX4 else _NH6, value.via))
        if value.table:
            parts.append(pack(_TABLE, value.table))
        if value.vrf_table:
            parts.append(pack(_VRF_TABLE, value.vrf_table))
        if value.segments:
            parts.append(pack(_LOCAL_SRH, _encode_srh(value.segments)))
        if bits := _PSP * value.psp | _NEXT_CSID * bool(value.csid):
            sizes = zip((_BLOCK_BITS, _FUNCTION_BITS), value.csid or (), strict=False)
            lengths = (pack(kind, bytes((size,))) for kind, size in sizes)
            parts.append(nest(_FLAVOURS, pack(_FLAVOUR_BITS, bits), *lengths))
        return parts


def _decode_srh(header: bytes) -> tuple[bytes, ...]:
    _, words, kind, left, last, flags, tag = _SRH.unpack_from(header)
    count = last + 1
    plain = (words, kind, left, flags, tag) == (2 * count, _SRH_TYPE, last, 0, 0)
    if not plain or len(header) != _SRH.size + 16 * count:
        raise ValueError("an SRH with flags, a tag or TLVs")
    return tuple(header[at : at + 16] for at in range(len(header) - 16, 0, -16))


def _encode_srh(segments: tuple[bytes, ...]) -> bytes:
    last = len(segments) - 1
    header = _SRH.pack(0, 2 * len(segments), _SRH_TYPE, last, last, 0, 0)
    return header + b"".join(reversed(segments))
