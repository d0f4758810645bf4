"""What `encap seg6` and `encap seg6local` say. Segments are in the order that they are visited."""

from dataclasses import dataclass
from enum import IntEnum


class Mode(IntEnum):
    INLINE = 0
    ENCAP = 1
    ENCAP_RED = 3


@dataclass(frozen=True, slots=True)
class Headend:
    mode: Mode
    segments: tuple[bytes, ...]  # without the place that `inline` keeps for the old destination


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
class LocalSid:
    behaviour: Behaviour
    table: int = 0
    vrf_table: int = 0
    via: bytes = b""  # nh4 or nh6
    segments: tuple[bytes, ...] = ()
    psp: bool = False
    csid: tuple[int, int] | None = None  # NEXT-CSID's bits of locator block and of function


# Any other encapsulation is the kernel's own attribute, which only tells one hop from another.
Encapsulation = Headend | LocalSid | bytes
