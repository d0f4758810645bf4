"""Elects a primary among the proxy's clients, and queues the stream's messages for each.

Each role has a primary of its own, with the same access as any other. As on PI, the highest
election id that is connected wins.
"""

import asyncio
from collections import deque

from finsy.proto import U128, p4r, rpc_code

from fibmirror.targets.p4runtime.proxy.access import RequestDenied

_MOST_CLIENTS = 16
_QUEUE_BYTES = 2 << 20
# So that a queue of short messages is bounded in memory too.
_MESSAGE_OVERHEAD = 64


class StreamClient:
    """One StreamChannel call. Nothing that is given to it waits for the client to read."""

    def __init__(self) -> None:
        self.role = ""
        self.election_id = 0
        self._arbitration = b""
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._dropped = 0
        self._wake = asyncio.Event()

    def announce(self, update: p4r.MasterArbitrationUpdate) -> None:
        """It goes ahead of the queue, and replaces one that has not been sent."""
        self._arbitration = p4r.StreamMessageResponse(arbitration=update).SerializeToString()
        self._wake.set()

    def offer(self, message: bytes) -> None:
        if self._queued_bytes >= _QUEUE_BYTES:
            self._dropped += 1
            return
        self._queue.append(message)
        self._queued_bytes += len(message) + _MESSAGE_OVERHEAD
        self._wake.set()

    async def next_message(self) -> bytes:
        while not (self._arbitration or self._queue or self._dropped):
            self._wake.clear()
            await self._wake.wait()
        if self._arbitration:
            message, self._arbitration = self._arbitration, b""
        elif self._queue:
            message = self._queue.popleft()
            self._queued_bytes -= len(message) + _MESSAGE_OVERHEAD
        else:
            report = p4r.StreamMessageResponse()
            report.error.canonical_code = rpc_code.RESOURCE_EXHAUSTED
            report.error.message = f"{self._dropped} messages were dropped; read the stream faster"
            report.error.other.SetInParent()
            message, self._dropped = report.SerializeToString(), 0
        return message


class ClientElection:
    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self._clients: list[StreamClient] = []
        self._primaries: dict[str, StreamClient] = {}

    def bid(self, client: StreamClient, update: p4r.MasterArbitrationUpdate) -> None:
        role, election_id = update.role.name, U128.decode(update.election_id)
        if update.role.HasField("config"):
            raise RequestDenied(
                rpc_code.INVALID_ARGUMENT, "a role's config is not supported; leave it out"
            )
        if client in self._clients and role != client.role:
            raise RequestDenied(rpc_code.FAILED_PRECONDITION, "a stream cannot change its role")
        if any(x is not client and x.election_id == election_id for x in self._of_role(role)):
            raise RequestDenied(
                rpc_code.INVALID_ARGUMENT,
                "another client has this election id; choose another id or another role",
            )
        if client not in self._clients:
            if len(self._clients) == _MOST_CLIENTS:
                raise RequestDenied(
                    rpc_code.RESOURCE_EXHAUSTED, f"{_MOST_CLIENTS} clients are connected; end one"
                )
            self._clients.append(client)
        client.role, client.election_id = role, election_id
        if not self._elect(role):
            self._announce(client)

    def leave(self, client: StreamClient) -> None:
        if client in self._clients:
            self._clients.remove(client)
            self._elect(client.role)

    def is_primary(self, role: str, election_id: int) -> bool:
        return role in self._primaries and self._primaries[role].election_id == election_id

    def leads(self, client: StreamClient) -> bool:
        return self._primaries.get(client.role) is client

    def publish(self, message: bytes) -> None:
        for client in self._primaries.values():
            client.offer(message)

    def _of_role(self, role: str) -> list[StreamClient]:
        return [each for each in self._clients if each.role == role]

    def _elect(self, role: str) -> bool:
        """Whether the role has another primary now, which all of its clients are then told."""
        clients, former = self._of_role(role), self._primaries.pop(role, None)
        if clients:
            self._primaries[role] = max(clients, key=lambda each: each.election_id)
        changed = self._primaries.get(role) is not former
        for each in clients if changed else ():
            self._announce(each)
        return changed

    def _announce(self, client: StreamClient) -> None:
        primary = self._primaries[client.role]
        update = p4r.MasterArbitrationUpdate(
            device_id=self._device_id,
            role=p4r.Role(name=client.role) if client.role else None,
            election_id=U128.encode(primary.election_id),
        )
        update.status.code = rpc_code.OK if client is primary else rpc_code.ALREADY_EXISTS
        client.announce(update)
