"""Compares the usual XDP build, whose express path takes most packets, with the portable one."""

import asyncio
import random
import struct
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest

from bench import bpf, frames
from bench.table import TableFamily
from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import AddressSide, FirewallKey
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink.framing import Netlink
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.firewall_tables import FIREWALL, SETS, ZONES
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import arrays, attach, structs
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.native import lib
from guest import machine

V4, V6 = Family
MAC = 0x020000000001
ROUTED = do.Routed(1, 0, do.Order.OTHER_FIRST, Reason.NO_ROUTE, 1, 0, 0, False, 7, view=1)
# By VLAN. Table 2 has only the first route, by another nexthop.
INTERFACES = {
    0: ROUTED,
    5: replace(ROUTED, interface=3, other_table=2),
    6: replace(ROUTED, interface=4, other_table=2, order=do.Order.MAIN_FIRST | do.Order.MAIN_SKIP),
    7: replace(ROUTED, interface=2),
    8: do.Stop(Reason.FOREIGN_LINK),
    10: replace(ROUTED, interface=6, firewall=1, zone=1),
    12: replace(ROUTED, interface=8, inspected=do.Inspected(15)),
    11: replace(ROUTED, interface=7, view=2),
}
ROUTES = (
    do.UseNexthop(1),
    do.UseNexthop(1, is_short=True),
    *map(do.UseNexthop, (2, 3, 4, 5, 6, 9)),
    do.Stop(Reason.BLACKHOLE),
    do.Throw(),
)


def address(family, route, host=1):
    return f"10.0.{route}.{host}" if family is V4 else f"2001:db8:{route}::{host}"


def tunnels():
    """Nexthops 5 and 6 have one segment each, of which only the second has an SRH."""
    made = {(tables.SEGMENT_LISTS, 6): {(): do.Segments(0xFC01 << 112 | 6 << 64, 0, 0, 0, 0, 0)}}
    for number, sid, count in ((5, 0xFC02 << 112 | 5, 0), (6, 0xFC01 << 112 | 6 << 64, 1)):
        push = do.Push(number, 2, 40 + 24 * count)
        made[tables.NEXTHOPS, number] = {(): do.Group(((do.Stop(Reason.ENCAPSULATION), 1),))}
        made[tables.POLICIES, number] = {tables.id_key(1): do.Group(((push, 1),))}
        made[tables.TUNNELS, number] = {(): do.Encapsulate(9, sid, 63, do.Label.HASH, count, 0)}
    return made


def firewall():
    """Drops what leaves in zone 2, or else comes from a set that is large enough for a sieve."""
    rows = {
        FirewallKey(out_zone=(2, 2), priority=3): do.Intercept(Reason.FILTERED, 1),
        FirewallKey(source_sets=(1, 1), priority=2): do.Intercept(Reason.FILTERED, 2),
        FirewallKey(priority=1): do.Permit(3),
    }
    made = {(ZONES, 1): {tables.id_key(n): do.InZone(1 + (n == 5)) for n in (0, 2, 5)}}
    for family in Family:
        listed = [address(family, 1, 3), *(address(family, 99, n) for n in range(200))]
        made[FIREWALL[family], 1] = rows
        made[SETS[family, AddressSide.SOURCE], 0] = {prefix.parse(x): do.InSets(1) for x in listed}
    return made


def state():
    made = {
        (tables.INTERFACES, LOOPBACK): {
            InterfaceKey(vlan, each, MAC): action
            for each in tables.ETHER_TYPES.values()
            for vlan, action in INTERFACES.items()
        },
        (tables.NEXTHOPS, 1): {(): do.Group(((do.Via(1, 1500), 1),))},
        (tables.NEXTHOPS, 2): {(): do.Group(((do.Via(1, 1500), 1), (do.Via(2, 1500), 1)))},
        (tables.NEXTHOPS, 3): {(): do.Group(((do.Via(2, 1500), 1),))},
        (tables.NEXTHOPS, 4): {(): do.Group(((do.Via(1, 30), 1),))},
        (tables.ADJACENCIES, 1): {(): do.Forward(2, 2, 0, MAC, MAC + 1)},
        (tables.ADJACENCIES, 2): {(): do.Forward(3, 5, 77, MAC, MAC + 2)},
    }
    for family, length in ((V4, 24), (V6, 48)):
        keys = [prefix.parse(f"{address(family, n, 0)}/{length}") for n in range(len(ROUTES))]
        made[tables.MAIN_ROUTES[family], 1] = dict(zip(keys, ROUTES, strict=True))
        made[tables.OTHER_ROUTES[family], 2] = dict.fromkeys(keys[:2], do.UseNexthop(3))
        local = {prefix.parse(address(family, 0, 2)): do.Stop(Reason.LOCAL)}
        made[tables.DESTINATION_SCREEN[family], 0] = made[tables.SOURCE_SCREEN[family], 0] = local
    return made | tunnels() | firewall()


def frame(chance):
    """Mostly sound, and else wrong in a way that one of the program's tests must notice."""
    family = chance.choice((V4, V6))
    kind = TableFamily[family.name]
    to, sender = (address(family, chance.randrange(n), chance.randint(1, 9)) for n in (11, 2))
    whole = bytearray(
        frames.udp(kind, kind.parse(to), chance.randbytes(chance.choice((0, 5, 18, 40))))
    )
    start = 26 if family is V4 else 22
    whole[start : start + family.size] = kind.pack(kind.parse(sender))
    if chance.random() < 0.5:
        telling = 0, 1, 2, 4, 6, 17, 20, 23, 24, 41, 43, 44, 58, 0x20, 0x44, 0x46, 0x55, 0x70
        whole[chance.randrange(24)] = chance.choice(telling)
    if family is V4 and chance.random() < 0.95:
        # The id makes the checksum right, which may be one whose update carries.
        checksum = chance.choice((0, 0xFEFF, 0xFF00, 0xFFFF, chance.getrandbits(16)))
        whole[18:20], whole[24:26] = bytes(2), checksum.to_bytes(2, "big")
        whole[18:20] = (-sum(struct.unpack("!10H", whole[14:34])) % 0xFFFF).to_bytes(2, "big")
    if chance.random() < 0.5:
        whole[12:12] = struct.pack("!HH", 0x8100, chance.choice([*INTERFACES, 9]))
    change = chance.choice((0, 0, 0, 0, 3, -1, -chance.randrange(20)))
    return bytes(whole[: len(whole) + change] + bytes(max(change, 0)))


@pytest.fixture
def own():
    with Namespace() as namespace, namespace.entered():
        yield namespace


@pytest.fixture
def start(own, monkeypatch):
    def started(portable=False):
        with monkeypatch.context() as patch:
            if portable:
                patch.setattr(arrays, "LARGEST_DIRECT", 0)
            device = XdpDevice(16 << 20)
            asyncio.run(device.connect(print))
        stack.callback(lambda: asyncio.run(device.close()))
        asyncio.run(device.write(state(), {}))
        assert device.health().warnings == []
        return device

    with ExitStack() as stack:
        yield started


def outcome(device):
    chance = random.Random(0)
    left = [bpf.run_once(device.program_fd, frame(chance)) for _ in range(10_000)]
    return left, *map(asyncio.run, (device.counters(), device.hits(None), device.traffic()))


def test_both_builds_do_the_same_with_every_frame_and_a_wrong_express_path_would_not(
    start, monkeypatch
):
    _, counts, hits, _ = whole = outcome(start(portable=True))
    assert counts[Reason.FIREWALL]
    assert hits.keys() == {1, 2, 3}
    assert counts[Reason.FORWARDED] > 500
    assert len(+Counter(counts)) >= 12
    assert outcome(start()) == whole
    monkeypatch.setattr(structs, "_first_root", lambda *_: lib.MAIN_IPV4_ROUTES + 1)
    assert outcome(start()) != whole


def test_a_port_never_takes_the_interface_of_another_with_the_same_low_bits(own, start):
    device, port = start(), LOOPBACK + lib.PORT_SCOPES
    own.ip(f"link add high index {port} type veth peer name far\nlink set high up\nlink set far up")
    with Netlink() as channel:
        attach.set_program(channel, port, device.program_fd, attach.NATIVE)
    sent = frames.udp(TableFamily.IPV4, TableFamily.IPV4.parse(address(V4, 0)), b"")
    assert bpf.run_once(device.program_fd, sent, port=port) == sent
    assert asyncio.run(device.counters())[Reason.NOT_ROUTED] >= 1
    asyncio.run(device.write({(tables.INTERFACES, port): state()[tables.INTERFACES, LOOPBACK]}, {}))
    assert bpf.run_once(device.program_fd, sent, port=port) == bpf.run_once(device.program_fd, sent)
    assert asyncio.run(device.counters())[Reason.FORWARDED] == 2


@pytest.mark.long(boots=True)
def test_every_build_is_within_the_limits_of_the_oldest_verifier(tmp_path):
    script = """
import os
from fibmirror.targets.xdp import arrays, native, program
os.system("modprobe nf_conntrack")
usual = program.load(native.OBJECT, 16 << 20)
print(usual.is_direct, usual.add_conntrack(native.OBJECT), *usual.warnings())
arrays.LARGEST_DIRECT = 0
portable = program.load(native.OBJECT, 16 << 20)
print(portable.is_direct, *portable.warnings())
flat = program._build(native.OBJECT, "portable"), portable.maps, ["fibmirror"]
print(program._loaded(*flat).program_fd("fibmirror_flat") > 0)
"""
    with (tmp_path / "log").open("wb") as log:
        machine.run([sys.executable, "-c", script], output=log, kernel="6.1")
    assert (tmp_path / "log").read_text() == "True True\nFalse\nTrue\n"
