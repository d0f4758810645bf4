"""Copies the main table's entries, for a target that cannot look that table up twice."""

from collections.abc import Mapping

from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Stop, UseNexthop
from fibmirror.pipeline.declaration import Entries, Key
from fibmirror.pipeline.firewall_tables import SOURCE_ROUTES
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate.graph import Graph
from fibmirror.translate.routes import RouteTable

_UNKNOWN = Stop(Reason.UNSUPPORTED_ROUTE)


class SourceRoutes:
    def __init__(self, graph: Graph, route_tables: Mapping[TableKey, RouteTable]) -> None:
        self._graph = graph
        self._tables = route_tables
        self._copied: dict[Family, dict[Key, Action]] = {}

    def follow(self) -> None:
        """Comes after the routes' changes are in the graph."""
        graph = self._graph
        for family in Family if graph.config.copies_routes else ():
            section = SOURCE_ROUTES[family], 0
            if family not in graph.state.firewall.source_checks:
                if copy := self._copied.pop(family, None):
                    graph.changes[section].update(dict.fromkeys(copy))
                continue
            changes = {} if family in self._copied else self._all_of(family)
            for (table, _), entries in graph.changes.items():
                if table is tables.MAIN_ROUTES[family]:
                    changes.update(entries)
            copy = self._copied.setdefault(family, {})
            for key, action in changes.items():
                if isinstance(action, UseNexthop):
                    action = UseNexthop(action.nexthop) if action.is_short else action
                elif not isinstance(action, Stop | None):
                    action = _UNKNOWN
                graph.changes[section][key] = action
                if action:
                    copy[key] = action
                else:
                    copy.pop(key, None)

    def _all_of(self, family: Family) -> dict[Key, Action | None]:
        table = self._tables.get((family, MAIN_TABLE))
        return {key: node.value for key, node in table.nodes.items()} if table else {}

    def entries(self) -> Entries:
        return {(SOURCE_ROUTES[family], 0): dict(x) for family, x in self._copied.items() if x}
