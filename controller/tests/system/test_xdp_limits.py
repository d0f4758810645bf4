"""Tests what XDP does for an egress port with limits, and which punts it does not police."""

import asyncio
import errno
import os
from collections import Counter

import pytest

from bench import bpf, frames, table
from fibmirror.kernel import prefix
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink.framing import Netlink
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import attach, libbpf
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.native import lib

# Tests that pin a CPU or flood one with packets never run beside each other.
pytestmark = pytest.mark.xdist_group("pinned")

MAC = 0x020000000001
WAY_OUT = 2
FLOOD = 200
PLAIN = "2001:db8:1::1"
ROUTES = tables.MAIN_ROUTES[Family.IPV6], 1
ROUTED = do.Routed(1, 0, do.Order.OTHER_FIRST, Reason.NO_ROUTE, 1, 0, 0, False, 7, view=0)
BASE = {
    (tables.INTERFACES, LOOPBACK): {InterfaceKey(0, 0x86DD, MAC): ROUTED},
    ROUTES: {prefix.parse("::/0"): do.UseNexthop(1)},
    (tables.NEXTHOPS, 1): {(): do.Group(((do.Via(1, 1500), 1),))},
    (tables.NEXTHOPS, 2): {(): do.Group(((do.Connected(2, 1500), 1),))},
    (tables.ADJACENCIES, 1): {(): do.Forward(WAY_OUT, 2, 0, MAC, MAC + 1)},
}


def frame(to, **fields):
    return frames.udp(
        table.TableFamily.IPV6, table.TableFamily.IPV6.parse(to), b"payload", **fields
    )


class Bench:
    """A device that test runs reach as if on the loopback."""

    def __init__(self):
        self.device = XdpDevice(0, ports=["lo"])
        asyncio.run(self.device.connect(print))

    def close(self):
        asyncio.run(self.device.close())

    def write(self, changes):
        asyncio.run(self.device.write(changes, {}))

    def counters(self):
        return Counter(asyncio.run(self.device.counters()))

    def send(self, sent):
        """The reason that was counted, and the frame as the program left it."""
        before, left = self.counters(), bpf.run_once(self.device.program_fd, sent)
        (reason,) = self.counters() - before
        return reason, left


@pytest.fixture(scope="module")
def namespace():
    with Namespace() as made:
        made.enable_forwarding()
        yield made


@pytest.fixture(scope="module")
def bench(namespace):
    with namespace.entered():
        made = Bench()
        made.write(BASE)
        yield made
        made.close()


@pytest.fixture
def limit(bench):
    def limited(traits, refuses, queues=0):
        bench.device.limits.set_traits({LOOPBACK: traits})
        bench.device.limits.set_refusals({WAY_OUT: (refuses, queues)})

    yield limited
    limited(0, 0)


def test_a_native_frame_is_padded_with_zeros_for_a_driver_that_would_send_it_short(bench, limit):
    header = frame(PLAIN)[:54]
    sent = header[:18] + bytes([0, 0, 59]) + header[21:] + b"\xee" * 6
    trimmed = bench.send(sent)[1]
    assert len(trimmed) == 54
    limit(lib.NATIVE_FRAME, lib.SHORT_FRAME)
    assert bench.send(sent) == (Reason.FORWARDED, trimmed + bytes(6))
    limit(lib.GENERIC_PIECES, lib.SHORT_FRAME)
    assert bench.send(sent) == (Reason.FORWARDED, trimmed)


def test_only_a_cpu_with_no_queue_on_the_way_out_punts(bench, limit):
    allowed = os.sched_getaffinity(0)
    if not (cpu := min(max(allowed), 254)):
        pytest.skip("the first CPU always has a queue")
    os.sched_setaffinity(0, {cpu})
    try:
        for queues, verdict in ((cpu, Reason.FOREIGN_LINK), (cpu + 1, Reason.FORWARDED)):
            limit(lib.NATIVE_FRAME | lib.HIGH_CPU, lib.HIGH_CPU, queues)
            assert bench.send(frame(PLAIN))[0] is verdict
    finally:
        os.sched_setaffinity(0, allowed)


def flood(bench, sent):
    asyncio.run(bench.device.police(1))
    before = bench.counters()
    bpf.repeat(bench.device.program_fd, FLOOD, sent)
    return bench.counters() - before


@pytest.mark.parametrize("reason", [Reason.NO_ROUTE, Reason.UNREACHABLE, Reason.UNRESOLVED])
def test_an_exception_is_policed_only_while_linux_would_not_forward_it(namespace, bench, reason):
    to = f"2001:db8:77::{reason.value}"
    action = do.UseNexthop(2) if reason is Reason.UNRESOLVED else do.Stop(reason)
    bench.write({ROUTES: {prefix.parse(to): action}})
    assert flood(bench, frame(to))[Reason.POLICED] > FLOOD // 2
    namespace.ip(f"""
        link add out{reason.value} up type veth
        neigh add {to} lladdr 02:00:00:00:00:09 dev out{reason.value}
        route add {to} dev out{reason.value}
    """)
    assert flood(bench, frame(to)) == {reason: FLOOD}
    assert flood(bench, frame(to, ttl=1))[Reason.POLICED] > FLOOD // 2


def test_an_expired_packet_is_not_policed_where_the_tables_may_lack_a_local_route(bench):
    bench.write({ROUTES: {prefix.parse("2001:db8:78::/48"): do.Stop(Reason.TABLE_FULL)}})
    assert flood(bench, frame("2001:db8:78::1", ttl=1)) == {Reason.TTL_EXPIRED: FLOOD}


def test_half_a_udp_header_which_linux_forwards_is_not_policed(bench):
    whole = frame(PLAIN)
    assert flood(bench, whole[:18] + b"\0\2" + whole[20:56]) == {Reason.MALFORMED: FLOOD}


@pytest.mark.parametrize(
    ("refused", "name", "kernel"), [(1, "fibmirror", "6.0"), (2, "fibmirror_flat", "5.18")]
)
def test_falling_back_to_an_older_program_is_said_and_remembered(
    monkeypatch, refused, name, kernel
):
    load, refusals = libbpf.Object.load, [OSError(errno.E2BIG, "")] * refused

    def refusing(loaded):
        if refusals:
            raise refusals.pop()
        load(loaded)

    monkeypatch.setattr(libbpf.Object, "load", refusing)
    with Namespace() as own, own.entered(), Netlink() as channel:
        for adopted in (False, True):
            started = Bench()
            attach.set_program(channel, LOOPBACK, started.device.program_fd, attach.GENERIC)
            (warning,) = started.device.health().warnings
            assert (started.device.adopted, os.strerror(errno.E2BIG) in warning) == (adopted, True)
            assert f"before {kernel}" in warning
            assert libbpf.program_identity(started.device.program_fd)[1] == name
            started.close()
