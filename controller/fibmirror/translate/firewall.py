"""Translates the compiled ruleset into entries, and gives each interface its part in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import cast

from fibmirror.kernel.firewall import UNSURE, Fate, Rows, Ruling, identity
from fibmirror.kernel.nftables import RuleId
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Family, Link
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    MAX_TRACKED_SECONDS,
    Action,
    InSets,
    Intercept,
    InZone,
    Permit,
    Routed,
    Stop,
    Track,
)
from fibmirror.pipeline.declaration import Entries, Key, Pool
from fibmirror.pipeline.firewall_tables import CONNTRACK, FIREWALL, SETS, ZONES
from fibmirror.pipeline.reasons import Reason
from fibmirror.process.pacing import Steps
from fibmirror.translate.graph import Build, Graph, Node, Recipe

_REASONS = {
    Fate.DROP: Reason.FILTERED,
    Fate.PUNT: Reason.FIREWALL,
    Fate.ASK: Reason.CONNTRACK,
    Fate.LEFT_OUT: Reason.TABLE_FULL,
}
_TRACKED_PROTOCOLS = 6, 17
ROWS_IN_A_ROUND = 64


@dataclass(frozen=True)
class Hits(Recipe):
    """Counts the packets that are a hit of exactly these rules."""

    pool = Pool.HITS
    rules: tuple[RuleId, ...]


@dataclass(frozen=True)
class Firewall(Recipe):
    pool = Pool.FIREWALL
    family: Family
    rows: Rows

    def build(self, build: Build) -> None:
        build.put(ZONES, build.id, tables.id_key(0), InZone(self.rows.nowhere))
        if not is_large(self.rows):
            self.put_rows(build, build.id, 0)

    def put_rows(self, build: Build, number: int, start: int) -> None:
        actions: dict[Ruling, Action] = {}
        for key, outcome in self.rows.rows[start : start + ROWS_IN_A_ROUND]:
            if outcome not in actions:
                hits = build.refer(Hits(outcome.rules)) if outcome.rules else 0
                reason = _REASONS.get(outcome.fate)
                actions[outcome] = Intercept(reason, hits) if reason else Permit(hits)
            build.put(FIREWALL[self.family], number, key, actions[outcome])


def is_large(rows: Rows) -> bool:
    return len(rows.rows) > ROWS_IN_A_ROUND


@dataclass(frozen=True)
class RowPortion(Recipe):
    firewall: Firewall
    start: int

    def build(self, build: Build) -> None:
        self.firewall.put_rows(build, build.refer(self.firewall), self.start)


class LargeFirewalls:
    """Adds and removes the rows that no packet can meet, a portion in each update.

    A firewall that is in use always has all its rows. It loses none in the update that takes the
    interfaces off it, since that update's changes may be written in any order.
    """

    def __init__(self, graph: Graph) -> None:
        self.behind = False
        self._graph = graph
        self._portions: dict[Firewall, list[Node]] = {}
        self._in_use: set[Firewall] = set()

    def advance(self) -> Steps[None]:
        state, were_in_use = self._graph.state.firewall, self._in_use
        if not (state.classifiers or state.staged or self._portions or self.behind):
            return
        self._in_use = _large((family, each.rows) for family, each in state.classifiers.items())
        for each in self._in_use:
            while self._lacks_rows(each):
                self._add_portion(each)
                yield
        staged = _large(state.staged.items())
        # The old rows go first, since the new ones may need their room.
        if unwanted := self._portions.keys() - self._in_use - staged:
            if unused := next(iter(unwanted - were_in_use), None):
                self._remove_portion(unused)
        elif unfinished := next(filter(self._lacks_rows, staged), None):
            self._add_portion(unfinished)
        self.behind = bool(unwanted) or any(map(self._lacks_rows, staged))

    def _lacks_rows(self, firewall: Firewall) -> bool:
        return len(self._portions.get(firewall, ())) * ROWS_IN_A_ROUND < len(firewall.rows.rows)

    def _add_portion(self, firewall: Firewall) -> None:
        held = self._portions.setdefault(firewall, [])
        held.append(self._graph.hold(RowPortion(firewall, len(held) * ROWS_IN_A_ROUND)))

    def _remove_portion(self, firewall: Firewall) -> None:
        self._graph.release(self._portions[firewall].pop())
        if not self._portions[firewall]:
            del self._portions[firewall]


def _large(firewalls: Iterable[tuple[Family, Rows]]) -> set[Firewall]:
    return {Firewall(family, rows) for family, rows in firewalls if is_large(rows)}


@dataclass(frozen=True)
class Conntrack(Recipe):
    def build(self, build: Build) -> None:
        for protocol in _TRACKED_PROTOCOLS:
            if timing := build.read(build.state.firewall.timings, protocol):
                track = Track(min(timing.seconds, MAX_TRACKED_SECONDS), timing.checksum)
                build.put(CONNTRACK, 0, tables.id_key(protocol), track)


def knows(build: Build, links: Iterable[Link]) -> bool:
    """Whether the ruleset has been compiled for these links as they are now."""
    compiled = build.state.firewall.links
    if build.read(compiled, 0) is None:
        return True
    ports = build.state.ports
    return all(
        build.read(compiled, x.index) == identity(x, build.read(ports, x.index) is not None)
        for x in links
    )


def admit(build: Build, routed: Routed, family: Family, link: int) -> Action:
    state = build.state.firewall
    classifier = build.read(state.classifiers, family)
    zones = classifier.zones.get(link) if classifier else None
    if classifier and zones and zones.inward is not None:
        number = build.refer(Firewall(family, classifier.rows))
        checks = zones.checks_source and not routed.vrf and build.read(state.source_checks, family)
        routed = replace(routed, firewall=number, zone=zones.inward, checks_source=bool(checks))
    behind = build.read(state.behind, ()) or (routed.firewall and build.read(state.torn_sets, ()))
    return Stop(Reason.FIREWALL if behind is Fate.PUNT else Reason.SYNCING) if behind else routed


def place_in_zone(build: Build, link: int) -> None:
    """For the build of an interface's id."""
    for family in Family:
        classifier = build.read(build.state.firewall.classifiers, family)
        if classifier and link in classifier.zones and build.id < Pool.INTERFACE.size:
            number = build.refer(Firewall(family, classifier.rows))
            zone = InZone(classifier.zones[link].outward)
            build.put(ZONES, number, tables.id_key(build.id), zone)


@lru_cache(maxsize=1024)
def _in_sets(bits: int) -> Action:
    return Stop(Reason.FIREWALL) if bits == UNSURE else InSets(bits)


def take_set_changes(graph: Graph, most: int) -> None:
    """A set may have a million prefixes, so like routes they have no recipes."""
    state = graph.state.firewall
    for key, entries in state.sets.take(most).items():
        changes = graph.changes[SETS[key], 0]
        changes.update((each, _in_sets(bits) if bits else None) for each, bits in entries.items())
    state.torn_sets.put((), state.sets.are_torn or None)


def set_entries(state: KernelState) -> Entries:
    def actions(some: dict[Prefix, int]) -> dict[Prefix, Action]:
        return {each: _in_sets(bits) for each, bits in some.items()}

    return {
        (SETS[key], 0): cast(dict[Key, Action], table.derive(actions))
        for key, table in state.firewall.sets.tables.items()
        if table
    }
