"""Times each way in which routing daemons insert routes, with and without a controller."""

import time
from collections.abc import Iterator

from bench import fulltable, generated, names
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import PATIENCE, Testbed, WrongAnswer, nexthop_id
from bench.workload import HOPS, Workload

WAYS = {
    "inline, one path": "{via}",
    "inline, two paths": "nexthop {via} nexthop {next_via}",
    "object, one path": "nhid {id}",
    "object, two paths": "nhid {group}",
}
_PROBES = 200
_GROUP_IDS = 1000


def rows(plan: BenchPlan) -> Iterator[Row]:
    workload = Workload(generated.table(plan.insertions, plan.seed), plan.seed)
    probes = fulltable.choose_probes(workload, _PROBES)
    with Testbed(hops=2 * HOPS) as alone, Testbed(hops=2 * HOPS) as mirrored:
        for bed in (alone, mirrored):
            bed.add_nexthops()
            bed.load("".join(_group(family, hop) for family in TableFamily for hop in range(HOPS)))
        router = mirrored.start_controller()
        own_routes = router.status()["routes"]["total"]

        for way, pattern in WAYS.items():
            row = Row(names.FOLLOWING, "seconds", axis="nexthops", point=way)
            row.workload = workload.describe()
            adding, deleting = _batches(alone, workload, pattern)
            for _ in range(plan.runs):
                took = fulltable.time_loading(mirrored, router, adding, workload.size, probes)
                row.add(OURS, took)

                started = time.monotonic()
                alone.load(adding)
                row.add(names.BATCH, time.monotonic() - started)

                for bed in (mirrored, alone):
                    bed.load(deleting)
                router.wait(PATIENCE)
                if left := router.status()["routes"]["total"] - own_routes:
                    raise WrongAnswer(f"the controller still holds {left:,} deleted routes")
            yield row


def _group(family: TableFamily, hop: int) -> str:
    # No two share a member. For IPv6, `ip route get` names whichever route last cached the member.
    first, second = nexthop_id(family, hop), nexthop_id(family, hop + HOPS)
    return f"nexthop add id {_GROUP_IDS + first} group {first}/{second}\n"


def _batches(bed: Testbed, workload: Workload, pattern: str) -> tuple[str, str]:
    """The scripts that add the routes and delete them."""
    adding, deleting = [], []
    for family, routes in workload.routes.items():
        ways = [
            pattern.format(
                via=bed.via(family, hop),
                next_via=bed.via(family, hop + HOPS),
                id=nexthop_id(family, hop),
                group=_GROUP_IDS + nexthop_id(family, hop),
            )
            for hop in range(HOPS)
        ]
        for (network, length), hop in routes.items():
            adding.append(f"route add {family.show(network)}/{length} {ways[hop]}\n")
            deleting.append(f"route del {family.show(network)}/{length}\n")
    return "".join(adding), "".join(deleting)
