"""Measures BMv2's packet rate as that of a reference model, with every core and a small table."""

from collections.abc import Iterator

from bench import bpf, generated, ring
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.testbed import PATIENCE, Testbed, batch_of, require_offloaded
from bench.workload import Workload

MOST_ROUTES = 10_000
# Half of one of BMv2's egress queues, which drop silently when full.
IN_FLIGHT = 32


def rows(plan: BenchPlan) -> Iterator[Row]:
    workload = Workload(generated.table(min(plan.routes, MOST_ROUTES), plan.seed), plan.seed)
    count = min(plan.destinations, plan.bmv2_packets)
    with Testbed("bmv2") as bed:
        router = bed.start_controller()
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        with ring.rigged(bed, router.forwarded) as circle:
            router.wait(PATIENCE)
            require_offloaded(router, workload.size)
            # The controller turns GRO off, without which a veth drops what XDP redirects to it.
            bed.router.act_as_wire(router.ports["in0"])
            for family in workload.routes:
                targets = bpf.packed(family, workload.destinations(family, count))
                seed = ring.seed_of(family)
                circuit = ring.Circuit(OURS, seed, router.ports["out0"], in_flight=IN_FLIGHT)
                title = f"{family.label} forwarding by BMv2, {len(seed)}-byte frames"
                row = Row(title, "kpps", higher_is_better=True, workload=workload.describe())
                for _ in range(plan.runs):
                    row.add(OURS, 1000 * circle.circulate(circuit, targets, plan.bmv2_packets))
                yield row
