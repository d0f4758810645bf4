"""Runs the punt process, which carries frames between the switch's CPU port and the netdevs.

It is a process of its own so that no bulk route work can delay ARP, BFD or BGP, and it outlives the
controller so that they survive a restart. It tells each controller its election id once it is the
primary, and why it ends. It is told its ports, which may change while it runs, and it sends no
packet until it is told that the pipeline is loaded.

It has no queue of its own. Packet-in waits in the stream's window, which is fixed, and then in the
switch. Packet-out waits in each port's socket buffer, from which gRPC pulls at the switch's pace.

What is for a user's own controller goes to one relay, the copies of frames go to another, and the
punts of full tables are shown to a third. None ever makes this process wait.
"""

import errno
import json
import os
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

import grpc
from finsy.proto import p4i, p4r, rpc_code

from fibmirror.errors import FibmirrorError, TargetError
from fibmirror.pipeline.reasons import USER_REASONS, Reason
from fibmirror.process import resident
from fibmirror.process.resident import Resident
from fibmirror.targets.p4runtime import arbitration, relay
from fibmirror.targets.p4runtime.endpoint import ServerEndpoint
from fibmirror.targets.p4runtime.jumbo import JumboFilter
from fibmirror.targets.p4runtime.matches import number, padded
from fibmirror.targets.p4runtime.relay import RelayEnd
from fibmirror.traffic.copies import SAMPLE_BYTES

_LOOK_AROUND_SECONDS = 1
_ETH_P_ALL = 3
_SOL_PACKET, _AUXDATA, _IGNORE_OUTGOING = 263, 8, 23
_AUX = struct.Struct("=I12xHH")
_HAS_TAG = 1 << 4
_MACS = 12
_QUEUE_BYTES = 256 << 10
_FIXED_WINDOW = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", _QUEUE_BYTES)
_SO_RCVBUFFORCE = 33
_BY_COVERS = Reason.TABLE_FULL, Reason.RP_FILTER


def _open(link: str) -> socket.socket:
    handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    handle.setsockopt(_SOL_PACKET, _AUXDATA, 1)
    handle.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
    # The kernel charges a frame about a kilobyte more than its length.
    with suppress(PermissionError):
        handle.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 4 * _QUEUE_BYTES)
    handle.bind((link, _ETH_P_ALL))
    handle.setblocking(False)
    return handle


def _receive(handle: socket.socket) -> bytes:
    """The next frame, with the VLAN tag that the kernel took out put back."""
    frame, extras, _, _ = handle.recvmsg(1 << 16, socket.CMSG_SPACE(_AUX.size))
    status, control, protocol = _AUX.unpack(extras[0][2])
    if status & _HAS_TAG:
        return frame[:_MACS] + struct.pack("!HH", protocol, control) + frame[_MACS:]
    return frame


class Wiring(NamedTuple):
    """The ids of the fields in the pipeline's packet-in and packet-out headers."""

    in_port: int
    out_port: int
    out_fields: list[tuple[int, int]]  # each with its width in bits
    header_bytes: tuple[int, int]  # of a packet-in, and of a packet-out
    in_reason: int  # 0 if there is none

    @staticmethod
    def of(p4info: p4i.P4Info) -> "Wiring":
        fields = {
            (header.preamble.name, field.name): field
            for header in p4info.controller_packet_metadata
            for field in header.metadata
        }
        for header in ("packet_in", "packet_out"):
            if (header, "port") not in fields:
                raise FibmirrorError(f"the pipeline has no {header} header with a field `port`")
        every = [(f.id, f.bitwidth) for (header, _), f in fields.items() if header == "packet_out"]
        in_bytes, out_bytes = (
            sum(f.bitwidth for (header, _), f in fields.items() if header == name) // 8
            for name in ("packet_in", "packet_out")
        )
        ports = fields["packet_in", "port"].id, fields["packet_out", "port"].id
        reason = fields.get(("packet_in", "reason"))
        return Wiring(*ports, every, (in_bytes, out_bytes), reason.id if reason else 0)


class Bridge:
    def __init__(
        self,
        wiring: Wiring,
        loaded: threading.Event,
        jumbo: JumboFilter,
        proxy: RelayEnd,
    ) -> None:
        self._wiring = wiring
        self._proxy = proxy
        self.copies: RelayEnd | None = None
        self.punts: RelayEnd | None = None
        self._loaded = loaded
        self._jumbo = jumbo
        self._handles: dict[int, socket.socket] = {}
        self.indexes: dict[int, int] = {}  # of the far ends, by port
        self._selector = selectors.EpollSelector()
        self._selector.register(proxy, selectors.EVENT_READ)

    def carry(self, far_ends: Sequence[tuple[int, str, int]]) -> None:
        """Runs beside the threads that carry frames, so a socket closes with its last user."""
        wanted = {port: index for port, _, index in far_ends}
        for port, _ in self.indexes.items() - wanted.items():
            self._selector.unregister(self._handles.pop(port))
            del self.indexes[port]
        for port, link, index in (each for each in far_ends if each[0] not in self.indexes):
            try:
                handle = _open(link)
            except OSError as error:
                # A port that someone deleted must not keep the others from working.
                if error.errno != errno.ENODEV:
                    raise
            else:
                self._handles[port], self.indexes[port] = handle, index
                data = handle, self._packet_out(port)
                self._selector.register(handle, selectors.EVENT_READ, data)

    def _packet_out(self, port: int) -> p4r.StreamMessageRequest:
        request = p4r.StreamMessageRequest()
        for field, bits in self._wiring.out_fields:
            value = port if field == self._wiring.out_port else 0
            request.packet.metadata.add(metadata_id=field, value=padded(value, bits))
        return request

    def requests(self) -> Iterator[p4r.StreamMessageRequest]:
        """Takes one frame from each port in turn. gRPC serialises one before it takes the next."""
        while True:
            for ready, _ in self._selector.select():
                # BMv2 ends the stream on a packet that comes while it loads its first pipeline.
                self._loaded.wait()
                if ready.data is None:
                    with suppress(BlockingIOError):
                        relayed = p4r.StreamMessageRequest.FromString(self._proxy.receive())
                        if self._jumbo.admits_out(relayed.packet.payload):
                            yield relayed
                    continue
                handle, request = ready.data
                try:
                    request.packet.payload = frame = _receive(handle)
                except OSError:
                    continue  # A socket reports once that its link went down, and then works again.
                if self._jumbo.admits_out(frame):
                    yield request

    def deliver(self, reply: p4r.StreamMessageResponse) -> None:
        """A port that is unknown, down or backed up drops the frame, as a NIC would.

        What is not a packet, such as a digest, has no fields here and so goes to the proxy.
        """
        packet = reply.packet
        if not self._jumbo.admits_in(packet.payload):
            return
        fields = {each.metadata_id: each.value for each in packet.metadata}
        reason = number(fields.get(self._wiring.in_reason, b""))
        if reason == relay.COPY_REASON:
            if copies := self.copies:
                copies.send(relay.STAMP.pack(time.time_ns()) + packet.payload)
            return
        if not fields or reason in USER_REASONS:
            self._proxy.send(reply.SerializeToString())
            return
        with suppress(OSError, KeyError):
            port = number(fields[self._wiring.in_port])
            if reason in _BY_COVERS and (punts := self.punts):
                punts.send(relay.PUNT_HEAD.pack(port, reason) + packet.payload[:SAMPLE_BYTES])
            self._handles[port].send(packet.payload)


def _serve(endpoint: ServerEndpoint, bridge: Bridge, announce: Callable[[int], None]) -> str:
    """Returns why it ended."""
    primacy = arbitration.claim(endpoint, endpoint.dial(_FIXED_WINDOW), bridge.requests)
    announce(primacy.election_id)
    with suppress(grpc.RpcError):
        for reply in primacy.replies:
            if not reply.HasField("arbitration"):
                bridge.deliver(reply)
            elif reply.arbitration.status.code != rpc_code.OK:
                return arbitration.outbid(endpoint)
    return endpoint.unreachable()


def _leave() -> NoReturn:
    """gRPC's threads would hold up a normal exit."""
    os._exit(0)


def main() -> None:
    home, loaded, primary = Resident(), threading.Event(), resident.Message()
    endpoint, wiring = map(json.loads, home.arguments)
    own_end, proxys_end = relay.pair()
    jumbo = JumboFilter(endpoint["server"], *Wiring(*wiring).header_bytes)
    bridge = Bridge(Wiring(*wiring), loaded, jumbo, own_end)

    def announce(election_id: int) -> None:
        primary["primary"] = election_id
        home.tell(primary, proxys_end.fileno())

    def is_needless() -> bool:
        present = dict(socket.if_nameindex())
        return present.keys().isdisjoint(bridge.indexes.values()) or resident.deserted()

    def follow_controllers() -> None:
        try:
            while not home.dismissed:
                busy, _, _ = select.select(home.filenos(), (), (), _LOOK_AROUND_SECONDS)
                for message in home.receive():
                    if "ports" in message:
                        bridge.carry(message["ports"])
                    elif "copies" in message:
                        bridge.copies = RelayEnd(socket.socket(fileno=message["fd"]))
                    elif "punts" in message:
                        bridge.punts = RelayEnd(socket.socket(fileno=message["fd"]))
                    elif "loaded" in message:
                        (loaded.set if message["loaded"] else loaded.clear)()
                    elif primary:
                        home.tell(primary, proxys_end.fileno())
                if primary and jumbo.dropped != primary.get("too_long", 0):
                    primary["too_long"] = jumbo.dropped
                    home.tell(primary, proxys_end.fileno())
                if not (busy or home.attended) and is_needless():
                    return
        except OSError as error:
            cause = f"cannot open the port netdevs: {error.strerror}; CAP_NET_RAW is needed"
            home.tell({"ended": cause})
        finally:
            _leave()

    threading.Thread(target=follow_controllers, daemon=True).start()
    try:
        cause = _serve(ServerEndpoint(**endpoint), bridge, announce)
    except TargetError as error:
        cause = str(error)
    home.tell({"ended": cause})
    _leave()


if __name__ == "__main__":
    main()
