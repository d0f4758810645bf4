"""Runs the proxy process, which ends with the punt process.

It is a process of its own so that no client can delay the mirror or the punts, and it outlives the
controller so that the clients' streams survive a restart. Its first message brings the P4Info, the
election id and the relay. It answers every message once it listens, and says why it ends.
"""

import asyncio
import base64
import json
import os
import select
import socket
from contextlib import suppress
from typing import NoReturn

import grpc
from finsy.proto import p4i

from fibmirror.errors import FibmirrorError, internal
from fibmirror.process.resident import Message, Resident
from fibmirror.targets.p4runtime.endpoint import ServerEndpoint
from fibmirror.targets.p4runtime.proxy.listening import ProxyAddress
from fibmirror.targets.p4runtime.proxy.service import ProxyService
from fibmirror.targets.p4runtime.relay import RelayEnd
from fibmirror.targets.p4runtime.wire import Schema

_MOST_CALLS = 256
_MESSAGES_IN_A_TURN = 100
_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    # A primary whose host has vanished must give up its election id.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Or a client that is made to wait would fill an ever larger window.
    ("grpc.http2.bdp_probe", 0),
)


def _next_messages(home: Resident) -> list[Message]:
    """Blocks until a controller speaks, comes or goes."""
    select.select(home.filenos(), (), ())
    return home.receive()


async def _follow_controllers(home: Resident) -> None:
    home.tell({"listening": True})
    while not home.dismissed:
        for _ in await asyncio.to_thread(_next_messages, home):
            home.tell({"listening": True})


async def _follow_relay(relay: RelayEnd, service: ProxyService) -> None:
    readable = asyncio.Event()
    asyncio.get_running_loop().add_reader(relay, readable.set)
    while True:
        await readable.wait()
        readable.clear()
        with suppress(BlockingIOError):
            for _ in range(_MESSAGES_IN_A_TURN):
                if not (message := relay.receive()):
                    return
                service.election.publish(message)


async def _serve(home: Resident, setup: Message) -> None:
    endpoint, where = map(json.loads, home.arguments[:2])
    address = ProxyAddress(**where)
    relay = RelayEnd(socket.socket(fileno=setup["fd"]))
    schema = Schema(p4i.P4Info.FromString(base64.b64decode(setup["p4info"])))
    service = ProxyService(ServerEndpoint(**endpoint), setup["election_id"], schema, relay)
    server = grpc.aio.server(
        handlers=[service.handler()], options=_OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS
    )
    address.bind(server)
    try:
        await server.start()
        duties = _follow_controllers(home), _follow_relay(relay, service)
        await next(asyncio.as_completed(duties))
    finally:
        if address.path:
            address.path.unlink(missing_ok=True)


def _leave() -> NoReturn:
    """gRPC's threads would hold up a normal exit."""
    os._exit(0)


def main() -> None:
    home, messages = Resident(), list[Message]()
    while not messages and home.attended:
        messages = _next_messages(home)
    try:
        if messages and not home.dismissed:
            asyncio.new_event_loop().run_until_complete(_serve(home, messages[0]))
    except FibmirrorError as error:
        home.tell({"ended": str(error)})
    except Exception as error:
        home.tell({"ended": internal(error)})
    _leave()


if __name__ == "__main__":
    main()
