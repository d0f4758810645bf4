"""Compares the gateway with the kernel's own SRv6, for the same tenants in real VLANs and VRFs.

Where the kernel lacks one of those, both sides run in the guest, as `python -m bench.srv6`.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from bench import gateway, names, results, ring, tenants
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.testbed import PATIENCE, ROUTER_MAC, WrongAnswer
from guest import features, machine

NEEDS = frozenset({"srv6", "vlan", "vrf"})
_ACCESS, _FABRIC = "trunk", "core"
# Each has a tunnel of its own. Under emulation, setting up ten for each tenant takes too long.
_GUEST_ROUTES = 2


def is_native() -> bool:
    return features.present() >= NEEDS


def rows(plan: BenchPlan) -> Iterator[Row]:
    yield measure(plan, tenants.ROUTES) if is_native() else _in_guest(plan)


def measure(plan: BenchPlan, routes: int) -> Row:
    title = f"SRv6 gateway on one core, {plan.tenants:,} tenants of {routes} routes"
    row = Row(title, "kpps", higher_is_better=True, key=names.SRV6)
    with gateway.prepared(plan.tenants, routes) as ours:
        _add_kernels_gateway(ours)
        circle, targets = ours.circle, ours.destinations(plan.destinations, plan.seed)
        kernel = ring.Circuit(names.KERNEL, gateway.SEED, _ACCESS)
        turns = {
            OURS: partial(ours.time, targets),
            names.KERNEL_SRV6: partial(circle.circulate, kernel, targets),
        }
        circle.compare(row, turns, plan.runs, plan.packets)
    row.samples = {name: [1000 * rate for rate in rates] for name, rates in row.samples.items()}
    return row


def _add_kernels_gateway(ours: gateway.GatewayBench) -> None:
    bed, router = ours.bed, ours.bed.router
    for port, reflector in ((_ACCESS, "reflect_access"), (_FABRIC, "reflect_fabric")):
        bed.cable(port, f"{port}-end")
        router.ip(f"link set {port} address {ROUTER_MAC}")
        ours.circle.reflect(f"{port}-end", reflector)
    # With VRFs, this spares each IPv4 packet a second lookup, of its source.
    router.sysctl("ipv4/conf/all/accept_local", 1)
    router.sysctl("ipv6/seg6_flowlabel", 1)
    script = tenants.script(ours.count, ours.routes, _ACCESS, _FABRIC)
    bed.load(script.vrfs)
    router.sysctl("vrf/strict_mode", 1)
    # The tenants send only IPv4, and IPv6 makes each new link walk every table.
    router.sysctl("ipv6/conf/default/disable_ipv6", 1)
    bed.load(script.vlans + script.routes)


def _in_guest(plan: BenchPlan) -> Row:
    packets = plan.emulated_packets
    plan = replace(plan, packets=packets, destinations=min(plan.destinations, packets))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        saved = Path(scratch, "results.json")
        command = [sys.executable, "-m", "bench.srv6", json.dumps(asdict(plan)), str(saved)]
        if machine.run(command, shared=[Path(scratch)], output=output, timeout=PATIENCE):
            output.seek(0)
            said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise WrongAnswer(f"in the guest: {said}")
        run = results.load(saved)
    (row,) = run.rows
    row.title += ", emulated"
    row.notes.append(
        f"Both sides ran in a QEMU guest: Linux {run.machine.kernel} on {run.machine.cpu}."
    )
    return row


if __name__ == "__main__":
    row = measure(BenchPlan(**json.loads(sys.argv[1])), _GUEST_ROUTES)
    results.save(Path(sys.argv[2]), results.Run("", results.machine(), {}, [row]))
