"""Translates one routing table's prefixes into route entries. A million routes pass this loop."""

from collections import deque
from collections.abc import Iterable
from itertools import compress, repeat, starmap
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, PROTOCOL_KERNEL, Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.translate import screens
from fibmirror.translate.choice import Choice, OwnRoute, Subtree
from fibmirror.translate.graph import Graph, Node
from fibmirror.translate.placement import TableId


class RouteTable:
    def __init__(self, graph: Graph, key: TableKey) -> None:
        self._graph = graph
        self._family, self._number = self.key = key
        self._id = graph.hold(TableId(self._number))
        by_family = tables.MAIN_ROUTES if self._number == MAIN_TABLE else tables.OTHER_ROUTES
        self.section = by_family[self._family], self._id.id
        self.nodes: dict[Prefix, Node] = {}
        self.backlog: deque[Prefix] = deque()
        self._threshold = -1
        # The sets whose node does not depend on the prefix, unless that is short.
        self._shared: dict[RouteSet | None, Node] = {}

    def close(self) -> None:
        self._graph.release(self._id)

    def set_threshold(self, threshold: int) -> None:
        """Sets the longest prefix length that counts as short."""
        if threshold != self._threshold:
            longest = max(threshold, self._threshold)
            self.backlog += [prefix for prefix in self.nodes if prefix[-1] <= longest]
            self._threshold = threshold

    def revalue(self, changed: Iterable[Node]) -> None:
        """Rewrites the entries of the prefixes that use these nodes, whose recipes are Choices."""
        kernel = self._graph.state.routes.table(self.key)
        out, nodes = self._graph.changes[self.section], self.nodes
        incomplete = set()
        for node in changed:
            among: Iterable[Prefix] = kernel.prefixes_with(cast(Choice, node.recipe).routes)
            if isinstance(node.recipe, OwnRoute):
                among = [node.recipe.destination]
            users = [prefix for prefix in among if nodes.get(prefix) is node]
            out.update(zip(users, repeat(node.value)))
            if len(users) < node.users:
                incomplete.add(node)
        # The other users have new routes in the kernel, which are yet to be translated.
        if incomplete:
            waiting = map(incomplete.__contains__, map(nodes.get, self.backlog))
            out.update((prefix, nodes[prefix].value) for prefix in compress(self.backlog, waiting))

    def forget(self, choice: Choice) -> None:
        self._shared.pop(choice.routes, None)

    def advance(self, limit: int) -> int:
        """Translates up to `limit` prefixes of the backlog, and returns how many it took."""
        batch = list(starmap(self.backlog.popleft, repeat((), min(limit, len(self.backlog)))))
        kernel = self._graph.state.routes.table(self.key)
        nodes, shared, threshold = self.nodes, self._shared, self._threshold
        out = cast(dict[Prefix, Action | None], self._graph.changes[self.section])
        release = self._graph.release
        for prefix, routes in zip(batch, list(map(kernel.get, batch)), strict=True):
            node = shared.get(routes)
            if routes and (node is None or prefix[-1] <= threshold):
                node = self._find(prefix, routes)
            old = nodes.get(prefix)
            if node is old:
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
        return len(batch)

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
