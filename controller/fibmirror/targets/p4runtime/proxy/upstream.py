"""Makes the clients' calls to the switch, under fibmirror's election id.

PI takes no write during a read and no read during a write, and is not fair to those who wait. So
the calls are short and go one at a time, and fibmirror's own get in between any two.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import grpc
from finsy.proto import U128, p4r, rpc_status

from fibmirror.targets.p4runtime.endpoint import ServerEndpoint
from fibmirror.targets.p4runtime.proxy import access

T = TypeVar("T")

SERVICE = "p4.v1.P4Runtime"
DETAILS = "grpc-status-details-bin"
_BATCH = 100
_SECONDS = 600


class UpstreamSwitch:
    """Its methods raise gRPC's errors as the switch gave them."""

    def __init__(self, endpoint: ServerEndpoint, election_id: int) -> None:
        self._device_id = endpoint.device_id
        self._election_id = U128.encode(election_id)
        self._channel: Any = endpoint.dial_async()
        self._turn = asyncio.Lock()

    async def _in_turn(self, call: Callable[[], Awaitable[T]]) -> T:
        """The switch finishes a call whose client has gone, so the turn lasts until it answers."""

        def release(done: asyncio.Future[T]) -> None:
            self._turn.release()
            if not done.cancelled():
                done.exception()

        async def run() -> T:
            return await call()

        await self._turn.acquire()
        running = asyncio.ensure_future(run())
        running.add_done_callback(release)
        return await asyncio.shield(running)

    async def call(self, method: str, request: bytes) -> bytes:
        stub = self._channel.unary_unary(f"/{SERVICE}/{method}")
        reply: bytes = await self._in_turn(lambda: stub(request, timeout=_SECONDS))
        return reply

    async def write(
        self, updates: Sequence[p4r.Update], atomicity: p4r.WriteRequest.Atomicity.ValueType
    ) -> list[p4r.Error]:
        """An outcome for each update. An atomic batch cannot be split."""
        size = max(len(updates), _BATCH) if atomicity else _BATCH
        outcomes: list[p4r.Error] = []
        for start in range(0, len(updates), size):
            request = p4r.WriteRequest(
                device_id=self._device_id,
                election_id=self._election_id,
                updates=updates[start : start + size],
                atomicity=atomicity,
            )
            try:
                await self.call("Write", request.SerializeToString())
                outcomes += [p4r.Error()] * len(request.updates)
            except grpc.aio.AioRpcError as error:
                found = _outcomes(error)
                if len(found) != len(request.updates):
                    raise
                outcomes += found
        return outcomes

    async def read(self, entities: Iterable[p4r.Entity]) -> AsyncIterator[bytes]:
        """Serialised responses. The turn has ended before a slow client is given any."""
        stub = self._channel.unary_stream(f"/{SERVICE}/Read")

        async def collect(request: p4r.ReadRequest) -> list[bytes]:
            return [each async for each in stub(request.SerializeToString(), timeout=_SECONDS)]

        for batch in _read_batches(entities):
            request = p4r.ReadRequest(device_id=self._device_id, entities=batch)
            for reply in await self._in_turn(partial(collect, request)):
                yield reply


def _read_batches(entities: Iterable[p4r.Entity]) -> Iterator[list[p4r.Entity]]:
    """One that may return a whole table ends its batch."""
    batch: list[p4r.Entity] = []
    for entity in entities:
        batch.append(entity)
        if len(batch) == _BATCH or not access.is_single(entity):
            yield batch
            batch = []
    if batch:
        yield batch


def details(error: grpc.aio.AioRpcError) -> bytes:
    found = (error.trailing_metadata() or {}).get(DETAILS)
    return found if isinstance(found, bytes) else b""


def _outcomes(error: grpc.aio.AioRpcError) -> list[p4r.Error]:
    status = rpc_status.Status.FromString(details(error))
    return [p4r.Error.FromString(each.value) for each in status.details]
