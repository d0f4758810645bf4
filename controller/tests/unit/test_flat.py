"""The flat table against the ranges of the trie that it stands for."""

from contextlib import ExitStack, closing
from random import Random

import numpy as np
import pytest

from fibmirror.kernel import prefix
from fibmirror.pipeline.actions import Stop, UseNexthop
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import encoding
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.trie import WORD, Packed, Tries

MAIN, OTHER = lib.MAIN_IPV4_ROUTES + 1, lib.OTHER_IPV4_ROUTES + 2
LARGE = 1 << 17
PLAIN = [encoding.value(UseNexthop(n)) for n in (1, 2, 300, 65535)]
UNUSUAL = [0, encoding.value(UseNexthop(1, True)), encoding.value(Stop(Reason.LOCAL))]


class Maps:
    def __init__(self, stack, mib=24):
        self._stack = stack
        self.words, self.memory = bytearray(mib << 20), bytearray(WORD * lib.FLAT_WORDS)
        self.flat = np.frombuffer(self.memory, np.uint64)
        self.ids = self.flat[: lib.FLAT_OWNER].view(np.uint16)
        self.owners_at_grace = []
        self.open()

    def open(self):
        grace = lambda: self.owners_at_grace.append(self.owner)  # noqa: E731
        tries = Tries(self.words, lib.DIRECTORY_WORDS, encoding.FULL, grace)
        self.tries = self._stack.enter_context(closing(tries))
        tries.flatten(self.memory)

    @property
    def owner(self):
        return int(self.flat[lib.FLAT_OWNER])

    def write(self, root, routes):
        self.tries.update(root, routes, routes.values())

    def assert_stands_for(self, root):
        ranges = self.tries.ranges(root)
        expected = np.zeros(1 << 24, np.uint16)
        ends = [start for start, _ in ranges[1:]] + [1 << 128]
        for (start, value), end in zip(ranges, ends, strict=True):
            if value in PLAIN:
                expected[-(-start >> 104) : end >> 104] = value & 0xFFFF
        assert self.owner == root
        assert np.array_equal(self.ids, expected)
        assert all(self.tries.check(root))


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def large_table(seed=0):
    chance = Random(seed)
    networks = chance.sample(range(1 << 20), LARGE)
    return {n.to_bytes(3, "big") + b"\0\x18": chance.choice(PLAIN) for n in networks}


def test_it_follows_every_kind_of_change(stack):
    maps, chance = Maps(stack), Random(1)
    maps.write(MAIN, large_table())
    maps.assert_stands_for(MAIN)
    changed = [prefix.everything(4)]
    for _ in range(4):
        addresses = (chance.randrange(1 << 29).to_bytes(4, "big") for _ in range(500))
        changed += [prefix.make(each, chance.randint(6, 32)) for each in addresses]
        maps.write(MAIN, {each: chance.choice(PLAIN + UNUSUAL) for each in changed})
        maps.assert_stands_for(MAIN)


def test_only_a_large_table_of_ipv4_routes_gets_it_and_passes_it_on(stack):
    maps, first = Maps(stack), large_table()
    maps.write(lib.IPV4_NEIGHBOURS + 1, first)
    maps.write(MAIN, dict(list(first.items())[:-1]))
    assert (maps.owner, maps.tries.flat_bytes) == (0, 0)
    maps.write(MAIN, first)
    maps.write(OTHER, large_table(1))
    maps.assert_stands_for(MAIN)
    assert maps.tries.flat_bytes > 32 << 20

    maps.write(MAIN, dict.fromkeys(first, 0))
    assert maps.owner == 0
    maps.owners_at_grace.clear()
    maps.write(OTHER, {prefix.everything(4): PLAIN[0]})
    assert maps.owners_at_grace[-1] == 0
    maps.assert_stands_for(OTHER)


def test_what_the_trie_has_no_room_for_is_not_in_it(stack):
    maps, chance = Maps(stack, mib=11), Random(2)
    maps.write(MAIN, large_table() | {prefix.everything(4): PLAIN[0]})
    maps.write(MAIN, {prefix.host(chance.randbytes(4)): PLAIN[1] for _ in range(200_000)})
    assert maps.tries.left_out(MAIN)
    maps.assert_stands_for(MAIN)


@pytest.mark.parametrize(
    ("word", "value"), [(7, 9), (lib.FLAT_OWNER - 1, 9), (lib.FLAT_OWNER, OTHER)]
)
def test_a_change_by_someone_else_is_found_and_repaired(stack, word, value):
    maps = Maps(stack)
    maps.write(MAIN, large_table())
    maps.flat[word] = value
    assert not all(maps.tries.check(MAIN))
    maps.tries.replace(MAIN)
    maps.assert_stands_for(MAIN)


def test_a_false_owner_is_found_though_it_is_empty_and_spoils_no_other_table(stack):
    maps = Maps(stack)
    maps.write(MAIN, {prefix.everything(4): PLAIN[0]})
    maps.flat[lib.FLAT_OWNER] = OTHER
    assert [root for root in maps.tries.roots() if not all(maps.tries.check(root))] == [OTHER]
    maps.tries.replace(OTHER)
    assert maps.owner == 0


@pytest.mark.parametrize("filled", [True, False])
def test_the_next_builder_goes_on_with_it(stack, filled):
    maps, routes = Maps(stack), large_table()
    maps.write(MAIN, routes)
    if not filled:
        maps.flat[1000:] = 0
    maps.open()
    maps.tries.recall(MAIN, Packed.of(routes, routes.values()))
    maps.tries.claim()
    maps.assert_stands_for(MAIN)
    maps.write(MAIN, {prefix.parse("0.0.0.0/5"): PLAIN[2]})
    maps.assert_stands_for(MAIN)
