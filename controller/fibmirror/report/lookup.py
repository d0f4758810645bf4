"""Explains what Linux does with a packet, beside each step that the data plane takes."""

import asyncio
import errno
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import FirewallKey
from fibmirror.kernel.stacks import Stacks
from fibmirror.kernel.values import Family, Link
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.netlink import framing, routes
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Routed, Stop
from fibmirror.pipeline.declaration import EntriesView, Key, Section
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.search import Stage, Step, TracedPacket
from fibmirror.pipeline.trace import Branch, Trace
from fibmirror.report import shortage
from fibmirror.report.hops import describe_hop, link_name
from fibmirror.report.meanings import MEANINGS
from fibmirror.report.narration import Narrator, mac
from fibmirror.report.offload import OffloadState

_STRANGERS = {Family.IPV4: "192.0.2.1", Family.IPV6: "2001:db8::1"}
_PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT = 27, 28, 29
_WAYS_TRIED = 16
# Many lookups at once must not take the threads, or the descriptors, that the mirror needs.
_ASKING = ThreadPoolExecutor(2, "lookups")
_WRONG_WAY = Stop(Reason.RP_FILTER)
_REFUSALS = {
    errno.ENETUNREACH: "no route",
    errno.EHOSTUNREACH: "unreachable, or forwarding is off",
    errno.EACCES: "prohibit",
    errno.EINVAL: "blackhole, a martian address, or dropped by rp_filter",
    errno.EXDEV: "dropped by rp_filter",
}


async def lookup(snapshot: Snapshot, packet: TracedPacket, iif: str | None) -> dict[str, Any]:
    _check(packet)
    link = snapshot.kernel.link_named(iif) if iif else None
    if iif and link is None:
        raise FibmirrorError(f"link {iif} does not exist in this namespace; see `ip link`")
    if link and link.bond:
        link = snapshot.kernel.links.get(link.bond, link)
    member = link if link and link.bridge else None
    if member:
        link = snapshot.kernel.links.get(member.bridge, member)
    if link and not packet.source and packet.family is Family.IPV4:
        packet = replace(packet, source=_likely_sender(snapshot, link, packet.destination))
    if packet.inner:
        packet = replace(packet, inner=replace(packet.inner, source=_stranger(packet.inner.family)))
    answer = _data_plane(snapshot, packet, link, member)
    # For its own packets IPv4 refuses a source that is not local.
    if link is None and packet.family is Family.IPV4 and packet.source:
        link = snapshot.kernel.link_named(answer["iif"] or "")
    return {
        "destination": prefix.show_address(packet.destination),
        "source": prefix.show_address(packet.source) if packet.source else None,
        "linux": await _linux(snapshot, packet, link),
        "data_plane": answer,
    }


def _check(packet: TracedPacket) -> None:
    if packet.source and len(packet.source) != len(packet.destination):
        both = " and ".join(map(prefix.show_address, (packet.source, packet.destination)))
        raise FibmirrorError(f"{both} are of different families")
    if (packet.segments or packet.inner) and packet.family is Family.IPV4:
        raise FibmirrorError("segments and an inner packet need an IPv6 destination: the SID")
    if (packet.source_port or packet.destination_port) and not packet.protocol:
        raise FibmirrorError("ports need a protocol; give tcp or udp")


def _stranger(family: Family) -> bytes:
    return prefix.parse(_STRANGERS[family])[:-1]


def _likely_sender(snapshot: Snapshot, link: Link, to: bytes) -> bytes:
    """Linux routes an incoming IPv4 packet only with a source: a neighbour's, if there is one."""
    known = (address for index, address in snapshot.kernel.neighbours if index == link.index)
    others = (each for each in known if len(each) == len(to) and each != to)
    return min(others, default=_stranger(Family.IPV4))


async def _linux(snapshot: Snapshot, packet: TracedPacket, link: Link | None) -> dict[str, Any]:
    flow = framing.pack(_PROTOCOL, bytes((packet.protocol,))) if packet.protocol else b""
    for kind, port in (
        (_SOURCE_PORT, packet.source_port),
        (_DESTINATION_PORT, packet.destination_port),
    ):
        flow += framing.pack(kind, port.to_bytes(2, "big")) if port else b""
    question = packet.destination, packet.source, link.index if link else 0, packet.tos, flow

    def ask() -> routes.RouteMessage:
        with framing.Netlink() as channel:
            return routes.ask(channel, *question)

    try:
        # The kernel answers only once it is done with other changes, which can take seconds.
        answer = await asyncio.wrap_future(_ASKING.submit(ask))
    except OSError as error:
        return {"type": _REFUSALS.get(error.errno or 0, str(error.strerror)), "hops": []}
    hops = snapshot.kernel.hops_of(answer.route)
    total = sum(hop.weight for hop in hops)
    return {
        "type": answer.route.type.name.lower(),
        "table": answer.table[1],
        "route": prefix.show(answer.destination),
        "hops": [
            {**describe_hop(snapshot.kernel, hop), "share": hop.weight / total} for hop in hops
        ],
    }


def _as_forwarded(snapshot: Snapshot) -> EntriesView:
    """The installed entries, with a punt for each firewall row that the device has no room for."""
    installed = snapshot.tables.installed
    cut: dict[Section, dict[Key, Action]] = {}
    for section, key in snapshot.tables.entries_left_out:
        if isinstance(key, FirewallKey):
            cut[section] = cut.get(section) or dict(installed.get(section, {}))
            cut[section][key] = Stop(Reason.TABLE_FULL)
    return {**installed, **cut} if cut else installed


def _follow(
    snapshot: Snapshot, packet: TracedPacket, link: Link | None, member: Link | None = None
) -> Trace:
    one_armed = Feature.ONE_ARMED in snapshot.fib.config.features
    trace = Trace(_as_forwarded(snapshot), one_armed=one_armed, **vars(packet))
    # A bridge that is itself a port has no entries for its members.
    offload = OffloadState(
        snapshot, None if link and link.index in snapshot.kernel.ports else member
    )
    index = link.index if link else 0
    trace.follow(admitted := offload.admission(index, packet.family))
    if not offload.has_admission(index, packet.family):
        # A data plane cannot know why the entry is missing. The step says why.
        trace.branches = [Branch(1, Stop(Reason.NOT_ROUTED))]
    address = prefix.host(trace.packet.destination)
    for by_family in (tables.MAIN_ROUTES, tables.OTHER_ROUTES):
        section = by_family[trace.packet.family], trace.table
        if section in trace.entries and offload.is_left_out(section, address):
            trace.branches = [Branch(1, Stop(Reason.TABLE_FULL))]
    if isinstance(admitted, Routed):
        _punt_stations(trace, shortage.share_of_stations(snapshot, admitted.bridge_port))
    return trace


def _punt_stations(trace: Trace, share: float) -> None:
    """A lookup names no source MAC, so the stations that have no entry are a branch."""
    punted = Branch(share, Stop(Reason.UNKNOWN_STATION), steps=(Step(Stage.STATION, None),))
    if share == 1:
        trace.steps, trace.branches = trace.steps[:1], [punted]
    elif share:
        rest = (replace(each, share=each.share * (1 - share)) for each in trace.branches)
        trace.branches = [*rest, punted]


def _likely_way_in(snapshot: Snapshot, packet: TracedPacket) -> Link | None:
    """An offloaded interface outside any VRF that the packet does not leave by, or else a port."""
    offload = OffloadState(snapshot)
    links = [stack[0] for stack in Stacks(snapshot.kernel.links, snapshot.kernel.ports)]
    routed = [
        x
        for x in links
        if not x.master and isinstance(offload.admission(x.index, packet.family), Routed)
    ]
    for link in routed[:_WAYS_TRIED]:
        trace = _follow(snapshot, packet, link)
        if not (trace.turns_back or any(each.outcome == _WRONG_WAY for each in trace.branches)):
            return link
    return next(iter(routed or links), None)


def _data_plane(
    snapshot: Snapshot, packet: TracedPacket, link: Link | None, member: Link | None
) -> dict[str, Any]:
    link = link or _likely_way_in(snapshot, packet)
    trace = _follow(snapshot, packet, link, member)
    narrator = Narrator(snapshot, trace, link.name if link else None)

    def describe(branch: Branch) -> dict[str, Any]:
        outcome = branch.outcome
        shown = {"share": branch.share, "steps": list(map(narrator.tell, branch.steps))}
        if hop := narrator.adjacency(branch.adjacency):
            via = prefix.show_address(hop.address)
            shown |= {"dev": link_name(snapshot.kernel, hop.link), "via": via}
        if isinstance(outcome, Forward):
            return shown | {"verdict": "forward", "mac": mac(outcome.destination_mac)}
        verdict, label = "drop" if outcome.reason.drops else "punt", outcome.reason.label
        return shown | {"verdict": verdict, "reason": label, "meaning": MEANINGS[label]}

    searches = [step for step in trace.steps if step.stage is Stage.TABLE]
    return {
        "iif": link.name if link else None,
        "table": narrator.tables.get(trace.table),
        "route": prefix.show(narrator.route_of(searches[-1])) if trace.route and searches else None,
        "steps": list(map(narrator.tell, trace.steps)),
        "hops": list(map(describe, trace.branches)),
    }
