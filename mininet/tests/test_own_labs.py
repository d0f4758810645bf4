"""Tests a user's own lab: a topology file, captures, logs, and P4 with a table of its own."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from rig import bmv2

pytestmark = pytest.mark.xdist_group("labs")

EXAMPLES = Path(__file__).parents[2] / "examples"
NEEDS_P4 = pytest.mark.skipif(
    not (bmv2.installed() and shutil.which("p4c")), reason="BMv2 or p4c is not installed"
)


def packets(capture, expression):
    command = ["tcpdump", "-nner", capture, expression]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_example_topology_is_routed_and_every_cable_is_captured(labs):
    printed = labs.demo(f"--topology={EXAMPLES}/topology.json", "--target=xdp", "--pcap")
    assert "h1 pings 10.0.3.3" in printed
    assert "h1 pings 2001:db8:3::1" in printed
    assert len(list((labs.output / "pcaps").iterdir())) == 7
    capture = labs.output / "pcaps/h1-eth0_s1-swp1.pcap"
    request, reply = packets(capture, "icmp and host 10.0.2.2")
    assert " 08:00:00:00:00:01 > " in request
    assert "echo reply" in reply
    assert len(packets(capture, "src 10.0.2.2 and ip[8] = 61")) == 1


@pytest.mark.long
@NEEDS_P4
def test_acl_example_is_compiled_and_drops_what_its_entries_deny(labs, tmp_path):
    # The hosts of one subnet, and a port number that is skipped, are checked on the way.
    hosts = {"h1": {"ip": "10.0.2.1/24"}, "h2": {"ip": "10.0.2.2/24"}}
    topology = {"hosts": hosts, "switches": ["s1"], "links": [["h1", "s1-p1"], ["h2", "s1-p3"]]}
    (tmp_path / "topology.json").write_text(json.dumps(topology))
    acl = f"--p4={EXAMPLES}/acl", f"--entries={EXAMPLES}/acl/entries.json"

    with labs.opened(f"--topology={tmp_path}/topology.json", "--log", *acl) as prompt:

        def connect(port, seconds):
            """Whether h2 was reached, with what the switch and its kernel have counted so far."""
            said = prompt(f"h1 timeout {seconds} bash -c ': < /dev/tcp/10.0.2.2/{port}'")
            counts = json.loads(prompt("s1 fibmirror status --json"))["packets"]
            return "refused" in said, counts["forwarded"], counts["dropped"].get("blackhole", 0) > 0

        assert connect(22, 20) == (True, 2, False)
        assert connect(1024, 20) == (True, 4, False)
        assert connect(23, 1) == (False, 4, True)
        assert prompt("s1 fibmirror verify; echo status $?").split()[-2:] == ["status", "0"]
        assert connect(80, 1) == (False, 4, True)

        assert "Ended the lab" in labs("stop").stdout
    trace = (labs.output / "logs/s1-bmv2.log").read_text()
    assert "acl': hit" in trace
    assert "Egress port is 3" in trace
    assert "mirroring" in (labs.output / "logs/s1-fibmirror.log").read_text()


@NEEDS_P4
def test_mistake_in_p4_is_reported_with_its_line(labs, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/custom.p4").write_text("\ncontrol Custom( {\n")
    done = labs("open", f"--p4={tmp_path}/mine")
    assert done.returncode == 1
    assert "custom.p4(2)" in done.stderr
