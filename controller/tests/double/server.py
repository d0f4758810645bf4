"""Serves P4Runtime on loopback, and injects the faults that a test asks for."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import grpc
from finsy.proto import U128, gnmi_grpc, p4r, p4r_grpc, rpc_status
from grpc import StatusCode

from double import checks, configs
from double.checks import StatusError, require
from double.elections import Elections
from double.ports import GnmiPorts
from double.store import EntryStore
from fibmirror.mininet.namespace import Namespace

# Stratum's `packet_receive_channel_` in bfrt_packetio_manager.cc, which drops when it is full, and
# the receive ring in open-p4studio's bf_switchd.c.
STRATUM_QUEUE, SDE_QUEUE = 128, 1008
_DMA_BUFFER = 2048  # also in bf_switchd.c


class Double:
    """With `ports` it is Stratum, device 1, with gNMI. Without, the SDE's server, device 0."""

    def __init__(
        self,
        ports: Mapping[str, int] | None = None,
        namespace: Namespace | None = None,
        credentials: grpc.ServerCredentials | None = None,
    ) -> None:
        self.device_id = 0 if ports is None else 1
        self.punt_queue = SDE_QUEUE if ports is None else STRATUM_QUEUE
        self.elections = Elections(self.device_id, self._can_send)
        self.ports = GnmiPorts(ports or {})
        self.limits: dict[str, int] = {}
        self.loads: list[configs.Unpacked] = []
        self.cookie = 0
        self.writes: list[p4r.WriteRequest] = []
        self.refusals: list[str] = []
        # Either may raise Refusal: the first for one update, the second in place of the reply.
        self.before_update: Callable[[p4r.Update], None] = lambda update: None
        self.before_reply: Callable[[p4r.WriteRequest], None] = lambda request: None
        self.while_loading: Callable[[], None] = lambda: None
        self._store: EntryStore | None = None
        self._lock = threading.Lock()
        options = [("grpc.max_receive_message_length", 256 << 20)]
        if ports is not None:
            # As Stratum. By default gRPC would hang up on the driver's keepalives after 45 s.
            options.append(("grpc.http2.min_ping_interval_without_data_ms", 10_000))
        self._server = grpc.server(ThreadPoolExecutor(16), options=options)
        service: Any = self
        p4r_grpc.add_P4RuntimeServicer_to_server(service, self._server)
        if ports is not None:
            service = self.ports
            gnmi_grpc.add_gNMIServicer_to_server(service, self._server)
        with namespace.entered() if namespace else nullcontext():
            if credentials:
                number = self._server.add_secure_port("127.0.0.1:0", credentials)
            else:
                number = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{number}"
        self._server.start()

    def close(self) -> None:
        self._server.stop(0).wait()

    @property
    def store(self) -> EntryStore:
        if self._store is None:
            raise StatusError(StatusCode.FAILED_PRECONDITION, "no pipeline")
        return self._store

    def punt(self, port: int, frame: bytes) -> None:
        """Stratum takes only a packet's first buffer: `HandlePacketRx` in bf_sde_wrapper.cc."""
        fields = self.store.packet_header("packet_in").metadata
        limit = _DMA_BUFFER - sum(field.bitwidth for field in fields) // 8
        packet = p4r.PacketIn(payload=frame[:limit] if self.device_id else frame)
        for field in fields:
            value = (port * (field.name == "port")).to_bytes((field.bitwidth + 7) // 8, "big")
            packet.metadata.add(metadata_id=field.id, value=value)
        self.elections.packet_in(packet)

    def _can_send(self, packet: p4r.PacketOut) -> bool:
        """The SDE's PI copies a field's whole width from its value, however short that is.

        See `PacketOutMutate` in proto/frontend/src/packet_io_mgr.cpp. Its driver sends only
        what fits one buffer: `packet_send_to_pkt_mgr` in bf-drivers/src/pi/pi_packet.c.
        """
        try:
            if not self.device_id and self._store:
                header = self._store.packet_header("packet_out")
                widths = {field.id: field.bitwidth for field in header.metadata}
                for each in packet.metadata:
                    checks.full_width(each.value, widths[each.metadata_id])
                length = sum(widths.values()) // 8 + len(packet.payload)
                require(length <= _DMA_BUFFER, "a packet-out that is too long")
        except StatusError as refusal:
            self.refusals.append(str(refusal))
            return False
        return True

    @contextmanager
    def _call(self, request: Any, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            with self._lock:
                require(request.device_id == self.device_id, "no such device", StatusCode.NOT_FOUND)
                if hasattr(request, "election_id"):
                    primary = U128.decode(request.election_id) == self.elections.primary
                    require(primary, "not the primary", StatusCode.PERMISSION_DENIED)
                yield
        except StatusError as refusal:
            context.abort(refusal.code, str(refusal))

    def StreamChannel(
        self, requests: Iterator[p4r.StreamMessageRequest], context: grpc.ServicerContext
    ) -> Iterator[p4r.StreamMessageResponse]:
        try:
            yield from self.elections.serve(requests)
        except StatusError as refusal:
            context.abort(refusal.code, str(refusal))

    def SetForwardingPipelineConfig(
        self, request: p4r.SetForwardingPipelineConfigRequest, context: grpc.ServicerContext
    ) -> p4r.SetForwardingPipelineConfigResponse:
        with self._call(request, context):
            require(request.action == request.VERIFY_AND_COMMIT, "", StatusCode.UNIMPLEMENTED)
            unpack = configs.for_stratum if self.device_id else configs.for_sde
            self.while_loading()
            self.loads.append(unpack(request.config.p4_device_config))
            self._store = EntryStore(request.config.p4info, self.limits, is_sde=not self.device_id)
            self.cookie = request.config.cookie.cookie
        return p4r.SetForwardingPipelineConfigResponse()

    def GetForwardingPipelineConfig(
        self, request: p4r.GetForwardingPipelineConfigRequest, context: grpc.ServicerContext
    ) -> p4r.GetForwardingPipelineConfigResponse:
        reply = p4r.GetForwardingPipelineConfigResponse()
        with self._call(request, context):
            require(self.store and request.response_type == request.COOKIE_ONLY, "only the cookie")
            reply.config.cookie.cookie = self.cookie
        return reply

    def Write(self, request: p4r.WriteRequest, context: grpc.ServicerContext) -> p4r.WriteResponse:
        with self._call(request, context):
            require(request.atomicity == request.CONTINUE_ON_ERROR, "", StatusCode.UNIMPLEMENTED)
            self.writes.append(request)
            # A server may reorder a batch, so this one does.
            outcomes = [self._attempt(self.store, each) for each in reversed(request.updates)][::-1]
            self.before_reply(request)
            if any(outcome.canonical_code for outcome in outcomes):
                status = rpc_status.Status(code=StatusCode.UNKNOWN.value[0])
                for outcome in outcomes:
                    status.details.add().Pack(outcome)
                details = "grpc-status-details-bin", status.SerializeToString()
                context.set_trailing_metadata((details,))
                raise StatusError(StatusCode.UNKNOWN, "one or more updates failed")
        return p4r.WriteResponse()

    def _attempt(self, store: EntryStore, update: p4r.Update) -> p4r.Error:
        try:
            self.before_update(update)
            store.write(update)
        except StatusError as refusal:
            self.refusals.append(str(refusal))
            return p4r.Error(canonical_code=refusal.code.value[0], message=str(refusal))
        return p4r.Error()

    def Read(
        self, request: p4r.ReadRequest, context: grpc.ServicerContext
    ) -> Iterator[p4r.ReadResponse]:
        with self._call(request, context):
            replies = [p4r.ReadResponse(entities=self.store.read(e)) for e in request.entities]
        yield from replies

    def Capabilities(self, request: Any, context: grpc.ServicerContext) -> Any:
        return p4r.CapabilitiesResponse(p4runtime_api_version="1.3.0")
