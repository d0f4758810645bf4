"""Runs pmacct's sFlow collector on a namespace's loopback, and reads what it has made of it."""

import json
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fibmirror.mininet.namespace import Namespace, stop
from fibmirror.traffic.copies import Copy, Purpose
from fibmirror.traffic.sflow import Encoder
from rig import frames
from rig.waiting import until

PROGRAM = "sfacctd"
PORT = 6343
ADDRESS = f"127.0.0.1:{PORT}"
_NO_LINK = 1 << 20
_SETTINGS = """\
daemonize: false
sfacctd_ip: 127.0.0.1
sfacctd_port: {port}
sfacctd_pipe_size: 8388608
sfacctd_renormalize: true
sfacctd_counter_file: {folder}/counters
sfacctd_counter_output: json
plugins: print
plugin_pipe_size: 33554432
aggregate: src_host, dst_host, proto, in_iface, out_iface
print_output: json
print_output_file: {folder}/flows
print_output_file_append: true
print_refresh_time: 1
"""


def installed() -> bool:
    return shutil.which(PROGRAM) is not None


class SflowCollector:
    def __init__(self, namespace: Namespace, folder: Path) -> None:
        self._namespace, self._folder = namespace, folder
        self._encoder = Encoder()

    def _wake(self) -> None:
        """Its plugin overlooks samples that came before it first slept, until another comes."""
        nobody = "02:00:00:00:00:00"
        frame = frames.ethernet(nobody, nobody, frames.udp("127.0.0.2", "127.0.0.2", b""))
        copy = Copy(0, len(frame), 1, 0, 0, 0, 0, Purpose.SAMPLE, 0, frame)
        sample = self._encoder.flow_sample(copy, _NO_LINK, _NO_LINK, 0)
        (datagram,) = self._encoder.datagrams([sample], socket.inet_aton("127.0.0.2"), 0)
        with self._namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(datagram, ("127.0.0.1", PORT))

    def _records(self, name: str) -> list[dict[str, Any]]:
        path = self._folder / name
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    def estimate(self, unit: str, **wanted: object) -> int:
        """The `packets` or `bytes` so far, of the flows with these fields, such as `ip_dst`.

        The collector writes once a second. Its bytes include each frame's FCS.
        """
        self._wake()
        flows = (flow for flow in self._records("flows") if flow["iface_in"] != _NO_LINK)
        return sum(flow[unit] for flow in flows if wanted.items() <= flow.items())

    def counters(self, index: int) -> dict[str, Any]:
        """The latest that it has of a link, or nothing."""
        found = [each for each in self._records("counters") if each.get("ifIndex") == index]
        return found[-1] if found else {}

    def log(self) -> str:
        return (self._folder / "log").read_text()


@contextmanager
def collector(namespace: Namespace) -> Iterator[SflowCollector]:
    """Listening at ADDRESS."""
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("wb") as log:
        settings, running = Path(name, "settings"), SflowCollector(namespace, Path(name))
        settings.write_text(_SETTINGS.format(port=PORT, folder=name))
        process = namespace.start([PROGRAM, "-f", settings], log)

        def is_listening() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{PROGRAM} exited:\n{running.log()}")
            return "waiting for sFlow data" in running.log()

        try:
            until(is_listening, f"{PROGRAM} to listen")
            yield running
        finally:
            stop(process)
