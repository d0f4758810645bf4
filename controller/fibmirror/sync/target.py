"""Declares all that the controller needs from a data plane: its tables, ports and gate.

Every target implements every member. Code above `targets/` never asks which target it has.
"""

from collections import Counter
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

# Before Python 3.12, Pydantic cannot read those of `typing`.
from typing_extensions import NotRequired, TypedDict

from fibmirror.config.ports import PortList
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.state import KernelState
from fibmirror.pipeline.declaration import Changes, Entries, Key, Place, Section, Table
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.firewall_tables import CONNTRACK, SOURCE_ROUTES
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import BACKUPS, BUCKET_COUNTS, NEXTHOP_OBJECTS
from fibmirror.traffic.copies import Tap
from fibmirror.traffic.tally import Tally
from fibmirror.translate.config import Config

# The most entries in one write. Between two such writes, other tasks get their turn.
LARGEST_WRITE = 2500


class EntryDifference(NamedTuple):
    section: Section
    key: Key
    expected: str
    found: str


@dataclass
class Health:
    warnings: list[str] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)  # in bytes, by what it is used for


@dataclass
class TrafficCounts:
    """What was passed to a way out, by id, whether or not it was then sent.

    A count runs on when its id is given to something else. One that is zero is left out.
    """

    by_interface: dict[int, Tally] = field(default_factory=dict)  # that they came in on
    by_way_out: dict[int, Tally] = field(default_factory=dict)  # the interface that they left by
    by_adjacency: dict[int, Tally] = field(default_factory=dict)
    by_sid: dict[int, Tally] = field(default_factory=dict)
    has_bytes: bool = True  # without it, only the packets by interface and by SID are counted


class TrafficIds(NamedTuple):
    interfaces: range
    adjacencies: range
    sids: range


@dataclass
class PuntCounts:
    """Transit packets so far. `by_port` has the punts by ingress port, the policed among them."""

    by_port: Counter[tuple[int, Reason]] = field(default_factory=Counter)
    policed: Counter[Reason] = field(default_factory=Counter)
    forwarded: Counter[int] = field(default_factory=Counter)  # by the id of the ingress interface


class PortState(TypedDict):
    """XDP gives `mode` and `lost`, and a P4 target `number` and `carrier_from`.

    `lost` counts, by cause, the frames that the port was given and failed to send.
    """

    name: str
    up: bool
    mode: NotRequired[str | None]
    lost: NotRequired[dict[str, int]]
    number: NotRequired[int | None]
    carrier_from: NotRequired[str | None]


class GatePlan(NamedTuple):
    """What the guard's process needs in order to open a `Gate`. Only `targets/` reads it."""

    kind: str
    settings: str
    fd: int = -1


class Device(Protocol):
    """The tables. A method that raises TargetError leaves them unknown until the next `connect`."""

    name: str  # only to be shown
    max_group_weight: int
    checks_reverse_path: bool
    features: Feature
    # Whether it closes when its lease runs out, which it may if Linux can carry all its traffic.
    has_lease: bool
    adjacencies_in_a_poll: int  # how many `used_adjacencies` can be asked about each second
    routes_in_order: int  # how many new routes one `write` is sure to add in the order given

    @property
    def tap(self) -> Tap: ...

    @property
    def is_loading(self) -> bool:
        """Whether some entries wait for a program that can use them. The ports tell of its end."""

    async def check_reachable(self) -> None:
        """Changes nothing, and raises TargetError if the device is not there."""

    async def connect(self, on_loss: Callable[[str], None]) -> None:
        """Leaves the tables as they are if the device runs this very pipeline, else loads it."""

    async def read(self) -> Entries:
        """What the pipeline's own tables hold now, which is nothing once it has been loaded."""

    async def close(self) -> None:
        """Disconnects from the device, and leaves it forwarding."""

    def gate(self) -> GatePlan:
        """Is valid until the next `connect`."""

    async def stopped_by_guard(self) -> Changes:
        """Our entries that the gate overwrote in order to close an interface, as they are now."""

    def check_punt_rate(self, rate: int | None) -> None:
        """Raises FibmirrorError if the pipeline cannot police at that rate."""

    async def police(self, rate: int | None) -> None:
        """As `--punt-rate`. A device that raises TargetError has the rate after `connect`."""

    def capacity(self, table: Table) -> int | None:
        """None if the table has no limit of its own."""

    async def write(self, changes: Changes, installed: Entries) -> None:
        """Applies changes that do not depend on each other, over what is installed."""

    async def queue(self, changes: Changes, installed: Entries) -> None:
        """As `write`, but it may return before it is done, and a later `queue` may overtake it.

        The next `write` waits for that, and raises what it would have. `read` waits too.
        """

    async def prepare(self) -> None:
        """Does what would delay the write that gives a firewall's rows to an interface.

        Other writes go on meanwhile.
        """

    async def differences(self, expected: Entries) -> list[EntryDifference]:
        """Reads the device back."""

    async def counters(self) -> dict[Reason, int]:
        """The packets so far, for every reason. No count falls while the pipeline stays loaded."""

    async def traffic(self, among: TrafficIds | None = None) -> TrafficCounts:
        """For at least those ids, or with None for all."""

    async def punts(
        self, ports: Collection[int], reasons: Collection[Reason], interfaces: Collection[int]
    ) -> PuntCounts:
        """For all the ports, by number, and for at least these reasons and interfaces."""

    async def hits(self, among: Collection[int] | None) -> dict[int, int]:
        """The firewall's counters that are not 0: at least those, or with None all of them."""

    async def used_adjacencies(self, among: Collection[int]) -> set[int]:
        """Those that a packet has used since they were last asked about."""

    async def heard_stations(self, among: Collection[int]) -> set[int]:
        """The same for the marks that frames from the stations on bridges set."""

    def housekeep(self) -> None:
        """Does a little deferred work, such as freeing what is unused. Called once a second."""

    def routes_left_out(self) -> int:
        """How many were written, and are punted for lack of capacity."""

    def is_route_left_out(self, section: Section, route: Prefix) -> bool:
        """Whether it is one of those that `routes_left_out` counts."""

    def entries_left_out(self) -> set[Place]:
        """The nexthops, policies and firewall rows that were written, and punt for lack of room."""

    def health(self) -> Health: ...


def config_for(device: Device) -> Config:
    """What the translation needs to know of a device."""
    return Config(
        max_group_weight=device.max_group_weight,
        checks_reverse_path=device.checks_reverse_path,
        hashes_as_linux=device.capacity(BUCKET_COUNTS) != 0,
        takes_detours=device.capacity(BACKUPS) != 0,
        has_steering=any(device.capacity(table) for table in NEXTHOP_OBJECTS.values()),
        asks_conntrack=device.capacity(CONNTRACK) != 0,
        copies_routes=any(device.capacity(table) for table in SOURCE_ROUTES.values()),
        features=device.features,
    )


class Ports(Protocol):
    """The links that stand for a device's ports in the kernel."""

    def check(self) -> None:
        """Changes nothing, and raises FibmirrorError with the remedy if a port will not do."""

    def open(self) -> None:
        """Creates the links that are ours to create."""

    def start(self, wake: Callable[[], None]) -> None:
        """Begins to watch whatever the mirrored namespace's own events do not show."""

    def close(self) -> None: ...

    async def change(self, wanted: PortList) -> list[str]:
        """Disturbs no port that stays. Raises FibmirrorError, before any change, as `check` does.

        Returns what it repaired. The next `reconcile` brings `state.ports` up to date.
        """

    def release(self) -> None:
        """The tables no longer use the ports that `change` left out."""

    async def reconcile(self, state: KernelState, filled: bool) -> None:
        """Keeps the links set up and `state.ports` true. `filled` says the tables are ready.

        It makes its requests in a thread, and events change the state meanwhile.
        """

    def failing(self) -> set[str]:
        """The ports that the next `reconcile` will take the carrier from. Makes no request."""

    def set_carrier(self, name: str, up: bool) -> None:
        """For a switch that cannot report its links. Raises FibmirrorError for any other port."""

    def describe(self, state: KernelState) -> list[PortState]:
        """In the order in which they were configured."""

    def warnings(self) -> list[str]: ...


class Gate(Protocol):
    """The guard's access to a device.

    Interfaces are given by id, and 0 is all of them. A method may raise TargetError.
    """

    key: str  # equal for two gates of one data plane

    def close(self, interfaces: Set[int]) -> None:
        """Makes these punt, in both directions, and opens none."""

    def open(self, but: Set[int]) -> None: ...

    def lease(self, until: float) -> None:
        """Has the data plane close by itself at that time, if it has a lease."""

    def release(self) -> None:
        """Disconnects from the data plane, and leaves it as it is."""
