"""Runs long TCP transfers under each kind of ruleset that real routers have."""

import fcntl
import os
import socket
import termios
import time
from functools import partial

import pytest

from bench import cores
from rig.waiting import until
from system.firewall import walls

V4, V6 = "10.0.2.2", "fc00:2::2"
STATELESS = [
    *((name, address) for name in ("skeleton", "border", "clients") for address in (V4, V6)),
    ("docker", V4),
]
STATEFUL = [("simple", V4), ("zones", V4), ("zones", V6), ("home", V6)]
SIZE = 600_000
TIMEOUT = 2


def prepare(net, name):
    net.namespace.ip("link set e3 group 5\nlink add docker0 up type bridge")
    net.namespace.ip("address add 172.17.0.1/16 dev docker0")
    walls.load(net, name)
    walls.be_liberal(net)


def close_cleanly(net, client, accepted, address):
    client.shutdown(socket.SHUT_WR)
    assert accepted.recv(1) == b""
    accepted.shutdown(socket.SHUT_WR)
    assert client.recv(1) == b""
    version = "-6" if ":" in address else "-4"
    until(lambda: not net.hosts[2].run(f"ss -Htn {version}").stdout, "the last ACK to arrive")


def punt_everything(net, on):
    qdisc = "replace dev {} root tbf rate 10gbit burst 1m limit 10m" if on else "del dev {} root"
    for link in ("e1", "e2"):
        net.namespace.run(f"tc qdisc {qdisc.format(link)}")
    net.router.wait()


def transfer(net, address, *, outlives):
    with walls.connection(net, address) as (client, accepted):
        with walls.counted(net) as counts:
            walls.carry(client, accepted, SIZE)
            deadline = time.monotonic() + outlives
            while time.monotonic() < deadline:
                walls.carry(client, accepted, 30_000)
                time.sleep(0.1)
        assert counts[0] > SIZE / 1500
        assert counts[0] >= 0.95 * sum(counts)

        punt_everything(net, True)
        with walls.counted(net) as counts:
            walls.carry(accepted, client, 60_000)
        assert counts[0] <= 2 < counts[1]
        punt_everything(net, False)

        with walls.counted(net) as counts:
            walls.carry(client, accepted, SIZE)
            close_cleanly(net, client, accepted, address)
        assert counts[0] >= 0.95 * sum(counts)


def test_plain_transit_needs_no_state(net):
    for name, address in STATELESS:
        net.namespace.run("nft flush ruleset")
        net.namespace.run("ip link del docker0", check=False)
        prepare(net, name)
        transfer(net, address, outlives=0)
        assert "conntrack" not in net.router.api.counters()["punted"], name


@pytest.mark.long("zones")
@pytest.mark.parametrize(("name", "address"), STATEFUL)
def test_an_established_flow_is_offloaded_and_outlives_its_timeout(xdp_net, name, address):
    prepare(xdp_net, name)
    xdp_net.namespace.sysctl("netfilter/nf_conntrack_tcp_timeout_established", TIMEOUT)
    # Without this, Linux would pick a forgotten flow up again, and hide that it had timed out.
    xdp_net.namespace.sysctl("netfilter/nf_conntrack_tcp_loose", 0)
    xdp_net.router.wait()
    transfer(xdp_net, address, outlives=1.5 * TIMEOUT)
    with xdp_net.namespace.entered(), open("/proc/thread-self/net/nf_conntrack") as table:
        assert "TIME_WAIT" in table.read()


def test_what_is_dropped_before_conntrack_keeps_no_flow_alive(xdp_net):
    """The set has a sieve, and the packet before on that CPU was from an address in no set."""
    net, timeout = xdp_net, "netfilter/nf_conntrack_tcp_timeout_established"
    others = ", ".join(f"198.18.{n}.1" for n in range(200))
    early = f"""set banned {{ type ipv4_addr; elements = {{ {others} }}; }}
        chain early {{ type filter hook prerouting priority raw; ip saddr @banned drop; }}"""
    net.namespace.sysctl(timeout, 1000)
    walls.nft(net, walls.forward_chain("ct state invalid drop", before=early))
    walls.be_liberal(net)
    with walls.connection(net, V4) as (client, accepted):
        walls.carry(client, accepted, 60_000)
        unacknowledged = partial(fcntl.ioctl, client, termios.TIOCOUTQ, bytes(4))
        until(lambda: unacknowledged() == bytes(4), "the last ACK to arrive")
        walls.nft(net, "add element inet t banned { 10.0.1.2 }")
        net.namespace.sysctl(timeout, 100_000)
        net.router.wait()
        with cores.pinned({min(os.sched_getaffinity(0))}), net.hosts[2].entered():
            with socket.socket(type=socket.SOCK_DGRAM) as unlisted:
                unlisted.sendto(b"", ("10.0.3.2", 9))
            client.send(b"x")
        until(lambda: net.router.api.counters()["dropped"].get("filtered"), "the drop")
        with net.namespace.entered(), open("/proc/thread-self/net/nf_conntrack") as table:
            (flow,) = (
                line
                for line in table
                if f"dport={client.getpeername()[1]} " in line and "tcp" in line
            )
    assert int(flow.split()[4]) <= 1000


@pytest.mark.long("bmv2")
def test_a_flow_under_nat_is_left_to_linux(net):
    prepare(net, "home")
    with walls.counted(net) as counts, walls.connection(net, V4) as (client, accepted):
        assert accepted.getpeername()[0] == "10.0.2.1"
        walls.carry(client, accepted, 60_000)
    assert counts[0] == 0


@pytest.mark.long("bmv2")
def test_state_is_kept_for_the_clients_alone(net):
    """Their requests pass no rule on state, but Linux must see them to accept the replies."""
    prepare(net, "clients")
    with net.hosts[2].entered():
        server = socket.create_server((V4, 0))
    with server, net.hosts[3].entered():
        socket.create_connection(server.getsockname(), timeout=20).close()
    with net.hosts[1].entered(), pytest.raises(ConnectionRefusedError):
        socket.create_connection(("10.0.3.2", 22), timeout=20)
    assert walls.fate(net) == (True, "forwarded")


def test_tcp_is_punted_until_the_sysctls_are_set_and_doctor_gives_them(xdp_net):
    net = xdp_net
    walls.load(net, "zones")
    net.router.wait()
    with walls.counted(net) as counts, walls.connection(net, V4) as ends:
        walls.carry(*ends, 60_000)
    assert counts[0] == 0
    remedy = "sysctl -w " + " ".join(f"net.netfilter.{name}=1" for name in walls.LIBERAL)
    assert remedy in net.router.cli("doctor").stdout
    net.router.stop_controller()
    assert remedy in net.router.cli("doctor", "--target=xdp", "--port=e1", "--port=e2").stdout
    net.namespace.run(remedy)
    net.router.start()
    with walls.counted(net) as counts, walls.connection(net, V4) as ends:
        walls.carry(*ends, SIZE)
    assert counts[0] >= 0.95 * sum(counts)
