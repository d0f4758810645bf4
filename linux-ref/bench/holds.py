"""Measures the longest time that the controller's loop is held up, in each kind of its work."""

import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from bench import hold_meter, names
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import Prefix, TableFamily
from bench.testbed import PATIENCE, Testbed, WrongAnswer, batch_of, nexthop_id, require_offloaded
from bench.workload import Workload
from rig.router import RigRouter
from rig.waiting import until

# The share of the routes that is withdrawn and comes back, or changes while events are lost.
_CHURNED = 10
_SMALL_BUFFER = "--event-buffer-kib=64"
_LISTS = "neighbours", "nexthops", "interfaces", "tables"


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
    return merged([_one_round(workload, flags) for _ in range(plan.runs)])


def _one_round(workload: Workload, flags: Sequence[str]) -> list[Row]:
    churned = {
        family: dict(islice(hops.items(), 0, None, _CHURNED))
        for family, hops in workload.routes.items()
    }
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


def _withdrawal(routes: dict[TableFamily, dict[Prefix, int]]) -> str:
    return "".join(
        f"route del {family.show(network)}/{length}\n"
        for family, hops in routes.items()
        for network, length in hops
    )
