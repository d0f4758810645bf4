"""Declares the schemas of the objects that the API lists. OpenAPI is made from these."""

from typing import Generic, TypeVar

# Before Python 3.12, Pydantic cannot read those of `typing`.
from typing_extensions import NotRequired, TypedDict

from fibmirror.kernel.encapsulation import EncapFields

T = TypeVar("T")


class Page(TypedDict, Generic[T]):
    """If `next` is not null, pass it as `after` to get more."""

    items: list[T]
    next: str | None


class Offload(TypedDict):
    """`reason` says why an object is not offloaded. GET /v1/reasons explains each."""

    offloaded: bool
    reason: str | None


class Counted(TypedDict):
    """What the data plane has forwarded. A count is null where it has no such counter."""

    packets: int | None
    bytes: int | None


class BothWays(Counted):
    """`packets` and `bytes` came in on the link."""

    sent_packets: int | None
    sent_bytes: int | None


class Hop(EncapFields, total=False):
    via: str
    dev: str
    weight: int


class Route(Offload):
    """The routes of one prefix are all offloaded if the one in use is."""

    destination: str
    source: str | None
    table: int
    type: str
    protocol: str
    metric: int
    nexthop: int | None
    hops: list[Hop]


class Sid(Route, Counted):
    """Its bytes are those of the frames as they came in."""


class FirewallRule(Offload):
    """`handle` is null for a chain's policy, and `hits` for a rule whose hits are not counted."""

    family: str
    table: str
    chain: str
    handle: int | None
    cause: str | None
    hits: int | None


class Port(Offload):
    name: str
    up: bool
    mode: str | None
    number: int | None
    carrier_from: str | None


class Interface(Offload, BothWays):
    """A port or a VLAN on one. It is offloaded if every family that is in use on it is."""

    name: str
    port: str
    vlan: int | None
    vrf: str | None
    addresses: list[str]


class Neighbour(Offload, Counted):
    address: str
    dev: str
    mac: str | None
    state: str


class Nexthop(Offload, Counted):
    """Its counts are those of its gateway, whichever route led there."""

    id: int
    blackhole: bool
    hops: list[Hop]


class Member(TypedDict):
    id: int
    weight: int


class Group(Offload):
    id: int
    members: list[Member]
    buckets: int | None


class Rule(Offload):
    family: str
    priority: int
    selector: str
    action: str


class Vrf(Offload):
    name: str
    table: int
    links: list[str]
    prefixes: int


class TenantRoute(TypedDict):
    destination: str
    segments: list[str] | None
    via: str | None


class Tenant(Offload):
    name: str
    table: int
    port: str | None
    vlan: int | None
    link: str | None
    sid: str | None
    ipv4_only: bool
    addresses: list[str]
    routes: list[TenantRoute]


class Table(TypedDict):
    name: str
    used: int
    capacity: int | None
    left_out: int
    uncompressed: NotRequired[int]


class Meaning(TypedDict):
    reason: str
    meaning: str
    remedy: str | None


class Written(TypedDict):
    """With status 202 the kernel has the change, and `waiting_for` says why the device has not.

    `left` names the routes to a deleted destination that are still there, each with the reason.
    """

    changed: bool
    changes: list[str]
    waiting_for: str | None
    left: NotRequired[list[str]]
