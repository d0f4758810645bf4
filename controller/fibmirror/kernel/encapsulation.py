"""Declares the interface of a hop's encapsulation, which the kernel calls a lightweight tunnel.

A new kind takes a member of `EncapType`, a subclass of `Encapsulation`, a codec in
netlink/encapsulations.py and a translation in translate/encapsulations.py. mypy names whichever
is missing.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

from typing_extensions import TypedDict


class EncapType(IntEnum):
    """The kinds that are decoded, with the numbers of the kernel's LWTUNNEL_ENCAP_*."""

    SEG6 = 5
    SEG6_LOCAL = 7


class EncapFields(TypedDict, total=False):
    """The fields that an encapsulation adds to its hop in the API and the CLI."""

    encap: str
    segments: list[str]
    mode: str
    behaviour: str
    behaviour_via: str
    lookup_table: int
    flavour: str


class Encapsulation(ABC):
    """An immutable value. Two hops that differ only in it are different hops."""

    __slots__ = ()

    @property
    @abstractmethod
    def type(self) -> EncapType | None:
        """None if it could not be decoded."""

    @property
    @abstractmethod
    def is_endpoint(self) -> bool:
        """Whether its route's prefix is an address of this router's tunnels, as a local SID is."""

    @property
    @abstractmethod
    def bound_vrf_table(self) -> int:
        """The table of the VRF device that Linux bound it to when it was added, or 0."""

    @abstractmethod
    def describe(self) -> EncapFields: ...


@dataclass(frozen=True, slots=True)
class UnknownEncap(Encapsulation):
    """An encapsulation that is not understood in every part. Its packets are always punted."""

    number: int  # LWTUNNEL_ENCAP_*
    attributes: bytes = b""

    type = None
    is_endpoint = False
    bound_vrf_table = 0

    def describe(self) -> EncapFields:
        return {"encap": "other"}
