"""The SRv6 gateway on one core, beside the kernel's plain IPv6 forwarding.

A packet comes in on a random tenant's VLAN, leaves in a tunnel, comes back as the far host's reply
and leaves on that VLAN. Each pass through the gateway counts as one packet.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from bench import bpf, frames, ring, tenants
from bench.results import OURS, Row
from bench.table import Family, Prefix, Table
from bench.testbed import Testbed, batch_of
from bench.workload import Workload
from fibmirror.fib.config import Config
from fibmirror.fib.fib import Fib
from fibmirror.options import DEFAULT_TRIE_MIB
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync import Sync
from fibmirror.targets.xdp.device import XdpDevice
from rig.namespace import cable

BASELINES = {
    "the kernel's plain IPv6 forwarding": ring.KERNEL,
    "XDP with no lookup": ring.BLIND,
}
_PORTS = "access", "fabric"
_FIRST_LOCATOR = Family.IPV6.parse("2001:db8::")


class Gateway:
    def __init__(self, circle: ring.Ring, count: int, locators: Workload, seed: int) -> None:
        self._circle = circle
        self._count = count
        self._locators = locators
        self._seed = seed

    def destinations(self, count: int) -> bpf.Destinations:
        return np.array(tenants.destinations(self._count, count, self._seed), bpf.DESTINATION)

    def time(self, destinations: bpf.Destinations, packets: int) -> float:
        seed = frames.tagged(frames.udp(Family.IPV4, 0, bytes(ring.NOTE_BYTES)), 1)
        return self._circle.circulate(OURS, "access", seed, destinations, packets)

    def compare(self, destinations: int, packets: int, runs: int) -> Row:
        ours = self.destinations(destinations)
        plain = bpf.packed(Family.IPV6, self._locators.destinations(Family.IPV6, destinations))
        title = f"SRv6 gateway on one core, {self._count:,} tenants, into tunnels and out in turn"
        row = Row(title, "Mpps", higher_is_better=True)
        for _ in range(runs):
            row.add(OURS, self.time(ours, packets))
            for name, contender in BASELINES.items():
                row.add(name, self._circle.time(contender, Family.IPV6, plain, packets))
        return row


@contextmanager
def prepared(count: int, seed: int = 0) -> Iterator[Gateway]:
    # One route for each tenant, where the gateway has a hundred.
    prefixes = [Prefix(_FIRST_LOCATOR | number << 80, 48) for number in range(count)]
    locators = Workload(Table("locators", {Family.IPV6: prefixes}), seed)
    device = XdpDevice(DEFAULT_TRIE_MIB << 20)

    def forwarded() -> int:
        return asyncio.run(device.counters())[Reason.FORWARDED]

    with Testbed() as bed, ring.rigged(bed, forwarded) as (circle, programs):
        bed.add_nexthops()
        bed.load(batch_of(locators.routes))
        for port in _PORTS:
            cable(bed.router, port, bed.wire, f"{port}-end")
        try:
            asyncio.run(_fill(device, count, *(ring.index_of(bed.router, p) for p in _PORTS)))
            for port in _PORTS:
                ring.put_program(bed.router, port, device.program_fd)
                ring.put_program(bed.wire, f"{port}-end", programs.program_fd(f"reflect_{port}"))
            yield Gateway(circle, count, locators, seed)
        finally:
            asyncio.run(device.close())


async def _fill(device: XdpDevice, count: int, access: int, fabric: int) -> None:
    await device.connect(print)
    config = Config(device.max_group_weight, device.checks_reverse_path, device.features)
    await Sync(device).apply(Fib(tenants.state(count, access, fabric), config).update())
