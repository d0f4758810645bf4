"""Writing routes, nexthops, policies and SIDs. What a routing daemon wrote is never touched."""

import errno
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family
from fibmirror.linux import nexthops, routes
from fibmirror.writes import encode, specs
from fibmirror.writes.encode import PROTOCOL_STATIC
from fibmirror.writes.fields import with_length
from fibmirror.writes.session import CREATE, F_ECHO, REPLACE, SRV6, Refused, Session, transaction

# `ip route` and `ip nexthop` write these when they are given no protocol.
_PROTOCOL_BOOT, _PROTOCOL_NONE = 3, 0


def write(batch: specs.Batch) -> list[str]:
    """Returns what changed."""
    with transaction() as session:
        writer = _Writer(session)
        doomed = [number for number in batch.delete_nexthops if writer.nexthop(number)]
        for nexthop in batch.nexthops + batch.groups:
            writer.put_nexthop(nexthop)
        for sid in batch.sids:
            writer.put_route("SID", sid.key, encode.sid(sid, session.index, PROTOCOL_STATIC))
        for noun, group in (("policy", batch.policies), ("route", batch.routes)):
            for route in group:
                writer.put_route(noun, route, encode.route(route, session.index, PROTOCOL_STATIC))
        for key in batch.delete_routes:
            writer.delete_route(key)
        # Last, because the routes that go with a nexthop could not be put back.
        for number in doomed:
            with suppress(FileNotFoundError):
                session.channel.request(nexthops.DEL_NEXTHOP, encode.nexthop_key(number))
            session.changes.append(f"deleted nexthop {number}")
        return session.changes


class _Writer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._static: dict[TableKey, dict[Hashable, bytes]] = {}
        self._named: set[Hashable] = set()

    def _undo_with(self, kind: int, body: bytes, flags: int = 0) -> None:
        self._session.undo.append(partial(self._session.channel.request, kind, body, flags))

    def _once(self, what: str, identity: Hashable) -> None:
        if identity in self._named:
            raise Refused(f"{what} is named twice in the batch")
        self._named.add(identity)

    def nexthop(self, number: int) -> bytes | None:
        """The kernel's message for an object that is ours to change."""
        self._once(f"nexthop {number}", number)
        try:
            (body,) = self._session.channel.request(
                nexthops.GET_NEXTHOP, encode.nexthop_key(number)
            )
        except FileNotFoundError:
            return None
        protocol = nexthops.NHMSG.unpack_from(body)[2]
        if protocol not in (_PROTOCOL_NONE, _PROTOCOL_BOOT, PROTOCOL_STATIC):
            raise Refused(f"nexthop {number} belongs to a routing daemon; use another id")
        return body

    def put_nexthop(self, spec: specs.Nexthop | specs.Group) -> None:
        session, old = self._session, self.nexthop(spec.id)
        what = f"{type(spec).__name__.lower()} {spec.id}"
        body = encode.nexthop(spec, session.index)
        session.request(what, nexthops.NEW_NEXTHOP, body, REPLACE, SRV6)
        if old is None:
            self._undo_with(nexthops.DEL_NEXTHOP, encode.nexthop_key(spec.id))
            session.changes.append(f"added {what}")
            return
        self._undo_with(nexthops.NEW_NEXTHOP, encode.nexthop_again(old), REPLACE)
        (new,) = session.channel.request(nexthops.GET_NEXTHOP, encode.nexthop_key(spec.id))
        if encode.nexthop_again(new) != encode.nexthop_again(old):
            session.changes.append(f"changed {what}")

    def put_route(self, noun: str, key: specs.RouteKey, body: bytes) -> None:
        session, what = self._session, _describe(noun, key)
        self._once(what, (key.table, _identity(key)))
        try:
            session.request(what, routes.NEW_ROUTE, body, CREATE, SRV6)
        except Refused as refusal:
            if refusal.code != errno.EEXIST:
                raise
        else:
            self._undo_with(routes.DEL_ROUTE, encode.route_key(key, PROTOCOL_STATIC))
            session.changes.append(f"added {what}")
            return
        old = self._static_route(key)
        if old is None:
            raise Refused(
                f"{what} belongs to the kernel, a routing daemon or a tenant; "
                "change it there, or use another metric"
            )
        # An IPv6 multipath replacement can fail halfway, so its undoing is noted first.
        self._undo_with(routes.NEW_ROUTE, encode.route_again(old), REPLACE)
        echoes = session.request(what, routes.NEW_ROUTE, body, REPLACE | F_ECHO, SRV6)
        if any(routes.decode(echo) != routes.decode(old) for echo in echoes):
            session.changes.append(f"changed {what}")

    def delete_route(self, key: specs.RouteKey) -> None:
        what = _describe("route", key)
        self._once(what, (key.table, _identity(key)))
        if old := self._static_route(key):
            protocol = routes.RTMSG.unpack_from(old)[5]
            self._session.request(what, routes.DEL_ROUTE, encode.route_key(key, protocol))
            self._undo_with(routes.NEW_ROUTE, encode.route_again(old), REPLACE)
            self._session.changes.append(f"deleted {what}")

    def _static_route(self, key: specs.RouteKey) -> bytes | None:
        table = Family.of(with_length(key.destination)[:-1]), key.table
        if table not in self._static:
            held = self._static[table] = {}
            for protocol in (PROTOCOL_STATIC, _PROTOCOL_BOOT):
                for body in self._session.dump_routes(*table, protocol):
                    if (found := routes.decode(body)) and not found.route.tos:
                        identity = found.destination, found.route.source, found.route.metric
                        held.setdefault(identity, body)
        return self._static[table].get(_identity(key))


def _identity(key: specs.RouteKey) -> Hashable:
    source = with_length(key.source or "::/0")
    return with_length(key.destination), source if source[-1] else b"", encode.metric(key)


def _describe(noun: str, key: specs.RouteKey) -> str:
    source = f" from {key.source}" if key.source else ""
    return f"{noun} {key.destination}{source} in table {key.table}"
