"""Groups keep their proportions, and resilient ones their busy buckets."""

import asyncio
from collections import Counter

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.srv6 import Headend, Mode
from fibmirror.kernel.values import (
    MAIN_TABLE,
    Family,
    Hop,
    LinkSettings,
    Neighbour,
    Nexthop,
    Reachability,
    Route,
    TunnelSettings,
)
from fibmirror.mirror.buckets import Resilience
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Push
from fibmirror.pipeline.trace import Trace
from fibmirror.sync import adoption
from fibmirror.translate.adjacencies import Adjacency
from fibmirror.translate.translator import Translator

V4, V6 = Family
EVEN, SKEWED = (1, 1, 1, 1, 2, 2, 2, 2), (1, 1, 1, 1, 1, 1, 2, 2)


def packed(text):
    return prefix.parse(text)[:-1]


@pytest.mark.parametrize("neighbour", [None, Neighbour(b"", Reachability.FAILED)])
def test_an_unresolved_hop_that_linux_uses_punts_its_whole_group(model, neighbour):
    model.add("198.18.0.0/16", 1, 2)
    resolved = model.state.neighbours[2, model.hop(2).gateway]
    for entry, fate in ((neighbour, {"unresolved": 1}), (resolved, {1: 0.5, 2: 0.5})):
        model.state.neighbours.put((2, model.hop(2).gateway), entry)
        model.step()
        assert model.fate("198.18.0.1") == fate


def test_a_group_with_a_hop_that_has_no_gateway_is_punted_whole(model):
    route = Route(hops=(model.hop(1), Hop(2)))
    model.state.routes.add((V4, MAIN_TABLE), prefix.parse("198.18.0.0/16"), route)
    model.step()
    assert model.fate("198.18.0.1") == {"unresolved": 1}


def test_a_hop_on_the_way_in_is_forwarded_and_passes_rp_filter(model):
    model.state.set_link_settings(1, V4, LinkSettings(rp_filter=1))
    model.add("198.18.0.0/16", 1, 2)
    model.add("192.0.2.0/24", 1)
    model.step()
    assert model.fate("198.18.0.1", "192.0.2.1", link=1) == {1: 0.5, 2: 0.5}


def test_the_policies_of_a_group_punt_the_same_packets(model):
    model.state.tunnel_settings.put(V6, TunnelSettings(packed("fc00:ffff::1")))
    model.add("fcbb::1/128", 1)
    model.add("fcbb::2/128", 2)
    lists = (packed("fcbb::1"),), (packed("fcbb::2"), packed("fcbb::3"))
    route = Route(hops=tuple(Hop(2, encapsulation=Headend(Mode.ENCAP, each)) for each in lists))
    model.state.routes.add((V4, MAIN_TABLE), prefix.parse("198.18.0.0/16"), route)
    model.step()
    assert model.fate("198.18.0.1", link=1) == {1: 0.5, 2: 0.5}
    held = model.sync.installed
    (policy,) = (g for (t, _), each in held.items() if t is tables.POLICIES for g in each.values())
    pushes = [member for member, _ in policy.members if isinstance(member, Push)]
    room = [held[tables.NEXTHOPS, x.nexthop][()].members[0][0].mtu - x.overhead for x in pushes]
    assert room == [1500 - 80] * 2
    model.state.neighbours.put((2, model.hop(2, V6).gateway), None)
    model.step()
    assert model.fate("198.18.0.1") == {"encapsulation": 1}


class Resilient:
    """A group of eight buckets, whose kernel's table has just moved buckets 4 and 5."""

    def __init__(self, model, busy, **timers):
        self.model, self.state = model, model.state
        for n in (1, 2):
            self.state.set_nexthop(n, Nexthop(model.hop(n)))
        group = Nexthop(members=((1, 1), (2, 1)), resilient=True, idle_timer=120, **timers)
        self.state.set_nexthop(9, group)
        self.state.set_buckets(9, EVEN)
        model.add("198.18.0.0/16", nexthop=9)
        model.step()
        self.resilience = Resilience(self.state)
        lanes = (recipe for recipe, _ in model.fib.graph.instances(Adjacency))
        self.resilience.note((each for each in lanes if each.lane in busy), now=0)
        self.state.set_buckets(9, SKEWED)

    def at(self, now):
        self.resilience.rebalance(dict(self.state.buckets), now)
        self.model.step()
        table = self.state.own_buckets[9]
        assert self.model.fate("198.18.0.1") == {n: x / 8 for n, x in Counter(table).items()}
        return table


def test_busy_buckets_stay_until_they_are_idle(model):
    group = Resilient(model, busy=range(8))
    assert (group.at(1), group.at(119), group.at(120)) == (EVEN, EVEN, SKEWED)


def test_idle_buckets_move_in_place_of_busy_ones(model):
    assert Resilient(model, busy={4, 6}).at(1) == (1, 1, 1, 1, 2, 1, 2, 1)


def test_a_trace_has_one_branch_for_each_member(model):
    Resilient(model, busy=()).at(1)
    interfaces = model.sync.installed[tables.INTERFACES, 4]
    (admitted,) = (x for key, x in interfaces.items() if key.ether_type == tables.ETHER_TYPES[V4])
    trace = Trace(model.sync.installed, packed("198.18.0.1"), b"")
    trace.follow(admitted)
    assert sorted(branch.share for branch in trace.branches) == [0.25, 0.75]


def test_the_unbalanced_timer_moves_busy_buckets(model):
    group = Resilient(model, busy=range(8), unbalanced_timer=10)
    assert (group.at(1), group.at(10), group.at(11)) == (EVEN, EVEN, SKEWED)


def test_the_busy_buckets_of_a_lost_member_move_at_once(model):
    Resilient(model, busy=range(8)).at(1)
    model.state.set_nexthop(3, Nexthop(model.hop(3)))
    model.state.set_nexthop(9, Nexthop(members=((1, 1), (3, 1)), resilient=True, idle_timer=120))
    model.state.set_buckets(9, (1, 1, 1, 1, 3, 3, 3, 3))
    model.step()
    assert model.fate("198.18.0.1") == {1: 0.5, 3: 0.5}


def test_a_restart_leaves_busy_buckets_where_they_are(model):
    Resilient(model, busy=range(8)).at(1)
    held = model.sync.installed
    model.state.own_buckets.put(9, SKEWED)
    model.state.mark_all_changed()
    draft = Translator(model.state, model.config)
    draft.update()
    entries = asyncio.run(adoption.retranslate(draft, held)).entries()
    assert {section: each for section, each in entries.items() if each} == held
