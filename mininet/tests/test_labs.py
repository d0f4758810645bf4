"""The labs, run as a user runs them.

Mininet is only ever imported in a child process: under pytest, this folder's parent hides it.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from rig import bmv2
from rig.waiting import until

LABS = [sys.executable, "-m", "labs"]
NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")
TARGETS = ["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)]
# Those of the settings raised by Mininet's own set-up that a container can read too.
MACHINE_SETTINGS = ["kernel/pty/max", "net/ipv4/tcp_rmem", "net/ipv4/tcp_wmem"]


@pytest.fixture(autouse=True)
def private(tmp_path, monkeypatch):
    """Keeps a test away from any lab that the user has open, and marks the test's processes."""
    monkeypatch.setenv("FIBMIRROR_LABS", str(tmp_path / "labs"))
    monkeypatch.setenv("HOME", str(tmp_path))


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


def labs(*words):
    return subprocess.run([*LABS, *words], input="", capture_output=True, text=True)


def machine_state():
    settings = [Path("/proc/sys", name).read_text() for name in MACHINE_SETTINGS]
    return settings, subprocess.check_output(["ip", "-brief", "link"])


def lab_processes():
    mark = f"FIBMIRROR_LABS={os.environ['FIBMIRROR_LABS']}\0".encode()
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark in environment.read_bytes():
                found.append(environment.parent.name)
        except OSError:
            continue
    return found


class Prompt:
    """Types a line into a program, and returns what it prints before it prompts again."""

    def __init__(self, process, prompt):
        self.process = process
        self._prompt = prompt
        self._read()

    def __call__(self, command):
        self.process.stdin.write(f"{command}\n".encode())
        return self._read()

    def _read(self):
        output = b""
        while not output.endswith(self._prompt):
            more = self.process.stdout.read(65536)
            assert more, f"it ended:\n{output.decode()}"
            output += more
        return output.removesuffix(self._prompt).decode()


@contextmanager
def session(*words, prompt):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*LABS, *words], bufsize=0, **pipes) as process:
        try:
            yield Prompt(process, prompt)
        finally:
            process.terminate()


def opened(target):
    return session("open", f"--target={target}", prompt=b"mininet> ")


def assert_demo_holds(target):
    before = machine_state()
    done = labs("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"All 7 steps held on {target}" in done.stdout
    assert machine_state() == before
    assert lab_processes() == []
    return done.stdout


def test_demo_runs_on_xdp_where_bmv2_is_missing_and_says_so(without_bmv2):
    assert "is not installed, so the lab runs on XDP" in assert_demo_holds("xdp")


@NEEDS_BMV2
def test_demo_runs_on_bmv2_where_it_is_installed():
    assert_demo_holds("bmv2")


def test_demo_fails_when_a_kernel_does_the_forwarding():
    # No data plane knows a packet's mark, so with this rule r2 punts all IPv4. The pings arrive.
    script = (
        "from labs import __main__, triangle\n"
        "triangle.PLAN.routers['r2'] += 'rule add fwmark 1 blackhole'\n"
        "raise SystemExit(__main__.main())"
    )
    command = [sys.executable, "-c", script, "demo", "--target=xdp"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "FAILED: the kernel of r2 forwarded 10 packets" in done.stdout
    assert lab_processes() == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["demo", "--lab=square"], "there is no lab 'square'; choose from: triangle"),
        (["open", "--target=asic"], "there is no target 'asic'; choose bmv2 or xdp"),
        (["demo", "--target=bmv2"], "simple_switch_grpc is not on PATH"),
        (["shell"], "no lab is open; run `make lab`"),
    ],
)
def test_mistake_gets_one_line(without_bmv2, words, complaint):
    done = labs(*words)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert complaint in line


@pytest.mark.parametrize("target", TARGETS)
def test_prompt_reaches_each_routers_kernel_and_controller(target):
    with opened(target) as prompt:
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
        prompt.process.stdin.close()
        assert prompt.process.wait() == 0
    assert lab_processes() == []


def test_killed_lab_leaves_nothing_behind():
    with opened("xdp") as prompt:
        assert "has no P4 switch" in labs("shell").stderr
        assert len(lab_processes()) > 5
        prompt.process.kill()
    until(lambda: not lab_processes(), "the lab's processes to end")
    assert "no lab is open" in labs("shell").stderr


@NEEDS_BMV2
def test_shell_reads_what_the_controller_wrote_while_punts_keep_flowing():
    with opened("bmv2") as prompt:
        assert "no switch 'r9' (it has r1, r2, r3)" in labs("shell", "--router=r9").stderr
        with session("shell", "--router=r2", prompt=b"P4Runtime sh >>> ") as shell:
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
