"""Checks that no client of the API takes what the mirror or root's socket needs."""

import json
import resource
import socket
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
import pytest

from fibmirror.api.client import Client
from fibmirror.mininet.namespace import Namespace, stop
from rig.router import FIBMIRROR
from rig.waiting import until

TOKEN = "a-token-for-this-test"
API, METRICS = ("127.0.0.1", 8080), ("127.0.0.1", 9750)
DESCRIPTORS = 1024
NUMBERS = count()


@dataclass
class Running:
    namespace: Namespace
    controller: subprocess.Popen
    folder: Path
    root: Client

    def crowd(self, stack, size, where, words=b"", *, in_turn=False):
        """Clients that say this much, and never read. `in_turn`, each waits for its answer."""
        with self.namespace.entered():
            for _ in range(size):
                family = socket.AF_INET if isinstance(where, tuple) else socket.AF_UNIX
                client = stack.enter_context(socket.socket(family))
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
                client.settimeout(60)
                client.connect(where)
                client.sendall(words)
                if in_turn:
                    client.recv(1, socket.MSG_PEEK)

    def check_untouched(self):
        """The other listeners take their clients in order, so they have met the crowd by then."""
        curl = "curl -fsS --noproxy * --max-time 60"
        assert "fibmirror_in_sync" in self.namespace.run(f"{curl} 127.0.0.1:9750/metrics").stdout
        health = f"{curl} --cacert {self.folder / 'certificate'} https://127.0.0.1:8080/healthz"
        assert self.namespace.run(health).stdout == "ok\n"
        assert psutil.Process(self.controller.pid).num_fds() < DESCRIPTORS * 2 // 3
        # A burst holds every place until its answers have begun. Unread ones last two minutes.
        until(lambda: self.root.request("GET", "/v1/status")[0] == 200, "a place for root", 30)
        destination = f"198.18.0.{next(NUMBERS)}"
        self.namespace.ip(f"route add blackhole {destination}")
        self.root.wait(60)
        assert self.root.lookup(destination)["data_plane"]["hops"][0]["reason"] == "blackhole"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder, limits = tmp_path_factory.mktemp("load"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4096), max(limits[1], 4096)))
    (folder / "token").write_text(TOKEN)
    with Namespace() as namespace, (folder / "log").open("wb") as log:
        namespace.enable_forwarding()
        namespace.ip("link add eth0 up type veth peer name eth1\nlink set eth1 up")
        namespace.act_as_wire("eth1")
        namespace.run(
            "openssl req -x509 -nodes -subj /CN=test -newkey ec -pkeyopt ec_paramgen_curve:P-256 "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {folder}/key -out {folder}/certificate"
        )
        controller = namespace.start(
            f"prlimit --nofile={DESCRIPTORS} {FIBMIRROR} run --port eth0 --api 127.0.0.1:8080 "
            f"--token-file {folder}/token --api-cert {folder}/certificate --api-key {folder}/key "
            "--metrics 127.0.0.1:9750",
            log,
        )
        with namespace.entered():
            root = Client()
        root.wait(120)
        yield Running(namespace, controller, folder, root)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def request(line):
    return f"{line} HTTP/1.1\r\nHost: a\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("size", "where", "words"),
    [
        pytest.param(1100, METRICS, b"", id="idle"),
        pytest.param(300, METRICS, b"\0nonsense\r\n\r\n", id="not HTTP"),
        pytest.param(1100, API, b"\x16\x03\x01", id="half a handshake"),
        pytest.param(300, None, request("GET /docs-files/swagger-ui-bundle.js"), id="slow readers"),
        pytest.param(120, None, request("POST /v1/verify"), id="verifies"),
    ],
)
def test_a_crowd_of_clients_takes_nothing_from_the_others(running, size, where, words):
    logged = (running.folder / "log").read_text()
    with ExitStack() as stack:
        running.crowd(stack, size, where or str(running.root.address), words)
        running.check_untouched()
    # The guard closes for the test's own blackhole, which the controller logs if it sees it closed.
    added = (running.folder / "log").read_text().removeprefix(logged).splitlines()
    assert [line for line in added if not line.endswith("it closed for a route that drops")] == []


def test_slow_readers_that_come_in_turn_leave_a_place_for_root(running):
    """A server can refuse most of a burst, and then never fills up."""
    docs = request("GET /docs-files/swagger-ui-bundle.js")
    with ExitStack() as stack:
        running.crowd(stack, 300, str(running.root.address), docs, in_turn=True)
        assert running.root.request("GET", "/v1/status")[0] == 200
        running.check_untouched()


def test_a_large_bad_batch_is_refused_in_little_memory(running):
    def peak():
        status = Path(f"/proc/{running.controller.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    assert running.root.request("GET", "/openapi.json")[0] == 200
    before, route = peak(), {"destination": "::", "hops": [1] * 120}
    body = json.dumps({"routes": [route] * 3800}, separators=(",", ":"))
    code, text = running.root.request("POST", "/v1/batch", body)
    assert (code, b"routes[0].hops[0]" in text) == (422, True)
    assert peak() - before < 50 << 20


def test_the_controller_stops_quietly_among_clients(running):
    with ExitStack() as stack:
        running.crowd(stack, 20, API, b"\x16\x03\x01")
        for line in ("POST /v1/verify", "GET /docs-files/swagger-ui-bundle.js", "GET /metrics"):
            running.crowd(stack, 20, str(running.root.address), request(line))
        running.root.status()
        stop(running.controller)
    assert running.controller.returncode == 0
    assert "Traceback" not in (running.folder / "log").read_text()
