"""Connections are limited in number, so one that sends no request must not keep its place."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE = 5.0
# A large body on a slow link gets more time, for as long as this much comes in each period.
_PROGRESS = 16 << 10


class Connection(H11Protocol):
    """Uvicorn's own timeout covers only the silence after an answer, and any byte ends it."""

    _watch: asyncio.TimerHandle
    _received = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._begin_period()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._watch.cancel()
        self._begin_period()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _begin_period(self) -> None:
        self._received = 0
        self._watch = self.loop.call_later(PATIENCE, self._end_period)

    def _end_period(self) -> None:
        request = self.cycle
        being_answered = request and not (request.more_body or request.response_complete)
        if being_answered or self._received >= _PROGRESS:
            self._begin_period()
        else:
            self.transport.close()
