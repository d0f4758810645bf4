"""Frames netlink messages, and provides sockets for requests, dumps and events."""

import errno
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from typing import TypeVar

from fibmirror.netlink.receiver import Receiver

HEADER = struct.Struct("=IHHII")
GENERIC_HEADER = struct.Struct("=BBxx")  # command and version
U32 = struct.Struct("=I")
TICKS = os.sysconf("SC_CLK_TCK")  # in a second, for the times in messages

NETLINK_XFRM = 6
NETLINK_NETFILTER = 12
NETLINK_GENERIC = 16

F_EXCL = 0x200
F_CREATE = 0x400

_ATTRIBUTE = struct.Struct("=HH")
_NOTHING, _ERROR, _DONE = 1, 2, 3
_F_REQUEST, _F_ACK, _F_DUMP_INTERRUPTED, _F_DUMP = 0x1, 0x4, 0x10, 0x300
_F_ACK_TLVS = 0x200
_NESTED = 0x8000
_SOL_NETLINK = 270
_ADD_MEMBERSHIP, _CAP_ACK, _EXT_ACK, _STRICT_CHECK = 1, 10, 11, 12
_SO_RCVBUFFORCE = 33
_GENERIC_CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 3, 1, 2
_FIRST_GROUPS = 32
_DATAGRAM = 1 << 16
_DATAGRAMS_IN_A_PART = 32
_TIMEOUT_SECONDS = 60

Attributes = dict[int, bytes]
T = TypeVar("T")


class MalformedError(OSError):
    """A message that no kernel should send. As with a failed request, the cure is to ask again."""


def decoder(decode: Callable[[bytes], T]) -> Callable[[bytes], T]:
    """Makes whatever a message can provoke in a decoder into a MalformedError."""

    @wraps(decode)
    def checked(body: bytes) -> T:
        try:
            return decode(body)
        except (struct.error, LookupError, TypeError, ValueError) as error:
            kind = decode.__module__.rpartition(".")[2]
            raise MalformedError(f"a netlink message about {kind} is malformed: {error}") from None

    return checked


def messages(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each message's type, flags and body."""
    offset = 0
    while offset + HEADER.size <= len(data):
        length, kind, flags, _, _ = HEADER.unpack_from(data, offset)
        if length < HEADER.size:
            return
        yield kind, flags, data[offset + HEADER.size : offset + length]
        offset += length + 3 & ~3


def attribute_list(data: bytes, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    while offset + 4 <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        if length < 4:
            return
        yield kind & 0x3FFF, data[offset + 4 : offset + length]
        offset += length + 3 & ~3


def attributes(data: bytes, offset: int = 0) -> Attributes:
    return dict(attribute_list(data, offset))


def whole_attributes(data: bytes, offset: int = 0) -> Attributes:
    """For where a lost attribute would change the meaning. They must fill the data."""
    found, size = {}, len(data)
    if offset > size:
        raise ValueError("it ends inside its header")
    while offset < size:
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        if not 4 <= length <= size - offset:
            raise ValueError(f"attribute {kind & 0x3FFF} has the wrong length")
        found[kind & 0x3FFF] = data[offset + 4 : offset + length]
        offset += length + 3 & ~3
    return found


def sized(value: bytes, *sizes: int) -> bytes:
    if len(value) not in sizes:
        raise ValueError(f"an address has {len(value)} bytes")
    return value


def number(found: Attributes, kind: int, default: int = 0) -> int:
    """An unsigned attribute of any width, in the machine's byte order."""
    value = found.get(kind)
    return default if value is None else int.from_bytes(value, sys.byteorder)


def text(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="replace")


def pack(kind: int, value: bytes | int | str) -> bytes:
    """One attribute. A number is packed as a u32."""
    if isinstance(value, int):
        value = U32.pack(value)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    return _ATTRIBUTE.pack(4 + len(value), kind) + value + bytes(-len(value) % 4)


def nest(kind: int, *packed: bytes) -> bytes:
    return pack(kind | _NESTED, b"".join(packed))


class Netlink:
    """A request socket in the namespace of the thread that makes it. For one thread at a time."""

    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        for option in (_CAP_ACK, _EXT_ACK, _STRICT_CHECK):
            self._socket.setsockopt(_SOL_NETLINK, option, 1)
        self._socket.settimeout(_TIMEOUT_SECONDS)

    def __enter__(self) -> "Netlink":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def _send(self, kind: int, flags: int, body: bytes) -> None:
        self._socket.send(HEADER.pack(HEADER.size + len(body), kind, flags, 0, 0) + body)

    def request(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        """Returns the bodies of the replies, or raises OSError with the kernel's own words."""
        self._send(kind, _F_REQUEST | _F_ACK | flags, body)
        replies: list[bytes] = []
        while True:
            for reply, reply_flags, payload in messages(self._socket.recv(_DATAGRAM)):
                if reply == _ERROR:
                    _raise_for(payload, reply_flags, 4 + HEADER.size)
                    return replies
                replies.append(payload)

    def generic_family(self, name: str) -> int:
        """The message type of a generic netlink family. FileNotFoundError if it is absent."""
        request = GENERIC_HEADER.pack(_GET_FAMILY, 1) + pack(_FAMILY_NAME, name)
        reply = self.request(_GENERIC_CONTROLLER, request)[0]
        return number(attributes(reply, GENERIC_HEADER.size), _FAMILY_ID)

    def widen(self, size: int = _DATAGRAM) -> None:
        """Lets a dump's first datagram be this large too, and not of one page.

        An IPv6 dump ends there, with no error, if a multipath route does not fit.
        """
        self._send(_NOTHING, _F_REQUEST | _F_ACK, b"")
        self._socket.recv(size)

    def dump_raw(self, kind: int, body: bytes, size: int = _DATAGRAM, most: int = 0) -> list[bytes]:
        """A dump's datagrams, undecoded so that the window for a concurrent change stays short.

        The kernel makes them as large as the largest `size` that this socket has read with.
        After a dump that is cut short at `most` datagrams, the socket is of no more use.
        """
        self._send(kind, _F_REQUEST | _F_DUMP, body)
        datagrams = []
        while True:
            data = self._socket.recv(size)
            datagrams.append(data)
            if len(datagrams) == most or _ends_dump(data):
                return datagrams

    def dump_in_parts(self, kind: int, body: bytes, size: int) -> Iterator[list[bytes]]:
        """As `dump_raw`, for a dump so long that its start should be used before its end."""
        receiver = Receiver(_DATAGRAMS_IN_A_PART, size)
        self._send(kind, _F_REQUEST | _F_DUMP, body)
        while True:
            part = [self._socket.recv(size), *receiver.waiting(self._socket)]
            is_last = _ends_dump(part[-1])
            yield part
            if is_last:
                return

    def dump(self, kind: int, body: bytes, attempts: int = 5) -> list[bytes]:
        """A dump's bodies, taken again if the kernel says that a change got in the way."""
        for _ in range(attempts):
            found = [each for data in self.dump_raw(kind, body) for each in messages(data)]
            if not any(flags & _F_DUMP_INTERRUPTED for _, flags, _ in found):
                return [payload for reply, _, payload in found if reply != _DONE]
        raise InterruptedError(errno.EINTR, "changes kept interrupting a netlink dump")


class Events:
    """A socket that has joined multicast groups, and never blocks."""

    def __init__(
        self, groups: tuple[int, ...], protocol: int = socket.NETLINK_ROUTE, buffer: int = 1 << 20
    ) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, buffer)
        except PermissionError:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        self._socket.bind((0, 0))
        for group in groups:
            # Every kernel takes the first groups. One that lacks a later group has no such events.
            with suppress(*[OSError] * (group > _FIRST_GROUPS)):
                self._socket.setsockopt(_SOL_NETLINK, _ADD_MEMBERSHIP, group)
        self._socket.setblocking(False)
        self.overrun = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def read(self, limit: int) -> tuple[bytes, bool]:
        """Up to `limit` datagrams, joined, and whether that was all. Sets `overrun` on a loss."""
        datagrams = []
        receive = self._socket.recv
        for _ in range(limit):
            try:
                datagrams.append(receive(_DATAGRAM))
            except BlockingIOError:
                return b"".join(datagrams), True
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self.overrun = True
        return b"".join(datagrams), False


def _ends_dump(data: bytes) -> bool:
    """Raises OSError if the dump failed."""
    # The closing message has a datagram to itself, or is the last 20 bytes of one.
    for start in (0, len(data) - HEADER.size - 4):
        length, last, flags, _, _ = HEADER.unpack_from(data, start)
        if last in (_ERROR, _DONE) and start + length == len(data):
            *_, (last, flags, payload) = messages(data)
            if last in (_ERROR, _DONE):
                _raise_for(payload, flags, 4 if last == _DONE else 4 + HEADER.size)
                return True
    return False


def _raise_for(payload: bytes, flags: int, extras: int) -> None:
    code = -struct.unpack_from("=i", payload)[0]
    if code > 0:
        words = attributes(payload, extras).get(1) if flags & _F_ACK_TLVS else None
        raise OSError(code, text(words) if words else os.strerror(code))
