"""Stores one namespace's forwarding state, and applies the changes that send no netlink event.

Linux sends no event for most of what follows from a link going down, an address going or a nexthop
being deleted. Those effects are worked out here. Where they cannot be known for sure,
`resync_reason` asks for a new dump.
"""

from collections.abc import Container, Set
from dataclasses import replace
from typing import Any

from fibmirror.kernel import routeset
from fibmirror.kernel.addresses import Addresses
from fibmirror.kernel.bridges import BridgeSettings, BridgeVlans, FdbEntry, FdbKey, MemberSettings
from fibmirror.kernel.buckets import Buckets
from fibmirror.kernel.filters import Filter, FilterKey
from fibmirror.kernel.firewall import FirewallState
from fibmirror.kernel.ports import Port
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.kernel.table import RouteSelector
from fibmirror.kernel.tables import RoutingTables
from fibmirror.kernel.values import (
    PROTOCOL_KERNEL,
    SCOPE_HOST,
    Address,
    Family,
    FamilySettings,
    Hop,
    Link,
    LinkSettings,
    Neighbour,
    Nexthop,
    Route,
    RouteType,
    Rule,
    TunnelSettings,
)
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps

_GROUPS_AT_ONCE = 250

# Stands for a topic for each neighbour that there is, since those may be 65,000.
ALL_NEIGHBOURS: Topic = "all neighbours", None


class KernelState:
    def __init__(self) -> None:
        self.changed: set[Topic] = set()
        self.resync_reason = ""
        self.silent_changes = 0
        self.is_being_translated = False  # nothing may change it between a translation's steps
        self.routes = RoutingTables()
        # If set, a removal of nexthop objects is left in `removal`. No other event may be applied
        # until that has been run, and the objects change only in its last step.
        self.postpones_removals = False
        self.removal: Steps[None] | None = None

        self.links: TrackedDict[int, Link] = self._store("links")
        self.bond_members: TrackedDict[int, frozenset[int]] = self._store("bond_members")
        self.bridge_ports: TrackedDict[int, frozenset[int]] = self._store("bridge_ports")
        self.diverters: TrackedDict[int, frozenset[int]] = self._store("diverters")
        self.macvlans: TrackedDict[int, frozenset[int]] = self._store("macvlans")
        self.tag_takers: TrackedDict[tuple[int, int], frozenset[int]] = self._store("tag_takers")
        self.bridge_settings: TrackedDict[int, BridgeSettings] = self._store("bridge_settings")
        self.member_settings: TrackedDict[int, MemberSettings] = self._store("member_settings")
        # By member or bridge. Empty unless some bridge filters VLANs.
        self.bridge_vlans: TrackedDict[int, BridgeVlans] = self._store("bridge_vlans")
        self.fdb: TrackedDict[FdbKey, FdbEntry] = self._store("fdb")
        self.link_settings: TrackedDict[tuple[int, Family], LinkSettings] = self._store(
            "link_settings"
        )
        self.settings: TrackedDict[Family, FamilySettings] = self._store("settings")
        # Under IPv6, unless the kernel has no SRv6 or does not tell.
        self.tunnel_settings: TrackedDict[Family, TunnelSettings] = self._store("tunnel_settings")
        self.addresses: TrackedDict[tuple[int, Family], Addresses] = self._store("addresses")
        # How many of a link's addresses have this local part.
        self.own_addresses: TrackedDict[tuple[int, bytes], int] = self._store("own_addresses")
        # The links that have had an IPv6 address with a lifetime since the last dump.
        self.expiring_links: TrackedDict[int, bool] = self._store("expiring_links")
        # The addresses that an IPv4 route has named as its `src` since the last dump.
        self.preferred_sources: TrackedDict[bytes, bool] = self._store("preferred_sources")
        # Links that are up, on which inline multipath hops may still be marked dead.
        self.dead_hops: TrackedDict[tuple[int, Family], bool] = self._store("dead_hops")
        # Dormant links with IPv6 hops that Linux has not marked as down, because they came later.
        self.unmarked_hops: TrackedDict[int, bool] = self._store("unmarked_hops")
        self.neighbours: TrackedDict[tuple[int, bytes], Neighbour] = self._store("neighbours")
        self.nexthops: TrackedDict[int, Nexthop] = self._store("nexthops")
        self.buckets: TrackedDict[int, Buckets] = self._store("buckets")
        self.rules: TrackedDict[Family, tuple[Rule, ...]] = self._store("rules")

        # The data plane's buckets, for the groups that keep busy ones in place.
        self.own_buckets: TrackedDict[int, Buckets] = self._store("own_buckets")
        # The destinations for which a cached exception overrules the route.
        self.exceptions: TrackedDict[Family, frozenset[Prefix]] = self._store("exceptions")
        # SIDs that are tied to a VRF device that has gone: routes by their metrics, and objects.
        self.orphaned_routes: TrackedDict[tuple[int, Prefix], frozenset[int]] = self._store(
            "orphans"
        )
        self.orphaned_objects: TrackedDict[int, bool] = self._store("orphaned_objects")
        self.unweighed: set[int] = set()  # groups whose buckets moved since the traffic was read

        # What could touch transit packets besides the routes.
        self.filters: TrackedDict[FilterKey, tuple[Filter, ...]] = self._store("filters")
        self.ports: TrackedDict[int, Port] = self._store("ports")
        self.firewall = FirewallState(self.changed)

    def _store(self, name: str) -> TrackedDict[Any, Any]:
        return TrackedDict(name, self.changed)

    def dumped_stores(self) -> list[TrackedDict[Any, Any]]:
        """The stores that a dump fills."""
        stores = (value for value in vars(self).values() if isinstance(value, TrackedDict))
        others = {self.filters.name, self.ports.name, *(x.name for x in self.learned_stores())}
        return [store for store in stores if store.name not in others]

    def learned_stores(self) -> list[TrackedDict[Any, Any]]:
        """What only the controller knows, or finds out in other ways."""
        return [self.own_buckets, self.exceptions, self.orphaned_routes, self.orphaned_objects]

    def mark_all_changed(self) -> None:
        stores = (store for store in self.dumped_stores() if store is not self.neighbours)
        self.changed.update((store.name, key) for store in stores for key in store)
        self.changed.add(ALL_NEIGHBOURS)
        self.routes.mark_all_changed()
        self.firewall.sets.mark_all_changed()

    def become(self, other: "KernelState") -> None:
        for mine, theirs in zip(self.dumped_stores(), other.dumped_stores(), strict=True):
            if mine is self.neighbours and not mine:
                mine.update(theirs)
                self.changed.add(ALL_NEIGHBOURS)
            else:
                mine.become(theirs)
        self.routes.become(other.routes)
        self.own_buckets.become(other.own_buckets)

    def hops_of(self, route: Route) -> list[Hop]:
        """The route's own hops, or those of its nexthop object."""
        if not (found := self.nexthops.get(route.nexthop)):
            return list(route.hops) if route.type <= RouteType.MULTICAST else []
        members = ((self.nexthops.get(n), w) for n, w in found.members or ((route.nexthop, 1),))
        return [replace(each.hop, weight=weight) for each, weight in members if each and each.hop]

    def link_named(self, name: str) -> Link | None:
        return next((x for x in self.links.values() if name in (x.name, *x.altnames)), None)

    def is_live(self, name: str) -> bool:
        link = self.link_named(name)
        return link is not None and link.up and link.carrier

    def set_link(self, link: Link) -> None:
        old = self.links.get(link.index)
        self.links.put(link.index, link)
        self._relate(link.index, old, link)
        if old is None:
            return
        if old.up and old.carrier and not (link.up and link.carrier):
            self.remove_nexthops(self.nexthops_on({link.index}))
        self.recheck_dead_hops(link.index)
        if not link.dormant:
            self.unmarked_hops.put(link.index, None)
        # IPv6 revives a link's hops only once it is operationally up.
        ready = link.carrier and not link.dormant
        if link.up and not (old.up or ready) and self._in_ipv6_multipath(link.index):
            self.resync_reason = f"{link.name} came up without carrier"
        if old.up and not link.up:
            for family in Family:
                self.flush_dead_routes(family, {link.index})
        if old.master != link.master and "vrf" in (old.master_kind, link.master_kind):
            self._flush_ipv4(link.index)
            self.resync_reason = f"{link.name} changed its VRF"
        if old.mtu != link.mtu and any(route.mtu for route in self.routes.distinct(Family.IPV6)):
            self.resync_reason = f"the MTU of {link.name} may have changed that of IPv6 routes"

    def _in_ipv6_multipath(self, index: int) -> bool:
        return any(
            len(r.hops) > 1 for r in self.routes.distinct(Family.IPV6, RouteSelector({index}))
        )

    def recheck_dead_hops(self, changed_link: int = 0) -> None:
        """Only a dump tells whether dead hops are still there, and still dead."""
        for index, _ in self.dead_hops:
            if index == changed_link or self.links[index].carrier:
                self.resync_reason = "multipath hops that were dead may have changed"

    def remove_link(self, index: int) -> None:
        if (link := self.links.get(index)) and link.vrf_table:
            self.orphan_sids(link)
        if link and link.kind == "bridge":
            self.fdb.become({key: each for key, each in self.fdb.items() if key.bridge != index})
        for by_link in (self.bridge_settings, self.member_settings, self.bridge_vlans):
            by_link.put(index, None)
        self._relate(index, self.links.get(index), None)
        self.links.put(index, None)
        self.unmarked_hops.put(index, None)
        self.expiring_links.put(index, None)
        for family in Family:
            for address in self.addresses.get((index, family), ()):
                self.own_addresses.put((index, address.local), None)
            for store in (self.link_settings, self.addresses, self.dead_hops):
                store.put((index, family), None)
        for key in [key for key in self.neighbours if key[0] == index]:
            self.neighbours.put(key, None)
        self.remove_nexthops(self.nexthops_on({index}))
        self.recheck_dead_hops()
        self.silent_changes += 1

        def without_sibling(route: Route) -> Route | None:
            return routeset.with_hops(route, (hop for hop in route.hops if hop.link != index))

        self.routes.rewrite(Family.IPV4, lambda _: None, RouteSelector({index}))
        self.routes.rewrite(Family.IPV6, without_sibling, RouteSelector({index}))

    def orphan_sids(self, vrf: Link) -> None:
        """A SID keeps the index of its VRF (__seg6_end_dt_vrf_build), but shows only the table."""

        def is_tied(hop: Hop | None) -> bool:
            sid = hop.encapsulation if hop and hop.link != vrf.index else None
            return sid is not None and sid.bound_vrf_table == vrf.vrf_table

        for number, nexthop in self.nexthops.items():
            if is_tied(nexthop.hop):
                self.orphaned_objects.put(number, True)
        for (family, number), table in self.routes.tables.items():
            sets = table.route_sets() if family is Family.IPV6 else ()
            for each in (each for each in sets if each.inline_sids):
                metrics = {route.metric for route in each.routes if any(map(is_tied, route.hops))}
                for prefix in table.prefixes_with(each) if metrics else ():
                    before = self.orphaned_routes.get((number, prefix), frozenset())
                    self.orphaned_routes.put((number, prefix), before | metrics)

    def forget_orphan(self, table: int, prefix: Prefix, metric: int) -> None:
        before = self.orphaned_routes.get((table, prefix), frozenset())
        self.orphaned_routes.put((table, prefix), before - {metric} or None)

    def _relate(self, index: int, old: Link | None, new: Link | None) -> None:
        """Keeps the stores that list, for a link, others that refer to it."""
        relations: dict[str, TrackedDict[Any, frozenset[int]]] = {
            "bond": self.bond_members,
            "bridge": self.bridge_ports,
            "diverts": self.diverters,
            "macvlan_parent": self.macvlans,
            "takes_tag": self.tag_takers,
        }
        for field, store in relations.items():
            before, after = (getattr(link, field) if link else None for link in (old, new))
            if before and before != after:
                store.put(before, store[before] - {index} or None)
            if after:
                store.put(after, store.get(after, frozenset()) | {index})

    def flush_dead_routes(self, family: Family, lost: Set[int]) -> None:
        """Removes the routes that use a link just `lost`, and have no inline hop that is up."""
        self.silent_changes += 1
        down = {link.index for link in self.links.values() if not link.up}
        unsure = {index for index, _ in self.dead_hops}

        def survivor(route: Route) -> Route | None:
            links = {hop.link for hop in route.hops}
            if route.scope == SCOPE_HOST:
                return route
            if links <= down:
                return None
            if links <= down | unsure:
                self.resync_reason = "a multipath route may have lost its last live hop"
            return route

        if lost:
            self.routes.rewrite(family, survivor, RouteSelector(lost))

    def _flush_ipv4(self, index: int) -> None:
        """As fib_disable_ip with force, which also takes routes of host scope."""
        self.silent_changes += 1

        def survivor(route: Route) -> Route | None:
            if all(hop.link == index for hop in route.hops):
                return None
            if index in self.links and self.links[index].up:
                self.dead_hops.put((index, Family.IPV4), True)
            self.resync_reason = "a multipath route may have lost its last live hop"
            return route

        self.routes.rewrite(Family.IPV4, survivor, RouteSelector({index}))
        self.routes.catch_up()

    def add_address(self, index: int, address: Address) -> None:
        key = index, Family.of(address.local)
        if key not in self.addresses:
            self.addresses.put(key, Addresses())
        old = self.addresses[key].put(address)
        if old != address:
            self.addresses.touch(key)
        if old is None:
            self._count_own(index, address, 1)
        if address.expires:
            self.expiring_links.put(index, True)
        if key in self.dead_hops:
            self.recheck_dead_hops(index)

    def _count_own(self, index: int, address: Address, change: int) -> None:
        key = index, address.local
        self.own_addresses.put(key, self.own_addresses.get(key, 0) + change or None)

    def remove_address(self, index: int, address: Address) -> None:
        key = index, Family.of(address.local)
        left = self.addresses.get(key)
        if left and left.pop(address):
            self.addresses.touch(key)
            self._count_own(index, address, -1)
        if not left:
            self.addresses.put(key, None)
        if key[1] is not Family.IPV4:
            return
        if not left:
            self._flush_ipv4(index)
        # Before Linux 6.6 the kernel removes the routes with it as `src` without an event.
        if address.local in self.preferred_sources and any(
            route.preferred_source == address.local and route.protocol != PROTOCOL_KERNEL
            for route in self.routes.distinct(Family.IPV4)
        ):
            self.resync_reason = "an address that routes use as their source was deleted"

    def set_link_settings(self, index: int, family: Family, new: LinkSettings | None) -> None:
        key = index, family
        switched_off = new is None and key in self.link_settings
        if key in self.dead_hops and new != self.link_settings.get(key):
            self.recheck_dead_hops(index)
        old = self.link_settings.get(key)
        self.link_settings.put(key, new)
        # An advertised MTU also changes that of the link's routes (rt6_mtu_change).
        if old and new and old.mtu != new.mtu and any(r.mtu for r in self.routes.distinct(family)):
            self.resync_reason = "the IPv6 MTU of a link may have changed that of its routes"
        # Switching IPv6 off kills a link's hops as taking it down does, and may send no event.
        if switched_off and any(self.routes.distinct(family, RouteSelector({index}))):
            self.resync_reason = f"{family.label} was switched off on a link that routes use"

    def set_nexthop(self, number: int, nexthop: Nexthop) -> None:
        old = self.nexthops.get(number)
        self.nexthops.put(number, nexthop)
        self.orphaned_objects.put(number, None)
        if old and old.blackhole and not nexthop.blackhole:
            self.resync_reason = (
                f"nexthop {number} was a blackhole, which hid the type of its routes"
            )

    def set_buckets(self, number: int, table: Buckets | None) -> None:
        moved = table != self.buckets.get(number)
        self.buckets.put(number, table)
        if not self.nexthops[number].idle_timer:
            self.own_buckets.put(number, None)
        elif number not in self.own_buckets:
            self.own_buckets.put(number, table)
        elif table and moved:
            self.unweighed.add(number)

    def nexthops_on(self, links: Container[int]) -> set[int]:
        return {n for n, each in self.nexthops.items() if each.hop and each.hop.link in links}

    def nexthops_without(self, numbers: Set[int]) -> Steps[dict[int, Nexthop | None]]:
        """What removing some objects leaves of them, and of the groups that have them."""
        outcomes: dict[int, Nexthop | None] = {n: None for n in numbers if n in self.nexthops}

        def prune(entry: tuple[int, Nexthop]) -> None:
            number, group = entry
            left = [member for member in group.members if member[0] not in numbers]
            if len(left) < len(group.members) and number not in outcomes:
                outcomes[number] = group.with_members(tuple(left)) if left else None

        if outcomes:
            yield from pacing.for_each(self.nexthops.copy().items(), prune, _GROUPS_AT_ONCE)
        return outcomes

    def remove_nexthops(self, numbers: Set[int]) -> None:
        """Removes objects, their places in groups, groups left empty, and the routes of all."""
        if any(number in self.nexthops for number in numbers):
            self.silent_changes += 1
            self.removal = self._remove_nexthops(numbers)
            if not (self.postpones_removals and len(self.nexthops) > _GROUPS_AT_ONCE):
                pacing.at_once(self.removal)

    def _remove_nexthops(self, numbers: Set[int]) -> Steps[None]:
        try:
            outcomes = yield from self.nexthops_without(numbers)
        finally:
            self.removal = None
        self.nexthops.put_all(outcomes)
        gone = {number for number, left in outcomes.items() if left is None}
        for number in gone:
            self.buckets.put(number, None)
            self.own_buckets.put(number, None)
            self.orphaned_objects.put(number, None)
        for family in Family:
            self.routes.rewrite(family, lambda _: None, RouteSelector(nexthops=gone))

    def mark_overdue_routes(self, now: float) -> tuple[float | None, set[int]]:
        """Marks the IPv6 routes whose time is up. Gives the next deadline, and their protocols."""
        deadlines, protocols = [], set()

        def aged(route: Route) -> Route:
            if not route.deadline or route.overdue or route.expired:
                return route
            if route.deadline > now:
                deadlines.append(route.deadline)
                return route
            protocols.add(route.protocol)
            return replace(route, overdue=True)

        self.routes.rewrite(Family.IPV6, aged)
        self.routes.catch_up()
        return min(deadlines, default=None), protocols
