"""Counts the routes that are offloaded, local or punted, and gives the reason for each punt."""

from collections import Counter
from dataclasses import dataclass, field

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate.choice import Choice, OwnRoute, Subtree
from fibmirror.translate.graph import Graph, Node
from fibmirror.translate.nexthops import Path
from fibmirror.translate.srv6.policies import Policies
from fibmirror.translate.srv6.sids import SidId


@dataclass
class RouteCounts:
    offloaded: int = 0
    local: int = 0
    punted: Counter[Reason] = field(default_factory=Counter)


def take(graph: Graph) -> RouteCounts:
    """Counts the routes of a prefix together, as the one in use is counted."""
    route_counts = RouteCounts()
    sid_routes = sum(_count(graph, sid.table, sid.route) for sid, _ in graph.instances(SidId))
    counts = [(node, node.users * len(r.routes.routes)) for r, node in graph.instances(Choice)]
    counts += [(n, _count(graph, r.table, r.destination)) for r, n in graph.instances(Subtree)]
    for node, count in counts:
        if isinstance(node.recipe, OwnRoute):
            route_counts.local += count
        elif reason := _punt_reason(graph, node):
            route_counts.punted[reason] += count
        else:
            route_counts.offloaded += count
    # SIDs are translated ahead of their routes.
    sid_routes = min(sid_routes, route_counts.punted[Reason.ENCAPSULATION])
    route_counts.offloaded += sid_routes
    route_counts.punted -= Counter({Reason.ENCAPSULATION: sid_routes})
    return route_counts


def punt_reason(graph: Graph, table: int, destination: Prefix, node: Node) -> Reason | None:
    """Why a prefix's packets go to Linux, given its node in the RouteTable. None if they do not."""
    if isinstance(node.recipe, OwnRoute):
        return Reason.LOCAL
    return None if SidId(table, destination) in graph.nodes else _punt_reason(graph, node)


def _count(graph: Graph, table: int, destination: Prefix) -> int:
    found = graph.state.routes.table((Family.IPV6, table)).get(destination)
    return len(found.routes) if found else 0


def _punt_reason(graph: Graph, node: Node) -> Reason | None:
    assert isinstance(node.recipe, Choice | Subtree)
    if node.recipe.table != MAIN_TABLE and Feature.OTHER_TABLES not in graph.config.features:
        return Reason.LONG_CHAIN
    paths = {
        child.recipe: child.value
        for child in node.built.references
        if isinstance(child.recipe, Path)
    }
    for child in node.built.references:
        if isinstance(child.recipe, Policies) and child.recipe.path in paths:
            for policy in child.built.references:
                if policy.value is None:
                    underlays = (
                        e for e in policy.built.references if e.recipe != child.recipe.path
                    )
                    paths[child.recipe.path] = next(
                        filter(None, (e.value for e in underlays)), None
                    )
                    break
    outcomes = (node.value, *node.built.entries.values(), *paths.values())
    stops = (each.reason for each in outcomes if isinstance(each, Stop) and not each.reason.drops)
    return next(stops, None)
