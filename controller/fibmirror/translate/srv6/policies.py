"""Translates headend routes into the headers to push, and the path to their first segment."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from fibmirror.kernel.srv6 import Headend, Mode
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    MAX_SEGMENTS,
    Action,
    Encapsulate,
    Insert,
    Label,
    Push,
    Segments,
    Stop,
)
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import hops, resolve, watches
from fibmirror.translate.graph import Build, Recipe, Urgency
from fibmirror.translate.nexthops import Path
from fibmirror.translate.srv6 import source as sources
from fibmirror.translate.srv6.view import View, view_id
from fibmirror.translate.watches import HopWatch, WatchedHop

_IPV6_HEADER, _SRH, _SEGMENT = 40, 8, 16


@dataclass(frozen=True)
class Tunnel(Recipe):
    """Never changes, so a packet cannot meet half of one."""

    pool = Pool.TUNNEL
    header: Encapsulate | Insert
    segments: tuple[int, ...]  # as the SRH lists them
    watched: WatchedHop | None = None

    @property
    def overhead(self) -> int:
        listed = _SRH + _SEGMENT * len(self.segments) if self.segments else 0
        return listed + (_SEGMENT if isinstance(self.header, Insert) else _IPV6_HEADER)

    def build(self, build: Build) -> None:
        build.put(tables.TUNNELS, build.id, (), self.header)
        if self.segments:
            build.put(tables.SEGMENT_LISTS, build.id, (), Segments(*self.segments))


@dataclass(frozen=True)
class Policies(Recipe):
    """A path's policy, for each view that may find it in this table."""

    table: int
    path: Path

    def build(self, build: Build) -> None:
        family = self.path.family
        views = build.read(build.derived.served_views, (family, self.table)) or ()
        settings = build.read(build.state.settings, family)
        if settings and settings.rp_filter:
            build.warnings.add(
                "IPv4 routes with `encap seg6` are punted while rp_filter is on; run "
                "`sysctl net/ipv4/conf/all/rp_filter=0`, and the same for the links"
            )
        for view in views:
            assert isinstance(view, View)
            build.refer(Policy(view, self.path))


@dataclass(frozen=True)
class Policy(Recipe):
    """Its value is None once it is offloaded."""

    urgency = Urgency.POLICY
    view: View
    path: Path

    def build(self, build: Build) -> Stop | None:
        family, way = self.path.family, self.path.active(build)
        found = hops.select(build, family, way)
        if isinstance(found, Stop):
            return found
        if not hops.can_spread(build, family, found):
            return Stop(Reason.UNSUPPORTED_SETTING)
        legs = []
        for hop in found.used:
            headend = hop.encapsulation
            if found.resilient or not isinstance(headend, Headend):
                return Stop(Reason.ENCAPSULATION)
            hop_limit = _outer_hop_limit(build, hop.link, way.hop_limit)
            # An IPv4 route can get `inline` from an IPv6 object. Linux drops its packets.
            if family is Family.IPV4 and (hop_limit < 1 or headend.mode is Mode.INLINE):
                return Stop(Reason.ENCAPSULATION)
            leg = _leg(build, self.view, headend, hop.link, hop_limit * (family is Family.IPV4))
            if leg is None:
                return Stop(Reason.ENCAPSULATION)
            legs.append(leg)
        if len({leg.underlay for leg in legs}) > 1 or len({x.tunnel.overhead for x in legs}) > 1:
            equalized = _equalize_mtus(build, legs)
            if isinstance(equalized, Stop):
                return equalized
            legs = equalized
        watched = self.path.watch_hops(build, found)
        # No packet may take the underlay's detour if the same failure ends the policy.
        if not any(watched) and any(leg.may_detour(build) for leg in legs):
            watched = watches.of_hops(build, family, found)
        members: list[Action] = [
            leg.push(build, each) for leg, each in zip(legs, watched, strict=True)
        ]
        group = hops.group(build, found.used, members)
        if group is None:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        if not (view := view_id(build, self.view)):
            return Stop(Reason.TABLE_FULL)
        build.put(tables.POLICIES, build.refer(self.path), tables.id_key(view), group)
        return None


class _Leg(NamedTuple):
    tunnel: Tunnel
    underlay: Path

    def push(self, build: Build, watched: WatchedHop | None = None) -> Push:
        tunnel = replace(self.tunnel, watched=watched) if watched else self.tunnel
        if watched:
            build.refer(HopWatch(tables.TUNNEL_WATCHES, tunnel, watched))
        return Push(build.refer(tunnel), build.refer(self.underlay), tunnel.overhead)

    def may_detour(self, build: Build) -> bool:
        path = self.underlay
        return build.config.takes_detours and bool(
            path.backup or len(hops.listed(build, path.primary)) > 1
        )


def _equalize_mtus(build: Build, legs: list[_Leg]) -> list[_Leg] | Stop:
    """Makes a group's policies all punt the same packets, as a group of plain hops does."""
    inner_mtus = []
    for tunnel, underlay in legs:
        mtu = underlay.common_mtu(build)
        if isinstance(mtu, Stop):
            build.refer(underlay)  # so that its neighbours get resolved
            return Stop(Reason.ENCAPSULATION) if mtu.reason.drops else mtu
        inner_mtus.append(mtu - tunnel.overhead)
    return [
        _Leg(tunnel, replace(underlay, share_mtu=max(min(inner_mtus), 0) + tunnel.overhead))
        for tunnel, underlay in legs
    ]


def push(build: Build, view: View, headend: Headend, link: int) -> Push | None:
    """None if the packet is left to Linux. `link` is the route's `dev`."""
    leg = _leg(build, view, headend, link, 0)
    return leg.push(build) if leg else None


def _leg(build: Build, view: View, headend: Headend, link: int, hop_limit: int) -> _Leg | None:
    inline = headend.mode is Mode.INLINE
    settings = build.read(build.state.tunnel_settings, Family.IPV6)
    if (
        settings is None
        or link == LOOPBACK
        or len(headend.segments) > MAX_SEGMENTS
        or (Feature.INLINE if inline else Feature.HEADEND) not in build.config.features
    ):
        return None
    first = headend.segments[0]
    source = b"" if inline else sources.choose(build, settings, link, first)
    underlay = None if source is None else resolve.path_toward(build, view.ipv6, first, source)
    if source is None or underlay is None:
        return None
    if hops.is_linuxs_choice(build, Family.IPV6):
        underlay = replace(underlay, own_hash=True)

    listed = tuple(_number(each) for each in reversed(headend.segments))
    header: Encapsulate | Insert = Insert(listed[-1], len(listed))
    if not inline:
        if not view.vrf_table and resolve.is_local(build, source):
            underlay = replace(underlay, own_source=True)
        left = len(listed) - 1
        listed = listed[:-1] if headend.mode is Mode.ENCAP_RED else listed
        label = {-1: Label.ZERO, 0: Label.COPY, 1: Label.HASH}[max(-1, min(settings.flow_label, 1))]
        header = Encapsulate(_number(source), _number(first), hop_limit, label, len(listed), left)
    return _Leg(Tunnel(header, listed), underlay)


def _outer_hop_limit(build: Build, link: int, of_route: int) -> int:
    """As it leaves, around IPv4."""
    settings = build.read(build.state.link_settings, (link, Family.IPV6))
    return (of_route or (settings.hop_limit if settings else 0)) - 1


def _number(address: bytes) -> int:
    return int.from_bytes(address, "big")
