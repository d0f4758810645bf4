"""Counts the routes and stations that are punted only because a table is full."""

from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.mirror.snapshot import CapacityView, FibView, Snapshot, routes_of
from fibmirror.pipeline.actions import UseNexthop
from fibmirror.pipeline.declaration import Layer
from fibmirror.pipeline.tables import LOCAL_SIDS, POLICIES, STATIONS, TABLES
from fibmirror.translate.bridging import AnyStation, Station
from fibmirror.translate.choice import Choice
from fibmirror.translate.srv6.policies import Policy
from fibmirror.translate.srv6.sids import Sid, SidId


def sids(fib: FibView, planner: CapacityView) -> set[SidId]:
    """Those of which some view lacks an entry."""
    return {
        child.recipe
        for _, node in (fib.instances(Sid) if planner.left_out(LOCAL_SIDS) else ())
        if any(planner.is_left_out(*place) for place in node.built.entries)
        for child in node.built.references
        if isinstance(child.recipe, SidId)
    }


def share_of_stations(snapshot: Snapshot, bridge_port: int) -> float:
    """Of the source MACs that a bridge's member takes, the share that has no entry."""
    fib, planner, section = snapshot.fib, snapshot.tables.planner, (STATIONS, bridge_port)
    if not (bridge_port and planner.left_out(STATIONS)):
        return 0
    nodes = (node for _, node in (*fib.instances(Station), *fib.instances(AnyStation)))
    keys = (cast(Prefix, key) for node in nodes for at, key in node.built.entries if at == section)
    sizes = {key: 0.5 ** key[-1] for key in keys}
    left_out = sum(size for key, size in sizes.items() if planner.is_left_out(section, key))
    return left_out and left_out / sum(sizes.values())


def count(snapshot: Snapshot) -> int:
    """With those that are installed, and punt because a hop, a policy or a SID is not."""
    fib, planner = snapshot.fib, snapshot.tables.planner
    groups = (at for at, _ in snapshot.tables.entries_left_out if at[0].selector)
    counter = snapshot.tables.compression or planner
    total = sum(counter.left_out(table) for table in TABLES if table.layer is Layer.ROUTE)
    stopped = planner.stopped_nexthops() | {nexthop for _, nexthop in groups}
    for _, policy in fib.instances(Policy) if planner.left_out(POLICIES) else ():
        stopped |= {at[1] for at, key in policy.built.entries if planner.is_left_out(at, key)}
    for choice, node in fib.instances(Choice) if stopped else ():
        if isinstance(node.value, UseNexthop) and node.value.nexthop in stopped:
            total += node.users * len(choice.routes.routes)
    for sid in sids(fib, planner):
        total += len(routes_of(snapshot.kernel, (Family.IPV6, sid.table), sid.route))
    return total
