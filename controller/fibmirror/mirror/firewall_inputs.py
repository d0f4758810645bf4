"""Gathers what a compilation needs of the kernel's links, rules and routes."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from fibmirror.firewall.context import Environment
from fibmirror.firewall.cubes import OWN_ADDRESSES, TRACKED_SOURCES
from fibmirror.firewall.set_tables import Routed
from fibmirror.kernel import firewall, prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.table import RouteSelector
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, Family, Rule
from fibmirror.netlink import bridges
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.firewall_tables import FIREWALL
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.translate.config import Config

# If more prefixes than this are routed out of links on which state matters, any source may be.
_MOST_TRACKED_SOURCES = 10_000
_DEFAULT_TABLE = 253


class FirewallInputs:
    """`around` and `routed` are replaced when they change, and never altered."""

    def __init__(self, state: KernelState, config: Config, sync: Synchronizer) -> None:
        self._state = state
        self._config = config
        self._sync = sync
        self._facts: object = None
        self._tracked_links: Mapping[Family, frozenset[int]] = {}
        self._selectors: dict[Family, RouteSelector] = {}
        self._links_changed = self._routes_changed = True
        self.around = self._environment()
        self.routed: dict[Family, Routed] = {}

    def notice(self, *, poll: bool) -> None:
        """Must see the state's changes before a translation consumes them."""
        state = self._state
        changed = {name for name, _ in state.changed}
        shaping = state.links.name, state.ports.name, state.rules.name, state.bridge_settings.name
        self._links_changed |= poll or not changed.isdisjoint(shaping)
        self._routes_changed |= poll or bool(self._selectors and state.nexthops.name in changed)
        self._routes_changed |= (Family.IPV6, LOCAL_TABLE) in state.routes.changed
        for key, prefixes in () if self._routes_changed else state.routes.changed.items():
            if selector := self._selectors.get(key[0]):
                sets = state.routes.table(key).sets_among(prefixes)
                routes = (route for each in sets for route in each.routes)
                self._routes_changed |= any(map(selector.selects, routes))

    def track(self, links: Mapping[Family, frozenset[int]]) -> None:
        self._routes_changed |= links != self._tracked_links
        self._tracked_links = links

    def refresh(self) -> None:
        if self._links_changed:
            new = self._environment()
            facts = identities(new), new.capacity, new.local_first, new.br_netfilter
            if facts != self._facts:
                self._facts, self.around = facts, new
        if self._routes_changed:
            self._selectors = {x: self._selector(links) for x, links in self._tracked_links.items()}
            routed: dict[Family, Routed] = {x: dict(self._routed(x)) for x in Family}
            self.routed = self.routed if routed == self.routed else routed
        self._links_changed = self._routes_changed = False

    def _environment(self) -> Environment:
        state = self._state
        return Environment(
            links=dict(state.links),
            ports=frozenset(state.ports),
            capacity={family: self._sync.capacity(FIREWALL[family]) or 1 for family in Family},
            asks_conntrack=self._config.asks_conntrack,
            checks_sources=Feature.SOURCE_LOOKUP in self._config.features,
            local_first=frozenset(x for x in Family if _tables(state, x)[:1] == [LOCAL_TABLE]),
            br_netfilter=bridges.with_netfilter(state.bridge_settings),
        )

    def _selector(self, links: frozenset[int]) -> RouteSelector:
        objects = self._state.nexthops_on(links)
        groups = self._state.nexthops.items()
        objects |= {n for n, group in groups if any(x in objects for x, _ in group.members)}
        return RouteSelector(links, objects)

    def _routed(self, family: Family) -> Iterator[tuple[str, frozenset[Prefix]]]:
        routes = self._state.routes
        if family is Family.IPV6:
            yield OWN_ADDRESSES.routed, frozenset(routes.table((family, LOCAL_TABLE)))
        if selector := self._selectors.get(family):
            via = chain.from_iterable(
                table.prefixes_via(selector)
                for (own, number), table in routes.tables.items()
                if own is family and number != LOCAL_TABLE
            )
            found = list(islice(via, _MOST_TRACKED_SOURCES + 1))
            many = len(found) > _MOST_TRACKED_SOURCES
            everything = [prefix.everything(family.size)]
            yield TRACKED_SOURCES.routed, frozenset(everything if many else found)


def identities(around: Environment) -> dict[int, firewall.Identity]:
    return {n: firewall.identity(link, n in around.ports) for n, link in around.links.items()}


def _tables(state: KernelState, family: Family) -> list[int | None]:
    """What each rule looks up, with None for one that does more. That of the VRFs is left out."""
    rules = (
        rule for rule in state.rules.get(family, ()) if rule != Rule(rule.priority, l3mdev=True)
    )
    return [x.table if x == Rule(x.priority, table=x.table) else None for x in rules]


def main_table_answers(state: KernelState, family: Family) -> bool:
    """Whether the main table's entries give what `fib saddr` finds, outside a VRF.

    That lookup obeys the rules for the router's own packets, and sees routes that have no carrier.
    """
    searched = _tables(state, family)
    if searched not in ([LOCAL_TABLE, MAIN_TABLE], [LOCAL_TABLE, MAIN_TABLE, _DEFAULT_TABLE]):
        return False
    if state.routes.table((family, _DEFAULT_TABLE)):
        return False
    shared = state.settings.get(family)
    for link in state.links.values():
        if link.up and (link.dormant or not link.carrier):
            own = state.link_settings.get((link.index, family))
            skipped = any(each and each.ignore_linkdown for each in (shared, own))
            if skipped and (link.index, family) in state.addresses:
                return False
    return True
