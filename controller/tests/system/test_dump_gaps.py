"""Tests a real dump that skips routes, because others are deleted between two datagrams."""

import asyncio
from contextlib import closing

from fibmirror.kernel import prefix
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink import fetch
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.gaps import DATAGRAM_SIZES
from fibmirror.netlink.receiver import Receiver
from fibmirror.netlink.watcher import Watcher

PREFIXES = [f"198.18.0.{n}/32" for n in range(200)]
METRICS = range(1, 24)


def test_an_ipv4_route_that_a_dump_skips_is_kept(monkeypatch):
    waiting, parts = Receiver.waiting, []

    def interrupted(receiver, handle):
        if not parts:
            router.ip("\n".join(f"route del {each} metric 1" for each in PREFIXES))
        parts.append(waiting(receiver, handle))
        return parts[-1]

    async def resync():
        with closing(Watcher(1 << 20)) as watcher:
            watcher.wake = watcher.read
            await watcher.resync()
            monkeypatch.setattr(Receiver, "waiting", interrupted)
            await watcher.resync()
            return watcher.state

    with Namespace() as router, router.entered():
        router.ip("\n".join(f"route add throw {p} metric {m}" for p in PREFIXES for m in METRICS))
        state = asyncio.run(resync())

    installed = state.routes.tables[Family.IPV4, MAIN_TABLE].values()
    assert [[r.metric for r in each.routes] for each in installed] == [[*METRICS[1:]]] * len(
        PREFIXES
    )
    assert state.resync_reason


def throws(numbers):
    return "\n".join(f"route add throw 198.18.{n >> 8}.{n & 255}/32" for n in numbers)


def test_a_table_that_an_overrun_hid_is_taken_whole_and_later_events_change_it():
    key = Family.IPV4, MAIN_TABLE

    async def follow():
        with closing(Watcher(1 << 16)) as watcher:
            watcher.wake, tables = watcher.read, watcher.state.routes
            await watcher.resync()
            before = tables.tables[key]
            router.ip(throws(range(1, 12_000)))
            while not watcher.read():
                pass
            assert watcher.state.resync_reason == "events were lost"
            await watcher.resync()
            assert tables.tables[key] is not before
            assert len(tables.table(key)) == len(set(tables.changed[key])) == 12_000
            router.ip(throws(range(12_000, 12_010)) + "\nroute del 198.18.0.0/32")
            assert watcher.read()
            tables.catch_up()
            assert len(tables.table(key)) == 12_009
            assert not watcher.state.resync_reason

    with Namespace() as router, router.entered():
        router.ip(throws([0]))
        asyncio.run(follow())


def test_a_dump_during_which_too_much_changed_undoes_nothing_and_is_taken_again(monkeypatch):
    everything, key = fetch.everything, (Family.IPV4, MAIN_TABLE)

    def followed_by_changes(*arguments):
        dump = everything(*arguments)
        router.ip(throws(range(100)))
        return dump

    async def follow():
        with closing(Watcher(1 << 20)) as watcher:
            watcher.wake, tables = watcher.read, watcher.state.routes
            await watcher.resync()
            with monkeypatch.context() as patch:
                patch.setattr("fibmirror.netlink.watcher._MAX_JOURNAL", 1000)
                patch.setattr(fetch, "everything", followed_by_changes)
                await watcher.resync()
            tables.catch_up()
            assert watcher.state.resync_reason == "too much changed during the last one"
            assert (watcher.resyncs, len(tables.table(key))) == (0, 100)
            await watcher.resync()
            assert (watcher.resyncs, len(tables.table(key)), watcher.state.resync_reason) == (
                1,
                100,
                "",
            )

    with Namespace() as router, router.entered():
        asyncio.run(follow())


def test_a_wide_ipv6_multipath_route_does_not_end_the_dump():
    with Namespace() as router:
        router.ip("link add e1 up type veth peer name w1\nlink set w1 up")
        hops = (f"route append 2001:db8::/32 via fe80::{n:x} dev e1" for n in range(1, 201))
        router.ip("\n".join([*hops, "route add blackhole 2001:db9::/32"]))
        with router.entered(), Netlink() as channel:
            state = fetch.everything(channel, min(DATAGRAM_SIZES)).reader.state
    main = Family.IPV6, MAIN_TABLE
    assert len(state.routes.get(main, prefix.parse("2001:db8::/32"))[0].hops) == 200
    assert state.routes.get(main, prefix.parse("2001:db9::/32"))
