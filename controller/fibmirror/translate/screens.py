"""Lists the addresses that send a packet to Linux before any route is looked up."""

from collections.abc import Iterable
from dataclasses import dataclass

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, Family, Hop
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.placement import TableId

# ip_route_input_slow and ip6_forward. Linux does forward the rest of 0/8, 240/4 and 169.254/16.
_NEVER_FORWARDED = {
    "0.0.0.0/32": Reason.MARTIAN,
    "127.0.0.0/8": Reason.MARTIAN,
    "224.0.0.0/4": Reason.MULTICAST,
    "255.255.255.255/32": Reason.MULTICAST,
    "::/127": Reason.MARTIAN,
    "fe80::/10": Reason.LINK_LOCAL,
    "ff00::/8": Reason.MULTICAST,
}
SCREENED = {prefix.parse(text): reason for text, reason in _NEVER_FORWARDED.items()}


def is_screened(destination: Prefix) -> bool:
    return any(
        len(each) == len(destination) and prefix.covers(each, destination) for each in SCREENED
    )


@dataclass(frozen=True)
class Martians(Recipe):
    def build(self, build: Build) -> None:
        for each, reason in SCREENED.items():
            family = Family.of(each[:-1])
            build.put(tables.DESTINATION_SCREEN[family], 0, each, Stop(reason))
            build.put(tables.SOURCE_SCREEN[family], 0, each, Stop(Reason.MARTIAN))


def is_own(routes: RouteSet) -> bool:
    return any(kind.for_this_host for kind in routes.types)


def screen_own_route(build: Build, family: Family, table: int, destination: Prefix) -> None:
    """For a route of the local table, or one for this host in another table."""
    if is_screened(destination):
        return
    if table == LOCAL_TABLE:
        build.put(tables.DESTINATION_SCREEN[family], 0, destination, Stop(Reason.LOCAL))
    if family is Family.IPV6:
        return
    # IPv4 refuses its own addresses as sources. A table that no rule names is a VRF's or nobody's.
    index = build.read(build.derived.rule_indexes, family)
    if table == LOCAL_TABLE or (index and table in index.named_tables):
        build.put(tables.SOURCE_SCREEN[family], 0, destination, Stop(Reason.OWN_SOURCE))
    else:
        scope = build.refer(TableId(table))
        build.put(tables.VRF_SCREEN, scope, destination, Stop(Reason.OWN_SOURCE))


def screen_leaks(build: Build, table: int, hops: Iterable[Hop]) -> None:
    """Linux checks the source of IPv4 from outside the VRFs in the VRF that it leaves by."""
    for hop in hops:
        link = build.read(build.state.links, hop.link)
        vrf = build.read(build.state.links, link.master) if link and link.master else link
        if vrf and vrf.vrf_table not in (0, table):
            index = build.read(build.derived.rule_indexes, Family.IPV4)
            if table == MAIN_TABLE or (index and table in index.named_tables):
                build.refer(LeakedInto(vrf.vrf_table))


@dataclass(frozen=True)
class LeakedInto(Recipe):
    table: int

    def build(self, build: Build) -> None:
        for own in build.read(build.derived.own_routes, self.table) or ():
            if not is_screened(own):
                build.put(tables.SOURCE_SCREEN[Family.IPV4], 0, own, Stop(Reason.OWN_SOURCE))


@dataclass(frozen=True)
class OwnAddress(Recipe):
    """Without custom rules Linux tests a source against its addresses, local route or not."""

    link: int
    address: bytes

    def build(self, build: Build) -> None:
        link = build.read(build.state.links, self.link)
        if link is None or link.vrf_table or link.master_kind == "vrf":
            return
        if not is_screened(own := prefix.host(self.address)):
            build.put(tables.SOURCE_SCREEN[Family.IPV4], 0, own, Stop(Reason.OWN_SOURCE))
