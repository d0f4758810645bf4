"""Tests `--server sde` against the P4Runtime server that the open SDE pins, PI 4546038.

PI's own dummy target stores nothing. So the server on PATH must have one that keeps its entries,
and that returns each packet-out as a packet-in from the same port.
"""

import asyncio
import shutil
import socket
import sys
from contextlib import closing
from pathlib import Path

import pytest

from double import files
from double.server import Double
from fibmirror.compiler import tofino
from fibmirror.config.options import Options
from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import FirewallKey
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Group
from fibmirror.pipeline.declaration import InterfaceKey, Match, RuleKey, action_fields
from fibmirror.pipeline.firewall_tables import FIREWALL
from fibmirror.pipeline.long_routes import LONG_ROUTES
from fibmirror.targets.p4runtime import program
from fibmirror.targets.p4runtime.device import P4Device
from fibmirror.targets.p4runtime.wire import Schema, last_word
from rig.router import RigRouter
from rig.waiting import until

SERVER = "pi_server_dummy"
HOST, PORT = "127.0.0.1", 9559
ADDRESS = f"{HOST}:{PORT}"
NETWORK = """
link set swp1 up
link set swp2 up
address add 10.0.1.1/24 dev swp1
address add 2001:db8:2::1/64 dev swp2
neighbour add 10.0.1.2 lladdr 02:00:00:00:01:02 dev swp1
neighbour add 10.0.1.3 lladdr 02:00:00:00:01:03 dev swp1
route add default nexthop via 10.0.1.2 nexthop via 10.0.1.3 weight 3
route add blackhole 2001:db8:9::/48
"""


def folder_of(build, parent):
    return files.pipeline(parent / build.name, build.folder / program.P4INFO, build.target)


def keys_of(table, number):
    """Small values, which are narrower than their fields unless they are padded."""
    if table is tables.INTERFACES:
        return [InterfaceKey(number, 0x800, number)]
    if table in tables.RULES.values():
        host = prefix.make(number.to_bytes(table.family.size, "big"), 8 * table.family.size)
        return [RuleKey(host, host, (4, 0xFC), (6, 0xFF), (0, 80), (1, 2), number)]
    if table in FIREWALL.values():
        tests = {"source": (number, 0xFF), "opaque": (0, 1), "destination_ports": (1, 2)}
        return [FirewallKey(**tests, priority=number)]
    if size := table.address_bytes:
        host = prefix.make(number.to_bytes(size, "big"), 8 * size)
        is_lpm = table.key_fields[0].match is Match.LPM
        half = prefix.make(number.to_bytes(size // 2, "big").ljust(size, b"\0"), 4 * size)
        return [host, half, prefix.everything(size)] if is_lpm else [host]
    return [()]


def every_entry(schema, value):
    """Each action of each table, with this value in every parameter."""
    entries = {}
    mirrored = {table: each for table, each in schema.tables.items() if table is not LONG_ROUTES}
    for table, described in mirrored.items():
        offered = {last_word(schema.actions[ref.id]) for ref in described.action_refs}
        kinds = [kind for kind in table.actions if kind.name() in offered]
        for number, kind in enumerate(kinds, 1):
            one, other = (
                kind(*(field.type(each) for field in action_fields(kind)))
                for each in (value, 1 - value)
            )
            if table.selector:
                one = Group.of({one: 3, other: 1} if value else {one: 1})
            section = table, number if table.scope_fields else 0
            action = schema.as_read_back(table, one)
            entries[section] = dict.fromkeys(keys_of(table, number), action)
    assert {table for table, _ in entries} == mirrored.keys()
    return entries


async def write_everything(address, folder):
    """Loads a pipeline, and inserts, modifies, reads and deletes every kind of entry."""
    device = P4Device(Options("tofino", (), address, pipeline=folder, server="sde"))
    schema = Schema(program.P4Program.load(folder, "sde").p4info)
    losses, installed = [], {}
    try:
        await device.connect(losses.append)
        for value in (1, 0, 1):
            wanted = every_entry(schema, value)
            await device.write(wanted, installed)
            assert await device.read() == wanted
            installed = wanted
        assert await device.used_adjacencies({1, 2}) == set()
        assert not any((await device.counters()).values())
        await device.traffic()
        await device.police(0)
        await device.write({s: dict.fromkeys(keys) for s, keys in installed.items()}, installed)
        assert await device.read() == {}
        assert (device.health().warnings, losses) == ([], [])
    finally:
        await device.close()


@pytest.fixture
def namespace(tmp_path):
    """One in which the server listens."""
    if not shutil.which(SERVER):
        pytest.skip(f"{SERVER} is not on PATH")
    with Namespace() as sealed, (tmp_path / "server.log").open("wb") as log:
        server = sealed.start([SERVER, ADDRESS], log)

        def listening():
            assert server.poll() is None, f"{SERVER} exited with status {server.returncode}"
            with sealed.entered(), socket.socket() as probe:
                return probe.connect_ex((HOST, PORT)) == 0

        until(listening, "PI to listen", 120)
        yield sealed


class PiSwitch(RigRouter):
    def __init__(self, namespace, folder):
        super().__init__(namespace, "tofino", {})
        self.folder = folder

    def target_flags(self):
        return [
            *("--target=tofino", "--server=sde", f"--grpc={ADDRESS}", f"--pipeline={self.folder}"),
            *("--port=swp1=4", "--port=swp2=260"),
        ]


@pytest.mark.parametrize("build", tofino.BUILDS, ids=lambda build: build.name)
def test_the_double_takes_every_kind_of_write(build, tmp_path):
    with closing(Double()) as double:
        asyncio.run(write_everything(double.address, folder_of(build, tmp_path)))
    assert double.refusals == []


def test_pi_takes_each_build_and_every_kind_of_write(namespace, tmp_path):
    # In a process of its own, since gRPC's threads stay in the namespace that they began in.
    folders = [folder_of(build, tmp_path) for build in tofino.BUILDS]
    done = namespace.run([sys.executable, __file__, *folders])
    assert done.stdout.split() == [build.name for build in tofino.BUILDS]


def test_a_router_on_pi_carries_packets_follows_routes_and_restarts(namespace, tmp_path):
    namespace.enable_forwarding()
    with PiSwitch(namespace, folder_of(tofino.BUILDS[0], tmp_path)) as router:
        namespace.ip(NETWORK)
        for name in ("swp1", "swp2"):
            frame = b"\xff" * 6 + bytes(6) + b"\x88\xb5" + name.encode().ljust(46)
            with namespace.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as port:
                port.bind((name, 0x88B5))
                port.settimeout(30)
                port.send(frame)
                assert port.recv(100) == frame
        namespace.ip("route replace default via 10.0.1.3")
        router.wait()
        assert router.cli("verify").returncode == 0
        router.kill_controller()
        router.start()
        assert router.cli("verify").returncode == 0
        assert router.status()["faults"]["reconnects"] == 0
        assert router.log().count("loaded the pipeline") == 1
        assert "reloaded" not in router.log()


if __name__ == "__main__":
    for argument in map(Path, sys.argv[1:]):
        asyncio.run(write_everything(ADDRESS, argument))
        print(argument.name)
