"""Declares the parameters of the calls that read. A misspelt one is an error."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from fibmirror.errors import unknown
from fibmirror.kernel import protocols
from fibmirror.pipeline.search import TracedPacket
from fibmirror.provision.fields import MAX_SEGMENTS, Address, Id, Ipv6Address, Network, Spec, packed
from fibmirror.report.meanings import MEANINGS

MAX_PAGE = 5000
FamilyName = Literal["ipv4", "ipv6"]
_PROTOCOLS = {None: 0, "tcp": 6, "udp": 17}


def _reason(text: str) -> str:
    if text not in MEANINGS:
        raise ValueError(unknown("reason", text, MEANINGS))
    return text


def _protocol(text: str) -> str:
    if text in protocols.NAMES.values():
        return text
    if text.isascii() and text.isdigit() and len(text) < 4 and int(text) < 256:
        return protocols.name(int(text))
    raise ValueError(unknown("protocol", text, protocols.NAMES.values()))


class Parameters(Spec):
    model_config = ConfigDict(strict=False)


class Paged(Parameters):
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 1000
    after: Annotated[str | None, Field(description="The `next` of the page before.")] = None
    offloaded: bool | None = None
    reason: Annotated[str, AfterValidator(_reason)] | None = None


class OfInterfaces(Paged):
    port: str | None = None
    vrf: str | None = None


class OfNeighbours(Paged):
    dev: str | None = None
    address: Address | None = None


class OfNexthops(Paged):
    id: Id | None = None


class OfRules(Paged):
    family: FamilyName | None = None


class OfRoutes(OfRules):
    table: Annotated[Id | None, Field(description="Default: all but 255, the local table.")] = None
    vrf: str | None = None
    within: Annotated[Network | None, Field(description="This prefix and those inside it.")] = None
    dev: str | None = None
    protocol: Annotated[
        Annotated[str, AfterValidator(_protocol)] | None,
        Field(description="A name, such as bgp, or a number."),
    ] = None


class OfTenants(Paged):
    limit: Annotated[int, Field(ge=1, le=100)] = 100


class Question(Parameters):
    destination: Address
    source: Address | None = None
    iif: Annotated[str | None, Field(description="Default: an interface outside any VRF.")] = None
    protocol: Literal["tcp", "udp"] | None = None
    source_port: Annotated[int, Field(ge=0, le=65535)] = 0
    destination_port: Annotated[int, Field(ge=0, le=65535)] = 0
    tos: Annotated[int, Field(ge=0, le=255)] = 0
    size: Annotated[int, Field(ge=0, le=65535, description="Of the IP packet.")] = 0
    segment: Annotated[
        list[Ipv6Address],
        Field(
            default_factory=list,
            max_length=MAX_SEGMENTS,
            description="The segments that are left in its SRH, the next one first.",
        ),
    ]
    inner: Annotated[Address | None, Field(description="Where the packet inside it goes.")] = None

    def packet(self) -> TracedPacket:
        return TracedPacket(
            destination=packed(self.destination),
            source=packed(self.source) if self.source else b"",
            tos=self.tos & 0xFC,
            protocol=_PROTOCOLS[self.protocol],
            source_port=self.source_port,
            destination_port=self.destination_port,
            size=self.size,
            segments=tuple(map(packed, self.segment)),
            inner=TracedPacket(packed(self.inner)) if self.inner else None,
        )
