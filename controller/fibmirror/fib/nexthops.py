"""Nexthop ids: what a nexthop object, or a set of inline hops, does with a packet now.

Routes hold only the id, so nothing that happens here rewrites a route.
"""

from dataclasses import dataclass

from fibmirror import prefix
from fibmirror.fib import hops, port_limits
from fibmirror.fib.adjacencies import Adjacency
from fibmirror.fib.graph import Build, Recipe
from fibmirror.fib.hops import Way
from fibmirror.fib.placement import InterfaceId, barrier, place, rp_filter
from fibmirror.kernel.values import Family, Hop
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Accept, Action, Connected, Group, Stop, Via
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason

MAX_BUCKETS = 4096
_HASHES = 1 << 8 * tables.HASH_BYTES
# Buckets that do not divide the hashes evenly get at least this many prefixes' worth each.
_BUCKET_GRAIN = 64


@dataclass(frozen=True)
class Path(Recipe):
    """Its value is the Stop that all its packets meet, if there is one."""

    pool = tables.Pool.NEXTHOP
    urgent = True
    family: Family  # of the packets, which need not be that of the gateways
    primary: Way
    backup: Way | None = None  # the prefix's next route, so that one write moves all that share it
    neighbour: bytes = b""  # for hops with no gateway, in place of the packet's destination

    def way(self, build: Build) -> Way:
        """The one in use."""
        if self.backup and hops.has_failed(build, self.family, self.primary):
            return self.backup
        return self.primary

    def build(self, build: Build) -> Stop | None:
        way = self.way(build)
        stop = self._fill(build, way)
        if stop:
            build.put(tables.NEXTHOPS, build.id, (), Group.of({stop: 1}))
        if self.backup and way is self.primary:
            # Holding its adjacencies has them written and resolved before they are needed.
            for hop in hops.listed(build, self.backup):
                self._member(build, hop, 0)
        return stop

    def _fill(self, build: Build, way: Way) -> Stop | None:
        found = hops.select(build, self.family, way)
        if isinstance(found, Stop):
            return found
        self._allow_reverse(build, found.listed)
        if not hops.can_spread(build, self.family, found):
            return Stop(Reason.UNSUPPORTED_SETTING)
        actions = [self._member(build, hop, way.mtu) for hop in found.used]
        # Punting only one hop's share would not do: Linux would spread that share again, by its
        # own hash, over every hop.
        if stop := next((action for action in actions if isinstance(action, Stop)), None):
            return stop
        if found.resilient:
            return _fill_buckets(build, way, dict(zip(found.resilient, actions, strict=True)))
        group = hops.group(build, found.used, actions)
        if group is None:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        build.put(tables.NEXTHOPS, build.id, (), group)
        return None

    def _member(self, build: Build, hop: Hop, route_mtu: int) -> Action:
        if hop.encapsulation:
            return Stop(Reason.ENCAPSULATION)
        at = place(build, hop.link)
        if at is None or not at.link.arp:
            return Stop(Reason.FOREIGN_LINK)
        port = at.link, at.base, at.port
        if reason := barrier(build, at, self.family) or port_limits.egress(build, *port):
            return Stop(reason)
        settings = build.read(build.state.link_settings, (hop.link, self.family))
        if settings is None:
            return Stop(Reason.FORWARDING_OFF)
        mtu = min(filter(None, (route_mtu, settings.mtu, port_limits.mtu(*port))))
        # Linux ignores an inline gateway that is our own address, if it was when the route came.
        ipv4_gateway = len(hop.gateway) == Family.IPV4.size
        if ipv4_gateway and build.read(build.state.own_addresses, (hop.link, hop.gateway)):
            return Stop(Reason.UNSUPPORTED_ROUTE)
        if gateway := hop.gateway or self.neighbour:
            return Via(build.refer(Adjacency(hop.link, gateway)), mtu)
        return Connected(build.refer(InterfaceId(hop.link)), mtu)

    def _allow_reverse(self, build: Build, listed: list[Hop]) -> None:
        """Lets sources that are routed here pass rp_filter: on any link, and on the hops' own."""
        if self.family is not Family.IPV4 or not build.config.checks_reverse_path:
            return
        if build.id >= tables.Pool.NEXTHOP.size:  # its key would be another's
            return
        key = tables.id_key(build.id)
        build.put(tables.REVERSE_HOPS, 0, key, Accept())
        for link in {hop.link for hop in listed}:
            if rp_filter(build, link) and place(build, link):
                build.put(tables.REVERSE_HOPS, build.refer(InterfaceId(link)), key, Accept())


def _fill_buckets(build: Build, way: Way, by_member: dict[int, Action]) -> Stop | None:
    """Gives each of the kernel's buckets a fixed range of hashes."""
    buckets = build.read(build.state.buckets, way.nexthop)
    if not buckets:
        return Stop(Reason.SYNCING)
    count = len(buckets)
    if count > MAX_BUCKETS or Feature.RESILIENT_GROUPS not in build.config.features:
        return Stop(Reason.UNSUPPORTED_ROUTE)
    step = max(1, _HASHES // _BUCKET_GRAIN >> (count - 1).bit_length())
    edges = [bucket * _HASHES // count // step * step for bucket in range(count + 1)]
    for bucket, member in enumerate(buckets):
        action = by_member.get(member, Stop(Reason.SYNCING))
        for span in prefix.spanning(edges[bucket], edges[bucket + 1], tables.HASH_BYTES):
            build.put(tables.BUCKETS, build.id, span, action)
    return None
