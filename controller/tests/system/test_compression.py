"""Runs a controller with --compress, and restarts it with and without."""

import pytest

from rig.triangle import triangle

TABLE = "main.ipv4_routes"
ROUTES = {f"198.18.{n}.0/24": 3 if n == 5 else 2 for n in range(64)}


@pytest.fixture
def compressed(each_target):
    with triangle(each_target, ["--compress"]) as net:
        net.namespace.ip("\n".join(f"route add {to} via 10.0.{n}.2" for to, n in ROUTES.items()))
        for to, host in (("198.18.4.1", 2), ("198.18.5.1", 3)):
            net.hosts[host].ip(f"addr add {to}/32 dev eth0")
        net.router.wait()
        yield net


def check(net, entries):
    assert [net.forwarders(to) for to in ("198.18.4.1", "198.18.5.1")] == [(6, 0), (6, 0)]
    status = net.router.status()
    assert status["tables"][TABLE]["used"] == entries + 3
    assert status["routes"]["punted"] == 0
    listed = {x["destination"]: x["offloaded"] for x in net.router.api.every("routes")}
    assert all(listed[each] for each in ROUTES)
    assert net.router.api.verify()["clean"]


def restart(net, *flags):
    """Returns the new controller's writes."""
    net.router.stop_controller()
    net.router.flags = list(flags)
    net.router.start()
    net.router.wait()
    return net.router.status()["writes"]


@pytest.mark.parametrize("each_target", ["xdp"])
def test_routes_are_merged_and_still_reported_one_by_one(compressed):
    net, router = compressed, compressed.router
    check(net, 2)
    assert f"{TABLE} 5" in (shown := router.cli("status").stdout)
    assert "compressed from 67" in shown
    answer = router.api.call("GET", "lookup", destination="198.18.4.1")["data_plane"]
    assert answer["route"] == "198.18.4.0/24"
    detail = "main: route 198.18.4.0/24, compressed into 198.18.0.0/18"
    assert {"stage": "table", "detail": detail} in answer["steps"]

    net.namespace.ip("route del 198.18.4.0/24")
    router.wait()
    before = router.status()["packets"]["punted"].get("no_route", 0)
    assert not net.ping("198.18.4.1", 1)
    assert router.status()["packets"]["punted"]["no_route"] == before + 1
    assert net.forwarders("198.18.5.1") == (6, 0)


@pytest.mark.long
def test_a_restart_writes_nothing_or_turns_compression_off_and_on(compressed):
    net = compressed
    assert restart(net, "--compress") == 0
    assert restart(net) == 63 + 1
    check(net, 64)
    assert "uncompressed" not in net.router.status()["tables"][TABLE]
    assert restart(net, "--compress") == 1 + 63
    check(net, 2)
