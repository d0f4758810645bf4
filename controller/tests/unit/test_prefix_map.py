"""A PrefixMap does what a dict does, a PrefixQueue what a deque does, and both in small pieces."""

import gc
import random
import subprocess
import sys
import weakref
from collections import deque

import pytest

from fibmirror.kernel import prefix_map
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.prefix_queue import PrefixQueue
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import UseNexthop
from fibmirror.sync import comparison
from fibmirror.translate.translator import Translator

SHARD = 40


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(prefix_map, "SHARD", SHARD)
    monkeypatch.setattr(prefix_map, "_STRIDE", 4)
    monkeypatch.setattr(prefix_map, "_WRITTEN_AT_ONCE", 8)
    monkeypatch.setattr(prefix_map, "_LATEST", 3)


def host(number):
    return number.to_bytes(4, "big") + b"\x20"


@pytest.mark.parametrize("seed", range(5))
def test_a_map_agrees_with_a_dict(seed):
    chance, ours, model = random.Random(seed), PrefixMap(), {}
    for step in range(1500):
        start, stride = chance.randrange(3000), chance.choice((1, 1, -1, 97))
        keys = [host((start + n * stride) % 3000) for n in range(chance.randrange(1, 20))]
        match chance.randrange(5):
            case 0:
                ours[keys[0]] = model[keys[0]] = step
            case 1:
                ours.update(dict.fromkeys(keys, step))
                model.update(dict.fromkeys(keys, step))
            case 2:
                assert ours.pop_all(keys) == [model.pop(key, None) for key in keys]
            case 3:
                keys += keys[: chance.randrange(2)]
                new = model.keys().isdisjoint(keys) and len(set(keys)) == len(keys)
                assert ours.add_all(keys, [step] * len(keys)) == new
                model.update(dict.fromkeys(keys, step) if new else {})
            case 4:
                assert ours.pop(keys[0], None) == model.pop(keys[0], None)
        assert ours.get_all(keys) == list(map(ours.get, keys)) == list(map(model.get, keys))
        assert len(ours) == len(model)
    assert len(ours.shards) > 10
    assert dict(ours.items()) == dict(zip(ours, ours.values(), strict=True)) == model
    assert ours | {host(9999): 1} == model | {host(9999): 1}
    assert dict.fromkeys(keys, -1) | ours == dict.fromkeys(keys, -1) | model
    assert ours == model


@pytest.mark.parametrize("order", [sorted, reversed, lambda keys: random.sample(keys, len(keys))])
def test_no_shard_grows_large_in_any_order(order):
    ours = PrefixMap()
    for key in order([host(n) for n in range(4000)]):
        ours[key] = 1
    assert max(map(len, ours.shards)) <= 2 * SHARD + 1
    assert len(ours.shards) < 4 * 4000 / SHARD


def test_keys_that_come_in_order_fill_their_shards_although_a_higher_one_is_there():
    ours = PrefixMap({host(9999): 1})
    for number in range(10 * SHARD):
        ours[host(number)] = 1
    assert list(map(len, ours.shards)) == [SHARD] * 10 + [1]
    assert ours.get_all([host(9999), host(10 * SHARD - 1)]) == [1, 1]


def test_an_iteration_misses_nothing_that_stays_while_shards_are_split():
    ours = PrefixMap({host(n): 1 for n in range(0, 2000, 10)})
    before, seen = set(ours), set()
    for step, key in enumerate(ours):
        seen.add(key)
        ours.update({host(1999 - 10 * step - n): 1 for n in range(9)} if step < 200 else {})
    assert seen >= before


def test_sharded_sections_are_compared_entry_by_entry():
    section = next(iter(tables.MAIN_ROUTES.values())), 1
    expected = PrefixMap({host(n): UseNexthop(1) for n in range(500)})
    found = PrefixMap({host(n): UseNexthop(2 if n == 300 else 1) for n in range(1, 501)})
    assert {each for _, each in comparison.differences({section: expected}, {section: found})} == {
        (host(0), UseNexthop(1), None),
        (host(300), UseNexthop(1), UseNexthop(2)),
        (host(500), None, UseNexthop(1)),
    }


def test_a_queue_keeps_its_order_and_leaves_what_it_shares_alone():
    chance, queue, model = random.Random(0), PrefixQueue(), deque()
    for _ in range(400):
        keys = [host(chance.randrange(999)) for _ in range(chance.choice((0, 1, 5, 200)))]
        other = PrefixQueue()
        other.extend(tuple(keys))
        other.append(host(0))
        queue.extend(other)
        model += [*keys, host(0)]
        most = chance.choice((1, 30, 150))
        assert queue.take(most) == [model.popleft() for _ in range(min(most, len(model)))]
        assert list(other) == [*keys, host(0)]
        assert (len(queue), list(queue)) == (len(model), list(model))


def test_a_translation_is_freed_without_a_collection(model):
    gc.disable()
    try:
        model.state.mark_all_changed()
        fib = Translator(model.state, model.fib.graph.config)
        assert fib.update()
        graph = weakref.ref(fib.graph)
        del fib
        assert graph() is None
    finally:
        gc.enable()


def test_a_managed_heap_hides_a_large_table_and_still_collects_new_cycles():
    script = """if True:
        import gc, weakref
        from fibmirror.kernel.prefix_map import PrefixMap
        from fibmirror.process import heap
        heap.manage()
        table = PrefixMap()
        table.set_all([n.to_bytes(5, "big") for n in range(600_000)], [[]] * 600_000)
        scanned = set(map(id, gc.get_objects()))
        assert id(table.shards[0]) not in scanned

        class Cycle: pass
        cycle = Cycle()
        cycle.itself, gone = cycle, weakref.ref(cycle)
        gc.collect(1)
        del cycle
        gc.collect()
        assert gone() is None
    """
    subprocess.run([sys.executable, "-c", script], check=True)
