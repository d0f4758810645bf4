"""Tests fibmirror as it is installed, away from the checkout."""

import configparser
import socket
import subprocess

import pytest

from fibmirror.api.client import Client
from fibmirror.mininet.namespace import Namespace, stop
from rig import bmv2
from system.installing import ROOT, build_wheel, copy_source, install


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return install(folder / "venv", build_wheel(source, folder), env={"PATH": "/nowhere"})


def serve(installed, target, tmp_path):
    """Runs the unit's command with its capabilities and no tools, and plays the part of systemd."""
    unit = configparser.ConfigParser()
    unit.read(installed / "share/fibmirror/fibmirror.service")
    service = unit["Service"]
    allowed = service["CapabilityBoundingSet"].lower().replace("cap_", "+").replace(" ", ",")
    settings = (installed / "share/fibmirror/fibmirror.toml").read_text()
    if target == "bmv2":
        allowed = allowed.replace(",+sys_admin", "")
        settings = settings.replace('"xdp"', '"bmv2"').replace('"eth0", "eth1"', '"swp1=1@eth0"')
    (tmp_path / "fibmirror.toml").write_text(settings)
    command = service["ExecStart"].replace("/opt/fibmirror", str(installed))
    command = command.replace("/etc/fibmirror", str(tmp_path)) + " --compress"
    with (
        Namespace() as namespace,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        (tmp_path / "log").open("wb") as log,
    ):
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(120)
        namespace.enable_forwarding()
        namespace.ip("link add eth0 up type veth peer name eth1\nlink set eth1 up")
        if target == "bmv2":
            bmv2.start(namespace, ["eth0"], log)
        limits = f"setpriv --no-new-privs --bounding-set=-all,{allowed}"
        environment = f"env -i -C / PATH=/nowhere NOTIFY_SOCKET={tmp_path / 'notify'}"
        with namespace.entered():
            api = Client()
        # The second start adopts what the first left.
        for _ in range(2):
            controller = namespace.start(f"{limits} {environment} {command}", log)
            assert systemd.recv(100) == b"READY=1"
            route = {"destination": "192.0.2.0/24", "type": "blackhole"}
            api.call("PUT", "routes", route)
            assert [each["offloaded"] for each in api.every("routes", family="ipv4")] == [True]
            assert api.verify()["clean"]
            assert not any("cannot be read" in each for each in api.status()["warnings"])
            reload = service["ExecReload"].replace("/opt/fibmirror", str(installed))
            assert namespace.run(f"{limits} {environment} {reload}").stdout == "nothing changed\n"
            stop(controller)
            assert (systemd.recv(100), controller.returncode) == (b"STOPPING=1", 0)


def test_the_wheel_needs_no_compiler_and_runs_as_its_unit_says(from_wheel, each_target, tmp_path):
    serve(from_wheel, each_target, tmp_path)


def test_the_manual_enables_each_unit_and_the_tenants_unit_runs(from_wheel, tmp_path):
    manual = (ROOT / "docs/deployment.md").read_text()
    for path in (from_wheel / "share/fibmirror").glob("*.service"):
        assert f"systemctl enable --now {path.stem}\n" in manual
    unit = configparser.ConfigParser()
    unit.read(from_wheel / "share/fibmirror/fibmirror-tenants.service")
    service = unit["Service"]
    allowed = service["CapabilityBoundingSet"].lower().replace("cap_", "+").replace(" ", ",")
    limits = f"setpriv --no-new-privs --bounding-set=-all,{allowed} env -i -C / PATH=/nowhere"
    (tmp_path / "tenants.toml").write_text("tenants = []")
    with Namespace() as namespace:
        for key in ("ExecStart", "ExecReload"):
            command = service[key].replace("/opt/fibmirror", str(from_wheel))
            command = command.replace("/etc/fibmirror", str(tmp_path))
            assert namespace.run(f"{limits} {command}").stdout == "nothing changed\n"


@pytest.mark.long
def test_pip_builds_it_from_a_git_url(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Import"]):
        subprocess.run([*git, *words], check=True)
    assert b".o\n" not in subprocess.check_output([*git, "ls-files"])
    installed = install(tmp_path / "venv", f"git+file://{source}")
    assert list(installed.glob("lib/*/site-packages/fibmirror/targets/p4runtime/bmv2/*.json"))
    serve(installed, "xdp", tmp_path)
