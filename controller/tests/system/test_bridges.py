"""Tests what a bridge and a macvlan need over time: ageing, a restart, and a controller that hangs.

Hosts 1 and 2 are stations of br0. The differential tester's cases cover single packets.
"""

import json
import signal
import struct
import tempfile

import pytest

from fibmirror.mininet.namespace import stop
from fibmirror.netlink import links
from fibmirror.netlink.framing import Netlink, nest, pack
from rig import bmv2
from rig.triangle import triangle
from rig.waiting import until

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
BY_DATA_PLANE = 6, 0
BRIDGE, VIRTUAL = "02:00:00:00:09:01", "00:00:5e:00:01:01"
TALKER, SILENT = "02:00:00:00:01:02", "02:00:00:00:02:02"
FAR = "10.0.3.2"
BOOLEANS, MST, MAX_LEARNED = 46, 1 << 2, 49

RELEARN = f"bridge fdb replace {TALKER} dev e1 master dynamic"
LOCK = "bridge link set dev e1 learning off locked on"
UNLOCK = f"bridge link set dev e1 learning on locked off; {RELEARN}"
# Each is what comes before, a command that makes Linux drop what host 1 sends, and the undoing.
RESTRICTIONS = {
    "state": ("true", "bridge link set dev e1 state 0", "bridge link set dev e1 state 3"),
    "leaving": ("true", "ip link set e1 nomaster", f"ip link set e1 master br0; {RELEARN}"),
    "deletion while locked": (LOCK, f"bridge fdb del {TALKER} dev e1 master", UNLOCK),
    "move while locked": (LOCK, f"bridge fdb replace {TALKER} dev e2 master dynamic", UNLOCK),
    "locking": (
        f"bridge link set dev e1 learning off; bridge fdb del {TALKER} dev e1 master",
        "ip link set e1 type bridge_slave locked on",
        UNLOCK,
    ),
    "ebtables": ("true", "ebtables -A INPUT -j DROP", "ebtables -F"),
    "backup": ("true", "ip link set vrrp down", "ip link set vrrp up"),
}


@pytest.fixture(scope="module", params=["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def running(request):
    """No host sends ARP or IPv6, which would pass through Linux and so refresh its station.

    Host 3 answers by way of a virtual MAC.
    """
    with triangle(request.param, ["--stale-after=3600"]) as net:
        for host in net.hosts.values():
            host.sysctl("ipv6/conf/eth0/disable_ipv6", 1)
        for n, mac in ((1, TALKER), (2, SILENT)):
            net.hosts[n].ip(f"link set eth0 address {mac}")
            net.hosts[n].ip(f"neigh replace 10.0.{n}.1 lladdr {BRIDGE} dev eth0")
        net.hosts[3].ip(f"neigh replace 10.0.3.1 lladdr {VIRTUAL} dev eth0")
        # A new link's own address would come later, at a moment of the kernel's choosing.
        net.namespace.sysctl("ipv6/conf/default/disable_ipv6", 1)
        net.namespace.ip(f"""
            link add br0 address {BRIDGE} up type bridge
            link add vrrp link e3 address {VIRTUAL} up type macvlan mode private
            addr flush dev e1
            addr flush dev e2
            link set e1 master br0
            link set e2 master br0
            addr add 10.0.1.1/24 dev br0
            neigh replace 10.0.1.2 lladdr {TALKER} dev br0
        """)
        yield net


@pytest.fixture
def net(running):
    running.hosts[1].await_answer(FAR)
    running.router.wait()
    assert running.forwarders(FAR) == BY_DATA_PLANE
    return running


def shell(net, script):
    net.namespace.run(["sh", "-ec", script])


def stations(net):
    return {each["mac"] for each in json.loads(net.namespace.run("bridge -j fdb show").stdout)}


def answers(net):
    return not net.hosts[1].run(f"ping -q -n -c 1 -W 0.3 {FAR}", check=False).returncode


def set_option(net, kind, value):
    """For those that are newer than iproute2 may be."""
    info = pack(links.INFO_KIND, "bridge"), nest(links.INFO_DATA, pack(kind, value))
    named = links.IFINFO.pack(0, 0, 0, 0, 0) + pack(links.IFLA_IFNAME, "br0")
    with net.namespace.entered(), Netlink() as channel:
        channel.request(links.NEW_LINK, named + nest(links.IFLA_LINKINFO, *info))


def test_a_station_outlasts_the_ageing_time_only_while_it_sends(net):
    try:
        with tempfile.TemporaryFile() as log:
            pinging = net.hosts[1].start(f"ping -q -n -i 0.1 -w 120 {FAR}", log)
            shell(net, f"{RELEARN}; ip link set br0 type bridge ageing_time 400")
            net.router.wait()
            before, offloaded = net.namespace.kernel_forwarded(), net.router.forwarded()
            for _ in range(2):
                shell(net, f"bridge fdb replace {SILENT} dev e2 master dynamic")
                until(lambda: SILENT not in stations(net), "the silent station to age out", 30)
            assert TALKER in stations(net)
            stop(pinging)
        assert net.namespace.kernel_forwarded() == before
        assert net.router.forwarded() - offloaded > 40
        until(lambda: TALKER not in stations(net), "the other to age out in its turn", 30)
    finally:
        net.namespace.ip("link set br0 type bridge ageing_time 30000")


def test_a_restart_keeps_the_stations_and_the_virtual_mac(net):
    net.router.kill_controller()
    before = net.namespace.kernel_forwarded()
    assert net.ping(FAR)
    net.router.start()
    assert net.forwarders(FAR) == BY_DATA_PLANE
    assert (net.router.status()["writes"], net.namespace.kernel_forwarded()) == (0, before)


@pytest.mark.parametrize("kind", RESTRICTIONS)
def test_a_restrictive_change_takes_effect_while_the_controller_hangs(net, kind):
    prepare, restrict, undo = RESTRICTIONS[kind]
    shell(net, prepare)
    net.router.wait()
    net.router.controller.send_signal(signal.SIGSTOP)
    try:
        assert answers(net)
        shell(net, restrict)
        until(lambda: not answers(net), "the change to take effect", 10)
    finally:
        shell(net, undo)
        net.router.controller.send_signal(signal.SIGCONT)


def test_learning_ageing_and_a_repeated_setting_close_nothing(net):
    before = net.namespace.kernel_forwarded()
    net.router.controller.send_signal(signal.SIGSTOP)
    try:
        entry = f"{SILENT} dev e2 master"
        shell(net, f"bridge fdb replace {entry} dynamic; bridge fdb del {entry}")
        shell(net, "bridge link set dev e1 learning on")
        assert net.ping(FAR, count=10)
    finally:
        net.router.controller.send_signal(signal.SIGCONT)
    assert net.namespace.kernel_forwarded() == before


def test_under_a_limit_on_learning_linux_sees_what_learnt_stations_send(net):
    set_option(net, MAX_LEARNED, 100)
    try:
        net.router.wait()
        if tuple(map(int, net.namespace.run("uname -r").stdout.split(".")[:2])) < (6, 7):
            pytest.skip("fdb_max_learned came with Linux 6.7")
        assert net.forwarders(FAR) == (3, 3)
        assert any("fdb_max_learned" in each for each in net.router.status()["warnings"])
        shell(net, f"bridge fdb replace {TALKER} dev e1 master static")
        net.router.wait()
        assert net.forwarders(FAR) == BY_DATA_PLANE
    finally:
        set_option(net, MAX_LEARNED, 0)
        shell(net, RELEARN)


@pytest.mark.long
@pytest.mark.guest("bridge-vlans", "vlan")
def test_a_members_vlans_are_guarded_and_mst_keeps_the_bridge_in_linux(net):
    net.router.controller.send_signal(signal.SIGSTOP)
    try:
        net.namespace.ip("link add e1.100 link e1 type vlan id 100")
        before = net.namespace.kernel_forwarded()
        until(lambda: answers(net) and net.namespace.kernel_forwarded() > before, "the closure")
    finally:
        net.router.controller.send_signal(signal.SIGCONT)

    net.namespace.ip("link set br0 type bridge vlan_filtering 1")
    assert net.ping(FAR)
    net.router.wait()
    assert net.forwarders(FAR) == BY_DATA_PLANE
    net.router.controller.send_signal(signal.SIGSTOP)
    try:
        shell(net, "bridge vlan add dev e1 vid 1")
        until(lambda: not answers(net), "the loss of its PVID to take effect")
    finally:
        net.router.controller.send_signal(signal.SIGCONT)

    shell(net, "bridge vlan del dev e1 vid 1; bridge vlan del dev e2 vid 1")
    set_option(net, BOOLEANS, struct.pack("=II", MST, MST))
    shell(net, "bridge vlan add dev e1 vid 1 pvid untagged")
    assert net.ping(FAR)
    net.router.wait()
    assert net.forwarders(FAR) == (0, 6)
    assert any("mst_enabled" in each for each in net.router.status()["warnings"])


def test_lookup_punts_the_stations_that_a_full_table_has_left_out():
    macs = {"e1": [TALKER, "02:00:00:00:01:03"], "e2": [SILENT]}
    with triangle("xdp", ["--capacity=stations=1"]) as net:
        for host in net.hosts.values():
            host.sysctl("ipv6/conf/eth0/disable_ipv6", 1)
        net.hosts[1].ip("addr flush dev eth0")
        net.hosts[2].ip("addr flush dev eth0")
        net.namespace.ip(f"link add br0 address {BRIDGE} up type bridge")
        net.namespace.ip("addr add 10.0.9.1/24 dev br0")

        def fates(member):
            hops = net.router.api.lookup(FAR, "10.0.9.2", member)["data_plane"]["hops"]
            return {each.get("reason", each["verdict"]): each["share"] for each in hops}

        for member, stations in macs.items():
            net.namespace.ip(f"link set {member} master br0")
            for mac in stations:
                shell(net, f"bridge fdb add {mac} dev {member} master static")
                net.router.wait()
                if mac == TALKER:
                    assert fates(member) == {"forward": 1}
        assert fates("e1") == {"forward": 0.5, "unknown_station": 0.5}
        assert fates("e2") == {"unknown_station": 1}
