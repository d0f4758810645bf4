"""A user's P4 in every hook, on the real p4c and BMv2."""

import shutil
import socket
import struct
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from fibmirror.compiler import bmv2 as compiler
from fibmirror.compiler import sources, tofino
from fibmirror.targets.p4runtime.program import P4Program
from p4build import fitted
from rig import bmv2
from rig.router import FIBMIRROR
from rig.triangle import HOSTS, triangle

HERE = Path(__file__).parent
HAS_P4C = shutil.which("p4c") is not None
needs_p4c = pytest.mark.skipif(not HAS_P4C, reason="p4c is not on PATH")
needs_tofino = pytest.mark.skipif(
    not (HAS_P4C and tofino.available("p4c")), reason="no p4c with the Tofino back end is on PATH"
)

LABEL, STAMPED, GROUP = 0x88B5, 6000, 0x100
SOL_PACKET, IGNORE_OUTGOING, ETH_P_ALL = 263, 23, 3
PAYLOAD, LAST = b"probe", b"the last frame"
ENTRIES = """{"multicast_group_entries": [{"multicast_group_id": 256, "replicas": [
    {"egress_port": 2, "instance": 1}, {"egress_port": 3, "instance": 1}]}]}"""
EMPTY_HOOKS = {
    "custom_types.p4": "struct CustomHeaders {} struct CustomMetadata {}",
    "custom_parser.p4": "parser CustomParser(packet_in p, inout Headers h, inout Metadata m) "
    "{ state start { transition accept; } }",
    "custom_ingress.p4": "control CustomIngress(inout Headers h, inout Metadata m, "
    "inout ingress_intrinsic_metadata_for_deparser_t d, "
    "inout ingress_intrinsic_metadata_for_tm_t q) { apply {} }",
    "custom_egress.p4": "control CustomEgress(inout Headers h, in egress_intrinsic_metadata_t i, "
    "inout egress_intrinsic_metadata_for_deparser_t d) { apply {} }",
}


def compile_with(*words):
    return subprocess.run([FIBMIRROR, "compile", *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    if not HAS_P4C:
        pytest.skip("p4c is not on PATH")
    out = tmp_path_factory.mktemp("hooks")
    (out / "pipe").mkdir()
    (out / "pipe/tofino.bin").write_text("an earlier build")
    done = compile_with(HERE / "bmv2_p4", "--out", out)
    assert (done.returncode, done.stderr) == (0, "")
    return out


@pytest.fixture(scope="module")
def net(pipeline, tmp_path_factory):
    if not bmv2.installed():
        pytest.skip(f"{bmv2.PROGRAM} is not on PATH")
    entries = tmp_path_factory.mktemp("entries") / "entries.json"
    entries.write_text(ENTRIES)
    with triangle("bmv2", [f"--pipeline={pipeline}", f"--entries={entries}"]) as running:
        yield running


def mac(namespace, link):
    return namespace.run(f"ip -br link show dev {link}").stdout.split()[2]


def packet(version, port, hops=64):
    if version == 4:
        network = IP(src="10.0.1.2", dst="10.0.2.2", ttl=hops)
    else:
        network = IPv6(src="fc00:1::2", dst="fc00:2::2", hlim=hops)
    return bytes(network / UDP(sport=9, dport=port) / PAYLOAD)


def frame(net, host, body, ether_type=None, arriving=False):
    ends = mac(net.hosts[host], "eth0"), mac(net.namespace, f"e{host}")
    source, destination = reversed(ends) if arriving else ends
    kind = ether_type or {4: 0x0800, 6: 0x86DD}[body[0] >> 4]
    return bytes(Ether(src=source, dst=destination, type=kind)) + body


def tap(stack, namespace, link):
    with namespace.entered():
        handle = stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        handle.setsockopt(SOL_PACKET, IGNORE_OUTGOING, 1)
        handle.bind((link, ETH_P_ALL))
    handle.settimeout(30)
    return handle


def send(net, sent):
    """What hosts 2 and 3 and the router's Linux receive of a frame from host 1.

    The switch keeps the order for each port, so a last frame to each shows that nothing more comes.
    """
    with ExitStack() as stack:
        taps = {n: tap(stack, net.hosts[n], "eth0") for n in HOSTS}
        taps["linux"] = tap(stack, net.namespace, "e1")
        source = taps.pop(1)
        source.send(sent)
        for to in ("10.0.2.2", "10.0.3.2", "10.0.1.1"):
            source.send(frame(net, 1, bytes(IP(src="10.0.1.2", dst=to, proto=253) / LAST)))
        seen = {}
        for name, handle in taps.items():
            while not (got := handle.recv(2000)).endswith(LAST):
                if PAYLOAD in got:
                    seen.setdefault(name, []).append(got)
        return seen


def forwarded_to(net, host, version, port):
    return {host: [frame(net, host, packet(version, port, hops=63), arriving=True)]}


@pytest.mark.parametrize("version", [4, 6])
def test_a_packet_that_no_hook_touches_is_forwarded_and_trimmed_as_ever(net, version):
    padded = frame(net, 1, packet(version, 7000)) + b"\xaa" * 9
    assert send(net, padded) == forwarded_to(net, 2, version, 7000)


@pytest.mark.parametrize(("version", "gateway"), [(4, "10.0.{}.2"), (6, "fc00:{}::2")])
def test_steering_follows_a_nexthop_object_that_no_route_uses(net, version, gateway):
    def check(commands, host):
        net.namespace.ip(commands)
        net.router.wait()
        sent = frame(net, 1, packet(version, 5007))
        assert send(net, sent) == forwarded_to(net, host, version, 5007)
        assert net.router.api.verify()["clean"]

    check(f"nexthop add id 8 via {gateway.format(3)} dev e3", 2)
    check(f"nexthop add id 7 via {gateway.format(3)} dev e3", 3)
    check(f"nexthop replace id 7 via {gateway.format(2)} dev e2", 2)
    check("nexthop del id 7\nnexthop add id 7 group 8", 3)
    check("nexthop del id 8", 2)


def test_a_restart_adopts_the_nexthop_objects(net):
    net.namespace.ip("nexthop add id 9 via 10.0.3.2 dev e3")
    net.router.wait()
    net.router.stop_controller()
    net.router.start()
    assert net.router.status()["tables"]["ipv4_nexthop_objects"]["used"] == 1
    assert send(net, frame(net, 1, packet(4, 5009))) == forwarded_to(net, 3, 4, 5009)
    assert net.router.api.verify()["clean"]
    net.namespace.ip("nexthop del id 9")


def test_a_packet_behind_a_header_of_the_users_is_routed_and_keeps_it(net):
    label = struct.pack("!HH", 77, 0x0800)
    routed = frame(net, 2, label + packet(4, 7000, hops=63), LABEL, arriving=True)
    assert send(net, frame(net, 1, label + packet(4, 7000), LABEL)) == {2: [routed]}


@pytest.mark.parametrize(("value", "hosts"), [(3, [3]), (GROUP, [2, 3]), (GROUP + 1, [])])
def test_a_protocol_of_the_users_goes_where_ingress_sends_it(net, value, hosts):
    sent = frame(net, 1, struct.pack("!HH", value, 0) + PAYLOAD, LABEL)
    assert send(net, sent) == {host: [sent] for host in hosts}


def test_egress_makes_a_packet_longer_with_what_the_parser_noted(net):
    routed = packet(6, STAMPED, hops=63)
    length = len(routed) - 40
    stamp = struct.pack("!HH", length, 2)
    grown = routed[:4] + struct.pack("!H", length + 4) + routed[6:48] + stamp + PAYLOAD
    sent = frame(net, 1, packet(6, STAMPED)) + b"\xaa" * 9
    assert send(net, sent) == {2: [frame(net, 2, grown, arriving=True)]}


def test_a_punted_packet_is_unchanged_by_every_hook(net):
    expiring = packet(6, STAMPED, hops=1)
    labelled = struct.pack("!HH", 77, 0x86DD) + expiring
    for sent in (frame(net, 1, expiring), frame(net, 1, labelled, LABEL)):
        assert send(net, sent) == {"linux": [sent]}


def test_the_hooks_change_none_of_our_tables(pipeline):
    built, shipped = P4Program.load(pipeline).p4info, P4Program.load().p4info
    assert all(table in built.tables for table in shipped.tables)
    added = {table.preamble.alias for table in built.tables if table not in shipped.tables}
    assert added == {"ipv4_nexthop_objects", "ipv6_nexthop_objects"}


def test_a_file_that_is_no_hook_is_named_and_compiles_nothing(tmp_path, caplog):
    (tmp_path / "custom_egres.p4").write_text("control CustomEgress() { apply {} }")
    (tmp_path / ".#custom.p4").write_text("an editor's lock")
    assert compiler.current(tmp_path, tmp_path / "out") is None
    assert caplog.messages == [
        "custom_egres.p4 is left out, since it is no hook and no hook includes it"
    ]


def test_a_file_in_place_of_ours_is_named(tmp_path, caplog):
    shutil.copy(sources.P4SRC / "parser.p4", tmp_path)
    for name in ("headers.p4", "custom.p4"):
        (tmp_path / name).write_text("// Mine.\n")
    with sources.overlaid(tmp_path):
        (warning,) = caplog.messages
    assert warning.startswith("your headers.p4 takes the place of")


def test_an_include_outside_the_folder_is_refused_in_a_few_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "mine").mkdir()
    (tmp_path / "planted.p4").touch()
    (tmp_path / "mine/sizes.h").touch()
    (tmp_path / "mine/custom.p4").write_text('#include "sizes.h"\n#include "../planted.p4"\n')
    done = compile_with(tmp_path / "mine", "--out", tmp_path / "out")
    assert "../planted.p4: No such file" in done.stderr
    assert done.returncode == 1 and len(done.stderr.splitlines()) < 10


def test_a_build_leaves_no_binary_of_another_target(pipeline):
    assert not (pipeline / "pipe/tofino.bin").exists()


@needs_p4c
def test_a_mistake_is_shown_by_the_users_file_and_line_and_leaves_no_build(tmp_path):
    (tmp_path / "custom.p4").write_text("// \x1b[2J\ncontrol Custom(oops // \x1b[2J\n")
    done = compile_with(tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1].startswith("custom.p4(2)")
    assert "\x1b" not in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--target=tofino"], "one of bmv2, tofino1-fabric"), (["/nonexistent"], "not a folder of")],
)
def test_a_bad_argument_is_named(tmp_path, words, message):
    done = compile_with(*words, "--out", tmp_path)
    assert done.returncode and message in done.stderr


@needs_tofino
@pytest.mark.long
def test_every_hook_fits_tofino_and_keeps_the_other_files_of_the_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    done = compile_with(HERE / "tofino_p4", "--target=tofino2-edge", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    names = {table.preamble.alias for table in P4Program.load(tmp_path, "sde").p4info.tables}
    assert {"marking", "ipv4_nexthop_objects"} <= names
    assert (tmp_path / "notes").read_text() == "mine"


@needs_tofino
@pytest.mark.long
def test_empty_hooks_take_no_stage_or_memory_of_the_fullest_tofino(tmp_path):
    build = tofino.TofinoBuild("tofino1", "fabric")
    for name, text in EMPTY_HOOKS.items():
        (tmp_path / name).write_text(text + "\n")
    with sources.overlaid(tmp_path) as tree:
        fit = tofino.build("p4c", build, tmp_path / "out", tree)
    for resource in ("Stages", "SRAM blocks", "TCAM blocks"):
        assert fit.resources[resource] == fitted.recorded(build).resources[resource]
