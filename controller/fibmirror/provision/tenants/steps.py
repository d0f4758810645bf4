"""Adds, changes and removes one tenant, in steps that each leave it isolated.

A VRF that has no route falls through to main, where every tenant's SID can be reached. So the VRF
gets unreachable defaults before it gets a link, and keeps them until the link is gone. Linux looks
a tunnel's first segment up in the VRF, so that one address is thrown to main.
"""

import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from fibmirror.kernel.srv6 import Behaviour
from fibmirror.kernel.values import Family
from fibmirror.netlink import links, routes, sysctls
from fibmirror.netlink.framing import nest, pack
from fibmirror.provision import encode
from fibmirror.provision.existing import ExistingRoutes
from fibmirror.provision.fields import with_length
from fibmirror.provision.session import CREATE, REPLACE, SRV6, VLAN, VRF, Session, WriteRefused
from fibmirror.provision.specs import Route, RouteKey, Sid
from fibmirror.provision.tenants.reader import IFLA_GROUP, MARK, InstalledTenant
from fibmirror.provision.tenants.specs import Tenant, TenantRoute

# The metric that the kernel's VRF guide gives, which FRR reads as a distance of 255.
_LAST_RESORT = 4278198272
DEFAULTS = "0.0.0.0/0", "::/0"
_VRF_TABLE = _VLAN_ID = 1
_IFA_ADDRESS, _IFA_LOCAL, _NO_DAD = 1, 2, 0x2


class TenantSteps:
    """With `dry_run` it only lists its steps."""

    def __init__(self, session: Session, installed: InstalledTenant, dry_run: bool) -> None:
        self.taken: list[str] = []
        self.installed = installed
        self._session = session
        self._dry_run = dry_run
        self._index = cache(session.index)
        self._existing: ExistingRoutes | None = None

    def close(self) -> None:
        """Makes the VRF, with no way in or out."""
        installed = self.installed
        if not installed.vrf:
            self._new_link(installed.name, "vrf", pack(_VRF_TABLE, installed.table), VRF, {})
        for default in DEFAULTS:
            if default not in installed.closed:
                self._route(f"close {default}", default, type="unreachable", metric=_LAST_RESORT)
        self._sysctls(installed.name)
        if not (installed.vrf and installed.vrf.up):
            self._raise(installed.name)

    def fill(self, tenant: Tenant) -> None:
        installed, link = self.installed, tenant.link_name
        wanted = {route.destination: route for route in tenant.routes}
        for destination in installed.routes.keys() - wanted.keys():
            self._withdraw_route(destination)
        if not installed.link:
            vlan = pack(_VLAN_ID, struct.pack("=H", tenant.vlan))
            related = {links.IFLA_LINK: tenant.port, links.IFLA_MASTER: installed.name}
            self._new_link(link, "vlan", vlan, VLAN, related)
        self._sysctl(f"ipv6/conf/{link}/disable_ipv6", tenant.ipv4_only)
        self._sysctl(f"ipv4/conf/{link}/promote_secondaries", 1)
        self._sysctls(link)
        self._addresses(link, set(tenant.addresses))
        for segment in sorted(tenant.first_segments - installed.throws):
            self._route(f"open the way to {segment}", segment, type="throw")
        changed = [
            route for key, route in wanted.items() if not _same(installed.routes.get(key), route)
        ]
        for route in (each for each in changed if each.segments):
            self._tenant_route(route, dev=installed.name, segments=route.segments, mode="encap.red")
        if not (installed.link and installed.link.up):
            self._raise(link)
        for route in (each for each in changed if each.via):
            self._tenant_route(route, dev=link, via=route.via)
        self.withdraw_throws(installed.throws - tenant.first_segments)
        if tenant.sid not in installed.sids:
            label = behaviour(tenant).label
            spec = Sid.model_construct(
                sid=tenant.sid, behaviour=label, dev=installed.name, lookup_table=installed.table
            )
            body = partial(encode.sid, spec, self._index, MARK)
            self._request(f"add SID {tenant.sid}", routes.NEW_ROUTE, body, CREATE, SRV6)

    def withdraw_sids(self, sids: set[str]) -> None:
        for sid in sorted(sids):
            key = partial(encode.route_key, RouteKey(destination=sid), MARK)
            self._request(f"remove SID {sid}", routes.DEL_ROUTE, key)
            del self.installed.sids[sid]

    def withdraw_throws(self, segments: set[str]) -> None:
        """Without its throw, a route that covers its own first segment would loop in the kernel."""
        for route in list(self.installed.routes.values()) if segments else ():
            if route.segments and route.segments[0] in segments:
                self._withdraw_route(route.destination)
        for segment in sorted(segments):
            self._unroute(f"close the way to {segment}", segment)
            self.installed.throws.remove(segment)

    def remove(self) -> None:
        installed = self.installed
        self.withdraw_sids(set(installed.sids))
        # A VLAN that outlived its VRF would be routed by main.
        if installed.link:
            self._delete_link(installed.link.name)
        self.withdraw_throws(set(installed.throws))
        for default in sorted(installed.closed):
            self._unroute(f"remove {default}", default, _LAST_RESORT)
        self._delete_link(installed.name)

    def _do(self, what: str, action: Callable[[], object]) -> None:
        self.taken.append(what)
        if not self._dry_run:
            action()

    def _request(
        self, what: str, kind: int, body: Callable[[], bytes], flags: int = 0, needs: str = ""
    ) -> None:
        subject = f"to {what} for tenant {self.installed.name}"
        self._do(what, lambda: self._session.request(subject, kind, body(), flags, needs))

    def _sysctl(self, name: str, value: int) -> None:
        if sysctls.read(name) != value:
            self._do(f"set {name} to {value:d}", partial(sysctls.write, name, int(value)))

    def _sysctls(self, link: str) -> None:
        self._sysctl(f"ipv4/conf/{link}/forwarding", 1)
        self._sysctl(f"ipv4/conf/{link}/rp_filter", 0)

    def _new_link(
        self, name: str, kind: str, data: bytes, needs: str, related: dict[int, str]
    ) -> None:
        def message() -> bytes:
            info = pack(links.INFO_KIND, kind), nest(links.INFO_DATA, data)
            others = b"".join(pack(role, self._index(link)) for role, link in related.items())
            mark = pack(IFLA_GROUP, MARK)
            return _link_message(name) + mark + others + nest(links.IFLA_LINKINFO, *info)

        self._request(f"make {kind.upper()} {name}", links.NEW_LINK, message, CREATE, needs)

    def _raise(self, name: str) -> None:
        self._request(f"set {name} up", links.SET_LINK, partial(_link_message, name, links.IFF_UP))

    def _delete_link(self, name: str) -> None:
        self._request(f"delete {name}", links.DEL_LINK, partial(_link_message, name))

    def _addresses(self, link: str, wanted: set[str]) -> None:
        def message(text: str) -> bytes:
            own = with_length(text)
            flags = _NO_DAD if ":" in text else 0
            head = links.IFADDR.pack(Family.of(own[:-1]), own[-1], flags, 0, self._index(link))
            return head + pack(_IFA_LOCAL, own[:-1]) + pack(_IFA_ADDRESS, own[:-1])

        # IPv6 cannot hold one address twice, and IPv4 drops a link's routes with its last address.
        stale = sorted(self.installed.addresses - wanted)
        steps = [
            *(("remove", links.DEL_ADDRESS, 0, each) for each in stale if ":" in each),
            *(
                ("add", links.NEW_ADDRESS, CREATE, x)
                for x in sorted(wanted - self.installed.addresses)
            ),
            *(("remove", links.DEL_ADDRESS, 0, each) for each in stale if ":" not in each),
        ]
        for verb, kind, flags, address in steps:
            self._request(f"{verb} address {address}", kind, partial(message, address), flags)

    def _tenant_route(self, route: TenantRoute, **way: Any) -> None:
        flags = REPLACE if route.destination in self.installed.routes else CREATE
        if flags == REPLACE:
            self._check_alone(route.destination)
        self._route(f"set the route to {route.destination}", route.destination, flags, **way)
        self.installed.routes[route.destination] = route

    def _check_alone(self, destination: str) -> None:
        """The kernel would replace another's route that has the same prefix and metric."""
        key = partial(RouteKey, table=self.installed.table)
        self._existing = self._existing or ExistingRoutes(
            self._session, (key(destination=each) for each in self.installed.routes)
        )
        installed = self._existing.at(key(destination=destination))
        if any(each.route.protocol != MARK or len(each.route.hops) > 1 for each in installed):
            raise WriteRefused(
                f"the route to {destination} of tenant {self.installed.name} shares its metric "
                "with another's route; delete that one, or give it another metric"
            )

    def _withdraw_route(self, destination: str) -> None:
        # IPv6 joins the routes that have a gateway, and deletes them together.
        if ":" in destination and self.installed.routes[destination].via:
            self._check_alone(destination)
        self._unroute(f"remove the route to {destination}", destination)
        del self.installed.routes[destination]

    def _route(self, what: str, destination: str, flags: int = CREATE, **way: Any) -> None:
        spec = Route(destination=destination, table=self.installed.table, **way)
        body = partial(encode.route, spec, self._index, MARK)
        self._request(what, routes.NEW_ROUTE, body, flags, SRV6)

    def _unroute(self, what: str, destination: str, metric: int = 0) -> None:
        key = RouteKey(destination=destination, table=self.installed.table, metric=metric)
        self._request(what, routes.DEL_ROUTE, partial(encode.route_key, key, MARK))


def behaviour(tenant: Tenant) -> Behaviour:
    return Behaviour.END_DT4 if tenant.ipv4_only else Behaviour.END_DT46


def _same(installed: TenantRoute | None, wanted: TenantRoute) -> bool:
    return installed is not None and (installed.segments, installed.via) == (
        wanted.segments,
        wanted.via,
    )


def _link_message(name: str, flags: int = 0) -> bytes:
    return links.IFINFO.pack(0, 0, 0, flags, flags) + pack(links.IFLA_IFNAME, name)
