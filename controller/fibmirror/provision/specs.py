"""Defines the objects that can be written, in the words of `ip route` and `ip nexthop`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, model_validator

from fibmirror.kernel.values import MAIN_TABLE
from fibmirror.provision.fields import (
    MAX_BATCH,
    MAX_HOPS,
    MAX_U32,
    Address,
    Id,
    Ipv6Network,
    LinkName,
    Network,
    Segments,
    Spec,
    up_to,
)

Metric = Annotated[int, Field(ge=0, le=MAX_U32, description="For IPv6, 0 means 1024.")]
Weight = Annotated[int, Field(ge=1, le=256)]
Mode = Literal["encap", "encap.red", "inline"]
_ARGUMENTS = {
    "End": None,
    "End.X": "via",
    "End.T": "lookup_table",
    "End.DX4": "via",
    "End.DX6": "via",
    "End.DT4": "lookup_table",
    "End.DT6": "lookup_table",
    "End.DT46": "lookup_table",
    "End.B6.Encaps": "segments",
}


def example(**fields: object) -> ConfigDict:
    """What the interactive docs offer to send."""
    return ConfigDict(json_schema_extra={"examples": [fields]})  # type: ignore[list-item]


class Hop(Spec):
    via: Address | None = None
    dev: LinkName | None = None
    segments: Segments | None = None
    mode: Mode = "encap"

    @property
    def given(self) -> bool:
        return bool(self.via or self.dev or self.segments)


class WeightedHop(Hop):
    weight: Weight = 1

    @model_validator(mode="after")
    def _leads_somewhere(self) -> "WeightedHop":
        if not self.given:
            raise ValueError("give via or dev")
        return self


class RouteKey(Spec):
    destination: Network
    source: Ipv6Network | None = None
    table: Id = MAIN_TABLE
    metric: Metric = 0

    @model_validator(mode="after")
    def _one_family(self) -> "RouteKey":
        if self.source and ":" not in self.destination:
            raise ValueError("Linux matches a source only on IPv6 routes; use a rule")
        return self


class Route(Hop, RouteKey):
    """A unicast route has one of: `via` or `dev` or both, `hops`, or `nexthop`."""

    model_config = example(destination="198.51.100.0/24", via="10.0.2.2")
    type: Literal["unicast", "blackhole", "unreachable", "prohibit", "throw"] = "unicast"
    hops: Annotated[list[WeightedHop], up_to(MAX_HOPS)] = []
    nexthop: Annotated[Id | None, Field(description="The id of a nexthop or a group.")] = None

    @model_validator(mode="after")
    def _one_way(self) -> "Route":
        ways = self.given + bool(self.hops) + bool(self.nexthop)
        if self.type != "unicast" and ways:
            raise ValueError(f"a route of type {self.type} leads nowhere; leave its hops out")
        if self.type == "unicast" and ways != 1:
            raise ValueError("give one of: via or dev, hops, nexthop")
        return self


class Policy(RouteKey):
    """A route with `encap seg6`. For several weighted lists, route to a group of nexthops."""

    model_config = example(destination="10.2.0.0/24", segments=["fc00:2::100"], dev="eth0")
    segments: Segments
    mode: Mode = "encap"
    dev: LinkName


class Sid(Spec):
    """A route with `encap seg6local`."""

    model_config = example(sid="fc00:1::1", behaviour="End", dev="eth0")
    sid: Ipv6Network
    behaviour: Literal[
        "End",
        "End.X",
        "End.T",
        "End.DX4",
        "End.DX6",
        "End.DT4",
        "End.DT6",
        "End.DT46",
        "End.B6.Encaps",
    ]
    dev: Annotated[LinkName, Field(description="Any link that is up, but not lo.")]
    table: Id = MAIN_TABLE
    metric: Metric = 0
    via: Annotated[Address | None, Field(description="For End.X, End.DX4 and End.DX6.")] = None
    lookup_table: Annotated[Id | None, Field(description="For End.T and End.DT*.")] = None
    segments: Annotated[Segments | None, Field(description="For End.B6.Encaps.")] = None
    flavour: Literal["psp", "next-csid"] | None = None
    block_bits: Annotated[int, Field(ge=8, le=120, multiple_of=8)] = 32
    function_bits: Annotated[int, Field(ge=8, le=120, multiple_of=8)] = 16

    @model_validator(mode="after")
    def _arguments(self) -> "Sid":
        for name in ("via", "lookup_table", "segments"):
            needed = name == _ARGUMENTS[self.behaviour]
            if needed != bool(getattr(self, name)):
                raise ValueError(f"{self.behaviour} {'needs' if needed else 'takes no'} {name}")
        if self.via and (":" in self.via) == (self.behaviour == "End.DX4"):
            raise ValueError(f"via {self.via} is of the wrong family for {self.behaviour}")
        if self.dev == "lo":
            raise ValueError("Linux rejects every packet for a SID on lo; name another link")
        return self

    @property
    def key(self) -> RouteKey:
        return RouteKey(destination=self.sid, table=self.table, metric=self.metric)


class Nexthop(Hop):
    """One hop, which needs `dev`, or a blackhole."""

    model_config = example(id=1, via="10.0.2.2", dev="eth0")
    id: Id
    blackhole: bool = False
    family: Annotated[
        Literal["ipv4", "ipv6"] | None,
        Field(description="Without `via`: that of the routes which will use it. Default: ipv4."),
    ] = None

    @model_validator(mode="after")
    def _one_way(self) -> "Nexthop":
        if self.given if self.blackhole else not self.dev:
            raise ValueError("give dev, or blackhole alone")
        return self


class Member(Spec):
    id: Id
    weight: Weight = 1


class Group(Spec):
    model_config = example(id=10, members=[{"id": 1, "weight": 3}, {"id": 2}])
    id: Id
    members: Annotated[list[Member], up_to(MAX_HOPS), Field(min_length=1)]
    buckets: Annotated[
        int | None, Field(ge=1, le=65535, description="Makes the group resilient.")
    ] = None


_MANY = up_to(MAX_BATCH)


class Batch(Spec):
    """Carried out in the order of these fields, and either wholly or not at all."""

    model_config = example(
        nexthops=[{"id": 1, "via": "10.0.2.2", "dev": "eth0"}],
        routes=[{"destination": "198.51.100.0/24", "nexthop": 1}],
    )
    nexthops: Annotated[list[Nexthop], _MANY] = []
    groups: Annotated[list[Group], _MANY] = []
    sids: Annotated[list[Sid], _MANY] = []
    policies: Annotated[list[Policy], _MANY] = []
    routes: Annotated[list[Route], _MANY] = []
    delete_routes: Annotated[
        list[RouteKey], _MANY, Field(description="SIDs and policies too.")
    ] = []
    delete_nexthops: Annotated[list[Id], _MANY, Field(description="Groups too.")] = []

    @model_validator(mode="after")
    def _within_limit(self) -> "Batch":
        if (count := sum(len(objects) for _, objects in self)) > MAX_BATCH:
            raise ValueError(f"a batch holds up to {MAX_BATCH} objects, not {count}; split it")
        return self
