"""Starts the processes that outlive their controller, and lets the next controller find them.

A resident listens on an abstract socket, which belongs to the network namespace and to no file. The
name says what it does and how it was started. Any user can make such a name, so it ends in a random
part, and each side accepts only a peer of its own user. A message is one JSON object.
"""

import hashlib
import json
import os
import re
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

GUARD, PUNT, PROXY = "guard", "punt", "proxy"

Message = dict[str, Any]

_MARK = "fibmirror-resident"
_LARGEST_MESSAGE = 1 << 20
_SO_SNDBUFFORCE = 32
_CREDENTIALS = struct.Struct("=iII")
_END_SECONDS = 5
_children: list[subprocess.Popen[bytes]] = []


class ResidentConnection:
    """Never blocks. Raises OSError once the peer has gone, or has stopped reading."""

    def __init__(self, handle: socket.socket, pid: int = 0) -> None:
        self._socket = handle
        credentials = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        peer, self.uid, _ = _CREDENTIALS.unpack(credentials)
        self.pid: int = pid or peer
        handle.setblocking(False)
        with suppress(PermissionError):
            handle.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 4 * _LARGEST_MESSAGE)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Message, fd: int = -1) -> None:
        socket.send_fds(self._socket, [json.dumps(message).encode()], [fd] if fd >= 0 else [])

    def receive(self) -> Message | None:
        """None if there is none now. A descriptor that came with it is under `fd`."""
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, _LARGEST_MESSAGE, 1)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            # It left something of ours unread, and its own last words come after this error.
            return self.receive()
        if not data:
            raise BrokenPipeError
        return {**json.loads(data), "fd": fds[0] if fds else -1}

    def has_ended(self, seconds: float = 0) -> bool:
        watch = select.poll()
        watch.register(self, select.POLLRDHUP)
        return bool(watch.poll(1000 * seconds))

    def dismiss(self) -> None:
        """Ends the resident at the other end, and blocks until it has gone."""
        if self.fileno() < 0:
            return
        with suppress(OSError):
            self.send({"quit": True})
        # A process of another PID namespace has the id 0.
        if not self.has_ended(_END_SECONDS) and self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self.has_ended(_END_SECONDS)
        self.close()


class ResidentSpec(NamedTuple):
    role: str
    module: str
    arguments: Sequence[str]

    @property
    def identity(self) -> str:
        """Changes with the arguments, and when the package is installed again."""
        described = repr((self, __file__, Path(__file__).stat().st_mtime_ns))
        return hashlib.sha256(described.encode()).hexdigest()[:16]


def running(role: str) -> Iterator[tuple[str, ResidentConnection]]:
    """This namespace's residents of a role, with their identities. The caller closes each."""
    listing = Path("/proc/thread-self/net/unix").read_bytes()
    pattern = rf"@({_MARK}/{role}/([0-9a-f]+)/[0-9a-f]+)$".encode()
    for name, identity in set(re.findall(pattern, listing, re.MULTILINE)):
        handle = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        if (
            not handle.connect_ex(b"\0" + name)
            and (found := ResidentConnection(handle)).uid == os.geteuid()
        ):
            yield identity.decode(), found
        else:
            handle.close()


def pids(role: str) -> list[int]:
    found = [connection for _, connection in running(role)]
    for connection in found:
        connection.close()
    return [connection.pid for connection in found]


def dismiss(role: str, but: ResidentSpec | None = None) -> int:
    """Blocks. Returns how many it ended."""
    ended = 0
    for identity, connection in running(role):
        if but and identity == but.identity:
            connection.close()
        else:
            connection.dismiss()
            ended += 1
    return ended


def find(plan: ResidentSpec) -> ResidentConnection | None:
    for identity, connection in running(plan.role):
        if identity == plan.identity:
            return connection
        connection.close()
    return None


def start(plan: ResidentSpec, *, lasting: bool = True) -> ResidentConnection:
    """One that is not `lasting` ends with this connection."""
    _children[:] = [child for child in _children if child.poll() is None]
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    name = f"{_MARK}/{plan.role}/{plan.identity}" if lasting else _MARK
    with theirs:
        # It keeps no output of ours open, since a pipe's reader would wait for it.
        child = subprocess.Popen(
            [sys.executable, "-m", plan.module, name, str(theirs.fileno()), *plan.arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            cwd="/",
        )
    _children.append(child)
    return ResidentConnection(ours, child.pid)


class Resident:
    """The resident's own side."""

    def __init__(self) -> None:
        name, first, *self.arguments = sys.argv[1:]
        self.dismissed = False
        self._peers = [ResidentConnection(socket.socket(fileno=int(first)))]
        self._listener: socket.socket | None = None
        if name != _MARK:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            self._listener = socket.socket(socket.AF_UNIX, kind)
            self._listener.bind(f"\0{name}/{secrets.token_hex(8)}")
            self._listener.listen()
        # The next controller may have searched for us too early, and started another.
        self.dismissed = self._peers[0].has_ended()

    @property
    def attended(self) -> bool:
        return bool(self._peers)

    def filenos(self) -> list[int]:
        return [each.fileno() for each in (*self._peers, self._listener) if each]

    def receive(self) -> list[Message]:
        with suppress(OSError):
            if self._listener:
                peer = ResidentConnection(self._listener.accept()[0])
                if peer.uid == os.geteuid():
                    self._peers.append(peer)
                else:
                    peer.close()
        messages = []
        for peer in list(self._peers):
            try:
                while message := peer.receive():
                    messages.append(message)
            except OSError:
                self._peers.remove(peer)
                peer.close()
        self.dismissed |= any("quit" in each for each in messages)
        self.dismissed |= not (self._peers or self._listener)
        return messages

    def tell(self, message: Message, fd: int = -1) -> None:
        """A controller that has stopped reading misses it."""
        for peer in list(self._peers):
            with suppress(OSError):
                peer.send(message, fd)


def deserted() -> bool:
    """Whether only residents keep this namespace alive, as after `ip netns del`."""
    if os.readlink("/proc/self/ns/net").encode() in Path("/proc/self/mountinfo").read_bytes():
        return False
    # Each namespace has its own of these files, and unlike ns/net anyone may read them.
    own = os.stat("/proc/self/net/dev").st_ino
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.stat(f"/proc/{pid}/net/dev").st_ino == own:
                words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
                if not any(word.startswith(_MARK.encode()) for word in words):
                    return False
    return True
