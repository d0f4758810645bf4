"""Tests the triangle lab, the prompt, and the commands around a lab."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig import bmv2
from rig.waiting import until

pytestmark = pytest.mark.xdist_group("labs")

NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")
TARGETS = ["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)]


@pytest.fixture
def without_bmv2(tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    for directory in map(Path, os.get_exec_path()):
        for program in directory.glob("*"):
            link = programs / program.name
            if program.name != bmv2.PROGRAM and not link.is_symlink():
                link.symlink_to(program)
    monkeypatch.setenv("PATH", str(programs))


def test_demo_runs_on_xdp_where_bmv2_is_missing_and_says_so(labs, without_bmv2):
    printed = labs.demo()
    assert "is not installed, so the lab runs on XDP" in printed
    assert "All 8 steps held on xdp" in printed


@NEEDS_BMV2
def test_demo_runs_on_bmv2_where_it_is_installed(labs):
    assert "All 8 steps held on bmv2" in labs.demo()


@pytest.mark.long
def test_demo_fails_when_a_kernel_does_the_forwarding(labs):
    # No data plane knows a packet's mark, so with this rule r2 punts all IPv4. The pings arrive.
    patch = "__main__.triangle.PLAN.routers['r2'] += 'rule add fwmark 1 blackhole'"
    done = labs.patched(patch, "demo", "--target=xdp")
    assert done.returncode == 1
    assert "FAILED: the kernel of r2 forwarded 10 packets" in done.stdout


def test_lab_that_the_kernel_cannot_hold_starts_again_in_the_guest(labs):
    patch = (
        "__main__.features.present = lambda: {'vlan'}\n"
        "__main__.machine.run = lambda command, **how: print(*command[3:], how['interactive']) or 7"
    )
    done = labs.patched(patch, "open", "--lab=srv6", "--target=xdp")
    assert done.returncode == 7
    assert "This kernel lacks srv6, vrf." in done.stdout
    assert done.stdout.endswith("-m labs open --lab=srv6 --target=xdp --target=xdp True\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["demo", "--lab=square"], "there is no lab 'square'; choose from: triangle"),
        (["open", "--target=asic"], "there is no target 'asic'; choose bmv2 or xdp"),
        (["demo", "--target=bmv2"], "simple_switch_grpc is not on PATH"),
        (["open", "--lab=srv6", "--topology=x"], "LAB and TOPO each name a lab"),
        (["open", "--entries=x"], "P4 and ENTRIES are for BMv2"),
        (["shell"], "no lab is open; run `make lab`"),
    ],
)
def test_mistake_gets_one_line(labs, without_bmv2, words, complaint):
    done = labs(*words)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert complaint in line


@pytest.mark.long("bmv2")
@pytest.mark.parametrize("target", TARGETS)
def test_prompt_reaches_each_routers_kernel_and_controller(labs, target):
    with labs.opened(f"--target={target}") as prompt:
        assert "10.0.2.0/24 nhid 4" in prompt("r1 ip route")
        assert target in prompt("r1 fibmirror status")
        assert "0% dropped (2/2 received)" in prompt("pingall")
        assert "h2 eth0 <-> r3 " in prompt("links")
        assert prompt("h1 echo h2 r1").split()[0] == "10.0.2.100"

        # Through the prompt's own `link`, the long way is cut and then mended.
        prompt("link r2 r3 down")
        assert " 0 received" in prompt("h1 ping -c 1 -W 1 h2")
        assert " 1 received" in prompt("h1 ping -c 1 -W 20 10.0.12.2")
        assert "there is no cable between h1 and h2" in prompt("link h1 h2 down")
        prompt("link r2 r3 up")
        until(lambda: " 1 received" in prompt("h1 ping -c 1 -W 1 h2"), "h2 to answer again")

        assert json.loads(prompt("r2 fibmirror status --json"))["packets"]["forwarded"] > 0
        curl = ["curl", "-s", "--unix-socket", labs.registry / "r2.sock", "http://lab/v1/status"]
        assert len(json.loads(subprocess.check_output(curl))["ports"]) == 2
        prompt.process.stdin.close()
        assert prompt.process.wait() == 0
    assert list(labs.registry.iterdir()) == []


def test_killed_lab_leaves_only_what_ignores_hangups_and_stop_ends_that(labs):
    with labs.opened("--target=xdp") as prompt:
        assert "has no P4 switch" in labs("shell").stderr
        prompt("h1 nohup sleep 300 > /dev/null 2>&1 &")
        stubborn = int(prompt("h1 echo $!"))
        until(lambda: Path(f"/proc/{stubborn}/comm").read_text() == "sleep\n", "sleep to start")
        assert len(labs.processes()) > 5
        prompt.process.kill()
    until(lambda: labs.processes() == [stubborn], "the lab's own processes to end")
    assert "no lab is open" in labs("shell").stderr

    assert f"Ended what it had left running: process {stubborn}." in labs("stop").stdout
    assert list(labs.registry.iterdir()) == []


def test_stop_spares_a_process_that_only_has_a_recorded_id(labs):
    labs.registry.mkdir()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        earlier = [stranger.pid, 1.0]
        record = {"lab": earlier, "processes": [earlier], "routers": {}}
        (labs.registry / f"{stranger.pid}.json").write_text(json.dumps(record))
        assert "which had died" in labs("stop").stdout
        stranger.communicate(b"\n")
    assert stranger.returncode == 0
    assert "No lab is running" in labs("stop").stdout


@pytest.mark.long
@NEEDS_BMV2
def test_shell_reads_what_the_controller_wrote_while_punts_keep_flowing(labs):
    with labs.opened("--target=bmv2") as prompt:
        assert "no switch 'r9' (it has r1, r2, r3)" in labs("shell", "--router=r9").stderr
        with labs.session("shell", "--router=r2", prompt=b"P4Runtime sh >>> ") as shell:
            read = 'print(*table_entry["main.ipv4_routes"].read())'
            route = r'value: "\\xc6\\x33\\x64\\x00" prefix_len: 25'
            assert route not in " ".join(shell(read).split())

            prompt("r2 ip route add 198.51.100.0/25 via 10.0.23.3")
            assert prompt("r2 fibmirror wait; echo status $?").split()[-2:] == ["status", "0"]
            assert route in " ".join(shell(read).split())

            assert "PERMISSION_DENIED" in shell('next(table_entry["nexthops"].read()).delete()')
            # r2's own stack answers these, by packet-in and packet-out.
            assert " 3 received" in prompt("h1 ping -c 3 -i 0.01 -w 20 10.0.12.2")
        assert " 3 received" in prompt("h1 ping -c 3 -i 0.01 -w 20 10.0.12.2")
        assert prompt("r2 fibmirror verify; echo status $?").split()[-2:] == ["status", "0"]
