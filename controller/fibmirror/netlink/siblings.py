"""Learns the MTU, preference and expiry of each hop of an IPv6 multipath route.

Each hop is a route of its own in the kernel, but a message shows those of only one
(rt6_fill_node). The answer to a lookup shows those of the hop that it chose, so lookups are made
until each has been chosen.
"""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from fibmirror.kernel import routeset
from fibmirror.kernel.prefix import Prefix, parse
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family, Hop, Route
from fibmirror.netlink import lifetimes, routes
from fibmirror.netlink.framing import Netlink, pack
from fibmirror.netlink.reader import Reader

MOST_IN_A_DUMP = 500
_ANY_SOURCE = parse("2001:db8::/32")
_TRIES_FOR_A_SHARE, _MAX_TRIES, _MAX_MISSES, _MAX_RULES = 12, 512, 4, 8


def likeliest(state: KernelState) -> Iterator[tuple[TableKey, Prefix]]:
    """The multipath routes of a dump. Those that many prefixes share, as a daemon's, come last."""
    found = [
        (table.count(each), key, each)
        for key, table in state.routes.tables.items()
        if key[0] is Family.IPV6
        for each in table.route_sets()
        if any(len(route.hops) > 1 for route in each.routes)
    ]
    budget = MOST_IN_A_DUMP
    for count, key, each in sorted(found, key=lambda candidate: candidate[0]):
        if budget <= 0:
            break
        budget -= count
        prefixes = state.routes.table(key).prefixes_with(each)
        yield from ((key, prefix) for prefix in islice(prefixes, MOST_IN_A_DUMP))


def learn(channel: Netlink, reader: Reader, key: TableKey, prefix: Prefix) -> None:
    state = reader.state
    reader.uneven.discard((key, prefix))
    for route in state.routes.get(key, prefix):
        if len(route.hops) < 2 and not route.uneven:
            continue
        seen = list(_look_up(channel, state, key, prefix, route).values())
        if len(seen) == len(route.hops):
            shown = routeset.combined(*seen)
        elif len(route.hops) == 1:
            state.resync_reason = "an IPv6 route lost a hop that was unlike the other"
            continue
        else:
            shown = routeset.combined(route, *seen)
            # A hop that was not seen may outlive the others.
            unsure = not seen and (route.overdue or route.expired)
            shown = replace(shown, expired=False, overdue=unsure or shown.expired)
        new = lifetimes.amended(route, shown, time.monotonic())
        state.routes.edit(key, prefix, route, lifetimes.swapping(route, new))
        if new.uneven:
            reader.uneven.add((key, prefix))
        if new.is_mutable:
            reader.has_deadlines |= bool(new.deadline)
            reader.mutable_protocols.add(new.protocol)


def _look_up(
    channel: Netlink, state: KernelState, key: TableKey, prefix: Prefix, route: Route
) -> dict[Hop, Route]:
    """What the kernel shows for each hop that a lookup reaches."""
    seen: dict[Hop, Route] = {}
    wanted = {replace(hop, weight=1) for hop in route.hops}

    def ask(sources: Prefix, iif: int, oif: int = 0) -> bool:
        flow = pack(routes.OIF, oif) if oif else b""
        source = _inside(sources) if sources else b""
        try:
            answer = routes.ask(channel, _inside(prefix), source, iif, flow=flow)
        except OSError:
            return False
        same_rank = routeset.rank(answer.route) == routeset.rank(route)
        hop = answer.hops.shown and replace(answer.hops.shown, weight=1)
        if not (hop and hop in wanted and same_rank and answer[:2] == (key, prefix)):
            return False
        seen[hop] = answer.route
        return True

    for link in {hop.link for hop in route.hops}:
        ask(route.source, 0, link)
    weights = [hop.weight for hop in route.hops]
    tries = min(_TRIES_FOR_A_SHARE * sum(weights) // min(weights), _MAX_TRIES)
    for sources, iif in _ways_in(state, key[1], route):
        hits = 0
        for attempt in range(tries):
            if len(seen) == len(wanted) or (attempt == _MAX_MISSES and not hits):
                break
            hits += ask(sources, iif)
        if hits or len(seen) == len(wanted):
            break
    return seen


def _ways_in(state: KernelState, table: int, route: Route) -> Iterator[tuple[Prefix, int]]:
    """Sources and links of packets that may reach a table."""
    own_link = route.hops[0].link
    yield route.source or _ANY_SOURCE, own_link
    naming = (rule for rule in state.rules.get(Family.IPV6, ()) if rule.table == table)
    for rule in islice(naming, _MAX_RULES):
        link = state.link_named(rule.iif) if rule.iif else None
        yield route.source or rule.source or _ANY_SOURCE, link.index if link else own_link


def _inside(prefix: Prefix) -> bytes:
    address = int.from_bytes(prefix[:-1], "big") | random.getrandbits(128 - prefix[-1])
    return address.to_bytes(16, "big")
