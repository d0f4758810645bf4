"""Lists ports, interfaces, neighbours, nexthops and VRFs, each with a key for paging."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from fibmirror.kernel import prefix
from fibmirror.kernel.stacks import Stacks, tag
from fibmirror.kernel.values import Family, Link
from fibmirror.mirror.snapshot import Snapshot, routes_of
from fibmirror.pipeline.reasons import Reason
from fibmirror.report import answers
from fibmirror.report.hops import describe_hop, link_name
from fibmirror.report.meanings import UNUSED
from fibmirror.report.offload import OffloadState, offload_fields
from fibmirror.report.traffic import of_hop, of_link, of_neighbour
from fibmirror.traffic.tally import Traffic
from fibmirror.translate.choice import Choice
from fibmirror.translate.srv6.sids import SidId

T = TypeVar("T")
Keyed = Iterator[tuple[str, T]]

_AT_ONCE = 128
_MEMBERS_AS_ONE = 16


async def paced(values: Iterable[T], weight: Callable[[T], int] = lambda _: 1) -> list[T]:
    """Lets the mirror run meanwhile, so the iterable must be over a copy."""
    taken, done = [], 0
    for value in values:
        taken.append(value)
        if (done := done + weight(value)) >= _AT_ONCE:
            done = 0
            await asyncio.sleep(0)
    return taken


async def page(
    objects: Keyed[T], after: str | None, limit: int, **wanted: object
) -> answers.Page[T]:
    """`wanted` gives the value that a field must have, or None for any."""
    tests = {name: value for name, value in wanted.items() if value is not None}
    best: dict[str, Any] = {}

    def sift() -> Iterator[int]:
        """Keeps the first, and one more to show that there are more."""
        item: Any
        for key, item in objects:
            if key > (after or "") and tests.items() <= item.items():
                best[key] = item
            if len(best) > 2 * limit + _AT_ONCE:
                for late in sorted(best)[limit + 1 :]:
                    del best[late]
            yield 1 + len(item.get("members", ())) // _MEMBERS_AS_ONE

    await paced(sift(), lambda weight: weight)
    keys = sorted(best)
    more = keys[limit - 1] if len(keys) > limit else None
    return {"items": [best[key] for key in keys[:limit]], "next": more}


def ports(snapshot: Snapshot) -> Keyed[answers.Port]:
    offload, stacks = OffloadState(snapshot), Stacks(snapshot.kernel.links, snapshot.kernel.ports)

    def reason(link: Link) -> Reason | None:
        """A bridge's member is offloaded if one of the links on that bridge is."""
        above = [x[0] for x in stacks if x[-1].index == link.bridge] if link.bridge else []
        reasons = [offload.interface(each.index) for each in above or [link]]
        return reasons[0] if all(reasons) else None

    for position, port in enumerate(snapshot.ports):
        link = snapshot.kernel.link_named(port["name"])
        shown: answers.Port = {
            "name": port["name"],
            "up": port["up"],
            "mode": port.get("mode"),
            "number": port.get("number"),
            "carrier_from": port.get("carrier_from"),
            **offload_fields(reason(link) if link else Reason.NOT_ROUTED),
        }
        yield f"{position:04}", shown


def routed_links(snapshot: Snapshot) -> Iterator[tuple[Link, str]]:
    """The ports and the links on them, each with its base's name.

    The base is a port or a bridge. A macvlan on a VLAN is given with that VLAN's id.
    """
    stacks = Stacks(dict(snapshot.kernel.links), snapshot.kernel.ports)
    for stack in stacks:
        link = stack[0]
        if link.bridge not in stacks.bridges:
            tagged = link if len(stack) < 3 else replace(link, vlan=tag(stack))
            yield tagged, stack[-1].name


def interfaces(snapshot: Snapshot, traffic: Traffic | None) -> Keyed[answers.Interface]:
    state, offload = snapshot.kernel, OffloadState(snapshot)
    for link, port in routed_links(snapshot):
        own = (a for family in Family for a in state.addresses.get((link.index, family), ()))
        shown: answers.Interface = {
            "name": link.name,
            "port": port,
            "vlan": link.vlan or None,
            "vrf": link_name(state, link.master) if link.master_kind == "vrf" else None,
            "addresses": sorted(f"{prefix.show_address(a.local)}/{a.length}" for a in own),
            **of_link(traffic, link.index),
            **offload_fields(offload.interface(link.index)),
        }
        yield f"{port},{link.vlan:04}" + f",{link.name}" * bool(link.macvlan_mode), shown


def neighbours(snapshot: Snapshot, traffic: Traffic | None) -> Keyed[answers.Neighbour]:
    offload = OffloadState(snapshot)
    is_behind = snapshot.sync.backlog or not snapshot.sync.connected
    left_to_linux = Reason.SYNCING if is_behind else Reason.FOREIGN_LINK
    for (index, address), neighbour in dict(snapshot.kernel.neighbours).items():
        entries = snapshot.fib.entries_of_host(index, address)
        reason = left_to_linux if neighbour.mac else Reason.UNRESOLVED
        shown: answers.Neighbour = {
            "address": prefix.show_address(address),
            "dev": link_name(snapshot.kernel, index),
            "mac": neighbour.mac.hex(":") or None,
            "state": neighbour.reachability.name.lower(),
            **of_neighbour(traffic, index, address),
            **offload_fields(offload.installed(entries) if entries else reason),
        }
        yield f"{index:010},{address.hex():0>32}", shown


async def nexthop_reasons(snapshot: Snapshot) -> dict[int, Reason | None]:
    """By id, for the objects in use. One that any route uses in the data plane is offloaded."""
    state, offload = snapshot.kernel, OffloadState(snapshot)

    def uses() -> Iterator[list[tuple[int, Reason | None]]]:
        for node in list(snapshot.fib.nodes.values()):
            recipe = node.recipe
            if isinstance(recipe, Choice):
                numbers = [route.nexthop for route in recipe.routes.routes if route.nexthop]
                yield [(number, offload.choice(recipe.table, node)) for number in numbers]
            elif isinstance(recipe, SidId):
                routes = routes_of(state, (Family.IPV6, recipe.table), recipe.route)
                yield [(route.nexthop, None) for route in routes]

    reasons: dict[int, Reason | None] = {}
    for number, reason in {use for found in await paced(uses()) for use in found}:
        group = state.nexthops.get(number)
        for each in (number, *(member for member, _ in (group.members if group else ()))):
            if reasons.get(each, reason):
                reasons[each] = reason
            reasons.setdefault(each, reason)
    return reasons


def nexthops(
    snapshot: Snapshot, reasons: dict[int, Reason | None], traffic: Traffic | None
) -> Keyed[answers.Nexthop]:
    for number, found in list(snapshot.kernel.nexthops.items()):
        if not found.members:
            shown: answers.Nexthop = {
                "id": number,
                "blackhole": found.blackhole,
                "hops": [describe_hop(snapshot.kernel, found.hop)] if found.hop else [],
                **of_hop(traffic, found.hop),
                **offload_fields(reasons.get(number, UNUSED)),
            }
            yield f"{number:010}", shown


def groups(snapshot: Snapshot, reasons: dict[int, Reason | None]) -> Keyed[answers.Group]:
    for number, found in list(snapshot.kernel.nexthops.items()):
        if found.members:
            shown: answers.Group = {
                "id": number,
                "members": [{"id": member, "weight": weight} for member, weight in found.members],
                "buckets": len(snapshot.kernel.buckets.get(number, ())) or None,
                **offload_fields(reasons.get(number, UNUSED)),
            }
            yield f"{number:010}", shown


def vrfs(snapshot: Snapshot) -> Keyed[answers.Vrf]:
    state, offload = snapshot.kernel, OffloadState(snapshot)
    members = defaultdict(list)
    for link in state.links.values():
        members[link.master].append(link)
    for vrf in [link for link in state.links.values() if link.vrf_table]:
        reasons = [offload.interface(link.index) for link in members[vrf.index]]
        shown: answers.Vrf = {
            "name": vrf.name,
            "table": vrf.vrf_table,
            "links": sorted(link.name for link in members[vrf.index]),
            "prefixes": sum(len(state.routes.tables.get((f, vrf.vrf_table), ())) for f in Family),
            **offload_fields(None if None in reasons else next(iter(reasons), Reason.NOT_ROUTED)),
        }
        yield vrf.name, shown
