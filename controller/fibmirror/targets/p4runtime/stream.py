"""Connects the controller to the punt process, which owns the P4Runtime stream."""

import asyncio
import json
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

from fibmirror.errors import TargetError
from fibmirror.process import resident
from fibmirror.process.resident import Message, ResidentConnection
from fibmirror.targets.p4runtime import punt
from fibmirror.targets.p4runtime.endpoint import ServerEndpoint

_START_SECONDS = 120


async def next_report(connection: ResidentConnection, if_gone: str) -> Message:
    """A resident's next message. If it has gone without saying why, that is under `ended`."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    try:
        while not (message := connection.receive()):
            await readable.wait()
            readable.clear()
    except OSError:
        return {"ended": if_gone}
    finally:
        loop.remove_reader(connection)
    return message


class Stream:
    def __init__(self, connection: ResidentConnection) -> None:
        self.election_id = 0
        self.too_long = 0  # frames that the punt process has dropped for their length
        self.relay = -1  # the descriptor of the proxy's end
        self.on_loss: Callable[[str], None] = lambda cause: None
        self._connection = connection
        self._watch: asyncio.Task[None] | None = None

    @classmethod
    async def open(
        cls,
        endpoint: ServerEndpoint,
        wiring: punt.Wiring,
        far_ends: Mapping[int, str],
        *,
        lasting: bool,
    ) -> "Stream":
        """Returns once we are the switch's primary controller.

        A `lasting` process outlives us, and may be the one that an earlier controller left.
        """
        arguments = endpoint.to_json(), json.dumps(wiring)
        plan = resident.ResidentSpec(resident.PUNT, punt.__name__, arguments)
        if lasting:
            await asyncio.to_thread(resident.dismiss, resident.PUNT, plan)
            if found := resident.find(plan):
                # It may be just ending.
                with suppress(TargetError):
                    return await cls._over(found, endpoint, far_ends)
        return await cls._over(resident.start(plan, lasting=lasting), endpoint, far_ends)

    @classmethod
    async def _over(
        cls, connection: ResidentConnection, endpoint: ServerEndpoint, far_ends: Mapping[int, str]
    ) -> "Stream":
        stream = cls(connection)
        stream.carry(far_ends)
        try:
            await stream._await_primacy(endpoint)
        except BaseException:
            await stream.close()
            raise
        return stream

    async def _await_primacy(self, endpoint: ServerEndpoint) -> None:
        self._send({"hello": True})
        try:
            report = await asyncio.wait_for(self._report(), _START_SECONDS)
        except asyncio.TimeoutError:
            raise TargetError(endpoint.unreachable()) from None
        if "ended" in report:
            raise TargetError(report["ended"])
        self.election_id = report["primary"]
        self.too_long = report.get("too_long", 0)
        self._watch = asyncio.create_task(self._await_end())

    async def _await_end(self) -> None:
        while "ended" not in (report := await self._report()):
            self.too_long = report.get("too_long", 0)
        self.on_loss(report["ended"])

    def carry(self, far_ends: Mapping[int, str]) -> None:
        """Has it serve these ports from now on. Those that it has already are not disturbed."""
        # A link that has been made again needs a new socket.
        indexes = {name: index for index, name in socket.if_nameindex()}
        links = [(port, link, indexes[link]) for port, link in far_ends.items() if link in indexes]
        self._send({"ports": links})

    def send_copies_to(self, copies: int, punts: int) -> None:
        self._send({"copies": True}, copies)
        self._send({"punts": True}, punts)

    def let_packets_out(self, loaded: bool) -> None:
        """While the switch lacks our pipeline, they wait in the ports' sockets."""
        self._send({"loaded": loaded})

    @property
    def alive(self) -> bool:
        return self._watch is not None and not self._watch.done()

    def _send(self, message: Message, fd: int = -1) -> None:
        """If the process has ended, its last report says why."""
        with suppress(OSError):
            self._connection.send(message, fd)

    async def _report(self) -> Message:
        report = await next_report(self._connection, "the punt process ended")
        if report.get("fd", -1) >= 0:
            self._close_relay()
            self.relay = report["fd"]
        return report

    def _close_relay(self) -> None:
        if self.relay >= 0:
            os.close(self.relay)
            self.relay = -1

    async def close(self, *, leave_running: bool = False) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])
        self._close_relay()
        if leave_running:
            self._connection.close()
        else:
            await asyncio.to_thread(self._connection.dismiss)
