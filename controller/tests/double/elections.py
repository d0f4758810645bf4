"""Tracks the streams and elects the primary, by the rules of the specification."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

import grpc
from finsy.proto import U128, p4r, rpc_code

from double.checks import StatusError, require

Replies = queue.SimpleQueue[p4r.StreamMessageResponse | StatusError | None]


class Elections:
    def __init__(self, device_id: int, can_send: Callable[[p4r.PacketOut], bool]) -> None:
        self.packets_out: queue.Queue[p4r.PacketOut] = queue.Queue()
        self.bids = 0
        self._device_id, self._can_send = device_id, can_send
        self._streams: dict[int, Replies] = {}
        self._highest = 0
        self._lock = threading.RLock()

    @property
    def primary(self) -> int | None:
        """No backup is promoted when the primary leaves."""
        return self._highest if self._highest in self._streams else None

    def join(self, election_id: int, replies: Replies | None = None) -> None:
        with self._lock:
            require(election_id not in self._streams, "the election id is in use")
            self._streams[election_id] = replies or queue.SimpleQueue()
            self._highest = max(self._highest, election_id)
            self.bids += 1
            self._announce(election_id, election_id == self._highest)

    def leave(self, election_id: int) -> None:
        with self._lock:
            was_primary = election_id == self.primary
            self._streams.pop(election_id).put(None)
            self._announce(election_id, was_primary)

    def _announce(self, mover: int, to_all: bool) -> None:
        for election_id, replies in self._streams.items():
            reply = p4r.StreamMessageResponse()
            reply.arbitration.election_id.CopyFrom(U128.encode(self._highest))
            if election_id != self.primary:
                vacant = self.primary is None
                reply.arbitration.status.code = (
                    rpc_code.NOT_FOUND if vacant else rpc_code.ALREADY_EXISTS
                )
            if to_all or election_id == mover:
                replies.put(reply)

    def packet_in(self, packet: p4r.PacketIn) -> None:
        self._streams[self._highest].put(p4r.StreamMessageResponse(packet=packet))

    def serve(
        self, requests: Iterator[p4r.StreamMessageRequest]
    ) -> Iterator[p4r.StreamMessageResponse]:
        replies: Replies = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(requests, replies), daemon=True).start()
        while (reply := replies.get()) is not None:
            if isinstance(reply, StatusError):
                raise reply
            yield reply

    def _listen(self, requests: Iterator[p4r.StreamMessageRequest], replies: Replies) -> None:
        joined = None
        try:
            with suppress(grpc.RpcError):
                for request in requests:
                    if request.HasField("arbitration"):
                        ours = request.arbitration.device_id == self._device_id
                        require(ours, "no such device", grpc.StatusCode.NOT_FOUND)
                        self.join(
                            election_id := U128.decode(request.arbitration.election_id), replies
                        )
                        joined = election_id
                    elif joined == self.primary and self._can_send(request.packet):
                        self.packets_out.put(request.packet)
        except StatusError as refusal:
            replies.put(refusal)
        if joined is not None:
            self.leave(joined)
        replies.put(None)
