"""A real dump that skips routes, because others are deleted between two of its datagrams."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.linux import routes
from fibmirror.linux.netlink import Netlink
from fibmirror.linux.watcher import Watcher
from rig.namespace import Namespace

PREFIXES = [f"198.18.0.{n}/32" for n in range(200)]
METRICS = range(1, 24)


def test_an_ipv4_route_that_a_dump_skips_is_kept(monkeypatch):
    dump_raw, sizes = Netlink.dump_raw, []

    def interrupted(channel, kind, body, *size):
        if kind != routes.GET_ROUTE or body[0] != Family.IPV4:
            return dump_raw(channel, kind, body, *size)
        real = channel._socket

        def receive(size):
            if len(sizes) == 1:
                router.ip("\n".join(f"route del {each} metric 1" for each in PREFIXES))
            sizes.append(size)
            return real.recv(size)

        channel._socket = SimpleNamespace(send=real.send, recv=receive, close=real.close)
        return dump_raw(channel, kind, body, *size)

    async def resync():
        with closing(Watcher(1 << 20)) as watcher:
            watcher.wake = watcher.read
            await watcher.resync()
            monkeypatch.setattr(Netlink, "dump_raw", interrupted)
            await watcher.resync()
            return watcher.state

    with Namespace() as router, router.entered():
        router.ip("\n".join(f"route add throw {p} metric {m}" for p in PREFIXES for m in METRICS))
        state = asyncio.run(resync())

    held = state.routes.tables[Family.IPV4, MAIN_TABLE].values()
    assert [[r.metric for r in each.routes] for each in held] == [[*METRICS[1:]]] * len(PREFIXES)
    assert state.doubt
