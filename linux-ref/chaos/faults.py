"""Injects the faults. Each acts on a process or a link that the run itself made."""

import ctypes
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path

from chaos.arena import Arena
from rig.waiting import until

_PIDFD_GETFD = 438
_SO_RCVBUFFORCE = 33
_IPV4_ROUTE_GROUP = 1 << 6
_libc = ctypes.CDLL(None, use_errno=True)


class Fault(Enum):
    SIGKILL = "controller killed"
    SIGTERM = "controller stopped"
    SWITCH = "switch restarted"
    CABLE = "cable pulled"
    LINK = "link set down"
    OVERRUN = "netlink buffer overrun"


def end_controller(arena: Arena, fault: Fault) -> None:
    controller = arena.router.controller
    assert controller
    if controller.poll() is not None:
        raise RuntimeError(f"the controller exited by itself:\n{arena.router.log()[-4000:]}")
    controller.send_signal(signal.SIGKILL if fault is Fault.SIGKILL else signal.SIGTERM)
    controller.wait(120)


def end_switch(arena: Arena) -> None:
    """XDP has no switch to restart, so its program is taken off the ports."""
    router = arena.router
    if router.switch:
        router.switch.kill()
        router.switch.wait()
    else:
        arena.namespace.ip("\n".join(f"link set {port} xdp off" for port in router.ports))


class EventSocket:
    """The socket on which the running controller receives route events."""

    def __init__(self, arena: Arena, handle: socket.socket) -> None:
        self._arena = arena
        self.handle = handle

    def resize(self, size: int) -> None:
        self.handle.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)

    def drops(self) -> int:
        inode = str(os.fstat(self.handle.fileno()).st_ino)
        with self._arena.namespace.entered():
            rows = Path("/proc/thread-self/net/netlink").read_text().splitlines()
        return next(int(words[-2]) for words in map(str.split, rows) if words[-1] == inode)


@contextmanager
def shrunken_buffer(arena: Arena) -> Iterator[EventSocket]:
    """Leaves the controller room for one or two events."""
    controller = arena.router.controller
    assert controller
    with until(lambda: _borrow_event_socket(controller.pid), "the controller to listen", 300) as x:
        events, size = EventSocket(arena, x), x.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        events.resize(0)
        try:
            yield events
        finally:
            events.resize(size // 2)


def _borrow_event_socket(pid: int) -> socket.socket | None:
    with ExitStack() as stack:
        process = os.pidfd_open(pid)
        stack.callback(os.close, process)
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if not os.readlink(entry).startswith("socket:"):
                    continue
                if (fd := _libc.syscall(_PIDFD_GETFD, process, int(entry.name), 0)) < 0:
                    continue
                handle = socket.socket(fileno=fd)
                is_rtnetlink = (handle.family, handle.proto) == (socket.AF_NETLINK, 0)
                if is_rtnetlink and handle.getsockname()[1] & _IPV4_ROUTE_GROUP:
                    return handle
                handle.close()
    return None
