"""Reaches the peer of a veth, in whichever namespace it is."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fibmirror.netlink import framing, links, netns
from fibmirror.netlink.framing import Netlink

_GET_NAMESPACE_ID = 90
_NAMESPACE_ID, _NAMESPACE_FD = 1, 3

T = TypeVar("T")


class Veths:
    def __init__(self, channel: Netlink) -> None:
        self._channel = channel
        # Paths and not descriptors, which would keep a deleted namespace alive.
        self._namespaces: dict[int, Path | None] = {}

    @contextmanager
    def at_peer(self, index: int) -> Iterator[bytes]:
        """Gives the peer's message, and runs the block in its namespace.

        Raises OSError if either end has gone, or this process cannot see that namespace.
        """
        found = links.link_attributes(_there(links.get(self._channel, index)))
        with ExitStack() as stack:
            channel = self._channel
            if links.IFLA_LINK_NETNSID in found:
                path = _there(self._find(framing.number(found, links.IFLA_LINK_NETNSID)))
                stack.enter_context(netns.entered(path))
                channel = stack.enter_context(Netlink())
            yield _there(links.get(channel, framing.number(found, links.IFLA_LINK)))

    def _find(self, wanted: int) -> Path | None:
        known = self._namespaces.get(wanted)
        if not (known and self._id_of(known) == wanted):
            matching = (path for path in _visible_namespaces() if self._id_of(path) == wanted)
            self._namespaces[wanted] = next(matching, None)
        return self._namespaces[wanted]

    def _id_of(self, path: Path) -> int | None:
        with suppress(OSError), path.open("rb") as handle:
            request = bytes(4) + framing.pack(_NAMESPACE_FD, handle.fileno())
            reply = self._channel.request(_GET_NAMESPACE_ID, request)[0]
            return framing.number(framing.attributes(reply, 4), _NAMESPACE_ID)
        return None


def _visible_namespaces() -> Iterator[Path]:
    seen = set()
    processes = (each / "ns/net" for each in Path("/proc").iterdir() if each.name.isdigit())
    for path in (*netns.NAMED.glob("*"), *processes):
        with suppress(OSError):
            if (inode := path.stat().st_ino) not in seen:
                seen.add(inode)
                yield path


def _there(found: T | None) -> T:
    if found is None:
        raise OSError(errno.ENODEV, "the veth's peer cannot be reached")
    return found
