"""Checks that the loop handles a failure first, bounds its backlog, and fills a device early."""

import asyncio
import socket
import threading
import time
import traceback
from contextlib import closing
from itertools import pairwise
from unittest.mock import AsyncMock

import pytest

from fibmirror.config.options import Options
from fibmirror.config.ports import PortList
from fibmirror.kernel import prefix
from fibmirror.kernel.ports import Port
from fibmirror.kernel.tables import RoutingTables
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.mirror.loop import Mirror
from fibmirror.netlink import ethtool, rules
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import Health
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.ports import XdpPorts
from fibmirror.translate.config import Config
from system.gateways import LINKS, add_gateways, eventually, ports_in_use


class Diary:
    """A device and its ports, which note what is asked of them among the costly things."""

    name = "diary"

    def __init__(self):
        self.notes = []
        self.failed = set()
        self.tell_kernel = lambda: None

    async def connect(self, on_loss):
        pass

    async def read(self):
        return {}

    async def write(self, changes, installed):
        self.notes += [table for (table, _), entries in changes.items() for _ in entries]

    queue = write
    adjacencies_in_a_poll = 1000
    routes_in_order = 0
    is_loading = False

    async def used_adjacencies(self, among):
        return set()

    def capacity(self, table):
        return None

    def health(self):
        return Health()

    async def prepare(self):
        pass

    def housekeep(self):
        pass

    def start(self, wake):
        self.wake = wake

    def warnings(self):
        return []

    def failing(self):
        return self.failed

    async def reconcile(self, state, filled):
        state.ports.become({state.link_named(f"e{n}").index: Port(n) for n in LINKS})
        if self.failed:
            self.failed = set()
            self.tell_kernel()


def spy(monkeypatch, owner, name, note):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: note() or real(*args, **named))


def network(router, wire, routes, primary):
    add_gateways(router, wire)
    networks = [f"198.18.{n >> 8}.{n & 255}/32" for n in range(routes)]
    ways = f"{primary} metric 1", "nhid 3 metric 2"
    router.ip("\n".join(f"route add {each} {way}" for each in networks for way in ways))


async def started(watcher, diary):
    """A mirror into the diary, and the task that runs it."""
    mirror = Mirror(watcher, Synchronizer(diary), diary, Config())
    await mirror.writer.connection.open()
    return mirror, asyncio.create_task(mirror.run())


async def stop(running):
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("routes", [10, 3000])
@pytest.mark.parametrize(
    ("primary", "failure", "moves_to"),
    [
        ("nhid 12", "link", 2),
        ("nhid 12", "neighbour", 2),
        ("nhid 12", "switch port", 2),
        ("nhid 1", "link", 3),
        ("nhid 1", "switch port", 3),
        ("via 10.0.1.2", "link", 3),
    ],
)
def test_the_way_around_is_written_before_any_request_scan_or_route(
    monkeypatch, routes, primary, failure, moves_to
):
    diary = Diary()

    async def play(router, wire, watcher):
        mirror, running = await started(watcher, diary)
        await mirror.waiters.wait(120)
        assert 1 in ports_in_use(mirror.writer.sync)
        # A tick that was due would rightly come first, as it does not know of the failure.
        mirror._wakeup.next_tick = mirror._follower._poller._next_thorough = float("inf")
        await asyncio.sleep(0.05)
        seen = []

        def note():
            diary.notes.append("something costly")
            seen.append(ports_in_use(mirror.writer.sync))

        for owner, name in ((Netlink, "_send"), (RoutingTables, "_rewrite"), (Diary, "reconcile")):
            spy(monkeypatch, owner, name, note)
        diary.notes.clear()
        if failure == "link":
            router.ip("link set e1 down")
        elif failure == "neighbour":
            router.ip("neigh change 10.0.1.2 dev e1 nud failed")
        else:
            diary.failed = {"e1"}
            diary.tell_kernel = lambda: (wire.ip("link set w1 down"), router.ip("link show e1"))
            diary.wake()
        await mirror.waiters.wait(120)
        await stop(running)
        return seen, mirror.stats

    with Namespace() as router, Namespace() as wire:
        network(router, wire, routes, primary)
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            seen, stats = asyncio.run(play(router, wire, watcher))

    urgent = diary.notes[: stats.last_failover_writes]
    assert stats.failovers == 1
    # A link that is set down also takes the nexthop of its connected route.
    expected = ["nexthops"] * (1 + (failure == "link"))
    # The group keeps a failed neighbour's adjacency so that it is resolved, and that now punts.
    assert list(map(str, urgent)) == ["adjacencies"] * (failure == "neighbour") + expected
    assert seen and all(ports == {moves_to} for ports in seen)


class BusyKernel:
    """Holds up the requests that need the RTNL, and notes any that the loop's own thread makes."""

    def __init__(self, monkeypatch):
        self.on_the_loop = []
        self.held_in = ""  # a function whose requests wait
        self.is_holding, self.is_free = threading.Event(), threading.Event()
        self._loop_thread = threading.current_thread()
        for owner, name in ((Netlink, "_send"), (ethtool, "_exchange")):
            spy(monkeypatch, owner, name, self._request)

    def _request(self):
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if threading.current_thread() is self._loop_thread:
            self.on_the_loop.append(callers)
        elif self.held_in in callers:
            self.is_holding.set()
            self.is_free.wait(120)


def test_a_request_that_waits_for_the_kernel_delays_no_answer_and_no_failover(monkeypatch):
    async def play(router, watcher, device, ports):
        mirror = Mirror(watcher, Synchronizer(device), ports, Config())
        await mirror.writer.connection.open()
        kernel, sync = BusyKernel(monkeypatch), mirror.writer.sync
        running = asyncio.create_task(mirror.run())
        first, second = (socket.if_nametoindex(name) for name in ("e1", "e2"))
        try:
            for held_in in ("_read_ports", "_links", "_scan"):
                router.ip("neigh replace 10.0.1.2 lladdr 02:00:00:00:00:01 dev e1")
                await mirror.waiters.wait(120)
                assert ports_in_use(sync) == {first, second}
                kernel.is_holding.clear()
                kernel.is_free.clear()
                kernel.held_in = held_in
                router.ip(f"link set e3 alias {held_in}\nlink add {held_in} type veth")
                await eventually(kernel.is_holding.is_set)
                router.ip("neigh change 10.0.1.2 dev e1 nud failed")
                await eventually(lambda: first not in ports_in_use(sync))
                assert second in ports_in_use(sync)
                assert [each["up"] for each in ports.describe(watcher.state)] == [True] * 3
                kernel.is_free.set()
            router.ip("link set e1 down")
            watcher.state.resync_reason = "a test"
            await mirror.waiters.wait(120)
        finally:
            kernel.is_free.set()
            await stop(running)
            await device.close()
        assert (kernel.on_the_loop, mirror.stats.internal_errors) == ([], 0)

    with Namespace() as router, Namespace() as wire:
        network(router, wire, 10, "nhid 12")
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            device = XdpDevice(0)
            wanted = PortList(Options(target="xdp", ports=("e1", "e2", "e3"), xdp_mode="generic"))
            with closing(XdpPorts(wanted, device)) as ports:
                asyncio.run(play(router, watcher, device, ports))


def test_an_answer_that_an_event_has_overtaken_is_asked_for_again(monkeypatch):
    async def play(router, watcher):
        mirror, running = await started(watcher, Diary())
        await mirror.waiters.wait(120)
        dump, has_answer, may_return = rules.dump, threading.Event(), threading.Event()

        def slow_dump(channel, family):
            found = dump(channel, family)
            has_answer.set()
            may_return.wait(120)
            return found

        monkeypatch.setattr(rules, "dump", slow_dump)
        router.ip("rule add priority 5 table 5")
        await eventually(has_answer.is_set)
        router.ip("rule add priority 6 table 6")
        await eventually(lambda: not watcher.has_events)
        may_return.set()
        await mirror.waiters.wait(120)
        await stop(running)

    with Namespace() as router, Namespace() as wire:
        network(router, wire, 1, "nhid 1")
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            asyncio.run(play(router, watcher))
    assert {5, 6} <= {rule.table for rule in watcher.state.rules[Family.IPV4]}


def test_linux_learns_of_a_switchs_failed_port_before_many_nexthops_are_rewritten():
    diary = Diary()

    async def play(router, wire, watcher):
        mirror, running = await started(watcher, diary)
        await mirror.waiters.wait(120)

        def tell_kernel():
            diary.notes.append("told")
            wire.ip("link set w1 down")
            router.ip("link show e1")

        diary.notes.clear()
        diary.failed, diary.tell_kernel = {"e1"}, tell_kernel
        diary.wake()
        await mirror.waiters.wait(120)
        await stop(running)

    with Namespace() as router, Namespace() as wire:
        network(router, wire, 1, "nhid 12")
        group = "nexthop add id {0} group 1/2\nroute add 198.19.{1}.{2} nhid {0}"
        router.ip("\n".join(group.format(n, *divmod(n, 256)) for n in range(100, 2100)))
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            asyncio.run(play(router, wire, watcher))
    assert diary.notes[0] is tables.ADJACENCIES
    assert diary.notes[diary.notes.index("told") :].count(tables.NEXTHOPS) > 100


@pytest.mark.parametrize("groups", [10, 50, 500])
def test_a_nexthop_that_leaves_its_groups_is_one_failover_of_all_their_writes(groups):
    diary = Diary()

    async def play(router, watcher):
        mirror, running = await started(watcher, diary)
        await mirror.waiters.wait(120)
        diary.notes.clear()
        router.ip("nexthop del id 1")
        await mirror.waiters.wait(120)
        await stop(running)
        return mirror.stats

    with Namespace() as router, Namespace() as wire:
        add_gateways(router, wire)
        group = "nexthop add id {0} group 1/2\nroute add 198.19.{1}.{2} nhid {0}"
        router.ip("\n".join(group.format(n, *divmod(n, 256)) for n in range(100, 100 + groups)))
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            stats = asyncio.run(play(router, watcher))
    assert stats.failovers == 1
    assert diary.notes[: stats.last_failover_writes].count(tables.NEXTHOPS) == groups


@pytest.mark.parametrize(("bound", "grows"), [(1000, False), (1_000_000, True)])
def test_the_backlog_grows_only_below_its_bound(monkeypatch, bound, grows):
    monkeypatch.setattr("fibmirror.mirror.follower._MAX_BACKLOG", bound)
    diary, burst, backlogs = Diary(), 20_000, []

    async def play(router, watcher):
        mirror, running = await started(watcher, diary)
        await mirror.waiters.wait(120)
        before, mirror._wakeup.next_tick = mirror.writer.sync.used.total(), float("inf")
        spy(monkeypatch, Watcher, "read", lambda: backlogs.append(mirror.writer.backlog))
        router.ip("\n".join(f"route add 198.18.{n >> 8}.{n & 255} nhid 3" for n in range(burst)))
        await mirror.waiters.wait(120)
        await stop(running)
        return mirror.writer.sync.used.total() - before

    with Namespace() as router, Namespace() as wire:
        network(router, wire, 1, "nhid 1")
        with router.entered(), closing(Watcher(1 << 25)) as watcher:
            assert asyncio.run(play(router, watcher)) >= burst - 1
            assert watcher.overruns == 0

    steps = [after - before for before, after in pairwise(backlogs) if before > 1000]
    assert (max(steps) > 0) == grows


@pytest.mark.parametrize("case", ["empty device", "failing dump", "device with entries"])
def test_only_an_empty_and_closed_device_is_written_during_the_first_dump(monkeypatch, case):
    diary, may_end, main = Diary(), threading.Event(), tables.MAIN_ROUTES[Family.IPV4]
    dump_in_parts, failures = Netlink.dump_in_parts, [OSError("cut")] * (case == "failing dump")

    def held_up(channel, kind, body, size):
        if body[0] == Family.IPV6:
            may_end.wait(120)
            if failures:
                raise failures.pop()
        yield from dump_in_parts(channel, kind, body, size)

    async def start(watcher):
        watcher.dump_early()
        return await started(watcher, diary)

    async def finish(mirror, running):
        await mirror.waiters.wait(120)
        await stop(running)
        assert not mirror.stats.internal_errors
        return mirror.writer.sync.installed

    async def play(router, watcher):
        if case == "device with entries":
            with closing(Watcher(1 << 24)) as earlier:
                installed = await finish(*await start(earlier))
            diary.read = AsyncMock(return_value=installed)
            diary.notes.clear()
        monkeypatch.setattr(Netlink, "dump_in_parts", held_up)
        mirror, running = await start(watcher)
        sync = mirror.writer.sync
        try:
            deadline = time.monotonic() + 120
            while len(watcher.state.routes.table((Family.IPV4, MAIN_TABLE))) < 6000 or (
                case != "device with entries" and sync.used[main] < 2500
            ):
                assert time.monotonic() < deadline
                await asyncio.sleep(0.01)
            assert bool(diary.notes) == (case != "device with entries")
            assert tables.INTERFACES not in diary.notes
            assert "a dump of the kernel" in mirror.convergence.waiting_for
            router.ip("""
                route del 198.18.0.0/32 metric 1
                route del 198.18.0.0/32 metric 2
                route replace blackhole 198.18.0.1/32 metric 1
                route add 198.19.0.0/16 nhid 3
            """)
        finally:
            may_end.set()
        return await finish(mirror, running)

    with Namespace() as router, Namespace() as wire:
        network(router, wire, 6000, "nhid 1")
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            installed = asyncio.run(play(router, watcher))

    (routes,) = (entries for (table, _), entries in installed.items() if table is main)
    assert len(routes) == 6000 + len(LINKS)
    assert prefix.parse("198.18.0.0/32") not in routes
    assert routes[prefix.parse("198.18.0.1/32")] == Stop(Reason.BLACKHOLE)
    assert prefix.parse("198.19.0.0/16") in routes
    assert tables.INTERFACES in {table for table, _ in installed}
    if case == "device with entries":
        assert diary.notes.count(main) == 3
