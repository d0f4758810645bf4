"""Applies rtnetlink messages to a KernelState, from dumps and events alike."""

import struct
from collections import defaultdict
from dataclasses import replace
from itertools import takewhile
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import NLM_F_APPEND, NLM_F_REPLACE, RouteSet, ranked_with
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import (
    PROTOCOL_KERNEL,
    PROTOCOL_RA,
    Family,
    Reachability,
    Route,
    RouteType,
)
from fibmirror.netlink import bridges, framing, links, neighbours, nexthops, routes, rules, runs

_NEW_PREFIX = 52
_NEW_NETCONF, _DEL_NETCONF = 80, 81
_NETCONF_LINK = 1
_ALL_LINKS = 0xFFFFFFFF

# A message's length, type and flags, and what would be the header of a route's RTA_DST.
_START = struct.Struct("=IHH28xI")
# After this many new prefixes in messages of one length, more of the same are expected.
_STREAK = 8
_LONGEST_RUN = 512
_MAX_REMEMBERED = 100_000
_MAX_STALE_SIBLINGS = 1000
_DEFAULT_ROUTE = bytes(Family.IPV4.size + 1)


class Reader:
    """Besides changing the state, it notes what must be fetched because events do not carry it."""

    def __init__(self, state: KernelState) -> None:
        self.state = state
        self.stale_links: set[int] = set()
        self.stale_settings = False
        self.stale_rules = False
        self.stale_vlans = False
        self.stale_buckets: set[int] = set()
        self.stale_lifetimes = False
        self.stale_siblings: set[tuple[TableKey, Prefix]] = set()
        self.uneven: set[tuple[TableKey, Prefix]] = set()
        self.mutable_protocols: set[int] = set()  # of IPv6 routes that may change in place
        self.has_deadlines = False
        # If a set, it gathers the prefixes where a change depended on the routes that they had.
        self.contested: set[tuple[TableKey, Prefix]] | None = None
        # If a set, it gathers the prefixes whose routes may have been replaced or deleted.
        self.altered: set[tuple[TableKey, Prefix]] | None = None
        # The families whose dump a deletion may have made skip routes; gaps.py says when.
        self.shifted: set[Family] = set()
        self._datagram_ends: set[bytes] = set()
        self._decoded: dict[runs.Shape, tuple[TableKey, RouteSet]] = {}
        self._by_table: defaultdict[TableKey, dict[runs.Shape, RouteSet]] = defaultdict(dict)
        self._streak = self._streak_length = 0
        # A prefix's routes after an addition with some flags, where that has no other effect.
        self._additions: dict[tuple[RouteSet, RouteSet, int], RouteSet] = {}

    def forget(self) -> None:
        """Has each kind of route message decoded again, since it may now mean more."""
        self._decoded.clear()
        self._by_table.clear()
        self._additions.clear()

    def apply(self, data: bytes, *, dumped: bool = False, most_decoded: int = -1) -> bytes:
        """Returns the rest, from the first route message that follows a postponed rewrite.

        It also stops after `most_decoded` messages of the slow kind, which is not a known shape,
        and after a postponed removal of nexthop objects.
        """
        store = self.state.routes
        store.catch_up()
        postponed = False
        offset, size = 0, len(data)
        data += bytes(_START.size)
        unpack, decoded, setdefault = _START.unpack_from, self._decoded, store.setdefault
        last = _DEFAULT_ROUTE
        while offset < size:
            length, kind, flags, marker = unpack(data, offset)
            end = offset + length
            if length < framing.HEADER.size or end > size:
                self._refuse(framing.MalformedError("a netlink message is cut short"), dumped)
                break
            if not most_decoded or (postponed and kind in (routes.NEW_ROUTE, routes.DEL_ROUTE)):
                return data[offset:size]
            shape: runs.Shape = ()
            if kind == routes.NEW_ROUTE and (layout := runs.layout(length, marker)):
                shape, prefix = layout.shape(data, offset), layout.prefix(data, offset)
                last = prefix or last
                if prefix and (known := decoded.get(shape)):
                    key, added = known
                    if (old := setdefault(key, prefix, added)) is None:
                        self._streak = self._streak + 1 if length == self._streak_length else 0
                        self._streak_length = length
                    else:
                        self._streak = 0
                        if old is not added:
                            flags = NLM_F_APPEND if dumped else flags
                            self._add_known(key, prefix, old, added, flags)
                    offset = end
                    if self._streak >= _STREAK and (run := self._run(key, layout, data, end, size)):
                        offset, last = end + len(run) * length, run[-1]
                    continue
            body = data[offset + framing.HEADER.size : end]
            try:
                if kind in (routes.NEW_ROUTE, routes.DEL_ROUTE):
                    self._route(kind, NLM_F_APPEND if dumped else flags, body, shape)
                else:
                    self.other(kind, body)
            except framing.MalformedError as error:
                self._refuse(error, dumped)
            most_decoded = 0 if self.state.removal else most_decoded - 1
            offset, postponed = end + 3 & ~3, store.has_postponed
        if dumped:
            self._datagram_ends.add(last[:-1])
        return b""

    def _run(
        self, key: TableKey, layout: runs.MessageLayout, data: bytes, start: int, end: int
    ) -> tuple[Prefix, ...]:
        """Applies the next messages at once, if they give new prefixes routes that are known."""
        most = min(4 * self._streak, _LONGEST_RUN)
        shapes = layout.shapes(memoryview(data)[start:end], most)
        sets = cast(list[RouteSet], list(takewhile(bool, map(self._by_table[key].get, shapes))))
        prefixes = layout.prefixes(data, start, len(sets))
        if not self.state.routes.insert_all(key, prefixes, sets):
            prefixes = ()
        self._streak = self._streak + len(prefixes) if prefixes else 0
        return prefixes

    def _refuse(self, error: framing.MalformedError, dumped: bool) -> None:
        """A dump with a hole in it fails. An event that is not understood is as good as lost."""
        if dumped:
            raise error
        self.state.resync_reason = str(error)

    def _route(self, kind: int, flags: int, body: bytes, shape: runs.Shape) -> None:
        message = routes.decode(body)
        if message is None:
            return
        key, prefix, route, facts = message
        if self.altered is not None:
            self.altered.add((key, prefix))
        dead_links = facts.dead_links
        # A route is shown as a blackhole for as long as its object is one.
        if route.type is RouteType.BLACKHOLE and self._is_blackhole(route.nexthop):
            route = replace(route, type=RouteType.UNICAST)
        if kind == routes.DEL_ROUTE:
            if key[0] is Family.IPV6 or prefix[:-1] in self._datagram_ends:
                self.shifted.add(key[0])
            self.state.routes.remove(key, prefix, route)
            if key[0] is Family.IPV6:
                self._after_ipv6_deletion(key, prefix, route)
            if dead_links:
                self.state.recheck_dead_hops()
            return
        self._add(key, prefix, route, flags)
        for index in dead_links:
            if (link := self.state.links.get(index)) and link.up:
                self.state.dead_hops.put((index, key[0]), True)
        for index in facts.unmarked_links:
            if (link := self.state.links.get(index)) and link.dormant:
                self.state.unmarked_hops.put(index, True)
        if route.preferred_source and route.protocol != PROTOCOL_KERNEL:
            self.state.preferred_sources.put(route.preferred_source, True)
        self.has_deadlines |= bool(route.deadline)
        if mutable := key[0] is Family.IPV6 and route.is_mutable:
            self.watch(route.protocol)
        if shape and prefix[-1] and not (mutable or dead_links or _names_vrf(route)):
            if len(self._decoded) >= _MAX_REMEMBERED:
                self.forget()
            self._by_table[key][shape] = alone = RouteSet.of((route,))
            self._decoded[shape] = key, alone

    def watch(self, *protocols: int) -> None:
        """Has the lifetimes of these protocols' routes read again."""
        self.mutable_protocols.update(protocols)
        self.stale_lifetimes |= bool(protocols)

    def _after_ipv6_deletion(self, key: TableKey, prefix: Prefix, gone: Route) -> None:
        stored = self.state.routes.get(key, prefix)
        left = stored[ranked_with(stored, gone)]
        if any(route.uneven for route in left):
            self.stale_siblings.add((key, prefix))
        if self.state.orphaned_routes and not left:
            self.state.forget_orphan(key[1], prefix, gone.metric)

    def _is_blackhole(self, number: int) -> bool:
        objects = self.state.nexthops
        members = objects[number].members if number in objects else ()
        return any(n in objects and objects[n].blackhole for n in (number, *dict(members)))

    def _add_known(
        self, key: TableKey, prefix: Prefix, old: RouteSet, added: RouteSet, flags: int
    ) -> None:
        """Adds a route that was decoded before to a prefix that has others."""
        if self.altered is not None:
            self.altered.add((key, prefix))
        case = old, added, flags
        if outcome := self._additions.get(case):
            self.state.routes.assign(key, prefix, outcome)
        elif (
            self._add(key, prefix, added.routes[0], flags)
            and len(self._additions) < _MAX_REMEMBERED
        ):
            self._additions[case] = self.state.routes.table(key)[prefix]

    def _add(self, key: TableKey, prefix: Prefix, route: Route, flags: int) -> bool:
        """Returns whether such an addition never does more than change the prefix."""
        before = self.state.routes.get(key, prefix)
        same_rank = before[ranked_with(before, route)]
        rivals = len(same_rank)
        joins_rival = rivals and not flags & NLM_F_REPLACE and route not in same_rank
        contested = rivals > 1 or joins_rival
        if self.contested is not None and contested:
            self.contested.add((key, prefix))
        if rivals > 1 and key[0] is Family.IPV6 and flags & NLM_F_REPLACE:
            self.state.resync_reason = "one of several IPv6 routes of equal metric was replaced"
        if multipath := any(len(other.hops) > 1 for other in same_rank):
            self.state.recheck_dead_hops()
        self.state.routes.add(key, prefix, route, flags)
        if key[0] is Family.IPV6:
            # Hops that are appended as a list are announced with the attributes of an older one.
            grew = joins_rival and len(route.hops) > 1
            if grew and len(self.stale_siblings) < _MAX_STALE_SIBLINGS:
                self.stale_siblings.add((key, prefix))
            if self.state.orphaned_routes and not contested:
                self.state.forget_orphan(key[1], prefix, route.metric)
        return not (contested or multipath)

    def other(self, kind: int, body: bytes) -> None:
        """Applies one message that is not about a route."""
        state = self.state
        if kind in (links.NEW_LINK, links.DEL_LINK) and links.is_about_link(body):
            self._link(kind, body)
        elif kind in (links.NEW_LINK, links.DEL_LINK, bridges.NEW_VLAN, bridges.DEL_VLAN):
            self.stale_links.add(bridges.subject(body))
            self.stale_vlans = True
        elif kind in (links.NEW_ADDRESS, links.DEL_ADDRESS):
            if address := links.decode_address(body):
                (state.add_address if kind == links.NEW_ADDRESS else state.remove_address)(*address)
                self.stale_links.add(address[0])
                if address[0] in state.expiring_links:
                    self.watch(PROTOCOL_KERNEL)
        elif kind == _NEW_PREFIX:
            self.watch(PROTOCOL_KERNEL, PROTOCOL_RA)
        elif kind in (neighbours.NEW_NEIGHBOUR, neighbours.DEL_NEIGHBOUR):
            if entry := neighbours.decode(body):
                key, neighbour = entry
                gone = kind == neighbours.DEL_NEIGHBOUR
                unknown = neighbour.reachability is Reachability.RESOLVING
                state.neighbours.put(key, None if gone or unknown else neighbour)
            elif station := bridges.decode_fdb(body):
                state.fdb.put(station[0], station[1] if kind == neighbours.NEW_NEIGHBOUR else None)
        elif kind in (nexthops.NEW_NEXTHOP, nexthops.DEL_NEXTHOP, nexthops.NEW_BUCKET):
            self._nexthop(kind, body)
        elif kind in (rules.NEW_RULE, rules.DEL_RULE):
            self.stale_rules = True
        elif kind in (_NEW_NETCONF, _DEL_NETCONF):
            index = framing.number(framing.attributes(body, 4), _NETCONF_LINK)
            self.stale_settings |= index == _ALL_LINKS
            self.stale_links.add(index)

    def _link(self, kind: int, body: bytes) -> None:
        state, link = self.state, links.decode_link(body)
        silent_changes = state.silent_changes
        if kind == links.DEL_LINK:
            state.remove_link(link.index)
        else:
            state.set_link(link)
            self.stale_links.add(link.index)
            if link.dormant:
                self.forget()  # a route that was seen before now says more than it did
        if state.silent_changes != silent_changes:
            self.stale_buckets |= state.buckets.keys()

    def _nexthop(self, kind: int, body: bytes) -> None:
        number = nexthops.identify(body)
        self.stale_buckets.add(number)
        if kind == nexthops.DEL_NEXTHOP:
            self.state.remove_nexthops({number})
        elif kind == nexthops.NEW_NEXTHOP:
            self.state.set_nexthop(number, nexthops.decode(body))
        if kind != nexthops.NEW_BUCKET:
            self.forget()


def _names_vrf(route: Route) -> bool:
    """Adding such a SID again changes no value, but ties it to the VRF that has the table now."""
    sids = (hop.encapsulation for hop in route.hops)
    return any(sid and sid.bound_vrf_table for sid in sids)
