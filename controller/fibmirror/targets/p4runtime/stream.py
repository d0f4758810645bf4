"""The controller's handle on the punt process, which holds the P4Runtime stream."""

import asyncio
import sys
from collections.abc import Callable, Mapping

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime import channel, punt

_START_SECONDS = 120


class Stream:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._watch: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls, address: str, far_ends: Mapping[int, str], on_loss: Callable[[str], None]
    ) -> "Stream":
        """Returns once we are the switch's primary controller."""
        ports = (f"{number}={link}" for number, link in far_ends.items())
        pipe = asyncio.subprocess.PIPE
        stream = cls(
            await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", punt.__name__, address, *ports),
                stdin=pipe,
                stdout=pipe,
                start_new_session=True,
            )
        )
        try:
            report = await asyncio.wait_for(stream._report(), _START_SECONDS)
        except asyncio.TimeoutError:
            report = channel.unreachable(address)
        if report != punt.PRIMARY:
            await stream.close()
            raise TargetError(report)

        async def watch() -> None:
            on_loss(await stream._report())

        stream._watch = asyncio.create_task(watch())
        return stream

    async def _report(self) -> str:
        assert self._process.stdout
        line = await self._process.stdout.readline()
        return line.decode().strip() or "the punt process ended; see the log"

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        assert self._process.stdin
        self._process.stdin.close()
        await self._process.wait()
