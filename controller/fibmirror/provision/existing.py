"""Finds the routes that a write would affect, whoever added them.

The kernel cannot filter a dump by prefix or by nexthop. So a whole table is searched as bytes, and
only the few messages that may match are decoded.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family, Route
from fibmirror.netlink import framing, routes
from fibmirror.provision import encode
from fibmirror.provision.fields import with_length
from fibmirror.provision.session import Session
from fibmirror.provision.specs import RouteKey


class ExistingRoute(NamedTuple):
    route: Route
    message: bytes

    def is_at(self, key: RouteKey) -> bool:
        """Whether the kernel takes it for the same route as the key's, when it replaces one."""
        source = with_length(key.source or "::/0")
        wanted = source if source[-1] else b"", encode.metric(key), 0
        return (self.route.source, self.route.metric, self.route.tos) == wanted


class ExistingRoutes:
    """The routes to the destinations of some keys. A table is read once, when first needed."""

    def __init__(self, session: Session, keys: Iterable[RouteKey]) -> None:
        self._session = session
        self._wanted: dict[TableKey, set[Prefix]] = defaultdict(set)
        self._found: dict[TableKey, dict[Prefix, list[ExistingRoute]]] = {}
        for table, destination in map(place, keys):
            self._wanted[table].add(destination)

    def around(self, key: RouteKey) -> list[ExistingRoute]:
        """Those of every metric and source, in the kernel's order."""
        table, destination = place(key)
        if table not in self._found:
            found = self._found[table] = defaultdict(list)
            addresses = {each[:-1] for each in self._wanted[table]}
            default = any(not each[-1] for each in self._wanted[table])
            for body in _search(self._session, table, routes.DESTINATION, addresses, default):
                if decoded := routes.decode(body):
                    found[decoded.destination].append(ExistingRoute(decoded.route, body))
        return self._found[table][destination]

    def at(self, key: RouteKey) -> list[ExistingRoute]:
        return [each for each in self.around(key) if each.is_at(key)]


def place(key: RouteKey) -> tuple[TableKey, Prefix]:
    destination = with_length(key.destination)
    return (Family.of(destination[:-1]), key.table), destination


def users(session: Session, nexthops: Collection[int]) -> Iterator[routes.RouteMessage]:
    """The routes of every table that go by one of these nexthop objects."""
    ids = set(map(framing.U32.pack, nexthops))
    for family in Family:
        for body in _search(session, (family, 0), encode.RTA_NEXTHOP, ids):
            if (found := routes.decode(body)) and found.route.nexthop in nexthops:
                yield found


def _search(
    session: Session, table: TableKey, attribute: int, values: set[bytes], default: bool = False
) -> Iterator[bytes]:
    """Every route whose attribute has one of the values, and perhaps a few others.

    `default` adds the default routes, which have no attribute for their destination.
    """
    size = len(next(iter(values)))
    header = framing.pack(attribute, bytes(size))[:-size]
    candidates = re.compile(re.escape(header) + b"(?=(.{%d}))" % size, re.DOTALL).findall
    for datagram in session.dump_table(*table):
        likely = not values.isdisjoint(candidates(datagram))
        for kind, _, body in framing.messages(datagram) if likely or default else ():
            if kind == routes.NEW_ROUTE and (
                (default and not body[1]) or (likely and not values.isdisjoint(candidates(body)))
            ):
                yield body
