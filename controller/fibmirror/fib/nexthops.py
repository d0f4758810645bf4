"""Nexthop ids: what a nexthop object, or a set of inline hops, does with a packet now.

Routes hold only the id, so nothing that happens here rewrites a route.
"""

from collections import Counter
from dataclasses import dataclass, replace

from fibmirror import prefix
from fibmirror.fib import weights
from fibmirror.fib.adjacencies import Adjacency
from fibmirror.fib.graph import Build, Recipe
from fibmirror.fib.placement import InterfaceId, barrier, place, rp_filter
from fibmirror.kernel.values import Family, Hop, Nexthop, Reachability, Settings
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import MAX_MTU, Accept, Action, Connected, Group, Stop, Via
from fibmirror.pipeline.reasons import Reason

MAX_BUCKETS = 4096
_HASHES = 1 << 8 * tables.HASH_BYTES
# Buckets that do not divide the hashes evenly get at least this many prefixes' worth each.
_BUCKET_GRAIN = 64


def is_dead(build: Build, family: Family, hop: Hop) -> bool | None:
    """Whether Linux passes over an inline hop, or None if that cannot be told from its link."""
    link = build.read(build.state.links, hop.link)
    if link is None or not link.up:
        return True
    if not link.carrier and _ignores_linkdown(build, family, hop.link):
        # An IPv4 route's IPv6 gateway is marked only if the carrier went after the route came.
        return None if len(hop.gateway) > family.size else True
    return None if build.read(build.state.dead_hops, (hop.link, family)) else False


def _ignores_linkdown(build: Build, family: Family, link: int) -> bool:
    own = build.read(build.state.link_settings, (link, family))
    shared = build.read(build.state.settings, family)
    # IPv6 copies a write of `all` to every link and then reads only the link's own.
    inherited = family is Family.IPV4 and shared is not None and shared.ignore_linkdown
    return inherited or (own is not None and own.ignore_linkdown)


@dataclass(frozen=True)
class Path(Recipe):
    """Its value is the Stop that all its packets meet, if there is one."""

    pool = tables.Pool.NEXTHOP
    urgent = True
    family: Family  # of the packets, which need not be that of the gateways
    nexthop: int
    hops: tuple[Hop, ...]
    mtu: int

    def build(self, build: Build) -> Stop | None:
        stop = self._object(build) if self.nexthop else self._inline(build)
        if stop:
            build.put(tables.NEXTHOPS, build.id, (), Group.of({stop: 1}))
        return stop

    def _settings(self, build: Build) -> Settings:
        return build.read(build.state.settings, self.family) or Settings()

    def _inline(self, build: Build) -> Stop | None:
        dead = [is_dead(build, self.family, hop) for hop in self.hops]
        hops = [hop for hop, gone in zip(self.hops, dead, strict=True) if not gone]
        if not hops or (len(self.hops) > 1 and None in dead):
            return Stop(Reason.LINK_DOWN)
        self._allow_reverse(build, list(self.hops))
        if self._settings(build).use_neighbours:
            hops = _around_failures(build, hops)
        return self._spread(build, hops)

    def _object(self, build: Build) -> Stop | None:
        found = build.read(build.state.nexthops, self.nexthop)
        if found is None:
            return Stop(Reason.SYNCING)
        members = {
            number: (build.read(build.state.nexthops, number) or Nexthop(unsupported=True), weight)
            for number, weight in found.members or ((self.nexthop, 1),)
        }
        if any(member.blackhole for member, _ in members.values()):
            return Stop(Reason.BLACKHOLE)
        if found.unsupported or any(member.unsupported for member, _ in members.values()):
            return Stop(Reason.UNSUPPORTED_ROUTE)
        hops = {n: replace(m.hop, weight=weight) for n, (m, weight) in members.items() if m.hop}
        self._allow_reverse(build, list(hops.values()))
        if found.resilient and len(hops) > 1:
            return self._fill_buckets(build, hops)
        return self._spread(build, _around_failures(build, list(hops.values())))

    def _members(self, build: Build, hops: list[Hop]) -> list[Action] | Stop:
        """Each hop's action, or the reason to leave all of them to Linux.

        Punting only one hop's share would not do: Linux would spread that share again, by its own
        hash, over every hop.
        """
        if len(hops) > 1 and (policy := self._settings(build).hash_policy) > 1:
            build.warnings.add(
                f"{self.family.label} multipath routes are punted, because "
                f"fib_multipath_hash_policy is {policy}; set it to 0 or 1 to offload them"
            )
            return Stop(Reason.UNSUPPORTED_SETTING)
        actions = [self._member(build, hop) for hop in hops]
        return next((action for action in actions if isinstance(action, Stop)), actions)

    def _member(self, build: Build, hop: Hop) -> Action:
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
        mtu = min(filter(None, (self.mtu, settings.mtu, at.link.mtu, at.base.mtu, MAX_MTU)))
        # Linux ignores an inline gateway that is our own address, if it was when the route came.
        own = build.read(build.state.addresses, (hop.link, Family.IPV4)) or ()
        if any(address.local == hop.gateway for address in own):
            return Stop(Reason.UNSUPPORTED_ROUTE)
        if hop.gateway:
            return Via(build.refer(Adjacency(hop.link, hop.gateway)), mtu)
        return Connected(build.refer(InterfaceId(hop.link)), mtu)

    def _spread(self, build: Build, hops: list[Hop]) -> Stop | None:
        actions = self._members(build, hops)
        if isinstance(actions, Stop):
            return actions
        shares: Counter[Action] = Counter()
        for action, hop in zip(actions, hops, strict=True):
            if hop.weight:
                shares[action] += hop.weight
        fitted = weights.fit(list(shares.values()), build.config.max_group_weight)
        if fitted is None:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        build.put(tables.NEXTHOPS, build.id, (), Group.of(dict(zip(shares, fitted, strict=True))))
        return None

    def _fill_buckets(self, build: Build, hops: dict[int, Hop]) -> Stop | None:
        """Gives each of the kernel's buckets a fixed range of hashes."""
        buckets = build.read(build.state.buckets, self.nexthop)
        if not buckets:
            return Stop(Reason.SYNCING)
        if len(buckets) > MAX_BUCKETS:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        actions = self._members(build, list(hops.values()))
        if isinstance(actions, Stop):
            return actions
        by_member = dict(zip(hops, actions, strict=True))
        count = len(buckets)
        step = max(1, _HASHES // _BUCKET_GRAIN >> (count - 1).bit_length())
        edges = [bucket * _HASHES // count // step * step for bucket in range(count + 1)]
        for bucket, member in enumerate(buckets):
            action = by_member.get(member, Stop(Reason.SYNCING))
            for span in prefix.spanning(edges[bucket], edges[bucket + 1], tables.HASH_BYTES):
                build.put(tables.BUCKETS, build.id, span, action)
        return None

    def _allow_reverse(self, build: Build, hops: list[Hop]) -> None:
        """Lets sources that are routed here pass rp_filter: on any link, and on those of `hops`."""
        if self.family is not Family.IPV4 or not build.config.checks_reverse_path:
            return
        key = tables.id_key(build.id)
        build.put(tables.REVERSE_HOPS, 0, key, Accept())
        for link in {hop.link for hop in hops}:
            if rp_filter(build, link) and place(build, link):
                build.put(tables.REVERSE_HOPS, build.refer(InterfaceId(link)), key, Accept())


def _around_failures(build: Build, hops: list[Hop]) -> list[Hop]:
    """Moves the weight of a hop whose neighbour failed to the next good hop, else to the first.

    The failed hop stays, with no weight, so that its adjacency is still watched and retried.
    """

    def good(hop: Hop) -> bool:
        neighbour = build.read(build.state.neighbours, (hop.link, hop.gateway))
        return neighbour is None or neighbour.reachability is not Reachability.FAILED

    if len(hops) == 1:
        return hops
    usable = [position for position, hop in enumerate(hops) if good(hop)] or [0]
    shares = [0] * len(hops)
    for position, hop in enumerate(hops):
        shares[next((later for later in usable if later >= position), usable[0])] += hop.weight
    return [replace(hop, weight=share) for hop, share in zip(hops, shares, strict=True)]
