import random
import subprocess
import sys

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import (
    MAIN_TABLE,
    Family,
    Hop,
    LinkSettings,
    Neighbour,
    Nexthop,
    Reachability,
    Route,
    RouteType,
    Rule,
    RuleAction,
)
from fibmirror.pipeline import tables
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.translate import counts

V4, V6 = Family
FAILED = Neighbour(b"", Reachability.FAILED)


def with_group(model, routes):
    for n in (1, 2, 3):
        model.state.set_nexthop(n, Nexthop(model.hop(n)))
    model.state.set_nexthop(10, Nexthop(members=((1, 1), (2, 3))))
    for n in range(routes):
        model.add(f"198.18.{n >> 8}.{n & 255}/32", nexthop=10)
    model.step()


@pytest.mark.parametrize("routes", [1, 3000])
def test_changing_a_group_a_hop_or_a_neighbour_takes_few_writes(model, routes):
    with_group(model, routes)
    assert model.fate("198.18.0.0") == {1: 0.25, 2: 0.75}
    model.state.set_nexthop(10, Nexthop(members=((1, 1), (2, 1))))
    assert (model.step(), model.fate("198.18.0.0")) == (1, {1: 0.5, 2: 0.5})
    model.state.set_nexthop(2, Nexthop(model.hop(3)))
    # The group, and the adjacency and the way out that one link gains and the other loses.
    assert (model.step(), model.fate("198.18.0.0")) == (5, {1: 0.5, 3: 0.5})
    model.state.neighbours.put((3, model.hop(3).gateway), Neighbour(bytes([2] * 6)))
    assert model.step() == 2


def test_a_failed_neighbour_gives_its_share_to_the_next_good_hop(model):
    with_group(model, 1)
    model.state.set_nexthop(10, Nexthop(members=((1, 1), (2, 1), (3, 2))))
    model.state.neighbours.put((2, model.hop(2).gateway), FAILED)
    model.step()
    assert model.fate("198.18.0.0") == {1: 0.25, 3: 0.75}


def test_route_is_withdrawn_when_its_last_nexthop_goes(model):
    with_group(model, 1)
    for link, fate in ((1, {2: 1}), (2, {"no_route": 1})):
        model.change_link(link, carrier=False)
        model.change_link(link, carrier=True)
        model.step()
        assert model.fate("198.18.0.0") == fate


def test_a_group_with_a_hop_that_is_not_a_port_is_punted_whole(model):
    model.state.ports.put(2, None)
    model.add("198.18.0.0/16", 1, 2)
    model.add("198.19.0.0/16", 1)
    model.step()
    assert model.fate("198.18.0.1") == {"foreign_link": 1}
    counted = counts.take(model.fib.graph)
    assert (counted.offloaded, counted.punted) == (1, {Reason.FOREIGN_LINK: 1})


def test_a_source_route_hides_the_plain_route_and_backs_off_to_a_shorter_one(model):
    model.add("2001:db8:1::/48", 1, source="2001:db8:a::/48")
    model.add("2001:db8:1::/48", 2)
    model.step()
    assert model.fate("2001:db8:1::1", "2001:db8:a::1") == {1: 1}
    assert model.fate("2001:db8:1::1", "2001:db8:b::1") == {"no_route": 1}
    shorter = model.add("2001:db8::/32", 3)
    model.step()
    assert model.fate("2001:db8:1::1", "2001:db8:b::1") == {3: 1}
    model.state.routes.remove(*shorter)
    model.step()
    assert model.fate("2001:db8:1::1", "2001:db8:b::1") == {"no_route": 1}


def test_an_fwmark_rule_punts_only_what_it_could_affect(model):
    model.add("0.0.0.0/0", 1)
    model.add("0.0.0.0/0", 2, table=7)
    marked = Rule(5, table=7, unsupported="fwmark", destination=prefix.parse("198.18.0.0/16"))
    model.set_rules(V4, marked)
    model.step()
    assert model.fate("198.18.0.1") == {"unsupported_rule": 1}
    assert model.fate("198.19.0.1") == {1: 1}
    (warning,) = model.fib.graph.warnings
    assert "IPv4 rule 5 uses fwmark" in warning


def random_change(model, rng, added):
    state, family = model.state, rng.choice(list(Family))
    link, table = rng.randint(1, 4), rng.choice([MAIN_TABLE, MAIN_TABLE, 7, 8])
    base = prefix.parse("10.1.2.3" if family is V4 else "2001:db8::1")[:-1]

    def some_prefix():
        return prefix.make(base, rng.choice([0, 8, 16, 24]))

    match rng.randrange(12):
        case 0 | 1 | 2 | 3:
            number = rng.choice([0, 0, *state.nexthops])
            hops = [
                model.hop(n, family) for n in sorted(rng.sample(range(1, 5), rng.randint(1, 2)))
            ]
            route = Route(
                type=rng.choice([RouteType.UNICAST] * 9 + list(RouteType)),
                hops=() if number else rng.choice([tuple(hops), (Hop(link),)]),
                nexthop=number,
                metric=rng.randrange(3),
                source=some_prefix() if family is V6 and rng.random() < 0.3 else b"",
            )
            added.append(((family, table), some_prefix(), route))
            state.routes.add(*added[-1])
        case 4 | 5 if added:
            state.routes.remove(*added.pop(rng.randrange(len(added))))
        case 6:
            model.change_link(link, up=rng.random() < 0.9, carrier=rng.random() < 0.7)
        case 7:
            entry = rng.choice([None, FAILED, Neighbour(rng.randbytes(6))])
            state.neighbours.put((link, model.hop(link, family).gateway), entry)
        case 8:
            state.set_nexthop(link, Nexthop(model.hop(rng.randint(1, 4), V6)))
            members = tuple((n, rng.randint(1, 3)) for n in range(1, 5) if n in state.nexthops)
            state.set_nexthop(10, Nexthop(members=members))
        case 9:
            state.remove_nexthops({link})
        case 10:
            settings = LinkSettings(ignore_linkdown=rng.random() < 0.5, rp_filter=rng.randrange(3))
            state.set_link_settings(link, family, settings)
        case 11:
            rules = [
                Rule(
                    priority,
                    action=rng.choice([RuleAction.LOOKUP] * 4 + [RuleAction.BLACKHOLE]),
                    table=rng.choice([MAIN_TABLE, 7, 8]),
                    iif=rng.choice(["", "e1"]),
                    source=some_prefix(),
                    suppress_length=rng.choice([-1, -1, 0, 8]),
                )
                for priority in range(1, rng.randint(1, 4))
            ]
            model.set_rules(family, *rules)


@pytest.mark.parametrize("seed", range(8))
def test_incremental_changes_end_where_a_fresh_translation_does(model, seed):
    model.compresses = seed % 4 == 3
    model.sync = Synchronizer(model.device, compress=model.compresses)
    rng, added = random.Random(seed), []
    for _ in range(150):
        for _ in range(rng.randint(1, 5)):
            random_change(model, rng, added)
            if rng.random() < 0.3:
                model.step(limit=1)
        model.step()
        model.check_against_a_fresh_translation()


def test_a_table_that_falls_through_to_main_holds_no_copy_of_it(model):
    for n in range(100):
        model.add(f"198.18.{n}.0/24", 1)
    model.add("198.18.5.0/25", 2, table=7)
    model.set_rules(V4, Rule(5, table=7))
    model.step()
    assert (model.fate("198.18.5.1"), model.fate("198.18.5.129")) == ({2: 1}, {1: 1})
    assert model.sync.used[tables.OTHER_ROUTES[V4]] == 1


def test_the_translation_imports_neither_netlink_nor_a_target():
    script = "import sys, fibmirror.translate.translator; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fibmirror.translate.routes" in modules
    assert not [
        name for name in modules if name.startswith(("fibmirror.netlink", "fibmirror.targ"))
    ]
