"""Tests `Router` in plain Mininet scripts, and `fibmirror lab`, as a user runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rig import bmv2
from rig.router import FIBMIRROR
from rig.sealed import SEALED, run_sealed
from rig.waiting import until
from system import installing

pytestmark = pytest.mark.xdist_group("labs")

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")
SHELL_PYTHON = ROOT / ".venv-shell/bin/python"
NEEDS_BMV2 = pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not installed")
NEEDS_P4C = pytest.mark.skipif(not shutil.which("p4c"), reason="p4c is not installed")
LONG = pytest.mark.long
# After an error, mn would kill processes all over the machine.
MN = (
    "from fibmirror.mininet import Router; import mininet.clean, runpy; "
    "mininet.clean.cleanup = lambda: exit(1); runpy.run_path('/usr/bin/mn', run_name='__main__')"
)
DENY_23 = {"table": "acl", "priority": 1, "match": {"destination_port": 23}, "action_name": "deny"}


@pytest.fixture(autouse=True)
def empty_folder(labs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # A user may have this set for a controller of their own, which no node may take for its own.
    monkeypatch.setenv("FIBMIRROR_API", f"unix:{tmp_path}/elsewhere.sock")


def refused(prompt, address, port, seconds=20):
    """Whether h1 reached a host's closed port. If not, it heard nothing."""
    return "refused" in prompt(f"h1 timeout {seconds} bash -c ': < /dev/tcp/{address}/{port}'")


def packets(prompt, router):
    return json.loads(prompt(f"{router} fibmirror status --json"))["packets"]


def kernel_forwarded(prompt, router):
    return int(prompt(f"py str({router}.namespace.kernel_forwarded())"))


@pytest.mark.long("bmv2")
@pytest.mark.parametrize("target", ["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def test_router_in_a_topo_forwards_through_a_link_failure_and_a_restart(target):
    run_sealed(sys.executable, SCRIPTS / "one_router.py", target)


@LONG
@NEEDS_BMV2
def test_bmv2_under_bird_and_xdp_under_frr_follow_shaping_and_new_links():
    said = run_sealed(sys.executable, SCRIPTS / "mixed.py").stderr
    assert "r1 is running; call its start() to make r1-eth2 a port" in said


@LONG
@pytest.mark.parametrize("target", ["xdp", pytest.param("bmv2", marks=NEEDS_BMV2)])
def test_mn_takes_the_router_from_a_custom_file(labs, target):
    flags = f"--custom={SCRIPTS}/for_mn.py", f"--topo=routed,{target}", "--controller=none"
    with labs.talk(*SEALED, sys.executable, "-c", MN, *flags) as prompt:
        assert "0% dropped (6/6 received)" in prompt("pingall")
        prompt("r1 fibmirror wait")
        before = packets(prompt, "r1")["forwarded"], kernel_forwarded(prompt, "r1")
        assert refused(prompt, "10.0.2.2", 23)
        after = packets(prompt, "r1")["forwarded"], kernel_forwarded(prompt, "r1")
        assert after == (before[0] + 2, before[1])
        assert prompt.end() == 0


@pytest.mark.parametrize(
    ("target", "killed"),
    [
        ("xdp", True),
        pytest.param("xdp", False, marks=LONG),
        pytest.param("bmv2", True, marks=[LONG, NEEDS_BMV2]),
        pytest.param("bmv2", False, marks=[LONG, NEEDS_BMV2]),
    ],
)
def test_script_that_crashes_leaves_no_process(labs, target, killed):
    command = sys.executable, SCRIPTS / "unfinished.py", target
    with labs.talk(*SEALED, *command, prompt=b"started> ") as prompt:
        # FRR's daemons overwrite the environment by which the others are found.
        running = psutil.Process(prompt.process.pid).children(recursive=True)
        assert {"zebra", "bgpd", "fibmirror"} <= {each.name() for each in running}
        if killed:
            prompt.process.kill()
        assert prompt.end() == (-9 if killed else 1)
    until(lambda: not any(map(is_alive, running)) and not labs.processes(), "them to end")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def complaints(mistakes):
    lines = "".join(json.dumps(keywords) + "\n" for keywords, _ in mistakes)
    printed = run_sealed(sys.executable, SCRIPTS / "mistakes.py", stdin=lines).stdout.splitlines()
    for (_, complaint), line in zip(mistakes, printed, strict=True):
        assert line.startswith("r1: ")
        assert complaint in line


def test_mistake_in_a_keyword_is_named():
    complaints(
        [
            ({"target": "asic"}, "there is no target 'asic'; choose bmv2 or xdp"),
            ({"entires": "x"}, "did you mean entries?"),
            ({"target": "xdp", "p4": "x"}, "p4 and entries are for a P4 switch"),
            ({"frr": "r1.conf"}, "cannot read r1.conf: No such file"),
            ({"flags": ["--port=eth9"]}, "the node sets --port itself"),
            ({"has_link": False}, "it has no links"),
        ]
    )


@LONG
@NEEDS_BMV2
@NEEDS_P4C
def test_mistake_that_another_program_finds_is_passed_on(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/custom.p4").write_text("\ncontrol Custom( {\n")
    (tmp_path / "entries.json").write_text(json.dumps({"table_entries": [DENY_23]}))
    complaints(
        [
            ({"flags": "--trie-mib 1"}, "--trie-mib must be from 4"),
            ({"frr": "router bgp 1\n neighbour 10.0.0.1 remote-as 2\n"}, "neighbour 10.0.0.1"),
            ({"bird": "protocol nothing;\n"}, "syntax error"),
            ({"p4": "mine"}, "custom.p4(2)"),
            ({"p4": "yours"}, "yours is not a folder of .p4 files"),
            ({"entries": "none.json"}, "there is no entries file none.json"),
            ({"entries": "entries.json"}, "'acl' is not a table"),
        ]
    )
    (tmp_path / "fibmirror").chmod(0o777)
    complaints([({"p4": "mine"}, "another user can write to the cache")])


@pytest.mark.parametrize(
    "patch",
    ["i._SYSTEM_PACKAGES = '/nowhere'; i.find_spec = lambda _: None", "os.environ['PATH'] = '/no'"],
)
def test_missing_mininet_is_one_line_with_the_remedy(patch):
    script = f"import os; from fibmirror.mininet import installation as i; {patch}; "
    script += "from fibmirror.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "lab", "x"], capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "run `apt install mininet`" in line) == (1, True)


def test_lab_runs_the_commands_on_its_input_over_ipv6(tmp_path):
    gateway = ["ip -6 addr add fc00:5::5/64 dev eth0", "ip -6 route add default via fe80::1"]
    hosts = {
        "h1": {"ip": "fc00:1::1/64"},
        "h2": {"commands": gateway},
        "h3": {"ipv6": "fc00:1::3/64"},
    }
    switches = {"s1": {"runtime_json": "s1-runtime.json"}}
    topology = {"hosts": hosts, "switches": switches, "links": [[name, "s1"] for name in hosts]}
    (tmp_path / "topology.json").write_text(json.dumps(topology))
    commands = """\
        h1 ping -c 1 -W 20 fc00:5::5
        h1 ping -c 1 -W 20 fc00:1::3
        h1 ping -c 1 -W 20 h2
        s1 fibmirror status
        py f"Linux forwarded {s1.namespace.kernel_forwarded()}."
    """
    printed = run_sealed(
        FIBMIRROR, "lab", "topology.json", "--target=xdp", "--pcap", stdin=commands
    ).stdout
    assert "Warning: the runtime_json of s1 is not used: XDP has no P4 tables" in printed
    assert printed.count(" 1 received") == 3
    assert "packets  6 forwarded" in printed
    assert "Linux forwarded 0." in printed
    assert len(list((tmp_path / "pcaps").iterdir())) == 3


@LONG
@NEEDS_BMV2
@NEEDS_P4C
def test_lab_gives_each_switch_its_own_runtime_json(labs, tmp_path):
    (tmp_path / "topo").mkdir()
    tutorial = {**DENY_23, "table": "MyIngress.ipv4_lpm"}
    for name, entry in (("s2", DENY_23), ("s3", tutorial)):
        (tmp_path / f"topo/{name}.json").write_text(json.dumps({"table_entries": [entry]}))
    topology = {
        "hosts": ["h1", "h2", "h3"],
        "switches": {f"s{n}": {"runtime_json": f"topo/s{n}.json"} for n in (1, 2, 3)},
        "links": [["s1", "s2"], ["s1", "s3"], *([f"h{n}", f"s{n}"] for n in (1, 2, 3))],
    }
    (tmp_path / "topo/topology.json").write_text(json.dumps(topology))
    command = FIBMIRROR, "lab", "topo/topology.json", f"--p4={ROOT}/examples/acl"
    with labs.talk(*SEALED, *command) as prompt:
        assert "s1 starts without its runtime_json: there is no file" in prompt.greeting
        assert re.search("s3 starts without .*'MyIngress.ipv4_lpm' is not a table", prompt.greeting)
        assert refused(prompt, "10.0.3.1", 23)
        assert refused(prompt, "10.0.2.1", 22)
        assert refused(prompt, "2001:db8:2::1", 22)
        assert not refused(prompt, "10.0.2.1", 23, 1)
        second = packets(prompt, "s2")
        assert (second["forwarded"], second["dropped"]["blackhole"] > 0) == (4, True)
        assert [kernel_forwarded(prompt, f"s{n}") for n in (1, 2, 3)] == [0, 0, 0]
        assert prompt.end() == 0


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """Has the wheel and its dependencies, but like a user's, neither Mininet nor the checkout."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, libraries = tmp_path / "source", tmp_path / "libraries"
    installing.copy_source(source)
    folder = installing.install(tmp_path / "venv", installing.build_wheel(source, tmp_path))
    shutil.rmtree(source)
    libraries.mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if each.name != "mininet" and "fibmirror" not in each.name:
            (libraries / each.name).symlink_to(each)
    next(folder.glob("lib/*/site-packages/dependencies.pth")).write_text(str(libraries))
    others = (each for each in os.get_exec_path() if each != str(FIBMIRROR.parent))
    monkeypatch.setenv("PATH", os.pathsep.join(others))
    return folder


@LONG
@NEEDS_BMV2
@NEEDS_P4C
@pytest.mark.skipif(not SHELL_PYTHON.exists(), reason="run `make .venv-shell/ready`")
def test_the_manuals_script_runs_from_the_wheel_and_obeys_p4runtime_shell(
    labs, venv, tmp_path, monkeypatch
):
    script = re.findall("```python\n(.*?)```", (ROOT / "docs/own-lab.md").read_text(), re.S)[0]
    assert len(script.splitlines()) < 40
    shutil.copytree(ROOT / "examples/acl", tmp_path / "mine/acl")
    monkeypatch.chdir(tmp_path / "mine")
    Path("bgp.py").write_text(script)
    Path("p4c").write_text(f'#!/bin/sh\necho >> {tmp_path}/runs; exec {shutil.which("p4c")} "$@"\n')
    Path("p4c").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)

    with labs.talk(*SEALED, venv / "bin/python", "bgp.py") as prompt:
        assert str(venv) in prompt("r1 which fibmirror")
        assert "0% dropped (30/30 received)" in prompt("pingall")
        prompt("py [each.wait() for each in (r1, r2, r3)]")
        before = packets(prompt, "r1")["forwarded"], kernel_forwarded(prompt, "r1")
        assert refused(prompt, "10.0.2.2", 23)
        assert packets(prompt, "r1")["forwarded"] == before[0] + 2

        address = prompt("r1 echo $P4RUNTIME").strip()
        assert f"r1 serves P4Runtime at {address.removeprefix('unix:')}" in prompt.greeting
        client = SHELL_PYTHON, "-m", "p4runtime_sh", f"--grpc-addr={address}", "--device-id=0"
        with labs.talk(*SEALED, *client, prompt=b"P4Runtime sh >>> ") as shell:
            shell('e = table_entry["acl"](action="deny", priority=1)')
            shell('e.match["destination_port"] = "23..23"; e.insert()')
            assert not refused(prompt, "10.0.2.2", 23, 1)
            assert packets(prompt, "r1")["dropped"]["blackhole"] > 0
            prompt("py r1.restart_controller()")
            assert not refused(prompt, "10.0.2.2", 23, 1)
            shell("e.delete()")
            assert refused(prompt, "10.0.2.2", 23)
        assert kernel_forwarded(prompt, "r1") == before[1]
        assert all("clean" in prompt(f"r{n} fibmirror verify").split(":") for n in (1, 2, 3))
        assert prompt.end() == 0

    topology = ROOT / "examples/topology.json"
    printed = run_sealed(
        venv / "bin/fibmirror", "lab", topology, "--p4=acl", stdin="pingall\n"
    ).stdout
    assert "0% dropped (6/6 received)" in printed
    assert (tmp_path / "runs").read_text() == "\n"
