"""How narrowly the translation punts what a filter could touch, on each kind of pipeline."""

import dataclasses

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.values import Family, Link
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Forward
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.trace import Trace
from fibmirror.translate.bypass import bypassed
from fibmirror.translate.translator import Translator

V4, V6 = Family
ICMP, UDP, FRAGMENT, ICMPV6 = 1, 17, 44, 58
SHAPER = Filter("a shaper", bypassable=False)


def admission(model, family):
    entries = model.sync.installed[tables.INTERFACES, 4].items()
    return next(x for key, x in entries if key.ether_type == tables.ETHER_TYPES[family])


def is_offloaded(model, family, protocol):
    ends = (model.hop(n, family).gateway for n in (1, 4))
    port = 9 if protocol == UDP else 0
    trace = Trace(
        model.sync.installed, *ends, protocol=protocol, source_port=port, destination_port=port
    )
    trace.follow(admission(model, family))
    return isinstance(trace.branches[0].outcome, Forward)


@pytest.mark.parametrize(
    ("lacks", "offloaded"),
    [
        (Feature(0), {(V4, UDP), (V4, ICMP), (V6, UDP), (V6, ICMPV6)}),
        (Feature.INSPECTION, {(V4, UDP), (V6, UDP), (V6, ICMPV6)}),
        (Feature.INSPECTION | Feature.RULES, set()),
    ],
)
def test_reassembly_costs_the_least_that_the_pipeline_can_pick_out(model, lacks, offloaded):
    model.without(lacks)
    model.add("0.0.0.0/0", 1)
    model.add("::/0", 1)
    for family in Family:
        model.state.filters.put((Reach.FRAGMENTS, 0, family), (Filter("reassembly"),))
    model.step()
    packets = (V4, UDP), (V4, ICMP), (V6, UDP), (V6, ICMPV6), (V6, FRAGMENT)
    assert {each for each in packets if is_offloaded(model, *each)} == offloaded
    # A SID would take the place of the rules.
    assert bool(admission(model, V6).view) == (not lacks)
    model.state.filters.become({})
    model.step()
    assert all(is_offloaded(model, *each) for each in packets)


@pytest.mark.parametrize("sees_tunnels", [False, True])
def test_filtered_addresses_punt_srv6_only_if_its_headers_are_filtered_too(model, sees_tunnels):
    model.add("::/0", 1)
    found = Filter("a policy", True, frozenset([prefix.parse("2001:db8::/32")]), sees_tunnels)
    model.state.filters.put((Reach.DESTINATIONS, 0, V6), (found,))
    model.step()
    assert (model.fate("2001:db8::1"), model.fate("2001:db9::1")) == ({"firewall": 1}, {1: 1})
    assert bool(admission(model, V4).view) != sees_tunnels


def test_shaper_on_a_bonds_member_punts_only_the_way_out(model):
    model.state.set_link(Link(9, "member", master=1, master_kind="bond"))
    model.state.filters.put((Reach.EGRESS, 9, V4), (SHAPER,))
    model.add("198.18.0.0/16", 1)
    model.add("198.19.0.0/16", 2)
    model.step()
    assert model.fate("198.18.0.1") == {"firewall": 1}
    assert model.fate("198.19.0.1", link=1) == {2: 1}


def test_only_what_offloaded_packets_really_skip_counts_as_bypassed(model):
    model.state.set_link(Link(9, "no port"))
    for link, found in {1: Filter("on a port"), 2: SHAPER, 9: Filter("elsewhere")}.items():
        model.state.filters.put((Reach.EGRESS, link, V4), (found,))
        model.add(f"198.18.{link}.0/24", link)
    assert bypassed(model.state, model.config) == []
    config = dataclasses.replace(model.config, bypass_netfilter=True)
    assert bypassed(model.state, config) == ["on a port"]
    model.fib = Translator(model.state, config)
    model.step()
    assert (model.fate("198.18.1.1"), model.fate("198.18.2.1")) == ({1: 1}, {"firewall": 1})
    assert sum("bypass on a port" in each for each in model.fib.graph.warnings) == 1
