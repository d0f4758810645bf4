"""Injects each fault under traffic. An episode fails on a packet that takes a wrong route, and on
one of an unchanged route that is lost or punted.
"""

import mmap
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from finsy.proto import p4r

from bench import generated, updates
from bench.bpf import map_of
from bench.table import TableFamily, parse_prefix
from bench.testbed import WrongAnswer, nexthop_id
from bench.workload import Workload
from chaos import faults
from chaos.arena import BACKED_UP, MEMBER, PORT, STEADY, Arena, show
from chaos.episode import Episode, EpisodeCounts
from chaos.faults import Fault
from fibmirror.kernel import prefix, values
from fibmirror.mininet.namespace import stop
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.process import resident
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.wire import Schema
from fibmirror.targets.xdp import encoding
from rig import bmv2
from rig.waiting import until

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
TARGETS = ["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)]
WORKLOAD = Workload(generated.table(1000))
DAY = updates.generate(WORKLOAD.routes, 0)
SPARE = parse_prefix("198.19.200.0/24")
RIVAL = f"""
import grpc, queue
from finsy.proto import p4r, p4r_grpc
bids = queue.Queue()
bid = p4r.MasterArbitrationUpdate(election_id=p4r.Uint128(high=1))
bids.put(p4r.StreamMessageRequest(arbitration=bid))
switch = p4r_grpc.P4RuntimeStub(grpc.insecure_channel("{bmv2.ADDRESS}"))
for _ in switch.StreamChannel(iter(bids.get, None)):
    pass
"""


@pytest.fixture(scope="module", params=TARGETS[::-1])
def running(request):
    with Arena(request.param, WORKLOAD, 0, ["--audit-every=0"]) as arena:
        yield arena


@pytest.fixture
def arena(running):
    yield running
    running.recover()
    running.history.synced()
    running.verify()


def stats(arena):
    return arena.router.status()["faults"]


def restart(arena, *flags):
    arena.router.stop_controller()
    arena.router.flags = list(flags)
    arena.router.start()


def lose_events(arena, commands):
    """The controller is told that some were lost."""
    with faults.shrunken_buffer(arena) as events:
        before = events.drops()
        arena.router.controller.send_signal(signal.SIGSTOP)
        try:
            arena.namespace.ip("\n".join(commands))
        finally:
            arena.router.controller.send_signal(signal.SIGCONT)
        assert events.drops() > before


def changes(arena, start, count=100):
    return [arena.command(each) for each in DAY[start : start + count]]


def test_a_new_controller_writes_only_what_changed_meanwhile(arena):
    def ports():
        listed = (f"address show {port}\nroute show dev {port}" for port in arena.router.ports)
        return arena.namespace.ip("\n".join(listed))

    with Episode(arena, EpisodeCounts()):
        before, entries = ports(), arena.router.status()["tables"].values()
        faults.end_controller(arena, Fault.SIGKILL)
        assert ports() == before
        arena.namespace.ip(arena.route(*SPARE, STEADY[2]))
    assert stats(arena)["adopted_entries"] == sum(each["used"] for each in entries)
    assert arena.router.status()["writes"] == 1


def test_a_second_controller_is_refused_and_disturbs_nothing(arena):
    with Episode(arena, EpisodeCounts()):
        second = arena.router.cli("run", *arena.router.target_flags())
    assert (second.returncode, "a controller is running" in second.stderr) == (1, True)
    assert stats(arena)["reconnects"] == 0


def test_a_restarted_switch_gets_what_changed_while_it_was_down(arena):
    with Episode(arena, EpisodeCounts(), DAY[:300]) as episode:
        episode.play([Fault.SWITCH], 0.2)
    assert stats(arena)["reconnects"] == (arena.router.target == "bmv2")


@NEEDS_BMV2
@pytest.mark.parametrize("running", ["bmv2"], indirect=True)
def test_a_broken_connection_costs_no_write_and_no_packet(arena):
    before, (punt_process,) = arena.router.status(), arena.router.residents(resident.PUNT)
    with Episode(arena, EpisodeCounts()):
        os.kill(punt_process, signal.SIGKILL)
        until(lambda: stats(arena)["reconnects"] > before["faults"]["reconnects"], "it", 120)
    assert arena.router.status()["writes"] == before["writes"]


@NEEDS_BMV2
@pytest.mark.parametrize("running", ["bmv2"], indirect=True)
def test_lost_mastership_is_won_back_and_costs_no_packet(arena, tmp_path):
    writes = arena.router.status()["writes"]
    with Episode(arena, EpisodeCounts()), (tmp_path / "rival.log").open("wb") as log:
        rival = arena.namespace.start([sys.executable, "-c", RIVAL], log)
        until(lambda: "election id" in (arena.router.status()["waiting_for"] or ""), "it", 120)
        arena.namespace.ip(arena.route(*SPARE, STEADY[7]))
        stop(rival)
    assert arena.router.status()["writes"] == writes + 1


def test_an_overrun_ends_in_agreement(arena):
    before = stats(arena)["overruns"]
    with Episode(arena, EpisodeCounts(), DAY[300:400]):
        lose_events(arena, changes(arena, 300))
    assert stats(arena)["overruns"] > before


# As on XDP. P4 has no watches. `test_failover_cost.py` checks a link's writes table by table.
LOST_CARRIER = {"the watch of each gateway": 4, "a group and a pair in each family": 4}
URGENT_WRITES = {
    "cable": LOST_CARRIER,
    "link": LOST_CARRIER | {"each family's connected route": 2, "IPv4's reverse hop for it": 1},
    # The group no longer spans two links, so its members' adjacencies must now punt for redirects.
    "neighbour": {"the group": 1, "a new adjacency for each member": 2, "their watches": 2},
}


@pytest.mark.parametrize("fault", URGENT_WRITES)
def test_traffic_leaves_a_failed_hop_in_a_few_writes(arena, fault):
    before, member = stats(arena)["failovers"], arena.bed.gateway(TableFamily.IPV4, MEMBER)
    with Episode(arena, EpisodeCounts()) as episode:
        episode.flapped = True
        if fault == "neighbour":
            arena.namespace.ip(f"neigh change {member.address} dev {PORT} nud failed")
        else:
            arena.cut(pull_cable=fault == "cable")
        until(lambda: stats(arena)["failovers"] > before, "the failover")
        arena.router.wait()
        assert 0 < stats(arena)["last_failover_writes"] <= sum(URGENT_WRITES[fault].values())
        assert MEMBER not in episode.gateways_in_use(TableFamily.IPV4)


@pytest.mark.long("bmv2")
def test_a_dump_that_races_with_routes_and_a_flapping_link_deletes_nothing_live(arena, tmp_path):
    plain = arena.router.program
    arena.router.program = [
        sys.executable,
        Path(__file__).with_name("meddled_controller.py"),
        tmp_path,
    ]
    try:
        restart(arena, "--audit-every=0")
    finally:
        arena.router.program = plain
    with Episode(arena, EpisodeCounts(), DAY[400:800]) as episode:
        episode.flapped = True
        arena.expect_failover()
        lost = changes(arena, 400)
        scripts = {
            "before": [*changes(arena, 500), f"link set {PORT} down"],
            "between": changes(arena, 600),
            "after": [f"link set {PORT} up", *changes(arena, 700)],
        }
        for moment, lines in scripts.items():
            (tmp_path / moment).write_text("\n".join(lines) + "\n")
        lose_events(arena, lost)
        until(lambda: not any(tmp_path.iterdir()), "the dump", 120)
    assert arena.router.status()["resyncs"] > 1


def tamper(arena):
    """Has the device forget that an address is the router's own."""
    screen = tables.DESTINATION_SCREEN[values.Family.IPV4]
    if arena.router.target == "xdp":
        root = encoding.root((screen, 0))
        with map_of(arena.router.controller.pid, "trie") as fd, mmap.mmap(fd, 4096) as words:
            words[8 * root : 8 * root + 8] = bytes(8)
        return
    schema, request = Schema(P4Program.load().p4info), p4r.WriteRequest()
    for kind, text in (
        (p4r.Update.INSERT, "198.19.255.0/24"),
        (p4r.Update.DELETE, "198.18.0.1/32"),
    ):
        entry = request.updates.add(type=kind).entity.table_entry
        schema.set_key(entry, (screen, 0), prefix.parse(text))
        entry.action.action.CopyFrom(schema.action(screen, Stop(Reason.BLACKHOLE)))
    bmv2.tamper(arena.namespace, request.SerializeToString())


def test_the_audit_repairs_and_counts_drift_on_both_sides_and_invents_none(arena):
    restart(arena, "--audit-every=0.05")
    with Episode(arena, EpisodeCounts(), DAY[800:1400]) as episode:
        episode.play([], 1)
        audits = stats(arena)["audits"]
        until(lambda: stats(arena)["audits"] > audits + 1, "an audit", 120)
    assert stats(arena)["device_drift_repaired"] == stats(arena)["kernel_drift_repaired"] == 0

    with Episode(arena, EpisodeCounts()):
        with faults.shrunken_buffer(arena) as events:
            events.resize(1 << 20)
            arena.router.controller.send_signal(signal.SIGSTOP)
            try:
                arena.namespace.ip(arena.route(*SPARE, STEADY[5]))
                with suppress(BlockingIOError):
                    while events.handle.recv(1 << 16, socket.MSG_DONTWAIT):
                        pass
            finally:
                arena.router.controller.send_signal(signal.SIGCONT)
        until(lambda: stats(arena)["kernel_drift_repaired"], "the kernel's audit", 120)
    assert stats(arena)["kernel_drift_repaired"] == 1

    tamper(arena)
    until(lambda: stats(arena)["device_drift_repaired"], "the device's audit", 120)
    with Episode(arena, EpisodeCounts()):
        arena.verify()


@pytest.mark.long("bmv2")
def test_the_judge_notices_a_wrong_gateway_and_a_lost_packet(arena):
    family, route = BACKED_UP[0]
    for way, complaint in ((f"nhid {nexthop_id(family, STEADY[3])}", "left for"), ("", "was lost")):
        rogue = f"{'' if way else 'blackhole'} {show(family, route)} {way} metric 1"
        arena.namespace.ip(f"route add {rogue}")
        arena.router.wait()
        with pytest.raises(WrongAnswer, match=complaint), Episode(arena, EpisodeCounts()):
            pass
        arena.namespace.ip(f"route del {rogue}")


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
def test_a_short_chaos_run(target):
    flags = f"--target={target}", "--routes=2000", "--faults=18", "--seed=1"
    done = subprocess.run([sys.executable, "-m", "chaos", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "18 faults (2 controller killed, 1 controller stopped, 1 switch restarted" in done.stdout


@pytest.mark.long
def test_the_failover_measurement_counts_writes_and_sets_linux_beside_them():
    flags = "--target=xdp", "--routes=2000", "--runs=1", "--counts-only"
    command = sys.executable, "-m", "chaos.failover", *flags, "--part=table", "--part=gateways"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [re.split(r"\s{2,}", line.strip()) for line in done.stdout.splitlines()]
    ours = {row[2]: row[3:] for row in rows if row[:2] == ["xdp", "2,000"]}
    assert ours["the primary's link"][0] == "2" and int(ours["the primary's link"][2]) < 50
    assert ours["a link, under 128 gateways"][0] == "43"
    alive = [what for what in ours if "dead" not in what and what != "status"]
    assert [row[2] for row in rows if row[:2] == ["Linux", "2,000"]] == alive
