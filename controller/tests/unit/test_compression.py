"""Compressed tables must give every address the action that the plain ones give it."""

import asyncio
import random
from functools import cache
from itertools import cycle, pairwise

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Group, Stop, Throw, UseNexthop
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.compression import tree
from fibmirror.sync.compression.compressor import MOST_WRITES, Compressor
from fibmirror.sync.ordering import nesting
from fibmirror.sync.synchronizer import Synchronizer

A, B, C = (UseNexthop(n) for n in (1, 2, 3))
ACTIONS = A, A, A, A, B, B, C, UseNexthop(1, is_short=True), Throw(), Stop(Reason.BLACKHOLE)
V4 = tables.MAIN_ROUTES[Family.IPV4], 1
# Routes are drawn from inside these: at both ends of the addresses, and across a machine word.
REGIONS = ["0.0.0.0/0", "255.255.248.0/21", "::/0", "2001:db8::/58", "::/117"]


def compressed(routes, section=V4):
    return Compressor().update_all({section: routes})[section]


def parsed(routes):
    return {prefix.parse(text): action for text, action in routes.items()}


@cache
def extent(key):
    first = int.from_bytes(key[:-1], "big")
    return first, first + (1 << 8 * len(key) - 8 - key[-1])


def boundaries(entries):
    """Each address at which the action changes, with the action from there on."""
    marks, around = {}, []
    for start, end, action in [
        *((*extent(k), entries[k]) for k in sorted(entries)),
        (2**129, 0, 0),
    ]:
        while around and around[-1][0] <= start:
            left, _ = around.pop()
            marks[left] = around[-1][1] if around else None
        marks[start] = action
        around.append((end, action))
    found = [(0, None)]
    for start, action in sorted(marks.items()):
        if action is not found[-1][1]:
            found.append((start, action))
    return found


def longest(entries, address):
    around = prefix.enclosing(prefix.host(address))
    return next((entries[each] for each in around if each in entries), None)


def edges(key):
    size, (start, end) = len(key) - 1, extent(key)
    return [(x % 256**size).to_bytes(size, "big") for x in (start - 1, start, end - 1, end)]


def drawn(rng, region, depth=11):
    start, size = extent(region)[0], len(region) - 1
    address = start | rng.getrandbits(8 * size - region[-1])
    length = region[-1] + depth - min(int(rng.expovariate(0.6)), depth)
    return prefix.make(address.to_bytes(size, "big"), length if rng.random() > 0.01 else 0)


def change(entries, changes):
    for key, action in changes.items():
        if action:
            entries[key] = action
        else:
            entries.pop(key, None)


def writes(compressor, section, entries, updates):
    out = {}
    for _ in compressor.update({section: updates}, out):
        pass
    return {key: new for key, new in out[section].items() if entries.get(key) != new}


@pytest.mark.parametrize(
    ("routes", "entries"),
    [
        ({"10.0.0.0/24": A, "10.0.1.0/24": A}, {"10.0.0.0/23": A}),
        ({"10.0.0.0/8": A, "10.1.0.0/16": A}, {"10.0.0.0/8": A}),
        (
            {"10.0.0.0/24": A, "10.0.1.0/24": B, "10.0.2.0/24": A, "10.0.3.0/24": A},
            {"10.0.0.0/22": A, "10.0.1.0/24": B},
        ),
        # The fourth has no route, and must go on to another table or be refused.
        (
            {"10.0.0.0/24": A, "10.0.1.0/24": A, "10.0.2.0/24": A},
            {"10.0.0.0/23": A, "10.0.2.0/24": A},
        ),
    ],
)
def test_equal_neighbours_are_merged(routes, entries):
    assert compressed(parsed(routes)) == parsed(entries)


def play(text, seed, steps):
    """The table grows to several blocks and shrinks to nothing, so that blocks split and join."""
    rng, region = random.Random(seed), prefix.parse(text)
    section = tables.MAIN_ROUTES[Family.of(region[:-1])], 1
    compressor, routes, entries, largest = Compressor(), {}, {}, 0
    for step in range(steps):
        updates = {}
        for _ in range(rng.choice((1, 1, 1, 1, 1, 10_000 // steps))):
            if routes and rng.random() < (0.1 if step < steps / 2 else 0.9):
                updates[rng.choice(list(routes))] = None
            else:
                updates[drawn(rng, region)] = rng.choice(ACTIONS)
        old = dict(routes)
        change(routes, updates)
        changes = writes(compressor, section, entries, updates)
        assert len(changes) <= MOST_WRITES * len(updates)
        single = len(updates) == 1
        probes = {x for key in changes for x in edges(key)} if single else ()
        allowed = {x: (longest(old, x), longest(routes, x)) for x in probes}
        for wave in nesting.waves({section: changes}):
            for key in rng.sample(list(wave[section]), len(wave[section])):
                change(entries, {key: changes[key]})
                assert all(longest(entries, x) in either for x, either in allowed.items())
        assert boundaries(entries) == boundaries(routes)
        assert entries == compressed(routes, section)
        assert len(entries) <= len(routes)
        largest = max(largest, len(routes))
    assert largest > 300
    change(entries, writes(compressor, section, entries, dict.fromkeys(routes)))
    assert entries == {}


@pytest.mark.parametrize("region", REGIONS)
def test_the_tables_agree_at_every_boundary_after_every_update_and_every_write(region):
    play(region, 0, 60)


@pytest.mark.long
@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("seed", range(1, 4))
def test_the_tables_agree_over_many_more_updates(region, seed):
    play(region, seed, 1000)


@pytest.mark.parametrize("seed", range(20))
def test_a_block_gets_the_fewest_entries_that_leave_unrouted_addresses_alone(seed):
    rng = random.Random(seed)
    routes = {drawn(rng, bytes(5), 5): rng.choice((A, B, C)) for _ in range(rng.randint(1, 40))}
    leaves = [longest(routes, bytes((n << 3, 0, 0, 0))) for n in range(32)]

    @cache
    def fewest(start, size, inherited):
        def below(action):
            if size == 1:
                return 0 if leaves[start] is action else 99
            return sum(fewest(at, size // 2, action) for at in (start, start + size // 2))

        return min(below(inherited), *(1 + below(action) for action in (A, B, C)))

    assert len(compressed(routes)) == fewest(0, 32, None)


def test_other_ids_move_no_entry():
    rng = random.Random(0)
    routes = {drawn(rng, bytes(5)): UseNexthop(rng.randrange(5)) for _ in range(3000)}
    backwards = {key: UseNexthop(9 - routes[key].nexthop) for key in reversed(routes)}
    assert compressed(routes).keys() == compressed(backwards).keys()


def test_every_route_may_have_an_action_of_its_own():
    routes = {bytes((10, n >> 8, n & 255, 0, 24)): UseNexthop(n) for n in range(1024)}
    assert compressed(routes) == routes


@pytest.mark.parametrize("action", [B, None])
def test_a_change_to_the_default_route_of_a_large_table_is_one_write(action):
    rng, compressor = random.Random(0), Compressor()
    routes = {drawn(rng, bytes(5), 14): rng.choice((A, B)) for _ in range(3000)} | {bytes(5): A}
    entries = compressor.update_all({V4: routes})[V4]
    assert writes(compressor, V4, entries, {bytes(5): action}) == {bytes(5): action}


def test_an_update_that_reshapes_a_whole_block_stays_within_the_stated_writes():
    """The route around them decides which of two alternating actions needs entries."""
    routes = {bytes((10, 0, n, 0, 24)): x for n, x in zip(range(254), cycle((A, B)))}
    compressor, around = Compressor(), prefix.parse("10.0.0.0/16")
    entries = compressor.update_all({V4: routes | {around: A}})[V4]
    assert 250 < len(writes(compressor, V4, entries, {around: B})) <= MOST_WRITES
    assert MOST_WRITES == 2 * tree.load()[1].BLOCK_ROUTES + 1


def test_a_large_change_is_compressed_in_short_steps():
    routes = {n.to_bytes(3, "big") + b"\0\x18": (A, B, C)[n % 3] for n in range(60_000)}
    out, sizes = {}, [0]
    for _ in Compressor().update({V4: routes}, out):
        sizes.append(len(out[V4]))
    assert sizes[-1] > 30_000
    assert max(after - before for before, after in pairwise(sizes)) < 6000


class Bounded:
    routes_in_order = 0

    def __init__(self, capacity):
        self.capacity = lambda table: capacity
        self.before_write = lambda: None

    async def write(self, changes, installed):
        self.before_write()

    queue = write


@pytest.mark.parametrize("capacity", [3, 40, 400])
def test_under_covers_each_route_is_counted_as_it_is_listed(capacity):
    rng, routes = random.Random(capacity), {}
    sync = Synchronizer(Bounded(capacity), compress=True)
    for step in range(12):
        updates = {drawn(rng, bytes(5)): rng.choice((A, B, C)) for _ in range(400 * (step < 6))}
        updates |= dict.fromkeys(rng.sample(list(routes), len(routes) * step // 11))
        change(routes, updates)
        asyncio.run(sync.apply({V4: updates}))
        held = {key for key in routes if sync.compression.holds(V4, key, routes[key])}
        assert len(routes) - len(held) == sync.compression.left_out(V4[0])
        assert (held == routes.keys()) == (not sync.planner.left_out(V4[0]))
        for key in rng.sample(sorted(held), min(len(held), 50)):
            # A cover may take in addresses between its routes, as it may without compression.
            address = edges(key)[1]
            found = longest(sync.installed[V4], address)
            assert found in (longest(routes, address), Stop(Reason.TABLE_FULL))
            if not any(prefix.covers(key, other) for other in routes if other != key):
                assert found == routes[key]


def test_a_route_is_not_held_until_its_cover_has_gone_from_the_device():
    routes = {bytes((10, 0, 2 * n, 0, 24)): A for n in range(60)}
    sync, early = Synchronizer(Bounded(40), compress=True), []
    asyncio.run(sync.apply({V4: dict(routes)}))
    covered = [key for key in routes if not sync.compression.holds(V4, key, A)]
    shown = routes.keys() - covered
    sync.device.before_write = lambda: early.extend(
        key for key in covered if sync.compression.holds(V4, key, A)
    )
    asyncio.run(sync.apply({V4: dict.fromkeys(shown)}))
    assert covered and not early
    assert all(sync.compression.holds(V4, key, A) for key in covered)


def test_a_large_change_may_come_with_the_room_that_a_nexthop_lacked():
    hop = Group.of({Stop(Reason.BLACKHOLE): 1})
    sync = Synchronizer(Bounded(None), {"nexthops": 1}, compress=True)
    first, waiting = prefix.parse("192.0.2.0/24"), prefix.parse("198.18.0.0/24")
    hops = {(tables.NEXTHOPS, n): {(): hop} for n in (1, 2)}
    asyncio.run(sync.apply(hops | {V4: {first: A, waiting: B}}))
    assert [sync.compression.holds(V4, *x) for x in ((first, A), (waiting, B))] == [True, False]
    assert sync.compression.left_out(V4[0]) == 1
    many = {bytes((10, n >> 8, n & 255, 0, 24)): B for n in range(9000)}
    asyncio.run(sync.apply({(tables.NEXTHOPS, 1): {(): None}, V4: many | {first: None}}))
    assert sync.installed[V4][waiting] == B
    assert sync.compression.holds(V4, waiting, B)


def test_an_earlier_compression_is_brought_up_to_date_by_the_changed_routes_alone():
    routes = {bytes((10, 0, n, 0, 24)): A for n in range(16)}
    sync, earlier = Synchronizer(Bounded(None), compress=True), Compressor()
    entries = earlier.update_all({V4: routes})
    changes = {prefix.parse("10.0.3.0/24"): None, prefix.parse("10.0.9.0/24"): B}
    asyncio.run(sync.apply({V4: routes | changes}))
    asyncio.run(sync.compression.bring_up_to_date(earlier, entries, {V4: set(changes)}))
    assert entries == sync.installed
