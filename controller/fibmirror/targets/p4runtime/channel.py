"""Makes the P4Runtime calls that are not on the stream, and hides gRPC's types and errors."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
from finsy.proto import U128, p4r, p4r_grpc, rpc_code, rpc_status

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime import arbitration
from fibmirror.targets.p4runtime.endpoint import BATCH, ServerEndpoint
from fibmirror.targets.p4runtime.program import P4Program

_WRITE_SECONDS = 60
_READ_SECONDS = 600
_ENTITIES_IN_A_TURN = 200
# A fill leaves the switch so many requests, which must last it for several turns of the loop.
_QUEUED = 6
_NO_PIPELINE = grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND


class UpdateRefused(TargetError):
    """The switch answered a batch, and `update` is the first that failed."""

    def __init__(self, address: str, update: p4r.Update, code: str, message: str) -> None:
        self.update, self.code = update, code
        self.cause = f"{code} ({message})" if message else code
        kind = (update.entity.WhichOneof("entity") or "entity").replace("_", " ")
        verb = p4r.Update.Type.Name(update.type).lower()
        super().__init__(f"the switch at {address} refused to {verb} one {kind}: {self.cause}")


class Channel:
    def __init__(
        self, endpoint: ServerEndpoint, election_id: int = arbitration.ELECTION_ID
    ) -> None:
        self.endpoint = endpoint
        self.cut = False  # whether an answer suggests that the stream is no longer the primary's
        self._closed = False
        self._queued: deque[asyncio.Future[None]] = deque()
        self._election_id = U128.encode(election_id)
        self._channel = endpoint.dial_async()
        self._stub: p4r_grpc.P4RuntimeAsyncStub = p4r_grpc.P4RuntimeStub(self._channel)
        # These two take and give bytes. Serialised messages that are joined parse as their merger.
        self._write: Any = self._channel.unary_unary("/p4.v1.P4Runtime/Write")
        self._read: Any = self._channel.unary_stream("/p4.v1.P4Runtime/Read")
        header = p4r.WriteRequest(device_id=endpoint.device_id, election_id=self._election_id)
        self._header = header.SerializeToString()

    async def close(self) -> None:
        # Whoever reads the tables next must not be overtaken by a write.
        await asyncio.gather(*self._queued, return_exceptions=True)
        self._closed = True
        await self._channel.close(None)

    @contextmanager
    def _translated(self, doing: str, batch: bytes = b"") -> Iterator[None]:
        address = self.endpoint.address
        try:
            yield
        except grpc.aio.AioRpcError as error:
            code = error.code()
            if code is grpc.StatusCode.UNAVAILABLE:
                self.cut = True
                raise TargetError(self.endpoint.unreachable()) from None
            if code is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TargetError(f"the switch at {address} did not answer {doing}") from None
            self.cut |= code is grpc.StatusCode.PERMISSION_DENIED
            cause = error.details() or code.name
            raise _first_failure(address, error, batch) or TargetError(
                f"the switch at {address} refused {doing}: {cause}"
            ) from None
        except grpc.aio.UsageError:
            raise TargetError(self.endpoint.unreachable()) from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, which must not end the tasks that made them.
            if self._closed:
                raise TargetError(self.endpoint.unreachable()) from None
            raise

    async def cookie(self) -> int | None:
        """That of the switch's pipeline, or None if it has no pipeline."""
        request = p4r.GetForwardingPipelineConfigRequest(
            device_id=self.endpoint.device_id,
            response_type=p4r.GetForwardingPipelineConfigRequest.COOKIE_ONLY,
        )
        with self._translated("a request for its pipeline"):
            try:
                reply = await self._stub.GetForwardingPipelineConfig(request, timeout=_READ_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() in _NO_PIPELINE:
                    return None
                raise
        return reply.config.cookie.cookie

    async def load(self, program: P4Program) -> None:
        """Installs the pipeline, which empties every table."""
        request = p4r.SetForwardingPipelineConfigRequest(
            device_id=self.endpoint.device_id,
            election_id=self._election_id,
            action=p4r.SetForwardingPipelineConfigRequest.VERIFY_AND_COMMIT,
        )
        request.config.p4info.CopyFrom(program.p4info)
        request.config.p4_device_config = program.device_config
        request.config.cookie.cookie = program.cookie
        with self._translated(f"the pipeline for --device-id {self.endpoint.device_id}"):
            await self._stub.SetForwardingPipelineConfig(request, timeout=_READ_SECONDS)

    async def write(self, updates: Sequence[p4r.Update]) -> None:
        """In order, as far as the server keeps the order within a batch."""
        for start in range(0, len(updates), BATCH):
            request = p4r.WriteRequest(updates=updates[start : start + BATCH])
            await self._send(request.SerializeToString())

    async def write_batches(self, batches: Iterable[bytes]) -> None:
        """Serialised requests, in any order. Each is made while the switch works on the last."""
        flying: list[asyncio.Future[None]] = []
        try:
            for batch in batches:
                flying.append(asyncio.ensure_future(self._send(batch)))
                if len(flying) > 1:
                    await flying.pop(0)
            while flying:
                await flying.pop()
        finally:
            # Whoever reads the tables next must not be overtaken by a write.
            await asyncio.gather(*flying, return_exceptions=True)

    async def queue(self, batches: Iterable[bytes]) -> None:
        """As `write_batches`, but leaves the switch a few to work on. `flush` must follow."""
        for batch in batches:
            self._queued.append(asyncio.ensure_future(self._send(batch)))
            await self.flush(leaving=_QUEUED)

    async def flush(self, leaving: int = 0) -> None:
        while len(self._queued) > leaving:
            await self._queued.popleft()

    async def await_queued(self) -> None:
        """For a reader. It leaves any refusal for `flush` to raise."""
        if self._queued:
            await asyncio.wait(self._queued)

    async def _send(self, batch: bytes) -> None:
        with self._translated("a write", batch):
            await self._write(self._header + batch, timeout=_WRITE_SECONDS)

    async def read(self, *entities: p4r.Entity) -> AsyncIterator[Sequence[p4r.Entity]]:
        """A few entities at a time, and between them the event loop gets a turn."""
        request = p4r.ReadRequest(device_id=self.endpoint.device_id, entities=entities)
        with self._translated("a read"):
            call = self._read(request.SerializeToString(), timeout=_READ_SECONDS)
            replies: list[bytes] = [reply async for reply in call]
        for reply in replies:
            for piece in _pieces(reply):
                yield p4r.ReadResponse.FromString(piece).entities
                await asyncio.sleep(0)

    async def read_all(self, *entities: p4r.Entity) -> list[p4r.Entity]:
        return [entity async for some in self.read(*entities) for entity in some]


def _pieces(reply: bytes) -> Iterator[bytes]:
    """Cuts a ReadResponse between its entities, each of which is a tag, a length and a body."""
    start = position = count = 0
    while position < len(reply):
        length = shift = 0
        position += 1
        while (byte := reply[position]) & 0x80:
            length |= (byte & 0x7F) << shift
            position, shift = position + 1, shift + 7
        position += 1 + (length | byte << shift)
        count += 1
        if count == _ENTITIES_IN_A_TURN:
            yield reply[start:position]
            start, count = position, 0
    if count:
        yield reply[start:]


def _first_failure(address: str, error: grpc.aio.AioRpcError, batch: bytes) -> UpdateRefused | None:
    details = (error.trailing_metadata() or {}).get("grpc-status-details-bin")
    if not isinstance(details, bytes):
        return None
    updates = p4r.WriteRequest.FromString(batch).updates
    for update, detail in zip(updates, rpc_status.Status.FromString(details).details, strict=False):
        outcome = p4r.Error.FromString(detail.value)
        if outcome.canonical_code:
            code = rpc_code.Code.Name(rpc_code.Code.ValueType(outcome.canonical_code))
            return UpdateRefused(address, update, code, " ".join(outcome.message.split()))
    return None
