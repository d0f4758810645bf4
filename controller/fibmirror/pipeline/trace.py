"""Following an address through the installed entries, stage by stage, as a packet would go."""

from dataclasses import dataclass, field

from fibmirror import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    Action,
    Connected,
    Forward,
    Group,
    Order,
    Routed,
    Search,
    Stop,
    UseAdjacency,
    UseNexthop,
    UseSubtree,
    Via,
)
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Entries, RuleKey, Table
from fibmirror.prefix import Prefix


@dataclass
class Branch:
    share: float
    outcome: Forward | Stop
    adjacency: int = 0


@dataclass
class Trace:
    """For a packet with no DSCP, protocol or ports, that is small and has TTL to spare."""

    entries: Entries
    destination: bytes
    source: bytes  # may be empty, and then matches only what any source would
    table: int = 0
    route: Prefix = b""
    branches: list[Branch] = field(default_factory=list)

    def follow(self, admitted: Action) -> None:
        found = self._route(admitted) if isinstance(admitted, Routed) else admitted
        if not isinstance(found, UseNexthop):
            self.branches = [Branch(1, found if isinstance(found, Stop) else Stop(Reason.SYNCING))]
            return
        weights = self._members(found.nexthop)
        total = sum(weights.values())
        self.branches = [self._resolve(hop, weight / total) for hop, weight in weights.items()]

    @property
    def _family(self) -> Family:
        return Family.of(self.destination)

    def _longest(self, table: Table, scope: int, address: bytes) -> tuple[Prefix, Action | None]:
        section = self.entries.get((table, scope), {})
        start = prefix.host(address) if address else prefix.everything(table.address_bytes)
        return next(((p, section[p]) for p in prefix.enclosing(start) if p in section), (b"", None))

    def _route(self, admitted: Routed) -> Action:
        screens = [
            (tables.DESTINATION_SCREEN[self._family], 0, self.destination),
            (tables.SOURCE_SCREEN[self._family], 0, self.source),
        ]
        if self._family is Family.IPV4:
            screens.append((tables.VRF_SCREEN, admitted.vrf, self.source))
        for screen in screens:
            if stop := self._longest(*screen)[1]:
                return stop

        search = self._search(admitted)
        main = search.main_table, tables.MAIN_ROUTES, tables.MAIN_SOURCES
        other = search.other_table, tables.OTHER_ROUTES, tables.OTHER_SOURCES
        turns = [(main, Order.MAIN_SKIP in search.order), (other, Order.OTHER_SKIP in search.order)]
        if Order.MAIN_FIRST not in search.order:
            turns.reverse()
        lasts = (main, Order.MAIN_LAST), (other, Order.OTHER_LAST)
        turns += [(each, False) for each, last in lasts if last in search.order]
        for (scope, routes, sources), skip_short in turns:
            route, found = self._longest(routes[self._family], scope, self.destination)
            if isinstance(found, UseSubtree):
                found = self._longest(sources, found.subtree, self.source)[1]
            usable = isinstance(found, UseNexthop) and not (skip_short and found.is_short)
            if found and (usable or isinstance(found, Stop)):
                self.table, self.route = scope, route
                return found
        return Stop(search.fallback)

    def _search(self, admitted: Routed) -> Search:
        rules = self.entries.get((tables.RULES[self._family], admitted.rule_set), {})
        source = prefix.host(self.source) if self.source else prefix.everything(self._family.size)
        matching = [
            (key.priority, action)
            for key, action in rules.items()
            if isinstance(key, RuleKey)
            and isinstance(action, Search)
            and prefix.covers(key.source, source)
            and prefix.covers(key.destination, prefix.host(self.destination))
            and not (key.tos[0] or key.protocol[0])
            and not (key.source_ports[0] or key.destination_ports[0])
        ]
        return max(matching, key=lambda match: match[0])[1] if matching else admitted

    def _members(self, nexthop: int) -> dict[Action, int]:
        group = self.entries.get((tables.NEXTHOPS, nexthop), {}).get(())
        if isinstance(group, Group):
            return dict(group.members)
        weights: dict[Action, int] = {}
        for span, hop in self.entries.get((tables.BUCKETS, nexthop), {}).items():
            assert isinstance(span, bytes)
            weights[hop] = weights.get(hop, 0) + (1 << 8 * tables.HASH_BYTES - span[-1])
        return weights or {Stop(Reason.SYNCING): 1}

    def _resolve(self, hop: Action, share: float) -> Branch:
        if isinstance(hop, Connected):
            neighbours = tables.NEIGHBOURS[self._family]
            found = self._longest(neighbours, hop.interface, self.destination)[1]
            hop = found or Stop(Reason.UNRESOLVED)
        if isinstance(hop, Stop):
            return Branch(share, hop)
        assert isinstance(hop, Via | UseAdjacency)
        found = self.entries.get((tables.ADJACENCIES, hop.adjacency), {}).get(())
        outcome = found if isinstance(found, Forward | Stop) else Stop(Reason.SYNCING)
        return Branch(share, outcome, hop.adjacency)
