"""The tc filters on ingress and clsact qdiscs."""

import socket
import struct
from collections.abc import Mapping

from fibmirror.kernel.values import Family, Link
from fibmirror.linux.filters.source import EVERY_LINK, Announced, Findings

_LINK_GROUP, TC_GROUP = 1, 4
_DELETE_LINK = 17
_NEW_QDISC, _DELETE_QDISC, _GET_QDISC = 36, 37, 38
_NEW_FILTER, _DELETE_FILTER, _GET_FILTER = 44, 45, 46
_DELETE_CHAIN = 101
_CHANGES = _NEW_QDISC, _DELETE_QDISC, _NEW_FILTER, _DELETE_FILTER, _DELETE_CHAIN, _DELETE_LINK
_MESSAGE = struct.Struct("=4xiIII")  # ifindex, handle, parent, and priority with protocol
_INDEX = struct.Struct("=4xi")
_SHARED_BLOCK = -1
_CLSACT, _ROOT = 0xFFFFFFF1, 0xFFFFFFFF
# An ingress qdisc answers for either parent with its one block, so ingress is named first.
_SIDES = {"ingress": 0xFFFFFFF2, "egress": 0xFFFFFFF3}
_BOTH = tuple(Family)
_PROTOCOLS = {0x0003: _BOTH, 0x8100: _BOTH, 0x0800: (Family.IPV4,), 0x86DD: (Family.IPV6,)}


def touched_link(kind: int, body: bytes, *, clsact: bool) -> int | None:
    """The link that a tc event is about, or EVERY_LINK. None if the event cannot matter."""
    if kind not in _CHANGES:
        return None
    index, _, parent, _ = _MESSAGE.unpack_from(body)
    # Only clsact and ingress qdiscs share blocks. A shared block's number is where the parent is.
    if not clsact and (
        index == _SHARED_BLOCK or (parent >> 16 == _CLSACT >> 16 and parent != _ROOT)
    ):
        return None
    return EVERY_LINK if index == _SHARED_BLOCK else int(index)


class Tc(Announced):
    subject = "tc filters"

    def __init__(self) -> None:
        # A deleted link takes its filters along without a tc event, and its index may come back.
        super().__init__(socket.NETLINK_ROUTE, (_LINK_GROUP, TC_GROUP))
        self._touched: set[int] = set()
        self._sides: dict[tuple[int, Family], str] = {}

    def notice(self, kind: int, body: bytes) -> bool:
        if kind not in _CHANGES:
            return False
        (index,) = _INDEX.unpack_from(body)
        if index == _SHARED_BLOCK:
            self.stale = True
        else:
            self._touched.add(index)
        return True

    def scan(self, links: Mapping[int, Link]) -> Findings:
        if self.stale:
            qdiscs = map(_MESSAGE.unpack_from, self.channel.dump(_GET_QDISC, bytes(_MESSAGE.size)))
            self._touched = {index for index, _, parent, _ in qdiscs if parent == _CLSACT}
            self._sides.clear()
            self.stale = False
        while self._touched:
            self._read(self._touched.pop())
        return {
            key: f"a tc {side} filter on {links[key[0]].name}"
            for key, side in self._sides.items()
            if key[0] in links
        }

    def _read(self, index: int) -> None:
        for family in Family:
            self._sides.pop((index, family), None)
        for side, parent in _SIDES.items():
            for body in self.channel.dump(_GET_FILTER, _MESSAGE.pack(index, 0, parent, 0)):
                protocol = socket.ntohs(_MESSAGE.unpack_from(body)[3] & 0xFFFF)
                for family in _PROTOCOLS.get(protocol, ()):
                    self._sides.setdefault((index, family), side)
