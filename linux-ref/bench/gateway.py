"""Measures the SRv6 gateway on one core, beside the kernel's plain IPv6 forwarding.

A packet comes in on a random tenant's VLAN, leaves in a tunnel, comes back as the far host's reply
and leaves on that VLAN. Each pass through the gateway counts as one packet.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench import bpf, frames, names, planes, ring, tenants
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import Prefix, PrefixTable, TableFamily
from bench.testbed import Testbed, batch_of
from bench.workload import Workload

BASELINES = {names.PLAIN_IPV6: names.KERNEL, names.BLIND: names.BLIND}
SEED = frames.tagged(ring.seed_of(TableFamily.IPV4), 1)
_FIRST_LOCATOR = TableFamily.IPV6.parse("2001:db8::")


@dataclass(frozen=True)
class GatewayBench:
    bed: Testbed
    circle: ring.Ring
    count: int
    routes: int

    def destinations(self, count: int, seed: int = 0) -> bpf.Destinations:
        return np.array(tenants.destinations(self.count, self.routes, count, seed), bpf.DESTINATION)

    def time(self, destinations: bpf.Destinations, packets: int) -> float:
        return self.circle.circulate(ring.Circuit(OURS, SEED, "access"), destinations, packets)


@contextmanager
def prepared(count: int, routes: int = tenants.ROUTES) -> Iterator[GatewayBench]:
    with Testbed() as bed, planes.rigged(bed) as (ours, circle):
        ours.add("access", "fabric", partial(tenants.state, count, routes))
        for port in ("access", "fabric"):
            circle.reflect(f"{port}-end", f"reflect_{port}")
        yield GatewayBench(bed, circle, count, routes)


def rows(plan: BenchPlan) -> Iterator[Row]:
    # One route for each tenant, where the gateway has a hundred.
    prefixes = [Prefix(_FIRST_LOCATOR | number << 80, 48) for number in range(plan.tenants)]
    locators = Workload(PrefixTable("locators", {TableFamily.IPV6: prefixes}), plan.seed)
    plain = bpf.packed(TableFamily.IPV6, locators.destinations(TableFamily.IPV6, plan.destinations))
    title = f"SRv6 gateway on one core, {plan.tenants:,} tenants, into tunnels and out in turn"
    row = Row(title, "Mpps", higher_is_better=True, key=names.GATEWAY)
    with prepared(plan.tenants) as gateway:
        gateway.bed.add_nexthops()
        gateway.bed.load(batch_of(locators.routes))
        circle, ours = gateway.circle, gateway.destinations(plan.destinations, plan.seed)
        turns = {OURS: partial(gateway.time, ours)}
        for name, contender in BASELINES.items():
            turns[name] = partial(circle.time, contender, TableFamily.IPV6, plain)
        circle.compare(row, turns, plan.runs, plan.packets)
    yield row
