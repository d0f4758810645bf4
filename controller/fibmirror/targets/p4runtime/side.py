"""Enters and watches the namespace of the links that a switch's ports are attached to."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress

from fibmirror.netlink import framing, links, netns
from fibmirror.netlink.framing import Events, Netlink

_LINK_EVENTS = (1,)


class WireNamespace:
    """Follows the name. Our sockets would keep a deleted namespace alive, with its links up."""

    def __init__(self, name: str) -> None:
        """An empty name is our own namespace."""
        self._path = netns.NAMED / name if name else None
        self.dead: set[str] = set()  # links that events have shown to be so; the owner clears it
        self._wake: Callable[[], None] | None = None
        self._sockets = ExitStack()
        self._open: tuple[int, Netlink] | None = None

    def entered(self) -> AbstractContextManager[None]:
        return netns.entered(self._path) if self._path else nullcontext()

    def link_names(self) -> list[str]:
        with suppress(OSError), self.entered():
            return [name for _, name in socket.if_nameindex()]
        return []

    def watch(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self.close()
        self.follow_name()

    def channel(self) -> Netlink | None:
        """None while no namespace has the name. Once it is watched, a thread may ask too."""
        if self._wake is None:
            self.follow_name()
        return self._open[1] if self._open else None

    def follow_name(self) -> None:
        with suppress(OSError):
            inode = (self._path or netns.OWN).stat().st_ino
            if self._open is None or self._open[0] != inode:
                self.close()
                with self.entered():
                    self._open = inode, self._sockets.enter_context(Netlink())
                    self._listen()
            return
        self.close()

    def _listen(self) -> None:
        if (wake := self._wake) is None:
            return
        events = self._sockets.enter_context(closing(Events(_LINK_EVENTS)))

        def on_events() -> None:
            for kind, _, body in framing.messages(events.read(1000)[0]):
                # A bridge announces its ports under a family of its own.
                if kind in (links.NEW_LINK, links.DEL_LINK) and body[0] == socket.AF_UNSPEC:
                    link = links.decode_link(body)
                    if kind == links.NEW_LINK and link.up and link.carrier:
                        self.dead.discard(link.name)
                    else:
                        self.dead.add(link.name)
            wake()

        loop = asyncio.get_running_loop()
        loop.add_reader(events.fileno(), on_events)
        self._sockets.callback(loop.remove_reader, events.fileno())

    def close(self) -> None:
        self._open = None
        self._sockets.close()
