"""Sends real frames through a table that is too small, and sees who forwards the busy ones."""

import json
import os
import shutil
from contextlib import contextmanager
from importlib.resources import files

import pytest

from rig import bmv2, frames
from rig.triangle import triangle
from rig.waiting import until

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")
ROOM, ROUTES, BUSY = 24, 200, 16
GATEWAYS = {2: "02:00:00:00:02:09", 3: "02:00:00:00:03:09"}
SOURCE, PAYLOAD = "10.0.1.2", b"x" * 30


class SmallTable:
    """Route N is 198.18.N.0/24. They lead to hosts 2 and 3 in turn, and 198.18.0.0/15 to host 2."""

    def __init__(self, net, cables):
        self.net, self._cables = net, cables
        links = json.loads(net.namespace.run("ip -j link").stdout)
        self._macs = {link["ifname"]: link["address"] for link in links}

    def left_out(self):
        routes = self.net.router.api.every("routes")
        names = {each["destination"] for each in routes if each["reason"] == "table_full"}
        return [n for n in range(ROUTES) if f"198.18.{n}.0/24" in names]

    def forwarders(self, numbers):
        """Sends a frame to each, checks what comes out, and counts by data plane and by Linux."""
        plane, kernel = self.net.router.forwarded(), self.net.namespace.kernel_forwarded()
        for n in numbers:
            host, to = 2 + n % 2, f"198.18.{n}.7"
            packet = frames.udp(SOURCE, to, PAYLOAD)
            os.write(
                self._cables[1], frames.ethernet(self._macs["e1"], "02:00:00:00:01:02", packet)
            )
            packet = frames.udp(SOURCE, to, PAYLOAD, ttl=63)
            expected = frames.ethernet(GATEWAYS[host], self._macs[f"e{host}"], packet)
            assert frames.catch(self._cables[host], GATEWAYS[host]) == expected
        return self.net.router.forwarded() - plane, self.net.namespace.kernel_forwarded() - kernel

    def await_offload(self, numbers):
        everything = len(numbers), 0
        until(lambda: self.forwarders(numbers) == everything, "the busy routes to move in", 90)


@contextmanager
def small_table(target, *flags):
    with triangle(target, ["--capacity", f"main.ipv4_routes={ROOM}", *flags]) as net:
        script = [f"neigh add 10.0.{n}.9 lladdr {mac} dev e{n}" for n, mac in GATEWAYS.items()]
        script += ["route add 198.18.0.0/15 via 10.0.2.9"]
        script += [f"route add 198.18.{n}.0/24 via 10.0.{2 + n % 2}.9" for n in range(ROUTES)]
        net.namespace.ip("\n".join(script))
        net.router.wait()
        one, two, three = (frames.raw(net.hosts[n], "eth0") for n in (1, 2, 3))
        with one as way_in, two as to_two, three as to_three:
            yield SmallTable(net, {1: way_in, 2: to_two, 3: to_three})


def follows_the_traffic(table):
    router, left_out = table.net.router, table.left_out()
    first, second = left_out[::9][:BUSY], left_out[4::9][:BUSY]
    assert table.forwarders(first[:1]) == (0, 1)
    table.await_offload(first)
    assert not set(first) & set(table.left_out())
    table.await_offload(second)
    assert set(first) & set(table.left_out())
    assert router.cli("verify").returncode == 0

    router.kill_controller()
    router.start()
    router.wait()
    assert table.forwarders(second) == (BUSY, 0)
    assert router.status()["writes"] == 0


@pytest.mark.parametrize(
    "target",
    [pytest.param("bmv2", marks=NEEDS_BMV2), pytest.param("xdp", marks=pytest.mark.long)],
)
def test_busy_routes_move_into_a_full_table_and_stay_over_a_restart(target):
    with small_table(target) as table:
        follows_the_traffic(table)
        assert table.net.router.api.call("GET", "top")["sample_rate"]


@NEEDS_BMV2
@pytest.mark.long
def test_busy_routes_move_into_a_compressed_table():
    with small_table("bmv2", "--compress") as table:
        follows_the_traffic(table)


@NEEDS_BMV2
@pytest.mark.long
def test_a_pipeline_that_cannot_sample_goes_by_its_punts(tmp_path):
    build = tmp_path / "build"
    shutil.copytree(str(files("fibmirror.targets.p4runtime") / "bmv2"), build)
    for path in (build / "fibmirror.json", build / "p4info.txtpb"):
        path.write_text(path.read_text().replace("sampled_frames", "unused_frames"))
    with small_table("bmv2", "--pipeline", str(build)) as table:
        assert "cannot copy frames" in table.net.router.cli("top").stderr
        follows_the_traffic(table)


@pytest.mark.long
def test_the_route_to_a_busy_source_is_kept_for_rp_filter():
    with small_table("xdp") as table:
        table.net.namespace.sysctl("ipv4/conf/e1/rp_filter", 1)
        table.net.router.wait()
        # So many that they would take the place of the source's route, if that did not count.
        busy = table.left_out()[::5][: 2 * ROOM]
        until(lambda: table.forwarders(busy)[0] >= ROOM - 3, "the table to fill", 60)
        assert all(table.forwarders(busy)[0] >= BUSY for _ in range(20))
