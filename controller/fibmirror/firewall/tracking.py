"""Finds the packets that conntrack must see.

It is not enough that a packet's own verdict is the same in every state. Linux accepts a reply as
established only if it has tracked the request, so all the packets of a flow are tracked if the
verdict of any can depend on state. That includes the ICMP errors about the flow.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fibmirror.firewall import cubes, headers, shadows
from fibmirror.firewall.cubes import NO, PORTS, TRACKED_SOURCES, YES, Cube, Field, Member
from fibmirror.firewall.walk import Ending, Walk
from fibmirror.kernel import intervals
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.values import Family

_MOST_CUBES = 256
_MOST_FOR_AN_ENTRY = 16
_COMPARISONS = 100_000
_MIRROR = {
    Field.SOURCE: Field.DESTINATION,
    Field.DESTINATION: Field.SOURCE,
    Field.SOURCE_PORTS: Field.DESTINATION_PORTS,
    Field.DESTINATION_PORTS: Field.SOURCE_PORTS,
    Field.PROTOCOL: Field.PROTOCOL,
}
EVERY_STATE = 0, 4
_PORTED = intervals.of((headers.TCP, headers.UDP))


@dataclass(frozen=True)
class Tracked:
    asked: list[Cube]
    punted: list[Cube]  # conntrack counts these flows' packets, or times them in its own way
    links: Intervals  # those that TRACKED_SOURCES are routed out of


def find(survey: Walk, guard: Cube, family: Family) -> Tracked:
    """From a survey of all packets, on all links."""
    counted = (x.cube for x in survey.entries if x.statement and x.statement.needs_whole_flow)
    whole = list(of_own_flows(counted))
    if survey.exhausted:
        return Tracked([{}], [{}] if whole else [], ())
    reached = shadows.reached(survey.entries, guard, family, survey=True)
    dependent = list(of_own_flows(_dependent([x._replace(cube=cube) for x, cube in reached])))
    everywhere = guard[Field.OUT]
    ways_out = (x[Field.OUT] for x in (*dependent, *whole) if x[Field.OUT] != everywhere)
    asked, punted = (_flows(some, everywhere, family) for some in (dependent, whole))
    return Tracked(asked, punted, intervals.union(ways_out))


def bounded(found: list[Cube]) -> list[Cube]:
    found = cubes.distinct(found)
    return [{}] if {} in found or len(found) > _MOST_CUBES else found


def of_own_flows(found: Iterable[Cube]) -> Iterator[Cube]:
    """Leaves out the TCP and UDP whose ports cannot be read, which stand for no flow of their own.

    The cube that tests those ports has their flows, and `readable` adds these packets to it.
    """
    for cube in found:
        if cube.get(Field.OPAQUE) != YES:
            yield cube
        elif others := intervals.difference(cube.get(Field.PROTOCOL, (0, 256)), _PORTED):
            yield {**cube, Field.PROTOCOL: others}


def of_flow(cube: Cube) -> Cube:
    """What is the same in all packets that go one way in a flow."""
    ported = Field.PROTOCOL in cube and not intervals.difference(cube[Field.PROTOCOL], _PORTED)
    kept = {x: v for x, v in cube.items() if isinstance(x, Member) or x in _MIRROR}
    return kept if ported else cubes.without(kept, *PORTS)


def reversed_flow(cube: Cube) -> Cube:
    return {
        Member(_MIRROR[x.field], x.addresses) if isinstance(x, Member) else _MIRROR[x]: values
        for x, values in of_flow(cube).items()
    }


def readable(cube: Cube) -> Iterator[Cube]:
    """The packets whose ports cannot be read may be of any flow between those addresses."""
    if any(field in cube for field in PORTS):
        yield {**cube, Field.OPAQUE: NO}
        yield {**cubes.without(cube, *PORTS), Field.OPAQUE: YES}
    else:
        yield cube


def _dependent(entries: list[Ending]) -> Iterator[Cube]:
    """Where an entry that tests the state has another fate than a later one."""
    budget = _COMPARISONS + 10 * len(entries)
    for place, entry in enumerate(entries, 1):
        if entry.stateful:
            yield entry.cube
        elif entry.cube[Field.STATE] != EVERY_STATE:
            found, cost = _differing(entry, entries, place, budget)
            budget -= cost
            yield from found


def _differing(
    entry: Ending, entries: list[Ending], start: int, most: int
) -> tuple[list[Cube], int]:
    """Also gives the number of entries that it looked at."""
    stateless, found = cubes.without(entry.cube, Field.STATE), []
    left = intervals.difference(EVERY_STATE, entry.cube[Field.STATE])
    for cost in range(min(most, len(entries) - start)):
        later = entries[start + cost]
        cube = cubes.both(stateless, cubes.without(later.cube, Field.STATE))
        if cube is None:
            continue
        if later.outcome.fate is not entry.outcome.fate:
            found.append(cube)
            if cube is stateless or len(found) > _MOST_FOR_AN_ENTRY:
                return [stateless], cost
        elif cube is stateless and later.sure:
            left = intervals.difference(left, later.cube[Field.STATE])
            if not left:
                return found, cost
    return found if most > len(entries) - start else [stateless], len(entries) - start


def _flows(dependent: list[Cube], everywhere: Intervals, family: Family) -> list[Cube]:
    icmp = headers.ICMP if family is Family.IPV4 else headers.ICMPV6
    found: list[Cube] = []
    for cube in dependent:
        onward, back = of_flow(cube), reversed_flow(cube)
        if cube[Field.OUT] != everywhere:
            onward[Field.OUT] = cube[Field.OUT]
            back[Member(Field.SOURCE, TRACKED_SOURCES)] = YES
        found += (*readable(onward), *readable(back))
        if intervals.contains(cube.get(Field.PROTOCOL, (0, 256)), icmp):
            # An error comes from anywhere, and goes to the source of the packet that it quotes.
            found.append({x: v for x, v in back.items() if _field(x) is Field.SOURCE})
    return bounded(found)


def _field(tested: Field | Member) -> Field:
    return tested.field if isinstance(tested, Member) else tested
