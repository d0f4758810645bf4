"""Defines the read-only view of the controller that the reports are made from.

Small things are copied. A million routes cannot be, so the large tables are views of the live ones.
They agree with each other, and with the copies, only until the next `await`. A report that pauses
must allow for an entry that has changed or gone since.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import compress
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeVar

from fibmirror.kernel.addresses import Addresses
from fibmirror.kernel.buckets import Buckets
from fibmirror.kernel.firewall import FirewallState
from fibmirror.kernel.ports import Port
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import Routes
from fibmirror.kernel.table import RoutingTable
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import (
    Family,
    FamilySettings,
    Hop,
    Link,
    Neighbour,
    Nexthop,
    Route,
    Rule,
)
from fibmirror.mirror import forwarding
from fibmirror.mirror.stats import Stats
from fibmirror.mirror.transit import PuntStatus
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import EntriesView, Key, Place, Pool, Section, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.target import PortState
from fibmirror.translate import bypass, counts
from fibmirror.translate.adjacencies import Adjacency
from fibmirror.translate.config import Config
from fibmirror.translate.graph import Node, Recipe
from fibmirror.translate.translator import Translator

R = TypeVar("R", bound=Recipe)


class RoutesView(Protocol):
    @property
    def tables(self) -> Mapping[TableKey, RoutingTable]: ...
    def table(self, key: TableKey) -> RoutingTable: ...


class KernelView(Protocol):
    """A KernelState without its means of change."""

    @property
    def links(self) -> Mapping[int, Link]: ...
    @property
    def ports(self) -> Mapping[int, Port]: ...
    @property
    def addresses(self) -> Mapping[tuple[int, Family], Addresses]: ...
    @property
    def neighbours(self) -> Mapping[tuple[int, bytes], Neighbour]: ...
    @property
    def nexthops(self) -> Mapping[int, Nexthop]: ...
    @property
    def buckets(self) -> Mapping[int, Buckets]: ...
    @property
    def rules(self) -> Mapping[Family, Sequence[Rule]]: ...
    @property
    def settings(self) -> Mapping[Family, FamilySettings]: ...
    @property
    def routes(self) -> RoutesView: ...
    @property
    def firewall(self) -> FirewallState: ...
    def hops_of(self, route: Route) -> list[Hop]: ...
    def link_named(self, name: str) -> Link | None: ...


def routes_of(kernel: KernelView, key: TableKey, prefix: Prefix) -> Routes:
    found = kernel.routes.table(key).get(prefix)
    return found.routes if found else ()


class CapacityView(Protocol):
    """A CapacityPlanner without its means of change."""

    @property
    def capacity(self) -> Callable[[Table], int | None]: ...
    def left_out(self, table: Table) -> int: ...
    def is_left_out(self, section: Section, key: Key) -> bool: ...
    def stopped_nexthops(self) -> set[int]: ...


class CompressionView(Protocol):
    """CompressedRoutes without its means of change."""

    def holds(self, section: Section, prefix: Prefix, action: Action) -> bool: ...
    def longest(self, section: Section, address: bytes) -> Prefix | None: ...
    def left_out(self, table: Table) -> int: ...
    def routes(self, table: Table) -> int: ...


class FibView:
    """What the kernel's state has been translated into."""

    def __init__(self, fib: Translator) -> None:
        self._tables = fib.tables
        self.entries_of_host = fib.hosts.entries_of
        self._graph = graph = fib.graph
        self.config: Config = graph.config
        self.nodes: Mapping[Recipe, Node] = MappingProxyType(graph.nodes)
        self.warnings: Set[str] = graph.warnings.keys()

    def instances(self, kind: type[R]) -> list[tuple[R, Node]]:
        return self._graph.instances(kind)

    def adjacency(self, number: int) -> Adjacency | None:
        given = self._graph.ids.given(Pool.ADJACENCY)
        found = next(compress(given, map(number.__eq__, given.values())), None)
        return found if isinstance(found, Adjacency) else None

    def route(self, key: TableKey, destination: Prefix) -> tuple[Section, Node] | None:
        """Where a prefix's entry belongs, and its node. None until it has been translated."""
        table = self._tables.get(key)
        node = table.nodes.get(destination) if table else None
        return (table.section, node) if table and node else None

    def punt_reason(self, table: int, destination: Prefix, node: Node) -> Reason | None:
        return counts.punt_reason(self._graph, table, destination, node)

    def route_counts(self) -> counts.RouteCounts:
        return counts.take(self._graph)

    def bypassed_filters(self) -> list[str]:
        return bypass.bypassed(self._graph.state, self.config)

    def links_not_forwarding(self) -> set[int]:
        """Those on which forwarding is off for a family that they seem to need."""
        state = self._graph.state
        return {link.index for family in Family for link in forwarding.stalled(state, family)}


@dataclass(frozen=True)
class TablesView:
    """The device's tables. The planner leaves out what it knows will not fit, and the device
    may then find that it has no capacity for some routes and groups that it was given."""

    installed: EntriesView
    used: Counter[Table]
    planner: CapacityView
    routes_left_out: int
    is_route_left_out: Callable[[Section, Prefix], bool]
    entries_left_out: Set[Place]
    compression: CompressionView | None = None  # with it, a route may have no entry of its own


@dataclass(frozen=True)
class SyncStatus:
    waiting_for: str  # empty while the device is in sync
    lag: float  # in seconds
    backlog: int  # of routes
    filled: bool  # the device has been in sync once
    connected: bool


class GuardStatus(NamedTuple):
    closed: bool
    closures: int


@dataclass(frozen=True)
class Snapshot:
    target: str
    sync: SyncStatus
    kernel: KernelView
    fib: FibView
    tables: TablesView
    ports: Sequence[PortState]
    memory: Mapping[str, int]
    writes: int
    resyncs: int
    stats: Stats
    guard: GuardStatus | None
    warnings: Sequence[str]
    punts: PuntStatus
