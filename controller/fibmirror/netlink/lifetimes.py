"""Reads again what Linux changes in place in an IPv6 route: its expiry, preference and MTU.

It does so without an event for a router advertisement (ndisc_router_discovery, rt6_route_rcv,
addrconf_prefix_rcv), for a change to an address (modify_prefix_route, cleanup_prefix_route), and
for a request to add an expiring route again, which it then refuses (fib6_add_rt2node).
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fibmirror.kernel import routeset
from fibmirror.kernel.routeset import Routes
from fibmirror.kernel.values import Family, Route
from fibmirror.netlink import routes
from fibmirror.netlink.asking import Requests, ask
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.reader import Reader

# Two readings of one deadline differ by the kernel's rounding, and by the time that each took.
_SAME_DEADLINE = 0.05


def refresh(reader: Reader) -> Requests[float]:
    """Dumps only the protocols that may have such routes. Routes come and go by events alone.

    Returns the CPU time that it took.
    """
    spent, reader.stale_lifetimes = 0.0, False
    try:
        for protocol in sorted(reader.mutable_protocols):
            reader.altered, silent_changes = set(), reader.state.silent_changes
            dumped, asked_at, cost = yield from ask(partial(_dump, protocol))
            began = time.thread_time()
            current = [each for each in dumped if each[:2] not in reader.altered]
            if reader.state.silent_changes != silent_changes:
                current = []
            # What events have overtaken is read again.
            reader.stale_lifetimes |= len(current) < len(dumped)
            if not (_take(reader, current, asked_at) or reader.stale_lifetimes):
                reader.mutable_protocols.discard(protocol)
            spent += cost + time.thread_time() - began
    except BaseException:
        reader.stale_lifetimes = True
        raise
    finally:
        reader.altered = None
    return spent


def _dump(protocol: int, channel: Netlink) -> tuple[list[routes.RouteMessage], float, float]:
    """Also gives when it was asked for, and the CPU time that it took."""
    asked_at, began = time.monotonic(), time.thread_time()
    request = routes.RTMSG.pack(Family.IPV6, 0, 0, 0, 0, protocol, 0, 0, 0)
    dumped = list(filter(None, map(routes.decode, channel.dump(routes.GET_ROUTE, request))))
    return dumped, asked_at, time.thread_time() - began


def _take(reader: Reader, dumped: list[routes.RouteMessage], now: float) -> bool:
    """Returns whether any of these routes may still change in place."""
    tables, still_has_some = reader.state.routes, False
    for message in dumped:
        key, prefix, shown = message[:3]
        stored = tables.get(key, prefix)
        still_has_some |= shown.is_mutable
        for route in stored[routeset.ranked_with(stored, shown)]:
            if not (routeset.overlap(route, shown) and (route.is_mutable or shown.is_mutable)):
                continue
            still_has_some = True
            if len(route.hops) > 1 or len(shown.hops) > 1:
                reader.stale_siblings.add((key, prefix))
            elif (new := amended(route, shown, now)) != route:
                tables.edit(key, prefix, route, swapping(route, new))
                reader.has_deadlines |= bool(new.deadline)
    return still_has_some


def amended(route: Route, shown: Route, now: float) -> Route:
    # In the tick in which it expires, a route is shown as if it never would.
    due = shown.deadline or (0 if shown.expired else now)
    same = route.deadline and not route.overdue and abs(route.deadline - due) < _SAME_DEADLINE
    return replace(
        route,
        mtu=shown.mtu,
        preference=shown.preference,
        deadline=route.deadline if same else shown.deadline,
        expired=shown.expired,
        overdue=shown.overdue,
        uneven=shown.uneven,
    )


def swapping(old: Route, new: Route) -> Callable[[Routes], Routes]:
    return lambda rivals: tuple(new if each == old else each for each in rivals)
