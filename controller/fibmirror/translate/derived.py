"""Keeps summaries of the kernel's state that many recipes read, so that each is computed once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from itertools import compress

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.store import TrackedDict
from fibmirror.kernel.table import RoutingTable
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family, Rule, RuleAction
from fibmirror.translate.nearby import Nearby
from fibmirror.translate.policy import CompiledRule
from fibmirror.translate.sources import Sources


class RuleIndex:
    """One family's rules, arranged so that an interface need not read those of the others."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.general: list[int] = []
        self.by_iif: defaultdict[str, list[int]] = defaultdict(list)
        self.first_at: dict[int, int] = {}
        # A route says only whether it is short, so each table can have only one threshold.
        self.thresholds: dict[int, int] = {}
        for position, rule in enumerate(rules):
            self.first_at.setdefault(rule.priority, position)
            if rule.iif and not rule.invert:
                self.by_iif[rule.iif].append(position)
            else:
                self.general.append(position)
            if rule.action is RuleAction.LOOKUP and rule.table and rule.suppress_length >= 0:
                self.thresholds.setdefault(rule.table, rule.suppress_length)
        self.iif_names = {rule.iif for rule in rules}
        self.named_tables = {rule.table for rule in rules}
        self.general_tables = {rules[position].table for position in self.general}
        self.has_l3mdev = any(rule.l3mdev for rule in rules)
        # For the interfaces that no rule singles out: Derived.searched, its steps and warnings.
        self.shared: tuple[frozenset[int] | None, tuple[CompiledRule, ...], set[str]] | None = None


class PrefixesByTable(TrackedDict[int, frozenset[Prefix]]):
    def refilter(
        self,
        number: int,
        table: RoutingTable,
        changed: Collection[Prefix],
        belongs: Callable[[RouteSet], bool],
    ) -> None:
        """Decides again on some of a table's prefixes, asking once for each set of routes."""
        before = self.get(number, frozenset())
        sets = table.get_all(among := table.narrowed(changed, before, belongs))
        chosen = {each for each in set(sets) if each and belongs(each)}
        if before or chosen:
            now = before.difference(among).union(compress(among, map(chosen.__contains__, sets)))
            self.put(number, now or None)


class Derived:
    def __init__(self, state: KernelState) -> None:
        self.rule_indexes: TrackedDict[Family, RuleIndex] = TrackedDict(
            "rule_indexes", state.changed
        )
        self.occupied: TrackedDict[TableKey, bool] = TrackedDict("occupied", state.changed)
        # The tables with routes among those that RuleIndex.general names.
        self.searched: TrackedDict[Family, frozenset[int]] = TrackedDict("searched", state.changed)
        self.sources = Sources(state.changed)
        self.has_sources = self.sources.in_table
        # The IPv4 prefixes that lead to this host, in each table but main and local.
        self.own_routes = PrefixesByTable("own_routes", state.changed)
        # How many routes on a link reach each prefix without a gateway. These change in place.
        self.direct: TrackedDict[tuple[int, Family], Counter[Prefix]] = TrackedDict(
            "direct", state.changed
        )

        # For a bridge that is no port itself, the members that are ports or VLANs on ports.
        self.bridge_members: TrackedDict[int, frozenset[int]] = TrackedDict(
            "bridge_members", state.changed
        )
        # Whether a member of any bridge has neigh_suppress.
        self.suppresses: TrackedDict[None, bool] = TrackedDict("suppresses", state.changed)

        # The aliases whose ids are still held by prefixes that are due to get another path.
        self.shared_aliases: TrackedDict[int, bool] = TrackedDict("shared_aliases", state.changed)

        self.nearby = Nearby(state.routes)
        self.vrfs: TrackedDict[int, int] = TrackedDict(
            "vrfs", state.changed
        )  # links by their table
        self.addressed_links: TrackedDict[Family, frozenset[int]] = TrackedDict(
            "addressed", state.changed
        )
        self.sids = PrefixesByTable("sids", state.changed)
        self.served_views: TrackedDict[TableKey, tuple[Hashable, ...]] = TrackedDict(
            "served", state.changed
        )
