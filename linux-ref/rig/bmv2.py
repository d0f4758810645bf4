"""Starts BMv2 for a test, and writes to it behind the controller's back."""

import subprocess
import sys
from collections.abc import Sequence
from typing import IO

from fibmirror.mininet import bmv2
from fibmirror.mininet.bmv2 import ADDRESS, HOST, PORT, PROGRAM, installed
from fibmirror.mininet.namespace import Namespace

__all__ = ["ADDRESS", "HOST", "PORT", "PROGRAM", "installed", "start", "tamper"]


def start(
    namespace: Namespace, links: Sequence[str], log: IO[bytes], *, trace: bool = False
) -> subprocess.Popen[bytes]:
    """Starts a switch with no program, whose ports 1, 2, ... are on `links`."""
    return bmv2.start(namespace, dict(enumerate(links, 1)), log, trace=trace)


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
