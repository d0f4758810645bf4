"""Carries stream messages between the punt process and the proxy for a user's controller.

The punt process keeps both ends of the socket pair, and lends one to each proxy in turn. So it
never learns whether a proxy is there, and a proxy reads the end of the file when it has gone.
Neither end blocks: a message that does not fit in the buffer is dropped.
"""

import socket
import struct
from contextlib import suppress

LARGEST_MESSAGE = 1 << 20
# A packet-in with this reason is a frame's copy. It goes by a relay of its own to the controller,
# after the time at which it came, in nanoseconds.
COPY_REASON = 255
STAMP = struct.Struct("=Q")
# A third relay has the start of each punt that a cover may have caused, after its port and reason.
PUNT_HEAD = struct.Struct("=IB")
_SO_SNDBUFFORCE = 32


class RelayEnd:
    def __init__(self, handle: socket.socket) -> None:
        self._socket = handle
        self._buffer = memoryview(bytearray(LARGEST_MESSAGE))
        handle.setblocking(False)
        with suppress(PermissionError):
            handle.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, LARGEST_MESSAGE)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: bytes) -> bool:
        """False if it was dropped. An empty one always is, since it would read as the end."""
        try:
            return 0 < len(message) <= LARGEST_MESSAGE and bool(self._socket.send(message))
        except OSError:
            return False

    def receive(self) -> bytes:
        """Empty once the other end has closed. Raises BlockingIOError if nothing is waiting."""
        try:
            return bytes(self._buffer[: self._socket.recv_into(self._buffer)])
        except ConnectionResetError:
            return b""


def pair() -> tuple[RelayEnd, RelayEnd]:
    first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return RelayEnd(first), RelayEnd(second)
