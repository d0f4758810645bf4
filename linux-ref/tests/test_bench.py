"""The benchmarks run to the end, and refuse to count what came out wrong. No speed is asserted."""

import json
import subprocess
import sys

import pytest

from bench import bpf, gateway, generated, lookups, ring
from bench.results import OURS, Row
from bench.table import Family
from bench.testbed import Testbed, WrongAnswer, batch_of
from bench.workload import HOPS, Workload

WORKLOAD = Workload(generated.table(2000))
PACKETS = 20_000


def bench(*words):
    return subprocess.run([sys.executable, "-m", "bench", *words], capture_output=True, text=True)


def test_every_row_is_measured_and_saved(tmp_path):
    sizes = ["--routes=3000", "--destinations=5000", f"--packets={PACKETS}", "--runs=1"]
    done = bench(*sizes, "--tenants=10", f"--json={tmp_path}/new/bench.json")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("generated: ")

    saved = json.loads((tmp_path / "new/bench.json").read_text())
    assert (saved["table"], sum(saved["routes"].values())) == ("generated", 3000)
    rows = {row["title"]: row["contenders"] for row in saved["rows"]}
    assert len(rows) == 11
    assert all(title in done.stdout for title in rows)
    assert list(rows["IPv6 lookup"]) == list(lookups.PROGRAMS)
    forwarding = rows["IPv4 forwarding on one core, 60-byte frames"]
    assert list(forwarding) == list(ring.ENTRIES)
    assert forwarding[ring.KERNEL]["fibmirror_advantage"]["median"] == pytest.approx(
        forwarding[OURS]["median"] / forwarding[ring.KERNEL]["median"]
    )


def test_table_of_one_family_with_a_default_route_is_measured(tmp_path):
    (tmp_path / "table").write_text("0.0.0.0/0 64500\n192.0.2.0/24 64501\n127.0.0.0/8 64502\n")
    flags = [f"--table={tmp_path}/table", f"--json={tmp_path}/out", "--destinations=5000"]
    done = bench(*flags, "--only", "lookup")
    assert done.returncode == 0, done.stderr
    assert "table: 2 IPv4 routes" in done.stdout
    assert "leaving out 1" in done.stdout
    for row in json.loads((tmp_path / "out").read_text())["rows"]:
        assert row["title"].startswith("IPv4")
        assert len(row["contenders"][OURS]["samples"]) == 5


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


@pytest.fixture(scope="module")
def loaded():
    with Testbed() as bed:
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


@pytest.mark.parametrize("family", Family)
def test_one_wrong_lookup_fails_the_run(loaded, family):
    with lookups.prepared(loaded[1], WORKLOAD) as prepared:
        for contender in set(lookups.PROGRAMS) - {lookups.EMPTY}:
            with pytest.raises(WrongAnswer, match="not the longest match"):
                prepared.time(contender, family, destinations(family, spoiled=True))


@pytest.mark.parametrize("family", Family)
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


def test_punted_packets_do_not_count_as_ours(loaded, circle):
    bed, router = loaded
    # No data plane knows a packet's mark, so this rule has all IPv6 punted.
    bed.router.run("ip -6 rule add fwmark 1 blackhole")
    router.wait()
    try:
        with pytest.raises(WrongAnswer, match="the data plane forwarded 0 "):
            circle.time(OURS, Family.IPV6, destinations(Family.IPV6), PACKETS)
    finally:
        bed.router.run("ip -6 rule del fwmark 1 blackhole")
        router.wait()
