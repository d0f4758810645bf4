"""Upgrades a router from the last release to this checkout, under traffic."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from ipaddress import IPv4Address
from pathlib import Path

import pytest
from google.protobuf import text_format

from bench import generated
from bench.table import TableFamily
from bench.testbed import Testbed, batch_of, nexthop_id
from bench.workload import Workload
from chaos.probes import ProbeSender
from fibmirror.config import settings
from fibmirror.mininet.lab import topology
from fibmirror.provision.tenants import specs
from fibmirror.targets.p4runtime import entries_file, program
from fibmirror.targets.p4runtime.wire import Schema
from rig import bmv2
from rig.router import FIBMIRROR, RigRouter
from rig.waiting import until
from system.installing import install

RELEASE = "03d76bf"
ROOT = Path(__file__).parents[3]
WORKLOAD = Workload(generated.table(200))
GROUP_ROUTES = {TableFamily.IPV4: "198.19.0.0/24", TableFamily.IPV6: "2001:2:0:100::/64"}
GROUP_MEMBERS = 0, 1
# By destination, the gateways that its packets may go to.
GATEWAYS = {
    (family, address): (hop,)
    for family in TableFamily
    for address, hop in WORKLOAD.destinations(family, 20)
} | {
    (family, family.parse(route.partition("/")[0]) + host): GROUP_MEMBERS
    for family, route in GROUP_ROUTES.items()
    for host in range(1, 25)
}
PACKETS_A_SECOND = {"xdp": 1000, "bmv2": 100}
# What the release's examples/acl/custom.p4 adds to the P4Info.
ACL = """
    tables {
      preamble { id: 1 name: "Ingress.custom.acl" }
      match_fields { id: 1 name: "source" bitwidth: 32 match_type: TERNARY }
      match_fields { id: 2 name: "destination" bitwidth: 32 match_type: TERNARY }
      match_fields { id: 3 name: "protocol" bitwidth: 8 match_type: TERNARY }
      match_fields { id: 4 name: "destination_port" bitwidth: 16 match_type: RANGE }
      action_refs { id: 2 }
      action_refs { id: 3 }
      size: 256
    }
    actions { preamble { id: 2 name: "Ingress.custom.permit" } }
    actions { preamble { id: 3 name: "Ingress.custom.deny" } }
"""
PERMIT, DENY = 2, 3
needs_bmv2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's source tree."""
    # The tests run as root, often in a checkout that another user owns.
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"the history lacks the released commit {RELEASE}; run `git fetch --unshallow`")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="module")
def released_command(release, tmp_path_factory):
    installed = install(tmp_path_factory.mktemp("installed") / "venv", release)
    return ["env", "-u", "PYTHONPATH", installed / "bin/fibmirror"]


@pytest.fixture
def start_release(released_command):
    """Gives a testbed and its router, on which the release has offloaded every route."""
    with ExitStack() as stack:

        def start(target):
            bed = stack.enter_context(Testbed(target, exits=2))
            names = "in0", "out0", "out1"
            ports = {name: name if target == "xdp" else f"{name}-cable" for name in names}
            router = RigRouter(bed.router, target, ports)
            router.program = released_command
            stack.enter_context(router)
            bed.add_nexthops()
            bed.load(batch_of(WORKLOAD.routes))
            for number, (family, route) in enumerate(GROUP_ROUTES.items(), 1):
                members = "/".join(str(nexthop_id(family, each)) for each in GROUP_MEMBERS)
                bed.router.ip(f"nexthop add id {number} group {members}")
                bed.router.ip(f"route add {route} nhid {number}")
            router.wait()
            assert_offloaded(bed, router)
            return bed, router

        yield start


def steady_traffic(bed):
    # BMv2 keeps only 32 frames while it swaps programs or waits for the CPU, and drops the rest. So
    # its sender limits what is in flight, and a pause in forwarding does not count as loss there.
    rate, patient = PACKETS_A_SECOND[bed.target], bed.target == "bmv2"
    return ProbeSender(bed, list(GATEWAYS), rate, patient=patient)


def reach_every_destination(traffic):
    sent = len(traffic.probes)
    until(lambda: len(traffic.probes) > sent + len(GATEWAYS), "more traffic", 60)


def assert_delivered(traffic):
    """Each packet came out once, with every byte as Linux would send it to a right gateway."""
    assert [(str(probe), probe.mangled) for probe in traffic.probes if probe.mangled] == []
    assert [number for number, probe in enumerate(traffic.probes) if not probe.gateways] == []
    for probe in traffic.probes:
        assert probe.gateways in [[each] for each in GATEWAYS[probe.family, probe.address]], probe


def assert_offloaded(bed, router):
    """The data plane forwards to every destination, and uses each member of each group."""
    by_plane, by_linux = router.forwarded(), bed.router.kernel_forwarded()
    with steady_traffic(bed) as traffic:
        reach_every_destination(traffic)
    assert_delivered(traffic)
    assert router.forwarded() - by_plane == len(traffic.probes)
    assert bed.router.kernel_forwarded() == by_linux
    spread = (each for each in traffic.probes if len(GATEWAYS[each.family, each.address]) > 1)
    assert {(each.family, *each.gateways) for each in spread} == {
        (family, member) for family in TableFamily for member in GROUP_MEMBERS
    }
    assert router.api.verify()["clean"]


def upgrade(bed, router):
    """Returns how many packets Linux forwarded meanwhile."""
    by_linux = bed.router.kernel_forwarded()
    with steady_traffic(bed) as traffic:
        reach_every_destination(traffic)
        router.stop_controller()
        router.program = [FIBMIRROR]
        router.start()
        reach_every_destination(traffic)
    assert_delivered(traffic)
    punted = sum(probe.punted for probe in traffic.probes)
    assert bed.router.kernel_forwarded() - by_linux == punted
    assert_offloaded(bed, router)
    return punted


def xdp_programs(bed):
    links = json.loads(bed.router.run("ip -j link show").stdout)
    return {link["xdp"]["prog"]["id"] for link in links if "xdp" in link}


def test_xdp_replaces_the_releases_program_and_linux_forwards_nothing(start_release):
    bed, router = start_release("xdp")
    old = xdp_programs(bed)
    assert upgrade(bed, router) == 0
    assert len(xdp_programs(bed) - old) == len(xdp_programs(bed)) == 1
    assert "of another version" in router.log()


@needs_bmv2
def test_bmv2_is_reloaded_only_if_the_pipeline_has_changed(start_release, release):
    released = program.P4Program.load(release / program.BMV2.relative_to(ROOT))
    changed = released.cookie != program.P4Program.load().cookie
    bed, router = start_release("bmv2")
    punted = upgrade(bed, router)
    assert ("the switch ran another pipeline" in router.log()) == changed
    assert changed or punted == 0


@pytest.mark.long
@needs_bmv2
def test_bmv2_loses_nothing_of_a_paced_flow_as_it_loads_another_pipeline(start_release, tmp_path):
    pipeline = shutil.copytree(program.BMV2, tmp_path / "pipeline")
    with (pipeline / program.DEVICE_CONFIG).open("a") as file:
        file.write("\n")
    bed, router = start_release("bmv2")
    router.flags.append(f"--pipeline={pipeline}")
    upgrade(bed, router)
    assert "the switch ran another pipeline" in router.log()


def test_the_releases_settings_file_opens(release):
    assert settings.read(release / "packaging/fibmirror.toml") == {
        "target": "xdp",
        "ports": ["eth0", "eth1"],
        "metrics": "127.0.0.1:9750",
    }


def test_the_releases_tenants_file_opens(release):
    gateway = specs.read(release / "examples/srv6/gw1.toml")
    red, blue = gateway.tenants
    assert gateway.tunnel_source == "2001:db8:f1::1"
    assert (red.name, red.link_name, red.sid) == ("red", "swp1.10", "fc00:0:a:10::")
    assert red.addresses == ["10.1.0.1/24", "2001:db8:1::1/64"]
    assert (blue.name, blue.link_name, blue.ipv4_only) == ("blue", "swp1.20", True)
    assert [(route.destination, route.segments) for route in blue.routes] == [
        ("10.2.0.0/24", ["fc00:e:1::", "fc00:e:2::", "fc00:0:b:20::"])
    ]


def test_the_releases_entries_file_opens(release):
    schema = Schema(text_format.Merge(ACL, program.P4Program.load().p4info))
    (acl,) = entries_file.read(release / "examples/acl/entries.json", schema).tables
    tcp_to_h2 = (0, 0), (int(IPv4Address("10.0.2.0")), 0xFFFFFF00), (6, 0xFF)
    assert {key: entry.action.action.action_id for key, entry in acl.entries.items()} == {
        (20, (*tcp_to_h2, (22, 22))): PERMIT,
        (10, (*tcp_to_h2, (1, 1023))): DENY,
    }


def test_the_releases_topology_file_opens(release):
    found = topology.read(release / "examples/topology.json")
    hosts = found.hosts.items()
    assert {name: (str(host.addresses[4]), host.gateways.get(4)) for name, host in hosts} == {
        "h1": ("10.0.1.1/24", IPv4Address("10.0.1.10")),
        "h2": ("10.0.2.2/24", IPv4Address("10.0.2.20")),
        "h3": ("10.0.3.3/24", None),
    }
    assert (found.switches, found.ignored) == (["s1", "s2", "s3", "s4"], [])
    assert [(each.near, each.far, each.far_port) for each in found.cables] == [
        *(("h1", "s1", 1), ("h2", "s4", 1), ("h3", "s2", 3)),
        *(("s1", "s2", 1), ("s1", "s3", 1), ("s2", "s4", 2), ("s3", "s4", 3)),
    ]
