"""Tests the API on TCP: its token, TLS, the metrics served alone, and hostile input."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fibmirror.api.client import Client
from fibmirror.errors import FibmirrorError
from fibmirror.mininet.namespace import Namespace, stop
from rig.router import FIBMIRROR
from rig.waiting import until

TOKEN = "a token for this test".replace(" ", "-")
ADDRESS = "10.0.2.1"


@pytest.fixture
def router(tmp_path, monkeypatch):
    """Starts a controller with the given flags. The test itself runs in its namespace."""
    (tmp_path / "token").write_text(TOKEN + "\r\n")
    monkeypatch.setenv("FIBMIRROR_TOKEN", TOKEN)
    with Namespace() as namespace, (tmp_path / "log").open("wb") as log, namespace.entered():
        namespace.enable_forwarding()
        namespace.ip(f"""
            link add eth0 up type veth peer name eth1
            link set eth1 up
            addr add {ADDRESS}/24 dev eth0
        """)
        command = f"{FIBMIRROR} run --port eth0 --token-file {tmp_path / 'token'}"
        yield lambda flags: namespace.start(f"{command} {flags}", log)


def test_tcp_needs_the_token_and_the_metrics_alone_do_not(router, monkeypatch, tmp_path):
    controller = router(f"--api 127.0.0.1:8080 --metrics {ADDRESS}:9750")
    Client("127.0.0.1:8080").wait(120)
    controller.send_signal(signal.SIGHUP)
    until(lambda: "ignored SIGHUP" in (tmp_path / "log").read_text(), "the signal to be logged")
    monkeypatch.delenv("FIBMIRROR_TOKEN")
    assert Client().status()["target"] == "xdp"
    (tmp_path / "settings.toml").write_text('api = "127.0.0.1:8080"\ntoken-file = "token"')
    doctor = [FIBMIRROR, "doctor", "--config", tmp_path / "settings.toml"]
    assert "port eth0 is up" in subprocess.check_output(doctor, text=True)
    for token in ("", TOKEN[:-1], TOKEN + "x"):
        monkeypatch.setenv("FIBMIRROR_TOKEN", token)
        stranger = Client("127.0.0.1:8080")
        for method, path in ("GET", "/v1/status"), ("GET", "/metrics"), ("PUT", "/v1/routes"):
            assert stranger.request(method, path)[0] == 401
    for path in ("/docs", "/openapi.json", "/healthz", "/readyz"):
        assert stranger.request("GET", path)[0] == 200
    assert stranger.request("GET", "/docs-files/../v1/status")[0] == 404

    def curl(path, *words):
        command = ["curl", "-s", "--noproxy", "*", "-w", "%{http_code}", *words]
        return subprocess.check_output([*command, f"{ADDRESS}:9750{path}"], text=True)

    assert "fibmirror_in_sync " in curl("/metrics")
    assert (curl("/healthz"), curl("/readyz")) == ("ok\n200", "ready\n200")
    assert curl("/v1/status").endswith("404")
    assert curl("/v1/routes", "-X", "PUT", "-H", f"Authorization: Bearer {TOKEN}").endswith("404")


def test_off_loopback_the_api_is_served_with_tls(router, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -nodes -subj /CN=test -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    names = "-addext", f"subjectAltName=IP:{ADDRESS}", "-keyout", key, "-out", certificate
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    router(f"--api {ADDRESS}:8443 --api-cert {certificate} --api-key {key}")
    with pytest.raises(FibmirrorError, match=r"TLS .* failed .*FIBMIRROR_CA"):
        Client(f"{ADDRESS}:8443").wait(120)
    flags = "--api", f"{ADDRESS}:8443", "--ca", certificate, "--token-file", tmp_path / "token"
    monkeypatch.delenv("FIBMIRROR_TOKEN")
    assert "eth0" in subprocess.check_output([FIBMIRROR, *flags, "port", "list"], text=True)
    plain = ["curl", "-s", "--noproxy", "*", f"http://{ADDRESS}:8443/healthz"]
    assert subprocess.run(plain, capture_output=True).stdout == b""


@pytest.mark.long
def test_schemathesis_finds_no_server_error(router, tmp_path):
    controller = router("--api 127.0.0.1:8080")
    Client("127.0.0.1:8080").wait(120)
    flags = (
        "--checks not_a_server_error,response_schema_conformance --phases examples,fuzzing "
        "--max-examples 10 --seed 1 --suppress-health-check all --request-timeout 120"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", *flags.split()]
    command += ["-H", f"Authorization: Bearer {TOKEN}", "http://127.0.0.1:8080/openapi.json"]
    done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert Client("127.0.0.1:8080").verify()["clean"]
    stop(controller)
    log = (tmp_path / "log").read_text()
    assert "API: added nexthop 1" in log
    assert "Traceback" not in log


def test_without_its_switch_a_controller_is_healthy_and_not_ready(bmv2_net):
    api = bmv2_net.router.api
    assert api.request("GET", "/readyz")[0] == 200
    assert b'fibmirror_interface_packets_total{interface="e1"' in api.request("GET", "/metrics")[1]
    stop(bmv2_net.router.switch)
    until(lambda: api.request("GET", "/readyz")[0] == 503, "the loss to be seen")
    assert api.request("GET", "/healthz")[0] == 200
    assert b"fibmirror_in_sync 0" in api.request("GET", "/metrics")[1]
    code, text = api.request("PUT", "/v1/routes", '{"destination": "198.18.0.0/16", "dev": "e2"}')
    assert (code, b'"waiting_for":"the device' in text) == (202, True)
    assert bmv2_net.router.cli("doctor").returncode == 1
