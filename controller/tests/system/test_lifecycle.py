"""Tests stopping, restarting, detaching and failures, with real hosts on the ports."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fibmirror.mininet.namespace import stop
from rig.triangle import triangle
from rig.waiting import until

BY_DATA_PLANE = 6, 0


def neighbour(net, address):
    found = json.loads(net.namespace.run(f"ip -j neigh show {address}").stdout)
    return found[0] if found else {"state": []}


def test_the_data_plane_outlives_its_controller_until_it_is_detached(net):
    assert net.forwarders("10.0.2.2") == net.forwarders("fc00:2::2") == BY_DATA_PLANE
    net.namespace.ip("nexthop add id 1 via 10.0.2.2 dev e2")
    kernel = net.namespace.kernel_forwarded()
    net.router.stop_controller()
    assert net.router.controller.returncode == 0
    assert net.ping("10.0.2.2")
    assert net.namespace.kernel_forwarded() == kernel
    assert "id 1" in net.namespace.ip("nexthop show")

    net.hosts[3].ip("addr add 198.18.0.1/32 dev lo")
    net.namespace.ip("route add 198.18.0.0/16 via 10.0.3.2")
    net.router.start()
    assert net.forwarders("198.18.0.1") == BY_DATA_PLANE
    assert net.router.api.verify()["clean"]

    net.router.controller.kill()
    with pytest.raises(RuntimeError, match="the controller exited with status -9"):
        net.router.wait()
    assert net.router.cli("detach", *net.router.target_flags()).returncode == 0
    links = net.namespace.ip("link show")
    if net.router.target == "xdp":
        assert "xdp" not in links
        assert net.ping("10.0.2.2")
        assert net.namespace.kernel_forwarded() == kernel + 6
    else:
        assert " e1@" not in links
        assert not net.ping("10.0.2.2", count=1)


@pytest.mark.long("bmv2")
def test_lost_events_end_in_exact_agreement(each_target):
    with triangle(each_target, ["--event-buffer-kib=16"]) as net:
        routes = [f"198.18.{n}.0/24 via 10.0.2.2" for n in range(200)]
        routes += [f"2001:db8:{n}::/48 via fc00:2::2" for n in range(200)]
        net.namespace.ip("\n".join(f"route add {route}" for route in routes))
        net.router.wait()
        before = net.router.status()

        net.router.controller.send_signal(signal.SIGSTOP)
        entries = (f"10.1.{n >> 8}.{n & 255} lladdr 02:00:00:00:00:01" for n in range(8000))
        net.namespace.ip("\n".join(f"neigh add {entry} dev e3" for entry in entries))
        net.namespace.ip("\n".join(f"route del {route}" for route in routes[::2]))
        net.router.controller.send_signal(signal.SIGCONT)
        net.namespace.ip("\n".join(f"route del {route}" for route in routes[1::4]))
        net.router.wait()

        after = net.router.status()
        assert after["resyncs"] > before["resyncs"]
        assert after["routes"]["total"] == before["routes"]["total"] - 300
        assert after["tables"]["ipv4_neighbours"]["used"] == 8003
        assert net.router.api.verify()["clean"]


def test_a_stale_neighbour_that_changed_its_mac_is_found_again_by_its_traffic(net):
    net.namespace.sysctl("ipv4/neigh/e2/delay_first_probe_time", 0)
    net.namespace.sysctl("ipv4/neigh/e2/retrans_time_ms", 100)
    old = neighbour(net, "10.0.2.2")["lladdr"]
    net.hosts[2].ip("link set eth0 address 02:00:00:00:22:22")
    net.namespace.ip(f"neigh replace 10.0.2.2 lladdr {old} nud stale dev e2")
    net.router.wait()
    kernel = net.namespace.kernel_forwarded()
    assert not net.ping("10.0.2.2", count=1) or net.namespace.kernel_forwarded() > kernel
    until(lambda: net.ping("10.0.2.2", count=1), "traffic to recover")
    net.router.wait()
    assert neighbour(net, "10.0.2.2")["lladdr"] == "02:00:00:00:22:22"
    assert net.forwarders("10.0.2.2") == BY_DATA_PLANE


def test_a_gateway_is_resolved_before_any_packet_and_a_permanent_one_is_left_alone(xdp_net):
    net = xdp_net
    net.hosts[2].ip("addr add 10.0.2.7/24 dev eth0")
    net.namespace.ip("""
        neigh add 10.0.2.8 lladdr 02:00:00:00:00:08 dev e2
        route add 198.19.0.0/16 via 10.0.2.8
        route add 198.18.0.0/16 via 10.0.2.7
    """)
    until(lambda: neighbour(net, "10.0.2.7")["state"] == ["REACHABLE"], "the gateway to resolve")
    assert neighbour(net, "10.0.2.8")["state"] == ["PERMANENT"]


@pytest.mark.long("bmv2")
def test_wait_covers_settings_that_send_no_event(net):
    net.hosts[2].ip("addr add 198.18.0.1/32 dev lo")
    net.hosts[3].ip("addr add 198.18.0.1/32 dev lo")
    net.namespace.ip("route add 198.18.0.0/16 nexthop via 10.0.2.2 nexthop via 10.0.3.2")
    for policy, forwarders in ((3, (3, 3)), (0, BY_DATA_PLANE)):
        net.namespace.sysctl("ipv4/fib_multipath_hash_policy", policy)
        net.router.wait()
        assert net.forwarders("198.18.0.1") == forwarders


def test_a_pulled_cable_reaches_linux_as_lost_carrier(bmv2_net):
    net = bmv2_net
    net.namespace.ip("nexthop add id 1 via 10.0.2.2 dev e2")
    net.hosts[2].ip("link set eth0 down")
    until(lambda: not net.namespace.ip("nexthop show"), "the nexthop to go")
    assert "NO-CARRIER" in net.namespace.ip("link show e2")
    net.hosts[2].ip("link set eth0 up\nroute add default via 10.0.2.1")
    until(lambda: net.ping("10.0.2.2"), "the link to return")
    net.router.wait()
    assert net.forwarders("10.0.2.2") == BY_DATA_PLANE


def test_setting_a_port_down_closes_it(bmv2_net):
    net = bmv2_net
    net.namespace.ip("link set e1 down")
    net.router.wait()
    forwarded = net.router.forwarded()
    assert not net.ping("10.0.2.2", count=1)
    assert net.router.forwarded() == forwarded


def test_a_restarted_switch_is_filled_again(bmv2_net):
    net = bmv2_net
    stop(net.router.switch)
    until(lambda: not net.router.status()["in_sync"], "the loss to be noticed")
    waited = net.router.cli("wait", "--timeout=0")
    assert (waited.returncode, "no P4Runtime switch answers" in waited.stderr) == (1, True)
    net.hosts[3].ip("addr add 198.18.0.1/32 dev lo")
    net.namespace.ip("route add 198.18.0.0/16 via 10.0.3.2")
    net.router.start()
    assert net.forwarders("198.18.0.1") == BY_DATA_PLANE
    assert net.router.api.verify()["clean"]


def test_a_port_that_needs_generic_mode_leaves_the_others_in_native_mode(xdp_net):
    net = xdp_net
    steps = (
        ("gro off", "generic", (3, 3)),
        ("gro on", "native", (6, 0)),
        ("tx on", "generic", (6, 0)),
    )
    for setting, mode, forwarders in steps:
        net.hosts[2].run(f"ethtool -K eth0 {setting}")
        net.router.wait()
        status = net.router.status()
        assert [port["mode"] for port in status["ports"]] == ["native", mode, "native"]
        assert any("gro on tx off" in each for each in status["warnings"]) == (mode == "generic")
        assert any("to e2 are punted" in each for each in status["warnings"]) == any(forwarders[1:])
        assert net.forwarders("10.0.2.2") == forwarders
        assert net.forwarders("10.0.3.2") == BY_DATA_PLANE


@pytest.mark.long
def test_a_full_trie_punts_what_does_not_fit_and_takes_it_in_later():
    with triangle("xdp", ["--trie-mib=4"]) as net:
        hosts = [f"2001:db8:{n:x}:{n * 40503 & 0xFFFF:x}:{n:x}::{n:x}" for n in range(1, 30000)]
        net.namespace.ip("route add ::/0 via fc00:3::2")
        net.namespace.ip("\n".join(f"route add {host} via fc00:2::2" for host in hosts))
        net.hosts[2].ip("route add local 2001:db8::/32 dev lo")
        net.router.wait()
        status = net.router.status()
        assert status["routes"]["punted_by_reason"]["table_full"] > 0
        assert "--trie-mib" in status["warnings"][0]
        assert all(net.ping(host, count=1) for host in hosts[::1000])
        assert net.router.api.verify()["clean"]

        net.namespace.ip("\n".join(f"route del {host}" for host in hosts[:-100]))
        until(lambda: not net.router.status()["warnings"], "the rest to move in")
        assert net.forwarders(hosts[-1]) == BY_DATA_PLANE


def test_a_restart_with_fewer_ports_leaves_no_old_program_behind(xdp_net):
    net = xdp_net
    net.router.stop_controller()
    net.router.ports = {"e3": "e3"}
    net.router.start()
    assert net.forwarders("10.0.2.2") == (0, 6)
    assert net.namespace.ip("link show").count("prog/xdp") == 1


@pytest.mark.long("bmv2")
def test_a_port_is_punted_while_a_passthru_macvlan_takes_its_frames(net):
    net.namespace.ip("link add child link e1 type macvlan mode passthru\nlink set child up")
    net.namespace.sysctl("ipv4/conf/child/forwarding", 0)
    net.router.wait()
    assert not net.ping("10.0.2.2", count=1)
    assert "macvlan" in net.router.status()["warnings"][0]
    net.namespace.ip("link del child")
    net.router.wait()
    assert net.ping("10.0.2.2")
    net.router.wait()
    assert net.forwarders("10.0.2.2") == BY_DATA_PLANE


@pytest.mark.long
def test_a_lost_ipv6_deletion_is_found_although_ipv6_never_stops_changing():
    with triangle("xdp", ["--event-buffer-kib=2048"]) as net, ThreadPoolExecutor() as pool:
        table = [f"2001:db8:{n:x}::/48 via fc00:2::2" for n in range(1, 20000)]
        net.namespace.ip("\n".join(f"route add {route}" for route in table))
        net.router.wait()
        before = net.router.status()

        net.router.controller.send_signal(signal.SIGSTOP)
        net.namespace.ip("\n".join(f"route del {route}" for route in table[:6000]))
        net.router.controller.send_signal(signal.SIGCONT)
        done = threading.Event()

        def flap():
            while not done.is_set():
                net.namespace.ip(f"route add {table[0]}\nroute del {table[0]}")

        flapping = pool.submit(flap)
        try:
            net.router.wait(120)
        finally:
            done.set()
        flapping.result()
        net.router.wait()
        after = net.router.status()
        assert after["resyncs"] > before["resyncs"]
        assert after["routes"]["total"] == before["routes"]["total"] - 6000
        assert net.router.api.verify()["clean"]


def test_a_wire_in_a_named_namespace_goes_with_the_name(bmv2_net):
    net = bmv2_net
    name = f"fibmirror-test-{os.getpid()}"
    net.router.stop_controller()
    net.router.ports["e3"] = f"{name}/wire"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        script = "link add wire type veth peer name far\nlink set wire up\nlink set far up\n"
        subprocess.run(["ip", "-n", name, "-batch", "-"], input=script, text=True, check=True)
        net.router.start()
        until(lambda: net.router.status()["ports"][2]["up"], "the carrier to come")
    finally:
        subprocess.run(["ip", "netns", "del", name], check=True)
    until(lambda: not net.router.status()["ports"][2]["up"], "the carrier to go")
