"""Defines the values of `encap seg6` and `encap seg6local`.

Segments are listed in the order that they are visited.
"""

from dataclasses import dataclass
from enum import IntEnum

from fibmirror.kernel import prefix
from fibmirror.kernel.encapsulation import EncapFields, Encapsulation, EncapType


class Mode(IntEnum):
    INLINE = 0
    ENCAP = 1
    ENCAP_RED = 3

    @property
    def label(self) -> str:
        """As `ip` spells it."""
        return self.name.lower().replace("_", ".")


@dataclass(frozen=True, slots=True)
class Headend(Encapsulation):
    mode: Mode
    segments: tuple[bytes, ...]  # without the place that `inline` keeps for the old destination

    type = EncapType.SEG6
    is_endpoint = False
    bound_vrf_table = 0

    def describe(self) -> EncapFields:
        return {"encap": "seg6", "mode": self.mode.label, "segments": _show(self.segments)}


class Behaviour(IntEnum):
    END = 1
    END_X = 2
    END_T = 3
    END_DX6 = 5
    END_DX4 = 6
    END_DT6 = 7
    END_DT4 = 8
    END_B6_ENCAPS = 10
    END_DT46 = 16

    @property
    def label(self) -> str:
        """As `ip` spells it."""
        return "End" + self.name[3:].replace("_", ".").replace("ENCAPS", "Encaps")


@dataclass(frozen=True, slots=True)
class LocalSid(Encapsulation):
    behaviour: Behaviour
    table: int = 0
    vrf_table: int = 0
    via: bytes = b""  # nh4 or nh6
    segments: tuple[bytes, ...] = ()
    psp: bool = False
    csid: tuple[int, int] | None = None  # NEXT-CSID's bits of locator block and of function

    type = EncapType.SEG6_LOCAL
    is_endpoint = True

    @property
    def bound_vrf_table(self) -> int:
        return self.vrf_table

    def describe(self) -> EncapFields:
        fields: EncapFields = {"encap": "seg6local", "behaviour": self.behaviour.label}
        if self.via:
            fields["behaviour_via"] = prefix.show_address(self.via)
        if table := self.table or self.vrf_table:
            fields["lookup_table"] = table
        if flavours := ["psp"] * self.psp + ["next-csid"] * bool(self.csid):
            fields["flavour"] = ",".join(flavours)
        if self.segments:
            fields["segments"] = _show(self.segments)
        return fields


def _show(segments: tuple[bytes, ...]) -> list[str]:
    return [prefix.show_address(segment) for segment in segments]
