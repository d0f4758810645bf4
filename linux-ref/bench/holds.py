"""Measures the longest time that the controller's loop is held up, in each kind of its work."""

import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice, permutations
from pathlib import Path

from bench import hold_meter, names
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import Prefix, TableFamily
from bench.testbed import PATIENCE, Testbed, WrongAnswer, batch_of, nexthop_id, require_offloaded
from bench.workload import Workload
from fibmirror.kernel.values import Family
from fibmirror.pipeline.tables import MAIN_ROUTES
from rig.router import RigRouter
from rig.waiting import until

# The share of the routes that is withdrawn and comes back, or changes while events are lost.
_CHURNED = 10
_SMALL_BUFFER = "--event-buffer-kib=64"
_LISTS = "neighbours", "nexthops", "interfaces", "tables"
_V4 = TableFamily.IPV4
_EXITS, _GATEWAYS, _GROUPS, _FIRST_GROUP = 3, 128, 10_000, 100_000
_MOST_ROUTES_OF_PAIRS = 100_000
_BLOCKLIST = """
flush ruleset
table ip blocklist {{
    set blocked {{ type ipv4_addr; flags interval; elements = {{ {} }}; }}
    chain early {{ type filter hook prerouting priority raw; ip saddr @blocked drop; }}
}}
"""

Routes = dict[TableFamily, dict[Prefix, int]]


class MeteredRouter:
    """A controller under the meter, and a row for each kind of work that it is given."""

    def __init__(self, bed: Testbed, flags: Sequence[str], undo: ExitStack) -> None:
        self._log = Path(undo.enter_context(tempfile.TemporaryDirectory()), "holds")
        self.router = undo.enter_context(bed.controller(flags))
        self.router.program = [sys.executable, "-m", hold_meter.__name__, self._log]
        self.rows: list[Row] = []

    @contextmanager
    def doing(self, work: str, title: str = names.HOLD) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.router.wait(PATIENCE)
        holds = [each for each in hold_meter.read(self._log) if each.ended > began]
        row = Row(title, "ms", key=title, axis="work", point=work)
        for kinds in ((hold_meter.CALLBACK, hold_meter.LOCK), (hold_meter.ASLEEP,)):
            among = (each for each in holds if each.kind in kinds)
            worst = max(among, key=lambda each: each.seconds, default=None)
            if hold_meter.ASLEEP not in kinds:
                row.add(OURS, 1000 * (worst.seconds if worst else hold_meter.LEAST_NOTED))
            if worst and worst.seconds > names.LONGEST_HOLD_MS / 1000:
                row.notes.append(
                    f"{work}: {1000 * worst.seconds:.0f} ms, {worst.kind}, {worst.where}"
                )
        self.rows.append(row)

    def ask(self) -> None:
        """Makes the calls of a monitoring system, and those of an operator who looks around."""
        api = self.router.api
        api.status()
        api.request("GET", "/metrics")
        api.lookup("198.18.1.10", iif="in0")
        for kind in _LISTS:
            api.call("GET", kind)
        for wanted in ({}, {"dev": "out0"}, {"offloaded": False}):
            api.call("GET", "routes", socket_timeout=PATIENCE, **wanted)

    def verify(self) -> None:
        if differences := self.router.api.verify()["differences"]:
            raise WrongAnswer(f"verify found differences: {differences}")

    def restart(self, *flags: str) -> None:
        self.router.stop_controller()
        self.router.flags += flags
        self.router.start(PATIENCE)

    def await_audit(self) -> None:
        until(lambda: self.router.status()["faults"]["audits"], "an audit", PATIENCE)


def merged(rounds: Sequence[Sequence[Row]]) -> Iterator[Row]:
    for first, *others in zip(*rounds, strict=True):
        for row in others:
            first.samples[OURS] += row.samples[OURS]
            first.notes += row.notes
        yield first


def rows(workload: Workload, plan: BenchPlan, flags: Sequence[str]) -> Iterator[Row]:
    def one_round() -> list[Row]:
        return [
            *_daily_work(workload, flags),
            *_large_changes(workload, plan.blocked, flags),
            *_inline_routes(workload, flags),
            *_many_nexthops(workload, flags),
        ]

    return merged([one_round() for _ in range(plan.runs)])


def _share(workload: Workload, first: int) -> Routes:
    return {
        family: dict(islice(hops.items(), first, None, _CHURNED))
        for family, hops in workload.routes.items()
    }


def _daily_work(workload: Workload, flags: Sequence[str]) -> list[Row]:
    churned = _share(workload, 0)
    with Testbed(hops=workload.hops) as bed, ExitStack() as undo:
        bed.add_nexthops()
        metered = MeteredRouter(bed, flags, undo)
        router = metered.router
        router.start()
        with metered.doing("following a load"):
            bed.load(batch_of(workload.routes))
        with metered.doing("following withdrawals"):
            bed.load(_withdrawal(churned))
            bed.load(batch_of(churned))
        with metered.doing("API calls"):
            metered.ask()
        with metered.doing("verify"):
            metered.verify()
        with metered.doing("a restart"):
            metered.restart(_SMALL_BUFFER)
        with metered.doing("a resync"):
            _unheard(bed, router, _withdrawal(churned))
            _unheard(bed, router, batch_of(churned))
        router.stop()
        router.cli("detach", *router.target_flags())
        with metered.doing("a cold start"):
            metered.restart("--audit-every=1")
        with metered.doing("an audit"):
            metered.await_audit()
        require_offloaded(router, workload.size)
        bed.router.sysctl("ipv4/nexthop_compat_mode", 0)
        with metered.doing("a nexthop going with its routes"):
            bed.router.ip(f"nexthop del id {nexthop_id(next(iter(workload.routes)), 0)}")
        with metered.doing("a link going with all routes"):
            bed.router.run("ip link set out0 down", timeout=PATIENCE)
        router.stop_controller()
        return metered.rows


def _large_changes(workload: Workload, blocked: int, flags: Sequence[str]) -> list[Row]:
    gone, moved = _share(workload, 0), _share(workload, 1)
    family, routes = max(workload.routes.items(), key=lambda each: len(each[1]))
    table = MAIN_ROUTES[Family[family.name]].name
    with Testbed(hops=workload.hops) as bed, ExitStack() as undo:
        bed.add_nexthops()
        bed.load(batch_of(workload.routes))
        metered = MeteredRouter(bed, flags, undo)
        router = metered.router
        router.start(PATIENCE)
        with metered.doing("a large set coming and being replaced"):
            for host in (0, 8):
                _block(bed, blocked, host)
                router.wait(PATIENCE)
        router.stop_controller()
        bed.load(_withdrawal(gone) + _to_other_hops(moved, workload.hops))
        with metered.doing("a restart with that set, after many changes"):
            metered.restart(f"--capacity={table}={len(routes) - len(gone[family]) // 2}")
        with metered.doing("that set going"):
            bed.router.run("nft flush ruleset", timeout=PATIENCE)
        with metered.doing("a table's first overflow"):
            bed.load(batch_of(gone))
        if not router.status()["routes"]["punted_by_reason"].get("table_full"):
            raise WrongAnswer("the table did not overflow")
        with metered.doing("verify with a full table"):
            metered.verify()
        with metered.doing("a restart with a full table"):
            metered.restart()
        router.stop_controller()
        bed.empty()
        return metered.rows


def _inline_routes(workload: Workload, flags: Sequence[str]) -> list[Row]:
    """All the routes have one gateway, and later one backup, as from two BGP peers."""

    def through(gateway: int, most: int | None = None) -> str:
        return "".join(
            f"route add {family.show(network)}/{length} metric {10 + gateway} {via}\n"
            for family, hops in workload.routes.items()
            for via in [bed.via(family, gateway)]
            for network, length in islice(hops, most)
        )

    with Testbed(exits=2) as bed, ExitStack() as undo:
        bed.add_nexthops()
        for family in TableFamily:
            bed.router.sysctl(f"{family.label.lower()}/conf/all/ignore_routes_with_linkdown", 1)
        bed.router.sysctl("ipv6/conf/out0/keep_addr_on_down", 1)
        bed.router.sysctl("ipv6/route/skip_notify_on_dev_down", 1)
        bed.load(through(0))
        metered = MeteredRouter(bed, flags, undo)
        metered.router.start(PATIENCE)
        for work, state in (("going from", "down"), ("returning to", "up")):
            with metered.doing(f"a carrier {work} all routes"):
                bed.wire.ip(f"link set sink0 {state}")
        with metered.doing("following a load of backups"):
            bed.load(through(1))
        with metered.doing("routes returning just after a flush"):
            bed.load(f"link set out0 down\nlink set out0 up\n{through(0, 1000)}")
        metered.router.stop_controller()
        bed.router.run("ip link set out1 down", timeout=PATIENCE)
        return metered.rows


def _many_nexthops(workload: Workload, flags: Sequence[str]) -> list[Row]:
    """Gateway N is on exit N modulo 3. These are the failures of `make failover`."""
    family, routes = max(workload.routes.items(), key=lambda each: len(each[1]))
    prefixes = [f"{family.show(x)}/{n}" for x, n in islice(routes, _MOST_ROUTES_OF_PAIRS)]
    ids = [nexthop_id(family, number) for number in range(_GATEWAYS)]
    pairs = [(ids[a], ids[b]) for a, b in permutations(range(_GATEWAYS), 2) if (a - b) % _EXITS]
    groups = zip(range(_FIRST_GROUP, _FIRST_GROUP + _GROUPS), prefixes, permutations(ids[1:], 2))  # noqa: B905
    found = []
    for work, batch, failure in (
        (
            f"a link going under {_GATEWAYS} gateways",
            "".join(
                f"route add {each} metric {10 + rank} nhid {number}\n"
                for each, pair in zip(prefixes, cycle(pairs))
                for rank, number in enumerate(pair)
            ),
            "link set out0 down",
        ),
        (
            f"a nexthop going from {_GROUPS:,} groups",
            "".join(
                f"nexthop add id {n} group {ids[0]}/{a}/{b}\nroute add {each} nhid {n}\n"
                for n, each, (a, b) in groups
            ),
            f"nexthop del id {ids[0]}",
        ),
    ):
        with Testbed(exits=_EXITS, hops=_GATEWAYS) as bed, ExitStack() as undo:
            bed.router.sysctl("ipv4/nexthop_compat_mode", 0)
            bed.add_nexthops()
            bed.load(batch)
            metered = MeteredRouter(bed, flags, undo)
            metered.router.start(PATIENCE)
            with metered.doing(work):
                bed.router.run(f"ip {failure}", timeout=PATIENCE)
            found += metered.rows
    return found


def _block(bed: Testbed, count: int, host: int) -> None:
    """Replaces the ruleset by one that drops so many prefixes, none of them in two of its lists."""
    first = _V4.parse("16.0.0.0") + host
    listed = ", ".join(f"{_V4.show(first + (n << 12))}/30" for n in range(count))
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(_BLOCKLIST.format(listed))
        script.flush()
        bed.router.run(["nft", "-f", script.name], timeout=PATIENCE)


def _to_other_hops(routes: Routes, hops: int) -> str:
    moved = {x: {at: (hop + 1) % hops for at, hop in each.items()} for x, each in routes.items()}
    return batch_of(moved).replace("route add", "route replace")


def _unheard(bed: Testbed, router: RigRouter, batch: str) -> None:
    """Makes changes while the controller is stopped, so that it loses their events."""
    assert router.controller
    before = router.status()["resyncs"]
    router.controller.send_signal(signal.SIGSTOP)
    try:
        bed.load(batch)
    finally:
        router.controller.send_signal(signal.SIGCONT)
    router.wait(PATIENCE)
    if router.status()["resyncs"] == before:
        raise WrongAnswer("no events were lost, so no resync was measured; give a larger table")


def _withdrawal(routes: Routes) -> str:
    return "".join(
        f"route del {family.show(network)}/{length}\n"
        for family, hops in routes.items()
        for network, length in hops
    )
