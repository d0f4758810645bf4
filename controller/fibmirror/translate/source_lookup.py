"""Tells the firewall which interfaces a nexthop leads out of, for the route to a source."""

from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import Reverse
from fibmirror.kernel.values import Family, Hop
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Leads
from fibmirror.pipeline.declaration import ID_KEY_BYTES, Pool
from fibmirror.pipeline.firewall_tables import SOURCE_HOPS
from fibmirror.translate.graph import Build
from fibmirror.translate.placement import InterfaceId, place

_ANY_OTHER = prefix.everything(ID_KEY_BYTES)


def describe_hops(build: Build, family: Family, listed: list[Hop]) -> None:
    """For the build of a nexthop id. IPv4 takes any hop of a route, and IPv6 may take only one."""
    if not build.read(build.state.firewall.source_checks, family):
        return
    links = {hop.link for hop in listed}
    found = Reverse.BACK if family is Family.IPV4 or len(links) == 1 else Reverse.UNKNOWN
    if not links or any(hop.encapsulation for hop in listed):
        return
    build.put(SOURCE_HOPS, build.id, _ANY_OTHER, Leads(Reverse.ELSEWHERE))
    for link in links:
        if place(build, link) and (number := build.refer(InterfaceId(link))) < Pool.INTERFACE.size:
            build.put(SOURCE_HOPS, build.id, tables.id_key(number), Leads(found))
