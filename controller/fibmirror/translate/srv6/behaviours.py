"""Translates a local SID's behaviour for each shape of packet. Any other shape is punted."""

from dataclasses import replace

from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import (
    Bind,
    Csid,
    Decapsulate,
    Endpoint,
    NextSegment,
    Order,
    ShiftSid,
)
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Shape
from fibmirror.translate import resolve
from fibmirror.translate.graph import Build
from fibmirror.translate.placement import TableId, closed, place_vrf, rp_filter
from fibmirror.translate.routing import Routing, Searching
from fibmirror.translate.srv6 import policies
from fibmirror.translate.srv6.view import View

Actions = dict[Shape, Endpoint]

_FORMATS = {(32, 16): Csid.F32_16, (32, 32): Csid.F32_32, (48, 16): Csid.F48_16}
_NO_SEARCH: Searching = 0, 0, Order.OTHER_FIRST, Reason.FORWARDED, 0
_WITH_SEGMENTS = Shape.MORE_SEGMENTS, Shape.LAST_SEGMENT
_INNER = {Family.IPV4: Shape.IPV4, Family.IPV6: Shape.IPV6}
_UNCOVERS = {
    Behaviour.END_DX4: (Family.IPV4,),
    Behaviour.END_DT4: (Family.IPV4,),
    Behaviour.END_DX6: (Family.IPV6,),
    Behaviour.END_DT6: (Family.IPV6,),
    Behaviour.END_DT46: tuple(Family),
}


def actions(build: Build, view: View, sid: LocalSid, link: int, *, shift: bool) -> Actions:
    """`shift` says that the address has a NEXT-CSID argument. No action has its counter yet."""
    features, behaviour = build.config.features, sid.behaviour
    flavoured = Behaviour.END, *((Behaviour.END_X,) if not sid.psp else ())
    if (sid.psp or sid.csid) and behaviour not in flavoured:
        return {}
    if behaviour in _UNCOVERS:
        found = {
            _INNER[each]: _decapsulate(build, view, sid, each) for each in _UNCOVERS[behaviour]
        }
        return {shape: action for shape, action in found.items() if action}
    if behaviour is Behaviour.END_B6_ENCAPS:
        return _bind(build, view, sid, link) if Feature.BINDING_SIDS in features else {}

    routing = Routing.in_table(Family.IPV6, sid.table) if sid.table else view.ipv6
    if behaviour is Behaviour.END_X:
        onward = _directly(resolve.toward(build, routing, sid.via))
    else:
        onward = _by_search(build, routing)
    if onward is None:
        return {}
    if shift:
        form = _FORMATS.get(sid.csid or (0, 0))
        if form is None or Feature.NEXT_CSID not in features:
            return {}
        return dict.fromkeys(Shape, ShiftSid(*onward, 0, form))
    plain = NextSegment(*onward, 0, pop=False)
    # Linux overlooks psp on a SID that has next-csid too.
    if not sid.psp or sid.csid:
        return dict.fromkeys(_WITH_SEGMENTS, plain)
    last = {Shape.LAST_SEGMENT: replace(plain, pop=True)} if Feature.PSP in features else {}
    return {Shape.MORE_SEGMENTS: plain, **last}


_Onward = tuple[int, int, Order, Reason, int, int]


def _directly(nexthop: int) -> _Onward | None:
    return (*_NO_SEARCH, nexthop) if nexthop else None


def _by_search(build: Build, routing: Routing) -> _Onward | None:
    """Linux fills in less of the flow for this second lookup, and how much depends on its age."""
    return (*routing.searching(build), 0) if routing.by_addresses else None


def _bind(build: Build, view: View, sid: LocalSid, link: int) -> Actions:
    push = policies.push(build, view, Headend(Mode.ENCAP, sid.segments), link)
    if push is None:
        return {}
    action = Bind(*_NO_SEARCH, push.nexthop, 0, push.tunnel, push.overhead)
    return dict.fromkeys(_WITH_SEGMENTS, action)


def _decapsulate(build: Build, view: View, sid: LocalSid, family: Family) -> Endpoint | None:
    vrf_table = sid.vrf_table or view.vrf_table
    routing: Routing | None
    if sid.table:
        routing = Routing.in_table(family, sid.table)
    elif sid.vrf_table or (vrf_table and family is Family.IPV4):
        routing = _through_vrf(build, vrf_table, family)
    else:
        routing = view.ipv4 if family is Family.IPV4 else view.ipv6
    if routing is None:
        return None
    if any(sid.via):
        # End.DX4 routes by nh4, and then asks a link for the packet's own destination.
        nexthop = resolve.toward(build, routing, sid.via, as_gateway=family is Family.IPV6)
        onward = _directly(nexthop)
    else:
        onward = _by_search(build, routing)
    settings = build.read(build.state.settings, family)
    hash_ports = settings is not None and settings.hash_policy == 1
    vrf = build.refer(TableId(vrf_table)) if vrf_table else 0
    return Decapsulate(*onward, 0, vrf, hash_ports) if onward else None


def _through_vrf(build: Build, table: int, family: Family) -> Routing | None:
    at = place_vrf(build, table)
    if at is None or not at.link.up or closed(build, at, family):
        return None
    if family is Family.IPV4 and rp_filter(build, at.link.index):
        build.warnings.add(
            "IPv4 that SRv6 brings into a VRF is punted while rp_filter is on there; run "
            "`sysctl net/ipv4/conf/all/rp_filter=0 net/ipv4/conf/VRF/rp_filter=0`"
        )
        return None
    return Routing.of(build, at, family)
