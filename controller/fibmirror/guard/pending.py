"""Tracks the changes that the controller has yet to apply, and what they close. It does no I/O.

Times are those of the monotonic clock, which the guard and the controller share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

# No interface has this id.
EVERYTHING = 0
# Half of the 50 ms that are promised. The rest is for waking up, and for a switch's write.
GRACE = 0.025
_MOST_CHANGES = 100_000


class ChangeKind(str, Enum):
    """The controller reports each by itself, since routes can lag far behind the others."""

    FILTERS = "filters"
    OBJECTS = "objects"  # links, rules, sysctls and nexthops
    ROUTES = "routes"


class KernelChange(NamedTuple):
    stage: ChangeKind
    cause: str
    link: int = 0
    table: int = 0
    restrictive: bool = True
    nftables_set: str = ""
    closes: bool = True  # if not, it only has the controller report


class Coverage(NamedTuple):
    """What the data plane depends on. A change to any other link, table or set closes nothing."""

    interfaces: Mapping[int, Sequence[int]]  # their ids, by each link that they depend on
    tables: Sequence[int]
    nftables_sets: Sequence[str] = ()


@dataclass
class _Span:
    first: float  # the earliest at which one that is not applied can have happened
    last: float


class Pending:
    def __init__(self, stale_after: float) -> None:
        self.coverage: Coverage | None = None  # while it is unknown, any change closes everything
        self.expiry = 0.0  # when an element of an nftables set times out, which sends no event
        self._stale_after = stale_after
        self._spans: dict[KernelChange, _Span] = {}
        self._applied: dict[ChangeKind, float] = {}

    @property
    def stages(self) -> set[ChangeKind]:
        return {change.stage for change in self._spans}

    @property
    def restrictive(self) -> bool:
        return any(change.restrictive for change in self._spans)

    def note(self, change: KernelChange, earliest: float, latest: float) -> None:
        if len(self._spans) >= _MOST_CHANGES:
            change = change._replace(link=0, table=0, nftables_set="")
        if not change.restrictive:
            # A slow poll dates it from long ago, but if it is that old, it has been applied.
            earliest = max(earliest, self._applied.get(change.stage, 0))
        self._spans.setdefault(change, _Span(earliest, latest)).last = latest

    def applied(self, stage: ChangeKind, until: float) -> None:
        self._applied[stage] = max(until, self._applied.get(stage, 0))
        for change, span in list(self._spans.items()):
            if change.stage is stage:
                span.first = max(span.first, until)
                if until >= span.last:
                    del self._spans[change]

    def closed(self, now: float) -> dict[int, str]:
        """The interfaces that must punt, each with a cause."""
        expired = {EVERYTHING: "a timeout in a set"} if 0 < self.expiry <= now else {}
        return expired | {
            interface: change.cause
            for change in self._spans
            if self._due(change) <= now
            for interface in self._affected(change)
        }

    def next_due(self, now: float) -> float:
        dues = self.expiry, *map(self._due, self._spans)
        return min((due for due in dues if due > now), default=float("inf"))

    def _due(self, change: KernelChange) -> float:
        delay = min(GRACE, self._stale_after) if change.restrictive else self._stale_after
        return self._spans[change].first + delay if change.closes else float("inf")

    def _affected(self, change: KernelChange) -> Sequence[int]:
        if self.coverage and change.link:
            return self.coverage.interfaces.get(change.link, ())
        if self.coverage and change.table and change.table not in self.coverage.tables:
            return ()
        if self.coverage and change.nftables_set not in ("", *self.coverage.nftables_sets):
            return ()
        return (EVERYTHING,)
