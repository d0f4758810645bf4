"""Replaces and deletes the static routes among those of one table, prefix and metric.

The kernel replaces the first route there, whoever wrote it. IPv6 also joins the routes that have a
gateway into one, which a dump shows under the first one's protocol and a request replaces or
deletes whole. Only a deletion that names a hop and a protocol tells whose that hop is.
"""

import errno
from dataclasses import replace
from functools import partial

from fibmirror.kernel import protocols
from fibmirror.kernel.values import Route
from fibmirror.netlink import framing, routes
from fibmirror.provision import encode
from fibmirror.provision.existing import ExistingRoute, ExistingRoutes
from fibmirror.provision.session import F_APPEND, F_ECHO, REPLACE, SRV6, Session, WriteRefused
from fibmirror.provision.specs import RouteKey

# `ip route` writes the second, boot, when it is given no protocol.
STATIC = encode.PROTOCOL_STATIC, 3
_APPEND = framing.F_CREATE | F_APPEND


class Slot:
    def __init__(
        self, session: Session, existing: ExistingRoutes, key: RouteKey, what: str
    ) -> None:
        self._session = session
        self._key = key
        self._what = what
        self._around = existing.around(key)
        self.routes = existing.at(key)

    def replace(self, body: bytes) -> bool:
        """True if that changed anything."""
        for other in (each.route for each in self.routes if each.route.protocol not in STATIC):
            raise self._shared(f"a route of protocol {protocols.name(other.protocol)}")
        if not self.routes:
            raise WriteRefused(f"someone else is changing {self._what}; try again")
        if self.routes[1:]:
            raise WriteRefused(f"{self._what} would replace one of several; delete them first")
        (old,) = self.routes
        first, *joined = self._parts(old)
        if joined and _asks_for(body, old.route):
            return False
        # From the last, so that undoing it restores their order.
        for hop in reversed(joined):
            if not (deleted := self._delete_hop(hop)):
                raise self._shared("a hop of another protocol")
            self._session.undo_with(routes.NEW_ROUTE, deleted, _APPEND)
        # An IPv6 multipath replacement can fail halfway, so its undoing is noted first.
        self._session.undo_with(routes.NEW_ROUTE, first, REPLACE)
        echoes = self._session.request(self._what, routes.NEW_ROUTE, body, REPLACE | F_ECHO, SRV6)
        return bool(joined) or any(routes.decode(e) != routes.decode(old.message) for e in echoes)

    def delete_static(self) -> bool:
        """Also removes them from the ExistingRoutes. True if there were any."""
        ahead: list[bytes] = []
        behind: list[bytes] = []
        self._session.undo.append(partial(self._put_back, ahead, behind))
        # IPv4 can put a route first or last, and IPv6 only last.
        gone = behind if ":" in self._key.destination else ahead
        for each in self.routes:
            parts = self._parts(each)
            if len(parts) > 1:
                deleted = list(filter(None, map(self._delete_hop, parts)))
                gone += deleted
                if len(deleted) == len(parts):
                    self._around.remove(each)
            elif each.route.protocol in STATIC:
                request = encode.route_key(self._key, each.route.protocol)
                self._session.request(self._what, routes.DEL_ROUTE, request)
                gone += parts
                self._around.remove(each)
            else:
                gone = behind
        return bool(ahead or behind)

    def _put_back(self, ahead: list[bytes], behind: list[bytes]) -> None:
        for body in reversed(ahead):
            self._session.channel.request(routes.NEW_ROUTE, body, framing.F_CREATE)
        for body in behind:
            self._session.channel.request(routes.NEW_ROUTE, body, _APPEND)

    def _parts(self, present: ExistingRoute) -> list[bytes]:
        """The request that makes it, or one for each hop if the kernel keeps them apart."""
        whole = encode.route_again(present.message)
        joined = ":" in self._key.destination and len(present.route.hops) > 1
        return list(encode.hop_by_hop(whole)) if joined else [whole]

    def _delete_hop(self, hop: bytes) -> bytes | None:
        """The request that makes it again, or None if it is not static."""
        for protocol in STATIC:
            request = encode.with_protocol(hop, protocol)
            try:
                self._session.request(self._what, routes.DEL_ROUTE, request)
            except WriteRefused as refusal:
                if refusal.code != errno.ESRCH:
                    raise
            else:
                return request
        return None

    def _shared(self, rival: str) -> WriteRefused:
        return WriteRefused(
            f"{self._what} would displace {rival}, which belongs to the kernel, a routing daemon "
            "or a tenant; change it there, or use another metric"
        )


def _asks_for(request: bytes, present: Route) -> bool:
    """A request may leave a hop's link to the kernel."""
    wanted = routes.decode(request)
    if wanted is None or replace(wanted.route, hops=present.hops) != present:
        return False
    links = {hop.gateway: hop.link for hop in present.hops}
    hops = [replace(hop, link=hop.link or links.get(hop.gateway, 0)) for hop in wanted.route.hops]
    return len(hops) == len(present.hops) and set(hops) == set(present.hops)
