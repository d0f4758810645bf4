"""Starts BMv2 in a namespace, reachable only on that namespace's loopback."""

import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

from rig.namespace import Namespace
from rig.waiting import until

PROGRAM = "simple_switch_grpc"
HOST, PORT = "127.0.0.1", 9559
ADDRESS = f"{HOST}:{PORT}"


def installed() -> bool:
    return shutil.which(PROGRAM) is not None


def start(
    namespace: Namespace, links: Sequence[str], log: IO[bytes], *, trace: bool = False
) -> subprocess.Popen[bytes]:
    """Starts a switch with no program, whose ports 1, 2, ... are on `links`."""
    ports = " ".join(f"-i {number}@{link}" for number, link in enumerate(links, 1))
    options = f"--grpc-server-addr {ADDRESS} --cpu-port 255"
    logging = "--log-console -L trace" if trace else "-L warn"
    # BMv2 reads its links' state from /sys, which shows the namespace that it was mounted in.
    script = f"mount -t sysfs sysfs /sys; exec {PROGRAM} --no-p4 {logging} {ports} -- {options}"
    switch = namespace.start(["unshare", "--mount", "sh", "-c", script], log)

    def listening() -> bool:
        if switch.poll() is not None:
            raise RuntimeError(f"{PROGRAM} exited with status {switch.returncode}")
        with namespace.entered(), socket.socket() as probe:
            return probe.connect_ex((HOST, PORT)) == 0

    until(listening, "BMv2 to listen", 120)
    return switch


def tamper(namespace: Namespace, request: bytes) -> None:
    """Sends a serialised WriteRequest under the controller's election id, behind its back.

    From a process of its own, since gRPC's threads stay in the namespace that they began in.
    """
    namespace.run([sys.executable, "-m", __name__], stdin=request.hex())


def _write_input() -> None:
    import asyncio

    from fibmirror.targets.p4runtime.channel import Channel
    from fibmirror.targets.p4runtime.endpoint import ServerEndpoint

    async def write() -> None:
        channel = Channel(ServerEndpoint(ADDRESS))
        await channel.write_batches([bytes.fromhex(sys.stdin.read())])
        await channel.close()

    asyncio.run(write())


if __name__ == "__main__":
    _write_input()
