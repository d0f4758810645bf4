"""Finds the tc filters on ingress and clsact qdiscs, and the qdiscs that do more than queue."""

import socket
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fibmirror.kernel.filters import EVERY_LINK, Filter, Reach
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink.filters import qdiscs
from fibmirror.netlink.filters.source import EventSource, Findings, at
from fibmirror.netlink.framing import attributes, text
from fibmirror.netlink.links import DEL_LINK, IFF_UP, IFINFO, NEW_LINK

LINK_GROUP, TC_GROUP = 1, 4
_NEW_QDISC, _DELETE_QDISC, _GET_QDISC = 36, 37, 38
_NEW_FILTER, _DELETE_FILTER, _GET_FILTER = 44, 45, 46
_DELETE_CHAIN = 101
_CHANGES = _NEW_QDISC, _DELETE_QDISC, _NEW_FILTER, _DELETE_FILTER, _DELETE_CHAIN
_MESSAGE = struct.Struct("=4xiIII")  # ifindex, handle, parent, and priority with protocol
_KIND, _OPTIONS = 1, 2
_SHARED_BLOCK = -1
_CLSACT, _ROOT = 0xFFFFFFF1, 0xFFFFFFFF
_SIDES = {Reach.INGRESS: 0xFFFFFFF2, Reach.EGRESS: 0xFFFFFFF3}
_BOTH = tuple(Family)
_PROTOCOLS = {0x0003: _BOTH, 0x8100: _BOTH, 0x0800: (Family.IPV4,), 0x86DD: (Family.IPV6,)}


class _Qdisc(NamedTuple):
    kind: str
    handle: int
    parent: int
    options: bytes

    @property
    def takes_filters(self) -> bool:
        """A default qdisc has no handle, so only at the root can it be given one."""
        return self.kind in qdiscs.TAKE_FILTERS and (self.handle != 0 or self.parent == _ROOT)


class _TcFilter(NamedTuple):
    reach: Reach
    families: tuple[Family, ...]
    what: str
    bypassable: bool


def touched_link(kind: int, body: bytes, *, clsact: bool) -> int | None:
    """The link that a tc event is about, or EVERY_LINK. None if the event cannot matter."""
    if kind not in _CHANGES:
        return None
    index, _, parent, _ = _MESSAGE.unpack_from(body)
    # Only clsact and ingress qdiscs share blocks. A shared block's number is where the parent is.
    on_clsact = index == _SHARED_BLOCK or (parent >> 16 == _CLSACT >> 16 and parent != _ROOT)
    if on_clsact and not clsact:
        return None
    return EVERY_LINK if index == _SHARED_BLOCK else int(index)


class Tc(EventSource):
    subject = "tc filters and qdiscs"
    bypassable = False

    def __init__(self) -> None:
        super().__init__(socket.NETLINK_ROUTE, (LINK_GROUP, TC_GROUP))
        self._touched: set[int] = set()
        self._found: dict[int, list[_TcFilter]] = {}

    def handle_event(self, kind: int, body: bytes) -> bool:
        index = touched_link(kind, body, clsact=True)
        # With no tc event, a link gets its default qdiscs when it first comes up, and loses all
        # when it is deleted. Its index may then come back.
        if kind in (NEW_LINK, DEL_LINK):
            _, _, link, flags, change = IFINFO.unpack_from(body)
            matters = link in self._found if kind == DEL_LINK else flags & change & IFF_UP
            index = link if matters else None
        if index == EVERY_LINK:
            self.stale = True
        elif index is not None:
            self._touched.add(index)
        return index is not None

    def scan(self, links: Mapping[int, Link]) -> Findings:
        if self.stale or self._touched:
            trees = self._read_qdiscs()
            for index in trees.keys() | self._found.keys() if self.stale else self._touched:
                self._found.pop(index, None)
                if found := [x for qdisc in trees[index] for x in self._filters_of(index, qdisc)]:
                    self._found[index] = found
            self._touched.clear()
            self.stale = False
        return [
            finding
            for index in self._found.keys() & links.keys()
            for reach, families, what, bypassable in self._found[index]
            for finding in at(
                reach, families, Filter(f"{what} on {links[index].name}", bypassable), index
            )
        ]

    def _read_qdiscs(self) -> defaultdict[int, list[_Qdisc]]:
        """Each link's, with the root first."""
        trees = defaultdict(list)
        for body in self.channel.dump(_GET_QDISC, bytes(_MESSAGE.size)):
            index, handle, parent, _ = _MESSAGE.unpack_from(body)
            if self.stale or index in self._touched:
                found = attributes(body, _MESSAGE.size)
                kind, options = text(found[_KIND]), found.get(_OPTIONS, b"")
                trees[index].append(_Qdisc(kind, handle, parent, options))
        return trees

    def _filters_of(self, index: int, qdisc: _Qdisc) -> Iterator[_TcFilter]:
        if qdisc.parent == _CLSACT:
            # An ingress qdisc answers for either parent with its one block.
            for side in _SIDES if qdisc.kind == "clsact" else (Reach.INGRESS,):
                protocols = self._protocols(index, _SIDES[side])
                if families := {x for each in protocols for x in _PROTOCOLS.get(each, ())}:
                    yield _TcFilter(side, tuple(families), f"a tc {side.name.lower()} filter", True)
        elif not qdiscs.is_plain(qdisc.kind, qdisc.options):
            yield _TcFilter(Reach.EGRESS, _BOTH, f"the {qdisc.kind} qdisc", False)
        elif qdisc.takes_filters and self._protocols(index, qdisc.handle):
            yield _TcFilter(Reach.EGRESS, _BOTH, f"a filter of the {qdisc.kind} qdisc", False)

    def _protocols(self, index: int, parent: int) -> set[int]:
        bodies = self.channel.dump(_GET_FILTER, _MESSAGE.pack(index, 0, parent, 0))
        return {socket.ntohs(_MESSAGE.unpack_from(body)[3] & 0xFFFF) for body in bodies}
