"""Compares many `iif` rules or VRFs with one. Each tenant has a VLAN and a table of its own.

Our side is built as values, so it needs no VLANs or VRFs of the kernel. The kernel's side has real
rules, but one table and no VLANs, so it is spared all but the walk through the rules.
"""

import random
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from bench import bpf, gateway, names, planes, ring, tenants
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import Prefix, PrefixTable, TableFamily
from bench.testbed import Testbed, batch_of
from bench.workload import HOPS, Workload

ONE_BUSY = "fibmirror, all packets from one tenant"
KERNEL_WITH_ONE = f"{names.KERNEL} with one"
_TABLE = 100


class Tenants:
    """A data plane whose tenants have the same prefixes, each over gateways of its own choice."""

    def __init__(self, ours: planes.Planes, circle: ring.Ring, count: int, vrfs: bool) -> None:
        chance = random.Random(count)
        self._hops = [chance.choices(range(HOPS), k=tenants.ROUTES) for _ in range(count)]
        self._circle = circle
        access, uplink = (f"{port}{len(ours.devices)}" for port in ("access", "uplink"))
        ours.add(access, uplink, partial(tenants.routed_state, self._hops, vrfs))
        circle.reflect(f"{uplink}-end", "reflect_uplink")
        self._circuit = ring.Circuit(OURS, gateway.SEED, uplink, f"{access}-end")

    def destinations(self, count: int, seed: int = 0, busy: int = 0) -> bpf.Destinations:
        """From the last `busy` tenants, or from all."""
        chance, last = random.Random(seed), len(self._hops)
        found = []
        for route in chance.choices(range(tenants.ROUTES), k=count):
            tenant = last - chance.randrange(busy or last)
            address = tenants.remote_host(route, chance.randrange(256))
            found.append((address + tenant.to_bytes(4, "big"), self._hops[tenant - 1][route]))
        return np.array(found, bpf.DESTINATION)

    def time(self, destinations: bpf.Destinations, packets: int) -> float:
        return self._circle.circulate(self._circuit, destinations, packets)


def rows(plan: BenchPlan) -> Iterator[Row]:
    count = plan.sweep_destinations
    prefixes = [
        Prefix(int.from_bytes(tenants.remote_host(route, 0), "big"), 24)
        for route in range(tenants.ROUTES)
    ]
    table = Workload(PrefixTable("a tenant's", {TableFamily.IPV4: prefixes}), plan.seed)
    plain = bpf.packed(TableFamily.IPV4, table.destinations(TableFamily.IPV4, count))

    with ExitStack() as stack:
        kernels = {}
        for name, rules in ((names.KERNEL, plan.tenants), (KERNEL_WITH_ONE, 1)):
            bed = stack.enter_context(Testbed())
            ours, circle = stack.enter_context(planes.rigged(bed))
            _add_rules(bed, table, rules)
            kernels[name] = circle

        for kind in (names.RULES, names.VRFS):
            many, one = (Tenants(ours, circle, n, kind == names.VRFS) for n in (plan.tenants, 1))
            turns = {
                OURS: partial(many.time, many.destinations(count, plan.seed)),
                names.WITH_ONE: partial(one.time, one.destinations(count, plan.seed)),
                ONE_BUSY: partial(many.time, many.destinations(count, plan.seed, busy=1)),
            }
            for name, kernel in kernels.items() if kind == names.RULES else ():
                turns[name] = partial(kernel.time, names.KERNEL, TableFamily.IPV4, plain)
            title = f"IPv4 forwarding on one core with {plan.tenants:,} {kind}"
            row = Row(title, "Mpps", higher_is_better=True, key=f"Many {kind}")
            circle.compare(row, turns, plan.runs, plan.packets)
            yield row


def _add_rules(bed: Testbed, table: Workload, count: int) -> None:
    """The packets match the middle rule, as those of a random tenant do on average."""
    bed.add_nexthops()
    # With rules, this spares each packet a second walk through them, for its source.
    bed.router.sysctl("ipv4/conf/all/accept_local", 1)
    links = [f"vlan{number}" for number in range(count)]
    links[count // 2] = ring.ENTRIES[names.KERNEL].port
    rules = (f"rule add pref {n} iif {link} lookup {_TABLE}\n" for n, link in enumerate(links, 1))
    bed.load(batch_of(table.routes).replace("\n", f" table {_TABLE}\n") + "".join(rules))
