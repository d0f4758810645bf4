"""Drives the translation: it takes the kernel's changes, and returns changes to the tables."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from itertools import chain
from typing import cast

from fibmirror.kernel.bridges import FdbKey
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.stacks import Stacks
from fibmirror.kernel.state import ALL_NEIGHBOURS, KernelState
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, Family
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Pool
from fibmirror.pipeline.features import Feature
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps
from fibmirror.translate import firewall, succession
from fibmirror.translate.bridging import Station
from fibmirror.translate.choice import Choice
from fibmirror.translate.config import Config
from fibmirror.translate.derived import RuleIndex
from fibmirror.translate.graph import Graph, Node, Recipe
from fibmirror.translate.hosts import Hosts, NeighbourKey
from fibmirror.translate.ids import Ids
from fibmirror.translate.interfaces import Interface
from fibmirror.translate.nexthops import Path
from fibmirror.translate.overlay import FailureOverlay
from fibmirror.translate.redirects import DirectRoutes, OnLinkSources
from fibmirror.translate.routes import RouteTable
from fibmirror.translate.screens import Martians, OwnAddress, is_own
from fibmirror.translate.source_routes import SourceRoutes
from fibmirror.translate.srv6.index import Index
from fibmirror.translate.steering import NexthopObject
from fibmirror.translate.urgent import UrgentWork

_ALL = 1 << 62
# `verify` translates in a thread, and no other can run during one call into C.
_AT_ONCE = 2500
# So many prefixes that need no write count as one.
_IDLE_BARGAIN = 5
# A host costs as much to write as many routes.
_ROUTES_FOR_A_HOST, _LEAST_HOSTS = 25, 50
_HOSTS_IN_A_DRAFT = 256
_LEAST_SET_ENTRIES = 1000
_NODES_AT_ONCE = 32

Inheritance = dict[TableKey, tuple[Mapping[Node, Choice], Mapping[Prefix, Node]]]


class Translator:
    """Consumes a state's record of changes, so there can be only one for each state."""

    def __init__(self, state: KernelState, config: Config, ids: Ids | None = None) -> None:
        self.state = state
        self.overlay = FailureOverlay(state)
        self.routes_translated = 0
        self._renumbered = False
        self._begin(config, ids or Ids())

    def _begin(self, config: Config, ids: Ids) -> None:
        self.graph = Graph(self.state, config, ids, self.overlay)
        self.tables: dict[TableKey, RouteTable] = {}
        self._roots: dict[Recipe, Node] = {}
        self._urgent = UrgentWork(self.graph)
        self.hosts = Hosts(self.graph)
        self.rows = firewall.LargeFirewalls(self.graph)
        self._srv6 = Index(self.graph)
        self._direct = DirectRoutes(self.graph)
        self._busy: set[RouteTable] = set()
        self._unshared: list[int] = []  # the aliases that the last other prefixes have just left
        self._source_routes = SourceRoutes(self.graph, self.tables)
        self._set_root(Martians(), True)
        self._set_root(firewall.Conntrack(), True)

    @property
    def behind(self) -> bool:
        """Whether some changed routes, hosts, rules or sets have not been translated yet."""
        return self.forwarding_behind or self.rows.behind

    @property
    def forwarding_behind(self) -> bool:
        """The same, less the rows of rulesets that no packet can meet."""
        waiting = self._busy or self.hosts.backlog or self.state.firewall.sets.waiting
        return bool(waiting or self._unshared)

    @property
    def routes_behind(self) -> bool:
        """A host that is missing only punts, so the order of writes need not allow for those."""
        return bool(self._busy)

    @property
    def objects_behind(self) -> bool:
        """Whether some routes do not yet follow a change to a link, a setting or a nexthop."""
        return any(table.has_old_actions for table in self._busy)

    @property
    def has_routes(self) -> bool:
        """Whether the next update has any to translate."""
        return bool(self._busy or self.state.routes.changed)

    def queue_hosts(self) -> None:
        """Moves into the backlog the changed neighbours that no recipe reads.

        Events may gather for long before an update, and much else scans their record.
        """
        name, changed, readers = self.state.neighbours.name, self.state.changed, self.graph.readers
        unread = [topic for topic in changed if topic[0] == name and topic not in readers]
        changed.difference_update(unread)
        self.hosts.note(cast(NeighbourKey, key) for _, key in unread)

    @property
    def must_renumber(self) -> bool:
        if self.graph.ids.exhausted() is None:
            return False
        aliases = sum(bool(path.alias) for path, _ in self.graph.instances(Path))
        return self.graph.ids.would_fit_renumbered({Pool.NEXTHOP: aliases})

    def take_renumbered(self) -> bool:
        """Whether ids have changed their meanings since this was last asked."""
        renumbered, self._renumbered = self._renumbered, False
        return renumbered

    @property
    def is_failing_over(self) -> bool:
        """Whether `fail_over` has more to give."""
        return self._urgent.unfinished

    @property
    def stopped_hops(self) -> bool:
        """Whether the last `fail_over` dealt with the failed hops themselves."""
        return self._urgent.stopped_hops

    def prepare_failover(self) -> Steps[None]:
        """Does in steps the part of `fail_over` that grows with the number of changes."""
        return self._urgent.gather_news()

    def fail_over(self) -> Changes:
        """The most urgent changes to hops, in a time that no route or nexthop adds to.

        It consumes nothing, so `update` must follow.
        """
        pacing.at_once(self.overlay.refresh())
        self._urgent.step(lambda stale: pacing.at_once(self._keep_ids(stale)))
        return self._take_changes()

    def _stale_nodes(self) -> Steps[set[Node]]:
        return self._urgent.finish(chain(self.state.changed, self.overlay.changed))

    def _take_changes(self) -> Changes:
        changes, self.graph.changes = self.graph.changes, defaultdict(dict)
        return changes

    def update(self, limit: int = _ALL, *, draft: bool = False) -> Changes:
        """Translates up to `limit` routes, some hosts, and every other change.

        A `draft`, which only serves an adoption, leaves out most hosts for good.
        """
        return pacing.at_once(self.update_in_steps(limit, draft=draft))

    def update_in_steps(self, limit: int, *, draft: bool = False) -> Steps[Changes]:
        """As `update`. There is more than one step only if very many recipes have changed."""
        self.state.is_being_translated = True
        try:
            return (yield from self._update(limit, draft))
        finally:
            self.state.is_being_translated = False

    def _update(self, limit: int, draft: bool) -> Steps[Changes]:
        self.state.routes.catch_up()
        yield from self.overlay.refresh()
        if self.must_renumber:
            self._renumber()
        graph = self.graph
        graph.ids.recycle()
        while self._unshared:
            graph.derived.shared_aliases.put(self._unshared.pop(), None)
        yield from self._direct.note_objects()
        for key, prefixes in self.state.routes.changed.items():
            self._note_routes(key, prefixes)
            yield from self._direct.note_routes(key, prefixes)
        self.state.routes.consume_changes()
        self._note_all_neighbours()
        most_hosts = max(limit // _ROUTES_FOR_A_HOST, _LEAST_HOSTS)
        if self._must_wait_for_hosts(most_hosts):
            limit = 0
        # Each of these scans all that has changed.
        for note in (self._note_rules, self._note_bridges, self._note_srv6):
            note()
            if len(self.state.changed) > _AT_ONCE:
                yield
        yield from self._srv6.sort_tables()
        firewall.take_set_changes(graph, max(limit, _LEAST_SET_ENTRIES))
        yield from self.rows.advance()
        stale = yield from self._stale_nodes()
        # While routes wait, nexthops are written first. A new path would then carry packets before
        # the screens and the longer prefixes that come with it are there.
        yield from self._keep_ids(stale, sum(len(table.backlog) for table in self._busy) <= limit)
        yield from self._refresh(stale)
        self._srv6.serve()
        yield from self._refresh((yield from self._stale_nodes()))
        if draft and len(self.hosts) > _HOSTS_IN_A_DRAFT:
            self.hosts.backlog.clear()
        self.hosts.advance(most_hosts)

        # A VRF must be closed before main gains a route that it could fall through to.
        for table in sorted(self._busy, key=lambda each: each.key[1] == MAIN_TABLE):
            while limit and table.backlog:
                self.state.routes.sweep(table.key, min(limit, _AT_ONCE))
                taken = table.advance(min(limit, _AT_ONCE))
                # After a failover a whole table may pass without one change.
                limit -= taken if graph.changes[table.section] else -(-taken // _IDLE_BARGAIN)
                self.routes_translated += taken
            if not table.backlog:
                self._busy.remove(table)
                table.end_backlog()
                if not table.nodes:
                    self.tables.pop(table.key).close()
        for node in (yield from graph.collect(keeping_ids=self.hosts)):
            self.hosts.take_over(node.recipe)
            if holder := self._table_of(node):
                holder.forget(node, cast(Choice, node.recipe))
        self._unshared = [] if self._busy else list(graph.derived.shared_aliases)
        self._source_routes.follow()
        graph.derived.nearby.prune(graph.readers.__contains__)
        return self._take_changes()

    def _keep_ids(self, stale: set[Node], may_redirect: bool = False) -> Steps[None]:
        retired = yield from succession.keep_ids(self.graph, stale, may_redirect=may_redirect)
        for node, before in retired:
            if holder := self._table_of(node):
                holder.forget(node, before)
                holder.note_successor(node)

    def _refresh(self, stale: set[Node]) -> Steps[None]:
        topics = list(self.state.changed)
        self.overlay.changed.clear()
        self.state.changed.clear()
        changed: dict[Node, list[Node]] = {}

        def rebuild(node: Node) -> None:
            references = node.built.references
            if self.graph.rebuild((node,)):
                changed[node] = references

        yield from pacing.for_each(stale, rebuild, _NODES_AT_ONCE)
        self._revalue(changed)
        yield from pacing.for_each(topics, lambda each: self._note_root(*each), _NODES_AT_ONCE)

    def discard(self) -> None:
        """For a thread. Freeing all its hosts at once would keep the interpreter's lock."""
        self.hosts.discard()
        self.graph.ids.discard()

    def entries(self, like: Entries | None = None) -> Entries:
        """All that the tables should hold, as far as it has been translated.

        To save memory, it may share the sections of `like` that are equal.
        """
        found = self.graph.entries()
        self.hosts.add_entries(found, like or {})
        for table in self.tables.values():
            found[table.section] = cast(dict[Key, Action], table.entries())
        return found | self._source_routes.entries() | firewall.set_entries(self.state)

    def inheritance(self) -> Inheritance:
        """What a second translation needs, beside the ids, to give the same entries."""
        return {
            key: ({n: cast(Choice, n.recipe) for n in table.inherited if n}, table.nodes)
            for key, table in self.tables.items()
            if table.inherited
        }

    def inherit(self, inheritance: Inheritance) -> None:
        """Must come before the first update. Its result is then right only in `entries`."""
        self.update(0)
        for key in inheritance.keys() & self.tables.keys():
            self.tables[key].inherit(*inheritance[key])

    def _renumber(self) -> None:
        """Starts again from nothing. Every interface must punt until all is written again."""
        self._renumbered = True
        old = self.entries()
        self._begin(self.graph.config, Ids())
        for section, entries in old.items():
            changes = self.graph.changes[section]
            changes.update(dict.fromkeys(entries.keys() - changes.keys()))
        self.state.mark_all_changed()

    def _note_routes(self, key: TableKey, prefixes: Collection[Prefix]) -> None:
        if key not in self.tables:
            self.tables[key] = RouteTable(self.graph, key)
            self._set_threshold(self.tables[key])
        self.tables[key].backlog.extend(prefixes)
        self._busy.add(self.tables[key])
        derived = self.graph.derived
        kernel = self.state.routes.table(key)
        derived.occupied.put(key, bool(kernel) or None)
        self.state.changed.update(derived.nearby.note(key, prefixes))
        self._srv6.note_routes(key, prefixes)
        family, number = key
        if family is Family.IPV4:
            if number not in (MAIN_TABLE, LOCAL_TABLE):
                derived.own_routes.refilter(number, kernel, prefixes, is_own)
            return
        derived.sources.note(number, kernel, prefixes)

    def _note_all_neighbours(self) -> None:
        changed, neighbours = self.state.changed, self.state.neighbours
        if ALL_NEIGHBOURS in changed:
            changed.update(topic for topic in self.graph.readers if topic[0] == neighbours.name)
            self.hosts.note(neighbours)

    def _must_wait_for_hosts(self, most_hosts: int) -> bool:
        direct = self.graph.derived.direct
        places = [key for name, key in self.state.changed if name == direct.name and key in direct]
        if places:
            self.queue_hosts()
        for place in places:
            self.hosts.note_direct_route(*cast(tuple[int, Family], place))
        return self.hosts.before_routes > most_hosts

    def _note_rules(self) -> None:
        derived, changed = self.graph.derived, self.state.changed
        for family in Family:
            if (self.state.rules.name, family) in changed:
                derived.rule_indexes.put(family, RuleIndex(self.state.rules.get(family, ())))
                for table in self.tables.values():
                    self._set_threshold(table)
        if any(name in (self.state.rules.name, derived.occupied.name) for name, _ in changed):
            for family, index in derived.rule_indexes.items():
                searched = (n for n in index.general_tables if (family, n) in derived.occupied)
                derived.searched.put(family, frozenset(searched))

    def _note_srv6(self) -> None:
        self._srv6.note(list(self.state.changed))

    def _note_bridges(self) -> None:
        state, members = self.state, self.graph.derived.bridge_members
        shaping = state.links.name, state.ports.name, state.bridge_settings.name
        if (state.bridge_settings or members) and any(x in shaping for x, _ in state.changed):
            found = Stacks(state.links, state.ports).bridges.items()
            members.become({n: frozenset(stack[0].index for stack in each) for n, each in found})
        if any(name == state.member_settings.name for name, _ in state.changed):
            suppresses = any(each.suppresses for each in state.member_settings.values())
            self.graph.derived.suppresses.put(None, suppresses or None)

    def _set_threshold(self, table: RouteTable) -> None:
        family, number = table.key
        index = self.graph.derived.rule_indexes.get(family)
        table.set_threshold(index.thresholds.get(number, -1) if index else -1)
        if table.backlog:
            self._busy.add(table)

    def _note_root(self, name: str, subject: Hashable) -> None:
        if name == self.state.links.name:
            index = cast(int, subject)
            self._set_root(Interface(index), index in self.state.links)
        elif name == self.graph.derived.direct.name:
            place = cast(tuple[int, Family], subject)
            self._set_root(OnLinkSources(*place), place in self.graph.derived.direct)
        elif name == self.state.own_addresses.name:
            key = cast(tuple[int, bytes], subject)
            if Family.of(key[1]) is Family.IPV4:
                self._set_root(OwnAddress(*key), key in self.state.own_addresses)
        elif name == self.state.neighbours.name:
            self.hosts.note((cast(NeighbourKey, subject),))
        elif name == self.state.fdb.name and Feature.BRIDGES in self.graph.config.features:
            station = cast(FdbKey, subject)
            self._set_root(Station(station), station in self.state.fdb)
        elif name == self.state.nexthops.name and self.graph.config.has_steering:
            number = cast(int, subject)
            self._set_root(NexthopObject(number), number in self.state.nexthops)

    def _set_root(self, recipe: Recipe, wanted: bool) -> None:
        if wanted and recipe not in self._roots:
            self._roots[recipe] = self.graph.hold(recipe)
        elif not wanted and recipe in self._roots:
            self.graph.release(self._roots.pop(recipe))

    def _table_of(self, node: Node) -> RouteTable | None:
        if isinstance(node.recipe, Choice):
            return self.tables.get((node.recipe.family, node.recipe.table))
        return None

    def _revalue(self, changed: Mapping[Node, list[Node]]) -> None:
        self.hosts.revalue(changed)
        by_table: defaultdict[RouteTable, dict[Node, list[Node]]] = defaultdict(dict)
        for node, references in changed.items():
            if table := self._table_of(node):
                by_table[table][node] = references
        for table, nodes in by_table.items():
            table.revalue(nodes)
            self._busy.add(table)
