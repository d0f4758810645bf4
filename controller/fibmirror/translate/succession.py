"""Keeps a nexthop id with its routes when a failure gives them another path.

The id takes the new path, so no route is rewritten. If another id has that path already, this one
becomes an *alias* of it. An alias lasts until its prefixes get other routes.

Prefixes that shared their first two routes may differ in the third. The id stays with the most of
them, and has no backup until the others have left it, since theirs is another.

It must come before anything else is rebuilt for a batch. An id could otherwise have lost a user
whose entries, on the device, still hold it.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import count
from typing import NamedTuple, cast

from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Route
from fibmirror.process.pacing import Steps
from fibmirror.translate import picking
from fibmirror.translate.choice import Choice
from fibmirror.translate.graph import Build, Graph, Node
from fibmirror.translate.hops import ResolvedHop
from fibmirror.translate.nexthops import Path

_AT_ONCE = 32
_serials = count(1)

Retired = list[tuple[Node, Choice]]


class _Move(NamedTuple):
    node: Node  # a Choice's
    routes: RouteSet  # that its prefixes have now


# By the node of the old path, and then by the new path.
_Moves = defaultdict[Node, defaultdict[Path | None, list[_Move]]]


def keep_ids(graph: Graph, stale: set[Node], *, may_redirect: bool) -> Steps[Retired]:
    """Takes what it settles out of `stale`, and returns each Choice's node with its old one.

    Without `may_redirect`, an id takes only a path that forwards as it does already.
    """
    build = Build(graph, 0)
    flushed: _Moves = defaultdict(lambda: defaultdict(list))
    repicked: _Moves = defaultdict(lambda: defaultdict(list))
    for done, node in enumerate(stale, 1):
        if not done % _AT_ONCE:
            yield
        choice = node.recipe
        if type(choice) is not Choice or not (nexthop := nexthop_of(node)):
            continue
        routes = _survivors(graph.state, choice)
        if routes is choice.routes and not may_redirect:
            continue
        found = picking.pick(build, choice.family, routes.routes, choice.is_short)
        new, old = found if isinstance(found, Path) else None, cast(Path, nexthop.recipe)
        if routes is not choice.routes:
            same = new and new.active(build) == old.active(build)
            flushed[nexthop][new if same else None].append(_Move(node, routes))
        elif new and (new.primary, new.backup) != (old.primary, old.backup):
            repicked[nexthop][new].append(_Move(node, routes))

    retired: Retired = []
    for done, (nexthop, by_path) in enumerate(flushed.items(), 1):
        if not done % _AT_ONCE:
            yield
        path = max(by_path, key=lambda each: _prefixes(by_path[each]) if each else -1)
        # Only if a hop of the old path has gone are all its other users about to leave it.
        is_free = _has_lost_a_route(graph.state, nexthop) or nexthop.users == len(by_path[path])
        if path and is_free and (moved := _hand_over(graph, nexthop, path, by_path[path], stale)):
            # The prefixes of the others wait in the backlog, and can use the id until then.
            stale.difference_update(x.node for moves in by_path.values() for x in moves)
            retired += moved
    for done, (nexthop, by_path) in enumerate(repicked.items(), 1):
        if not done % _AT_ONCE:
            yield
        for path, moves in by_path.items():
            if path and len(moves) == nexthop.users:
                retired += _hand_over(graph, nexthop, path, moves, stale)
    return retired


def _hand_over(
    graph: Graph, nexthop: Node, path: Path, moves: list[_Move], stale: set[Node]
) -> Retired:
    present = cast(Path, nexthop.recipe)
    if replace(present, alias=0) == path:
        path = present
    else:
        has_others = nexthop.users > len(moves)
        is_shared = has_others and path.backup is not None
        if is_shared or path in graph.nodes:
            # To rewrite one route is cheap and frees the id, unless a policy has entries under it.
            if _prefixes(moves) < 2 and not has_others:
                return []
            path = replace(path, alias=next(_serials))
            graph.derived.shared_aliases.put(path.alias, is_shared or None)
        graph.retarget(nexthop, path)
        stale.discard(nexthop)
    retired = []
    for node, routes in moves:
        old = cast(Choice, node.recipe)
        retired.append((node, old))
        new = replace(old, routes=routes, alias=path.alias, twin=0)
        if new != old:
            graph.retarget(node, replace(new, twin=next(_serials)) if new in graph.nodes else new)
            stale.discard(node)
    return retired


def has_backup(node: Node) -> bool:
    return type(node.recipe) is Choice and len(node.recipe.routes.routes) > 1


def nexthop_of(node: Node) -> Node | None:
    return next((each for each in node.built.references if isinstance(each.recipe, Path)), None)


def _prefixes(moves: list[_Move]) -> int:
    return sum(move.node.users for move in moves)


def _survivors(state: KernelState, choice: Choice) -> RouteSet:
    """What Linux has left of the routes. Unless these are the same, all their prefixes are due."""
    routes = choice.routes.routes
    if len(routes) < 2 or state.routes.table((choice.family, choice.table)).count(choice.routes):
        return choice.routes
    return RouteSet.of(tuple(route for route in routes if not _is_flushed(state, route)))


def _has_lost_a_route(state: KernelState, nexthop: Node) -> bool:
    path = cast(Path, nexthop.recipe)
    return any(via and _is_flushed(state, via) for via in (path.primary, path.backup))


def _is_flushed(state: KernelState, route: Route | ResolvedHop) -> bool:
    if route.nexthop:
        return route.nexthop not in state.nexthops
    links = [state.links.get(hop.link) for hop in route.hops]
    return bool(links) and not any(link and link.up for link in links)
