"""The controller's handle on the punt process, which holds the P4Runtime stream."""

import asyncio
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime import punt
from fibmirror.targets.p4runtime.endpoint import Endpoint

_START_SECONDS = 120
_END_SECONDS = 5


class Stream:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.election_id = 0
        self.on_loss: Callable[[str], None] = lambda cause: None
        self._process = process
        self._watch: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls, endpoint: Endpoint, wiring: punt.Wiring, far_ends: Mapping[int, str]
    ) -> "Stream":
        """Returns once we are the switch's primary controller."""
        arguments = endpoint.to_json(), json.dumps(wiring), json.dumps(far_ends)
        pipe = asyncio.subprocess.PIPE
        stream = cls(
            await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", punt.__name__, *arguments),
                stdin=pipe,
                stdout=pipe,
                start_new_session=True,
            )
        )
        try:
            await stream._await_primacy(endpoint)
        except BaseException:
            await stream.close()
            raise
        return stream

    async def _await_primacy(self, endpoint: Endpoint) -> None:
        try:
            report = await asyncio.wait_for(self._report(), _START_SECONDS)
        except asyncio.TimeoutError:
            report = endpoint.unreachable()
        word, _, election_id = report.partition(" ")
        if word != punt.PRIMARY:
            raise TargetError(report)
        self.election_id = int(election_id)
        self._watch = asyncio.create_task(self._await_end())

    async def _await_end(self) -> None:
        cause = await self._report()
        self.on_loss(cause)

    def let_packets_out(self) -> None:
        """For when the switch has our pipeline. Until then they wait in the ports' sockets."""
        assert self._process.stdin
        self._process.stdin.write(b"\n")

    @property
    def alive(self) -> bool:
        return self._watch is not None and not self._watch.done()

    async def _report(self) -> str:
        assert self._process.stdout
        line = await self._process.stdout.readline()
        return line.decode().strip() or "the punt process ended; see the log"

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        assert self._process.stdin
        self._process.stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), _END_SECONDS)
        except asyncio.TimeoutError:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
