"""Measures the firewall: forwarding under a border ruleset, a flood, and established flows."""

import socket
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from bench import bpf, frames, names, rulesets, slices
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.ring import FloodRates, Ring
from bench.table import TableFamily
from bench.testbed import PATIENCE, SOURCES, WrongAnswer
from bench.workload import Destination
from fibmirror.netlink.framing import NETLINK_NETFILTER, Netlink, attributes, nest, pack
from rig.router import RigRouter

_CONTENDERS = OURS, names.KERNEL
_NEW_CONNECTION, _CREATE = 1 << 8, 0x400
_GET_OBJECT, _INET, _COUNTER, _DATA, _PACKETS = 10 << 8 | 19, 1, 1, 4, 2
_ORIGINAL, _REPLY, _STATUS, _TIMEOUT = 1, 2, 3, 7
_SEEN_REPLY_ASSURED_CONFIRMED = 0b1110


def rows(
    circle: Ring,
    router: RigRouter,
    routed: Mapping[TableFamily, Sequence[Destination]],
    plan: BenchPlan,
) -> Iterator[Row]:
    for family, destinations in routed.items():
        yield from _border(circle, router, family, destinations, plan)
    # Last, since the program that asks conntrack stays in place afterwards.
    for family, destinations in routed.items():
        yield _established(circle, router, family, destinations[: plan.flows], plan)


def _nft(router: RigRouter, text: str) -> None:
    router.namespace.run("nft -f -", stdin=text + "\n", timeout=PATIENCE)
    router.wait()


def _row(family: TableFamily, what: str, detail: str) -> Row:
    key = f"{family.label} {what}"
    return Row(f"{key}: {detail}", "Mpps", higher_is_better=True, key=key)


def _border(
    circle: Ring,
    router: RigRouter,
    family: TableFamily,
    routed: Sequence[Destination],
    plan: BenchPlan,
) -> Iterator[Row]:
    border = rulesets.Border(family, routed, plan.blocked)
    passing = bpf.packed(family, border.passing)
    row = _row(family, names.BORDER, border.describe())
    _nft(router, border.text())
    circle.reflect("sink0", "reflect_roving")
    turns = {name: partial(circle.time, name, family, passing) for name in _CONTENDERS}
    # Waking the ruleset takes seconds, so the slices without it cannot go between the others.
    for _ in range(plan.runs):
        _nft(router, f"add table {rulesets.TABLE} {{ flags dormant; }}")
        circle.compare(row, {names.NO_RULESET: turns[OURS]}, 1, plan.packets)
        _nft(router, f"add table {rulesets.TABLE}")
        circle.compare(row, turns, 1, plan.packets)
    circle.reflect("sink0", "reflect")
    yield row

    row = _row(family, names.DROP, f"from {len(border.flood):,} blocked prefixes")
    shared = _row(family, names.DROP_WITH_RIG, "both on one core")
    sources = bpf.packed(family, [Destination(each, 0) for each in border.flood])
    frame = frames.udp(family, border.passing[0].address, bytes(8))
    dropped: dict[str, Callable[[], int]] = {
        OURS: lambda: router.api.counters()["dropped"].get("filtered", 0),
        names.KERNEL: lambda: _dropped_by_nft(router),
    }

    def flood(contender: str) -> FloodRates:
        count = dropped.get(contender)
        before = count() if count else 0
        result = circle.flood(contender, frame, sources, plan.packets // slices.count(plan.packets))
        if count and (found := count() - before) != result.sent:
            raise WrongAnswer(f"{contender} dropped {found:,} of {result.sent:,} by the rule")
        return result

    floods = {name: partial(flood, name) for name in (*dropped, names.BLIND)}
    for taken in slices.rounds(floods, plan.runs, slices.count(plan.packets)):
        for name, results in taken.items():
            row.add(name, statistics.median(each.taken for each in results))
            shared.add(name, statistics.median(each.made_and_taken for each in results))
    _nft(router, "flush ruleset")
    yield row
    yield shared


def _dropped_by_nft(router: RigRouter) -> int:
    """By netlink, since `nft list counter` first reads every element of every set."""
    table = rulesets.TABLE.split()[1].encode()
    request = bytes([_INET, 0, 0, 0]) + pack(1, table + b"\0") + pack(2, b"flood\0")
    with router.namespace.entered(), Netlink(NETLINK_NETFILTER) as channel:
        (reply,) = channel.request(_GET_OBJECT, request + pack(3, _COUNTER.to_bytes(4, "big")))
    return int.from_bytes(attributes(attributes(reply, 4)[_DATA])[_PACKETS], "big")


def _established(
    circle: Ring,
    router: RigRouter,
    family: TableFamily,
    flows: Sequence[Destination],
    plan: BenchPlan,
) -> Row:
    """The ruleset drops any packet for which conntrack has no flow."""
    addresses = {each.address for each in flows}
    row = _row(family, names.ESTABLISHED, f"{len(addresses):,} of UDP, under a stateful ruleset")
    _nft(router, rulesets.STATEFUL)
    with router.namespace.entered(), Netlink(NETLINK_NETFILTER) as channel:
        for address in addresses:
            channel.request(_NEW_CONNECTION, _flow(family, address), _CREATE)
    targets = bpf.packed(family, flows)
    turns = {name: partial(circle.time, name, family, targets) for name in _CONTENDERS}
    circle.compare(row, turns, plan.runs, plan.packets)
    _nft(router, "flush ruleset")
    return row


def _flow(family: TableFamily, destination: int) -> bytes:
    ends = family.pack(family.parse(SOURCES[family])), family.pack(destination)
    first, port = 1 if family is TableFamily.IPV4 else 3, frames.DISCARD_PORT.to_bytes(2, "big")
    transport = nest(2, pack(1, bytes([socket.IPPROTO_UDP])), pack(2, port), pack(3, port))
    ways = (
        nest(way, nest(1, pack(first, source), pack(first + 1, target)), transport)
        for way, (source, target) in ((_ORIGINAL, ends), (_REPLY, ends[::-1]))
    )
    numbers = (_STATUS, _SEEN_REPLY_ASSURED_CONFIRMED), (_TIMEOUT, PATIENCE)
    state = (pack(kind, value.to_bytes(4, "big")) for kind, value in numbers)
    return b"".join([bytes([family.number, 0, 0, 0]), *ways, *state])
