from dataclasses import replace

import pytest

from fibmirror.kernel.routeset import NLM_F_APPEND, NLM_F_REPLACE, RouteSet, added, removed
from fibmirror.kernel.values import Family, Hop, Route, RouteType

V4, V6 = Family


def via(*links, **fields):
    return Route(hops=tuple(Hop(n, bytes([n] * 16)) for n in links), **fields)


@pytest.mark.parametrize(
    ("flags", "order"), [(0, [3, 1, 2]), (NLM_F_APPEND, [1, 2, 3]), (NLM_F_REPLACE, [3, 2])]
)
def test_ipv4_flags_give_the_position_and_a_replay_changes_nothing(flags, order):
    once = added(V4, (via(1), via(2)), via(3), flags)
    assert once == tuple(via(n) for n in order)
    assert added(V4, once, via(3), flags) == once


def test_replace_with_another_metric_adds_a_route():
    routes = added(V4, (via(1, metric=20),), via(2, metric=10), NLM_F_REPLACE)
    assert routes == (via(2, metric=10), via(1, metric=20))


def test_ipv4_deletion_matches_the_whole_route():
    routes = via(1, protocol=3), via(1, protocol=4)
    assert removed(V4, routes, via(1, protocol=4)) == routes[:1]


def test_ipv6_siblings_come_as_a_set_and_go_one_by_one():
    routes = added(V6, (via(1, protocol=3),), via(1, 2, protocol=4), NLM_F_APPEND)
    assert routes == (via(1, 2, protocol=3),)
    assert removed(V6, routes, via(1)) == (via(2, protocol=3),)
    assert removed(V6, routes, via(1, 2)) == ()
    assert removed(V6, routes, via(1, metric=5)) == routes


def test_ipv6_replace_takes_the_first_route_of_its_own_kind():
    device = Route(hops=(Hop(3),))
    blackhole = replace(device, type=RouteType.BLACKHOLE, hops=(Hop(1),))
    assert added(V6, (via(1, 2), device), blackhole, NLM_F_REPLACE) == (via(1, 2), blackhole)
    assert added(V6, (device, via(1, 2)), via(4), NLM_F_REPLACE) == (device, via(4))
    assert added(V6, (via(1, 2),), blackhole, NLM_F_REPLACE) == (blackhole,)


def test_equal_sets_are_one_object():
    held = RouteSet.of((via(1),))
    assert RouteSet.of((via(1),)) is held
    assert RouteSet.of((via(2),)) is not held
