"""Defines what a ruleset comes to for transit packets, once its chains and hooks are compiled."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from fibmirror.kernel.nftables import RuleId
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.kernel.values import Family, Link

ZONE_BITS = 13
SET_BITS = 24
# In place of an address's bits: it is in an element that is about to time out.
UNSURE = 1 << SET_BITS

Pair = tuple[int, int]
Identity = tuple[object, ...]


class State(IntEnum):
    """What conntrack has said of a packet."""

    UNASKED = 0
    ABSENT = 1  # it has no entry, so Linux must see it unless it is dropped
    ORIGINAL = 2  # it belongs to an established flow that has no NAT and no helper
    REPLY = 3


class Reverse(IntEnum):
    """Where the route to a packet's source leads."""

    UNKNOWN = 0
    BACK = 1  # out of the interface that the packet came in on
    ELSEWHERE = 2
    NOWHERE = 3


class FirewallKey(NamedTuple):
    """Each field is a value and a mask, up to the three that are a first and a last value."""

    in_zone: Pair = 0, 0
    out_zone: Pair = 0, 0
    source: Pair = 0, 0
    destination: Pair = 0, 0
    source_sets: Pair = 0, 0
    destination_sets: Pair = 0, 0
    protocol: Pair = 0, 0
    tos: Pair = 0, 0
    ttl: Pair = 0, 0
    tcp_flags: Pair = 0, 0
    fragment: Pair = 0, 0  # IPv4's three flags, and then whether the offset is not 0
    opaque: Pair = 0, 0  # 1 unless a whole TCP, UDP or ICMP header follows the IP header
    tunnel: Pair = 0, 0  # 1 if a SID or an SRv6 policy handles it
    state: Pair = 0, 0
    reverse: Pair = 0, 0
    length: Pair = 0, 0xFFFF  # the IP header's own field
    source_ports: Pair = 0, 0xFFFF  # for ICMP, the type and the code
    destination_ports: Pair = 0, 0xFFFF
    priority: int = 0  # the highest wins


RANGE_FIELDS = "length", "source_ports", "destination_ports"


class Fate(Enum):
    ACCEPT = auto()
    DROP = auto()
    PUNT = auto()
    ASK = auto()  # conntrack, and then classify the packet again
    LEFT_OUT = auto()  # a punt in place of what did not fit


class Ruling(NamedTuple):
    fate: Fate
    rules: tuple[RuleId, ...] = ()  # those that it is a hit of, the deciding one last


@dataclass(frozen=True)
class Rows:
    """A table in which the first match wins."""

    rows: tuple[tuple[FirewallKey, Ruling], ...]
    nowhere: int  # the out_zone of a packet that has no way out

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(hash(row) for row in self.rows))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Is quick unless the two are equal copies. Even then it makes no long call into C."""
        if not isinstance(other, Rows) or hash(self) != hash(other):
            return False
        return self is other or (
            (self.nowhere, len(self.rows)) == (other.nowhere, len(other.rows))
            and all(mine == theirs for mine, theirs in zip(self.rows, other.rows, strict=True))
        )


class Zones(NamedTuple):
    """Links that every rule treats alike share a zone."""

    inward: int | None  # None if no rule touches what comes in on it
    outward: int
    checks_source: bool


@dataclass(frozen=True)
class Classifier:
    rows: Rows
    zones: Mapping[int, Zones]  # by link

    @property
    def checks_sources(self) -> bool:
        return any(each.checks_source for each in self.zones.values())


class Flow(NamedTuple):
    """One direction of a connection."""

    source: int
    destination: int
    protocol: int
    source_port: int
    destination_port: int


class FlowTiming(NamedTuple):
    """What conntrack does with each packet of an established flow."""

    seconds: int  # the flow's new timeout
    checksum: bool  # whether a packet with a wrong one is invalid


class AddressSide(Enum):
    SOURCE = auto()
    DESTINATION = auto()


SetTableKey = tuple[Family, AddressSide]
SetChanges = dict[SetTableKey, dict[Prefix, int]]  # the bits of the sets that hold it, or 0


class Standing(Enum):
    OFFLOADED = auto()
    PUNTED = auto()
    STATEFUL = auto()  # punted, because the target cannot ask conntrack
    LEFT_OUT = auto()
    LOCAL = auto()  # only the router's own packets meet it
    UNUSED = auto()


class RuleStatus(NamedTuple):
    rule: RuleId
    standing: Standing
    cause: str = ""
    counted: bool = True  # whether the data plane counts its hits
    has_counter: bool = False


@dataclass(frozen=True)
class FirewallReport:
    rules: tuple[RuleStatus, ...] = ()
    warnings: tuple[str, ...] = ()


class SetTables:
    """The addresses of the large sets as far as they are translated, and the changes that wait."""

    def __init__(self, tables: dict[SetTableKey, PrefixMap[int]] | None = None) -> None:
        self.tables = tables or {}
        self._queued = 0
        self._queue: deque[tuple[SetTableKey, Iterator[tuple[Prefix, int]]]] = deque()
        self._in_portions = False
        self._aged: deque[tuple[SetTableKey, dict[Prefix, int]]] = deque()  # older than the queue

    @property
    def waiting(self) -> int:
        return self._queued + sum(len(entries) for _, entries in self._aged)

    @property
    def are_torn(self) -> bool:
        """Whether the entries are part old and part new, so that no packet may meet them."""
        return self._queued > 0

    @property
    def are_ageing(self) -> bool:
        return bool(self._aged)

    def update(self, changes: Mapping[SetTableKey, Mapping[Prefix, int]], *, punting: bool) -> None:
        """With `punting`, the changes are taken in portions, while the interfaces punt."""
        self._queue += ((key, iter(entries.items())) for key, entries in changes.items())
        self._queued += sum(map(len, changes.values()))
        self._in_portions |= punting

    def age(self, changes: SetChanges) -> None:
        """For changes that come only of timeouts. It keeps the dictionaries, and empties them.

        An element is unsure for a while before it goes, so each entry is right both before and
        after its change. These are therefore taken in portions while packets meet the sets.
        """
        if self._queued:
            self.update(changes, punting=False)
        else:
            self._aged += ((key, entries) for key, entries in changes.items() if entries)

    def take(self, most: int) -> SetChanges:
        """Applies some changes, and returns the real ones."""
        left = most if self._in_portions else self._queued + 1
        taken: SetChanges = {}
        while self._queue and left:
            key, entries = self._queue[0]
            some = list(islice(entries, left))
            self._apply(key, some, taken)
            for overtaken in (aged for own, aged in self._aged if own == key):
                for each, _ in some:
                    overtaken.pop(each, None)
            self._queued, left = self._queued - len(some), left - len(some)
            most -= len(some)
            if left:
                self._queue.popleft()
        if not self._queued:
            self._queue.clear()  # the dictionary of a finished iterator may now be emptied
            self._in_portions = False
        while self._aged and most > 0:
            key, aged = self._aged[0]
            some = [aged.popitem() for _ in range(min(most, len(aged)))]
            self._apply(key, some, taken)
            most -= len(some)
            if not aged:
                self._aged.popleft()
        return taken

    def _apply(self, key: SetTableKey, some: list[tuple[Prefix, int]], taken: SetChanges) -> None:
        table = self.tables.setdefault(key, PrefixMap())
        news = {each: bits for each, bits in some if table.get(each, 0) != bits}
        table.update(news)
        for each in [each for each, bits in news.items() if not bits]:
            del table[each]
        taken.setdefault(key, {}).update(news)

    def mark_all_changed(self) -> None:
        later, self._queue = self._queue, deque()
        self.update(self.tables, punting=True)
        while self._aged:
            self.update(dict([self._aged.popleft()]), punting=True)
        self._queue += later
        self.tables = {}


def identity(link: Link, is_port: bool) -> Identity:
    """All that a rule or a hook can know of a link. Only what is on a port has a zone."""
    return link.name, link.altnames, link.group, link.master, link.lower, link.bond, is_port


class FirewallState:
    """The compiled ruleset. While the firewall is not mirrored, all of it is empty."""

    def __init__(self, changed: set[Topic]) -> None:
        self.classifiers: TrackedDict[Family, Classifier] = TrackedDict("classifiers", changed)
        # The rows of a ruleset that is to be written before any interface uses it.
        self.staged: TrackedDict[Family, Rows] = TrackedDict("staged_rows", changed)
        # Under (), why every interface must punt: the kernel has a ruleset that is not compiled.
        self.behind: TrackedDict[tuple[()], Fate] = TrackedDict("firewall_behind", changed)
        # The links as they were compiled. Under 0 it is not empty if any rule could mind.
        self.links: TrackedDict[int, Identity] = TrackedDict("compiled_links", changed)
        # What has Linux track connections, and so reassemble fragments.
        self.tracked: TrackedDict[Family, str] = TrackedDict("tracked", changed)
        # Set if rules ask for the route to a source, and the main table's entries can answer.
        self.source_checks: TrackedDict[Family, bool] = TrackedDict("source_checks", changed)
        # By protocol, for those whose established flows may be offloaded.
        self.timings: TrackedDict[int, FlowTiming] = TrackedDict("flow_timings", changed)
        # Under (), the names of the sets that a transit packet can meet.
        self.used_sets: TrackedDict[tuple[()], tuple[str, ...]] = TrackedDict("used_sets", changed)
        # Under (), set while the sets' entries are part old and part new.
        self.torn_sets: TrackedDict[tuple[()], bool] = TrackedDict("torn_sets", changed)
        self.sets = SetTables()
        self.report = FirewallReport()

    def become(self, other: "FirewallState") -> None:
        for name, store in vars(self).items():
            if isinstance(store, TrackedDict):
                store.become(getattr(other, name))
        self.sets = SetTables({key: each.copy() for key, each in other.sets.tables.items()})
