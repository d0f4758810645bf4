"""The punt process: packet-in to the port netdevs, and what Linux sends on them to packet-out.

It is a process of its own so that no bulk route work can delay ARP, BFD or BGP. It prints PRIMARY
once it is that, or else one line on why it ended, and it ends when its input closes.
"""

import os
import selectors
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import grpc
from finsy.proto import p4r, p4r_grpc, rpc_code

from fibmirror.targets.p4runtime import channel
from fibmirror.targets.p4runtime.program import Program
from fibmirror.targets.p4runtime.wire import shortest

PRIMARY = "primary"

_ETH_P_ALL = 3
_SOL_PACKET, _AUXDATA, _IGNORE_OUTGOING = 263, 8, 23
_AUX = struct.Struct("=I12xHH")
_HAS_TAG = 1 << 4
_MACS = 12


def _open(link: str) -> socket.socket:
    handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    handle.setsockopt(_SOL_PACKET, _AUXDATA, 1)
    handle.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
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


class Bridge:
    def __init__(self, far_ends: dict[int, str]) -> None:
        self._handles = {number: _open(link) for number, link in far_ends.items()}
        self._fields = {
            (header.preamble.name, field.name): field.id
            for header in Program.load().p4info.controller_packet_metadata
            for field in header.metadata
        }

    def requests(self) -> Iterator[p4r.StreamMessageRequest]:
        """gRPC pulls from this at the switch's pace, so the sockets' buffers are the only queue."""
        bid = p4r.MasterArbitrationUpdate(
            device_id=channel.DEVICE_ID, election_id=channel.ELECTION_ID
        )
        yield p4r.StreamMessageRequest(arbitration=bid)
        selector = selectors.DefaultSelector()
        for number, handle in self._handles.items():
            selector.register(handle, selectors.EVENT_READ, number)
        while True:
            for ready, _ in selector.select():
                # A socket reports once that its link went down, and works again when it is up.
                with suppress(OSError):
                    packet = p4r.PacketOut(payload=_receive(self._handles[ready.data]))
                    for name, value in (("padding", 0), ("port", ready.data)):
                        field = self._fields["packet_out", name]
                        packet.metadata.add(metadata_id=field, value=shortest(value))
                    yield p4r.StreamMessageRequest(packet=packet)

    def deliver(self, packet: p4r.PacketIn) -> None:
        """A port that is unknown, down or backed up drops the frame, as a NIC would."""
        field = self._fields["packet_in", "port"]
        port = next((each.value for each in packet.metadata if each.metadata_id == field), None)
        if port and (handle := self._handles.get(int.from_bytes(port, "big"))):
            with suppress(OSError):
                handle.send(packet.payload)


def _serve(address: str, bridge: Bridge) -> str:
    """Returns why it ended."""
    connection = grpc.insecure_channel(address, channel.OPTIONS)
    try:
        grpc.channel_ready_future(connection).result(channel.CONNECT_SECONDS)
    except grpc.FutureTimeoutError:
        return channel.unreachable(address)
    primary = False
    try:
        for reply in p4r_grpc.P4RuntimeStub(connection).StreamChannel(bridge.requests()):
            if reply.HasField("packet"):
                bridge.deliver(reply.packet)
            elif reply.HasField("arbitration"):
                if reply.arbitration.status.code != rpc_code.OK:
                    return (
                        f"a client with a higher election id controls the switch at {address}; "
                        "stop it, or have it join with election id 0,1"
                    )
                if not primary:
                    print(PRIMARY, flush=True)
                primary = True
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
            return f"another fibmirror controls the switch at {address}; stop it first"
    return channel.unreachable(address)


def _leave() -> NoReturn:
    """gRPC's threads would hold up a normal exit."""
    os._exit(0)


def main() -> None:
    def follow_parent() -> None:
        sys.stdin.buffer.read()
        _leave()

    threading.Thread(target=follow_parent, daemon=True).start()
    address, *ports = sys.argv[1:]
    far_ends = {int(number): link for number, _, link in (each.partition("=") for each in ports)}
    try:
        print(_serve(address, Bridge(far_ends)), flush=True)
    except OSError as error:
        print(f"cannot open the port netdevs: {error.strerror}; CAP_NET_RAW is needed", flush=True)
    _leave()


if __name__ == "__main__":
    main()
