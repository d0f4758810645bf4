"""Compiles a ruleset for both families, and keeps its sets up to date between compilations."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from fibmirror.firewall import hooks, nat, rows, shadows, standing, tracking, tunnels
from fibmirror.firewall.context import Context, Environment, Seen
from fibmirror.firewall.cubes import ADDRESSES, Cube, Field
from fibmirror.firewall.hooks import Crossing, PathLeg
from fibmirror.firewall.rows import RowMaker, Zoning
from fibmirror.firewall.set_tables import Routed, SetTable
from fibmirror.firewall.steps import Effect, RuleStep, StepResolver
from fibmirror.firewall.walk import Ending, Walk
from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import (
    AddressSide,
    Classifier,
    Fate,
    FirewallReport,
    Flow,
    Rows,
    Ruling,
    SetChanges,
    State,
    Zones,
)
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import Name, Ruleset
from fibmirror.kernel.values import Family

# The steps that one walk may take.
_BUDGET, _BUDGET_FOR_A_RULE = 50_000, 40
_UNTOUCHED = Ruling(Fate.ACCEPT)

# Gives a family's flows that have a helper or a flowtable. The first flag adds those under NAT, and
# the second says that an earlier answer will not do.
FlowReader = Callable[[Family, bool, bool], Iterable[Flow]]


@dataclass
class Compiled:
    classifiers: dict[Family, Classifier] = field(default_factory=dict)
    report: FirewallReport = field(default_factory=FirewallReport)
    tracked: Mapping[Family, str] = field(default_factory=dict)  # as in the ruleset
    asking: set[Family] = field(default_factory=set)
    # The links whose routes make up TRACKED_SOURCES.
    tracked_links: dict[Family, frozenset[int]] = field(default_factory=dict)
    unfolded: frozenset[Name] = frozenset()  # the sets whose elements are in the rows


class Compiler:
    def __init__(self, read_flows: FlowReader) -> None:
        self._read_flows = read_flows
        self._tables = {(x, side): SetTable(x.size) for x in Family for side in AddressSide}
        self._translated: dict[Family, tuple[list[Cube], bool]] = {}  # and whether NAT is on
        self._leftovers: dict[Family, Intervals] = {}
        self._rows: dict[Family, Rows] = {}

    def compile(
        self, ruleset: Ruleset, around: Environment, routed: Mapping[Family, Routed]
    ) -> Compiled:
        resolver, made = StepResolver(ruleset, around), Compiled(tracked=dict(ruleset.tracked))
        size = sum(len(chain.rules) + 1 for chain in ruleset.chains.values())
        budget = _BUDGET + _BUDGET_FOR_A_RULE * size
        stages = {
            x: hooks.stages(ruleset, around, Context(x, Seen.LINK, Seen.NONE)) for x in Family
        }
        for family in Family:
            _stage(stages[family], PathLeg.CONNTRACK).steps = self._conntrack(
                resolver, family, budget, made
            )
        before_tunnels = tunnels.steps(tunnels.punted(resolver, stages, budget))
        unrouted = RuleStep({Field.OUT: around.nowhere}, Effect.FINISH)
        notes = standing.Notes()
        for family in Family:
            _stage(stages[family], PathLeg.TUNNEL).steps = [*before_tunnels, unrouted]
            guard: Cube = {Field.IN: around.interfaces, Field.OUT: around.ways_out}
            if not (family in made.asking and around.asks_conntrack):
                guard[Field.STATE] = intervals.of([State.UNASKED])
            walk = Walk(resolver, stages[family], budget).run(guard)
            if walk.exhausted:
                walk = Walk(resolver, stages[family], budget, counting=False).run(guard)
                notes.uncounted(family)
            reached = (
                list(shadows.reached(walk.entries, guard, family)) if around.interfaces else []
            )
            self._classify(resolver, family, reached, routed.get(family, {}), made, notes)
        made.report = notes.report(resolver, made.asking)
        made.unfolded = frozenset(resolver.unfolded)
        return made

    def follow(self, routed: Mapping[Family, Routed]) -> None:
        """For when only the elements of sets have changed, and none of them is unfolded."""
        for (family, _), table in self._tables.items():
            table.follow(routed.get(family, {}))

    def take_set_changes(self) -> SetChanges:
        return {key: x for key, table in self._tables.items() if (x := table.take_changes())}

    @property
    def set_fills(self) -> int:
        """While this stays the same, entries change only as the elements of their sets do."""
        return sum(table.fills for table in self._tables.values())

    @property
    def has_leftovers(self) -> bool:
        return any(self._leftovers.values())

    def leftovers_changed(self) -> bool:
        """Whether flows have ended whose NAT or helper had outlived its rule."""
        return any(found and self._look(x, False) != found for x, found in self._leftovers.items())

    def _look(self, family: Family, afresh: bool) -> Intervals:
        accounted, has_nat = self._translated[family]
        return nat.leftovers(self._read_flows(family, has_nat, afresh), accounted, family)

    def _under_nat(
        self, resolver: StepResolver, family: Family, budget: int, bound: list[Cube]
    ) -> list[Cube]:
        ruled, before = nat.by_rules(resolver, family, budget), self._translated.pop(family, None)
        self._leftovers.pop(family, None)
        if ruled is None and family not in resolver.ruleset.tracked:
            return []
        found = tracking.bounded([*(ruled or ()), *bound])
        self._translated[family] = now = found, ruled is not None
        if found == [{}]:
            return found
        self._leftovers[family] = ends = self._look(family, now != before)
        whole = ends == (0, 1 << 8 * family.size)
        found = [*found, *nat.among(resolver, Field.DESTINATION, ends)]
        return [{}] if whole else found and found + nat.errors(family)

    def _conntrack(
        self, resolver: StepResolver, family: Family, budget: int, made: Compiled
    ) -> list[RuleStep]:
        ruleset, around = resolver.ruleset, resolver.around
        needs, bound = tracking.Tracked([], [], ()), []
        if family in ruleset.tracked:
            at = Context(family, Seen.LINK, Seen.NONE, any_packet=True)
            guard: Cube = dict.fromkeys((Field.IN, Field.OUT), around.everywhere)
            guard[Field.STATE] = tracking.EVERY_STATE
            survey = Walk(resolver, hooks.stages(ruleset, around, at), budget, survey=True)
            needs = tracking.find(survey.run(guard), guard, family)
            bound = nat.bound(survey)
        translated = self._under_nat(resolver, family, budget, bound)
        asked = tracking.bounded([*needs.asked, *translated])
        if asked:
            made.asking.add(family)
        if needs.links and asked != [{}]:
            listed = (around.listed[each] for each in intervals.numbers(needs.links))
            made.tracked_links[family] = frozenset(link.index for link in listed)
        unasked, absent = (intervals.of([each]) for each in (State.UNASKED, State.ABSENT))
        return [
            *(RuleStep(cube, Effect.PUNT) for cube in needs.punted),
            *(RuleStep({**cube, Field.STATE: unasked}, Effect.ASK) for cube in asked),
            *(RuleStep({**cube, Field.STATE: absent}, Effect.PUNT) for cube in translated),
        ]

    def _classify(
        self,
        resolver: StepResolver,
        family: Family,
        reached: list[tuple[Ending, Cube]],
        routed: Routed,
        made: Compiled,
        notes: standing.Notes,
    ) -> None:
        around = resolver.around
        touched = intervals.union(
            {cube[Field.IN] for entry, cube in reached if entry.outcome != _UNTOUCHED}
        )
        checking = intervals.union({x[Field.IN] for y, x in reached if Field.REVERSE in y.cube})
        entries = rows.with_sets([x for x, _ in reached] if touched else [], resolver, family)
        bits = {
            each: self._tables[family, AddressSide[each.name]].choose(
                rows.wanted_sets(entries, each, family), routed
            )
            for each in ADDRESSES
        }
        if not touched:
            self._rows.pop(family, None)
            return
        inward = Zoning(Field.IN, entries, touched)
        outward = Zoning(Field.OUT, entries, around.ways_out)
        if not (family in made.asking and around.asks_conntrack):
            entries = [x._replace(cube=_stateless(x.cube)) for x in entries]
        maker = RowMaker(resolver, family, bits, {Field.IN: inward, Field.OUT: outward})
        found, fitted = maker.rows(entries, around.capacity[family])
        notes.fitted(family, entries, fitted, maker.coarsened, around.capacity[family])
        zones = {
            around.listed[place].index: Zones(
                inward.zones.get(place),
                outward.zones[place],
                intervals.contains(checking, place),
            )
            for place in intervals.numbers(around.interfaces)
        }
        nowhere = outward.zones[around.nowhere[0]]
        # The loop then finds them hashed already, and equal rows the very same.
        new = Rows(tuple(found), nowhere)
        if new != self._rows.get(family, Rows((), -1)):
            self._rows[family] = new
        made.classifiers[family] = Classifier(self._rows[family], zones)


def _stage(stages: list[Crossing], leg: PathLeg) -> Crossing:
    return next(stage for stage in stages if stage.leg is leg)


def _stateless(cube: Cube) -> Cube:
    return {tested: values for tested, values in cube.items() if tested is not Field.STATE}
