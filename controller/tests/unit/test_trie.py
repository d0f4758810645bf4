"""The trie builder and its lookup against a plain dictionary, under seeded random changes."""

import random
from bisect import bisect_right
from contextlib import ExitStack, closing
from itertools import cycle

import pytest

from fibmirror.kernel import prefix
from fibmirror.targets.xdp import trie
from fibmirror.targets.xdp.trie import WORD, Tries

ROOTS = 64
FULL = 0xC000001E
# Few values, so that neighbours often merge, and some that need all 32 bits.
VALUES = 1, 2, 3, 0x4001_0007, 0xFFFF_FFFF
# A table of sets has fans: of each width, with one other value, or not at all with two.
FAN_IDS = 1, 1, 2, 31, 31, 32, 255, 256, 0xFFFF
FANNED, FAN_VALUES = 7, (*(0x4000_0000 + n for n in FAN_IDS), 0x4001_0007)
KEY_SIZES = pytest.mark.parametrize("size", [2, 4, 16])
FAMILIES = pytest.mark.parametrize("size", [4, 16])
SEEDS = pytest.mark.parametrize("seed", range(4))
WIDE = 4


class Arena:
    """The shared words, and after them `scratch` more that the builder does not know of."""

    def __init__(self, words, scratch=0):
        self.memory = bytearray(WORD * (words + scratch))
        self.words = memoryview(self.memory).cast("Q")
        self.size = words
        self.on_grace = lambda: None
        own = memoryview(self.memory)[: WORD * words]
        self.tries = Tries(own, ROOTS, FULL, lambda: self.on_grace())
        self.empty_bytes = self.tries.used_bytes

    def close(self):
        self.tries.close()


@pytest.fixture
def new_arena():
    with ExitStack() as stack:
        yield lambda *sizes: stack.enter_context(closing(Arena(*sizes)))


class Table:
    """One trie, and the reference for it."""

    def __init__(self, arena, size, seed, root=None):
        root = root or (FANNED if seed % 2 else 1)
        self.arena, self.size, self.root = arena, size, root
        self.values = FAN_VALUES if root == FANNED else VALUES
        self.bits = 8 * size
        self.random = random.Random(f"{seed} {root}")
        self.held = {}
        self._lengths = []
        self._centres = [0, (1 << self.bits) - 1, *(self._random_bits() for _ in range(6))]

    def _random_bits(self):
        return self.random.getrandbits(self.bits)

    def new_prefix(self):
        """Mostly near a few addresses, so that prefixes nest and share long paths."""
        noise = self._random_bits() >> self.random.randint(0, self.bits)
        shortest = 0 if self.random.random() < 0.3 else max(self.bits - noise.bit_length(), 0)
        address = (self.random.choice(self._centres) ^ noise).to_bytes(self.size, "big")
        return prefix.make(address, self.random.randint(shortest, self.bits))

    def random_changes(self, count, deletes):
        """Adds, replaces and deletes. Some do nothing, and some undo another of the batch."""
        known, changes = list(self.held), []
        for _ in range(count):
            value = 0 if self.random.random() < deletes else self.random.choice(self.values)
            reuse = known and self.random.random() < (0.2 if value else 0.9)
            known.append(self.random.choice(known) if reuse else self.new_prefix())
            changes.append((known[-1], value))
        return changes

    def apply(self, changes):
        for each, value in changes:
            if value:
                self.held[each] = value
            else:
                self.held.pop(each, None)
        self._lengths = sorted({*self._lengths, *(each[-1] for each, _ in changes)}, reverse=True)
        self.arena.tries.update(self.root, [c[0] for c in changes], [c[1] for c in changes])

    def resize(self, count, new_prefix=None):
        """Adds or deletes in one batch, until the table holds `count` prefixes. Returns those."""
        changes = dict.fromkeys(
            self.random.sample(list(self.held), max(len(self.held) - count, 0)), 0
        )
        while len(self.held) + len(changes) < count:
            if (each := (new_prefix or self.new_prefix)()) not in self.held:
                changes[each] = self.random.choice(self.values)
        self.apply(list(changes.items()))
        return list(changes)

    def expected(self, address):
        for length in self._lengths:
            spare = self.bits - length
            key = (address >> spare << spare << 8 | length).to_bytes(self.size + 1, "big")
            if key in self.held:
                return self.held[key]
        return 0

    def found(self, address, root=None):
        return trie.lookup(self.arena.memory, root or self.root, address.to_bytes(self.size, "big"))

    def edges(self, prefixes):
        """The first and last address of each prefix, and the addresses next to those."""
        found = {0}
        for each in prefixes:
            start = int.from_bytes(each[:-1], "big")
            end = start + (1 << self.bits - each[-1])
            found |= {start - 1, start, end - 1, end}
        return found - {-1, 1 << self.bits}

    def check(self, also=()):
        """Compares at every address where either side's answer changes, and so everywhere."""
        ranges = trie.read_ranges(self.arena.memory, self.root)
        starts = [start >> 128 - self.bits for start, _ in ranges]
        assert starts[0] == 0 and starts == sorted(set(starts))
        for address in self.edges(self.held).union(starts):
            found = self.found(address)
            assert found in (self.expected(address), *also), hex(address)
            assert found == ranges[bisect_right(starts, address) - 1][1], hex(address)

    def check_around(self, prefixes):
        for address in self.edges(prefixes):
            assert self.found(address) == self.expected(address), hex(address)

    @property
    def root_bits(self):
        word = self.arena.words[self.root]
        return word >> 32 if word & 7 == WIDE else 0


@KEY_SIZES
@SEEDS
def test_single_changes_match_the_reference(new_arena, size, seed):
    table = Table(new_arena(1 << 14), size, seed)
    for step in range(600):
        changes = table.random_changes(1, deletes=0.2 if step < 350 else 0.8)
        table.apply(changes)
        table.check_around([changes[0][0]])
        if step % 40 == 0:
            table.check()
    table.check()


@SEEDS
def test_batches_into_tables_that_share_an_arena_match_the_reference(new_arena, seed):
    arena = new_arena(1 << 16)
    tables = [Table(arena, size, seed, root) for root, size in enumerate((2, 4, 16, 4), 1)]
    for deletes in (0.1, 0.1, 0.5, 0.5, 0.9, 0.9, 0.1):
        for table in tables:
            table.apply(table.random_changes(table.random.choice((2, 30, 300)), deletes))
        for table in tables:
            table.check()
    assert not arena.tries.starved


@FAMILIES
def test_prefixes_of_every_length_on_one_path(new_arena, size):
    table = Table(new_arena(1 << 12), size, 0)
    address = table.random.randbytes(size)
    lengths = table.random.sample(range(8 * size + 1), 8 * size + 1)
    for value_of in (lambda length: length + 1, lambda length: 0):
        for length in lengths:
            table.apply([(prefix.make(address, length), value_of(length))])
            table.check_around(table.held)
        table.check()


@pytest.mark.parametrize(("size", "length"), [(4, 24), (16, 48)])
@pytest.mark.parametrize(("ids", "words"), [(31, 22), (40, 32), (255, 32), (0xFFFF, 64)])
def test_the_last_byte_of_a_route_takes_one_load_of_5_8_or_16_bits(
    new_arena, size, length, ids, words
):
    table = Table(arena := new_arena(1 << 17), size, 1)
    blocks, first = 40, 0x20 << 8 * size - 8
    addresses = (first + (n << 8 * size - length) for n in range(256 * blocks))
    routes = [prefix.make(each.to_bytes(size, "big"), length) for each in addresses]
    table.apply([(each, 0x4000_0000 + table.random.randint(1, ids)) for each in routes])
    table.check()
    assert table.root_bits == (16 if size == 4 else 15)
    nodes = (arena.tries.used_bytes - arena.empty_bytes) // WORD - (1 << table.root_bits)
    assert 0 <= nodes - blocks * (1 + words) <= (0 if size == 4 else blocks + 10)
    assert all(arena.tries.check(table.root))
    arena.words[arena.words[table.root] % 2**32 // 8 + (first >> 8 * size - table.root_bits)] += 8
    assert not all(arena.tries.check(table.root))


@FAMILIES
def test_root_widens_and_narrows_at_its_thresholds(new_arena, size):
    table = Table(new_arena(1 << 21), size, 0)
    small, medium, large = (9, 14, 19) if size == 4 else (8, 13, 18)

    def internet_prefix():
        length = table.random.randint(*((16, 24) if size == 4 else (32, 48)))
        return prefix.make(table.random.randbytes(size), length)

    # A root narrows only at a quarter of the count that widened it.
    for count, bits in [
        *((127, 0), (128, small), (127, small), (4095, small), (4096, medium)),
        *((131071, medium), (131072, large), (32768, large), (32767, medium)),
        *((1024, medium), (1023, small), (32, small), (31, 0), (5000, medium), (0, 0)),
    ]:
        changed = table.resize(count, internet_prefix if count > 5000 else None)
        assert table.root_bits == bits, count
        # Short prefixes and hosts take other paths through a wide root than the bulk does.
        extra = {table.new_prefix() for _ in range(20)} - table.held.keys()
        if count in (128, 4096, 131072):
            table.apply([(each, 7) for each in extra])
            table.check_around(extra)
            table.apply([(each, 0) for each in extra])
        sample = table.random.sample(list(table.held), min(count, 500))
        table.check_around([*changed[:500], *extra, *sample])
        if count < 5000:
            table.check()
    assert table.arena.tries.used_bytes == table.arena.empty_bytes


@KEY_SIZES
@SEEDS
def test_memory_depends_on_the_prefixes_and_not_on_their_history(new_arena, size, seed):
    worn = Table(new_arena(1 << 14), size, seed)
    for _ in range(100):
        worn.apply(worn.random_changes(10, deletes=0.4))
    worn.resize(30)
    fresh = Table(new_arena(1 << 14), size, seed)
    fresh.apply(list(worn.held.items()))
    assert worn.arena.tries.used_bytes == fresh.arena.tries.used_bytes > fresh.arena.empty_bytes


@KEY_SIZES
def test_all_memory_comes_back_and_is_used_again(new_arena, size):
    arena = new_arena(1 << 13)
    tables = [Table(arena, size, 0, root) for root in (1, 2)]
    taken = 0
    while taken < 10 * len(arena.memory):
        for table in tables:
            table.resize(table.random.choice((50, 200)))
        assert not arena.tries.starved
        taken += arena.tries.used_bytes - arena.empty_bytes
        tables[0].resize(0)
        for each in list(tables[1].held):
            tables[1].apply([(each, 0)])
        assert arena.tries.used_bytes == arena.empty_bytes
        assert not any(arena.words[:ROOTS])


@KEY_SIZES
@SEEDS
@pytest.mark.parametrize("words", [ROOTS, ROOTS + 64, 1 << 10])
def test_what_does_not_fit_is_full_and_never_wrong(new_arena, size, seed, words):
    arena = new_arena(words)
    table, ever_starved = Table(arena, size, seed), False
    for count, deletes in [(5, 0), (1500 if words > 128 else 200, 0), *[(20, 0.5)] * 3]:
        table.apply(table.random_changes(count, deletes))
        if table.random.random() < 0.3:
            arena.tries.retry_starved()
        table.check(also=[FULL] if arena.tries.starved else [])
        starts = (int.from_bytes(each[:-1], "big") for each in table.held)
        assert arena.tries.left_out(table.root) == sum(table.found(s) == FULL for s in starts)
        ever_starved |= bool(arena.tries.starved)
    assert ever_starved or (size, words) == (2, 1 << 10)
    table.resize(0)
    table.check()
    assert not arena.tries.starved
    assert arena.tries.used_bytes == arena.empty_bytes


@KEY_SIZES
@SEEDS
def test_what_was_left_out_moves_in_once_there_is_room(new_arena, size, seed):
    arena = new_arena(1 << 12)
    table, *hogs = (Table(arena, size, seed, root) for root in range(1, ROOTS))
    for hog in hogs:
        hog.resize(120)
    table.resize(200)
    assert table.root in arena.tries.starved
    assert arena.tries.left_out(table.root)
    for hog in hogs:
        hog.resize(0)
    arena.tries.retry_starved()
    assert not arena.tries.starved
    assert not arena.tries.left_out(table.root)
    table.check()


class PausedReaders:
    """Lookups that have begun and may go on at any time, until a grace period ends them.

    One kind has read the root's word and, if the root is wide, any of its slots: it must find just
    what was there then. The other has read only the root's word, and may find any later value too.
    """

    SCRATCH = 1 << 16

    def __init__(self, table, addresses):
        self.table, self.arena = table, table.arena
        self.addresses = addresses
        self.faults = []
        self.end()

    def end(self):
        self._readers = []
        self._next = self.arena.size

    def under_way(self):
        return list(self._readers)

    def end_those(self, ended):
        self._readers = [x for x in self._readers if not any(x is each for each in ended)]

    def begin(self):
        words, word = self.arena.words, self.arena.words[self.table.root]
        shallow, deep, copy = self._next, self._next + 1, self._next + 2
        slots = 1 << self.table.root_bits if self.table.root_bits else 0
        if copy + slots > len(words):
            return
        self._next = copy + slots
        words[shallow] = words[deep] = word
        if slots:
            base = (word & 0xFFFF_FFFF) >> 3
            words[copy : copy + slots] = words[base : base + slots]
            words[deep] = word >> 32 << 32 | copy << 3 | WIDE
        allowed = {address: {self.table.found(address)} for address in self.addresses}
        self._readers.append((shallow, allowed, deep, trie.read_ranges(self.arena.memory, deep)))

    def go_on(self, also):
        latest = {address: self.table.expected(address) for address in self.addresses}
        for shallow, allowed, deep, ranges in self._readers:
            if trie.read_ranges(self.arena.memory, deep) != ranges:
                self.faults.append("a block changed under a reader")
            for address, values in allowed.items():
                values.add(latest[address])
                if self.table.found(address, shallow) not in values.union(also):
                    self.faults.append(f"a reader of {address:#x} found a value it never had")


def churn_under_readers(arena, size, seed, *, also=(), grace_waits=True, between=None):
    """Returns the readers' faults, and the number of grace periods."""
    table = Table(arena, size, seed)
    readers = PausedReaders(table, table.edges(table.new_prefix() for _ in range(10)))
    graces = []

    # Faults are collected, because an exception cannot pass through the builder's C.
    def grace():
        readers.go_on(also)
        if grace_waits:
            readers.end()
            readers.begin()
        graces.append(True)

    arena.on_grace = grace
    for count in (20, 100, 140, 20, 200, 0, 60):
        for step in range(12):
            if between:
                between(readers)
            readers.begin()
            if step:
                table.apply(table.random_changes(table.random.choice((1, 1, 8)), deletes=0.5))
            else:
                table.resize(count)
            readers.go_on(also)
            if readers.faults:
                return readers.faults, len(graces)
        table.check(also)
    return readers.faults, len(graces)


@KEY_SIZES
@SEEDS
@pytest.mark.parametrize(("words", "also"), [(1 << 13, ()), (1 << 10, [FULL]), (192, [FULL])])
def test_no_block_is_reused_before_a_grace_period(new_arena, size, seed, words, also):
    arena = new_arena(words, PausedReaders.SCRATCH)
    faults, graces = churn_under_readers(arena, size, seed, also=also)
    assert not faults
    assert graces


@KEY_SIZES
@SEEDS
def test_blocks_retired_during_a_callers_grace_period_wait_for_the_next(new_arena, size, seed):
    arena, steps, older, ends = new_arena(1 << 14, PausedReaders.SCRATCH), cycle(range(4)), [], []

    def between(readers):
        if older and not next(steps):
            ended = older.pop()
            readers.go_on(())
            readers.end_those(ended)
            arena.tries.free_set_aside()
            ends.append(True)
        if not older and arena.tries.set_aside():
            older.append(readers.under_way())

    faults, _ = churn_under_readers(arena, size, seed, between=between)
    assert not faults
    assert ends


def test_readers_do_notice_a_grace_period_that_does_not_wait(new_arena):
    arena = new_arena(1 << 13, PausedReaders.SCRATCH)
    faults, _ = churn_under_readers(arena, 4, 0, grace_waits=False)
    assert faults


@SEEDS
def test_reading_back_a_corrupt_trie_ends_and_shows_the_damage(new_arena, seed):
    table = Table(new_arena(1 << 10), 16, seed)
    table.resize(40)
    sound, words = trie.read_ranges(table.arena.memory, table.root), table.arena.words
    for index in range(ROOTS, table.arena.tries.used_bytes // WORD):
        kind, base = table.random.randrange(8), table.random.choice((index, ROOTS, 1 << 28))
        words[index] = table.random.getrandbits(32) << 32 | base << 3 | kind
    assert trie.read_ranges(table.arena.memory, table.root) != sound


@FAMILIES
@pytest.mark.parametrize("batch", [10, 2500])
def test_a_full_trie_stays_full_when_more_comes_and_when_it_is_retried(new_arena, size, batch):
    """All the hosts are below one slot of the root, so every update copies their common nodes."""
    arena = new_arena(1 << (16 if size == 16 else 14))
    table, common = Table(arena, size, 0), b"\xfd\0" if size == 16 else b"\x0a"

    def host():
        return prefix.host(common + table.random.randbytes(size - len(common)))

    fills = []
    for _ in range(20_000 // batch):
        table.apply([(host(), table.random.choice(VALUES)) for _ in range(batch)])
        if arena.tries.starved:
            fills.append(arena.tries.used_bytes / arena.tries.size_bytes)
    before = len(table.held) - arena.tries.left_out(table.root)
    arena.tries.retry_starved()
    after = len(table.held) - arena.tries.left_out(table.root)
    assert after >= 0.9 * before > 2000
    assert min(fills) > 0.7
    for each in table.random.sample(list(table.held), 1000):
        assert table.found(int.from_bytes(each[:-1], "big")) in (table.held[each], FULL)
