"""Declares the schemas of the answers that are not lists. OpenAPI is made from these."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from fibmirror.mirror.stats import Stats
from fibmirror.report.answers import Hop
from fibmirror.sync.target import PortState


def answers_with(shape: type) -> dict[str, Any]:
    """For an endpoint's decorator. It describes the answer, which is sent as it is."""
    return {"response_model": None, "responses": {200: {"model": shape}}}


class Counters(TypedDict):
    """Packets. Those that were punted or dropped are counted by reason."""

    forwarded: int
    punted: dict[str, int]
    dropped: dict[str, int]


class RouteCounts(TypedDict):
    """`total` is `offloaded` plus `punted`. Routes to the router itself are `local`."""

    total: int
    offloaded: int
    punted: int
    local: int
    punted_by_reason: dict[str, int]


class TableUse(TypedDict):
    used: int
    capacity: int | None
    left_out: int
    uncompressed: NotRequired[int]  # with --compress, the entries that it would otherwise need


class GuardState(TypedDict):
    """Whether it has the data plane or an interface punt now, and how often that has begun."""

    closed: bool
    closures: int


class Alert(TypedDict):
    """Transit traffic from one port that was punted for one reason in the last 30 seconds.

    `share` is of that port's transit packets, and `policed` counts those that were dropped. `links`
    names the links in and out that the reason holds for as a whole. With no `port`, the alert says
    that no link is offloaded, whether or not there is traffic, and it counts no packets.
    """

    port: str | None
    reason: str
    level: Literal["warning", "error"]
    share: float
    packets: int
    policed: int
    links: list[str]
    finding: str
    remedy: str


class MultipathHash(TypedDict):
    """`same_as_linux` needs a seed, and a test of the running kernel that has passed."""

    seeded: bool
    same_as_linux: bool
    detail: str


class Status(TypedDict):
    """`sync_lag` is in seconds, and `memory` in bytes. `packets` needs the device."""

    target: str
    in_sync: bool
    waiting_for: str | None
    sync_lag: float
    backlog: int
    routes: RouteCounts
    ports: list[PortState]
    packets: Counters | None
    tables: dict[str, TableUse]
    memory: dict[str, int]
    writes: int
    resyncs: int
    faults: Stats
    guard: GuardState | None
    multipath_hash: dict[str, MultipathHash]
    bypassed: list[str]
    warnings: list[str]
    alerts: list[Alert]


class InSync(TypedDict):
    in_sync: bool


class Difference(TypedDict):
    entry: str
    expected: str
    found: str


class Verdict(TypedDict):
    """`drift` counts the differences, of which the first 100 are listed."""

    clean: bool
    entries: int
    drift: int
    differences: list[Difference]


class SharedHop(Hop):
    share: float


class LinuxAnswer(TypedDict):
    """If Linux has no route for the packet, `type` says why."""

    type: str
    table: NotRequired[int]
    route: NotRequired[str]
    hops: list[SharedHop]


class Step(TypedDict):
    stage: str
    detail: str


class Branch(TypedDict):
    """What becomes of a share of the flows. One that is not forwarded has a `reason`."""

    share: float
    steps: list[Step]
    verdict: Literal["forward", "punt", "drop"]
    dev: NotRequired[str]
    via: NotRequired[str]
    mac: NotRequired[str]
    reason: NotRequired[str]
    meaning: NotRequired[str]


class DataPlaneAnswer(TypedDict):
    iif: str | None
    table: int | None
    route: str | None
    steps: list[Step]
    hops: list[Branch]


class Lookup(TypedDict):
    destination: str
    source: str | None
    linux: LinuxAnswer
    data_plane: DataPlaneAnswer
