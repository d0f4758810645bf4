"""Answers the P4Runtime calls of a user's clients."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
from finsy.proto import U128, p4r, rpc_code, rpc_status
from google.protobuf.message import DecodeError

from fibmirror.targets.p4runtime.endpoint import ServerEndpoint
from fibmirror.targets.p4runtime.proxy import upstream
from fibmirror.targets.p4runtime.proxy.access import AccessPolicy, RequestDenied
from fibmirror.targets.p4runtime.proxy.clients import ClientElection, StreamClient
from fibmirror.targets.p4runtime.proxy.upstream import UpstreamSwitch
from fibmirror.targets.p4runtime.relay import RelayEnd
from fibmirror.targets.p4runtime.wire import Schema

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {code.value[0]: code for code in grpc.StatusCode}
# Packet-outs and digest acks share the stream with ARP, BFD and BGP, so all clients together get
# this many a second. One that sends faster is made to wait.
_STREAM_RATE = 1000
_STREAM_BURST = 16
_NOT_PRIMARY = "this client is not the primary; open a stream with the highest election id"


class ProxyService:
    """Takes and gives serialised messages, so that a long reply is passed on without parsing."""

    def __init__(
        self, endpoint: ServerEndpoint, election_id: int, schema: Schema, relay: RelayEnd
    ) -> None:
        self.election = ClientElection(endpoint.device_id)
        self._device_id = endpoint.device_id
        self._switch = UpstreamSwitch(endpoint, election_id)
        self._policy = AccessPolicy(schema)
        self._relay = relay
        self._next_send = 0.0

    def handler(self) -> grpc.GenericRpcHandler:
        unary = {
            "Write": self._write,
            "SetForwardingPipelineConfig": self._set_pipeline,
            "GetForwardingPipelineConfig": self._get_pipeline,
            "Capabilities": self._capabilities,
        }
        methods: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(_answering(method))
            for name, method in unary.items()
        }
        methods["Read"] = grpc.unary_stream_rpc_method_handler(_answering(self._read))
        methods["StreamChannel"] = grpc.stream_stream_rpc_method_handler(_answering(self._stream))
        return grpc.method_handlers_generic_handler(upstream.SERVICE, methods)

    def _check_device(self, device_id: int) -> None:
        if device_id != self._device_id:
            raise RequestDenied(
                rpc_code.NOT_FOUND,
                f"there is no device {device_id}; use the device id {self._device_id}",
            )

    async def _capabilities(self, raw: bytes, context: Context) -> bytes:
        return await self._switch.call("Capabilities", raw)

    async def _get_pipeline(self, raw: bytes, context: Context) -> bytes:
        self._check_device(p4r.GetForwardingPipelineConfigRequest.FromString(raw).device_id)
        return await self._switch.call("GetForwardingPipelineConfig", raw)

    async def _set_pipeline(self, raw: bytes, context: Context) -> bytes:
        raise RequestDenied(
            rpc_code.PERMISSION_DENIED,
            "fibmirror loads the pipeline; give yours to `fibmirror run --pipeline`, "
            "and connect without one",
        )

    async def _write(self, raw: bytes, context: Context) -> bytes:
        request = p4r.WriteRequest.FromString(raw)
        self._check_device(request.device_id)
        if not self.election.is_primary(request.role, U128.decode(request.election_id)):
            raise RequestDenied(rpc_code.PERMISSION_DENIED, _NOT_PRIMARY)
        denials = [self._denial(update) for update in request.updates]
        allowed = [u for u, denial in zip(request.updates, denials, strict=True) if denial is None]
        if request.atomicity and len(allowed) < len(denials):
            answers = iter([p4r.Error(canonical_code=rpc_code.ABORTED)] * len(allowed))
        else:
            answers = iter(await self._switch.write(allowed, request.atomicity))
        outcomes = [next(answers) if denial is None else denial for denial in denials]
        if failed := [each for each in outcomes if each.canonical_code]:
            # P4Runtime §13.3: UNKNOWN, with an outcome for every update.
            status = rpc_status.Status(code=rpc_code.UNKNOWN, message=failed[0].message)
            for outcome in outcomes:
                status.details.add().Pack(outcome)
            await _abort(context, status.code, status.message, status.SerializeToString())
        return b""

    def _denial(self, update: p4r.Update) -> p4r.Error | None:
        try:
            self._policy.check_write(update.entity)
        except RequestDenied as denial:
            return p4r.Error(canonical_code=denial.code, message=str(denial))
        return None

    async def _read(self, raw: bytes, context: Context) -> None:
        request = p4r.ReadRequest.FromString(raw)
        self._check_device(request.device_id)
        wanted = [each for entity in request.entities for each in self._policy.narrow_read(entity)]
        async for reply in self._switch.read(wanted):
            await context.write(reply)

    async def _stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        client = StreamClient()
        try:
            async with _sending(client, context):
                async for raw in requests:
                    request = p4r.StreamMessageRequest.FromString(raw)
                    if request.HasField("arbitration"):
                        self._check_device(request.arbitration.device_id)
                        self.election.bid(client, request.arbitration)
                    else:
                        await self._pass_on(client, request)
        finally:
            self.election.leave(client)

    async def _pass_on(self, client: StreamClient, request: p4r.StreamMessageRequest) -> None:
        now = time.monotonic()
        self._next_send = max(self._next_send, now - _STREAM_BURST / _STREAM_RATE)
        self._next_send += 1 / _STREAM_RATE
        await asyncio.sleep(self._next_send - now)
        try:
            if not self.election.leads(client):
                raise RequestDenied(rpc_code.PERMISSION_DENIED, _NOT_PRIMARY)
            if request.HasField("packet"):
                self._policy.check_packet(request.packet)
            elif not request.HasField("digest_ack"):
                raise RequestDenied(rpc_code.UNIMPLEMENTED, "send a packet or a digest_ack")
            if not self._relay.send(request.SerializeToString()):
                raise RequestDenied(rpc_code.RESOURCE_EXHAUSTED, "the switch did not take it")
        except RequestDenied as denial:
            report = p4r.StreamMessageResponse()
            report.error.canonical_code, report.error.message = denial.code, str(denial)
            kind = {"packet": "packet_out", "digest_ack": "digest_list_ack"}
            getattr(
                report.error, kind.get(request.WhichOneof("update") or "", "other")
            ).SetInParent()
            client.offer(report.SerializeToString())


@asynccontextmanager
async def _sending(client: StreamClient, context: Context) -> AsyncIterator[None]:
    async def send() -> None:
        while True:
            await context.write(await client.next_message())

    sender = asyncio.create_task(send())
    try:
        yield
    finally:
        sender.cancel()
        await asyncio.gather(sender, return_exceptions=True)


def _answering(
    method: Callable[[Any, Context], Awaitable[Any]],
) -> Callable[[Any, Context], Awaitable[Any]]:
    """Ends the call with the status of a denial, or with the switch's own."""

    async def answer(request: Any, context: Context) -> Any:
        try:
            return await method(request, context)
        except RequestDenied as denial:
            await _abort(context, denial.code, str(denial))
        except DecodeError:
            await _abort(context, rpc_code.INVALID_ARGUMENT, "the request is not P4Runtime")
        except grpc.aio.AioRpcError as error:
            code = error.code().value[0]
            await _abort(context, code, error.details() or "", upstream.details(error))

    return answer


async def _abort(context: Context, code: int, message: str, details: bytes = b"") -> None:
    await context.abort(_CODES[code], message, ((upstream.DETAILS, details),) if details else ())
