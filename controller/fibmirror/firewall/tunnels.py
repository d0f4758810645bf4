"""Finds between which links SRv6 stays offloaded.

The hooks up to prerouting see the packet that arrived, as the data plane does. The later ones see
what a SID or a policy made of it, so SRv6 is punted wherever one of those has anything to do.
"""

from collections.abc import Mapping

from fibmirror.firewall import cubes, shadows
from fibmirror.firewall.cubes import YES, Cube, Field
from fibmirror.firewall.hooks import Crossing, PathLeg
from fibmirror.firewall.steps import Effect, RuleStep, StepResolver
from fibmirror.firewall.walk import Walk
from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import Fate, Ruling
from fibmirror.kernel.values import Family

_MOST_CUBES = 16
_UNTOUCHED = Ruling(Fate.ACCEPT)


def punted(
    resolver: StepResolver, stages: Mapping[Family, list[Crossing]], budget: int
) -> list[Cube]:
    around = resolver.around
    if any(x.steps for some in stages.values() for x in some if x.leg is PathLeg.CONNTRACK):
        return [{}]
    vrfs = intervals.of(n for n, link in enumerate(around.listed) if link.vrf_table)
    found: list[Cube] = []
    for family, some in stages.items():
        # What a SID uncovers in a VRF comes in again, by the VRF's own device.
        for links, first in ((around.interfaces, PathLeg.DEPARTURE), (vrfs, PathLeg.VRF)):
            ways_out = around.ways_out if first is PathLeg.VRF else around.interfaces
            guard: Cube = {Field.IN: links, Field.OUT: ways_out}
            rest = [stage for stage in some if stage.leg >= first]
            entries = Walk(resolver, rest, budget).run(guard).entries if links and rest else []
            ways = (Field.IN, Field.OUT) if first is PathLeg.DEPARTURE else (Field.OUT,)
            for entry, cube in shadows.reached(entries, guard, family):
                if entry.outcome != _UNTOUCHED:
                    found.append({way: cube[way] for way in ways})
    found = cubes.distinct(found)
    if len(found) <= _MOST_CUBES:
        return found
    every = around.ways_out
    return [{x: intervals.union(y.get(x, every) for y in found) for x in (Field.IN, Field.OUT)}]


def steps(found: list[Cube]) -> list[RuleStep]:
    """A tunnel that is not punted goes on to the later hooks, which have nothing to do with it."""
    return [RuleStep({**cube, Field.TUNNEL: YES}, Effect.PUNT) for cube in found]
