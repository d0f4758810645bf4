"""What the controller needs from a data plane: its tables, and its ports."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from fibmirror.kernel.state import KernelState
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Changes, Entries, Key, Place, Section, Table


class EntryDifference(NamedTuple):
    section: Section
    key: Key
    expected: str
    found: str


@dataclass
class Health:
    warnings: list[str] = field(default_factory=list)
    memory: dict[str, int] = field(default_factory=dict)


@dataclass
class TrafficCounts:
    """Forwarded packets by id. A count runs on when its id is given to something else."""

    by_interface: dict[int, int] = field(default_factory=dict)  # that they came in on
    by_sid: dict[int, int] = field(default_factory=dict)


class GatePlan(NamedTuple):
    """What the guard's process needs in order to close a device."""

    kind: str
    settings: str
    fd: int = -1


class Device(Protocol):
    """The tables. A method that raises TargetError leaves them unknown until the next `connect`."""

    name: str
    max_group_weight: int
    checks_reverse_path: bool
    features: Feature

    async def reach(self) -> None:
        """Changes nothing, and raises TargetError if the device is not there."""

    async def connect(self, on_loss: Callable[[str], None]) -> None:
        """Leaves the tables as they are if the device runs this very pipeline, else loads it."""

    async def read(self) -> Entries:
        """What the pipeline's own tables hold now, which is nothing once it has been loaded."""

    async def close(self) -> None:
        """Lets go of the device, and leaves it forwarding."""

    def gate(self) -> GatePlan:
        """Holds until the next `connect`."""

    def capacity(self, table: Table) -> int | None:
        """None if the table has no limit of its own."""

    async def write(self, changes: Changes, installed: Entries) -> None:
        """Applies changes that do not depend on each other, over what is installed."""

    async def differences(self, expected: Entries) -> list[EntryDifference]:
        """Reads the device back."""

    async def counters(self) -> dict[Reason, int]: ...

    async def traffic(self) -> TrafficCounts: ...

    async def used_adjacencies(self, among: Collection[int]) -> set[int]:
        """Those that a packet has used since they were last asked about."""

    def tidy(self) -> None:
        """Called about once a second."""

    def routes_left_out(self) -> int:
        """How many were written, and are punted for lack of room."""

    def groups_left_out(self) -> set[Place]:
        """The nexthops and policies that were written, and punt for lack of room."""

    def health(self) -> Health: ...


@runtime_checkable
class Overwritten(Protocol):
    """A device whose interfaces the guard can close only by changing our own entries."""

    async def stopped_by_guard(self) -> Changes: ...


class Ports(Protocol):
    """The links that stand for a device's ports in the kernel."""

    def check(self) -> None:
        """Changes nothing, and raises FibmirrorError with the remedy if a port will not do."""

    def open(self) -> None:
        """Creates the links that are ours to create."""

    def start(self, wake: Callable[[], None]) -> None:
        """Begins to watch whatever the mirrored namespace's own events do not show."""

    def close(self) -> None: ...

    def reconcile(self, state: KernelState, filled: bool) -> None:
        """Keeps the links set up and `state.ports` true. `filled` says the tables are ready."""

    def set_carrier(self, name: str, up: bool) -> None:
        """For a switch that cannot report its links. Raises FibmirrorError for any other port."""

    def describe(self, state: KernelState) -> list[dict[str, object]]: ...

    def warnings(self) -> list[str]: ...
