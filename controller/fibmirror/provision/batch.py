"""Writes routes, nexthops, policies and SIDs. What a routing daemon wrote is never touched."""

import errno
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Literal

from fibmirror.kernel import prefix, protocols
from fibmirror.kernel.encapsulation import EncapType
from fibmirror.kernel.values import Route
from fibmirror.netlink import nexthops, routes
from fibmirror.provision import encode, existing, specs
from fibmirror.provision.encode import PROTOCOL_STATIC
from fibmirror.provision.session import (
    CREATE,
    REPLACE,
    SRV6,
    Session,
    WriteRefused,
    WriteResult,
    transaction,
)
from fibmirror.provision.slot import STATIC, Slot

Kind = Literal["policy", "SID", "nexthop", "group"]
# `ip nexthop` writes 0 when it is given no protocol.
_STATIC_NEXTHOPS = 0, *STATIC


def write(batch: specs.Batch, only: Kind | None = None) -> WriteResult:
    """With `only`, to delete an object of another kind is an error."""
    puts: list[tuple[str, specs.RouteKey, specs.Sid | specs.Policy | specs.Route]] = [
        *(("SID", each.key, each) for each in batch.sids),
        *(("policy", each, each) for each in batch.policies),
        *(("route", each, each) for each in batch.routes),
    ]
    keys = [key for _, key, _ in puts] + batch.delete_routes
    with transaction() as session:
        _each_once(keys, [each.id for each in batch.nexthops + batch.groups], batch.delete_nexthops)
        writer = _BatchWriter(session, existing.ExistingRoutes(session, keys), only)
        for nexthop in batch.nexthops + batch.groups:
            writer.put_nexthop(nexthop)
        for each in puts:
            writer.put_route(*each)
        # Deletions cannot always be undone exactly, so all that may be refused comes before them.
        doomed = writer.deletable_nexthops(batch.delete_nexthops)
        for key in batch.delete_routes:
            writer.delete_route(key)
        for number in doomed:
            with suppress(FileNotFoundError):
                session.channel.request(nexthops.DEL_NEXTHOP, encode.nexthop_key(number))
            session.changes.append(f"deleted {only or 'nexthop'} {number}")
        left = (line for key in batch.delete_routes for line in writer.left(key))
        return WriteResult(session.changes, list(dict.fromkeys(left)))


def _each_once(keys: list[specs.RouteKey], *numbers: list[int]) -> None:
    named: list[tuple[Hashable, str]] = [(n, f"nexthop {n}") for each in numbers for n in each]
    for key in keys:
        source = None if key.source == "::/0" else key.source
        named.append(((key.table, key.destination, source, encode.metric(key)), _describe(key)))
    seen = set()
    for identity, what in named:
        if identity in seen:
            raise WriteRefused(f"{what} is named twice in the batch")
        seen.add(identity)


class _BatchWriter:
    def __init__(
        self, session: Session, present: existing.ExistingRoutes, only: Kind | None
    ) -> None:
        self._session = session
        self._existing = present
        self._only = only

    def _nexthop(self, number: int) -> bytes | None:
        """The kernel's message for an object that is ours to change."""
        try:
            (body,) = self._session.channel.request(
                nexthops.GET_NEXTHOP, encode.nexthop_key(number)
            )
        except FileNotFoundError:
            return None
        if not _is_static(body):
            raise WriteRefused(f"nexthop {number} belongs to a routing daemon; use another id")
        return body

    def put_nexthop(self, spec: specs.Nexthop | specs.Group) -> None:
        session, old = self._session, self._nexthop(spec.id)
        what = f"{type(spec).__name__.lower()} {spec.id}"
        body = encode.nexthop(spec, session.index)
        session.request(what, nexthops.NEW_NEXTHOP, body, REPLACE, SRV6)
        if old is None:
            session.undo_with(nexthops.DEL_NEXTHOP, encode.nexthop_key(spec.id))
            session.changes.append(f"added {what}")
            return
        session.undo_with(nexthops.NEW_NEXTHOP, encode.nexthop_again(old), REPLACE)
        (new,) = session.channel.request(nexthops.GET_NEXTHOP, encode.nexthop_key(spec.id))
        if encode.nexthop_again(new) != encode.nexthop_again(old):
            session.changes.append(f"changed {what}")

    def deletable_nexthops(self, numbers: list[int]) -> list[int]:
        """Those that exist. Linux deletes their routes, and the groups that they leave empty."""
        found = {n: nexthops.decode(body) for n in numbers if (body := self._nexthop(n))}
        if not found:
            return []
        for number, each in found.items():
            if self._only not in (None, kind := "group" if each.members else "nexthop"):
                raise WriteRefused(
                    f"{number} is a {kind}, not a {self._only}; delete it as a {kind}"
                )
        lost = set(found)
        everything = nexthops.NHMSG.pack(0, 0, 0, 0)
        for body in self._session.channel.dump(nexthops.GET_NEXTHOP, everything):
            group, members = nexthops.identify(body), dict(nexthops.decode(body).members).keys()
            if (leaving := members & found.keys()) and not _is_static(body):
                raise WriteRefused(
                    f"nexthop {min(leaving)} is in group {group} of a routing daemon; "
                    "take it out there first"
                )
            if leaving and leaving == members:
                lost.add(group)
        for (_, table), destination, route, _ in existing.users(self._session, lost):
            if route.protocol not in STATIC:
                raise WriteRefused(
                    f"the {protocols.name(route.protocol)} route to {prefix.show(destination)} in "
                    f"table {table} would go with nexthop {route.nexthop}; withdraw it first"
                )
        return list(found)

    def put_route(
        self, noun: str, key: specs.RouteKey, spec: specs.Sid | specs.Policy | specs.Route
    ) -> None:
        session, what = self._session, _describe(key, noun)
        if isinstance(spec, specs.Sid):
            body = encode.sid(spec, session.index, PROTOCOL_STATIC)
        else:
            body = encode.route(spec, session.index, PROTOCOL_STATIC)
        try:
            session.request(what, routes.NEW_ROUTE, body, CREATE, SRV6)
        except WriteRefused as refusal:
            if refusal.code != errno.EEXIST:
                raise
            if Slot(session, self._existing, key, what).replace(body):
                session.changes.append(f"changed {what}")
        else:
            session.undo_with(routes.DEL_ROUTE, encode.route_key(key, PROTOCOL_STATIC))
            session.changes.append(f"added {what}")

    def delete_route(self, key: specs.RouteKey) -> None:
        what = _describe(key, self._only or "route")
        slot = Slot(self._session, self._existing, key, what)
        for route in (each.route for each in slot.routes if self._only):
            if route.protocol in STATIC and not self._is_of_the_kind(route):
                raise WriteRefused(f"{_describe(key)} is not a {self._only}; delete it as a route")
        if slot.delete_static():
            self._session.changes.append(f"deleted {what}")

    def _is_of_the_kind(self, route: Route) -> bool:
        kind = EncapType.SEG6_LOCAL if self._only == "SID" else EncapType.SEG6
        hops = list(route.hops)
        numbers = [route.nexthop] if route.nexthop else []
        while numbers:
            request = encode.nexthop_key(numbers.pop())
            found = nexthops.decode(self._session.channel.request(nexthops.GET_NEXTHOP, request)[0])
            numbers += dict(found.members)
            hops += [found.hop] if found.hop else []
        return any(hop.encap_type is kind for hop in hops)

    def left(self, key: specs.RouteKey) -> Iterator[str]:
        """The routes to a destination that its deletion did not take, each with the reason."""
        for each in self._existing.around(key):
            route = each.route
            if route.protocol not in STATIC:
                why = f"its protocol is {protocols.name(route.protocol)}; withdraw it there"
            elif each.is_at(key):
                why = "it has hops of another protocol; withdraw them there"
            elif route.tos:
                why = f"it is for ToS {route.tos:#x}; use `ip route del`"
            else:
                why = f"to delete it, give its metric{' and source' if route.source else ''}"
            source = prefix.show(route.source) if route.source else None
            shown = _describe(key.model_copy(update={"source": source}))
            yield f"{shown} with metric {route.metric}: {why}"


def _is_static(nexthop: bytes) -> bool:
    return nexthops.NHMSG.unpack_from(nexthop)[2] in _STATIC_NEXTHOPS


def _describe(key: specs.RouteKey, noun: str = "route") -> str:
    source = f" from {key.source}" if key.source else ""
    return f"{noun} {key.destination}{source} in table {key.table}"
