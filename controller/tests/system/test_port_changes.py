"""Tests adding and deleting ports, patterns and reloads, while traffic crosses two other ports."""

import json
import os
import re
import signal
import socket
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from fibmirror.errors import FibmirrorError
from fibmirror.mininet.namespace import Namespace
from fibmirror.process import resident
from rig import frames
from rig.router import RigRouter
from rig.triangle import HOSTS, Triangle
from rig.waiting import until

FIREWALL = """
table inet wall {
    chain forward {
        type filter hook forward priority 0; policy drop
        iifname "e3" icmp type echo-request drop
        oifname "e3" udp dport 69 drop
        iifname { "e1", "e2", "e3" } accept
    }
}
"""
MOST_FRAMES = 100_000


class FromFile(RigRouter):
    """BMv2 has all three wires, and the controller those that the settings give."""

    def target_flags(self):
        return [f"--config={self.settings}"]


class Edge(Triangle):
    """Hosts 1 and 2 are on ports. Every link has the offloads that Linux gave it."""

    def __init__(self, stack, target, settings):
        namespace = stack.enter_context(Namespace())
        namespace.enable_forwarding()
        self.is_xdp = target == "xdp"
        self.wires = {n: f"e{n}" if self.is_xdp else f"wire{n}" for n in HOSTS}
        super().__init__(
            FromFile(namespace, target, {f"e{n}": wire for n, wire in self.wires.items()}),
            {n: stack.enter_context(Namespace()) for n in HOSTS},
        )
        stack.callback(self.router.close)
        self.router.settings = settings
        for n, host in self.hosts.items():
            # A late solicitation would add a neighbour while a test counts writes.
            host.sysctl("ipv6/conf/default/router_solicitations", 0)
            namespace.ip(f"link add {self.wires[n]} up type veth peer name eth0 netns {host.path}")
            namespace.run(f"ethtool -K {self.wires[n]} gro on")
            host.ip(f"link set eth0 up\naddr add 10.0.{n}.2/24 dev eth0")
            host.ip(f"route add default via 10.0.{n}.1")
        self.untouched = {n: self.link_settings(n) for n in HOSTS}

    def start(self, *ports):
        self.write(*ports)
        self.router.start()
        self.address(1)
        self.address(2)

    def port(self, n):
        return f"e{n}" if self.is_xdp else f"e{n}={n}@wire{n}"

    def write(self, *ports, more=""):
        ports = [self.port(each) if isinstance(each, int) else each for each in ports]
        text = f'target = "{self.router.target}"\nport = {json.dumps(ports)}\n{more}'
        self.router.settings.write_text(text)

    def address(self, n):
        self.namespace.ip(f"addr replace 10.0.{n}.1/24 dev e{n}")
        self.namespace.await_answer(f"10.0.{n}.2")
        self.router.wait()

    def link_settings(self, n):
        wire = self.wires[n]
        (link,) = json.loads(self.namespace.run(f"ip -j link show {wire}").stdout)
        sysctls = f"grep -r . /proc/sys/net/ipv4/conf/{wire} /proc/sys/net/ipv6/conf/{wire}"
        return {
            *self.namespace.run(f"ethtool -k {wire}").stdout.splitlines(),
            *(f"peer {x}" for x in self.hosts[n].run("ethtool -k eth0").stdout.splitlines()),
            *self.namespace.run(sysctls, check=False).stdout.splitlines(),
            *{"NOARP"}.intersection(link["flags"]),
            *{"xdp"}.intersection(link),
        }

    def names(self):
        return [port["name"] for port in self.router.status()["ports"]]

    def command(self, words):
        done = self.router.cli(*words.split())
        assert done.returncode == 0, done.stderr
        return done.stdout

    def linux_forwards(self, n):
        """Of the 6 packets of a ping from host 1, which must succeed."""
        return self.forwarders(f"10.0.{n}.2")[1]

    def forwarded_from(self, port):
        listed = self.router.api.every("interfaces", port=port)
        return sum(each["packets"] for each in listed)

    @contextmanager
    def undisturbed(self):
        """Sends from host 2 to host 1 and to the router, each frame once the last has come."""
        stop, helpers = threading.Event(), self.helpers()
        before = self.forwarded_from("e2")
        with ExitStack() as stack:
            out = stack.enter_context(frames.raw(self.hosts[2], "eth0"))
            far = stack.enter_context(frames.raw(self.hosts[1], "eth0"))
            stack.enter_context(_listening(self.hosts[1]))
            own = stack.enter_context(_listening(self.namespace))
            macs = [_mac(self.hosts[2], "eth0"), _mac(self.namespace, "e2")]
            macs += [_mac(self.namespace, "e1"), _mac(self.hosts[1], "eth0")]

            def send():
                for number in range(MOST_FRAMES):
                    text = b"%32d" % number
                    for address in ("10.0.1.2", "10.0.2.1"):
                        packet = frames.udp("10.0.2.2", address, text)
                        os.write(out, frames.ethernet(macs[1], macs[0], packet))
                    while (frame := frames.catch(far, macs[3]))[23] != socket.IPPROTO_UDP:
                        pass
                    packet = frames.udp("10.0.2.2", "10.0.1.2", text, ttl=63)
                    assert frame == frames.ethernet(macs[3], macs[2], packet)
                    assert own.recv(100) == text
                    if stop.wait(0.001):
                        return number + 1

            sending = stack.enter_context(ThreadPoolExecutor(1)).submit(send)
            try:
                yield
            finally:
                stop.set()
        assert self.forwarded_from("e2") - before == sending.result() > 20
        assert self.helpers() == helpers
        assert self.router.api.verify()["clean"]

    def helpers(self):
        return [self.router.residents(role) for role in (resident.GUARD, resident.PUNT)]


def _listening(namespace):
    with namespace.entered():
        handle = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    handle.bind(("", frames.PORT))
    handle.settimeout(20)
    return handle


def _mac(namespace, link):
    return json.loads(namespace.run(f"ip -j link show {link}").stdout)[0]["address"]


@pytest.fixture
def edge(each_target, tmp_path):
    with ExitStack() as stack:
        yield Edge(stack, each_target, tmp_path / "fibmirror.toml")


def test_a_port_comes_and_goes_and_costs_the_others_no_packet(edge):
    edge.start(1, 2)
    api = edge.router.api
    with edge.undisturbed():
        assert edge.command(f"port add {edge.port(3)}").startswith(f"added port {edge.port(3)}\n")
        edge.address(3)
        assert (edge.names(), edge.linux_forwards(3)) == (["e1", "e2", "e3"], 0)
        assert edge.link_settings(3) != edge.untouched[3]
        assert not api.call("PUT", "ports/e3")["changed"]

        edge.namespace.ip("route add 198.18.0.0/16 nexthop via 10.0.1.2 nexthop via 10.0.3.2")
        edge.router.wait()
        if not edge.is_xdp:
            with pytest.raises(FibmirrorError, match=r"would make Linux delete route 198\.18\."):
                api.call("DELETE", "ports/e3")
            edge.namespace.ip("route replace 198.18.0.0/16 via 10.0.1.2")
        assert edge.command("port delete e3") == f"deleted port {edge.port(3)}\n"
        assert (edge.names(), edge.link_settings(3)) == (["e1", "e2"], edge.untouched[3])
        if edge.is_xdp:
            assert edge.linux_forwards(3) == 6
            hops = api.lookup("198.18.0.1", "10.0.2.2", "e2")["data_plane"]["hops"]
            assert [hop["reason"] for hop in hops] == ["foreign_link"]
        else:
            assert "e3-cpu" not in edge.namespace.ip("link show")
        again = api.call("DELETE", "ports/e3")
        assert not again["changed"] and "e3 is not a port" in again["warnings"][0]

        body = None if edge.is_xdp else {"number": 3, "link": "wire3"}
        for _ in range(3):
            assert api.call("PUT", "ports/e3", body)["changed"]
            assert api.call("DELETE", "ports/e3")["changed"]

        bad = {"e7": "e7 does not exist", "lo": "not an Ethernet port", "a b": "not a link's name"}
        if not edge.is_xdp:
            bad = {
                "e7=7@wire7": "wire7 does not exist",
                "e3": "not NAME=NUMBER",
                "e3=2": "the number 2",
                "e3=255": "CPU port",
                "e2=3": "delete it first",
                "wire3=3": "is not fibmirror's",
            }
        for port, cause in bad.items():
            with pytest.raises(FibmirrorError, match=cause):
                api.call("PUT", f"ports/{port.replace(' ', '%20')}")
        assert edge.names() == ["e1", "e2"]


@pytest.mark.long("bmv2")
def test_a_new_port_is_behind_the_firewall_at_once_and_the_others_stay_open(edge):
    edge.router.program = [sys.executable, Path(__file__).with_name("slowed_controller.py")]
    edge.namespace.run("nft -f -", stdin=FIREWALL)
    edge.start(1, 2)
    api, body = edge.router.api, None if edge.is_xdp else {"number": 3, "link": "wire3"}
    if not edge.is_xdp:
        api.call("PUT", "ports/e3", body)
    edge.address(3)
    edge.hosts[3].run("ethtool -K eth0 tx off")
    edge.namespace.ip("""
        route add 198.18.0.0/16 via 10.0.3.2
        nexthop add id 3 via 10.0.3.2 dev e3
        route add 198.19.0.0/16 nhid 3
    """)
    edge.router.wait()
    with edge.undisturbed(), tempfile.TemporaryFile() as log:
        pinging = edge.hosts[3].start("ping -q -n -i 0.01 -w 60 10.0.1.2", log)
        for method in ("PUT", "DELETE", "PUT"):
            api.call(method, "ports/e3", body if method == "PUT" else None)
        pinging.send_signal(signal.SIGINT)
        pinging.wait()
        log.seek(0)
        assert re.search(rb"\d\d packets transmitted, 0 received", log.read())


def test_edits_outlast_a_crash_and_detach_puts_every_link_back(edge):
    edge.start(1, 2)
    edge.command(f"port add {edge.port(3)}")
    edge.address(3)
    edge.router.api.call("DELETE", "ports/e2")
    helpers = edge.helpers()
    edge.router.kill_controller()
    edge.router.start()
    assert (edge.names(), edge.linux_forwards(3)) == (["e1", "e3"], 0)
    assert (edge.router.status()["writes"], edge.helpers()) == (0, helpers)
    assert "`port delete e2` still holds" in edge.router.log()

    edge.router.kill_controller()
    answer = json.loads(edge.command(f"detach --json --config {edge.router.settings}"))
    assert "put back the settings of eth0, at the far end of e3" in answer["changes"]
    assert {n: edge.link_settings(n) for n in HOSTS} == edge.untouched
    edge.router.start()
    assert edge.names() == ["e1", "e2"]


@pytest.mark.long("bmv2")
def test_a_link_that_a_pattern_matches_joins_when_it_appears(edge):
    edge.start(1, 2)
    api, wire = edge.router.api, edge.wires[3]
    pattern = "e[3-9]*" if edge.is_xdp else "e*=*@wire*"
    edge.namespace.ip("link add e4bridge type bridge")
    # BMv2 holds the link under any name. Before Linux 6.2, one that is up cannot be renamed.
    if edge.namespace.run(f"ip link set {wire} name spare", check=False).returncode:
        pytest.skip("this kernel cannot rename a link that is up")
    with edge.undisturbed():
        said = edge.command(f"port add {pattern}")
        assert ("no link matches" in said, edge.names()) == (edge.is_xdp, ["e1", "e2"])
        edge.namespace.ip(f"link set spare name {wire}")
        edge.router.wait()
        assert edge.names() == ["e1", "e2", "e3"]
        edge.address(3)
        assert edge.linux_forwards(3) == 0

        assert api.call("DELETE", "ports/e3")["changes"] == ["deleted port e3"]
        assert (edge.names(), edge.link_settings(3)) == (["e1", "e2"], edge.untouched[3])
        assert api.call("PUT", "ports/e3")["changes"] == ["added port e3"]
        assert "deleted port e3\n" in edge.command(f"port delete {pattern}")
        assert (edge.names(), edge.link_settings(3)) == (["e1", "e2"], edge.untouched[3])


@pytest.mark.long("bmv2")
def test_a_reload_applies_a_good_file_and_nothing_of_a_bad_one(edge):
    edge.start("e*" if edge.is_xdp else "e*=*@wire*")
    api = edge.router.api
    assert edge.names() == ["e1", "e2", "e3"]
    with edge.undisturbed():
        assert edge.command("reload") == "nothing changed\n"
        edge.write(1, 2, more="punt-rate = 5000\naudit-every = 0.2\nstale-after = 9")
        answer = api.call("POST", "reload")
        assert {"deleted port e3", "set punt-rate to 5000"} < set(answer["changes"])
        assert answer["needs_restart"] == ["stale-after"]
        assert any("stale-after needs a restart" in x for x in api.status()["warnings"])
        assert (edge.names(), edge.link_settings(3)) == (["e1", "e2"], edge.untouched[3])
        until(lambda: b"audits_total 0" not in api.request("GET", "/metrics")[1], "an audit")

        unfit = ("lo", "not an Ethernet port") if edge.is_xdp else ("lo=4", "not fibmirror's")
        for ports, more, cause in (
            ((1, 3), "punt-rate =", "not valid TOML"),
            ((1, 3), "punt-rat = 1", "did you mean punt-rate"),
            ((1, 3), "punt-rate = -1", "must be from 0"),
            ((), "", "no ports"),
            ((1, 3, unfit[0]), "no-offload = 'e1'", unfit[1]),
        ):
            edge.write(*ports, more=more)
            with pytest.raises(FibmirrorError, match=f"nothing changed.*{cause}"):
                api.call("POST", "reload")
            assert edge.names() == ["e1", "e2"]
            assert any(cause in each for each in api.status()["warnings"])

        edge.write(1, 2, 3, more="no-offload = 'e3'")
        edge.router.controller.send_signal(signal.SIGHUP)
        until(lambda: "set no-offload" in edge.router.log(), "the reload")
        edge.address(3)
        assert edge.linux_forwards(3) == 6
        assert not any("reload" in x or "restart" in x for x in api.status()["warnings"])
        edge.write(1, 2, 3)
        api.call("POST", "reload")
        assert edge.linux_forwards(3) == 0
