"""A pipeline that lacks a feature punts what needs it, and is given no entry for it."""

from fibmirror.kernel import prefix
from fibmirror.kernel.values import MAIN_TABLE, Family, Nexthop, Rule
from fibmirror.pipeline import tables
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import counts

V4, V6 = Family


def test_without_rules_only_the_interfaces_that_need_them_are_punted(model):
    model.without(Feature.RULES)
    model.add("198.18.0.0/16", 1)
    model.add("198.18.0.0/16", 2, table=7)
    model.set_rules(V4, Rule(5, table=7, iif="e4", source=prefix.parse("192.0.2.0/24")))
    model.step()
    assert model.fate("198.18.0.1") == {"unsupported_rule": 1}
    assert model.fate("198.18.0.1", link=3) == {1: 1}
    assert not model.sync.used[tables.RULES[V4]]


def test_without_other_tables_main_decides_only_where_it_comes_first(model):
    model.without(Feature.OTHER_TABLES)
    model.add("198.18.0.0/16", 1)
    model.add("0.0.0.0/0", 2, table=7)
    model.set_rules(V4, Rule(4, table=MAIN_TABLE, iif="e3"), Rule(5, table=7))
    model.step()
    assert model.fate("198.18.0.1") == model.fate("198.19.0.1", link=3) == {"long_chain": 1}
    assert model.fate("198.18.0.1", link=3) == {1: 1}
    assert not model.sync.used[tables.OTHER_ROUTES[V4]]
    assert counts.take(model.fib.graph).punted == {Reason.LONG_CHAIN: 1}


def test_without_source_routes_their_prefix_is_punted(model):
    model.without(Feature.SOURCE_ROUTES)
    model.add("::/0", 1)
    model.add("2001:db8::/32", 2, source="2001:db8:a::/48")
    model.step()
    assert model.fate("2001:db8::1", "2001:db8:a::1") == {"unsupported_route": 1}
    assert model.fate("2001:db9::1", "2001:db8:a::1") == {1: 1}


def test_without_buckets_a_resilient_group_is_punted(model):
    model.without(Feature.RESILIENT_GROUPS)
    for n in (1, 2):
        model.state.set_nexthop(n, Nexthop(model.hop(n)))
    model.state.set_nexthop(10, Nexthop(members=((1, 1), (2, 1)), resilient=True))
    model.state.buckets.put(10, (1, 2))
    model.add("198.18.0.0/16", nexthop=10)
    model.step()
    assert model.fate("198.18.0.1") == {"unsupported_route": 1}
