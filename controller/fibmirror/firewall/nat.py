"""Finds the packets that may be under NAT, or have a helper or a flowtable, in either direction.

Linux runs a nat chain only for the first packet of a flow, and the flow keeps what that decided.
So only the fields that never change in a flow count here, and the links do not.
"""

from collections.abc import Iterable, Iterator

from fibmirror.firewall import cubes, headers, hooks, tracking
from fibmirror.firewall.context import Context, Seen, Tracking
from fibmirror.firewall.cubes import ADDRESSES, PORTS, YES, Cube, Field, Member
from fibmirror.firewall.hooks import Crossing, PathLeg
from fibmirror.firewall.lookups import MOST_RUNS
from fibmirror.firewall.steps import StepResolver
from fibmirror.firewall.walk import Ending, Walk
from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import Fate, Flow
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import Name, NftHook, Origin, Statement, number
from fibmirror.kernel.values import Family

# With more addresses than this in flows that no rule accounts for, any packet may be translated.
_MOST_LEFTOVERS = 256


def by_rules(resolver: StepResolver, family: Family, budget: int) -> list[Cube] | None:
    """None if no nat chain is on a hook, so that Linux translates nothing."""
    ruleset = resolver.ruleset
    chains = [x for x in ruleset.bases() if x.is_nat and family in x.name.family.sees]
    if not chains:
        return None
    at = Context(family, Seen.UNKNOWN, Seen.UNKNOWN, Tracking.NOT_YET, any_packet=True)
    found: list[Cube] = []
    for chain in (each for each in chains if each.hook is not NftHook.LOCAL):
        stage = Crossing(PathLeg.ARRIVAL, at, hooks.entering(chain, {}))
        for entry in Walk(resolver, [stage], budget, survey=True).run({}).entries:
            if entry.outcome.fate is not Fate.ACCEPT:
                found += _both_ways(entry)
    targets = intervals.union(
        _targets(resolver, chain.name, item, family)
        for chain in ruleset.reachable(chains)
        for rule in chain.rules
        for item in rule.items
        if isinstance(item, Statement)
    )
    # Linux also changes the port of a flow to or from those that would clash with a translated one.
    return tracking.bounded([*found, *(x for y in ADDRESSES for x in among(resolver, y, targets))])


def bound(survey: Walk) -> list[Cube]:
    binding = (x for x in survey.entries if x.statement and x.statement.binds_flow)
    return [cube for entry in binding for cube in _both_ways(entry)]


def _both_ways(entry: Ending) -> Iterator[Cube]:
    for own in tracking.of_own_flows([entry.cube]):
        cube = {x: v for x, v in tracking.of_flow(own).items() if _is_fixed(x)}
        # The reply to a request that conntrack had missed would pass for a first packet.
        back = tracking.reversed_flow(cube)
        if entry.statement and entry.statement.changes_only_ports:
            back = cubes.without(back, *PORTS)
        yield from (*tracking.readable(cube), *tracking.readable(back))


def errors(family: Family) -> list[Cube]:
    """The ICMP errors, which may quote a translated packet whatever their own addresses are."""
    ipv6 = family is Family.IPV6
    types = (*range(128), 137) if ipv6 else (3, 4, 5, 11, 12)
    quoting = intervals.merged((each << 8, each + 1 << 8) for each in types)
    protocol = intervals.of([headers.ICMPV6 if ipv6 else headers.ICMP])
    return list(tracking.readable({Field.PROTOCOL: protocol, Field.SOURCE_PORTS: quoting}))


def among(resolver: StepResolver, field: Field, values: Intervals) -> Iterator[Cube]:
    if len(values) > 2 * MOST_RUNS:
        yield {Member(field, resolver.intern(values)): YES}
    elif values:
        yield {field: values}


def _is_fixed(tested: Field | Member) -> bool:
    return not isinstance(tested, Member) or bool(tested.addresses.fixed)


def _targets(
    resolver: StepResolver, chain: Name, statement: Statement, family: Family
) -> Intervals:
    if not statement.addresses or statement.addresses[0].size != family.size:
        return ()
    first, last = statement.addresses
    if first.origin is last.origin is Origin.CONSTANT:
        assert isinstance(first.key, bytes) and isinstance(last.key, bytes)
        low, high = first.result(first.key), last.result(last.key)
        return intervals.between(low, max(low, high))
    if first.origin is Origin.MAP and first == last and not first.steps:
        found = resolver.ruleset.sets[chain.sibling(str(first.key))]
        resolver.unfolded.add(found.name)
        if found.elements is not None:
            listed = filter(None, (*found.elements.values(), found.catch_all))
            return intervals.of(number(each.data[: family.size]) for each in listed)
    return 0, 1 << 8 * family.size


def leftovers(flows: Iterable[Flow], accounted: list[Cube], family: Family) -> Intervals:
    """The destinations of the flows that have outlived their rules."""
    found: set[int] = set()
    for flow in flows:
        values = dict(zip((*ADDRESSES, Field.PROTOCOL, *PORTS), flow, strict=True))
        values[Field.OPAQUE] = 0
        if flow.destination not in found and not any(_holds(x, values) for x in accounted):
            found.add(flow.destination)
            if len(found) > _MOST_LEFTOVERS:
                return 0, 1 << 8 * family.size
    return intervals.of(found)


def _holds(cube: Cube, values: dict[Field, int]) -> bool:
    for tested, allowed in cube.items():
        if isinstance(tested, Member):
            value = int(intervals.contains(tested.addresses.fixed, values[tested.field]))
        else:
            value = values[tested]
        if not intervals.contains(allowed, value):
            return False
    return True
