"""Traces a packet through the screens, the rules and the route tables."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Order, Search, Stop, UseNexthop, UseSubtree
from fibmirror.pipeline.declaration import EntriesView, Key, RuleKey, Table


@dataclass(frozen=True)
class TracedPacket:
    """It is well formed and has TTL to spare."""

    destination: bytes
    source: bytes = b""  # if empty, it matches only what any source would
    tos: int = 0
    protocol: int = 0
    source_port: int = 0
    destination_port: int = 0
    size: int = 0
    segments: tuple[bytes, ...] = ()  # those still to be visited after `destination`
    inner: "TracedPacket | None" = None

    @property
    def family(self) -> Family:
        return Family.of(self.destination)


class Stage(Enum):
    INTERFACE = auto()
    STATION = auto()
    SID = auto()
    SCREEN = auto()
    RULE = auto()
    TABLE = auto()
    POLICY = auto()
    GROUP = auto()
    HOP = auto()
    RP_FILTER = auto()
    FIREWALL = auto()
    ESTABLISHED = auto()  # what the firewall does once conntrack knows the flow
    REWRITE = auto()


class Step(NamedTuple):
    stage: Stage
    action: Action | None  # None for a miss
    key: Key = ()
    scope: int = 0


@dataclass
class Searcher:
    entries: EntriesView
    steps: list[Step] = field(default_factory=list)
    table: int = 0
    route: Prefix = b""

    def only(self, table: Table, scope: int, key: Key = ()) -> Action | None:
        return self.entries.get((table, scope), {}).get(key)

    def longest(self, table: Table, scope: int, address: bytes) -> tuple[Prefix, Action | None]:
        section = self.entries.get((table, scope), {})
        around = prefix.enclosing(_as_prefix(address, table.address_bytes))
        return next(((each, section[each]) for each in around if each in section), (b"", None))

    def screen(self, packet: TracedPacket, vrf: int) -> Action | None:
        screens = [
            (tables.DESTINATION_SCREEN[packet.family], 0, packet.destination),
            (tables.SOURCE_SCREEN[packet.family], 0, packet.source),
        ]
        if packet.family is Family.IPV4:
            screens.append((tables.VRF_SCREEN, vrf, packet.source))
        for table, scope, address in screens:
            key, stop = self.longest(table, scope, address)
            if stop:
                self.steps.append(Step(Stage.SCREEN, stop, key))
                return stop
        return None

    def find(self, packet: TracedPacket, default: Search, rule_set: int) -> Action:
        search = self._rule(packet, default, rule_set)
        main = search.main_table, tables.MAIN_ROUTES, tables.MAIN_SOURCES
        other = search.other_table, tables.OTHER_ROUTES, tables.OTHER_SOURCES
        turns = [(main, Order.MAIN_SKIP in search.order), (other, Order.OTHER_SKIP in search.order)]
        if Order.MAIN_FIRST not in search.order:
            turns.reverse()
        lasts = (main, Order.MAIN_LAST), (other, Order.OTHER_LAST)
        turns += [(each, False) for each, last in lasts if last in search.order]
        for (scope, routes, sources), skip_short in turns:
            if not scope:
                continue
            route, found = self.longest(routes[packet.family], scope, packet.destination)
            if isinstance(found, UseSubtree):
                found = self.longest(sources, found.subtree, packet.source)[1]
            if isinstance(found, UseNexthop) and skip_short and found.is_short:
                found = None
            self.steps.append(Step(Stage.TABLE, found, route, scope))
            if isinstance(found, UseNexthop | Stop):
                self.table, self.route = scope, route
                return found
        return Stop(search.fallback)

    def _rule(self, packet: TracedPacket, default: Search, rule_set: int) -> Search:
        matching = {
            key: action
            for key, action in self.entries.get((tables.RULES[packet.family], rule_set), {}).items()
            if isinstance(key, RuleKey) and isinstance(action, Search) and _matches(key, packet)
        }
        best = max(matching, key=lambda key: key.priority, default=None)
        search = matching[best] if best else default
        self.steps.append(Step(Stage.RULE, search, best or ()))
        return search


def _as_prefix(address: bytes, size: int) -> Prefix:
    return prefix.host(address) if address else prefix.everything(size)


def _matches(key: RuleKey, packet: TracedPacket) -> bool:
    return (
        prefix.covers(key.source, _as_prefix(packet.source, packet.family.size))
        and prefix.covers(key.destination, prefix.host(packet.destination))
        and packet.tos & key.tos[1] == key.tos[0]
        and packet.protocol & key.protocol[1] == key.protocol[0]
        and key.source_ports[0] <= packet.source_port <= key.source_ports[1]
        and key.destination_ports[0] <= packet.destination_port <= key.destination_ports[1]
    )
