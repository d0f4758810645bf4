"""Reads tenants back from the kernel, which is their only record.

A tenant's links are in link group MARK, and its routes have protocol MARK. Both are set as the
object is made, so a tenant that a crash left unfinished is still recognised.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from fibmirror.kernel import prefix
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid
from fibmirror.kernel.values import MAIN_TABLE, Family, Link, RouteType
from fibmirror.netlink import framing, links, routes
from fibmirror.provision.session import Session
from fibmirror.provision.tenants.specs import Tenant, TenantRoute

MARK = 102
IFLA_GROUP = 27
_LINK_LOCAL = prefix.parse("fe80::/64")


@dataclass
class InstalledTenant:
    """As much of a tenant as exists."""

    name: str
    table: int
    vrf: Link | None = None
    link: Link | None = None
    port: str = ""
    ipv4_only: bool = False
    foreign_links: list[str] = field(default_factory=list)  # other links in its VRF
    addresses: set[str] = field(default_factory=set)
    sids: dict[str, Behaviour] = field(default_factory=dict)
    throws: set[str] = field(default_factory=set)
    # Only after `TenantReader.read_routes`:
    closed: set[str] = field(default_factory=set)  # the default routes that are unreachable
    routes: dict[str, TenantRoute] = field(default_factory=dict)

    @property
    def link_names(self) -> list[str]:
        return [link.name for link in (self.vrf, self.link) if link]

    def spec(self) -> Tenant | None:
        """None if it is unfinished."""
        if not (self.link and self.sids):
            return None
        return Tenant.model_construct(
            name=self.name,
            port=self.port,
            vlan=self.link.vlan,
            sid=min(self.sids),
            addresses=sorted(self.addresses),
            routes=list(self.routes.values()),
            ipv4_only=self.ipv4_only,
            link=self.link.name,
            table=self.table,
        )


class TenantReader:
    def __init__(self, session: Session) -> None:
        self._session = session
        bodies = {links.IFINFO.unpack_from(body)[2]: body for body in links.dump(session.channel)}
        self.links = {index: links.decode_link(body) for index, body in bodies.items()}
        self.named = {name: x for x in self.links.values() for name in (x.name, *x.altnames)}
        self._by_index = {
            index: InstalledTenant(link.name, link.vrf_table, link)
            for index, link in self.links.items()
            if link.vrf_table and _is_marked(bodies[index])
        }
        self.tenants = {installed.name: installed for installed in self._by_index.values()}
        if self.tenants:
            self._read_members(bodies)
            self._read_segments()

    def _read_members(self, bodies: dict[int, bytes]) -> None:
        addresses = defaultdict(set)
        for body in self._session.channel.dump(links.GET_ADDRESS, links.IFADDR.pack(0, 0, 0, 0, 0)):
            if (found := links.decode_address(body)) and not _is_automatic(found[1].local):
                index, own = found
                addresses[index].add(f"{prefix.show_address(own.local)}/{own.length}")
        for index, link in self.links.items():
            if not (installed := self._by_index.get(link.master)):
                continue
            if link.vlan and _is_marked(bodies[index]):
                installed.link, installed.port = link, self.links[link.parent].name
                installed.ipv4_only = Family.IPV6 not in links.decode_settings(bodies[index])
                installed.addresses = addresses[index]
            else:
                installed.foreign_links.append(link.name)

    def _read_segments(self) -> None:
        by_table = {installed.table: installed for installed in self.tenants.values()}
        for found in self._routes(Family.IPV6, 0, RouteType.THROW):
            if installed := by_table.get(found.table[1]):
                installed.throws.add(prefix.show_address(found.destination[:-1]))
        for found in self._routes(Family.IPV6, MAIN_TABLE):
            for hop in found.route.hops:
                if isinstance(sid := hop.encapsulation, LocalSid) and sid.vrf_table in by_table:
                    address = prefix.show_address(found.destination[:-1])
                    by_table[sid.vrf_table].sids[address] = sid.behaviour

    def read_routes(self, installed: InstalledTenant) -> InstalledTenant:
        for family in Family:
            for _, destination, route, _ in self._routes(family, installed.table):
                shown = prefix.show(destination)
                if route.type is RouteType.UNREACHABLE:
                    installed.closed.add(shown)
                for hop in route.hops if route.type is RouteType.UNICAST else ():
                    tunnel = hop.encapsulation
                    path = tunnel.segments if isinstance(tunnel, Headend) else ()
                    installed.routes[shown] = TenantRoute.model_construct(
                        destination=shown,
                        segments=list(map(prefix.show_address, path)) or None,
                        via=prefix.show_address(hop.gateway) if hop.gateway else None,
                    )
        return installed

    def _routes(self, family: Family, table: int, kind: int = 0) -> Iterator[routes.RouteMessage]:
        bodies = self._session.dump_routes(family, table, MARK, kind)
        return filter(None, map(routes.decode, bodies))


def _is_marked(link: bytes) -> bool:
    return framing.number(links.link_attributes(link), IFLA_GROUP) == MARK


def _is_automatic(address: bytes) -> bool:
    """Whether it is the link-local address that the kernel makes from a MAC (RFC 4291 §2.5.1)."""
    return address[11:13] == b"\xff\xfe" and prefix.covers(_LINK_LOCAL, prefix.host(address))
