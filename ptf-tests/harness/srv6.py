"""Defines the steps that add SRv6 routes to the kernel's state, and the fabric behind them.

Our own SIDs are in fc00:1::/32. fc00:2::/32 lies behind eth2, and fc00:3::/32 behind eth3.
"""

from dataclasses import replace

from fibmirror.kernel.encapsulation import EncapType, UnknownEncap
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.kernel.values import MAIN_TABLE, TunnelSettings
from harness import names
from harness.kernel import ViaHop, change, only, route, sysctl
from harness.names import V4, V6
from harness.packets import Packet, Srh
from harness.rewrites import TUNNEL_SOURCE

SID = "fc00:1::e"

_MODES = {"encap": Mode.ENCAP, "encap.red": Mode.ENCAP_RED, "inline": Mode.INLINE}
_BEHAVIOURS = {each.label: each for each in Behaviour}


def path(count):
    """Segments with no two words alike, of which only the first lies behind eth2."""
    return tuple(f"fc00:{3 if n else 2}:{n}1:{n}2:{n}3:{n}4:{n}5:{n}6" for n in range(count))


def through(*left, **fields):
    """A packet that has reached SID, and has these segments left."""
    return Packet(SID, srh=Srh((SID, *left), len(left)), inner=Packet(), **fields)


def _packed(segments):
    return tuple(names.address(V6, each) for each in segments)


def seg6(segments, mode="encap", *, dev="eth4", weight=1):
    """A hop. What is not mirrored is known only by the kernel's own bytes."""
    known = mode in _MODES
    unknown = UnknownEncap(EncapType.SEG6, mode.encode())
    encapsulation = Headend(_MODES[mode], _packed(segments)) if known else unknown
    return ViaHop(dev, weight, host=None, encapsulation=encapsulation)


def sid(to, action, *, within=MAIN_TABLE, dev="eth4", nexthop="", segments=(), vrf=0, **fields):
    encapsulation = UnknownEncap(EncapType.SEG6_LOCAL, action.encode())
    if action in _BEHAVIOURS:
        via = names.address(V4 if action == "End.DX4" else V6, nexthop) if nexthop else b""
        fields |= {"vrf_table": vrf, "via": via, "segments": _packed(segments)}
        encapsulation = LocalSid(_BEHAVIOURS[action], **fields)
    return route(to, ViaHop(dev, host=None, encapsulation=encapsulation), table=within)


def _set_tunnels(state, **fields):
    state.tunnel_settings.put(
        V6, replace(state.tunnel_settings.get(V6, TunnelSettings()), **fields)
    )


@change
def tunnel_source(state, family, address):
    _set_tunnels(state, source=names.address(V6, address) if address else b"")


@change
def flow_label(state, family, value):
    _set_tunnels(state, flow_label=value)


FABRIC = (
    only(V6, sysctl(forwarding=True)),
    tunnel_source(TUNNEL_SOURCE),
    route("fc00:2::/32", "eth2"),
    route("fc00:3::/32", "eth3"),
)
