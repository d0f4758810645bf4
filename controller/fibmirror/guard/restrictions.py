"""Detects the kernel's changes that can make Linux drop a packet which the data plane forwards."""

import ctypes
import socket
import struct
from collections.abc import Collection, Iterator

from fibmirror.guard.pending import ChangeKind, KernelChange
from fibmirror.kernel.bridges import BridgeSettings, MemberSettings
from fibmirror.kernel.values import Family, Link, RouteType
from fibmirror.netlink import bridges, framing, links, neighbours, nexthops, routes, rules
from fibmirror.netlink.filters.alarms import Alarms
from fibmirror.netlink.framing import Events, Netlink

# Links, neighbours, IPv4 and IPv6 routes, rules and netconf, and nexthops.
_GROUPS = 1, 3, 7, 8, 11, 19, 24, 25, 32, bridges.VLAN_GROUP
_BUFFER = 32 << 20
_EVENTS_AT_ONCE = 500
_NEW_NETCONF, _NETCONF_LINK, _NETCONF_FORWARDING, _NETCONF_IGNORE_LINKDOWN = 80, 1, 2, 6
_ALL_LINKS, _LINKS_TO_COME = 0xFFFFFFFF, 0xFFFFFFFE
_LOST = [
    KernelChange(stage, "events that were lost")
    for stage in (ChangeKind.OBJECTS, ChangeKind.ROUTES)
]

_ATTACH_FILTER = 26
_LOAD_HALF, _LOAD_BYTE, _IF_EQUAL, _IF_ABOVE, _IF_AT_LEAST, _RETURN = (
    0x28,
    0x30,
    0x15,
    0x25,
    0x35,
    6,
)
# Of the route events it passes only new routes that drop, so a full table costs the guard nothing.
# Of the new neighbours it passes only a bridge's stations.
_FILTER = (
    (_LOAD_HALF, 0, 0, 4),
    (_IF_EQUAL, 0, 2, socket.htons(neighbours.NEW_NEIGHBOUR)),
    (_LOAD_BYTE, 0, 0, framing.HEADER.size),
    (_IF_EQUAL, 5, 6, socket.AF_BRIDGE),
    (_IF_EQUAL, 5, 0, socket.htons(routes.DEL_ROUTE)),
    (_IF_EQUAL, 0, 3, socket.htons(routes.NEW_ROUTE)),
    (_LOAD_BYTE, 0, 0, framing.HEADER.size + 7),
    (_IF_AT_LEAST, 0, 2, RouteType.BLACKHOLE),
    (_IF_ABOVE, 1, 0, RouteType.PROHIBIT),
    (_RETURN, 0, 0, 0xFFFFFFFF),
    (_RETURN, 0, 0, 0),
)


class Restrictions:
    def __init__(self, bypass_netfilter: bool) -> None:
        self.drained = True
        self._alarms = Alarms(bypass_netfilter)
        self._events = Events(_GROUPS, buffer=_BUFFER)
        program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *x) for x in _FILTER))
        with socket.fromfd(self._events.fileno(), socket.AF_NETLINK, socket.SOCK_RAW) as handle:
            pointer = struct.pack("HP", len(_FILTER), ctypes.addressof(program))
            handle.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, pointer)
        self._links: dict[int, Link] = {}
        self._bridges: dict[int, BridgeSettings | None] = {}
        self._members: dict[int, MemberSettings] = {}
        self._locked: dict[int, int] = {}  # the bridge of each locked member
        self._knows_locks = True  # until a link's message is missed
        try:
            with Netlink() as channel:
                for body in links.dump(channel):
                    self._note_link(links.NEW_LINK, body)
        except InterruptedError:
            self._knows_locks = False  # Each link's next event then counts as a change.

    def filenos(self) -> tuple[int, ...]:
        return self._events.fileno(), *self._alarms.filenos()

    def read(self) -> set[KernelChange]:
        found = _of_filters(self._alarms.read())
        for name in self._alarms.take_changed_sets():
            found.add(KernelChange(ChangeKind.FILTERS, "a change to a set", nftables_set=name))
        data, self.drained = self._events.read(_EVENTS_AT_ONCE)
        if self._events.overrun:
            self._events.overrun = not self.drained
            self._links.clear()
            self._members.clear()
            self._knows_locks = False
            found.update(_LOST)
        for kind, _, body in framing.messages(data):
            try:
                found.update(self._changes(kind, body))
            except framing.MalformedError:
                found.update(_LOST)
        return found

    def poll(self) -> set[KernelChange]:
        """Polls the filters that send no event."""
        return _of_filters(self._alarms.poll())

    def poll_links(self, among: Collection[int]) -> set[KernelChange]:
        """May wait for the RTNL."""
        return _of_filters(self._alarms.poll_links(among))

    def _changes(self, kind: int, body: bytes) -> Iterator[KernelChange]:
        if kind in (links.NEW_LINK, links.DEL_LINK) and links.is_about_link(body):
            for index in self._note_link(kind, body):
                yield KernelChange(ChangeKind.OBJECTS, "a change to a link", link=index)
        elif kind in (links.NEW_LINK, links.DEL_LINK, bridges.NEW_VLAN, bridges.DEL_VLAN):
            # A bridge repeats a member's message, as when the forward delay ends without STP.
            index = bridges.subject(body)
            member = bridges.decode_member(body) if kind == links.NEW_LINK else None
            if member is None or self._note_member(index, member):
                yield KernelChange(ChangeKind.OBJECTS, "a change to a bridge", index)
        elif kind in (neighbours.NEW_NEIGHBOUR, neighbours.DEL_NEIGHBOUR):
            if bridge := self._restricted_bridge(kind, body):
                yield KernelChange(ChangeKind.OBJECTS, "a change to a bridge", bridge)
        elif kind == routes.NEW_ROUTE and (route := routes.decode(body)):
            yield KernelChange(ChangeKind.ROUTES, "a route that drops", table=route.table[1])
        elif kind in (rules.NEW_RULE, rules.DEL_RULE):
            yield KernelChange(ChangeKind.OBJECTS, "a change to the rules")
        elif kind == nexthops.NEW_NEXTHOP and nexthops.decode(body).blackhole:
            yield KernelChange(ChangeKind.OBJECTS, "a nexthop that drops")
        elif kind == _NEW_NETCONF and body[0] in (Family.IPV4, Family.IPV6):
            found = framing.attributes(body, 4)
            index = framing.number(found, _NETCONF_LINK)
            # A detour round a link passes no gate of that link's. A new link lists every setting.
            ends_detours = _NETCONF_FORWARDING not in found and not framing.number(
                found, _NETCONF_IGNORE_LINKDOWN, 1
            )
            if index != _LINKS_TO_COME:
                everywhere = index == _ALL_LINKS or ends_detours
                yield KernelChange(ChangeKind.OBJECTS, "a sysctl", link=0 if everywhere else index)

    def _note_link(self, kind: int, body: bytes) -> set[int]:
        """The links whose traffic it may affect."""
        link, (bridge, member) = links.decode_link(body), bridges.decode_settings(body)
        before = self._links.pop(link.index, None), self._bridges.pop(link.index, None)
        changed = self._note_member(link.index, member if kind == links.NEW_LINK else None)
        if kind == links.NEW_LINK:
            self._links[link.index], self._bridges[link.index] = link, bridge
            if before == (link, bridge) and not changed:
                return set()
        # A new VLAN on a member takes its frames from the bridge.
        lower = self._links.get(link.takes_tag[0]) if link.takes_tag and not before[0] else None
        return {link.index, link.diverts, lower.bridge if lower else 0} - {0}

    def _note_member(self, index: int, member: MemberSettings | None) -> bool:
        """True if its settings have changed."""
        before = self._members.pop(index, None)
        self._locked.pop(index, None)
        if member:
            self._members[index] = member
            if member.locked:
                self._locked[index] = member.bridge
        return member != before

    def _restricted_bridge(self, kind: int, body: bytes) -> int:
        """The bridge that this change of its database may make drop a frame, or 0.

        A locked member shuts a station out once its entry goes or moves. Elsewhere Linux would only
        learn the station again, so learning and ageing close nothing.
        """
        if self._knows_locks and not self._locked and kind == neighbours.NEW_NEIGHBOUR:
            return 0
        if not (station := bridges.decode_fdb(body)):
            return 0
        key, entry = station
        deleted = kind == neighbours.DEL_NEIGHBOUR and entry and not entry.ages
        may_be_locked = key.bridge in self._locked.values() or not self._knows_locks
        return key.bridge if deleted or may_be_locked else 0


def _of_filters(indexes: set[int]) -> set[KernelChange]:
    return {
        KernelChange(ChangeKind.FILTERS, "a change to a filter", link=index) for index in indexes
    }
