"""A large ruleset or set is written in portions, and delays no failover. Work is counted."""

import asyncio
import json
import socket
import threading
import time
from collections import Counter
from contextlib import closing
from unittest.mock import Mock

import pytest

from bench import bpf, frames
from bench.table import TableFamily
from fibmirror.config.options import Options
from fibmirror.config.ports import PortList
from fibmirror.guard.pending import ChangeKind
from fibmirror.kernel.values import Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.mirror.firewall import FirewallFollower
from fibmirror.mirror.loop import Mirror
from fibmirror.netlink.nftables.elements import ElementKeeper
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Routed, Stop
from fibmirror.pipeline.firewall_tables import FIREWALL, SETS
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.targets.xdp import slices
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.ports import XdpPorts
from fibmirror.targets.xdp.program import XdpProgram
from fibmirror.translate.config import Config
from fibmirror.translate.firewall import ROWS_IN_A_ROUND
from system.firewall.walls import forward_chain
from system.gateways import add_gateways, eventually, ports_in_use

ROWS, PATIENCE = FIREWALL[Family.IPV4], 120
BESIDES = 3  # the rows that a ruleset takes beside those of its rules
V4 = tables.ETHER_TYPES[Family.IPV4]
FOR_A_NEW_LINK = "\ninsert rule inet t c iifname m0 ip ttl 9 drop"


def drops(count, first=11):
    return forward_chain(*(f"ip saddr {first}.{n >> 8}.{n & 255}.0/24 drop" for n in range(count)))


def blocklist(count, flags, test=""):
    listed = ", ".join(f"11.0.{n >> 8}.{n & 255}" for n in range(count))
    named = f"set s {{ type ipv4_addr; {flags} elements = {{ {listed} }}; }}"
    return forward_chain(f"{test} ip saddr @s drop", before=named)


class WatchedMirror:
    """A mirror into XDP in this process, with a group over e1 and e2, and notes of its writes."""

    def __init__(self, router, watcher, device, ports, capacities):
        self.router, self.sync = router, Synchronizer(device, capacities)
        self.mirror = Mirror(watcher, self.sync, ports, Config(asks_conntrack=True))
        self.most_in_a_round = Counter()
        self.ways_in = []  # after each write, the rows that e3 has, or why it punts
        self.probed, self.verdicts = None, set()  # a source to send from after each write
        self._mac = json.loads(router.run("ip -j link show e3").stdout)[0]["address"]
        self.sync.observers.append(self._note_round)
        self._write, device.write, device.queue = device.write, self._noting, self._noting

    def _note_round(self, changes):
        sizes = Counter()
        for (table, _), entries in changes.items():
            sizes[table] += len(entries)
        self.most_in_a_round |= sizes

    async def _noting(self, changes, installed):
        await self._write(changes, installed)
        if self.probed:
            self.verdicts.add(await self.verdict(self.probed))

        def after(section):
            merged = {**installed.get(section, {}), **changes.get(section, {})}
            return {key: action for key, action in merged.items() if action}

        for key, way_in in after((tables.INTERFACES, socket.if_nametoindex("e3"))).items():
            if key.ether_type == V4:
                now = len(after((ROWS, way_in.firewall))) if isinstance(way_in, Routed) else way_in
                self.ways_in += [now] * (self.ways_in[-1:] != [now])

    async def verdict(self, source):
        device, family = self.sync.device, TableFamily.IPV4
        frame = frames.udp(family, family.parse("8.8.8.8"), b"", to_mac=self._mac, source=source)
        before = await device.counters()
        bpf.run_once(device.program_fd, frame, port=socket.if_nametoindex("e3"))
        (reason,) = (x for x, count in (await device.counters()).items() if count != before[x])
        return reason

    async def load(self, ruleset):
        self.router.run("nft -f -", stdin=ruleset + "\n")
        await self.settle()

    async def settle(self):
        await self.mirror.waiters.wait(PATIENCE)

    def uses(self, port):
        return socket.if_nametoindex(port) in ports_in_use(self.sync)


def mirrored(play, capacities=None):
    async def run(watched):
        await watched.mirror.writer.connection.open()
        running = asyncio.create_task(watched.mirror.run())
        try:
            await watched.settle()
            await play(watched)
            assert not await watched.sync.device.differences(watched.sync.installed)
            assert not watched.mirror.stats.internal_errors
        finally:
            running.cancel()
            await asyncio.wait([running])
            await watched.sync.device.close()

    with Namespace() as router, Namespace() as wire:
        add_gateways(router, wire)
        router.ip("route add default nhid 12")
        with router.entered(), closing(Watcher(1 << 24)) as watcher:
            device = XdpDevice(8 << 20)
            wanted = PortList(Options(target="xdp", ports=("e1", "e2", "e3"), xdp_mode="generic"))
            with closing(XdpPorts(wanted, device)) as ports:
                asyncio.run(run(WatchedMirror(router, watcher, device, ports, capacities)))


def test_a_failover_is_written_while_rows_are_encoded_and_each_row_is_encoded_once(monkeypatch):
    encode, encoded = slices.encode, []
    is_encoding, may_end = threading.Event(), threading.Event()

    def held_up(rows, family, *more):
        if family is Family.IPV4:
            encoded.append(len(rows))
            is_encoding.set()
            may_end.wait(2 * PATIENCE)
        return encode(rows, family, *more)

    async def play(watched):
        monkeypatch.setattr(slices, "encode", held_up)
        try:
            watched.router.run("nft -f -", stdin=drops(2600) + "\n")
            await eventually(is_encoding.is_set)
            assert watched.uses("e1")
            watched.router.ip("neigh change 10.0.1.2 dev e1 nud failed")
            await eventually(lambda: not watched.uses("e1"))
        finally:
            may_end.set()
        await watched.settle()
        await watched.load("flush ruleset")
        assert encoded == [2600 + BESIDES]
        assert watched.most_in_a_round[ROWS] == ROWS_IN_A_ROUND
        assert [each for each in watched.ways_in if isinstance(each, int)] == [0, 2600 + BESIDES, 0]
        assert not watched.sync.used[ROWS]

    mirrored(play)


def test_a_failover_is_written_while_the_program_that_asks_conntrack_loads(monkeypatch):
    is_loading, may_end = threading.Event(), threading.Event()

    def held_up(program, path):
        is_loading.set()
        return may_end.wait(2 * PATIENCE)

    async def play(watched):
        monkeypatch.setattr(XdpProgram, "add_conntrack", held_up)
        ruleset = forward_chain("ct state established accept", policy="drop")
        loaded = asyncio.create_task(watched.load(ruleset))
        try:
            await eventually(is_loading.is_set)
            watched.router.ip("link set e1 down")
            await eventually(lambda: not watched.uses("e1"))
            assert watched.mirror.convergence.waiting_for and not loaded.done()
        finally:
            may_end.set()
        await loaded

    mirrored(play)


@pytest.mark.parametrize(("old", "new"), [(300, 300), (340, 20), (20, 340)])
def test_rulesets_that_do_not_fit_together_follow_each_other_behind_a_punt(old, new):
    async def play(watched):
        await watched.load(drops(old))
        del watched.ways_in[:-1]
        await watched.load(drops(new, first=12))
        assert watched.ways_in == [old + BESIDES, Stop(Reason.SYNCING), new + BESIDES]
        assert watched.most_in_a_round[ROWS] <= ROWS_IN_A_ROUND + 20 + BESIDES

    mirrored(play, {ROWS.name: 350})


def test_hits_stay_with_their_rule_when_the_next_ruleset_takes_over_the_counters():
    async def play(watched):
        await watched.load(drops(300))
        await eventually(lambda: not watched.mirror.hits._due.is_set())
        for ruleset in ("add rule inet t c ip saddr 12.0.0.0/24 drop", ""):
            for _ in range(7):
                assert await watched.verdict("11.1.34.1") is Reason.FILTERED
            await watched.load(ruleset)
        listing = watched.router.run("nft -a list ruleset").stdout.splitlines()
        (handle,) = (int(line.split()[-1]) for line in listing if "11.1.34.0" in line)
        totals = await watched.mirror.hits.collect()
        assert {rule.handle: count for rule, count in totals.items()} == {handle: 14}

    mirrored(play, {ROWS.name: 350})


def test_a_staging_needs_no_tick_and_keeps_no_route_from_being_reported_to_the_guard():
    async def play(watched):
        await watched.load(drops(300) + FOR_A_NEW_LINK)
        mirror, reported = watched.mirror, []
        mirror.guard.client = client = Mock(must_restore=False, waiting_for="")
        client.wants.return_value = False
        client.report.side_effect = lambda applied, *_: reported.append(
            (mirror.writer.fib.rows.behind, ChangeKind.ROUTES in applied)
        )
        mirror._wakeup.next_tick = time.monotonic() + 2 * PATIENCE
        watched.router.ip("link add m0 link e1 up type macvlan")
        await eventually(lambda: watched.ways_in[-1] != 300 + BESIDES)
        mirror.guard.client = None
        assert (True, True) in reported
        await watched.settle()

    mirrored(play)


def test_the_interfaces_punt_if_an_element_times_out_during_a_staging(monkeypatch):
    async def play(watched):
        await watched.load(drops(300) + FOR_A_NEW_LINK)
        is_preparing, may_end, prepare = asyncio.Event(), asyncio.Event(), XdpDevice.prepare

        async def held_up(device):
            is_preparing.set()
            await may_end.wait()
            await prepare(device)

        monkeypatch.setattr(XdpDevice, "prepare", held_up)
        watched.router.ip("link add m0 link e1 up type macvlan")
        await eventually(is_preparing.is_set)
        assert await watched.verdict("13.0.0.1") is Reason.FORWARDED
        with monkeypatch.context() as patched:
            patched.setattr(FirewallFollower, "expiry", time.monotonic() + 0.2)
            watched.mirror._wakeup.next_tick = time.monotonic() + 2 * PATIENCE
            watched.mirror._wakeup.set()
            await eventually(lambda: watched.ways_in[-1] == Stop(Reason.SYNCING))
            assert await watched.verdict("13.0.0.1") is Reason.SYNCING
        may_end.set()
        await watched.settle()
        assert await watched.verdict("13.0.0.1") is Reason.FORWARDED

    mirrored(play)


def test_the_old_rows_forward_while_those_for_a_new_link_come_and_while_they_go():
    async def play(watched):
        await watched.load(drops(300) + FOR_A_NEW_LINK)
        del watched.ways_in[:-1]
        watched.probed = "13.0.0.1"
        watched.router.ip("link add m0 link e1 up type macvlan")
        await watched.settle()
        before, after = watched.ways_in
        assert 300 + BESIDES == before < after == watched.sync.used[ROWS]
        assert watched.verdicts == {Reason.FORWARDED}

    mirrored(play)


def test_a_large_set_that_a_new_link_brings_into_use_comes_in_portions():
    async def play(watched):
        await watched.load(blocklist(4000, "", test="iifname m0"))
        watched.router.ip("link add m0 link e1 up type macvlan")
        await watched.settle()
        assert sum(watched.sync.used[each] for each in SETS.values()) == 4000
        assert max(watched.most_in_a_round[each] for each in SETS.values()) == 1000

    mirrored(play)


def test_elements_that_time_out_during_a_recompilation_go_in_portions_with_no_punt(monkeypatch):
    age = ElementKeeper.age

    async def play(watched):
        await watched.load(blocklist(4000, "flags timeout; timeout 1h;"))
        assert sum(watched.sync.used[each] for each in SETS.values()) == 4000
        del watched.ways_in[:-1]
        watched.most_in_a_round.clear()
        monkeypatch.setattr(ElementKeeper, "age", lambda keeper, now: age(keeper, now + 7200))
        watched.router.ip("link set e1 group 7")
        await watched.settle()
        assert not any(watched.sync.used[each] for each in SETS.values())
        assert max(watched.most_in_a_round[each] for each in SETS.values()) == 1000
        assert watched.ways_in == [1 + BESIDES]

    mirrored(play)
