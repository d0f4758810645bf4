"""Tests how the XDP device stores its tables, adopts them and repairs them."""

import asyncio
import gc
import mmap
import multiprocessing
import random
import time
from dataclasses import replace
from itertools import count

import pytest

from bench import bpf, frames, table
from fibmirror.kernel import prefix
from fibmirror.kernel.values import ANY_PORT, LOOPBACK
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey, RuleKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import encoding, libbpf, native, readback
from fibmirror.targets.xdp.native import lib
from rig.waiting import until
from system.xdp_device import (
    BASE,
    MAC,
    PLAIN,
    ROUTED,
    ROUTES,
    SEARCH,
    SHIFT,
    SID,
    SIDS,
    TRIE_BYTES,
    TUNNELLED,
    V4,
    V6,
    Bench,
    frame,
    only,
)

STARTS = [random.Random(n).randbytes(16) for n in range(1500)]


def batch(number):
    """Changes to every kind of table, apart from the entries of BASE. A third are removals."""
    chance = random.Random(number)

    def small():
        return chance.randrange(3, 20)

    def prefixes(size, many):
        starts = (each[:size] for each in chance.choices(STARTS[: 5 * many], k=many))
        return [prefix.make(b"\xa0" + s[1:], 8 + s[0] % (8 * size - 7)) for s in starts]

    def weights(member):
        return do.Group.of({member(): small() for _ in range(chance.randrange(1, 4))})

    def some(keys, *choices):
        return {key: chance.choice((*choices, *choices, None)) for key in keys}

    routes = do.UseNexthop(small(), True), do.Throw(), do.Stop(Reason.BLACKHOLE)
    anywhere = prefix.everything(4)
    rules = [RuleKey(anywhere, anywhere, (0, 0), (n, 255), ANY_PORT, (0, n), n) for n in range(4)]
    sid = do.Decapsulate(*SEARCH, 0, 0, small(), small(), True)
    return {
        ROUTES[V4]: some(prefixes(4, 300), *routes),
        ROUTES[V6]: some(prefixes(16, 300), *routes, do.UseSubtree(small())),
        (tables.NEIGHBOURS[V4], small()): some(prefixes(4, 2), do.UseAdjacency(small())),
        (tables.BUCKETS, small()): some(prefixes(2, 2), do.Via(3, 900), do.Connected(4, 9000)),
        (tables.REVERSE_HOPS, small()): some([tables.id_key(small())], do.Accept()),
        (tables.RP_FILTERS, small()): some([()], do.RpFilter(True)),
        (tables.NEXTHOPS, small()): some([()], weights(lambda: do.Via(small(), 1500))),
        (tables.ADJACENCIES, small()): some([()], do.Forward(small(), 3, 4, MAC, small())),
        (tables.RULES[V4], small()): some(rules, do.Search(small(), 0, *SEARCH[2:])),
        (tables.INTERFACES, 2 + (small() % 2 << 16)): some(
            [InterfaceKey(small(), 0x800, MAC)], replace(ROUTED, view=small())
        ),
        (tables.LOCAL_SIDS, small()): some(prefixes(16, 4), sid, do.Shadow()),
        (tables.POLICIES, small()): some(
            [tables.id_key(small())], weights(lambda: do.Push(small(), 0xC000, 40))
        ),
        (tables.TUNNELS, small()): some([()], do.Insert(small() << 100, 2)),
        (tables.SEGMENT_LISTS, small()): some([()], do.Segments(*range(small() % 6 + 1))),
    }


def copied(entries):
    return {section: dict(each) for section, each in entries.items()}


@pytest.fixture
def forkable():
    """A child must not collect earlier tests' gRPC objects: they wait for threads that it lacks."""
    gc.freeze()
    yield
    gc.unfreeze()


def churn(first, done):
    bench = Bench()
    for number in count(first):
        bench.write(batch(number))
        done.value = number + 1
        bench.device.housekeep()


@pytest.mark.usefixtures("forkable")
def test_a_controller_that_is_killed_as_it_writes_leaves_whole_batches_to_the_next(
    running_xdp, start_xdp
):
    expected, applied, chance = copied(BASE), 0, random.Random(0)
    packets = [frame(to) for to in (PLAIN, TUNNELLED, SID)]
    answers = list(map(running_xdp.send, packets))
    assert [(reason, len(left)) for reason, left in answers] == [
        (Reason.FORWARDED, len(packets[0]) + growth) for growth in (0, 144, 0)
    ]
    running_xdp.close()
    fork = multiprocessing.get_context("fork")
    for _ in range(10):
        done = fork.RawValue("q", applied)
        child = fork.Process(target=churn, args=(applied, done))
        child.start()
        try:
            until(lambda: done.value > applied + 3 or not child.is_alive(), "some writes", 120)  # noqa: B023
            time.sleep(chance.random() / 100)
        finally:
            child.kill()
            child.join()
        assert child.exitcode == -9

        heir = start_xdp()
        assert heir.device.adopted
        for number in range(applied, done.value):
            readback.overlay(expected, batch(number))
        applied = done.value
        if heir.read() != expected:
            readback.overlay(expected, batch(applied))
            applied += 1
        heir.assert_holds(expected)
        assert list(map(heir.send, packets)) == answers
        heir.close()
    by_sid = asyncio.run(start_xdp().device.traffic()).by_sid
    assert {number: tally.packets for number, tally in by_sid.items()} == {1: 11}


def test_a_batch_that_reached_only_the_ledger_is_finished_by_the_next_controller(
    running_xdp, start_xdp, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("fibmirror.targets.xdp.store.XdpTables.apply", lambda *_: None)
        running_xdp.write(batch(0))
    running_xdp.close()
    expected = copied(BASE)
    readback.overlay(expected, batch(0))
    start_xdp().assert_holds(expected)


def test_adoption_writes_no_word_and_frees_what_it_should(running_xdp, start_xdp):
    for number in range(5):
        running_xdp.write(batch(number))
    with running_xdp.words() as words:
        before, used = words[:], running_xdp.device.health().memory["trie_bytes"]
        running_xdp.close()
        heir = start_xdp()
        assert words[:] == before
    assert heir.device.health().memory["trie_bytes"] == used


def test_the_ledger_stays_short_under_churn(running_xdp, start_xdp):
    expected, sizes = copied(BASE), []
    for number in range(100):
        running_xdp.write(batch(number))
        readback.overlay(expected, batch(number))
        running_xdp.device.housekeep()
        sizes.append(running_xdp.device.health().memory["ledger_bytes"])
    assert max(sizes) < 60 * (sizes[1] - sizes[0])
    running_xdp.close()
    start_xdp().assert_holds(expected)


def test_a_ledger_that_found_no_room_is_not_adopted_until_it_is_written_again(
    running_xdp, start_xdp, monkeypatch
):
    def refuse(*_):
        raise OSError

    blackhole = {ROUTES[V6]: {prefix.parse(PLAIN): do.Stop(Reason.BLACKHOLE)}}
    with monkeypatch.context() as patch:
        patch.setattr(libbpf, "update", refuse)
        running_xdp.write(blackhole)
    assert running_xdp.verdict(PLAIN) is Reason.BLACKHOLE
    assert "ledger" in running_xdp.device.health().warnings[0]
    assert not start_xdp().device.adopted
    running_xdp.device.housekeep()
    running_xdp.close()
    assert start_xdp().read() == BASE | {ROUTES[V6]: BASE[ROUTES[V6]] | blackhole[ROUTES[V6]]}


@pytest.mark.parametrize("difference", ["object", "size", "ledger"])
def test_other_state_is_left_alone(running_xdp, start_xdp, difference, tmp_path):
    other = tmp_path / "other.o"
    other.write_bytes(native.OBJECT.read_bytes() + bytes(difference == "object"))
    if difference == "ledger":
        with running_xdp.map("ledger") as fd:
            page = libbpf.lookup(fd, bytes(8), lib.LEDGER_PAGE_BYTES)
            libbpf.update(fd, bytes(8), page.replace(b"tunnels", b"tunnelz"))
    new = start_xdp(TRIE_BYTES << (difference == "size"), other)
    assert (new.device.adopted, new.read()) == (False, {})
    running_xdp.assert_holds(BASE)


def test_reading_repairs_what_someone_else_changed(running_xdp):
    right = running_xdp.send(frame(TUNNELLED))
    stray, tunnel = encoding.root((tables.NEXTHOPS, 9)), encoding.root((tables.TUNNELS, 1))
    with running_xdp.words() as memory, memoryview(memory).cast("Q") as words:
        words[stray] = words[encoding.root(SIDS)]
        words[encoding.root(ROUTES[V6])] = 0xFFFF_FFFF_FFFF_FFF9
        with running_xdp.map("records") as fd, mmap.mmap(fd, 64 * lib.RECORDS) as records:
            records.seek(64 * (words[tunnel] >> 32))
            records.write(bytes(64))
    damaged = {(tables.NEXTHOPS, 9), (tables.TUNNELS, 1), ROUTES[V6]}
    assert {each.section for each in running_xdp.differences(BASE)} == damaged
    assert {
        at for at, installed in running_xdp.read().items() if installed != BASE[at]
    } == damaged & BASE.keys()
    running_xdp.assert_holds(BASE)
    assert running_xdp.send(frame(TUNNELLED)) == right


def test_a_large_ipv4_table_is_read_through_its_fans_and_repaired(start_xdp):
    def verdict(to):
        return bench.send(
            frames.udp(table.TableFamily.IPV4, table.TableFamily.IPV4.parse(to), b"")
        )[0]

    routes = {(n << 16 | 24).to_bytes(5, "big"): do.UseNexthop(1) for n in range(1 << 16, 5 << 14)}
    routes[prefix.parse("1.0.5.0/24")] = do.Stop(Reason.BLACKHOLE)
    routes[prefix.parse("1.1.5.128/25")] = do.Stop(Reason.LOCAL)
    routes[prefix.parse("1.2.5.0/24")] = do.UseNexthop(300)
    expected = BASE | {ROUTES[V4]: routes, (tables.NEXTHOPS, 300): {(): only(do.Via(1, 20))}}
    bench = start_xdp(24 << 20)
    bench.write(expected)
    bench.attach()
    verdicts = {
        **dict.fromkeys(("1.0.4.1", "1.1.5.1", "1.2.4.1"), Reason.FORWARDED),
        "1.0.5.1": Reason.BLACKHOLE,
        "1.1.5.129": Reason.LOCAL,
        "1.2.5.1": Reason.TOO_BIG,
        "9.0.0.1": Reason.NO_ROUTE,
    }
    assert {to: verdict(to) for to in verdicts} == verdicts
    # A nexthop that does not exist, for 1.0.4.0/24 alone.
    with (
        bench.map("trie") as fd,
        mmap.mmap(fd, 24 << 20) as memory,
        memoryview(memory).cast("Q") as words,
    ):
        fan = words[words[encoding.root(ROUTES[V4])] % 2**32 // 8 + 0x0100] % 2**32 // 8
        words[fan + 1] |= 8 << 4 * 64 // 12
    assert verdict("1.0.4.1") is Reason.SYNCING
    assert [each.section for each in bench.differences(expected)] == [ROUTES[V4]]
    bench.close()
    bench = start_xdp(24 << 20)
    assert bench.device.adopted
    assert {to: verdict(to) for to in verdicts} == verdicts


def test_differences_name_each_entry(running_xdp):
    wanted, extra = copied(BASE), prefix.parse("::1")
    wanted[ROUTES[V6]][extra] = do.Throw()
    wanted[tables.NEXTHOPS, 1] = {(): only(do.Via(2, 1500))}
    del wanted[tables.TUNNELS, 1]
    found = {each[:2] for each in running_xdp.differences(wanted)}
    assert found == {(ROUTES[V6], extra), ((tables.NEXTHOPS, 1), ()), ((tables.TUNNELS, 1), ())}


def test_whatever_finds_no_record_is_punted_until_there_is_one(start_xdp):
    any6 = prefix.everything(16)
    rule = RuleKey(any6, any6, (0, 0), (0, 0), ANY_PORT, ANY_PORT)
    interface = {InterfaceKey(0, 0x86DD, MAC): replace(ROUTED, rule_set=1)}
    wanted = BASE | {
        (tables.INTERFACES, LOOPBACK): interface,
        (tables.RULES[V6], 1): {rule: do.Search(*SEARCH)},
    }
    bench = start_xdp(records=8)
    bench.write(wanted)
    for section in (each for each in wanted if each[0] in encoding.WITH_RECORDS):
        bench.write({section: dict.fromkeys(wanted[section])})
        bench.device.housekeep()
        fillers = {(tables.TUNNELS, n): {(): do.Insert(n, 1)} for n in range(2, 10)}
        bench.write(fillers)
        bench.device.housekeep()
        bench.write({section: wanted[section]})
        to = SID if section == SIDS else TUNNELLED
        assert bench.verdict(to) is Reason.TABLE_FULL, section
        assert section[0].name in bench.device.health().warnings[0]
        assert bench.differences(wanted | fillers) == []
        bench.write({each: {(): None} for each in fillers})
        bench.device.housekeep()
        assert (bench.verdict(to), bench.device.health().warnings) == (Reason.FORWARDED, [])


def test_a_sid_that_finds_no_room_in_the_trie_is_punted_and_never_routed(start_xdp):
    bench, chance = start_xdp(0), random.Random(0)
    bench.write(BASE)
    sids = [b"\x30" + chance.randbytes(15) for _ in range(20_000)]
    bench.write({SIDS: dict.fromkeys(map(prefix.host, sids), SHIFT)})
    verdicts = {}
    for sid in sids[::100]:
        verdicts[sid], left = bench.send(frame(prefix.show_address(sid)))
        assert verdicts[sid] is Reason.TABLE_FULL or left[38:54] == sid[:4] + sid[6:] + bytes(2)
    assert set(verdicts.values()) == {Reason.FORWARDED, Reason.TABLE_FULL}
    bench.device.housekeep()
    bench.write({SIDS: dict.fromkeys(prefix.host(each) for each in sids if each not in verdicts)})
    bench.device.housekeep()
    assert {bench.verdict(prefix.show_address(sid)) for sid in verdicts} == {Reason.FORWARDED}


def test_a_packet_with_no_headroom_for_its_tunnel_is_punted_unchanged(running_xdp):
    try:
        reason, _ = running_xdp.send(frame(TUNNELLED), metadata=128)
    except OSError:
        pytest.skip("this kernel's test runs cannot take up the headroom")
    assert reason is Reason.TOO_BIG


def test_a_flood_of_expired_packets_is_policed_but_those_for_the_router_are_not(running_xdp):
    asyncio.run(running_xdp.device.police(1))
    began = time.monotonic()
    bpf.repeat(running_xdp.device.program_fd, 10_000, frame(PLAIN, ttl=1))
    bpf.repeat(running_xdp.device.program_fd, 100, frame("2001:db8:ff::1", ttl=1))
    bpf.repeat(running_xdp.device.program_fd, 100, frame("2001:db8:ff::1"))
    counts = asyncio.run(running_xdp.device.counters())
    assert 101 <= counts[Reason.TTL_EXPIRED] <= 101 + time.monotonic() - began
    assert counts[Reason.POLICED] + counts[Reason.TTL_EXPIRED] == 10_100
    assert counts[Reason.LOCAL] == 100


def test_the_trie_is_no_longer_full_once_what_it_left_out_is_removed(start_xdp):
    bench, chance, section = start_xdp(trie_bytes=1), random.Random(0), ROUTES[V6]
    hosts = [prefix.host(chance.randbytes(16)) for _ in range(30_000)]
    bench.write({section: dict.fromkeys(hosts, do.UseNexthop(1))})
    for _ in range(2):
        bench.device.housekeep()
    left_out = [each for each in hosts if bench.device.is_route_left_out(section, each)]
    assert left_out
    assert any("--trie-mib" in each for each in bench.device.health().warnings)
    bench.write({section: dict.fromkeys(left_out)})
    bench.device.housekeep()
    assert not any("--trie-mib" in each for each in bench.device.health().warnings)
