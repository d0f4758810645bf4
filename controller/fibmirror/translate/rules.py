"""Specialises the kernel's rules for one incoming interface."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from fibmirror.kernel import prefix
from fibmirror.kernel.values import ANY_PORT, LOCAL_TABLE, MAIN_TABLE, Family, Rule, RuleAction
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Order, Search
from fibmirror.pipeline.declaration import Pool, RuleKey
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import policy
from fibmirror.translate.derived import RuleIndex
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.placement import Placement, TableId
from fibmirror.translate.policy import CompiledRule, Jump, SearchPlan, TableLookup

_REJECTS = {
    RuleAction.BLACKHOLE: Reason.BLACKHOLE,
    RuleAction.UNREACHABLE: Reason.UNREACHABLE,
    RuleAction.PROHIBIT: Reason.PROHIBIT,
}
# Linux finds ports in these too (DCCP, ESP, AH, SCTP, UDP-Lite), and the data plane does not.
_UNPARSED_PORTS = (33, 50, 51, 132, 136)
# Linux looks past these IPv6 headers (routing, fragment, destination options) for the protocol.
_EXTENSION_HEADERS = (43, 44, 60)


@dataclass(frozen=True)
class RuleSet(Recipe):
    """Never changes. New rules make a new set, and one write moves an interface over to it."""

    pool = Pool.RULE_SET
    family: Family
    outcomes: policy.Outcomes

    def build(self, build: Build) -> None:
        for position, (match, plan) in enumerate(self.outcomes):
            key = match._replace(priority=len(self.outcomes) - position)
            build.put(tables.RULES[self.family], build.id, key, search(build, plan))


def search(build: Build, plan: SearchPlan) -> Search:
    if plan.other and Feature.OTHER_TABLES not in build.config.features:
        main_first = plan.order & (Order.MAIN_FIRST | Order.MAIN_SKIP)
        plan = SearchPlan(Order.MAIN_FIRST in plan.order, 0, main_first, Reason.LONG_CHAIN)
    return Search(
        main_table=build.refer(TableId(MAIN_TABLE)) if plan.main else 0,
        other_table=build.refer(TableId(plan.other)) if plan.other else 0,
        order=plan.order,
        fallback=plan.fallback,
    )


def everything(family: Family) -> RuleKey:
    anywhere = prefix.everything(family.size)
    return RuleKey(anywhere, anywhere, (0, 0), (0, 0), ANY_PORT, ANY_PORT)


class Specialiser:
    """Evaluates all that the interface decides, leaving steps that test only the packet."""

    def __init__(self, build: Build, at: Placement, family: Family) -> None:
        self._build = build
        self._at = at
        self._family = family
        self._index = build.read(build.derived.rule_indexes, family) or RuleIndex(())
        self._searched = build.read(build.derived.searched, family)
        self._warnings: set[str] = set()
        # In a VRF, IPv6 sees the VRF device as the ingress link, and IPv4 sees the member.
        link = at.vrf if at.vrf and family is Family.IPV6 else at.link
        self._names = {link.name, *link.altnames}
        # Whether the other of the two matches as well depends on the kernel's version.
        both = (at.vrf, at.link) if at.vrf else ()
        self._unsure = {name for each in both for name in (each.name, *each.altnames)} - self._names

    @property
    def named_by_rules(self) -> bool:
        return not self._index.iif_names.isdisjoint(self._names | self._unsure)

    def steps(self) -> tuple[CompiledRule, ...]:
        """Most interfaces have the same, which are made once however many there are."""
        index = self._index
        if self.named_by_rules or (self._at.vrf and index.has_l3mdev):
            steps, warnings = self._own_steps(), self._warnings
        else:
            if index.shared is None or index.shared[0] is not self._searched:
                index.shared = self._searched, self._own_steps(), self._warnings
            _, steps, warnings = index.shared
        self._build.warnings |= warnings
        return steps

    def _own_steps(self) -> tuple[CompiledRule, ...]:
        index = self._index
        own = (index.by_iif.get(name, ()) for name in self._names | self._unsure)
        positions = sorted(set(index.general).union(*own))
        drafts = [(position, step) for position in positions for step in self._draft(position)]
        origins = [position for position, _ in drafts]

        def linked(step: CompiledRule) -> CompiledRule:
            if not isinstance(step.effect, Jump):
                return step
            return CompiledRule(step.match, Jump(bisect_left(origins, step.effect.position)))

        return policy.Hashed(linked(step) for _, step in drafts)

    def _draft(self, position: int) -> Iterator[CompiledRule]:
        """One rule's steps. Their jumps still count in rules."""
        rule = self._index.rules[position]
        effect = self._effect(rule)
        if effect is None:
            return
        unsupported = rule.unsupported or ("iif in a VRF" if rule.iif in self._unsure else "")
        ruled_out = (
            bool(rule.oif)
            or (bool(rule.iif) and rule.iif not in self._names | self._unsure)
            or (rule.l3mdev and self._at.vrf is None)
            or bool(rule.tos[0] & ~rule.tos[1])
        )
        if not ruled_out:
            match = self._match(rule)
            for protocol in self._hidden_protocols(rule):
                hidden = (match or everything(self._family))._replace(
                    protocol=(protocol, 0xFF), source_ports=ANY_PORT, destination_ports=ANY_PORT
                )
                yield CompiledRule(hidden, Reason.UNSUPPORTED_RULE)
            if unsupported:
                yield CompiledRule(match, self._punt(rule, unsupported))
            else:
                yield CompiledRule(match, Jump(position + 1) if rule.invert else effect)
        if rule.invert:
            yield CompiledRule(None, effect)

    def _match(self, rule: Rule) -> RuleKey | None:
        anything = everything(self._family)
        match = RuleKey(
            rule.source or anything.source,
            rule.destination or anything.destination,
            rule.tos,
            (rule.protocol, 0xFF if rule.protocol else 0),
            rule.source_ports,
            rule.destination_ports,
        )
        return None if match == anything else match

    def _hidden_protocols(self, rule: Rule) -> list[int]:
        """The protocols in which Linux might find what the rule tests and the data plane not."""
        ports = rule.source_ports != ANY_PORT or rule.destination_ports != ANY_PORT
        hidden = [each for each in _UNPARSED_PORTS if ports and rule.protocol in (0, each)]
        if self._family is Family.IPV6 and (ports or rule.protocol):
            hidden += _EXTENSION_HEADERS
        return hidden

    def _effect(self, rule: Rule) -> TableLookup | Jump | Reason | None:
        """What a match does. None if the walk goes on whatever the packet."""
        if rule.action is RuleAction.NOP:
            return None
        if rule.action is RuleAction.GOTO:
            target = self._index.first_at.get(rule.goto)
            return None if target is None else Jump(target)
        if rule.action is not RuleAction.LOOKUP:
            return _REJECTS.get(rule.action) or self._punt(rule, "an unknown action")
        vrf_table = self._at.vrf.vrf_table if self._at.vrf else 0
        table = vrf_table if rule.l3mdev else rule.table
        # The screen has already punted whatever the local table holds.
        if table == LOCAL_TABLE:
            return None
        if not self._is_occupied(table):
            return None
        if rule.suppress_length < 0:
            return TableLookup(table)
        if self._index.thresholds.get(table) != rule.suppress_length:
            return self._punt(rule, "a second suppress_prefixlength for one table")
        return TableLookup(table, skip_short=True)

    def _is_occupied(self, table: int) -> bool:
        if table in self._index.general_tables:
            return table in (self._searched or ())
        return bool(self._build.read(self._build.derived.occupied, (self._family, table)))

    def _punt(self, rule: Rule, cause: str) -> Reason:
        self._warnings.add(
            f"{self._family.label} rule {rule.priority} uses {cause}, which the data plane cannot "
            "evaluate, so the packets that it could affect are punted"
        )
        return Reason.UNSUPPORTED_RULE
