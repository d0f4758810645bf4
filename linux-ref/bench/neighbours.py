"""Measures what many neighbours cost the controller: memory, idle time, a restart and holds.

They are stale, as those of a quiet link are, so the controller must watch each for traffic.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from bench import frames, holds, names
from bench.loading import resident_bytes
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import PATIENCE, ROUTER_MAC, Testbed, WrongAnswer
from rig.router import RigRouter

MOST = 60_000
_SUBNETS = {TableFamily.IPV4: ("198.19.0.0", 16), TableFamily.IPV6: ("2001:2:0:100::", 64)}
_FIRST_HOST = 10
_NEIGHBOUR_TABLES = "ipv4_neighbours", "ipv6_neighbours"
# Linux would otherwise remove the stale neighbours after a minute.
_STALE_SECONDS = 86_400


def rows(plan: BenchPlan) -> Iterator[Row]:
    memory = Row(names.NEIGHBOUR_MEMORY, "bytes a neighbour", key=names.NEIGHBOUR_MEMORY)
    idle = Row(names.NEIGHBOUR_IDLE, "% of a core", key=names.NEIGHBOUR_IDLE)
    restart = Row(names.NEIGHBOUR_RESTART, "seconds", key=names.NEIGHBOUR_RESTART)
    held = []
    for _ in range(plan.runs):
        with Testbed() as bed, ExitStack() as undo:
            _prepare(bed)
            router = undo.enter_context(bed.controller())
            _timed_start(router)
            without = _resident(router)
            bed.load(_batch(plan.neighbours))
            router.wait(PATIENCE)
            sizes = [_inspect(bed, router, plan.neighbours)]
            idle.add(OURS, 100 * _idle_share(router, plan.idle_seconds))

            router.stop()
            router.cli("detach", *router.target_flags())
            restart.add(names.FIRST_LOAD, _timed_start(router))
            sizes.append(_inspect(bed, router, plan.neighbours))
            router.stop_controller()
            restart.add(OURS, _timed_start(router))
            if writes := router.status()["writes"]:
                raise WrongAnswer(f"the restart wrote {writes:,} entries")
            sizes.append(_inspect(bed, router, plan.neighbours))
            memory.add(OURS, (max(sizes) - without) / plan.neighbours)
        held.append(_holds(plan.neighbours))
    for row in (memory, idle, restart, *holds.merged(held)):
        row.workload = f"{plan.neighbours:,} stale neighbours on one port, half of them IPv6"
        yield row


def _holds(count: int) -> list[Row]:
    with Testbed() as bed, ExitStack() as undo:
        _prepare(bed)
        metered, title = holds.MeteredRouter(bed, (), undo), names.NEIGHBOUR_HOLD
        metered.router.start()
        with metered.doing("following a load", title):
            bed.load(_batch(count))
        with metered.doing("API calls", title):
            metered.ask()
        with metered.doing("verify", title):
            metered.verify()
        with metered.doing("a restart and an audit", title):
            metered.restart("--audit-every=1")
            metered.await_audit()
        with metered.doing("a link going down", title):
            bed.router.ip("link set out0 down")
        return metered.rows


def _prepare(bed: Testbed) -> None:
    bed.add_nexthops()
    for family, (network, length) in _SUBNETS.items():
        bed.router.ip(f"address add {family.show(family.parse(network) + 1)}/{length} dev out0")
        bed.router.sysctl(f"{family.label.lower()}/neigh/out0/gc_stale_time", _STALE_SECONDS)


def _host(number: int) -> tuple[TableFamily, int, str]:
    family = list(_SUBNETS)[number % 2]
    mac = (0x0200_0100_0000 + number).to_bytes(6, "big").hex(":")
    return family, family.parse(_SUBNETS[family][0]) + _FIRST_HOST + number, mac


def _batch(count: int) -> str:
    """Linux does not count externally learned ones against the whole machine's gc_thresh3."""
    return "".join(
        f"neigh replace {family.show(address)} lladdr {mac} dev out0 nud stale extern_learn\n"
        for family, address, mac in map(_host, range(count))
    )


def _timed_start(router: RigRouter) -> float:
    started = time.monotonic()
    router.start(PATIENCE)
    return time.monotonic() - started


def _resident(router: RigRouter) -> int:
    assert router.controller
    return resident_bytes(router.controller.pid)


def _idle_share(router: RigRouter, seconds: float) -> float:
    """All of the controller's CPU time, and not only what the neighbours add."""
    assert router.controller
    process = psutil.Process(router.controller.pid)
    before, started = sum(process.cpu_times()[:2]), time.monotonic()
    time.sleep(seconds)
    return float(sum(process.cpu_times()[:2]) - before) / (time.monotonic() - started)


def _inspect(bed: Testbed, router: RigRouter, count: int) -> int:
    """Checks that the data plane has them all and reaches some. Returns the resident bytes."""
    tables = router.status()["tables"]
    if (held := sum(tables[name]["used"] for name in _NEIGHBOUR_TABLES)) < count:
        raise WrongAnswer(f"only {held:,} of {count:,} neighbours are offloaded")
    numbers = {0, 1, count // 2, count - 2, count - 1} & set(range(count))
    before = router.forwarded()
    with frames.sender(bed.wire, "gen0") as sender, frames.tap(bed.wire, "sink0") as sink:
        sink.settimeout(20)
        for family, address, mac in map(_host, numbers):
            sender.send(frames.udp(family, address, b"host"))
            # The router's own ND and MLD share the link.
            while (frame := sink.recv(2048))[0] & 1:
                pass
            macs = {"to_mac": mac, "from_mac": ROUTER_MAC}
            if frame != frames.udp(family, address, b"host", ttl=frames.TTL - 1, **macs):
                raise WrongAnswer(f"a wrong frame came out for a neighbour: {frame.hex()}")
    if router.forwarded() - before != len(numbers):
        raise WrongAnswer("the data plane did not forward the packets to the neighbours")
    return _resident(router)
