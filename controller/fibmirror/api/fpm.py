"""Serves FRR's FPM, so that zebra learns which of its routes the device has.

zebra sends all its routes again on each connection, so nothing outlives one. It is always read,
even while nothing can be answered, since it would otherwise stop writing to the kernel.
"""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, suppress
from itertools import islice

from fibmirror.api.confirming import Confirmations
from fibmirror.config import address
from fibmirror.errors import FibmirrorError, internal
from fibmirror.mirror.interface import Controller
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.mirror.supervisor import supervise
from fibmirror.netlink import fpm
from fibmirror.netlink.framing import MalformedError
from fibmirror.report import shortage

log = logging.getLogger(__name__)

_MOST_CONNECTIONS = 4
_BYTES_AT_ONCE, _ROUTES_AT_ONCE = 16 << 10, 400
# Waiting for the mirror makes it poll the kernel, so questions are gathered for this long.
_GATHERING_SECONDS = 0.05
_PATIENCE_SECONDS = 60
# A review takes about a tenth of the loop's time, and the next one waits for this long.
_REVIEW_REST, _REVIEW_SECONDS = 9, 2


class FpmSession:
    def __init__(
        self, controller: Controller, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.routes = Confirmations()
        self._controller = controller
        self._reader, self._writer = reader, writer
        self._asked = asyncio.Event()
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        """Raises EOFError when the daemon hangs up."""

        def end(error: Exception) -> None:
            raise error

        await supervise((self._read, self._answer, self._review), end)

    def close(self) -> None:
        self._writer.transport.abort()

    async def _read(self) -> None:
        rest = b""
        while data := await self._reader.read(_BYTES_AT_ONCE):
            updates, rest = fpm.read(rest + data)
            self.routes.note(updates)
            self._asked.set()
            await asyncio.sleep(0)
        raise EOFError

    async def _answer(self) -> None:
        while await self._asked.wait():
            self._asked.clear()
            while self.routes.has_questions:
                questions = self.routes.questions()
                # `status` says why the mirror is not in sync.
                with suppress(FibmirrorError):
                    async for keys, snapshot in self._in_parts(questions, rest=0):
                        await self._send(self.routes.answer(keys, snapshot))
                await asyncio.sleep(_GATHERING_SECONDS)

    async def _review(self) -> None:
        """Routes move in and out of a full table with no word from the daemon."""
        reviewed_at, is_due, is_full = -1, False, False
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            snapshot = self._controller.snapshot()
            if not is_due and snapshot.writes == reviewed_at:
                continue
            reviewed_at = snapshot.writes
            was_full = is_full
            is_full = bool(snapshot.tables.routes_left_out or shortage.count(snapshot))
            if not (is_due or is_full or was_full or self.routes.refused):
                continue
            is_due = False
            try:
                async for keys, snapshot in self._in_parts(self.routes.answered(), _REVIEW_REST):
                    replies, again = self.routes.review(keys, snapshot, is_full=is_full)
                    is_due |= again
                    await self._send(replies)
            except FibmirrorError:
                is_due = True

    async def _in_parts(
        self, keys: Iterator[bytes], rest: float
    ) -> AsyncIterator[tuple[list[bytes], Snapshot]]:
        """Begins once the mirror has caught up. Raises FibmirrorError if the device is lost."""
        await self._controller.wait(_PATIENCE_SECONDS)
        reconnects = self._controller.snapshot().stats.reconnects
        while part := list(islice(keys, _ROUTES_AT_ONCE)):
            began, snapshot = time.thread_time(), self._controller.snapshot()
            if not snapshot.sync.connected or snapshot.stats.reconnects != reconnects:
                raise FibmirrorError("what the device has is not known")
            yield part, snapshot
            await asyncio.sleep(min(rest * (time.thread_time() - began), _REVIEW_SECONDS))

    async def _send(self, replies: bytes) -> None:
        self._writer.write(replies)
        async with self._sending:
            await self._writer.drain()


class FpmServer:
    def __init__(self, listener: socket.socket, controller: Controller) -> None:
        self._listener = listener
        self._controller = controller
        self._sessions: dict[FpmSession, asyncio.Task[None]] = {}
        self._failure = ""

    def warnings(self) -> list[str]:
        if not self._sessions:
            where = address.show(self._listener.getsockname()[:2])
            cause = f"; the last one was dropped because {self._failure}" if self._failure else ""
            return [f"no routing daemon is connected to --fpm {where}{cause}"]
        refused = sum(each.routes.refused for each in self._sessions)
        told = f"the routing daemon was told that {refused} routes have no room on the device"
        return [told] if refused else []

    async def run(self) -> None:
        server = await asyncio.start_server(self._accept, sock=self._listener.dup())
        with closing(server):
            try:
                await asyncio.Event().wait()
            finally:
                for task in self._sessions.values():
                    task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A connection that is idle or dead must not keep zebra out, nor a new one displace it."""
        if len(self._sessions) == _MOST_CONNECTIONS:
            smallest = min(self._sessions, key=lambda each: len(each.routes))
            self._sessions.pop(smallest).cancel()
            smallest.close()
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        session = FpmSession(self._controller, reader, writer)
        self._sessions[session] = asyncio.create_task(self._serve(session))

    async def _serve(self, session: FpmSession) -> None:
        try:
            await session.run()
        except (FibmirrorError, MalformedError) as error:
            self._note_failure(str(error))
        except (EOFError, OSError):
            self._failure = ""
        except Exception as error:
            self._note_failure(internal(error))
        finally:
            self._sessions.pop(session, None)
            session.close()

    def _note_failure(self, cause: str) -> None:
        """zebra tries again every few seconds, so a cause is logged once."""
        if cause != self._failure:
            log.warning("dropped a connection to --fpm because %s", cause)
        self._failure = cause
