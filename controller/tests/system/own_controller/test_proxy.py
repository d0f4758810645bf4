"""Tests a user's own P4Runtime client beside fibmirror, with the real p4c, BMv2 and shell."""

import json
import os
import shutil
import signal
import socket
import stat
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import grpc
import pytest
from finsy.proto import p4r, rpc_code

from double import files
from fibmirror.compiler import bmv2 as compiler
from fibmirror.compiler import sources
from fibmirror.process import resident
from fibmirror.targets.p4runtime import program
from fibmirror.targets.p4runtime.wire import first_named
from rig import bmv2
from rig.triangle import triangle
from rig.waiting import until
from system.own_controller.clients import SECONDS, SHELL_PYTHON, RawClient, Shell, ShellError

HERE, ROOT = Path(__file__).parent, sources.P4SRC.parent

pytestmark = [
    pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH"),
    pytest.mark.skipif(not shutil.which("p4c"), reason="p4c is not on PATH"),
    pytest.mark.skipif(not SHELL_PYTHON.exists(), reason="run `make .venv-shell/ready`"),
]

# UDP ports. The entries file gives the first four their meaning.
DENIED, REPORTED, DIVERTED, COPIED, PLAIN, OTHER = range(7001, 7007)
# BMv2 captures into a ring of 32 frames.
AT_ONCE = 24


def entries(denied=DENIED, copy_to=3):
    def watch(port, action, **params):
        call = {"action_name": action, "action_params": params}
        return {"table": "watch", "match": {"port": port}, **call}

    denial = {"match": {"destination_port": denied}, "priority": 1, "action_name": "deny"}
    replicas = [{"egress_port": copy_to, "instance": 1}]
    return json.dumps(
        {
            "table_entries": [
                {"table": "acl", **denial},
                watch(REPORTED, "report"),
                watch(DIVERTED, "divert"),
                watch(COPIED, "copy", session=5),
            ],
            "multicast_group_entries": [{"multicast_group_id": 1, "replicas": replicas}],
            "clone_session_entries": [{"clone_session_id": 5, "replicas": replicas}],
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    tree = shutil.copytree(sources.P4SRC, folder / "source")
    shutil.copy(ROOT / "examples/acl/custom.p4", tree / "acl.p4")
    shutil.copy(HERE / "custom.p4", tree)
    compiler.build("p4c", folder / "build", tree)
    (folder / "entries.json").write_text(entries())
    return folder


@pytest.fixture(scope="module")
def p4info(folder):
    return program.P4Program.load(folder / "build").p4info


@pytest.fixture(scope="module")
def net(folder):
    flags = [
        f"--pipeline={folder}/build",
        f"--entries={folder}/entries.json",
        "--punt-rate=0",
        f"--p4runtime-listen=unix:{folder}/p4.sock",
    ]
    with triangle("bmv2", flags) as running:
        yield running


@pytest.fixture(scope="module")
def console(net):
    running = Shell(net.namespace)
    yield running
    running.close()


@pytest.fixture
def shell(console, folder):
    console.connect(f"unix:{folder}/p4.sock")
    yield console
    console("teardown()")


@pytest.fixture
def client(net, folder, request):
    def connect(election_id=1):
        options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
        channel = stack.enter_context(grpc.insecure_channel(f"unix:{folder}/p4.sock", options))
        made = RawClient(channel, request.node.name, election_id)
        stack.callback(made.requests.put, None)
        return made

    with ExitStack() as stack:
        yield connect


@contextmanager
def udp(namespace, port=0):
    with namespace.entered():
        handle = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with handle:
        handle.bind(("", port))
        handle.settimeout(SECONDS)
        yield handle


def verdict(net, port, destination="10.0.2.2"):
    """What became of one packet from host 1 to host 2, by the switch's and Linux's own counts."""
    before, kernel = net.router.api.counters(), net.namespace.kernel_forwarded()
    with (
        udp(net.hosts[1]) as source,
        udp(net.hosts[2], port) as sink,
        udp(net.hosts[2], 9) as behind,
    ):
        # The switch keeps the order, so the second shows that the first has had its turn.
        source.sendto(b"probe", (destination, port))
        source.sendto(b"behind", ("10.0.2.2", 9))
        behind.recv(100)
        after = net.router.api.counters()
        sink.setblocking(False)
        try:
            arrived = sink.recv(100) == b"probe"
        except BlockingIOError:
            arrived = False
    dropped = after["dropped"].get("blackhole", 0) - before["dropped"].get("blackhole", 0)
    forwarded = after["forwarded"] - before["forwarded"] - 1
    seen = arrived, forwarded, dropped, net.namespace.kernel_forwarded() - kernel
    names = {
        (True, 1, 0, 0): "forwarded",
        (False, 0, 1, 0): "dropped",
        (False, 0, 0, 0): "diverted",
    }
    return names.get(seen, seen)


def copies(net, port=COPIED):
    """For hosts 1 and 3, how many copies each gets of a packet from host 1 to host 2."""
    with ExitStack() as stack:
        taps = []
        for host in (net.hosts[1], net.hosts[3]):
            with host.entered():
                taps.append(stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW)))
                taps[-1].bind(("eth0", 0x0800))
            taps[-1].settimeout(SECONDS)
        assert verdict(net, port) == "forwarded"
        source, counts = stack.enter_context(udp(net.hosts[2])), []
        for n, tap in zip((1, 3), taps, strict=True):
            stack.enter_context(udp(net.hosts[n], 9))
            source.sendto(b"last", (f"10.0.{n}.2", 9))
            frames = iter(lambda tap=tap: tap.recv(2000)[42:], b"last")
            counts.append(list(frames).count(b"probe"))
        return counts


def is_punting(net):
    return net.hosts[1].run(f"ping -q -n -c 1 -w {SECONDS} 10.0.1.1", check=False).returncode == 0


def deny(port):
    return f"entry('acl', 'deny', 10, destination_port='{port}..{port}')"


def test_the_next_packet_obeys_an_entry_that_the_shell_adds_or_deletes(net, shell):
    assert (verdict(net, PLAIN), verdict(net, DENIED)) == ("forwarded", "dropped")
    shell(f"{deny(PLAIN)}.insert()")
    assert verdict(net, PLAIN) == "dropped"
    with pytest.raises(ShellError, match="ALREADY_EXISTS"):
        shell(f"{deny(PLAIN)}.insert()")
    assert shell.acl_ports() == [DENIED, PLAIN]
    assert net.router.api.verify()["clean"]
    shell(f"{deny(PLAIN)}.delete()")
    assert verdict(net, PLAIN) == "forwarded"


def test_a_digest_arrives_and_arrives_again_once_it_is_acknowledged(net, shell):
    # Until the ack, the switch holds back a digest that it has sent already.
    shell("setattr(seen := DigestEntry('Seen'), 'ack_timeout_ns', 10**12)")
    shell("setattr(seen, 'max_list_size', 1), seen.insert()")
    shell("(digests := DigestList())")

    def digest():
        assert verdict(net, REPORTED) == "forwarded"
        members = "m.digest.data[0].struct.members"
        return shell(f"[[x.bitstring.hex() for x in {members}] for m in digests.sniff(timeout=.1)]")

    for _ in range(2):
        assert until(digest, "a digest")[0] == ["0a000102", f"{REPORTED:x}"]
    shell("DigestEntry('Seen').delete()")


def test_a_client_gets_its_own_packets_and_none_of_linuxs_and_can_send_one(net, shell):
    shell("(packets := PacketIn())")
    assert is_punting(net)
    assert verdict(net, DIVERTED) == "diverted"
    shell(f"(got := packets.packet_in_queue.get(timeout={SECONDS}).packet)")
    assert shell("[x.value.hex() for x in got.metadata]") == ["00", "01", "38"]
    assert shell("got.payload[42:].decode()") == "probe"
    with udp(net.hosts[2], DIVERTED) as sink:
        shell("PacketOut(b'\\xff' * 6 + got.payload[6:], port='2').send()")
        assert sink.recv(100) == b"probe"
    assert shell("packets.packet_in_queue.qsize()") == 0


def test_a_clone_to_the_cpu_port_goes_to_the_client_whole(net, shell):
    shell("(packets := PacketIn()), CloneSessionEntry(7).add(255, 1).insert()")
    shell(f"(copied := entry('watch', 'copy', params={{'session': 7}}, port={OTHER})).insert()")
    assert verdict(net, OTHER) == "forwarded"
    shell(f"(got := packets.packet_in_queue.get(timeout={SECONDS}).packet)")
    assert shell("[x.value.hex() for x in got.metadata]") == ["00", "ff", "38"]
    assert shell("got.payload[42:].decode()") == "probe"
    shell("copied.delete(), CloneSessionEntry(7).delete()")


def test_the_shell_writes_an_action_profile_a_meter_and_counters(net, shell):
    shell("(member := ActionProfileMember('choices')(member_id=1, action='limit')).insert()")
    shell(f"(limited := entry('shared', port={OTHER})(member_id=1)).insert()")
    shell("CounterEntry('hits')(index=1, packet_count=40).modify()")
    shell("MeterEntry('limits')(index=1, cir=1, cburst=1, pir=1, pburst=1).modify()")
    sent = []
    until(lambda: sent.append(verdict(net, OTHER)) or sent[-1] == "dropped", "the meter to drop")
    assert shell("next(CounterEntry('hits')(index=1).read()).packet_count") == 40 + len(sent)

    shell("(matched := DirectCounterEntry('matched'))")
    shell(f"matched.table_entry.match.set(port='{COPIED}'), matched(packet_count=7).modify()")
    assert verdict(net, COPIED) == "forwarded"
    assert shell("next(matched.read()).packet_count") == 8
    shell("limited.delete(), member.delete()")
    assert net.router.api.verify()["clean"]


def test_groups_and_clone_sessions_come_from_the_file_and_from_the_shell(net, shell):
    assert copies(net) == [0, 1]
    shell("CloneSessionEntry(6).add(1, 1).add(1, 2).insert()")
    shell(f"(copied := entry('watch', 'copy', params={{'session': 6}}, port={OTHER})).insert()")
    assert copies(net, OTHER) == [2, 0]
    shell("MulticastGroupEntry(2).add(1, 1).insert()")
    groups = "{g.group_id: [x.port for x in g.replicas] for g in MulticastGroupEntry().read()}"
    assert shell(groups) == {"1": [3], "2": [1]}
    shell("copied.delete(), CloneSessionEntry(6).delete(), MulticastGroupEntry(2).delete()")


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("entry('ipv4_source_screen', 'source.stop', 0, {'reason': 64}).insert()", "source_screen"),
        ("ActionProfileMember('nexthop_selector')(member_id=1).delete()", "nexthop_selector"),
        ("MeterEntry('punts')(index=0, cir=1, cburst=1, pir=1, pburst=1).modify()", "punts"),
        ("CounterEntry('verdicts')(index=0, packet_count=0).modify()", "verdicts"),
        ("DirectCounterEntry('adjacency_use')(packet_count=0).modify()", "adjacencies"),
        ("list(TableEntry('main.ipv4_routes').read())", "ipv4_routes"),
    ],
)
def test_what_is_fibmirrors_is_refused_by_name(net, shell, expression, name):
    with pytest.raises(ShellError, match=rf"PERMISSION_DENIED.*{name} belongs to fibmirror"):
        shell(expression)
    assert verdict(net, PLAIN) == "forwarded"


def test_a_pipeline_is_refused(net, shell, folder):
    paths = f"'{folder}/build/{program.P4INFO}', '{folder}/build/{program.DEVICE_CONFIG}'"
    with pytest.raises(ShellError, match=r"PERMISSION_DENIED.*`fibmirror run --pipeline`"):
        shell(f"shell.client.set_fwd_pipe_config({paths})")
    assert net.router.api.verify()["clean"]


def test_a_batch_has_an_outcome_for_each_update_in_order(client, p4info):
    def group(number):
        entry = {"multicast_group_entry": {"multicast_group_id": number}}
        return {"packet_replication_engine_entry": entry}

    ours = {"table_entry": {"table_id": first_named(p4info.tables, "interfaces").preamble.id}}
    register = {"register_entry": {"register_id": p4info.registers[0].preamble.id}}
    groups = [group(n) for n in range(100, 205)]
    user = client()
    assert user.status() == rpc_code.OK
    atomic = user.write(groups[0], ours, atomicity=p4r.WriteRequest.ROLLBACK_ON_ERROR)
    assert atomic == [rpc_code.ABORTED, rpc_code.PERMISSION_DENIED]
    assert user.write(ours, *groups, {"counter_entry": {}}, group(1), register, group(205)) == [
        rpc_code.PERMISSION_DENIED,
        *[rpc_code.OK] * len(groups),
        rpc_code.INVALID_ARGUMENT,
        rpc_code.ALREADY_EXISTS,
        rpc_code.UNIMPLEMENTED,  # from BMv2
        rpc_code.OK,
    ]
    assert not any(user.write(*groups, group(205), verb=p4r.Update.DELETE))


def test_a_wildcard_reads_only_what_is_the_users(client, p4info):
    user = client()
    tables = {first_named(p4info.tables, name).preamble.id for name in ("acl", "watch")}
    assert {each.table_entry.table_id for each in user.read(table_entry={})} == tables
    assert len(user.read(counter_entry={})) == len(user.read(meter_entry={})) == 4
    assert len(user.read(direct_counter_entry={})) == 3
    assert user.read(action_profile_member={}) == []


def test_only_the_primary_client_writes_and_a_backup_succeeds_it(net, client):
    backup = client(2000)
    assert backup.status() == rpc_code.OK
    primary = client(3000)
    assert (primary.status(), backup.status()) == (rpc_code.OK, rpc_code.ALREADY_EXISTS)
    with pytest.raises(grpc.RpcError, match="not the primary"):
        backup.write({})
    with pytest.raises(grpc.RpcError, match="another client has this election id"):
        client(3000).status()
    with pytest.raises(grpc.RpcError, match="use the device id 0"):
        primary.write({}, device_id=1)
    # Neither has outbid fibmirror.
    assert is_punting(net)
    primary.stream.cancel()
    assert backup.status() == rpc_code.OK
    assert backup.write({}) == [rpc_code.INVALID_ARGUMENT]


def test_a_bad_message_is_answered_and_never_reaches_the_switch(net, client):
    user = client()
    assert user.status() == rpc_code.OK
    too_wide = [{"metadata_id": 2, "value": b"\xff\xff"}]
    for packet in ({}, {"payload": bytes(60), "metadata": too_wide}):
        user.requests.put(p4r.StreamMessageRequest(packet=packet))
        assert next(user.stream).error.canonical_code == rpc_code.INVALID_ARGUMENT
    assert is_punting(net)


def test_neither_a_client_that_never_reads_nor_a_frozen_proxy_stalls_anything(net, client, shell):
    deaf = client()
    assert deaf.status() == rpc_code.OK
    (proxy,) = net.router.residents(resident.PROXY)

    def flood_and_check(prefix):
        with udp(net.hosts[1]) as source, udp(net.namespace, 9) as linux:
            for _ in range(50):
                for _ in range(AT_ONCE):
                    source.sendto(bytes(1470), ("10.0.2.2", DIVERTED))
                source.sendto(b"punted", ("10.0.1.1", 9))
                assert linux.recv(100) == b"punted"
        net.hosts[2].ip(f"addr add {prefix} dev lo")
        net.namespace.ip(f"route add {prefix} via 10.0.2.2")
        net.router.wait()
        assert verdict(net, PLAIN, prefix) == "forwarded"

    os.kill(proxy, signal.SIGSTOP)
    try:
        flood_and_check("198.18.0.1")
    finally:
        os.kill(proxy, signal.SIGCONT)
    flood_and_check("198.18.0.2")
    assert shell.acl_ports() == [DENIED]
    # Its queue did overflow, and it is told so.
    report = next(each.error for each in deaf.stream if each.HasField("error"))
    assert report.canonical_code == rpc_code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("role", [resident.PROXY, resident.PUNT])
def test_a_killed_process_is_replaced_and_the_socket_is_for_root_alone(net, client, folder, role):
    user = client()
    assert user.status() == rpc_code.OK
    (old,) = net.router.residents(role)
    os.kill(old, signal.SIGKILL)
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        user.status()
    assert client().status() == rpc_code.OK
    assert stat.S_IMODE((folder / "p4.sock").stat().st_mode) == 0o600
    net.router.wait()
    until(lambda: "proxy" not in str(net.router.status()["warnings"]), "the warning to go")


def test_a_restart_of_either_controller_keeps_the_users_entries(net, folder):
    router, address = net.router, f"unix:{folder}/p4.sock"
    with closing(Shell(net.namespace)) as first:
        first.connect(address)
        first(f"{deny(PLAIN)}.insert(), MulticastGroupEntry(2).add(1, 1).insert()")
        router.kill_controller()
        # Its session goes on without a controller. It leaves the file's table no room.
        first(f"entry('watch', port={REPORTED}).delete()")
        first("[entry('watch', 'report', port=n).insert() for n in (1, 2)]")
        (folder / "entries.json").write_text(entries(denied=OTHER, copy_to=1))
        router.start()
        assert first.acl_ports() == [PLAIN, OTHER]
        assert "entries.json was not applied in full" in router.log()
    with closing(Shell(net.namespace)) as second:
        second.connect(address)
        assert second.acl_ports() == [PLAIN, OTHER]
        assert second("sorted(g.group_id for g in MulticastGroupEntry().read())") == [1, 2]
    assert [verdict(net, port) for port in (PLAIN, DENIED)] == ["dropped", "forwarded"]
    assert copies(net) == [1, 0]
    assert router.api.verify()["clean"]


def test_tcp_takes_only_a_signed_client_and_a_reload_leaves_no_old_replica(net, console, folder):
    router, address = net.router, "127.0.0.1:9560"
    files.certificates(folder)
    (folder / "entries.json").write_text(entries())
    with (folder / "build" / program.DEVICE_CONFIG).open("a") as file:
        file.write("\n")
    router.stop_controller()
    router.flags[-1:] = [
        f"--p4runtime-listen={address}",
        f"--p4runtime-ca={folder}/ca.crt",
        f"--p4runtime-cert={folder}/switch.crt",
        f"--p4runtime-key={folder}/switch.key",
    ]
    router.start()
    assert "reloaded" in router.log()
    assert not (folder / "p4.sock").exists()
    assert copies(net) == [0, 1]

    def tls(name):
        own = f", '{folder}/{name}.crt', '{folder}/{name}.key'" if name else ""
        return f"ssl_options=SSLOptions(False, '{folder}/ca.crt'{own})"

    for refused in ("", tls(""), tls("stranger")):
        with pytest.raises(ShellError, match="SystemExit"):
            console.connect(address, refused)
    console.connect(address, tls("controller"))
    assert console.acl_ports() == [DENIED]
