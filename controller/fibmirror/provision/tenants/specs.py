"""Defines a tenant as the API and `fibmirror apply` take it."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, model_validator

from fibmirror.config import documents
from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix
from fibmirror.provision.fields import (
    MAX_BATCH,
    Address,
    Id,
    InterfaceAddress,
    Ipv6Address,
    LinkName,
    Network,
    Segments,
    Spec,
    explain,
    up_to,
    with_length,
)
from fibmirror.provision.specs import example

MAX_TENANTS = 4094
_RESERVED_TABLES = range(252, 256)
_LINK_LOCAL = prefix.parse("fe80::/10")
_EXAMPLE = {
    "port": "eth1",
    "vlan": 100,
    "addresses": ["10.1.0.1/24"],
    "sid": "fc00:1::100",
    "routes": [{"destination": "10.2.0.0/24", "segments": ["fc00:2::100"]}],
}
TunnelSource = Annotated[
    Ipv6Address | None,
    Field(description="Sets `ip sr tunsrc`, which all tenants share. Needed until that is set."),
]


class TenantRoute(Spec):
    """Into the fabric by `segments`, or to one of the tenant's own routers by `via`."""

    destination: Network
    segments: Segments | None = None
    via: Address | None = None

    @model_validator(mode="after")
    def _one_way(self) -> "TenantRoute":
        if bool(self.segments) == bool(self.via):
            raise ValueError("give segments or via")
        return self


class Settings(Spec):
    port: Annotated[LinkName, Field(description="The link that the tenant's VLAN arrives on.")]
    vlan: Annotated[int, Field(ge=1, le=4094)]
    sid: Annotated[Ipv6Address, Field(description="Where other gateways send its packets.")]
    addresses: Annotated[list[InterfaceAddress], up_to(256)] = []
    routes: Annotated[list[TenantRoute], up_to(MAX_BATCH)] = []
    ipv4_only: Annotated[bool, Field(description="Needed for lists of several segments.")] = False
    link: Annotated[LinkName | None, Field(description="Default: PORT.VLAN.")] = None
    table: Annotated[Id | None, Field(description="Default: the first free from 1000+VLAN.")] = None

    @property
    def link_name(self) -> str:
        return self.link or f"{self.port}.{self.vlan}"

    @property
    def first_segments(self) -> set[str]:
        return {route.segments[0] for route in self.routes if route.segments}

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if len(self.link_name) > 15:
            raise ValueError(f"{self.link_name} is too long for a link's name; set link")
        if self.table and self.table in _RESERVED_TABLES:
            raise ValueError(f"table {self.table} is the kernel's own; leave table out")
        destinations = [route.destination for route in self.routes]
        _once("address", (address.partition("/")[0] for address in self.addresses))
        _once("the route to", destinations)
        for each in (*self.addresses, *destinations) if self.ipv4_only else ():
            if ":" in each:
                raise ValueError(f"{each} is IPv6, and the tenant is ipv4_only")
        subnets = [prefix.make(own[:-1], own[-1]) for own in map(with_length, self.addresses)]
        taken = {*map(prefix.show, subnets), *(f"{each}/128" for each in self.first_segments)}
        for route in self.routes:
            if route.destination in taken:
                raise ValueError(f"{route.destination} is a subnet or a segment; drop its route")
            if route.via:
                _check_gateway(route.destination, route.via, subnets)
            elif len(route.segments or ()) > 1 and not self.ipv4_only:
                raise ValueError(
                    f"the route to {route.destination} has several segments, so the tenant's own "
                    "IPv6 packets could reach the first and through it other tenants; use one "
                    "segment (a uSID carrier can hold a path), or set ipv4_only"
                )
        return self


class OneTenant(Settings):
    model_config = example(**_EXAMPLE, tunnel_source="fc00:1::1")
    tunnel_source: TunnelSource = None


class Tenant(Settings):
    name: Annotated[LinkName, Field(description="Also the name of its VRF.")]

    @model_validator(mode="before")
    @classmethod
    def _misplaced(cls, given: Any) -> Any:
        """In TOML, a key at the end of the file belongs to the last tenant."""
        if isinstance(given, dict) and "tunnel_source" in given:
            raise ValueError("all tenants share tunnel_source; put it above the first [[tenants]]")
        return given


class Gateway(Spec):
    model_config = example(tunnel_source="fc00:1::1", tenants=[{"name": "red", **_EXAMPLE}])
    tunnel_source: TunnelSource = None
    # With no default, pruning by a file that was left empty by mistake removes nothing.
    tenants: Annotated[list[Tenant], up_to(MAX_TENANTS)]

    @model_validator(mode="before")
    @classmethod
    def _not_empty(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.keys() <= {"tunnel_source"}:
            raise ValueError("it lists no tenants; if none are meant, write `tenants = []`")
        return given

    @model_validator(mode="after")
    def _apart(self) -> "Gateway":
        _once("the name", (name for t in self.tenants for name in (t.name, t.link_name)))
        return self


def read(path: Path) -> Gateway:
    try:
        return Gateway.model_validate(documents.read_toml(path))
    except ValidationError as error:
        raise FibmirrorError(f"{path}: {explain(error.errors())}") from None


def _once(what: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{what} {value} is given {count} times")


def _check_gateway(destination: str, via: str, subnets: list[bytes]) -> None:
    host = with_length(via)
    near = (each for each in (*subnets, _LINK_LOCAL) if len(each) == len(host))
    if (":" in via) != (":" in destination) or not any(prefix.covers(n, host) for n in near):
        raise ValueError(f"via {via}, for {destination}, is in no subnet of that family")
