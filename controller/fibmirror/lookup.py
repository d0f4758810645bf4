"""What Linux does with a destination, beside what the data plane does."""

import errno
import ipaddress
from typing import Any

from fibmirror import prefix
from fibmirror.errors import FibmirrorError
from fibmirror.fib.adjacencies import Adjacency
from fibmirror.fib.interfaces import Interface
from fibmirror.fib.placement import TableId
from fibmirror.kernel.values import Family, Hop, Link
from fibmirror.linux import routes
from fibmirror.mirror import Mirror
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Routed, Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.trace import Branch, Trace

_STRANGER = bytes((192, 0, 2, 1))
_REFUSALS = {
    errno.ENETUNREACH: "no route",
    errno.EHOSTUNREACH: "unreachable, or forwarding is off",
    errno.EACCES: "prohibit",
    errno.EINVAL: "blackhole, or a martian address",
    errno.EXDEV: "dropped by rp_filter",
}


def lookup(mirror: Mirror, destination: str, source: str | None, iif: str | None) -> dict[str, Any]:
    to, sender = _address(destination), _address(source) if source else b""
    if sender and len(sender) != len(to):
        raise FibmirrorError(f"{source} and {destination} are of different families")
    link = mirror.state.link_named(iif) if iif else None
    if iif and link is None:
        raise FibmirrorError(f"link {iif} does not exist in this namespace; see `ip link`")
    if link and not sender and len(to) == Family.IPV4.size:
        sender = _likely_sender(mirror, link, to)
    return {
        "destination": prefix.show_address(to),
        "source": prefix.show_address(sender) if sender else None,
        "linux": _linux(mirror, to, sender, link),
        "data_plane": _data_plane(mirror, to, sender, link),
    }


def _likely_sender(mirror: Mirror, link: Link, to: bytes) -> bytes:
    """Linux routes an incoming IPv4 packet only with a source: a neighbour's, if there is one."""
    known = (address for index, address in mirror.state.neighbours if index == link.index)
    return min((each for each in known if len(each) == len(to) and each != to), default=_STRANGER)


def _address(text: str) -> bytes:
    try:
        return ipaddress.ip_address(text).packed
    except ValueError:
        raise FibmirrorError(f"{text!r} is not an IPv4 or IPv6 address") from None


def _hop(mirror: Mirror, index: int, gateway: bytes) -> dict[str, Any]:
    link = mirror.state.links.get(index)
    via = prefix.show_address(gateway) if gateway else None
    return {"dev": link.name if link else str(index), "via": via}


def _linux(mirror: Mirror, to: bytes, sender: bytes, link: Link | None) -> dict[str, Any]:
    # For its own packets IPv4 refuses a source that is not local, and only rules would read it.
    if link is None and len(to) == Family.IPV4.size and sender:
        link = _some_interface(mirror, Family.IPV4)
    try:
        answer = routes.ask(mirror.watcher.channel, to, sender, link.index if link else 0)
    except OSError as error:
        return {"type": _REFUSALS.get(error.errno or 0, str(error.strerror)), "hops": []}
    nexthops = mirror.state.nexthops
    weighted: list[tuple[Hop | None, int]] = [(hop, hop.weight) for hop in answer.route.hops]
    if found := nexthops.get(answer.route.nexthop):
        members = found.members or ((answer.route.nexthop, 1),)
        weighted = [(nexthops[number].hop, weight) for number, weight in members]
    total = sum(weight for _, weight in weighted)
    return {
        "type": answer.route.type.name.lower(),
        "table": answer.table[1],
        "route": prefix.show(answer.destination),
        "hops": [
            _hop(mirror, hop.link, hop.gateway) | {"share": weight / total}
            for hop, weight in weighted
            if hop
        ],
    }


def _admission(mirror: Mirror, link: Link, family: Family) -> Action:
    """The installed entry for a link's packets."""
    node = mirror.fib.graph.nodes.get(Interface(link.index))
    for section, key in node.built.entries if node else ():
        if isinstance(key, tables.InterfaceKey) and key.ether_type == tables.ETHER_TYPES[family]:
            return mirror.sync.installed.get(section, {}).get(key, Stop(Reason.SYNCING))
    return Stop(Reason.NOT_ROUTED)


def _some_interface(mirror: Mirror, family: Family) -> Link | None:
    """An offloaded interface outside any VRF, or failing that a port."""
    links = sorted(mirror.state.links.values(), key=lambda link: link.index)
    routed = (
        x for x in links if not x.master and isinstance(_admission(mirror, x, family), Routed)
    )
    return next(routed, None) or next((x for x in links if x.index in mirror.state.ports), None)


def _data_plane(mirror: Mirror, to: bytes, sender: bytes, link: Link | None) -> dict[str, Any]:
    graph = mirror.fib.graph
    entry = link or _some_interface(mirror, Family.of(to))
    admitted = _admission(mirror, entry, Family.of(to)) if entry else Stop(Reason.NOT_ROUTED)
    trace = Trace(mirror.sync.installed, to, sender)
    trace.follow(admitted)
    adjacencies = {node.id: recipe for recipe, node in graph.instances(Adjacency)}

    def describe(branch: Branch) -> dict[str, Any]:
        outcome = branch.outcome
        shown: dict[str, Any] = {"share": branch.share}
        if hop := adjacencies.get(branch.adjacency):
            shown |= _hop(mirror, hop.link, hop.address)
            if link and hop.link == link.index and isinstance(outcome, Forward):
                outcome = Stop(Reason.SAME_LINK)
        if isinstance(outcome, Forward):
            mac = outcome.destination_mac.to_bytes(6, "big").hex(":")
            return shown | {"verdict": "forward", "mac": mac}
        verdict = "drop" if outcome.reason.drops else "punt"
        return shown | {"verdict": verdict, "reason": outcome.reason.label}

    numbers = {node.id: recipe.table for recipe, node in graph.instances(TableId)}
    return {
        "iif": entry.name if entry else None,
        "table": numbers.get(trace.table),
        "route": prefix.show(trace.route) if trace.route else None,
        "hops": [describe(branch) for branch in trace.branches],
    }
