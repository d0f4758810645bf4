"""Changes the kernel wholly or not at all. Netlink has no transactions, so steps are undone."""

import errno
import fcntl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fibmirror.config import address
from fibmirror.errors import FibmirrorError
from fibmirror.kernel.values import Family
from fibmirror.netlink import framing, links, routes
from fibmirror.netlink.framing import Netlink

F_ECHO, F_REPLACE, F_APPEND = 0x8, 0x100, 0x800
CREATE = framing.F_CREATE | framing.F_EXCL
REPLACE = framing.F_CREATE | F_REPLACE

SRV6 = "SRv6 (CONFIG_IPV6_SEG6_LWTUNNEL)"
VRF = "VRFs (CONFIG_NET_VRF)"
VLAN = "VLANs (CONFIG_VLAN_8021Q)"


class WriteRefused(FibmirrorError):
    """The kernel, or what it holds, does not allow a write."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class WriteResult(NamedTuple):
    changes: list[str]
    left: Sequence[str] = ()  # the routes to a deleted destination that are still there, and why


class Session:
    def __init__(self, channel: Netlink) -> None:
        self.channel = channel
        self.changes: list[str] = []
        self.undo: list[Callable[[], object]] = []

    def request(
        self, what: str, kind: int, body: bytes, flags: int = 0, needs: str = ""
    ) -> list[bytes]:
        """`needs` is the feature to blame if the kernel does not know the request."""
        try:
            return self.channel.request(kind, body, flags)
        except OSError as error:
            lacking = f"this kernel has no {needs}: " if needs else ""
            cause = (lacking if error.errno == errno.EOPNOTSUPP else "") + str(error.strerror)
            raise WriteRefused(f"the kernel refused {what}: {cause}", error.errno) from None

    def undo_with(self, kind: int, body: bytes, flags: int = 0) -> None:
        self.undo.append(partial(self.channel.request, kind, body, flags))

    def index(self, name: str) -> int:
        if body := links.get(self.channel, name):
            return int(links.IFINFO.unpack_from(body)[2])
        raise WriteRefused(f"link {name} does not exist in this namespace; see `ip link`")

    def dump_routes(
        self, family: Family, table: int = 0, protocol: int = 0, kind: int = 0
    ) -> list[bytes]:
        """The kernel does the filtering, so a daemon's full table costs little. 0 takes any."""
        try:
            return self.channel.dump(routes.GET_ROUTE, _dump_request(family, table, protocol, kind))
        except FileNotFoundError:
            return []

    def dump_table(self, family: Family, table: int) -> list[bytes]:
        """The routes of every protocol, as datagrams. Table 0 is all of them."""
        try:
            self.channel.widen()
            return self.channel.dump_raw(routes.GET_ROUTE, _dump_request(family, table))
        except FileNotFoundError:
            return []

    def _roll_back(self) -> list[str]:
        failures = []
        for step in reversed(self.undo):
            try:
                step()
            except (OSError, FibmirrorError) as error:
                failures.append(str(error))
        return failures


def _dump_request(family: Family, table: int, protocol: int = 0, kind: int = 0) -> bytes:
    head = routes.RTMSG.pack(family, 0, 0, 0, 0, protocol, 0, kind, 0)
    return head + (framing.pack(routes.TABLE, table) if table else b"")


@contextmanager
def transaction() -> Iterator[Session]:
    """Waits for its turn among the writers of this namespace, `fibmirror apply` included."""
    with address.lock_file(".writes") as lock, Netlink() as channel:
        fcntl.flock(lock, fcntl.LOCK_EX)
        session = Session(channel)
        try:
            yield session
        except BaseException as error:
            failures = session._roll_back()
            if not isinstance(error, OSError | FibmirrorError):
                raise
            outcome = f"undoing it failed too: {failures[0]}" if failures else "nothing was changed"
            raise WriteRefused(f"{error}; {outcome}") from None
