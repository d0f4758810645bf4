"""Translates one routing table's prefixes into route entries. A million routes pass this loop."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, itemgetter
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, PROTOCOL_KERNEL, Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.translate import screens
from fibmirror.translate.choice import Choice, OwnRoute, Subtree
from fibmirror.translate.graph import Graph, Node
from fibmirror.translate.placement import TableId

# There are so few prefixes of this length or less that trying each is quicker than a scan.
_FEW_BITS = 10
_REVALUED_AT_ONCE = 2000
# With more prefixes than these to rewrite, the whole table joins the backlog, which copies nothing.
_MOST_LISTED = 50_000


class RouteTable:
    def __init__(self, graph: Graph, key: TableKey) -> None:
        self._graph = graph
        self._family, self._number = self.key = key
        self._id = graph.hold(TableId(self._number))
        by_family = tables.MAIN_ROUTES if self._number == MAIN_TABLE else tables.OTHER_ROUTES
        self.section = by_family[self._family], self._id.id
        self.nodes = PrefixMap[Node]()
        self.backlog = PrefixQueue()
        # The nodes that keep their prefixes for as long as those have these routes, and are short.
        self.inherited: dict[Node | None, tuple[RouteSet, bool]] = {}
        # The nodes whose prefixes may still have an old action, and the nodes that those lead to.
        self._revalued: set[Node] = set()
        self._kept: list[Node] = []
        self._threshold = -1
        # The sets whose node does not depend on the prefix, unless that is short.
        self._shared: dict[RouteSet | None, Node] = {}

    def close(self) -> None:
        self._graph.release(self._id)

    def set_threshold(self, threshold: int) -> None:
        """Sets the longest prefix length that counts as short."""
        if threshold != self._threshold:
            longest = max(threshold, self._threshold)
            among = _all_up_to(longest, self._family) if longest <= _FEW_BITS else self.nodes
            self.backlog.extend([p for p in among if p[-1] <= longest and p in self.nodes])
            self._threshold = threshold

    def revalue(self, changed: Mapping[Node, Sequence[Node]]) -> None:
        """Rewrites the entries of the prefixes that use these nodes, whose recipes are Choices.

        Each comes with the nodes that it referred to before. If the prefixes are many, they wait
        in the backlog, as if their routes had changed.
        """
        kernel = self._graph.state.routes.table(self.key)
        out, nodes = self._graph.changes[self.section], self.nodes
        shared = {}
        for node in changed:
            if not isinstance(node.recipe, OwnRoute):
                shared[node] = cast(Choice, node.recipe).routes
            elif nodes.get(node.recipe.destination) is node:
                out[node.recipe.destination] = node.value
        if (size := sum(map(kernel.count, shared.values()))) > _REVALUED_AT_ONCE:
            lists = (list(kernel.prefixes_with(routes)) for routes in shared.values())
            self.backlog.extend_by_each(nodes.shards if size > _MOST_LISTED else lists)
            self._revalue_later(shared, changed)
            return
        incomplete = set()
        for node, routes in shared.items():
            among = list(kernel.prefixes_with(routes))
            users = list(compress(among, map(is_, nodes.get_all(among), repeat(node))))
            out.update(zip(users, repeat(node.value)))
            if len(users) < node.users:
                incomplete.add(node)
        # The other users have new routes in the kernel, which are yet to be translated.
        if incomplete and len(self.backlog) > _REVALUED_AT_ONCE:
            self._revalue_later(incomplete, changed)
        elif incomplete:
            waiting = list(self.backlog)
            held = zip(waiting, nodes.get_all(waiting), strict=True)
            out.update((prefix, node.value) for prefix, node in held if node and node in incomplete)

    def _revalue_later(self, some: Iterable[Node], before: Mapping[Node, Sequence[Node]]) -> None:
        for node in some:
            self._revalued.add(node)
            self._kept += before[node]
            for each in before[node]:
                self._graph.keep(each)

    @property
    def has_old_actions(self) -> bool:
        return bool(self._revalued)

    def end_backlog(self) -> None:
        """No entry has an old action any more."""
        self._revalued.clear()
        while self._kept:
            self._graph.release(self._kept.pop())

    def entries(self) -> PrefixMap[Action]:
        return self.nodes.derive(lambda some: {p: n.value for p, n in some.items() if n.value})

    def forget(self, node: Node, choice: Choice) -> None:
        """For a node that has gone, or that stands for this Choice no longer."""
        self.inherited.pop(node, None)
        if self._shared.get(choice.routes) is node:
            del self._shared[choice.routes]

    def note_successor(self, node: Node) -> None:
        choice = cast(Choice, node.recipe)
        if choice.is_inherited:
            self.inherited[node] = choice.routes, choice.is_short

    def inherit(self, choices: Mapping[Node, Choice], nodes: Mapping[Prefix, Node]) -> None:
        """Gives the prefixes of the backlog the Choices that they have in another translation."""
        kernel, own = self._graph.state.routes.table(self.key), {}
        for prefix, theirs in nodes.items():
            if (choice := choices.get(theirs)) and kernel.get(prefix) is choice.routes:
                if theirs not in own:
                    own[theirs] = self._graph.find(choice)
                    self.note_successor(own[theirs])
                own[theirs].users += 1
                self.nodes[prefix] = own[theirs]

    def advance(self, limit: int) -> int:
        """Translates up to `limit` prefixes of the backlog, and returns how many it took."""
        batch = self.backlog.take(limit)
        sets = self._graph.state.routes.table(self.key).get_all(batch)
        if self._add_all(batch, sets):
            return len(batch)
        shards, shared, threshold = self.nodes.shards_of(batch), self._shared, self._threshold
        out = cast(dict[Prefix, Action | None], self._graph.changes[self.section])
        release, inherited, revalued = self._graph.release, self.inherited, self._revalued
        for prefix, routes, nodes in zip(batch, sets, shards, strict=True):
            node, old = shared.get(routes), nodes.get(prefix)
            if old in inherited and inherited[old] == (routes, prefix[-1] <= threshold):
                node = old
            elif routes and (node is None or prefix[-1] <= threshold):
                node = self._find(prefix, routes)
            if node is old:
                if revalued and node and node in revalued:
                    out[prefix] = node.value
                continue
            if node:
                node.users += 1
                nodes[prefix] = node
                out[prefix] = node.value
            else:
                del nodes[prefix]
                out[prefix] = None
            if old:
                release(old)
        self.nodes.balance()
        return len(batch)

    def _add_all(self, batch: list[Prefix], sets: list[RouteSet | None]) -> bool:
        """Takes prefixes that are all new and share nodes, as while loading, with no loop."""
        if not batch or batch[0] in self.nodes:
            return False
        nodes = cast(list[Node], list(map(self._shared.get, sets)))
        has_short = self._threshold >= 0 and min(map(itemgetter(-1), batch)) <= self._threshold
        if has_short or not all(nodes) or not self.nodes.add_all(batch, nodes):
            return False
        for node, users in Counter(nodes).items():
            node.users += users
        values = map(attrgetter("value"), nodes)
        self._graph.changes[self.section].update(zip(batch, values, strict=True))
        return True

    def _find(self, prefix: Prefix, route_set: RouteSet) -> Node:
        is_short = prefix[-1] <= self._threshold
        routes = route_set.routes
        if self._number != LOCAL_TABLE and routes[-1].source:
            return self._graph.find(Subtree(self._number, prefix))
        own = self._number == LOCAL_TABLE or screens.is_own(route_set)
        # Every link has a route to fe80::/64, which is not worth reporting as punted.
        automatic = self._family is Family.IPV6 and routes[0].protocol == PROTOCOL_KERNEL
        if own or (automatic and screens.is_screened(prefix)):
            return self._graph.find(OwnRoute(*self.key, route_set, is_short, prefix))
        node = self._graph.find(Choice(*self.key, route_set, is_short))
        if not (is_short or automatic):
            self._shared[route_set] = node
        return node


def _all_up_to(longest: int, family: Family) -> Iterable[Prefix]:
    return (
        (bits << 8 * family.size - length).to_bytes(family.size, "big") + bytes((length,))
        for length in range(longest + 1)
        for bits in range(1 << length)
    )
