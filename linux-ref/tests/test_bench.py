"""Checks that the benchmarks run to the end and refuse wrong output. No speed is asserted."""

import json
import platform
import socket
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from bench import __main__ as command
from bench import (
    bpf,
    cores,
    dpdk,
    gateway,
    generated,
    goals,
    insertion,
    latency,
    lookups,
    names,
    parts,
    planes,
    results,
    ring,
    rules,
    shapes,
    slices,
    srv6,
    table,
)
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import Testbed, WrongAnswer, batch_of
from bench.workload import HOPS, Workload
from fibmirror.errors import FibmirrorError
from fibmirror.mininet.namespace import Namespace
from rig import bmv2

# Tests that pin a CPU or flood one with packets never run beside each other.
pytestmark = pytest.mark.xdist_group("pinned")

WORKLOAD = Workload(generated.table(2000))
PACKETS = 20_000
TINY = BenchPlan(
    runs=1,
    routes=300,
    destinations=2000,
    packets=5000,
    tenants=3,
    table_sizes=(300,),
    shape_routes=200,
    insertions=200,
)


def bench(*words):
    return subprocess.run([sys.executable, "-m", "bench", *words], capture_output=True, text=True)


@pytest.mark.long
def test_every_row_is_measured_saved_plotted_and_set_beside_its_goal(tmp_path):
    chosen = ["loading", "lookup", "dpdk", "forwarding", "latency", "cores", "sizes", "firewall"]
    chosen += "small", "watching", "rules", "gateway"
    chosen = [part for part in chosen if not parts.obstacle(part)]
    sizes = ["--routes=3000", "--destinations=5000", "--packets=5000", "--frame-sizes=64,1518"]
    flags = [
        *sizes,
        "--runs=1",
        "--tenants=10",
        "--blocked=200",
        "--flows=50",
        f"--json={tmp_path}/new/bench.json",
    ]
    done = bench("--quick", *flags, "--only", *chosen)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("generated: 2,427 IPv4 and 573 IPv6")

    run = results.load(tmp_path / "new/bench.json")
    assert run.machine.kernel == platform.release()
    assert list(dict.fromkeys(row.part for row in run.rows)) == chosen
    assert {path.stem for path in (tmp_path / "new/bench-plots").glob("*.svg")} == set(chosen)
    assert all(row.title in done.stdout for row in run.rows)
    assert not any(row.notes for row in run.rows if row.part != "dpdk")
    rows = results.by_title(run.rows)
    assert list(rows["IPv6 lookup"][0].samples) == list(lookups.PROGRAMS)
    assert list(rows["IPv4 forwarding on one core, 60-byte frames"][0].samples) == list(
        ring.ENTRIES
    )
    assert [row.point for row in rows["IPv4 forwarding of one flow on one core"]] == [64, 1518]
    assert [row.point for row in rows["IPv6 forwarding of many flows on one core"]] == [74, 1518]
    (median,), (tail,) = (
        rows[f"IPv6 latency through the router, {n}"] for n in latency.PERCENTILES
    )
    assert all(0 < median.samples[name][0] < tail.samples[name][0] for name in ring.ENTRIES)
    assert names.KERNEL in rows["IPv4 forwarding on one core with 10 `iif` rules"][0].samples

    for goal, row, _ in goals.standings(run.rows):
        left_out = "BMv2" in goal.key or goal.key in (names.SRV6, names.WORST_SHAPE)
        left_out |= goal in (*goals.COMPRESSION, *goals.LOOP, *goals.BUSY)
        left_out |= "two cores" in goal.key and "cores" not in chosen
        assert left_out if row is None else goal.against in ("", *row.samples), goal
    assert "at least 2.5x" in done.stdout


@pytest.mark.long
@pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
def test_bmv2_is_loaded_and_its_rate_taken():
    chosen = "loading-bmv2", "bmv2"
    rows = [*parts.on_the_table(chosen, WORKLOAD, TINY, ()), *parts.apart(chosen, TINY)]
    assert [row.part for row in rows] == 3 * ["loading-bmv2"] + 2 * ["bmv2"]
    judged = [each.goal.key for each in goals.standings(rows) if each.values]
    assert judged == [goal.key for goal in goals.GOALS if "BMv2" in goal.key]


@pytest.mark.long
def test_sweeps_have_a_row_at_each_point(monkeypatch):
    *_, last = shapes.tables(TINY.shape_routes)
    monkeypatch.setattr(shapes, "tables", lambda *_: [last])
    points, rows = {}, list(parts.apart(("tables", "shapes", "insertion"), TINY))
    assert [each.goal.key for each in goals.standings(rows) if each.values] == [names.WORST_SHAPE]
    for row in rows:
        points.setdefault((row.part, row.title), []).append(row.point)
    assert points["tables", "IPv6 lookup"] == points["tables", names.STRUCTURES] == [300]
    assert points["shapes", "Lookup"] == ["200 random /128s in a /108"]
    assert points["insertion", names.FOLLOWING] == list(insertion.WAYS)


def test_gateway_is_set_beside_the_kernels_srv6():
    if not srv6.is_native():
        pytest.skip("this kernel lacks SRv6, VLANs or VRFs; `make bench` uses the guest for them")
    (row,) = srv6.rows(TINY)
    assert list(row.samples) == [OURS, names.KERNEL_SRV6]


def test_row_from_the_guest_is_labelled_and_its_failure_is_passed_on(monkeypatch):
    def guest(command, output, **_):
        row = Row("gateway", "kpps", samples={OURS: [1.0]})
        machine = results.Machine("6.12", "Nehalem", 1, "3.11")
        results.save(Path(command[-1]), results.Run("", machine, {}, [row]))
        output.write(b"Traceback\nlost 3 packets\n")
        return statuses.pop(0)

    statuses = [0, 1]
    monkeypatch.setattr(srv6, "is_native", lambda: False)
    monkeypatch.setattr(srv6.machine, "run", guest)
    (row,) = srv6.rows(TINY)
    assert row.title == "gateway, emulated"
    assert "Linux 6.12" in row.notes[0]
    with pytest.raises(WrongAnswer, match=r"^in the guest: lost 3 packets$"):
        list(srv6.rows(TINY))


@pytest.mark.long
def test_table_keeps_its_own_nexthops_however_many(tmp_path):
    lines = (f"11.{n // 256}.{n % 256}.0/24 {64500 + n % 300}\n" for n in range(600))
    (tmp_path / "table").write_text("".join(lines))
    workload = Workload(table.read(tmp_path / "table"), own_hops=True)
    rows = list(parts.on_the_table(("lookup", "forwarding"), workload, TINY, ()))
    assert [(row.part, row.key) for row in rows] == 4 * [(names.OWN_NEXTHOPS, "")]
    assert "their own 300 nexthops" in rows[0].workload


def test_rows_are_saved_before_a_later_part_fails(tmp_path, monkeypatch):
    def failing(*_):
        yield Row("first", "ns", samples={OURS: [1.0]})
        raise WrongAnswer("late")

    monkeypatch.setattr(parts, "apart", failing)
    with pytest.raises(WrongAnswer):
        command.job(command.parser().parse_args(["--only=rules", f"--json={tmp_path}/out"]))
    assert [row.title for row in results.load(tmp_path / "out").rows] == ["first"]


def test_part_that_cannot_run_is_left_out_aloud_unless_it_is_named(monkeypatch):
    monkeypatch.setattr(bmv2, "installed", lambda: False)
    chosen, left_out = command.choose(command.parser().parse_args(["--quick"]))
    assert "lookup" in chosen and not {"bmv2", "tables"} & set(chosen)
    assert "Leaving out bmv2: simple_switch_grpc is not on PATH." in left_out
    with pytest.raises(FibmirrorError, match="cannot measure bmv2: simple_switch_grpc"):
        command.choose(command.parser().parse_args(["--only=bmv2"]))


def test_table_of_one_family_with_a_default_route_is_measured(tmp_path):
    (tmp_path / "table").write_text("0.0.0.0/0 64500\n192.0.2.0/24 64501\n127.0.0.0/8 64502\n")
    flags = [f"--table={tmp_path}/table", f"--json={tmp_path}/out", "--destinations=5000"]
    done = bench(*flags, "--only", "lookup")
    assert done.returncode == 0, done.stderr
    assert "table: 2 IPv4 routes" in done.stdout
    assert "leaving out 1" in done.stdout
    *times, memory = json.loads((tmp_path / "out").read_text())["rows"]
    assert memory["key"] == names.STRUCTURES and len(times) == 2
    for row in times:
        assert row["title"].startswith("IPv4")
        assert len(row["samples"][OURS]) == 5


def test_bad_table_gets_one_line(tmp_path):
    (tmp_path / "table").write_text("192.0.2.0/24\n192.0.2.0/99\n")
    done = bench(f"--table={tmp_path}/table")
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "table, line 2: " in line


def test_advantage_is_taken_round_by_round_in_the_rows_direction():
    samples = {OURS: [1.0, 4.0], "other": [8.0, 8.0]}
    assert Row("time", "ns", samples=samples).advantage("other") == [8, 2]
    assert Row("rate", "Mpps", True, samples).advantage("other") == [0.125, 0.5]
    assert Row("noise", "ns", samples={OURS: [-1.0], "other": [8.0]}).advantage("other") == []


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_long_batch_is_loaded_whole_in_parts(monkeypatch, ending):
    monkeypatch.setattr("bench.testbed._BYTES_IN_A_BATCH", 1000)
    networks = [f"198.19.{n}.0/24" for n in range(200)]
    with Testbed() as bed:
        calls, run = [], bed.router.run
        with monkeypatch.context() as patch:
            patch.setattr(bed.router, "run", lambda *a, **k: calls.append(run(*a, **k)))
            bed.load("\n".join(f"route add blackhole {each}" for each in networks) + ending)
        assert bed.router.ip("route show type blackhole").split()[1::2] == networks
        assert len(calls) == 7


@pytest.mark.parametrize(
    ("script", "cause"), [("kill -9 $$", "lack of memory"), ("exit 3", "status 3")]
)
def test_a_command_that_fails_in_silence_is_explained(script, cause):
    with Namespace() as namespace, pytest.raises(RuntimeError, match=cause):
        namespace.run(["sh", "-c", script])


@pytest.fixture(scope="module")
def loaded():
    with Testbed(queues=len(cores.PAIR)) as bed:
        bed.add_nexthops()
        bed.load(batch_of(WORKLOAD.routes))
        yield bed, bed.start_controller()


@pytest.fixture(scope="module")
def circle(loaded):
    with ring.prepared(*loaded) as prepared:
        yield prepared


def destinations(family, spoiled=False):
    """Spoiled, one of the thousand expects a hop that its route does not have."""
    packed = bpf.packed(family, WORKLOAD.destinations(family, 1000))
    packed["hop"][500] = (packed["hop"][500] + spoiled) % HOPS
    return packed


@pytest.mark.parametrize("family", TableFamily)
def test_one_wrong_lookup_fails_the_run(loaded, family):
    with lookups.prepared(loaded[1], WORKLOAD) as prepared:
        for contender in set(lookups.PROGRAMS) - {lookups.EMPTY}:
            with pytest.raises(WrongAnswer, match="not the longest match"):
                prepared.time(contender, family, destinations(family, spoiled=True))


@pytest.mark.parametrize("spoiled", [False, True])
def test_slices_cover_every_destination(loaded, monkeypatch, spoiled):
    monkeypatch.setattr(lookups, "_LOOKUPS_IN_A_SLICE", 300)
    targets = destinations(TableFamily.IPV6, spoiled)
    with lookups.prepared(loaded[1]) as prepared:
        for contender in (OURS, names.FIB_LOOKUP):
            with pytest.raises(WrongAnswer) if spoiled else nullcontext():
                assert prepared.time(contender, TableFamily.IPV6, targets) > 0


@pytest.mark.skipif(not dpdk.PROGRAM.exists(), reason="DPDK's peer is not built; run `make dpdk`")
@pytest.mark.parametrize("family", TableFamily)
def test_dpdk_answers_as_the_table_does_and_is_checked(family, monkeypatch):
    monkeypatch.setattr(lookups, "_LOOKUPS_IN_A_SLICE", 300)
    targets = destinations(family)
    with dpdk.loaded(family, WORKLOAD.routes[family], targets) as peer:
        for batch, vector in ((1, False), (dpdk.BATCH, False), (dpdk.BATCH, True)):
            contenders = {"DPDK": partial(peer.look_up, batch=batch, vector=vector)}
            assert next(lookups.rounds(contenders, targets, 1))["DPDK"] > 0
        targets["hop"][-1] += 1
        with pytest.raises(WrongAnswer, match="of DPDK are not the longest match"):
            next(lookups.rounds(contenders, targets, 1))


def test_dpdk_gets_the_narrowest_entries_that_hold_the_table():
    hosts = {table.Prefix(n << 8, 32): 1 for n in range(200)}
    assert dpdk.sizes_for(TableFamily.IPV4, {table.Prefix(0, 24): 15})[0].bytes == 16 << 20
    assert dpdk.sizes_for(TableFamily.IPV4, hosts)[0][:2] == (2, 200)
    assert dpdk.sizes_for(TableFamily.IPV6, {table.Prefix(1 << 125, 48): 1})[0][:2] == (2, 3)


def test_contenders_take_turns_for_equal_times_and_an_interrupted_slice_is_left_out():
    calls = []

    def run(name, rate, packets):
        calls.append((name, packets))
        return rate / 2 if len(calls) == 7 else rate

    row = Row("", "Mpps")
    turns = {"fast": partial(run, "fast", 2.0), "slow": partial(run, "slow", 0.1)}
    slices.add_rates(row, turns, 2, 2_000_000)
    assert row.samples == {"fast": [2.0, 2.0], "slow": [0.1, 0.1]}
    assert calls[-2 * slices.MOST :] == slices.MOST * [("fast", 100_000), ("slow", 5000)]


def test_latency_has_a_time_for_each_lap_and_they_add_up_to_less_than_the_run(circle):
    circuit = ring.Circuit(OURS, ring.seed_of(TableFamily.IPV4), in_flight=1)
    circle.reflect("sink0", "reflect_timed")
    try:
        rate = circle.circulate(circuit, destinations(TableFamily.IPV4), 3000)
    finally:
        circle.reflect("sink0", "reflect")
    laps = circle.delays(3000)
    assert laps.all() and laps.sum() < 1000 * 3000 / rate


@pytest.mark.parametrize("family", TableFamily)
@pytest.mark.parametrize("contender", [OURS, ring.KERNEL, "XDP on bpf_fib_lookup"])
def test_packet_for_the_wrong_gateway_fails_the_run(circle, contender, family):
    with pytest.raises(WrongAnswer, match="wrongly"):
        circle.time(contender, family, destinations(family, spoiled=True), PACKETS)


def test_packet_in_the_wrong_tunnel_fails_the_run():
    with gateway.prepared(3) as prepared:
        spoiled = prepared.destinations(1000)
        spoiled["hop"][500] += 1
        with pytest.raises(WrongAnswer, match="wrongly"):
            prepared.time(spoiled, PACKETS)


@pytest.mark.skipif(len(cores.PAIR) < 2, reason="needs an even and an odd core")
def test_wrong_packet_on_two_cores_fails_the_run(circle):
    circuit = ring.Circuit(OURS, ring.seed_of(TableFamily.IPV4))
    circle.reflect("sink0", "reflect_by_core")
    try:
        with pytest.raises(WrongAnswer, match="wrongly"):
            circle.circulate_on(cores.PAIR, circuit, destinations(TableFamily.IPV4, True), PACKETS)
    finally:
        circle.reflect("sink0", "reflect")


def test_packet_routed_by_another_tenants_table_fails_the_run():
    with Testbed() as bed, planes.rigged(bed) as (ours, circle):
        tenants = rules.Tenants(ours, circle, 2, vrfs=False)
        spoiled = tenants.destinations(1000, busy=1)
        spoiled["address"] = [address[:7] + b"\1" for address in spoiled["address"]]
        with pytest.raises(WrongAnswer, match="wrongly"):
            tenants.time(spoiled, PACKETS)


def disturb(monkeypatch, router, times):
    """The router sends a multicast in that many runs. Returns a list that grows with each run."""
    runs, time = [], ring._time

    def timed(*arguments):
        runs.append(arguments)
        if len(runs) <= times:
            with router.entered(), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"", ("ff02::1", 9, 0, socket.if_nametoindex("out0")))
        time(*arguments)

    monkeypatch.setattr(ring, "_time", timed)
    return runs


def test_run_in_which_the_router_sends_is_taken_again(loaded, circle, monkeypatch):
    runs = disturb(monkeypatch, loaded[0].router, 2)
    circle.time(OURS, TableFamily.IPV4, destinations(TableFamily.IPV4), PACKETS)
    assert len(runs) >= 3


def test_router_that_never_falls_silent_gives_no_figure(loaded, circle, monkeypatch):
    disturb(monkeypatch, loaded[0].router, ring._MOST_TRIES)
    with pytest.raises(WrongAnswer, match="multicast disturbed 10 runs"):
        circle.time(OURS, TableFamily.IPV4, destinations(TableFamily.IPV4), PACKETS)


def test_wrong_packet_fails_a_disturbed_run_too(loaded, circle, monkeypatch):
    runs = disturb(monkeypatch, loaded[0].router, 1)
    with pytest.raises(WrongAnswer, match="wrongly"):
        circle.time(OURS, TableFamily.IPV4, destinations(TableFamily.IPV4, spoiled=True), PACKETS)
    assert len(runs) == 1


def test_punted_packets_do_not_count_as_ours(loaded, circle):
    bed, router = loaded
    # No data plane knows a packet's mark, so this rule has all IPv6 punted.
    bed.router.run("ip -6 rule add fwmark 1 blackhole")
    router.wait()
    try:
        with pytest.raises(WrongAnswer, match="the data plane forwarded 0 "):
            circle.time(OURS, TableFamily.IPV6, destinations(TableFamily.IPV6), PACKETS)
    finally:
        bed.router.run("ip -6 rule del fwmark 1 blackhole")
        router.wait()
