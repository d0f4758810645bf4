"""The sieves against the tries of the address sets that they stand before."""

from collections import Counter
from contextlib import ExitStack, closing
from random import Random

import numpy as np
import pytest

from fibmirror.kernel import prefix
from fibmirror.pipeline.actions import InSets, Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import encoding, trie
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.trie import WORD, Packed, Tries

FEW_SETS = [encoding.value(InSets(n)) for n in (1, 2, 0x4001)]
UNUSUAL = [encoding.value(InSets(1 << 15)), encoding.value(Stop(Reason.FIREWALL))]
ROOTS = {4: lib.IPV4_DESTINATION_SETS, 16: lib.IPV6_SOURCE_SETS}
# What blocklists have.
LENGTHS = {4: (24, 28, 32), 16: (48, 56, 64)}


class Sifted:
    def __init__(self, stack, size):
        self._stack, self.size, self.root = stack, size, ROOTS[size]
        self.words, self.memory = bytearray(24 << 20), bytearray(WORD * lib.sieves_size())
        self.sieves = np.frombuffer(self.memory, np.uint64)
        self.chance = Random(size)
        self.open()

    def open(self):
        tries = Tries(self.words, lib.DIRECTORY_WORDS, encoding.FULL, lambda: None)
        self.tries = self._stack.enter_context(closing(tries))
        tries.sift(self.memory)

    def write(self, entries):
        self.tries.update(self.root, entries, entries.values())

    def addresses(self, count):
        return [self.chance.randbytes(self.size) for _ in range(count)]

    def blocklist(self, count=2000):
        lengths = self.chance.choices(LENGTHS[self.size], k=count)
        listed = map(prefix.make, self.addresses(count), lengths)
        return {each: self.chance.choice(FEW_SETS) for each in listed}

    def edges(self, prefixes):
        """The first and last address of each, and those just outside."""
        bits = 8 * self.size
        for each in prefixes:
            first = int.from_bytes(each[:-1], "big")
            after = first + (1 << bits - each[-1])
            for number in (first - 1, first, after - 1, after):
                yield (number % (1 << bits)).to_bytes(self.size, "big")

    def answers(self, addresses):
        """How often the sieve gives each kind of answer. None may differ from the trie's."""
        kinds, words = Counter(), ffi.from_buffer("__u64[]", self.memory)
        for address in addresses:
            found = lib.sieve_lookup(words, self.root, int.from_bytes(address.ljust(8, b"\0")[:8]))
            if found != lib.SIEVE_UNSURE:
                value = encoding.value(InSets(found)) if found else 0
                assert value == trie.lookup(self.words, self.root, address), address.hex()
            kinds["unsure" if found == lib.SIEVE_UNSURE else "listed" if found else "unlisted"] += 1
        return kinds

    @property
    def passes_audit(self):
        return all(self.tries.check(self.root))


@pytest.fixture(params=ROOTS, ids=["ipv4", "ipv6"])
def sifted(request):
    with ExitStack() as stack:
        yield Sifted(stack, request.param)


def first_addresses(prefixes):
    return [each[:-1] for each in prefixes]


def test_it_agrees_with_the_trie_after_every_kind_of_change(sifted):
    chance, known, kinds = sifted.chance, [], Counter()
    # Few sites, so that prefixes nest and share their lines.
    sites = sifted.addresses(40)
    for _ in range(12):
        for site in chance.choices(sites, k=60):
            kept = chance.randint(2, min(sifted.size, 9))
            address = site[:kept] + chance.randbytes(sifted.size - kept)
            known.append(prefix.make(address, chance.randint(8, min(8 * sifted.size, 72))))
        values = [0, 0, *FEW_SETS, *FEW_SETS, *UNUSUAL]
        sifted.write({each: chance.choice(values) for each in chance.choices(known, k=100)})
        kinds += sifted.answers(sifted.edges(known))
    assert kinds.keys() == {"unsure", "listed", "unlisted"}
    assert sifted.passes_audit


def test_every_length_is_found(sifted):
    for length in range(8 * sifted.size + 1):
        listed = prefix.make(*sifted.addresses(1), length)
        for value in (FEW_SETS[0], 0):
            sifted.write({listed: value})
            kinds = sifted.answers(sifted.edges([listed]))
            assert kinds["unlisted"] <= 2 or not value


def test_it_answers_for_nearly_all_addresses_in_a_blocklist_and_outside_it(sifted):
    entries = sifted.blocklist()
    sifted.write(entries)
    assert sifted.answers(first_addresses(entries))["listed"] > 0.98 * len(entries)
    assert sifted.answers(sifted.addresses(2000))["unlisted"] > 0.98 * 2000


def test_many_removed_prefixes_are_swept_out(sifted):
    entries = sifted.blocklist(5000)
    sifted.write(entries)
    sifted.write(dict.fromkeys(entries, 0))
    while sifted.tries.sweep_some():
        pass
    assert sifted.answers(first_addresses(entries)) == {"unlisted": len(entries)}


def test_a_sweep_goes_in_steps_between_which_the_sets_change(sifted):
    staying, going = sifted.blocklist(20_000), sifted.blocklist(20_000)
    sifted.write(staying | going)
    sifted.write(dict.fromkeys(going, 0))
    steps, changed, old = 0, {}, list(staying.keys() - going.keys())
    while sifted.tries.sweep_some():
        steps += 1
        some = sifted.chance.sample(old, 30)
        inside = [prefix.host(each[:-1]) for each in some[20:]]
        new = {each: sifted.chance.choice([0, *FEW_SETS]) for each in some[:20] + inside}
        sifted.write(new := new | sifted.blocklist(20))
        changed |= new
        sifted.answers(sifted.edges(changed))
    assert steps > 6
    assert sifted.passes_audit
    assert sifted.answers(first_addresses(old))["listed"] > 0.9 * len(old)
    assert sifted.answers(first_addresses(going))["unlisted"] > 0.9 * len(going)


@pytest.mark.parametrize("change", ["cleared", "other sets"])
def test_a_change_by_someone_else_is_found_and_repaired(sifted, change):
    entries = sifted.blocklist(1)
    sifted.write(entries)
    bits, shortcut, _ = np.flatnonzero(sifted.sieves)
    if change == "cleared":
        sifted.sieves[bits] = 0
    else:
        sifted.sieves[shortcut] ^= np.uint64(4)
    assert not sifted.passes_audit
    sifted.tries.replace(sifted.root)
    assert sifted.passes_audit
    assert sifted.answers(first_addresses(entries)) == {"listed": 1}


def test_the_next_builder_goes_on_with_it(sifted):
    entries = sifted.blocklist()
    sifted.write(entries)
    sifted.open()
    sifted.tries.recall(sifted.root, Packed.of(entries, entries.values()))
    assert not sifted.answers(first_addresses(entries))["unlisted"]
    sifted.tries.claim()
    assert sifted.answers(first_addresses(entries))["listed"] > 0.98 * len(entries)
    sifted.write(dict.fromkeys(entries, FEW_SETS[1]))
    sifted.answers(sifted.edges(entries))
    assert sifted.passes_audit
