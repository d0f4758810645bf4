"""Hears from the reference router's own ruleset which packets met a rule that logs to GROUP."""

import socket
import struct
from contextlib import suppress

from differential.probe import serial_in
from fibmirror.mininet.namespace import Namespace

GROUP = 7
_NETLINK_NETFILTER, _SO_RCVBUFFORCE = 12, 33
_CONFIGURE_LOG, _DELETE_CONNECTIONS = 4 << 8 | 1, 1 << 8 | 2
_REQUEST_AND_ACK = 5
# Bind, copy whole packets, and send each at once.
_SETTINGS = (1, b"\1\0\0\0"), (2, struct.pack("!IB3x", 0xFFFF, 2)), (5, struct.pack("!I", 1))


def _netfilter(namespace: Namespace) -> socket.socket:
    with namespace.entered():
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)


def _request(handle: socket.socket, kind: int, body: bytes) -> None:
    handle.send(struct.pack("=IHHII", 16 + len(body), kind, _REQUEST_AND_ACK, 0, 0) + body)
    if code := -struct.unpack_from("=i", handle.recv(1 << 16), 16)[0]:
        raise OSError(code, "netfilter refused a request of the tester")


def forget_connections(namespace: Namespace) -> None:
    with _netfilter(namespace) as handle:
        _request(handle, _DELETE_CONNECTIONS, bytes(4))


class Witness:
    def __init__(self, namespace: Namespace) -> None:
        self._socket = _netfilter(namespace)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 16 << 20)
        settings = b"".join(struct.pack("=HH", 4 + len(x), kind) + x for kind, x in _SETTINGS)
        _request(self._socket, _CONFIGURE_LOG, struct.pack("!BBH", 0, 0, GROUP) + settings)
        self._socket.setblocking(False)

    def close(self) -> None:
        self._socket.close()

    def serials(self) -> set[int | None]:
        """Of the packets that were logged since the last call."""
        found = set()
        with suppress(BlockingIOError):
            while True:
                found.add(serial_in(self._socket.recv(1 << 17)))
        return found
