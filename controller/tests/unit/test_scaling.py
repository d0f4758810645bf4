"""The translation's work grows no faster than what it translates. Work is counted, not timed."""

import random
import sys

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.ports import Port
from fibmirror.kernel.srv6 import Headend, Mode
from fibmirror.kernel.values import (
    MAIN_TABLE,
    Address,
    Family,
    Hop,
    Link,
    LinkSettings,
    Neighbour,
    Nexthop,
    Route,
    Rule,
    RuleAction,
    TunnelSettings,
)
from fibmirror.translate import policy, sources

V4, V6 = Family
MAIN = V6, MAIN_TABLE


def work(job):
    """The lines of Python that a job runs."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    policy.compile_steps.cache_clear()
    before = sys.gettrace()
    sys.settrace(count)
    try:
        job()
    finally:
        sys.settrace(before)
    return lines


def add_links(model, count):
    for n in range(10, 10 + count):
        model.state.set_link(Link(n, f"p{n}", bytes([2, 0, 0, 1, n >> 8, n & 255])))
        model.state.ports.put(n, Port(n))
        for family in Family:
            model.state.set_link_settings(n, family, LinkSettings())
    return range(10, 10 + count)


def source_routes(model, size):
    for n in range(size):
        model.add(f"2001:db8:{n:x}::/48", 1, source="fd00::/16")
    for n in range(size // 10):
        model.add("::/0", 2, source=f"fd01:0:{n:x}::/48")


def one_more_source_route(model, size):
    source_routes(model, size)
    model.fib.update()
    model.add("::/0", 2, source="fd02::/48")


def nested_rules(model, size):
    drop = {"action": RuleAction.BLACKHOLE, "invert": True, "protocol": 17}
    model.set_rules(V4, *(Rule(n, destination_ports=(n, 60000), **drop) for n in range(1, size)))


def rules_and_links(model, size):
    add_links(model, size)
    for n in range(1, size):
        model.add("0.0.0.0/0", 1, table=1000 + n)
    model.set_rules(V4, *(Rule(n, table=1000 + n) for n in range(1, size)))


def a_table_for_each_link(model, size):
    links = add_links(model, size)
    for n in links:
        model.add("0.0.0.0/0", 1, table=1000 + n)
    model.set_rules(V4, *(Rule(n, iif=f"p{n}", table=1000 + n) for n in links))


def one_address_on_each_link(model, size):
    for n in add_links(model, size):
        model.state.addresses.put((n, V4), frozenset({Address(bytes([192, 0, 2, 1]), 32)}))


def a_warning_for_each_link(model, size):
    links = add_links(model, size)
    model.set_rules(V4, *(Rule(n, iif=f"p{n}", table=254, unsupported="fwmark") for n in links))
    model.add("0.0.0.0/0", 1)


def routes_without_a_gateway(model, size):
    for n in range(size):
        destination = prefix.parse(f"198.18.{n >> 8}.{n & 255}/32")
        model.state.routes.add((V4, MAIN_TABLE), destination, Route(hops=(Hop(2),)))


@pytest.mark.parametrize(
    ("load", "size"),
    [
        (one_more_source_route, 1000),
        (nested_rules, 1000),
        (rules_and_links, 300),
        (a_table_for_each_link, 300),
        (one_address_on_each_link, 300),
        (a_warning_for_each_link, 1000),
        (routes_without_a_gateway, 1000),
    ],
)
def test_ten_times_the_size_is_about_ten_times_the_work(model, load, size):
    small = type(model)()
    load(small, size // 10)
    load(model, size)
    assert work(model.fib.update) < 13 * work(small.fib.update)


def groups_lose_a_member(model, size):
    for link in (1, 2, 3):
        model.state.set_nexthop(link, Nexthop(model.hop(link)))
    for n in range(100, 100 + size):
        model.state.set_nexthop(n, Nexthop(members=((1, 1), (2, 1), (3, 1))))
        model.add(f"198.18.{n >> 8}.{n & 255}/32", nexthop=n)
    model.fib.update()
    model.state.neighbours.put((1, model.hop(1).gateway), Neighbour(b""))


def policies_lose_their_underlay(model, size):
    model.state.tunnel_settings.put(V6, TunnelSettings(source=prefix.parse("fc00::1")[:-1]))
    underlay = model.add("2001:db8::/32", 2)
    headend = Headend(Mode.ENCAP, (prefix.parse("2001:db8::1")[:-1],))
    for n in range(size):
        model.state.set_nexthop(1 + n, Nexthop(Hop(2, encapsulation=headend)))
        model.add(f"198.18.{n >> 8}.{n & 255}/32", nexthop=1 + n)
    model.fib.update()
    model.state.routes.remove(*underlay)


@pytest.mark.parametrize("change", [groups_lose_a_member, policies_lose_their_underlay])
def test_no_step_of_an_update_grows_with_the_recipes_that_it_rebuilds(model, change):
    def longest_step(each, size):
        change(each, size)
        steps, done, lengths = each.fib.update_in_steps(300), [], []
        while not done:
            lengths.append(work(lambda: next(steps, True) and done.append(True)))
        assert not each.state.is_being_translated
        return max(lengths)

    assert longest_step(model, 600) < 2 * longest_step(type(model)(), 100)


def test_rules_nested_too_deep_are_punted_with_a_warning(model):
    model.add("0.0.0.0/0", 1)
    nested_rules(model, 2000)
    model.step()
    assert model.fate("198.18.0.1") == {"table_full": 1}
    assert any("IPv4 rules need over" in each for each in model.fib.graph.warnings)


def test_rules_that_test_ports_share_their_punts_of_extension_headers(model):
    model.add("::/0", 1)
    drop = {"action": RuleAction.BLACKHOLE, "protocol": 17}
    model.set_rules(V6, *(Rule(n, destination_ports=(n, n), **drop) for n in range(1, 200)))
    model.step()
    assert model.fate("2001:db8::1") == {1: 1}


def test_only_what_falls_back_to_too_many_source_routes_is_punted(model):
    source_routes(model, 300)
    model.add("::/0", 3)
    model.step()
    assert model.fate("2001:db8:1::1", "fd00::1") == {1: 1}
    assert model.fate("2001:db8:1::1", "fd01:0:1::1") == {"unsupported_route": 1}
    assert model.fate("2001:db8:1::1", "fd01:1::1") == {3: 1}
    assert model.fate("2001:db9::1", "fd01:0:1::1") == {2: 1}
    (warning,) = model.fib.graph.warnings
    assert warning.startswith("::/0 in table 254 has too many source routes")
    for n in range(20, 300):
        model.state.routes.put(MAIN, prefix.parse(f"2001:db8:{n:x}::/48"), ())
    model.step()
    assert model.fate("2001:db8:1::1", "fd01:0:1::1") == {2: 1}
    assert not model.fib.graph.warnings


def test_summarised_source_routes_are_right_or_punted(model, monkeypatch):
    monkeypatch.setattr(sources, "_COPIES", 16)
    monkeypatch.setattr(sources, "_ALWAYS_COPIED", 2)
    rng, held, punts = random.Random(1), {}, 0

    def some_prefix(lengths):
        return prefix.make(bytes([0x20, rng.randrange(256)]) + bytes(14), rng.choice(lengths))

    def linux(destination, source):
        """fib6_lookup: the longest destination that has a fitting source, and then the longest."""
        hosts = prefix.parse(destination), prefix.parse(source)
        fitting = [key for key in held if all(map(prefix.covers, key, hosts))]
        best = max(fitting, key=lambda key: (key[0][-1], key[1][-1]), default=None)
        return {held[best].hops[0].link if best else "no_route": 1}

    for _ in range(150):
        if held and rng.random() < 0.35:
            key = rng.choice(list(held))
            model.state.routes.remove(MAIN, key[0], held.pop(key))
        elif (key := (some_prefix([0, 0, 9, 10, 11]), some_prefix([10, 12, 14]))) not in held:
            held[key] = Route(hops=(model.hop(rng.randint(1, 3), V6),), source=key[1])
            model.state.routes.add(MAIN, key[0], held[key])
        model.step()
        for _ in range(10):
            packet = [f"20{rng.randrange(256):02x}::1" for _ in range(2)]
            fate = model.fate(*packet)
            punts += "unsupported_route" in fate
            assert fate in (linux(*packet), {"unsupported_route": 1})
        if rng.random() < 0.2:
            model.check_against_a_fresh_translation()
    assert 0 < punts < 1000
