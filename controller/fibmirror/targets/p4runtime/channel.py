"""The calls of P4Runtime that are not on the stream. gRPC's types and errors end here."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from finsy.proto import p4r, p4r_grpc, rpc_code, rpc_status

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime.program import Program

DEVICE_ID = 0
# Low, so that a tool which is asked to take over can. A backup, as `make shell` is, bids less.
ELECTION_ID = p4r.Uint128(high=0, low=1000)
BATCH = 1000
CONNECT_SECONDS = 5

OPTIONS = (
    # A whole table comes back as one message, and a failed batch with a status for each update.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_metadata_size", 8192 + 200 * BATCH),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),
)
_WRITE_SECONDS = 60
_READ_SECONDS = 600


def unreachable(address: str) -> str:
    return (
        f"no P4Runtime switch answers at {address}; start simple_switch_grpc with --no-p4 and "
        "`-- --cpu-port 255`, or correct --grpc"
    )


async def reach(address: str) -> None:
    """Allows a few seconds, since a switch is often started just before its controller."""
    async with grpc.aio.insecure_channel(address, OPTIONS) as connection:
        try:
            await asyncio.wait_for(connection.channel_ready(), CONNECT_SECONDS)
        except asyncio.TimeoutError:
            raise TargetError(unreachable(address)) from None


class Channel:
    def __init__(self, address: str) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, OPTIONS)
        self._stub: p4r_grpc.P4RuntimeAsyncStub = p4r_grpc.P4RuntimeStub(self._channel)

    async def close(self) -> None:
        await self._channel.close(None)

    @contextmanager
    def _translated(self, doing: str) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                raise TargetError(unreachable(self._address)) from None
            cause = _first_failure(error) or error.details() or error.code().name
            raise TargetError(f"the switch at {self._address} refused {doing}: {cause}") from None
        except grpc.aio.UsageError:
            raise TargetError(unreachable(self._address)) from None

    async def load(self, program: Program) -> None:
        """Installs the pipeline, which empties every table."""
        request = p4r.SetForwardingPipelineConfigRequest(
            device_id=DEVICE_ID,
            election_id=ELECTION_ID,
            action=p4r.SetForwardingPipelineConfigRequest.VERIFY_AND_COMMIT,
        )
        request.config.p4info.CopyFrom(program.p4info)
        request.config.p4_device_config = program.device_config
        request.config.cookie.cookie = program.cookie
        with self._translated("the pipeline"):
            await self._stub.SetForwardingPipelineConfig(request, timeout=_READ_SECONDS)

    async def write(self, request: p4r.WriteRequest) -> None:
        request.device_id = DEVICE_ID
        request.election_id.CopyFrom(ELECTION_ID)
        with self._translated("a write"):
            await self._stub.Write(request, timeout=_WRITE_SECONDS)

    async def read(self, *entities: p4r.Entity) -> list[p4r.ReadResponse]:
        request = p4r.ReadRequest(device_id=DEVICE_ID, entities=entities)
        with self._translated("a read"):
            return [reply async for reply in self._stub.Read(request, timeout=_READ_SECONDS)]


def _first_failure(error: grpc.aio.AioRpcError) -> str:
    details = error.trailing_metadata().get("grpc-status-details-bin")
    if not isinstance(details, bytes):
        return ""
    for position, detail in enumerate(rpc_status.Status.FromString(details).details):
        outcome = p4r.Error.FromString(detail.value)
        if outcome.canonical_code:
            code = rpc_code.Code.Name(rpc_code.Code.ValueType(outcome.canonical_code))
            return f"update {position} was {code} ({outcome.message})"
    return ""
