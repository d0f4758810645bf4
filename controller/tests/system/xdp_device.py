"""Runs the XDP device by itself: entries go in as values, and frames by BPF_PROG_TEST_RUN."""

import asyncio
import mmap
from contextlib import contextmanager

from bench import bpf, frames, table
from fibmirror.kernel import prefix
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.netlink.framing import Netlink
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Shape
from fibmirror.targets.xdp import attach, encoding, libbpf, readback, trie
from fibmirror.targets.xdp.device import XdpDevice

V4, V6 = Family
MAC = 0x020000000001
TRIE_BYTES = 10 << 20
SEARCH = 1, 0, do.Order.OTHER_FIRST, Reason.NO_ROUTE
ROUTED = do.Routed(*SEARCH, 1, 0, 0, False, 7, view=1)
ROUTES = {family: (tables.MAIN_ROUTES[family], 1) for family in Family}
SIDS = tables.LOCAL_SIDS, tables.sid_scope(1, Shape.OTHER)
# Shifts the destination, and sends the packet to nexthop 1 whatever the routes say.
SHIFT = do.ShiftSid(0, 0, do.Order.OTHER_FIRST, Reason.FORWARDED, 0, 1, 1, do.Csid.F32_16)
PLAIN, TUNNELLED, SID = "2001:db8:1::1", "2001:db8:2::1", "2001:db8:3:4::"


def only(member):
    return do.Group(((member, 1),))


BASE = {
    (tables.INTERFACES, LOOPBACK): {
        InterfaceKey(0, each, MAC): ROUTED for each in tables.ETHER_TYPES.values()
    },
    ROUTES[V6]: {
        prefix.parse("::/0"): do.UseNexthop(1),
        prefix.parse(TUNNELLED): do.UseNexthop(2),
        prefix.parse("2001:db8:ff::1"): do.Stop(Reason.LOCAL),
    },
    (tables.NEXTHOPS, 1): {(): only(do.Via(1, 1500))},
    (tables.NEXTHOPS, 2): {(): only(do.Stop(Reason.ENCAPSULATION))},
    (tables.ADJACENCIES, 1): {(): do.Forward(2, 2, 0, MAC, MAC + 1)},
    (tables.POLICIES, 2): {tables.id_key(1): only(do.Push(1, 1, 144))},
    (tables.TUNNELS, 1): {(): do.Encapsulate(5, 6, 63, do.Label.ZERO, 6, 5)},
    (tables.SEGMENT_LISTS, 1): {(): do.Segments(1, 2, 3, 4, 5, 6)},
    SIDS: {prefix.parse("2001:db8:3::/48"): SHIFT},
}


def frame(to, **fields):
    return frames.udp(
        table.TableFamily.IPV6, table.TableFamily.IPV6.parse(to), b"payload", **fields
    )


class Bench:
    """A device whose program is on the loopback of a namespace, where test runs arrive."""

    def __init__(self, trie_bytes=TRIE_BYTES, path=None, **settings):
        self.device = XdpDevice(trie_bytes, path, ports=["lo"], **settings)
        asyncio.run(self.device.connect(print))

    def attach(self):
        with Netlink() as channel:
            attach.set_program(channel, LOOPBACK, self.device.program_fd, attach.GENERIC)

    def close(self):
        asyncio.run(self.device.close())

    def write(self, changes):
        asyncio.run(self.device.write(changes, {}))

    def read(self):
        return asyncio.run(self.device.read())

    def differences(self, expected):
        return asyncio.run(self.device.differences(expected))

    def send(self, sent, metadata=0):
        """The reason that was counted, and the frame as the program left it."""
        before = asyncio.run(self.device.counters())
        left = bpf.run_once(self.device.program_fd, sent, metadata)
        (reason,) = (r for r, n in asyncio.run(self.device.counters()).items() if n != before[r])
        assert reason is Reason.FORWARDED or left == sent
        return reason, left

    def verdict(self, to, **fields):
        return self.send(frame(to, **fields))[0]

    @contextmanager
    def map(self, name):
        number, _ = libbpf.program_identity(self.device.program_fd)
        with libbpf.opened_program(number) as (_, maps):
            yield maps[name].fd

    @contextmanager
    def words(self):
        with self.map("trie") as fd, mmap.mmap(fd, TRIE_BYTES) as memory:
            yield memory

    def assert_holds(self, expected):
        """Also by the ranges of the route tries, which owe nothing to the builder's own check."""
        assert self.read() == expected
        assert self.differences(expected) == []
        with self.words() as words:
            for section in ROUTES.values():
                values = {k: encoding.value(a) for k, a in expected.get(section, {}).items()}
                assert trie.read_ranges(words, encoding.root(section)) == readback.ranges(values)
