"""Keeps the proxy process running, from the controller."""

import asyncio
import base64
import hashlib
import logging
from contextlib import closing, suppress

from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError
from fibmirror.process import resident
from fibmirror.process.resident import ResidentConnection
from fibmirror.targets.p4runtime import proxy
from fibmirror.targets.p4runtime.endpoint import ServerEndpoint
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.proxy.listening import ProxyAddress
from fibmirror.targets.p4runtime.stream import Stream, next_report

log = logging.getLogger(__name__)

_START_SECONDS = 60
_ADOPT_SECONDS = 1
_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 0.1, 10
_ENDED = "it ended"


class ProxySupervisor:
    def __init__(self, options: Options, endpoint: ServerEndpoint, program: P4Program) -> None:
        self._program = program
        self._plan: resident.ResidentSpec | None = None
        self._task: asyncio.Task[None] | None = None
        self._attempted = asyncio.Event()
        self._failure = ""
        if address := ProxyAddress.of(options):
            # The last two make a controller replace a proxy that has another pipeline or old keys.
            keys = hashlib.sha256(b"".join(address.tls_files())).hexdigest()
            arguments = endpoint.to_json(), address.to_json(), str(program.cookie), keys
            self._plan = resident.ResidentSpec(resident.PROXY, proxy.__name__, arguments)

    async def end_outdated(self) -> None:
        """Before a pipeline is loaded, in which the ids that such a proxy allows may be ours."""
        await asyncio.to_thread(resident.dismiss, resident.PROXY, self._plan)

    async def start(self, stream: Stream) -> None:
        """Only the first start is waited for, so that a bad address ends the controller."""
        await self.stop()
        if self._plan is None:
            return
        first, found = not self._attempted.is_set(), resident.find(self._plan)
        self._task = asyncio.create_task(self._supervise(self._plan, stream, found))
        self._task.add_done_callback(lambda _: self._attempted.set())
        if first:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._attempted.wait(), _ADOPT_SECONDS if found else None)
            self._attempted.set()
            if self._failure and not found:
                raise FibmirrorError(self._failure)

    async def stop(self) -> None:
        """The process runs on."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._task = None

    def warnings(self) -> list[str]:
        return [self._failure] if self._failure else []

    async def _supervise(
        self, plan: resident.ResidentSpec, stream: Stream, found: ResidentConnection | None
    ) -> None:
        backoff = _SHORTEST_BACKOFF
        while stream.alive:
            try:
                with closing(found or resident.start(plan)) as connection:
                    cause = await self._attend(connection, stream, is_new=not found)
                    await asyncio.to_thread(connection.dismiss)
            except OSError as error:
                cause = f"cannot start it: {error.strerror}"
            backoff = min(2 * backoff, _LONGEST_BACKOFF) if self._failure else _SHORTEST_BACKOFF
            failure = f"the P4Runtime proxy is not running: {cause}"
            if failure != self._failure and self._attempted.is_set():
                log.warning("%s", failure)
            self._failure, found = failure, None
            self._attempted.set()
            await asyncio.sleep(backoff)

    async def _attend(self, connection: ResidentConnection, stream: Stream, *, is_new: bool) -> str:
        """Returns why the process has ended, or must."""
        with suppress(OSError):
            if is_new:
                p4info = base64.b64encode(self._program.p4info.SerializeToString()).decode()
                connection.send({"p4info": p4info, "election_id": stream.election_id}, stream.relay)
            else:
                connection.send({"hello": True})
        try:
            report = await asyncio.wait_for(next_report(connection, _ENDED), _START_SECONDS)
        except asyncio.TimeoutError:
            return "it does not answer"
        while "ended" not in report:
            self._failure = ""
            self._attempted.set()
            report = await next_report(connection, _ENDED)
        return str(report["ended"])
