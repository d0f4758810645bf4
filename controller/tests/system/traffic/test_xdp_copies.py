"""Tests the XDP program's filters, rings and tallies by BPF_PROG_TEST_RUN, with no controller."""

import asyncio
import random
from contextlib import ExitStack

import pytest

from bench import bpf
from fibmirror.kernel import prefix
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import tap
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.native import lib
from fibmirror.traffic import copies, filters
from fibmirror.traffic.copies import CapturePlan, Purpose
from rig import frames

MAC = 0x020000000001
FILTERS = (
    "udp port 9",
    "tcp or ip6",
    "vlan 100 and net 10.0.0.0/9",
    "not src host 10.0.1.2 and less 90",
    "ether[len - 1] & 3 = 1",
    "ether[300:4] > 0x7fffffff",
    "(ip[2:2] - ((ip[0] & 0xf) << 2)) % 7 = 3",
    "ip[8] / ip[9] = 3 or (ip[8] * ip[4] ^ ip[5]) >> ip[6] > 9",
    "-ip[8] | ip[19] >= 0xffffffc1",
    " or ".join(f"host 198.18.0.{n}" for n in range(9, 200, 4)),
)


def frame(payload=b"x" * 58, tag=b""):
    packet = frames.udp("10.0.1.2", "198.18.0.9", payload)
    return frames.ethernet("02:00:00:00:00:01", "02:00:00:00:01:02", packet, tag)


@pytest.fixture(scope="module")
def loaded():
    with ExitStack() as stack:
        stack.enter_context(stack.enter_context(Namespace()).entered())
        device = XdpDevice(8 << 20, ports=["lo"])
        asyncio.run(device.connect(print))
        stack.callback(lambda: asyncio.run(device.close()))
        yield device


@pytest.fixture
def device(loaded):
    yield loaded
    watch(loaded)
    taken(loaded)


def watch(device, rate=0, capture=None):
    asyncio.run(device.tap.watch(rate, capture))


def taken(device):
    return [copy for some in iter(device.tap.take, []) for copy in some]


def test_the_program_and_the_controller_have_the_same_limits():
    assert tuple(Purpose) == (lib.COPY_SAMPLE, lib.COPY_IN, lib.COPY_OUT)
    ours = copies.SAMPLE_BYTES, copies.MAX_SNAP_LENGTH, filters.MAX_INSTRUCTIONS
    assert ours == (lib.SAMPLE_BYTES, lib.MAX_SNAP_LENGTH, lib.FILTER_INSTRUCTIONS)
    assert filters.MEMORY_WORDS == lib.FILTER_MEMORY


@pytest.mark.parametrize("expression", FILTERS, ids=lambda text: text[:30])
def test_a_filter_chooses_the_frames_that_libpcap_does(device, expression):
    chance, sent = random.Random(0), []
    for _ in range(400):
        tag = chance.choice((b"", b"", b"\x81\x00\x00\x64"))
        made = bytearray(frame(chance.randbytes(chance.choice((0, 40, 400))), tag))
        for _ in range(chance.randrange(6)):
            made[chance.randrange(12, 42)] = chance.choice((0, 6, chance.randrange(256)))
        sent.append(bytes(made[: chance.choice((len(made), chance.randrange(14, len(made))))]))
    program = filters.compiled(expression)
    watch(device, capture=CapturePlan(Purpose.IN, program=program))
    for each in sent:
        bpf.run_once(device.program_fd, each)
    expected = list(filter(filters.matcher(program), sent))
    assert 0 < len(expected) < len(sent)
    assert [copy.frame for copy in taken(device)] == expected


def test_each_frame_is_captured_or_counted_as_missed(device):
    before, sent = asyncio.run(device.tap.missed()).frames, frame(bytes(1400))
    watch(device, capture=CapturePlan(Purpose.IN))
    bpf.repeat(device.program_fd, 7000, sent)
    found, missed = taken(device), asyncio.run(device.tap.missed()).frames - before
    assert {copy.frame for copy in found} == {sent}
    assert (missed > 0, len(found) + missed) == (True, 7000)


@pytest.mark.parametrize(("rate", "sent", "error"), [(1, 3000, 0), (1000, 1_000_000, 0.12)])
def test_the_samples_stand_for_all_the_frames(device, rate, sent, error):
    watch(device, rate)
    bpf.repeat(device.program_fd, sent, whole := frame(bytes(400)))
    found = taken(device)
    assert {(x.weight, x.length, x.frame) for x in found} == {(rate, len(whole), whole[:128])}
    assert rate * len(found) == pytest.approx(sent, rel=error)


def test_the_copies_stop_when_no_controller_renews_them(device, monkeypatch):
    monkeypatch.setattr(tap, "_LEASE_NANOSECONDS", -(10**9))
    watch(device, 1, CapturePlan())
    bpf.repeat(device.program_fd, 10, frame())
    assert taken(device) == []


@pytest.mark.parametrize(
    "first",
    [
        1,
        *(lib.IN_LOW_RECEIVED - 1, lib.IN_LOW_RECEIVED),
        *(lib.IN_LOW_SENT - 2, lib.IN_LOW_SENT - 1),
        *(lib.IN_LOW_ADJACENCIES - 3, lib.IN_LOW_ADJACENCIES - 2),
        lib.INTERFACE_IDS - 3,
    ],
)
def test_every_id_has_a_tally_of_its_own(device, first):
    into, out, adjacency = first, first + 1, first + 2
    routed = do.Routed(1, 0, do.Order.OTHER_FIRST, Reason.NO_ROUTE, into, 0, 0, False, 7, view=0)
    entries = {
        (tables.INTERFACES, LOOPBACK): {
            InterfaceKey(0, tables.ETHER_TYPES[Family.IPV4], MAC): routed
        },
        (tables.MAIN_ROUTES[Family.IPV4], 1): {prefix.parse("0.0.0.0/0"): do.UseNexthop(1)},
        (tables.NEXTHOPS, 1): {(): do.Group(((do.Via(adjacency, 1500), 1),))},
        (tables.ADJACENCIES, adjacency): {(): do.Forward(2, out, 100, MAC, MAC + 1)},
    }
    before = asyncio.run(device.counters())[Reason.FORWARDED]
    asyncio.run(device.write(entries, {}))
    left = bpf.run_once(device.program_fd, frame())
    asyncio.run(device.write({x: dict.fromkeys(keys) for x, keys in entries.items()}, entries))
    counts = asyncio.run(device.traffic())
    assert len(left) == 104
    found = counts.by_interface[into], counts.by_way_out[out], counts.by_adjacency[adjacency]
    assert found == ((1, 100), (1, 104), (1, 104))
    assert asyncio.run(device.counters())[Reason.FORWARDED] == before + 1
