"""A router with three gateways, for tests that run a mirror in their own process."""

import asyncio
import time

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Via
from rig.cables import cable

LINKS = 1, 2, 3


def add_gateways(router, wire):
    """Nexthop N is on link eN, and nexthop 12 is a group of the first two."""
    router.enable_forwarding()
    for quiet in (router, wire):
        quiet.sysctl("ipv6/conf/default/disable_ipv6", 1)
    for n in LINKS:
        cable(router, f"e{n}", wire, f"w{n}")
        router.ip(f"""
            link show e{n}
            address add 10.0.{n}.1/24 dev e{n}
            neigh add 10.0.{n}.2 lladdr 02:00:00:00:00:0{n} dev e{n}
            nexthop add id {n} via 10.0.{n}.2 dev e{n}
        """)
    router.ip("nexthop add id 12 group 1/2")


def ports_in_use(sync):
    groups = (each[()] for (table, _), each in sync.installed.items() if table is tables.NEXTHOPS)
    hops = (x for group in groups for x, _ in group.members if isinstance(x, Via))
    return {getattr(sync.installed[tables.ADJACENCIES, x.adjacency][()], "port", 0) for x in hops}


async def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)
