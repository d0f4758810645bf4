"""A change to very many entries is written in portions, and no packet goes astray meanwhile."""

import asyncio
import random

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import UNSURE, AddressSide, Classifier, Rows, SetTables, Zones
from fibmirror.kernel.moving_routes import MovingRoutes
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.srv6 import Behaviour, LocalSid
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import MAIN_TABLE, Family, Hop, LinkSettings, Nexthop, Route
from fibmirror.mirror import audit
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import InSets, Stop
from fibmirror.pipeline.firewall_tables import SETS
from fibmirror.pipeline.reasons import Reason
from fibmirror.process import pacing
from fibmirror.process.pacing import portions
from fibmirror.sync.ordering.device_state import DeviceState
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import EntryDifference

V4, V6 = Family
MAIN, ROUTES = (V4, MAIN_TABLE), tables.MAIN_ROUTES[V4]


def host(n):
    return f"198.18.{n >> 8}.{n & 255}"


def settle(model, limit):
    model.step(limit)
    while model.fib.behind:
        model.step(limit)


@pytest.mark.parametrize("most_listed", [0, 1000])
def test_prefixes_that_all_get_another_action_wait_in_the_backlog(model, monkeypatch, most_listed):
    monkeypatch.setattr("fibmirror.translate.routes._REVALUED_AT_ONCE", 10)
    monkeypatch.setattr("fibmirror.translate.routes._MOST_LISTED", most_listed)
    model.state.set_link_settings(1, V4, LinkSettings(ignore_linkdown=True))
    model.add("0.0.0.0/0", 2)
    for n in range(100):
        model.add(f"{host(n)}/32", 1)
    model.step()

    def fates():
        return {way for n in range(100) for way in model.fate(host(n))}

    for carrier, before, after in ((False, "link_down", 2), (True, 2, 1)):
        model.change_link(1, carrier=carrier)
        while model.step(20) < 30 and model.fib.behind:
            assert fates() <= {before, after}
            assert model.fib.objects_behind
        assert (model.fib.behind, model.fib.objects_behind, fates()) == (False, False, {after})
        model.check_against_a_fresh_translation()


@pytest.mark.parametrize("seed", range(3))
def test_actions_may_change_again_while_their_prefixes_wait(model, monkeypatch, seed):
    monkeypatch.setattr("fibmirror.translate.routes._REVALUED_AT_ONCE", 2)
    monkeypatch.setattr("fibmirror.translate.routes._MOST_LISTED", 8)
    rng = random.Random(seed)
    for link in (1, 2, 3):
        model.state.set_link_settings(link, V4, LinkSettings(ignore_linkdown=True))
    for _ in range(150):
        model.change_link(rng.randint(1, 3), carrier=rng.random() < 0.6)
        links, first = rng.sample((1, 2, 3), rng.randrange(4)), rng.randrange(20)
        for n in range(first, first + rng.randrange(6)):
            model.state.routes.put(MAIN, prefix.parse(host(n)), ())
            for metric, link in enumerate(links):
                model.add(host(n), link, metric=metric)
        model.step(rng.randrange(5))
        installed = model.sync.installed
        for routes in (each for (table, _), each in installed.items() if table is ROUTES):
            assert all((tables.NEXTHOPS, each.nexthop) in installed for each in routes.values())
        if rng.random() < 0.2:
            settle(model, 4)
            model.check_against_a_fresh_translation()


SETS_OF_ROUTES = [RouteSet.of((Route(metric=n),)) for n in range(4)]


def test_a_route_that_returns_during_a_sweep_does_not_end_it_at_once():
    both, backup, *_ = SETS_OF_ROUTES
    keys = [prefix.parse(host(n)) for n in range(100)]
    moving = MovingRoutes(PrefixMap(dict.fromkeys(keys, both)))
    moving.move({both: backup}, [keys])
    moving[keys[0]] = both
    assert moving.stored.get_all(keys[1:]) == [both] * 99
    assert moving.get_all(keys) == [both] + [backup] * 99


@pytest.mark.parametrize("seed", range(20))
def test_moving_routes_read_as_a_dictionary_does_whatever_returns(seed):
    rng, keys = random.Random(seed), [prefix.parse(host(n)) for n in range(12)]
    wanted = {key: rng.choice(SETS_OF_ROUTES) for key in keys}
    moving = MovingRoutes(PrefixMap(wanted))
    for _ in range(200):
        old, new = rng.sample(SETS_OF_ROUTES, 2)
        match rng.randrange(3):
            case 0:
                users = [key for key in keys if wanted[key] is old]
                moving.move({old: new}, [users])
                wanted |= dict.fromkeys(users, new)
            case 1:
                key = rng.choice(keys)
                moving[key] = wanted[key] = new
            case _ if moving.sweep(rng.randrange(12)):
                assert dict(moving.stored) == wanted
        assert dict(moving) == next(moving.pieces()) == wanted
    assert any(moving.sweep(10_000) for _ in range(2))
    assert dict(moving.stored) == wanted


def fill_a_table_of_400(model, monkeypatch, count):
    """The table counts as large, and takes several steps to prepare."""
    monkeypatch.setattr("fibmirror.sync.capacity.planner._LARGE", 100)
    monkeypatch.setattr("fibmirror.sync.capacity.covers._AT_ONCE", 50)
    model.device.capacities[ROUTES] = 400
    routes = [model.add(host(n), 1 + n % 2) for n in range(count)]
    model.step()
    return routes


def test_a_table_is_made_ready_between_rounds_before_it_overflows(model, monkeypatch):
    routes = fill_a_table_of_400(model, monkeypatch, 370)
    assert not model.sync.prepare()
    for n in range(370, 390):
        model.add(host(n), 1)
    model.step()
    assert model.sync.prepare() and model.sync.prepare()
    model.state.routes.remove(*routes[0])
    model.step()
    assert sum(iter(model.sync.prepare, False)) >= 8
    assert model.sync.planner.is_full(ROUTES) and not model.sync.planner.warnings()
    assert model.step() == 0

    for n in range(390, 450):
        model.add(host(n), 1)
    model.step()
    assert model.sync.installed == model.sync.fitted(model.fib.entries())
    assert 50 <= model.sync.planner.left_out(ROUTES) < 60
    assert model.fate(host(0)) in ({"no_route": 1}, {"table_full": 1})


def test_changes_that_keep_undoing_the_preparation_do_not_keep_routes_waiting(model, monkeypatch):
    routes = fill_a_table_of_400(model, monkeypatch, 395)
    for route in routes[:2]:
        assert model.sync.prepare() and model.sync.prepare()
        model.state.routes.remove(*route)
        model.step()
    assert sum(iter(model.sync.prepare, False)) == 1
    assert model.sync.planner.is_full(ROUTES)


@pytest.mark.parametrize("punting", [True, False])
def test_a_large_set_comes_in_portions_only_behind_interfaces_that_punt(model, punting):
    firewall, key = model.state.firewall, (V4, next(iter(AddressSide)))
    zones = {4: Zones(1, 1, False), 3: Zones(None, 1, False)}
    firewall.classifiers.put(V4, Classifier(Rows((), 0), zones))
    model.add("0.0.0.0/0", 1)
    model.step()
    before = dict(model.sync.installed[tables.INTERFACES, 4])
    firewall.sets.update({key: {prefix.parse(host(n)): 1 for n in range(2500)}}, punting=punting)
    rounds = 1
    while model.step(300) and model.fib.behind:
        rounds += 1
        meanwhile = model.sync.installed[tables.INTERFACES, 4]
        assert set(meanwhile.values()) - set(before.values()) == {Stop(Reason.SYNCING)}
        assert model.fate("203.0.113.1", "192.0.2.1", link=3) == {1: 1}
    assert (rounds, len(model.sync.installed[SETS[key], 0])) == (3 if punting else 1, 2500)
    assert model.sync.installed[tables.INTERFACES, 4] == before


def test_elements_that_time_out_together_go_in_portions_and_a_commit_overtakes_them(model):
    firewall, key = model.state.firewall, (V4, next(iter(AddressSide)))
    firewall.classifiers.put(V4, Classifier(Rows((), 0), {4: Zones(1, 1, False)}))
    listed = [prefix.parse(host(n)) for n in range(3500)]
    firewall.sets.update({key: dict.fromkeys(listed, 1)}, punting=False)
    model.step()
    installed = model.sync.installed
    before = dict(installed[tables.INTERFACES, 4])
    firewall.sets.age({key: dict.fromkeys(listed, UNSURE)})
    firewall.sets.age({key: dict.fromkeys(listed, 0)})
    assert model.step(300) == 1000
    firewall.sets.update({key: {listed[0]: 2}}, punting=False)
    while model.fib.behind:
        assert model.step(300) <= 1000
        assert installed[SETS[key], 0][listed[0]] == InSets(2)
        assert installed[tables.INTERFACES, 4] == before
    assert list(installed[SETS[key], 0]) == listed[:1]


def test_deferred_routes_become_pending_in_steps_that_keep_the_goal():
    section, routed = (tables.OTHER_ROUTES[V4], 1), Stop(Reason.BLACKHOLE)
    listed = [prefix.parse(host(n)) for n in range(8000)]
    state = DeviceState({section: dict.fromkeys(listed, routed)})
    for some in portions(listed[1:], 300):
        state.defer(section, dict.fromkeys(some))
    steps = 0
    for _ in state.resume():
        steps += 1
        assert dict(state.goal(section)) == {listed[0]: routed}
    assert steps >= 8 and not state.deferred
    assert dict(state.pending[section]) == dict.fromkeys(listed[1:])


def test_a_nexthop_leaves_many_groups_in_steps_and_all_of_them_in_the_last():
    state, groups = KernelState(), range(100, 2100)
    for number in (1, 2):
        state.set_nexthop(number, Nexthop(Hop(number)))
    for number in groups:
        state.set_nexthop(number, Nexthop(members=((1, 1), (2, 1))))
    state.set_nexthop(3, Nexthop(members=((1, 1),)))
    before, state.postpones_removals = dict(state.nexthops), True
    state.changed.clear()
    state.remove_nexthops({1})
    assert [state.nexthops == before for _ in state.removal] == [True] * 8
    assert state.nexthops == {2: before[2]} | dict.fromkeys(groups, Nexthop(members=((2, 1),)))
    assert state.changed == {("nexthops", number) for number in (1, 3, *groups)}
    assert state.removal is None


def test_an_audit_sorts_out_many_differences_in_short_steps():
    section, asked = (tables.NEXTHOPS, 0), []
    differences = [EntryDifference(section, n, "this", "that") for n in range(10_000)]
    steps = audit._left_alone(differences, lambda _, key: asked.append(key) or key % 4000 == 0)
    next(steps)
    assert 0 < len(asked) <= 1000
    assert sorted(pacing.at_once(steps)) == [(section, 0), (section, 4000), (section, 8000)]


def test_an_adoption_writes_many_differences_in_short_batches_and_a_safe_order(model, monkeypatch):
    monkeypatch.setattr("fibmirror.kernel.prefix_map.SHARD", 20)
    monkeypatch.setattr("fibmirror.sync.synchronizer.LARGEST_WRITE", 10)
    rng, probes = random.Random(0), [host(n) for n in range(0, 1024, 13)]

    def shuffle_routes():
        for each in list(model.state.routes.table(MAIN)):
            model.state.routes.put(MAIN, each, ())
        for link in (1, 2, 3):
            model.add(f"203.0.113.{link}", link)
        packed = (prefix.parse(host(rng.randrange(1024)))[:-1] for _ in range(100))
        for each in sorted({prefix.make(address, rng.randint(22, 29)) for address in packed}):
            model.add(prefix.show(each), rng.randint(1, 3))
        model.step()
        return [model.fate(each) for each in probes]

    def check():
        for each, *allowed in zip(probes, old, new, strict=True):
            assert model.fate(each) in allowed

    old = shuffle_routes()
    held = {at: dict(each) for at, each in model.sync.installed.items()}
    new = shuffle_routes()
    model.sync = Synchronizer(model.device)
    model.sync.adopt(held, model.fib.entries())
    model.device.batches, model.device.after_write = [], check
    asyncio.run(model.sync.apply({}))
    assert [model.fate(each) for each in probes] == new != old
    assert max(len(each) for batch in model.device.batches for each in batch.values()) == 10


def test_a_table_is_sorted_in_steps_for_its_first_sid(model, monkeypatch):
    monkeypatch.setattr("fibmirror.kernel.table._SORTED_AT_ONCE", 10)
    for n in range(200):
        model.add(f"2001:db8:{n:x}::/48", 1)
    model.step()
    sid = Route(hops=(Hop(2, encapsulation=LocalSid(Behaviour.END)),))
    model.state.routes.add((V6, MAIN_TABLE), prefix.parse("2001:db8::/44"), sid)
    assert sum(1 for _ in model.fib.update_in_steps(300)) >= 20


def test_set_changes_that_end_with_a_portion_may_be_emptied_afterwards():
    sets, key = SetTables(), (V4, AddressSide.SOURCE)
    changes = {prefix.parse(host(n)): 1 for n in range(20)}
    sets.update({key: changes}, punting=True)
    assert [len(sets.take(10)[key]) for _ in range(2)] == [10, 10]
    changes.clear()
    assert sets.take(10) == {}
