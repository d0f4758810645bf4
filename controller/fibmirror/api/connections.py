"""Limits a listener's connections, and drops idle ones in favour of new ones.

Only a request that the controller is working on holds its place. Any other connection is dropped
when its time is up, or sooner to make room for a new one.
"""

import asyncio
import logging
import resource
import socket
import ssl
from collections import Counter
from contextlib import suppress

from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

log = logging.getLogger(__name__)

IDLE_SECONDS = 5.0
# A large body on a slow link gets more time, for as long as this much comes in each period.
_PROGRESS = 16 << 10
_PERIODS_TO_READ = 24
_MOST = 256
# There are up to three listeners, and a connection may also have a file of the docs open.
_DESCRIPTORS_FOR_EACH = 8
_PAUSE = 0.1


def limit() -> int:
    """For one listener, so that all of them together leave descriptors to the mirror."""
    return min(_MOST, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_FOR_EACH)


class HttpConnection(H11Protocol):
    """Uvicorn's own timeout covers only the silence after an answer, and any byte ends it."""

    _watch: asyncio.TimerHandle
    _received = _periods_unread = 0

    def __init__(
        self, config: Config, state: ServerState, stream: socket.socket, peer: str
    ) -> None:
        super().__init__(config, state, {})
        self.stream, self.peer = stream, peer
        self.active_at = self.loop.time()

    @property
    def being_answered(self) -> bool:
        request = self.cycle
        if not request or request.more_body or request.response_started:
            return False
        return not self.flow.write_paused

    def drop(self) -> None:
        """To close the transport would wait for the client to read, or to finish a handshake."""
        with suppress(OSError):
            self.stream.shutdown(socket.SHUT_RDWR)
        if self.cycle:
            self.cycle.disconnected = True
        if self.flow and not self.transport.is_closing():
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._begin_period()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self.active_at = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._watch.cancel()
        self._periods_unread, self.active_at = 0, self.loop.time()
        self._begin_period()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _begin_period(self) -> None:
        self._received = 0
        self._watch = self.loop.call_later(IDLE_SECONDS, self._end_period)

    def _end_period(self) -> None:
        request = self.cycle
        sending = request and request.response_started and not request.response_complete
        if sending or self.flow.write_paused or self.transport.is_closing():
            self._periods_unread += 1
            if self._periods_unread > _PERIODS_TO_READ:
                return self.drop()
        elif not (self.being_answered or self._received >= _PROGRESS):
            self.transport.close()
        self._begin_period()


class HttpConnections:
    def __init__(self, config: Config, state: ServerState, tls: ssl.SSLContext | None) -> None:
        self._config, self._state, self._tls = config, state, tls
        self._limit = limit()
        # Uvicorn answers the one beyond the limit with 503, and the next one replaces it.
        config.limit_concurrency = self._limit + 1
        self._open: list[HttpConnection] = []
        self._starting: set[asyncio.Task[None]] = set()

    async def accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                stream, peer = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("the API cannot take a connection: %s", error.strerror)
                await asyncio.sleep(_PAUSE)
                continue
            new = HttpConnection(self._config, self._state, stream, peer[0] if peer else "")
            await self._make_room()
            self._open.append(new)
            self._starting.add(start := asyncio.create_task(self._start(new)))
            start.add_done_callback(self._starting.discard)
            await asyncio.sleep(0)

    def drop_all(self) -> None:
        for each in self._open:
            each.drop()

    async def _start(self, new: HttpConnection) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: new,
                new.stream,
                ssl=self._tls,
                ssl_handshake_timeout=IDLE_SECONDS if self._tls else None,
            )
        except OSError:
            new.stream.close()

    async def _make_room(self) -> None:
        """The host with the most connections loses the one that has been quiet for longest."""
        while True:
            self._open = [each for each in self._open if each.stream.fileno() >= 0]
            if len(self._open) < self._limit:
                return
            idle = [each for each in self._open if not each.being_answered]
            if not idle:
                return
            per_peer = Counter(each.peer for each in idle)
            loser = min(idle, key=lambda each: (-per_peer[each.peer], each.active_at))
            loser.drop()
            while loser.stream.fileno() >= 0:
                await asyncio.sleep(0.001)
