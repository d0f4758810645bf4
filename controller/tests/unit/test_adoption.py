"""A new controller must find the ids of the old one in the entries that it left."""

import asyncio
import dataclasses
import random

import pytest

from fibmirror.kernel.values import (
    MAIN_TABLE,
    Family,
    LinkSettings,
    Neighbour,
    Nexthop,
    Route,
    Rule,
)
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Layer, Pool
from fibmirror.sync import adoption
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.translate.ids import Ids
from fibmirror.translate.translator import Translator

LINKS = (1,), (2,), (3,), (1, 2), (2, 3), (1, 2, 3)


@pytest.fixture
def old(model):
    """A model whose ids no fresh translation would come to."""
    ids = Ids.inherit({}, {pool: {1000} for pool in Pool})
    for free in ids._free.values():
        random.Random(0).shuffle(free)
    model.fib = Translator(model.state, model.config, ids)
    model.state.set_nexthop(7, Nexthop(model.hop(1)))
    model.state.set_nexthop(8, Nexthop(model.hop(2)))
    model.routes = [model.add(f"198.18.{n}.0/24", *LINKS[n % 6]) for n in range(30)]
    model.by_object = [model.add(f"198.19.{n}.0/24", nexthop=7 + n % 2) for n in range(30)]
    for table in (10, 11, 12):
        model.add("0.0.0.0/0", table - 9, table=table)
    model.add("2001:db8::/32", 1, source="2001:db8:1::/48")
    model.add("2001:db8::/32", 2, source="2001:db8:2::/48")
    rules = Rule(1, table=10, protocol=6), Rule(2, table=11, iif="e2", protocol=17)
    model.set_rules(Family.IPV4, *rules)
    return model


def restart(model, held=None, config=None):
    """Returns the entries that the new controller writes."""
    held = {at: dict(each) for at, each in (held or model.sync.installed).items()}
    model.state.mark_all_changed()
    draft = Translator(model.state, config or model.config)
    draft.update()
    model.fib = asyncio.run(adoption.retranslate(draft, held, compress=model.compresses))
    model.sync = Synchronizer(model.device, compress=model.compresses)
    model.sync.adopt(held, model.fib.entries())
    model.device.batches.clear()
    model.step()
    model.fib.graph.ids.end_inheritance()
    model.check_against_a_fresh_translation()
    batches = model.device.batches
    return [(at[0], key) for batch in batches for at, entries in batch.items() for key in entries]


def test_nothing_is_written_if_nothing_changed(old):
    old.step()
    assert restart(old) == []


def test_the_hash_seed_is_kept_so_that_no_flow_moves(old):
    old.step()
    assert restart(old, config=dataclasses.replace(old.config, hash_seed=99)) == []


def test_a_fill_that_was_cut_short_anywhere_is_only_completed(old):
    old.step()
    writes = [
        (at, key, action)
        for batch in old.device.batches
        for at, entries in batch.items()
        for key, action in entries.items()
    ]
    for done in range(1, len(writes), 5):
        held = {}
        for at, key, action in writes[:done]:
            held.setdefault(at, {})[key] = action
        written = restart(old, held)
        routes = [each for each in written if each[0].layer is Layer.ROUTE]
        assert len(routes) == sum(at[0].layer is Layer.ROUTE for at, _, _ in writes[done:]), done


def test_a_replaced_nexthop_keeps_its_id_although_one_of_its_routes_went(old):
    old.step()
    old.state.set_nexthop(7, Nexthop(old.hop(3)))
    old.state.routes.remove(*old.by_object[0])
    gone = tables.MAIN_ROUTES[Family.IPV4], old.by_object[0][1]
    assert set(restart(old)) == {gone, (tables.NEXTHOPS, ())}
    assert old.fate("198.19.2.1") == {3: 1}


def test_a_neighbour_with_a_new_mac_costs_one_write_alone_and_one_for_its_groups(old):
    old.step()
    old.state.neighbours.put((2, old.hop(2).gateway), Neighbour(bytes([2, 0, 0, 0, 9, 9])))
    assert restart(old) == [(tables.ADJACENCIES, ())] * 2


def test_tables_are_not_mistaken_for_each_other_when_a_rule_moves_between_them(old):
    old.step()
    old.set_rules(Family.IPV4, Rule(1, table=12, protocol=6))
    assert not [each for each in restart(old) if each[0].layer is Layer.ROUTE]


@pytest.mark.parametrize("seed", range(20))
def test_an_unchanged_route_is_neither_written_nor_misled_while_others_are(old, seed):
    old.step()
    chance = random.Random(seed)
    changed = chance.sample(range(30), chance.randrange(25))
    for n in changed:
        old.state.routes.remove(*old.routes[n])
        if chance.random() < 0.7:
            old.add(f"198.18.{n}.0/24", *chance.choice((*LINKS, (1, 3))))
    fates = {n: old.fate(f"198.18.{n}.1") for n in range(30) if n not in changed}

    def check():
        assert {n: old.fate(f"198.18.{n}.1") for n in fates} == fates

    old.device.after_write = check
    written = {key for _, key in restart(old)}
    check()
    assert written.isdisjoint(old.routes[n][1] for n in fates)


def test_an_id_that_the_device_still_uses_is_not_given_to_something_new():
    ids = Ids.inherit({Pool.NEXTHOP: {"kept": 2}}, {Pool.NEXTHOP: {1, 2, 3}})
    assert [ids.take(Pool.NEXTHOP, key) for key in ("new", "kept")] == [4, 2]


def test_an_id_that_was_given_another_path_is_found_again(old):
    for link in (1, 2, 3):
        old.state.set_link_settings(link, Family.IPV4, LinkSettings(ignore_linkdown=True))
        hop = dataclasses.replace(old.hop(link), gateway=bytes([10, 0, link, 9]))
        route = Route(hops=(hop,), metric=link)
        old.state.routes.add((Family.IPV4, MAIN_TABLE), place := bytes([192, 0, 2, 0, 24]), route)
    old.step()
    section = old.fib.tables[Family.IPV4, MAIN_TABLE].section
    before = old.sync.installed[section][place]
    for link in (1, 2):
        old.change_link(link, carrier=False)
    old.step()
    assert restart(old) == []
    assert old.sync.installed[section][place] == before


@pytest.fixture
def mergeable(old):
    for n in range(600):
        old.add(f"10.{64 + n // 256}.{n % 256}.0/24", nexthop=8 if n % 7 == 3 else 7)
    old.step()
    return old


def test_compression_is_turned_on_and_off_by_writing_only_routes_and_no_packet_notices(mergeable):
    model = mergeable
    probes = [f"10.{64 + n // 256}.{n % 256}.1" for n in range(0, 620, 13)]
    fates, plain = list(map(model.fate, probes)), model.sync.used.total()

    def check():
        assert list(map(model.fate, probes)) == fates

    model.device.after_write = check
    for model.compresses in (True, False):
        assert {table for table, _ in restart(model)} == {tables.MAIN_ROUTES[Family.IPV4]}
        check()
        assert (model.sync.used.total() < plain - 400) == model.compresses
        assert restart(model) == []


def test_a_compressed_table_keeps_the_id_of_a_nexthop_that_was_replaced_meanwhile(mergeable):
    mergeable.compresses = True
    restart(mergeable)
    mergeable.state.set_nexthop(7, Nexthop(mergeable.hop(3)))
    assert restart(mergeable) == [(tables.NEXTHOPS, ())]
