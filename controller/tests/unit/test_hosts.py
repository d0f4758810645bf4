"""Hosts have no recipes, and must get the very entries that a recipe for each would give them."""

import asyncio
import dataclasses
import random

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.ports import Port
from fibmirror.kernel.values import Family, Hop, LinkSettings, Neighbour, Reachability, Route
from fibmirror.mirror.keepalive import Keepalive
from fibmirror.netlink import neighbours
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import Feature
from fibmirror.sync import adoption, comparison
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.translate.adjacencies import Adjacency, NeighbourEntry
from fibmirror.translate.translator import Translator

ADDRESSES = [prefix.parse(each)[:-1] for each in ("10.0.0.7", "10.0.0.8", "fc00::7", "fe80::7")]


def add_hosts(model, count, reachability=Reachability.CONFIRMED):
    keys = [(2, (0x0B000000 + n).to_bytes(4, "big")) for n in range(count)]
    for n, key in enumerate(keys):
        model.state.neighbours.put(
            key, Neighbour((0x020000010000 + n).to_bytes(6, "big"), reachability)
        )
    return keys


def check_against_recipes(model):
    """Gives every neighbour a node in a fresh translation, whose graph then has all the entries."""
    model.check_against_a_fresh_translation()
    model.state.mark_all_changed()
    fib = Translator(model.state, model.config, model.fib.graph.ids.clone())
    fib.update()
    for key in model.state.neighbours:
        fib.graph.hold(NeighbourEntry(*key))
    kinds = tables.ADJACENCIES, *tables.NEIGHBOURS.values()
    installed, by_recipes = (
        {section: entries for section, entries in each.items() if section[0] in kinds}
        for each in (model.sync.installed, fib.graph.entries())
    )
    assert installed == by_recipes
    assert len(model.fib.graph.ids.given(Pool.ADJACENCY)) == model.sync.used[tables.ADJACENCIES]


@pytest.mark.parametrize("lacking", [Feature(0), Feature.ONE_ARMED])
@pytest.mark.parametrize("seed", range(3))
def test_hosts_get_the_entries_of_recipes_whatever_changes(model, seed, lacking):
    model.without(lacking)
    chance, state = random.Random(seed), model.state
    for _ in range(150):
        link, address = chance.choice((1, 2)), chance.choice(ADDRESSES)
        family = Family.of(address)
        match chance.randrange(8):
            case 0 | 1 | 2:
                macs = bytes([2, 0, 0, 0, 7, chance.randrange(2)]), b""
                new = Neighbour(chance.choices(macs, (4, 1))[0])
                state.neighbours.put((link, address), chance.choice((new, new, None)))
            case 3 | 4:
                routes = chance.choice(((), (Route(hops=(Hop(link, address),)),)))
                state.routes.put((family, 254), prefix.everything(family.size), routes)
            case 5:
                model.change_link(link, carrier=chance.random() < 0.7)
            case 6:
                state.ports.put(link, chance.choice((Port(link), Port(link + 10), None)))
            case 7:
                flags = {x: chance.random() < 0.5 for x in ("shared_media", "sends_redirects")}
                state.set_link_settings(link, Family.IPV4, LinkSettings(**flags))
        if chance.random() < 0.5:
            model.step()
            check_against_recipes(model)


def test_many_hosts_are_written_over_many_rounds_and_take_no_nodes(model):
    model.step()
    nodes = len(model.fib.graph.nodes)
    add_hosts(model, 600)
    for change in ({}, {"carrier": False}):
        model.change_link(2, **change)
        writes = [model.step(300)]
        while model.fib.behind:
            writes.append(model.step(300))
        assert sum(writes) >= 600
        assert max(writes) < 150
        model.check_against_a_fresh_translation()
    assert len(model.fib.graph.nodes) == nodes


def test_a_restart_finds_the_hosts_that_its_draft_left_out(model):
    keys = add_hosts(model, 1000)
    model.add("0.0.0.0/0", 2)
    model.step()
    state = model.state
    state.neighbours.put(keys[0], None)
    state.neighbours.put(keys[1], Neighbour(bytes([2] * 6)))
    # So that the new controller would give out other ids.
    for key in reversed(keys):
        if key in state.neighbours:
            state.neighbours[key] = state.neighbours.pop(key)
    state.mark_all_changed()
    draft = Translator(state, model.config)
    draft.update(2500, draft=True)
    while draft.behind:
        draft.update(2500, draft=True)
    assert len(draft.hosts) < 500

    found = comparison.copied(model.sync.installed)
    model.fib = asyncio.run(adoption.retranslate(draft, found))
    model.sync = Synchronizer(model.device)
    model.sync.adopt(found, model.fib.entries())
    assert model.step() == 3
    model.check_against_a_fresh_translation()


@pytest.mark.parametrize(("in_a_poll", "polls"), [(1000, 1), (40, 3)])
def test_only_a_stale_host_that_traffic_uses_is_probed(model, monkeypatch, in_a_poll, polls):
    keys = add_hosts(model, 100, Reachability.STALE)
    fresh = dataclasses.replace(
        model.state.neighbours[keys[9]], reachability=Reachability.CONFIRMED
    )
    model.step()
    model.state.neighbours.put(keys[9], fresh)
    assert model.step() == 0
    busy = {model.fib.graph.ids.given(Pool.ADJACENCY)[Adjacency(*keys[n])] for n in (0, 9, 99)}

    async def used(among):
        assert len(among) <= in_a_poll
        return busy.intersection(among)

    probed = []
    monkeypatch.setattr(neighbours, "probe", lambda _, *key: probed.append(key))
    model.device.used_adjacencies, model.device.adjacencies_in_a_poll = used, in_a_poll
    keepalive = Keepalive(model.state, model.device)
    for _ in range(polls):
        for step in asyncio.run(keepalive.due(model.fib, model.sync.installed)):
            asyncio.run(step())
    assert sorted(probed) == [keys[0], keys[99]]


def test_a_new_connected_route_never_leads_to_a_host_that_went_before_it(model):
    keys = add_hosts(model, 300)
    model.step()
    for key in keys:
        model.state.neighbours.put(key, None)
    model.state.routes.add((Family.IPV4, 254), prefix.parse("11.0.0.0/8"), Route(hops=(Hop(2),)))
    fates = set()
    model.device.after_write = lambda: fates.update(
        *(model.fate(prefix.show_address(address)) for _, address in keys[::10])
    )
    model.step(300)
    while model.fib.behind:
        model.step(300)
    model.device.after_write()
    assert "unresolved" in fates
    assert 2 not in fates
    model.check_against_a_fresh_translation()
