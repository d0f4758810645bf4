"""Makes this client a switch's primary controller.

Every fibmirror bids the same election id, and a switch refuses an id that is in use. That is what
keeps a second controller out, wherever it runs.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from finsy.proto import U128, p4r, p4r_grpc, rpc_code

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime.endpoint import CONNECT_SECONDS, ServerEndpoint

# Low, so that a tool which is asked to take over can. A backup, as `make shell` is, bids less.
ELECTION_ID = 1000
# The switch takes a moment to notice that a killed controller's stream has closed.
_LINGER_SECONDS = 3
_RETRY_SECONDS = 0.05
_ANSWER_SECONDS = 60

Requests = Callable[[], Iterator[p4r.StreamMessageRequest]]


class Primacy(NamedTuple):
    election_id: int
    replies: Any  # gRPC's call, which iterates over the stream


def outbid(endpoint: ServerEndpoint) -> str:
    return (
        f"a client with a higher election id controls the switch at {endpoint.address}; "
        "stop it, or have it join with election id 0,1"
    )


def claim(endpoint: ServerEndpoint, connection: grpc.Channel, then: Requests) -> Primacy:
    """Blocks. `then` gives what is sent on the stream once it is the primary's."""
    _await_switch(endpoint, connection)
    election_id, deadline = ELECTION_ID, time.monotonic() + _LINGER_SECONDS
    while True:
        try:
            replies, answer = _bid(endpoint, connection, election_id, then)
        except grpc.RpcError as error:
            in_use = error.code() is grpc.StatusCode.INVALID_ARGUMENT
            cause = _refusal(endpoint, error)
            if not in_use:
                raise TargetError(cause) from None
        else:
            if answer.status.code == rpc_code.OK:
                return Primacy(election_id, replies)
            cause = outbid(endpoint)
            if answer.status.code == rpc_code.NOT_FOUND:
                # The last primary has gone, and only an id as high as its own succeeds it.
                election_id = max(election_id, U128.decode(answer.election_id))
        if time.monotonic() > deadline:
            raise TargetError(cause)
        time.sleep(_RETRY_SECONDS)


def _await_switch(endpoint: ServerEndpoint, connection: grpc.Channel) -> None:
    """Any answer will do. To watch the channel's state instead would delay its close by 0.2 s."""
    ask = p4r_grpc.P4RuntimeStub(connection).Capabilities
    try:
        # A switch is often started just before its controller.
        ask(p4r.CapabilitiesRequest(), timeout=CONNECT_SECONDS, wait_for_ready=True)
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE):
            raise TargetError(endpoint.unreachable()) from None


def check_reachable(endpoint: ServerEndpoint) -> None:
    """Blocks, and raises TargetError if no switch answers."""
    with endpoint.dial() as connection:
        _await_switch(endpoint, connection)


def check_vacant(endpoint: ServerEndpoint) -> None:
    """Blocks, and raises TargetError unless a claim would succeed."""
    with endpoint.dial() as connection:
        claim(endpoint, connection, lambda: iter(())).replies.cancel()


def _bid(
    endpoint: ServerEndpoint, connection: grpc.Channel, election_id: int, then: Requests
) -> tuple[Any, p4r.MasterArbitrationUpdate]:
    answered, won = threading.Event(), threading.Event()

    def requests() -> Iterator[p4r.StreamMessageRequest]:
        request = p4r.StreamMessageRequest()
        request.arbitration.device_id = endpoint.device_id
        request.arbitration.election_id.CopyFrom(U128.encode(election_id))
        yield request
        if not answered.wait(_ANSWER_SECONDS):
            raise TimeoutError  # gRPC then cancels the call
        if won.is_set():
            yield from then()

    replies = p4r_grpc.P4RuntimeStub(connection).StreamChannel(requests())
    try:
        for reply in replies:
            if reply.HasField("arbitration"):
                if reply.arbitration.status.code == rpc_code.OK:
                    won.set()
                else:
                    replies.cancel()
                return replies, reply.arbitration
        raise TargetError(endpoint.unreachable())
    finally:
        answered.set()


def _refusal(endpoint: ServerEndpoint, error: grpc.RpcError) -> str:
    code, switch = error.code(), f"the switch at {endpoint.address}"
    if code is grpc.StatusCode.INVALID_ARGUMENT:
        return f"another fibmirror controls {switch}; stop it first"
    if code is grpc.StatusCode.NOT_FOUND:
        return f"{switch} has no device {endpoint.device_id}; correct --device-id"
    if code is grpc.StatusCode.UNAVAILABLE:
        return endpoint.unreachable()
    return f"{switch} refused the stream: {error.details() or code.name}"
