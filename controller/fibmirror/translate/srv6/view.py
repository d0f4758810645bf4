"""Groups the interfaces that route alike into views, which share SIDs and first-segment lookups."""

from dataclasses import dataclass
from functools import cached_property

from fibmirror.kernel.values import Family
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import Feature
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.placement import Placement, closed, rp_filter
from fibmirror.translate.routing import Routing


@dataclass(frozen=True)
class View:
    ipv6: Routing
    # For what End.DX4 uncovers. In a VRF that comes in by the VRF device, and this is None.
    ipv4: Routing | None
    vrf_table: int
    takes_sids: bool

    @cached_property
    def rank(self) -> tuple[int, int, str]:
        """Where only some views can be served, the lowest are."""
        return self.vrf_table, self.ipv6.default.other, repr(self)


@dataclass(frozen=True)
class ViewId(Recipe):
    pool = Pool.VIEW
    view: View


@dataclass(frozen=True)
class Viewer(Recipe):
    """Exists while an interface of the view searches so, for one of the families."""

    view: View
    routing: Routing


def view_id(build: Build, view: View) -> int:
    """0 in place of an id that is too wide, which in a key would pass for another."""
    number = build.refer(ViewId(view))
    return number if number < Pool.VIEW.size else 0


def view_of(build: Build, at: Placement, routings: dict[Family, Routing]) -> View | None:
    """None if the link's packets get no SRv6 in the data plane."""
    state = build.state
    shared = build.read(state.settings, Family.IPV6)
    able = build.config.features & (Feature.HEADEND | Feature.INLINE | Feature.ENDPOINTS)
    if not (able and shared and shared.forwarding) or shared.unsupported:
        return None
    tunnels = build.read(state.tunnel_settings, Family.IPV6)
    if tunnels and tunnels.hooks and not build.config.bypass_netfilter:
        build.warnings.add(
            "SRv6 is punted, because nf_hooks_lwtunnel shows it to netfilter; pass "
            "--bypass-netfilter to offload it unfiltered"
        )
        return None
    links = at.link, at.vrf or at.link
    settings = [build.read(state.link_settings, (link.index, Family.IPV6)) for link in links]
    no_ipv4 = at.vrf or closed(build, at, Family.IPV4) or rp_filter(build, at.link.index)
    return View(
        ipv6=routings[Family.IPV6],
        ipv4=None if no_ipv4 else routings[Family.IPV4],
        vrf_table=at.vrf.vrf_table if at.vrf else 0,
        takes_sids=not any(each and each.requires_hmac for each in settings),
    )
