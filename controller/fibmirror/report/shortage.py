"""The routes that the translation would offload, and that are punted for lack of room."""

from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import UseNexthop
from fibmirror.pipeline.tables import LOCAL_SIDS, POLICIES, TABLES, Layer, Place
from fibmirror.sync.capacity.planner import CapacityPlanner
from fibmirror.translate.choice import Choice
from fibmirror.translate.graph import Graph
from fibmirror.translate.srv6.policies import Policy
from fibmirror.translate.srv6.sids import Sid, SidId


def sids(graph: Graph, room: CapacityPlanner) -> set[SidId]:
    """Those of which some view lacks an entry."""
    return {
        held.recipe
        for _, node in (graph.instances(Sid) if room.left_out(LOCAL_SIDS) else ())
        if any(room.is_left_out(*place) for place in node.built.entries)
        for held in node.built.references
        if isinstance(held.recipe, SidId)
    }


def count(graph: Graph, room: CapacityPlanner, groups_left_out: set[Place]) -> int:
    """With those that are installed, and punt because a hop, a policy or a SID is not."""
    total = sum(room.left_out(table) for table in TABLES if table.layer is Layer.ROUTE)
    stopped = room.stopped_nexthops() | {nexthop for (_, nexthop), _ in groups_left_out}
    for _, policy in graph.instances(Policy) if room.left_out(POLICIES) else ():
        stopped |= {at[1] for at, key in policy.built.entries if room.is_left_out(at, key)}
    for choice, node in graph.instances(Choice) if stopped else ():
        if isinstance(node.value, UseNexthop) and node.value.nexthop in stopped:
            total += node.users * len(choice.routes.routes)
    for sid in sids(graph, room):
        total += len(graph.state.routes.get((Family.IPV6, sid.table), sid.route))
    return total
