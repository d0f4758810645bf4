"""Works out what each nexthop id does with a packet now.

Routes hold only the id. What it forwards to is a `Path`: a primary, and perhaps a backup. The state
of their links and objects says which is active, and the id can be given another path altogether
(`succession.py`). Neither rewrites a route.

A group is punted whole or not at all. Linux would spread one hop's punted share again, by its own
hash, over every hop, and that hop would get too little. Only where the data plane has Linux's hash
may one hop punt for a redirect.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import cast

from fibmirror.kernel import buckets, prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family, Hop, Reachability
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    Accept,
    Action,
    Backup,
    Connected,
    Group,
    Modulo,
    Stop,
    Via,
    WatchedVia,
)
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import hops, redirects, source_lookup, watches
from fibmirror.translate.adjacencies import LANES, Adjacency, obstacle
from fibmirror.translate.exceptions import ExceptionPunts
from fibmirror.translate.graph import Build, Recipe, Urgency
from fibmirror.translate.hops import HopSelection, ResolvedHop
from fibmirror.translate.placement import InterfaceId, barrier, link_mtu, place, rp_filter
from fibmirror.translate.watches import HopWatch, WatchedHop

MAX_BUCKETS = 4096
_HASHES = 1 << 8 * tables.HASH_BYTES
# Buckets that do not divide the hashes evenly get at least this many prefixes' worth each.
_BUCKET_GRAIN = 64


@dataclass(frozen=True)
class Path(Recipe):
    """What a nexthop id forwards to. It builds to the Stop that all its packets meet, if any."""

    pool = Pool.NEXTHOP
    urgency = Urgency.NEXTHOP
    family: Family  # of the packets, which need not be that of the gateways
    primary: ResolvedHop
    # The prefix's next route, so that one write moves all the prefixes that share the pair.
    backup: ResolvedHop | None = None
    neighbour: bytes = b""  # for hops with no gateway, in place of the packet's destination
    share_mtu: int = 0  # set if it carries one share of a group of policies: what they all can
    own_source: bool = False  # it carries tunnels from this host, which redirects only itself
    own_hash: bool = False  # it carries tunnels, which are never spread by Linux's hash
    alias: int = 0  # tells it from an equal path that has another id

    def active(self, build: Build) -> ResolvedHop:
        """The primary, or the backup once the primary has failed."""
        if (
            self.backup
            and self._has_backup(build)
            and hops.has_failed(build, self.family, self.primary)
        ):
            return self.backup
        return self.primary

    def standby(self, build: Build) -> "Path | None":
        """The backup alone, if the data plane is to take it when the primary's hops fail."""
        if not (self.backup and self._has_backup(build)):
            return None
        if not watches.may_fail(build, self.family, self.primary):
            return None
        return replace(self, primary=self.backup, backup=None, alias=0)

    def _has_backup(self, build: Build) -> bool:
        """Not while prefixes with another backup still have this id."""
        return not (self.alias and build.read(build.derived.shared_aliases, self.alias))

    def watch_hops(self, build: Build, found: HopSelection) -> list[WatchedHop | None]:
        """For each of the active hops, what to watch if its packets have somewhere else to go."""
        if len(found.used) > 1 or (self.active(build) is self.primary and self.standby(build)):
            return watches.of_hops(build, self.family, found)
        return [None]

    def build(self, build: Build) -> Stop | None:
        via = self.active(build)
        build.refer(ExceptionPunts(self.family))
        found = hops.select(build, self.family, via)
        stop = found if isinstance(found, Stop) else self._fill(build, via, found)
        if stop:
            build.put(tables.NEXTHOPS, build.id, (), Group.of({stop: 1}))
        if isinstance(found, HopSelection) and len(found.used) > 1 and build.config.takes_detours:
            needed = min(watches.needed_bits(found), watches.MAX_SWEEP_BITS)
            if needed > watches.USUAL_SWEEP_BITS and any(self.watch_hops(build, found)):
                build.put(tables.BACKUPS, build.id, (), Backup(0, needed))
        if standby := self.standby(build):
            # The entry outlasts a failure, so that packets find it until the hops are rewritten.
            is_open = via is self.primary and isinstance(found, HopSelection)
            bits = watches.sweep_bits(cast(HopSelection, found)) if is_open else 0
            number = build.refer(standby)
            if bits is not None:
                build.put(tables.BACKUPS, build.id, (), Backup(number, bits))
        elif self.backup and via is self.primary:
            # Referring to its adjacencies has them written and resolved before they are needed.
            listed = hops.listed(build, self.backup)
            member_of = self._members(build, listed, 0)
            for hop in listed:
                if not isinstance(self._mtu(build, hop, 0), Stop):
                    member_of(hop, None)
        return stop

    def common_mtu(self, build: Build) -> int | Stop:
        """Up to which size all its packets are forwarded, whatever their hash."""
        via = self.active(build)
        found = hops.select(build, self.family, via)
        if isinstance(found, Stop):
            return found
        mtu = self._least_mtu(build, found, via.mtu)
        return mtu if isinstance(mtu, Stop) else self._obstacle(build, found) or mtu

    def _fill(self, build: Build, via: ResolvedHop, found: HopSelection) -> Stop | None:
        self._allow_reverse(build, found.listed)
        source_lookup.describe_hops(build, self.family, found.listed)
        mtu = self._least_mtu(build, found, via.mtu)
        if isinstance(mtu, Stop):
            return mtu
        # Even while the group is punted, its adjacencies are kept so that they get resolved.
        member_of = self._members(build, found.used, mtu)
        actions = list(map(member_of, found.used, self.watch_hops(build, found)))
        shares = {action for action, hop in zip(actions, found.used, strict=True) if hop.weight}
        if len(shares) > 1 and (stop := self._obstacle(build, found)):
            return stop
        if found.resilient:
            return self._fill_buckets(build, via.nexthop, found, mtu)
        if len(shares) > 1 and build.config.watches_ports:
            actions = watches.with_ports(build, self.family, found, actions)
        exact = len(shares) > 1 and hops.linux_seed(build, self.family)
        group = hops.ranges(found, actions) if exact else hops.group(build, found.used, actions)
        if group is None:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        build.put(tables.NEXTHOPS, build.id, (), group)
        return None

    def _members(self, build: Build, used: list[Hop], mtu: int) -> Callable[..., Action]:
        """Makes actions for hops, which punt for redirects alike unless a punt moves no flow."""
        live = [hop for hop in used if hop.weight]
        alike = len(live) > 1 and (self.own_hash or not hops.is_linuxs_choice(build, self.family))
        spans_links = alike and len({hop.link for hop in live}) > 1
        turns_back = self.own_source or bool(self.share_mtu) or spans_links
        any_target = alike and not turns_back and redirects.differ(build, live)
        return partial(self._member, build, mtu=mtu, turns_back=turns_back, any_target=any_target)

    def _member(
        self,
        build: Build,
        hop: Hop,
        watched: WatchedHop | None,
        *,
        mtu: int,
        turns_back: bool,
        any_target: bool,
        group: int = 0,
        lane: int = 0,
    ) -> Action:
        if not (gateway := hop.gateway or self.neighbour):
            return Connected(build.refer(InterfaceId(hop.link)), mtu)
        number = watched.nexthop if watched else 0
        adjacency = Adjacency(hop.link, gateway, turns_back, group, lane, any_target, number)
        if not watched:
            return Via(build.refer(adjacency), mtu)
        build.refer(HopWatch(tables.ADJACENCY_WATCHES, adjacency, watched))
        return WatchedVia(build.refer(adjacency), mtu)

    def _obstacle(self, build: Build, found: HopSelection) -> Stop | None:
        """Why one of the hops in use may punt a packet that another would forward."""
        for hop in (hop for hop in found.used if hop.weight):
            gateway = hop.gateway or self.neighbour
            stop = obstacle(build, hop.link, gateway) if gateway else Stop(Reason.UNRESOLVED)
            if stop:
                _explain(build, hop.link, gateway, stop)
                return stop
        return None

    def _least_mtu(self, build: Build, found: HopSelection, route_mtu: int) -> int | Stop:
        if not hops.can_spread(build, self.family, found):
            return Stop(Reason.UNSUPPORTED_SETTING)
        mtus = [self.share_mtu] if self.share_mtu else []
        for hop in found.used:
            mtu = self._mtu(build, hop, route_mtu)
            if isinstance(mtu, Stop):
                return mtu
            if hop.weight:
                mtus.append(mtu)
        return min(mtus)

    def _mtu(self, build: Build, hop: Hop, route_mtu: int) -> int | Stop:
        """Or why the hop is not offloaded at all."""
        if hop.encapsulation:
            return Stop(Reason.ENCAPSULATION)
        at = place(build, hop.link)
        if at is None or not at.link.arp:
            return Stop(Reason.FOREIGN_LINK)
        if reason := barrier(build, at, self.family):
            return Stop(reason)
        settings = build.read(build.state.link_settings, (hop.link, self.family))
        if settings is None:
            return Stop(Reason.FORWARDING_OFF)
        mtu = min(filter(None, (route_mtu, settings.mtu, link_mtu(build, at))))
        # Linux ignores an inline gateway that is our own address, if it was when the route came.
        own = build.read(build.state.own_addresses, (hop.link, hop.gateway))
        if own and len(hop.gateway) == Family.IPV4.size:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        return mtu

    def _fill_buckets(
        self, build: Build, number: int, found: HopSelection, mtu: int
    ) -> Stop | None:
        """Gives each bucket a fixed range of hashes."""
        kernel = build.read(build.state.buckets, number)
        if not kernel:
            return Stop(Reason.SYNCING)
        if len(kernel) > MAX_BUCKETS or Feature.RESILIENT_GROUPS not in build.config.features:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        own = build.read(build.state.own_buckets, number)
        members = dict(zip(found.objects, found.used, strict=True))
        watched = dict(zip(found.objects, self.watch_hops(build, found), strict=True))
        table = buckets.without_lost(own, kernel, members)
        if hops.linux_seed(build, self.family):
            build.put(tables.BUCKET_COUNTS, build.id, (), Modulo(len(table)))
        member_of = self._members(build, found.used, mtu)
        for bucket, spans in enumerate(bucket_spans(len(table))):
            action: Action = Stop(Reason.SYNCING)
            if hop := members.get(table[bucket]):
                lane = {"group": number, "lane": bucket % LANES} if own else {}
                action = member_of(hop, watched[table[bucket]], **lane)
            for span in spans:
                build.put(tables.BUCKETS, build.id, span, action)
        return None

    def _allow_reverse(self, build: Build, listed: list[Hop]) -> None:
        """Lets sources that are routed here pass rp_filter: on any link, and on the hops' own."""
        if self.family is not Family.IPV4 or not build.config.checks_reverse_path:
            return
        if build.id >= Pool.NEXTHOP.size:  # its key would be another's
            return
        key = tables.id_key(build.id)
        build.put(tables.REVERSE_HOPS, 0, key, Accept())
        for link in {hop.link for hop in listed}:
            if rp_filter(build, link) and place(build, link):
                build.put(tables.REVERSE_HOPS, build.refer(InterfaceId(link)), key, Accept())


def bucket_spans(count: int) -> list[list[Prefix]]:
    """The prefixes of the hash that make up each of so many buckets."""
    step = max(1, _HASHES // _BUCKET_GRAIN >> (count - 1).bit_length())
    edges = (bucket * _HASHES // count // step * step for bucket in range(count + 1))
    return [list(prefix.spanning(*ends, tables.HASH_BYTES)) for ends in pairwise(edges)]


def _explain(build: Build, index: int, gateway: bytes, stop: Stop) -> None:
    """Says nothing of a neighbour that is only being resolved, which passes in a moment."""
    link = build.read(build.state.links, index)
    neighbour = build.read(build.state.neighbours, (index, gateway))
    if not gateway:
        cause = "that has no gateway; give each hop one"
    elif stop.reason is Reason.LINK_DOWN:
        cause = "that Linux uses although it has no carrier; set ignore_routes_with_linkdown=1"
    elif neighbour and neighbour.reachability is Reachability.FAILED:
        cause = f"that Linux uses although {prefix.show_address(gateway)} does not answer"
    else:
        return
    name = link.name if link else index
    build.warnings.add(f"multipath routes are punted while they have a hop on {name} {cause}")
