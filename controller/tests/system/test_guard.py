"""Tests what the data plane does while its controller is dead, hung or behind.

These wait for the outcome. `make urgency` measures how soon it comes.
"""

import os
import signal
import sys
from contextlib import contextmanager

import psutil
import pytest

from fibmirror.mininet.namespace import Namespace
from fibmirror.process import resident
from rig import bmv2
from rig.cables import cable
from rig.router import FIBMIRROR, RigRouter
from rig.triangle import triangle
from rig.waiting import until

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
BY_DATA_PLANE = 6, 0
FAR, FAR6 = "198.18.0.1", "2001:db8::1"
DROP_POLICY = (
    "add table inet t; add chain inet t c { type filter hook forward priority 0; policy drop; }"
)

# Each is a command that makes Linux drop what host 1 sends to an address, and its undoing.
RESTRICTIONS = {
    "nftables": (f"nft '{DROP_POLICY}'", "nft delete table inet t", FAR),
    "legacy iptables": (
        "iptables-legacy -P FORWARD DROP",
        "iptables-legacy -P FORWARD ACCEPT",
        FAR,
    ),
    "ipsec": (f"ip xfrm policy add dst {FAR} dir fwd action block", "ip xfrm policy flush", FAR),
    "blackhole": (f"ip route add blackhole {FAR}", f"ip route del {FAR}", FAR),
    "prohibit": (f"ip route add prohibit {FAR6}", f"ip route del {FAR6}", FAR6),
    "rule": (f"ip rule add pref 5 to {FAR} blackhole", "ip rule del pref 5", FAR),
    "nexthop": (
        "ip nexthop replace id 1 blackhole",
        "ip nexthop replace id 1 via 10.0.2.2 dev e2",
        FAR,
    ),
    "sysctl": ("sysctl net.ipv4.conf.e1.forwarding=0", "sysctl net.ipv4.conf.e1.forwarding=1", FAR),
}


@pytest.fixture(scope="module", params=["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def running(request):
    # Longer than any wait here, so that only a restrictive change can close the data plane.
    with triangle(request.param, ["--stale-after=3600"]) as net:
        net.hosts[2].ip(f"addr add {FAR}/32 dev lo\naddr add {FAR6}/128 dev lo")
        net.namespace.ip("""
            nexthop add id 1 via 10.0.2.2 dev e2
            route add default nhid 1
            route add ::/0 via fc00:2::2
        """)
        yield net


@pytest.fixture
def net(running):
    running.router.start()
    assert running.forwarders(FAR) == BY_DATA_PLANE
    return running


@contextmanager
def hung(net):
    net.router.controller.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        net.router.controller.send_signal(signal.SIGCONT)


def answers(net, address):
    return not net.hosts[1].run(f"ping -q -n -c 1 -W 0.3 {address}", check=False).returncode


def by_linux(net, address):
    """How many of a ping's 6 packets Linux forwarded, which needs no controller to tell."""
    before = net.namespace.kernel_forwarded()
    assert net.ping(address)
    return net.namespace.kernel_forwarded() - before


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kind", RESTRICTIONS)
def test_a_restrictive_change_takes_effect_while_the_controller_hangs(net, kind):
    restrict, undo, address = RESTRICTIONS[kind]
    with hung(net):
        net.namespace.run(restrict)
        try:
            until(lambda: not answers(net, address), "the change to take effect")
            # Linux has the packets, so nothing else is lost, the router's own included.
            assert net.ping("fc00:3::2" if kind != "nftables" else "10.0.1.1")
        finally:
            net.namespace.run(undo)
    net.router.wait()
    assert net.forwarders(address) == BY_DATA_PLANE


def test_a_change_to_a_link_closes_that_link_alone_in_both_directions(net):
    with hung(net):
        net.namespace.ip("link set e3 mtu 1400")
        until(lambda: by_linux(net, "10.0.3.2") == 6, "the link to be closed")
        assert by_linux(net, FAR) == 0
    net.router.wait()
    assert net.forwarders("10.0.3.2") == BY_DATA_PLANE
    assert net.router.api.verify()["clean"]


def test_changes_that_the_data_plane_does_not_depend_on_close_nothing(net):
    before = net.router.status()["guard"]["closures"]
    with hung(net):
        net.namespace.ip("""
            link add near up type veth peer name far
            link del near
            link set e1 promisc on
            route add blackhole default table 77
            route add 198.19.0.0/16 via 10.0.3.2
        """)
        assert by_linux(net, FAR) == by_linux(net, FAR) == 0
    net.router.wait()
    assert net.router.status()["guard"]["closures"] == before


def test_a_restart_keeps_the_guard_and_the_punt_path_and_what_was_closed_stays_so(net):
    def residents():
        return [net.router.residents(role) for role in (resident.GUARD, resident.PUNT)]

    before = residents()
    net.router.kill_controller()
    net.hosts[1].ip("neigh flush all")
    assert net.ping("10.0.1.1")
    assert by_linux(net, FAR) == 0

    net.namespace.ip(f"route add blackhole {FAR}")
    try:
        until(lambda: not answers(net, FAR), "the blackhole to take effect")
        net.router.launch()
        leaks = net.hosts[1].run(f"ping -q -n -c 100 -i 0.01 -W 0.2 {FAR}", check=False)
        net.router.start()
        assert " 0 received" in leaks.stdout
        assert not answers(net, FAR)
        assert net.forwarders("10.0.3.2") == BY_DATA_PLANE
    finally:
        net.namespace.ip(f"route del {FAR}")
    assert residents() == before


def test_a_guard_that_is_killed_is_replaced(net):
    (old,) = net.router.residents(resident.GUARD)
    os.kill(old, signal.SIGKILL)
    until(lambda: "starting another" in net.router.log(), "the loss to be noticed")
    net.router.wait()
    with hung(net):
        net.namespace.ip("rule add pref 5 to 203.0.113.1 blackhole")
        until(lambda: by_linux(net, FAR) == 6, "the new guard to close")
        net.namespace.ip("rule del pref 5")


def test_a_second_controller_with_a_run_folder_of_its_own_is_refused(net):
    script = 'mount -t tmpfs run /run; exec "$@"'
    command = [FIBMIRROR, "run", *net.router.target_flags()]
    second = net.namespace.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *command], check=False, timeout=60
    )
    assert (second.returncode, "a controller is running" in second.stderr) == (1, True)


def test_a_withdrawn_route_stops_forwarding_once_the_tables_are_stale(net):
    net.router.stop_controller()
    net.router.flags = ["--stale-after=1"]
    net.router.start()
    until(lambda: len(net.router.residents(resident.GUARD)) == 1, "the old guard to be relieved")
    with hung(net):
        if net.router.target == "xdp":
            # The program's own lease is enough.
            os.kill(net.router.residents(resident.GUARD)[0], signal.SIGKILL)
        else:
            # A switch stays open for as long as the kernel does not change.
            before = net.namespace.kernel_forwarded()
            assert net.ping(FAR, count=100)
            assert net.namespace.kernel_forwarded() == before
        net.namespace.ip("route del default")
        until(lambda: not answers(net, FAR), "the route to go")
        assert by_linux(net, "10.0.3.2") == 6
        net.namespace.ip("route add default nhid 1")


@NEEDS_BMV2
@pytest.mark.parametrize("running", ["bmv2"], indirect=True)
def test_a_mistaken_detach_leaves_the_switch_guarded_even_against_a_silent_sysctl(net):
    net.router.stop_controller()
    net.router.flags = ["--stale-after=1"]
    net.router.start()
    net.router.stop_controller()
    failed = net.router.cli("detach", "--target=bmv2", "--grpc=127.0.0.1:9")
    assert (failed.returncode, "nothing was changed" in failed.stderr) == (1, True)
    assert by_linux(net, FAR) == 0
    net.namespace.sysctl("ipv6/conf/e2/mtu", 1280)
    until(lambda: by_linux(net, FAR) == 6, "the switch to be closed")


def test_a_controller_that_wakes_opens_nothing_until_it_is_level(net):
    """Host 3 answers for the last of many routes, which then move to host 2, where none does."""
    hosts = [f"100.64.{n >> 8}.{n & 255}" for n in range(10_000)]
    net.router.stop_controller()
    net.router.flags = ["--stale-after=1"]
    net.hosts[3].ip(f"addr add {hosts[-1]}/32 dev lo")
    net.namespace.ip("\n".join(f"route add {host} via 10.0.3.2" for host in hosts))
    net.router.start()
    assert answers(net, hosts[-1])
    with hung(net):
        net.namespace.ip("\n".join(f"route replace {host} via 10.0.2.2" for host in hosts))
        until(lambda: not answers(net, hosts[-1]), "the tables to go stale")
    leaks = net.hosts[1].run(f"ping -q -n -c 100 -i 0.01 -W 0.2 {hosts[-1]}", check=False)
    assert " 0 received" in leaks.stdout


def test_with_stale_after_0_there_is_no_guard_and_what_it_closed_is_opened(net):
    net.router.kill_controller()
    net.namespace.ip("rule add pref 5 to 203.0.113.1 blackhole")
    until(lambda: by_linux(net, FAR) == 6, "the guard to close")
    net.router.flags = ["--stale-after=0"]
    net.router.start()
    assert net.forwarders(FAR) == BY_DATA_PLANE
    assert net.router.residents(resident.GUARD) == []


def test_the_guard_does_not_keep_a_deleted_namespace_alive():
    with Namespace() as wire:
        with Namespace() as namespace:
            cable(namespace, "e1", wire, "w1")
            router = RigRouter(namespace, "xdp", {"e1": "e1"})
            router.start()
            (guard,) = router.residents(resident.GUARD)
        until(lambda: not is_running(guard), "the guard to end", 20)
        until(lambda: "w1" not in wire.ip("link show"), "the namespace to go")


def test_a_fault_of_our_own_is_one_line_and_the_controller_recovers(tmp_path):
    faulty = tmp_path / "faulty.py"
    faulty.write_text("""
from fibmirror import cli
from fibmirror.translate.translator import Translator
update, faults = Translator.update_in_steps, [1]
def update_or_fail(fib, *limit, **how):
    changes = yield from update(fib, *limit, **how)
    if fib.state.nexthops and faults:
        raise KeyError(faults.pop())
    return changes
Translator.update_in_steps = update_or_fail
cli.main()
""")
    with triangle("xdp") as net:
        net.router.stop_controller()
        net.router.program, net.router.fails_on_internal_errors = [sys.executable, faulty], False
        net.router.start()
        net.hosts[2].ip(f"addr add {FAR}/32 dev lo")
        net.namespace.ip("nexthop add id 1 via 10.0.2.2 dev e2\nroute add default nhid 1")
        net.router.wait()
        assert net.forwarders(FAR) == BY_DATA_PLANE
        assert net.router.api.verify()["clean"]
        assert net.router.status()["faults"]["internal_errors"] == 1
        assert "KeyError" in net.router.log()
        assert "Traceback" not in net.router.log()
