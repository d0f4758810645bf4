"""Puts back the nexthop objects and routes that Linux deletes when we make a driver reset its link.

Many drivers drop the carrier to change an offload or to start native XDP. Linux then deletes the
link's nexthop objects, their places in groups and their routes (nh_netdev_event), for good. Routes
with inline hops stay. FRR's objects are left to zebra, which makes them again itself and may have
withdrawn their routes by then.
"""

import logging
import os
import struct
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fibmirror.kernel.values import Family, Link
from fibmirror.netlink import framing, links, nexthops, routes
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.nexthops import NHMSG
from fibmirror.netlink.routes import RTMSG

log = logging.getLogger(__name__)

_CARRIER_CHANGES = 35
_ZEBRA = 11
_ONLINK, _CLONED = 0x4, 0x200
_F_REPLACE, _F_APPEND = 0x100, 0x800
_ID, _GROUP, _OIF, _ENCAP, _RESILIENCE, _UNBALANCED_TIME = 1, 2, 5, 8, 12, 4
# The attributes of a dump that a request may have too.
_NEXTHOP_ATTRIBUTES = _ID, _GROUP, 3, _OIF, 6, 7, 17
_DESTINATION, _SOURCE, _METRIC, _CACHE_INFO, _TABLE, _EXPIRES, _NEXTHOP_ID = 1, 2, 6, 12, 15, 23, 30
_ROUTE_KEY = _DESTINATION, _SOURCE, _METRIC, _TABLE
_ROUTE_ATTRIBUTES = *_ROUTE_KEY, 7, 8, 20, _NEXTHOP_ID
_MEMBER = struct.Struct("=I4x")
# Some drivers reset in a work queue, a little after the request has returned.
_SECONDS_TO_RESET = 2
# Negotiation takes a copper link several seconds, and a bond may wait after that.
_SECONDS_TO_WAIT, _SECONDS_TO_RETURN = 20, 120
_PAUSE = 0.05


class _SavedRoute(NamedTuple):
    nexthop: int
    request: bytes
    flags: int


class AtRisk(NamedTuple):
    """The objects on some links and on the links above them, and the groups that hold those."""

    hops: dict[int, bytes]
    groups: dict[int, bytes]


def carrier_changes(body: bytes) -> int:
    return framing.number(links.link_attributes(body), _CARRIER_CHANGES)


def can_reset(link: Link) -> bool:
    """A virtual link has no hardware to reset, but a bond passes its program on to its members."""
    return link.kind in ("", "bond") and link.up and link.carrier


def at_risk(channel: Netlink, indexes: Collection[int]) -> AtRisk:
    ours = {n: body for n, body in _nexthops(channel).items() if body[2] != _ZEBRA}
    affected = _with_uppers(channel, indexes) if ours else set()
    hops = {n: body for n, body in ours.items() if framing.number(_of(body), _OIF) in affected}
    return AtRisk(hops, {n: body for n, body in ours.items() if _members(body) & hops.keys()})


class Restorer:
    """Waits in threads of its own, since a link takes seconds to return."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []

    @contextmanager
    def around(self, changed: Collection[Link]) -> Iterator[None]:
        """For a block that may reset these links."""
        job = None
        if fragile := [link for link in changed if can_reset(link)]:
            with Netlink() as channel:
                saved = at_risk(channel, [link.index for link in fragile])
                job = _Job(channel, fragile, saved) if saved.hops else None
        try:
            yield
        finally:
            if job:
                self._jobs = [
                    *(each for each in self._jobs if each.is_alive() or each.warning),
                    job,
                ]
                job.start()

    def wait(self) -> None:
        """For the links that have been reset, for a while. One that is slower is still seen to."""
        self._join([job for job in self._jobs if job.is_alive() and job.was_reset()])

    def _join(self, jobs: list["_Job"]) -> None:
        deadline = time.monotonic() + _SECONDS_TO_WAIT
        for job in jobs:
            job.join(max(deadline - time.monotonic(), 0))

    def warnings(self) -> list[str]:
        return [job.warning for job in self._jobs if job.warning]

    def close(self) -> None:
        """Nobody else would put them back, so a controller that is told to stop waits too."""
        self._join(self._jobs)
        for job in self._jobs:
            job.cancelled.set()
            job.join()


class _Job(threading.Thread):
    def __init__(self, channel: Netlink, changed: list[Link], saved: AtRisk) -> None:
        super().__init__()
        self.warning = ""
        self.cancelled = threading.Event()
        self._names = ", ".join(link.name for link in changed)
        self._saved = saved
        self._routes = _routes_on(channel, saved.hops.keys() | saved.groups.keys())
        self._carriers = {x.index: _carrier(channel, x.index) for x in changed}
        self._deleted: set[int] = set()

    def was_reset(self) -> bool:
        with Netlink() as channel:
            return any(_carrier(channel, index) != was for index, was in self._carriers.items())

    def run(self) -> None:
        began, flapped = time.monotonic(), False
        with Netlink() as channel:
            while time.monotonic() - began < (_SECONDS_TO_RETURN if flapped else _SECONDS_TO_RESET):
                with suppress(OSError):
                    flapped = flapped or self.was_reset()
                    if flapped and self._restore(channel):
                        log.info("%s was reset, and has its nexthops and routes", self._names)
                        self.warning = ""
                        return
                if flapped:
                    numbers = ", ".join(map(str, sorted(self._saved.hops)))
                    self.warning = (
                        f"{self._names} was reset for XDP, and nexthops {numbers} and their routes "
                        "are not all back; check its carrier, `ip nexthop` and `ip route`"
                    )
                if self.cancelled.wait(_PAUSE):
                    break
        if self.warning:
            log.warning("%s", self.warning)

    def _restore(self, channel: Netlink) -> bool:
        """Does what it can now. True once all is back, on links that have carrier."""
        hops, groups = self._saved
        ways_out = {framing.number(_of(body), _OIF) for body in hops.values()}
        # Linux acts on a lost carrier up to a second late, so what is here may be yet to go.
        live = all(_carrier(channel, index)[1] for index in ways_out)
        present = _nexthops(channel)
        self._deleted |= (hops.keys() | groups.keys()) - present.keys()
        whole = True
        for number in hops.keys() - present.keys():
            whole &= _create(channel, nexthops.NEW_NEXTHOP, _nexthop(hops[number]), framing.F_EXCL)
        for number, body in groups.items():
            missing = _members(body) - (_members(present[number]) if number in present else set())
            # A group that lacks anything but what Linux took has been changed by its owner.
            if missing and missing <= self._deleted:
                whole &= _create(channel, nexthops.NEW_NEXTHOP, _nexthop(body), _F_REPLACE)
        # One object's gateway may be reached through a route on another, so routes do not wait.
        back = self._deleted & _nexthops(channel).keys()
        self._routes = [
            route
            for route in self._routes
            if route.nexthop not in back
            or not _create(channel, routes.NEW_ROUTE, route.request, route.flags)
        ]
        return live and whole and not any(each.nexthop in self._deleted for each in self._routes)


def _create(channel: Netlink, kind: int, request: bytes, flags: int) -> bool:
    try:
        channel.request(kind, request, framing.F_CREATE | flags)
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True


def _carrier(channel: Netlink, index: int) -> tuple[int, bool]:
    """How often it has changed, and whether the link has it now."""
    if (body := links.get(channel, index)) is None:
        return 0, False
    return carrier_changes(body), bool(links.IFINFO.unpack_from(body)[3] & links.IFF_LOWER_UP)


def _with_uppers(channel: Netlink, indexes: Collection[int]) -> set[int]:
    pairs = []
    for body in links.dump(channel):
        link, found = links.decode_link(body), links.link_attributes(body)
        if link.master_kind != "vrf":
            pairs.append((link.index, link.master))
        if link.kind != "veth" and links.IFLA_LINK_NETNSID not in found:
            pairs.append((framing.number(found, links.IFLA_LINK), link.index))
    reached = set(indexes)
    while more := {upper for lower, upper in pairs if lower in reached and upper} - reached:
        reached |= more
    return reached


def _nexthops(channel: Netlink) -> dict[int, bytes]:
    bodies = channel.dump(nexthops.GET_NEXTHOP, NHMSG.pack(0, 0, 0, 0))
    return {nexthops.identify(body): body for body in bodies}


def _of(nexthop: bytes) -> framing.Attributes:
    return framing.attributes(nexthop, NHMSG.size)


def _members(nexthop: bytes) -> set[int]:
    return {number for (number,) in _MEMBER.iter_unpack(_of(nexthop).get(_GROUP, b""))}


def _kept(found: framing.Attributes, kinds: Collection[int]) -> bytes:
    return b"".join(framing.pack(kind, value) for kind, value in found.items() if kind in kinds)


def _nexthop(dumped: bytes) -> bytes:
    """The request that makes the object again."""
    family, _, protocol, flags = NHMSG.unpack_from(dumped)
    found = _of(dumped)
    request = NHMSG.pack(family, 0, protocol, flags & _ONLINK) + _kept(found, _NEXTHOP_ATTRIBUTES)
    if _ENCAP in found:
        request += framing.nest(_ENCAP, found[_ENCAP])
    if _RESILIENCE in found:
        timers = framing.attributes(found[_RESILIENCE])
        request += framing.nest(_RESILIENCE, _kept(timers, range(1, _UNBALANCED_TIME)))
    return request


def _route_key(body: bytes) -> tuple[bytes | None, ...]:
    return body[:5], *map(framing.attributes(body, RTMSG.size).get, _ROUTE_KEY)


def _routes_on(channel: Netlink, numbers: Collection[int]) -> list[_SavedRoute]:
    """In an order that gives each its old place, before or after the others of its metric."""
    ahead: list[_SavedRoute] = []
    behind: list[_SavedRoute] = []
    # Most routes of a full table need not be decoded.
    mark = framing.pack(_NEXTHOP_ID, 0)[:4]
    for family in Family:
        passed = b""  # the latest route that is not at risk
        for body in channel.dump(routes.GET_ROUTE, routes.dump_request(family)):
            found = framing.attributes(body, RTMSG.size) if mark in body else {}
            if (number := framing.number(found, _NEXTHOP_ID)) not in numbers:
                passed = body
                continue
            *header, flags = RTMSG.unpack_from(body)
            ticks = struct.unpack_from("=i", found.get(_CACHE_INFO, bytes(12)), 8)[0]
            if ticks < 0 or flags & _CLONED:
                continue
            request = RTMSG.pack(*header, 0) + _kept(found, _ROUTE_ATTRIBUTES)
            if ticks:
                request += framing.pack(_EXPIRES, ticks // os.sysconf("SC_CLK_TCK") + 1)
            # IPv6 has no way to put a route first.
            if family is Family.IPV6 or _route_key(passed) == _route_key(body):
                behind.append(_SavedRoute(number, request, _F_APPEND))
            else:
                ahead.append(_SavedRoute(number, request, 0))
    return [*reversed(ahead), *behind]
