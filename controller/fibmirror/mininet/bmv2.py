"""Starts BMv2 in a namespace, reachable only on that namespace's loopback."""

import shutil
import socket
import subprocess
from collections.abc import Mapping
from typing import IO

from fibmirror.config.options import CPU_PORT
from fibmirror.mininet.namespace import Namespace
from fibmirror.mininet.waiting import until

PROGRAM = "simple_switch_grpc"
HOST, PORT = "127.0.0.1", 9559
ADDRESS = f"{HOST}:{PORT}"


def installed() -> bool:
    return shutil.which(PROGRAM) is not None


def start(
    namespace: Namespace, links: Mapping[int, str], log: IO[bytes], *, trace: bool = False
) -> subprocess.Popen[bytes]:
    """Starts a switch with no program. `links` holds the link of each port number."""
    ports = [word for number, link in links.items() for word in ("-i", f"{number}@{link}")]
    options = "--grpc-server-addr", ADDRESS, "--cpu-port", str(CPU_PORT)
    logging = ("--log-console", "-L", "trace") if trace else ("-L", "warn")
    # BMv2 reads its links' state from /sys, which shows the namespace that it was mounted in.
    own_sysfs = "unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys; exec "$@"', "sh"
    command = [*own_sysfs, PROGRAM, "--no-p4", *logging, *ports, "--", *options]
    switch = namespace.start(command, log)

    def listening() -> bool:
        if switch.poll() is not None:
            raise RuntimeError(f"{PROGRAM} exited with status {switch.returncode}")
        with namespace.entered(), socket.socket() as probe:
            return probe.connect_ex((HOST, PORT)) == 0

    until(listening, "BMv2 to listen", 120)
    return switch
