"""Counting routes by what the data plane does with them."""

from collections import Counter
from dataclasses import dataclass, field

from fibmirror.fib.choice import Choice, OwnRoute, Subtree
from fibmirror.fib.graph import Graph, Node
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason


@dataclass
class Census:
    offloaded: int = 0
    local: int = 0
    punted: Counter[Reason] = field(default_factory=Counter)


def take(graph: Graph) -> Census:
    """Counts the routes of a prefix together, under the fate of the one in use."""
    census = Census()
    for recipe, node in graph.nodes.items():
        if isinstance(recipe, Choice):
            count = node.users * len(recipe.routes.routes)
        elif isinstance(recipe, Subtree):
            count = len(graph.state.routes.get((Family.IPV6, recipe.table), recipe.destination))
        else:
            continue
        if isinstance(recipe, OwnRoute):
            census.local += count
        elif reason := _punt_reason(node):
            census.punted[reason] += count
        else:
            census.offloaded += count
    return census


def _punt_reason(node: Node) -> Reason | None:
    paths = (child.value for child in node.built.held)
    outcomes = (node.value, *node.built.entries.values(), *paths)
    stops = (each.reason for each in outcomes if isinstance(each, Stop) and not each.reason.drops)
    return next(stops, None)
