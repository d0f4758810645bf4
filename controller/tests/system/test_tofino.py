"""Tests `run --target tofino` from end to end, against the double with each build's P4Info."""

import json
import random
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import islice

import pytest
from finsy.proto import p4r
from grpc import StatusCode

from double import files
from double.checks import StatusError
from double.server import Double
from double.store import GROUPS
from fibmirror.compiler import tofino
from fibmirror.compiler.tofino import TofinoBuild
from fibmirror.compiler.tofino_tables import AlpmShape
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline.reasons import CONTROL_POLICER, Reason
from fibmirror.targets.p4runtime import program
from p4build import alpm, report
from rig.router import RigRouter
from rig.waiting import until

PORTS = {"1/0": 132, "2/0": 140}
PIPES = 4
INTERNET = TofinoBuild("tofino2", "internet")
ROUTES = "main.ipv4_routes"
NETWORK = """
link set swp1 up address 02:00:00:00:00:01
link set swp2 up
address add 10.0.1.1/24 dev swp1
address add 10.0.2.1/24 dev swp2
neighbour add 10.0.1.2 lladdr 02:00:00:00:01:02 dev swp1
neighbour add 10.0.2.2 lladdr 02:00:00:00:02:02 dev swp2
nexthop add id 1 via 10.0.1.2 dev swp1
nexthop add id 2 via 10.0.2.2 dev swp2
nexthop add id 3 group 1/2,3
route add default nhid 3
"""


class Switch(RigRouter):
    def __init__(self, namespace, folder, build, server):
        super().__init__(namespace, "tofino", {})
        self.folder, self.server, self.identity = folder, server, "controller"
        ports = PORTS if server == "stratum" else None
        self.double = Double(ports, namespace, files.certificates(folder))
        files.pipeline(folder / "pipeline", build.folder / program.P4INFO, build.target)

    def target_flags(self):
        ports = PORTS if self.server == "stratum" else PORTS.values()
        return [
            *("--target=tofino", f"--server={self.server}", f"--grpc={self.double.address}"),
            *(f"--pipeline={self.folder}/pipeline", f"--tls-ca={self.folder}/ca.crt"),
            f"--tls-cert={self.folder}/{self.identity}.crt",
            f"--tls-key={self.folder}/{self.identity}.key",
            *(f"--port=swp{number}={port}" for number, port in enumerate(ports, 1)),
        ]

    def close(self):
        super().close()
        self.double.close()

    def configured(self, *flags):
        self.flags += flags
        self.start()
        self.namespace.ip(NETWORK)
        self.wait()
        return self

    def has_carrier(self, name):
        return "LOWER_UP" in self.namespace.ip(f"link show {name}")

    def actions(self, table):
        return [call for calls in self.double.store.calls(table).values() for call in calls]

    def default_ports(self):
        """The egress port of each member that the switch has for the default route."""
        calls = self.double.store.calls
        (route,) = (each for (_, match), (each,) in calls(ROUTES).items() if len(match) == 1)
        members = calls("nexthops")[0, (("nexthop", (route[1]["nexthop"],)),)]
        hops = (calls("adjacencies")[0, (("adjacency", (m["adjacency"],)),)] for _, m in members)
        return sorted(params["port"] for ((_, params),) in hops)


@pytest.fixture
def switch(tmp_path):
    with ExitStack() as stack:

        def make(build=tofino.BUILDS[0], server="stratum"):
            namespace = stack.enter_context(Namespace())
            namespace.enable_forwarding()
            return stack.enter_context(closing(Switch(namespace, tmp_path, build, server)))

        yield make


@pytest.mark.parametrize(
    ("build", "server", "cpu_port"),
    [
        (TofinoBuild("tofino1", "fabric"), "stratum", 320),
        (TofinoBuild("tofino1", "edge"), "sde", 64),
        (TofinoBuild("tofino2", "fabric"), "sde", 2),
        (TofinoBuild("tofino2", "edge"), "stratum", 3),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_each_build_is_loaded_filled_and_fails_over(switch, build, server, cpu_port):
    # A guard's write can be refused, when it crosses the controller's deletion of that entry.
    router = switch(build, server).configured(f"--cpu-port={cpu_port}", "--stale-after=0")
    double = router.double
    (load,) = double.loads
    assert (load.binary, load.context) == (files.BINARY, files.CONTEXT)
    assert load.schema == (files.SCHEMA if server == "stratum" else b"")
    cpu_table = double.store.table("cpu_port").preamble.id
    assert double.store.defaults[cpu_table] == ("use_cpu_port", {"port": cpu_port})
    control = double.store.meters[CONTROL_POLICER]
    assert control is None or min(control.cir, control.cburst) >= 100_000
    policed = [double.store.meters[each] for each in (Reason.FIREWALL, Reason.NO_ROUTE)]
    assert [meter.pir for meter in policed] == [1000, 300]
    assert 0 < PIPES * sum(meter.pburst for meter in policed) < double.punt_queue
    assert router.status()["tables"][ROUTES]["capacity"] == report.size(double.store.p4info, ROUTES)
    assert router.default_ports() == [132, 140, 140, 140]

    if server == "stratum":
        double.ports.set("2/0", up=False)
    else:
        assert router.cli("port", "carrier", "swp2", "down").returncode == 0
    until(lambda: not router.has_carrier("swp2"), "the carrier to go")
    router.wait()
    assert router.default_ports() == [132]
    assert router.cli("verify").returncode == 0
    assert double.refusals == []


@pytest.mark.parametrize(("build", "server"), [(0, "stratum"), (-2, "sde")])
def test_the_guard_closes_a_port_or_the_chip_until_a_controller_is_level(switch, build, server):
    router = switch(tofino.BUILDS[build], server)
    router.start()
    # The group gives each link a second id, long after the last change to a link.
    links, first, rest = NETWORK.partition("nexthop add")
    router.namespace.ip(links)
    router.wait()
    time.sleep(2)
    router.namespace.ip(first + rest)
    router.wait()

    def closed(table):
        return sum(params.get("reason") == Reason.STALE for _, params in router.actions(table))

    def exits():
        return {params["port"] for _, params in router.actions("adjacencies") if "port" in params}

    def screens():
        return closed("ipv4_source_screen"), closed("ipv6_source_screen")

    router.kill_controller()
    router.namespace.ip("link set swp2 mtu 1400")
    until(lambda: (closed("interfaces"), exits()) == (2, {132}), "the port to close")
    assert screens() == (0, 0)
    router.namespace.ip("route add blackhole 198.18.0.0/16")
    until(lambda: screens() == (1, 1), "the chip to close")
    router.start()
    assert (screens(), closed("interfaces"), exits()) == ((0, 0), 0, {132, 140})
    assert router.cli("verify").returncode == 0


def test_status_answers_while_the_switch_is_held_up_in_a_write(switch):
    router = switch().configured()
    before = router.status()["packets"]
    began, release, gave_up = threading.Event(), threading.Event(), threading.Event()

    def hold(request):
        began.set()
        if not release.wait(20):
            gave_up.set()

    router.double.before_reply = hold
    router.namespace.ip("route add 198.18.0.0/16 nhid 1")
    try:
        assert began.wait(20)
        status = router.status()
    finally:
        release.set()
    assert not gave_up.is_set()
    assert before is not None
    assert (status["packets"], status["in_sync"]) == (before, False)
    router.wait()
    assert router.status()["faults"]["reconnects"] == 0


@pytest.mark.parametrize("server", ["stratum", "sde"])
def test_linux_answers_a_punted_packet_through_the_switch(switch, server):
    router = switch(server=server).configured()
    ours, theirs = bytes.fromhex("020000000001"), bytes.fromhex("020000000109")
    asker, owner = theirs + socket.inet_aton("10.0.1.9"), ours + socket.inet_aton("10.0.1.1")
    arp = bytes.fromhex("0806 0001 0800 06 04 00")
    request = p4r.PacketIn(
        payload=b"\xff" * 6 + theirs + arp + b"\1" + asker + bytes(6) + owner[6:]
    )
    ids = {
        (header.preamble.name, field.name): field.id
        for header in router.double.store.p4info.controller_packet_metadata
        for field in header.metadata
    }
    request.metadata.add(metadata_id=ids["packet_in", "port"], value=bytes([132]))
    router.double.elections.packet_in(request)

    sent = iter(lambda: router.double.elections.packets_out.get(timeout=30), None)
    reply = next(packet for packet in sent if packet.payload.startswith(theirs))
    assert reply.payload == theirs + ours + arp + b"\2" + owner + asker
    values = {each.metadata_id: each.value for each in reply.metadata}
    assert values[ids["packet_out", "port"]] == bytes([0, 132])


def frames(lengths):
    return [(b"\xff" * 6 + bytes(6) + b"\x88\xb5").ljust(each, b"\1") for each in lengths]


@contextmanager
def raw_port(router):
    with router.namespace.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as port:
        port.bind(("swp1", 0x88B5))
        port.settimeout(30)
        yield port


def packets_out(router, count):
    sent = iter(lambda: router.double.elections.packets_out.get(timeout=30).payload, None)
    return list(islice((frame for frame in sent if frame[12:14] == b"\x88\xb5"), count))


def mtu_of(router, name):
    return json.loads(router.namespace.run(f"ip -json link show {name}").stdout)[0]["mtu"]


def test_keep_mtu_lets_the_chip_forward_jumbo_frames_and_warns(switch):
    router = switch().configured("--keep-mtu")
    router.namespace.ip("link set swp1 mtu 9000\nlink set swp2 mtu 9000")
    router.wait()
    assert {params["mtu"] for _, params in router.actions("nexthops") if params} == {9000}
    warnings = sorted(router.status()["warnings"])
    assert [each[:24] for each in warnings] == [f"port swp{n} keeps MTU 9000" for n in (1, 2)]


@pytest.mark.parametrize("server", ["stratum", "sde"])
def test_a_port_is_held_to_an_mtu_whose_frames_the_server_carries_whole(switch, server):
    router = switch(server=server).configured("--stale-after=0")
    router.namespace.ip("link set swp1 mtu 9000\nlink set swp2 mtu 2000")
    router.wait()
    assert [mtu_of(router, name) for name in ("swp1", "swp2")] == [2000, 2000]
    (warning,) = router.status()["warnings"]
    assert warning.startswith("lowered the MTU of port swp1 from 9000 to 2000, because")
    assert warning in router.log()
    # The chip must not forward what Linux would now fragment.
    assert {params["mtu"] for _, params in router.actions("nexthops") if params} == {2000}

    with raw_port(router) as port:
        for frame in frames([2014, 2045, 9000, 60]):
            router.double.punt(132, frame)
        assert [port.recv(10000), port.recv(10000)] == frames([2014, 60])
        with pytest.raises(OSError, match="Message too long"):
            port.send(*frames([2015]))
        port.send(*frames([2014]))
    assert packets_out(router, 1) == frames([2014])
    assert router.double.refusals == []

    router.namespace.ip("link set swp1 mtu 1500")
    router.wait()
    assert mtu_of(router, "swp1") == 1500
    assert warning not in router.status()["warnings"]


@pytest.mark.parametrize(
    ("server", "arrive", "leave"),
    [("stratum", [2044, 60], [2046, 2047, 9000, 60]), ("sde", [2044, 2045, 9000, 60], [2046, 60])],
)
def test_with_no_controller_a_frame_too_long_for_the_server_is_dropped_whole_and_counted(
    switch, server, arrive, leave
):
    router = switch(server=server).configured("--stale-after=0")
    router.stop_controller()
    router.namespace.ip("link set swp1 mtu 9000")
    with raw_port(router) as port:
        for frame in frames([2044, 2045, 9000, 60]):
            router.double.punt(132, frame)
        assert [port.recv(10000) for _ in arrive] == frames(arrive)
        for frame in frames([2046, 2047, 9000, 60]):
            port.send(frame)
    assert packets_out(router, len(leave)) == frames(leave)
    router.start()
    assert mtu_of(router, "swp1") == 2000
    until(lambda: "dropped 2 frames" in str(router.status()["warnings"]), "the drops to show")
    assert router.double.refusals == []


def test_what_linux_sends_while_the_pipeline_loads_goes_out_afterwards(switch):
    router = switch().configured()
    router.stop_controller()
    sent, frame = router.double.elections.packets_out, bytes(12) + b"\x88\xb5".ljust(48, b"\1")
    too_early = []

    def send():
        with router.namespace.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as port:
            port.sendto(frame, ("swp1", 0))
        time.sleep(0.5)
        too_early.append(any(packet.payload == frame for packet in list(sent.queue)))

    router.double.cookie, router.double.while_loading = 0, send
    router.start()
    assert too_early == [False]
    assert frame in iter(lambda: sent.get(timeout=30).payload, None)


def test_a_link_that_fails_while_gnmi_is_away_is_seen_when_it_is_back(switch):
    router = switch().configured()
    router.double.ports.hang_up()
    router.double.ports.set("1/0", up=False)
    until(lambda: not router.has_carrier("swp1"), "the carrier to go")
    router.wait()
    assert set(router.default_ports()) == {140}
    assert router.status()["warnings"] == []


def test_a_port_that_is_added_gets_its_number_and_its_carrier_from_gnmi(switch):
    router = switch().configured()
    router.api.call("DELETE", "ports/swp2")
    assert set(router.default_ports()) == {132}
    assert "'3/0' is not a port of the switch" in router.cli("port", "add", "uplink=3/0").stderr
    assert router.cli("port", "add", "uplink=2/0").returncode == 0
    ports = [(each["name"], each["number"], each["up"]) for each in router.status()["ports"]]
    assert ports == [("swp1", 132, True), ("uplink", 140, True)]
    router.double.ports.set("2/0", up=False)
    until(lambda: not router.has_carrier("uplink"), "the carrier to go")


def test_a_controller_that_the_authority_did_not_sign_loads_nothing(switch):
    router = switch()
    router.identity = "stranger"
    done = router.cli("run", *router.target_flags())
    assert done.returncode == 1
    assert "--tls-cert" in done.stderr.splitlines()[-1]
    assert router.double.loads == []


def test_a_route_that_the_chip_refuses_never_falls_to_the_default(switch):
    # Without a guard, every write that the double sees is the controller's.
    router = switch().configured("--stale-after=0")
    double, after_refusal = router.double, []

    def watch(_):
        if double.refusals:
            closed = all(name == "stop" for name, _ in router.actions("interfaces"))
            covered = ("stop", {"reason": Reason.TABLE_FULL}) in router.actions(ROUTES)
            after_refusal.append("closed" if closed else "covered" if covered else "exposed")

    double.limits[ROUTES], double.before_reply = 30, watch
    router.namespace.ip("\n".join(f"route add 20.{n}.0.0/16 nhid 1" for n in range(60)))
    router.wait()
    # The first is the refused request itself, whose answer the controller has yet to get.
    assert after_refusal[1] == "closed"
    assert "exposed" not in after_refusal[1:]
    assert after_refusal[-1] == "covered"
    assert router.cli("verify").returncode == 0


@pytest.mark.long
def test_a_table_that_fills_by_the_drivers_rules_is_seldom_refused_again_under_churn(switch):
    router = switch(INTERNET).configured("--stale-after=0")
    double, rng = router.double, random.Random(1)
    table_id = double.store.table(ROUTES).preamble.id
    chip = alpm.AlpmTable(AlpmShape(32, 20, 40, 3, 16, 1))

    def place(update):
        entry = update.entity.table_entry
        lpm = entry.match[-1].lpm if entry.table_id == table_id else None
        if lpm and lpm.prefix_len > 8 and (address := int.from_bytes(lpm.value, "big")) >> 24 == 20:
            try:
                if update.type == update.INSERT:
                    chip.add(alpm.node(address, lpm.prefix_len))
                elif update.type == update.DELETE:
                    chip.remove(alpm.node(address, lpm.prefix_len))
            except alpm.AlpmFull:
                raise StatusError(StatusCode.RESOURCE_EXHAUSTED, "no space") from None

    def change(**routes):
        lines = (f"route {verb} {each} nhid 1" for verb, some in routes.items() for each in some)
        router.namespace.ip("\n".join(lines))
        router.wait()

    double.before_update = place
    prefixes = [f"20.{n >> 8}.{n & 255}.0/24" for n in rng.sample(range(4096), 1300)]
    change(add=prefixes[:1000])
    for start in range(0, 300, 20):
        change(delete=prefixes[start : start + 20], add=prefixes[1000 + start : 1020 + start])
    status = router.status()
    assert 1 <= status["faults"]["reconnects"] <= 4
    assert 0.7 * chip.shape.slots < chip.count < status["tables"][ROUTES]["capacity"] < 800
    assert status["tables"][ROUTES]["left_out"] >= 1000 - chip.count
    assert router.cli("verify").returncode == 0


def test_ipv6_routes_are_divided_by_length_and_adopted_and_a_misplaced_one_is_removed(switch):
    router = switch(INTERNET, "sde").configured("--stale-after=0")
    store = router.double.store

    def prefixes(table):
        matches = (dict(match) for _, match in store.calls(f"main.ipv6_{table}"))
        found = (each.get("destination", (0, 0)) for each in matches)
        return {(f"{value:x}", n) for value, n in found if f"{value:x}".startswith("20010db8")}

    lengths = 48, 64, 65, 128
    router.namespace.ip("\n".join(f"route add blackhole 2001:db8::/{n}" for n in lengths))
    router.wait()
    short, long = "20010db8".ljust(16, "0"), "20010db8".ljust(32, "0")
    divided = [{(short, 48), (short, 64)}, {(long, 65), (long, 128)}]
    assert [prefixes("routes"), prefixes("long_routes")] == divided

    # The long routes are searched first, so this one would hide the /64.
    stray = p4r.Update(type=p4r.Update.INSERT)
    present = store.entries[store.table("ipv6_long_routes").preamble.id].values()
    stray.entity.table_entry.CopyFrom(next(iter(present)))
    stray.entity.table_entry.match[1].lpm.prefix_len = 48
    store.write(stray)
    assert "main.ipv6_long_routes" in router.cli("verify").stdout
    router.kill_controller()
    router.double.writes.clear()
    router.start()
    assert [prefixes("routes"), prefixes("long_routes")] == divided
    updates = (each for request in router.double.writes for each in request.updates)
    written = {x.entity.table_entry.match[-1].lpm.prefix_len for x in updates if is_route(store, x)}
    assert written == {48}
    assert router.cli("verify").returncode == 0
    assert router.double.refusals == []


def is_route(store, update):
    tables = (store.table(f"main.ipv6_{each}") for each in ("routes", "long_routes"))
    return update.entity.table_entry.table_id in {each.preamble.id for each in tables}


def test_no_group_mixes_actions_which_the_chip_would_refuse(switch):
    router = switch().configured("--stale-after=0")
    beside = ["dev swp2", "via 10.0.2.9 dev swp2"]  # a connected hop, and an unresolved one
    for number, hop in enumerate(beside):
        router.namespace.ip(f"route add 20.{number}.0.0/16 nexthop via 10.0.1.2 nexthop {hop}")
    router.namespace.ip("nexthop add id 4 dev swp2\nnexthop add id 5 group 1/4")
    router.namespace.ip("route add 20.2.0.0/16 nhid 5")
    router.wait()
    assert router.status()["routes"]["punted_by_reason"]["unresolved"] == 3
    assert router.double.refusals == []


def test_a_route_whose_group_finds_no_room_is_reported_as_punted(switch):
    router = switch().configured()

    def reported():
        router.wait()
        status = router.status()
        (route,) = json.loads(router.cli("route", "list", "20.0.0.0/8", "--json").stdout)["items"]
        punted = status["routes"]["punted_by_reason"].get("table_full", 0)
        return route["reason"], punted, status["tables"]["nexthops"]["left_out"]

    router.double.limits[GROUPS] = 1
    router.namespace.ip("nexthop add id 4 group 1,2/2\nroute add 20.0.0.0/8 nhid 4")
    assert reported() == ("table_full", 1, 1)
    router.double.limits.clear()
    until(lambda: reported() == (None, 0, 0), "the group to move in", 120)
