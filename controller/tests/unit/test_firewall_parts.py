"""The firewall's sets of numbers, its tables of prefixes and its slices, against plain searches."""

import random
from array import array
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from fibmirror.firewall.cubes import AddressGroup
from fibmirror.firewall.set_tables import SetTable
from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import FirewallKey
from fibmirror.kernel.nftables import Element, Name, NftFamily, NftSet
from fibmirror.kernel.values import Family
from fibmirror.targets.xdp import slices
from fibmirror.targets.xdp.native import ffi, lib

numbers = st.frozensets(st.integers(0, 19))


@given(numbers, numbers)
def test_intervals_act_as_sets_and_equal_sets_are_equal(one, other):
    a, b = intervals.of(one), intervals.of(other)
    assert set(intervals.numbers(a)) == one
    assert {n for n in range(21) if intervals.contains(a, n)} == one
    assert intervals.union([a, b]) == intervals.of(one | other)
    assert intervals.intersection(a, b) == intervals.of(one & other)
    assert intervals.difference(a, b) == intervals.of(one - other)
    assert intervals.complement(a, 20) == intervals.of(set(range(20)) - one)


def address(number):
    return bytes([10, 0, 0, number])


@settings(deadline=None)
@given(st.lists(st.lists(st.tuples(*[st.integers(0, n) for n in (2, 7, 31, 31)]), max_size=6)))
def test_the_longest_prefix_has_the_bits_of_exactly_the_sets_that_hold_an_address(rounds):
    sets = [NftSet(Name(NftFamily.INET, "t", f"s{n}"), (n, 0), 4, elements={}) for n in range(3)]
    groups, table, entries = [AddressGroup(named=each) for each in sets], SetTable(4), {}
    bits = table.choose(groups, {})
    for changes in rounds:
        for which, block, first, last in changes:
            ends = address(32 * block + first), address(32 * block + last)
            sets[which].put(bytes([block]), Element(*ends) if first <= last else None)
        table.follow({})
        for each in sets:
            each.journal.clear()
        entries = {key: x for key, x in (entries | table.take_changes()).items() if x}
        for n in range(256):
            covering = [key for key in entries if (n ^ key[3]) >> 32 - key[4] == 0]
            found = entries[max(covering, key=lambda key: key[4])] if covering else 0
            assert found == sum(
                1 << bits[group]
                for group in groups
                if any(x.first <= address(n) <= x.last for x in group.named.elements.values())
            )


def search(blocks, packet):
    """As classifier.h does. Also gives how many slices it read."""
    key, steps = ffi.new("struct firewall_key *"), 0
    key.traits, key.protocol = packet["opaque"] * lib.TRAIT_OPAQUE, packet["protocol"]
    memory = ffi.buffer(key)
    for name, size in (("destination", 4), ("destination_ports", 2)):
        start = ffi.offsetof("struct firewall_key", name)
        memory[start : start + size] = packet[name].to_bytes(size, "big")
    for actions, *rest in blocks:
        left = -1
        for each in (ffi.from_buffer("struct slice *", raw) for raw in rest):
            steps += 1
            left &= int.from_bytes(ffi.buffer(each.rows[memory[each.offset][0]]), "little")
            if not left & int.from_bytes(ffi.buffer(each.open), "little"):
                break
        if left:
            return array("I", actions)[(left & -left).bit_length() - 1], steps
    return None, steps


def matches(key, packet):
    first, last = key.destination_ports
    masked = ((getattr(key, name), packet[name]) for name in ("destination", "protocol", "opaque"))
    return first <= packet["destination_ports"] <= last and all(
        value == found & mask for (value, mask), found in masked
    )


def test_slices_find_the_first_row_that_matches():
    rng, ports = random.Random(1), (0, 80, 255, 256, 1000, 65535)
    hosts = [rng.getrandbits(32) for _ in range(100)]

    def row():
        mask = -1 << rng.choice((0, 4, 8, 20)) & 0xFFFFFFFF
        return FirewallKey(
            destination=(rng.choice(hosts) & mask, mask),
            protocol=rng.choice(((0, 0), (6, 255), (17, 255))),
            opaque=rng.choice(((0, 0), (0, 1), (1, 1))),
            destination_ports=tuple(sorted(rng.choices(ports, k=2))),
        )

    rows = [(row(), 2 + n) for n in range(600)]
    blocks, winners = slices.encode(rows, Family.IPV4).blocks, set()
    assert len(blocks) > 3
    for _ in range(1000):
        packet = {
            "destination": rng.choice(hosts) ^ rng.choice((0, 0, 1, 16, 256)),
            "protocol": rng.choice((1, 6, 17)),
            "opaque": rng.randrange(2),
            "destination_ports": max(rng.choice(ports) - rng.randrange(2), 0),
        }
        wanted = next((action for key, action in rows if matches(key, packet)), None)
        assert search(blocks, packet)[0] == wanted
        winners.add(wanted)
    assert len(winners) > 100


def test_a_packet_that_no_rule_is_about_reads_few_slices():
    rows = [
        (FirewallKey(destination=(0x0A000000 + n, 0xFFFFFFFF), destination_ports=(n, n)), 2)
        for n in range(200)
    ]
    blocks = slices.encode([*rows, (FirewallKey(), 3)], Family.IPV4).blocks
    packet = {"destination": 0xC0000201, "protocol": 6, "opaque": 0, "destination_ports": 443}
    assert search(blocks, packet) == (3, 1)


def test_the_rows_of_one_rule_merge_and_match_as_before():
    """As for `icmp code != 0` with a list of protocols and a range of addresses."""
    keys = [
        FirewallKey(
            destination=(host, 0xFFFFFFFF),
            protocol=(protocol, 255),
            destination_ports=(kind << 8 | 1, kind << 8 | 255),
        )
        for host in (1, 2, 3, 0x0100, 0x0205)
        for protocol in (1, 6, 17)
        for kind in range(0, 256, 2)
    ]
    first = FirewallKey(destination=(2, 0xFFFFFFFF), protocol=(6, 255))
    rows = [(first, 2), *((key, 3) for key in keys), (FirewallKey(), 4)]
    rows = [(key._replace(priority=len(rows) - n), action) for n, (key, action) in enumerate(rows)]
    encoded = slices.encode(rows, Family.IPV4)
    assert len(encoded.blocks) == 1
    assert not list(encoded.from_block(1))
    for host, protocol, port in product(
        (0, 1, 2, 5, 0x0100, 0x0101, 0x0200, 0x0205), (1, 6, 7), (0, 1, 0x0101, 0x0200, 0xFEFF)
    ):
        packet = {"destination": host, "protocol": protocol, "opaque": 0, "destination_ports": port}
        assert search(encoded.blocks, packet)[0] == next(
            x for key, x in rows if matches(key, packet)
        )
