"""Tests that a packet which is held up in the XDP program meets one ruleset's rules and sets."""

import asyncio
import threading
import time
from dataclasses import replace

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import AddressSide
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import InSets, Order, Routed, Stop
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.firewall_tables import SETS
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp.arrays import SMALLEST_WITH_SIEVES
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.program import XdpProgram
from fibmirror.targets.xdp.reclaiming import Reclaimer
from fibmirror.targets.xdp.trie import Tries

V4, V6 = Family
SOURCE, DESTINATION = AddressSide
PLAIN = Routed(1, 0, Order.OTHER_FIRST, Reason.NO_ROUTE, 1, 0, 0, False, 7)
PUNT = Stop(Reason.SYNCING)


def rules(number):
    key = InterfaceKey(0, tables.ETHER_TYPES[V4], 1)
    return {(tables.INTERFACES, LOOPBACK): {key: replace(PLAIN, firewall=number)}}


def listed(side, action, family=V4):
    address = prefix.parse("192.0.2.1" if family is V4 else "2001:db8::1")
    return {(SETS[family, side], 0): {address: action}}


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([listed(SOURCE, PUNT), rules(2), listed(SOURCE, InSets(2))], "write write wait write"),
        ([rules(2), listed(SOURCE, PUNT), listed(SOURCE, None)], "write write wait write"),
        (
            [listed(DESTINATION, PUNT), listed(SOURCE, None), listed(DESTINATION, InSets(1))],
            "write wait write wait write",
        ),
        (
            [listed(SOURCE, InSets(2)), listed(SOURCE, InSets(2), V6), listed(SOURCE, None)],
            "write write write",
        ),
    ],
    ids=["new rules", "a removal", "both addresses", "one side alone"],
)
def test_sets_change_only_once_packets_under_the_old_ruleset_have_left(
    monkeypatch, batches, expected
):
    events, write = [], Tries.write
    monkeypatch.setattr(XdpProgram, "grace", lambda _: events.append("wait"))
    monkeypatch.setattr(Tries, "write", lambda *given: (events.append("write"), write(*given)))
    with Namespace() as namespace, namespace.entered():
        device = XdpDevice(8 << 20, ports=["lo"])
        asyncio.run(device.connect(print))
        try:
            asyncio.run(device.write(listed(SOURCE, InSets(1)) | rules(1), {}))
            events.clear()
            for batch in batches:
                asyncio.run(device.write(batch, {}))
        finally:
            asyncio.run(device.close())
    assert " ".join(events) == expected


def test_a_thread_waits_for_the_grace_periods_of_sets_and_of_their_sweep(monkeypatch):
    waiters = []
    monkeypatch.setattr(XdpProgram, "grace", lambda _: waiters.append(threading.current_thread()))
    monkeypatch.setattr(Reclaimer, "step", lambda _: None)  # it has grace periods of its own
    hosts = [prefix.host((0x0B000000 + 977 * n).to_bytes(4, "big")) for n in range(5000)]

    async def play(device):
        await device.connect(print)
        try:
            await device.write({(SETS[V4, SOURCE], 0): dict.fromkeys(hosts, InSets(1))}, {})
            await device.write(listed(DESTINATION, InSets(1)), {})
            assert len(waiters) == 1
            await device.write({(SETS[V4, SOURCE], 0): dict.fromkeys(hosts[200:])}, {})
            assert len(waiters) == 2
            device.housekeep()
            deadline = time.monotonic() + 120
            while device._sweeping:
                assert time.monotonic() < deadline
                await asyncio.sleep(0.01)
        finally:
            await device.close()

    with Namespace() as namespace, namespace.entered():
        asyncio.run(play(XdpDevice(SMALLEST_WITH_SIEVES, ports=["lo"])))
    assert len(waiters) == 3
    assert threading.current_thread() not in waiters
