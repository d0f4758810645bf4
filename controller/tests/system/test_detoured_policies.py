"""Checks XDP's detours, SRv6 policies' among them, on entries written by hand, on any kernel."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import pytest

from bench import bpf, frames
from bench.table import TableFamily
from fibmirror.kernel import prefix
from fibmirror.kernel.values import LOOPBACK, Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline import actions as do
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.program import XdpProgram
from rig.waiting import until

V6 = TableFamily.IPV6
MAC, VIEW = 0x020000000001, 1
ROUTED = do.Routed(1, 0, do.Order.OTHER_FIRST, Reason.NO_ROUTE, 1, 0, 0, False, 7, view=VIEW)
FLOWS = 40
# Nexthop N, for N up to 3, leads to gateway N. Tunnel 1 and gateway 1 depend on the cable.
CASES = {
    # The members, the backup, and the (gateway, tunnel) of the flows before and after the pull.
    11: ([do.Push(1, 1, 40)], 12, {(1, 1)}, {(2, 2)}),
    12: ([do.Push(2, 2, 40)], None, {(2, 2)}, {(2, 2)}),
    13: ([do.Push(1, 1, 40)], 3, {(1, 1)}, {(3, None)}),
    14: ([do.WatchedVia(1, 1500)], 12, {(1, None)}, {(2, 2)}),
    15: ([do.Push(1, 1, 40), do.Push(2, 2, 40)], None, {(1, 1), (2, 2)}, {(2, 2)}),
    16: ([do.WatchedVia(1, 1500)], 3, {(1, None)}, {(3, None)}),
    17: ([do.Push(2, 16, 40)], None, {(1, 2)}, {(3, 2)}),
    18: ([do.Push(1, 16, 40)], None, {(1, 1)}, {"punted"}),
}


def group(*members):
    return do.Group.of(dict.fromkeys(members, 1))


def entries(port):
    routes = {prefix.parse(f"2001:db8:{n}::/48"): do.UseNexthop(n) for n in CASES}
    found = {
        (tables.INTERFACES, LOOPBACK): {InterfaceKey(0, 0x86DD, MAC): ROUTED},
        (tables.MAIN_ROUTES[Family.IPV6], 1): routes,
        **{(table, 1): {(): do.Watch(port)} for table in tables.WATCHES},
    }
    for n in (1, 2, 3):
        found[tables.ADJACENCIES, n] = {(): do.Forward(port, 2, 0, MAC, n)}
        found[tables.NEXTHOPS, n] = {(): group(do.Via(n, 1500))}
        found[tables.TUNNELS, n] = {(): do.Encapsulate(9, n, 64, do.Label.ZERO, 0, 0)}
    for n, (members, backup, _, _) in CASES.items():
        if isinstance(members[0], do.Push):
            found[tables.POLICIES, n] = {tables.id_key(VIEW): group(*members)}
            members = [do.Stop(Reason.ENCAPSULATION)]
        found[tables.NEXTHOPS, n] = {(): group(*members)}
        if backup:
            found[tables.BACKUPS, n] = {(): do.Backup(backup, 0)}
    return found


def ways(device, number):
    found = set()
    for flow in range(FLOWS):
        sent = frames.udp(V6, V6.parse(f"2001:db8:{number}::{flow}"), b"payload")
        left = bpf.run_once(device.program_fd, sent)
        tunnel = left[53] if len(left) > len(sent) else None
        assert left[54:] == sent[14 if tunnel else 54 :]
        found.add("punted" if left == sent else (left[5], tunnel))
    return found


@contextmanager
def loaded():
    with Namespace() as namespace, namespace.entered():
        namespace.ip("link add near up type veth peer name far\nlink set far up")
        device, port = XdpDevice(0, ports=["lo"]), socket.if_nametoindex("near")
        asyncio.run(device.connect(print))
        try:
            device.limits.set_traits({port: 0})
            asyncio.run(device.write(entries(port), {}))
            yield namespace, device
        finally:
            asyncio.run(device.close())


def write(device, table, number, action):
    asyncio.run(device.write({(table, number): {(): action}}, {}))


@pytest.mark.parametrize("failure", ["carrier", "controller"])
def test_a_policy_takes_its_backup_or_its_underlays_and_is_punted_without_one(failure):
    with loaded() as (namespace, device):
        assert {n: ways(device, n) for n in CASES} == {n: x[2] for n, x in CASES.items()}
        if failure == "carrier":
            namespace.ip("link set far down")
        else:
            for table in tables.WATCHES:
                write(device, table, 1, do.Stop(Reason.LINK_DOWN))
        assert {n: ways(device, n) for n in CASES} == {n: x[3] for n, x in CASES.items()}


def test_a_packet_searches_a_failed_group_no_longer_than_the_group_asks_for():
    """The member that works lies between the points of the usual sweep."""
    failed, works = do.WatchedVia(1, 1500), do.Via(2, 1500)
    with loaded() as (namespace, device):
        write(device, tables.NEXTHOPS, 3, do.OrderedGroup(((failed, 1), (works, 1), (failed, 200))))
        namespace.ip("link set far down")
        assert "punted" in ways(device, 16)
        write(device, tables.BACKUPS, 3, do.Backup(0, 8))
        assert ways(device, 16) == {(2, None)}
        write(device, tables.NEXTHOPS, 3, group(failed))
        assert ways(device, 16) == {"punted"}


def test_a_failover_waits_for_a_grace_period_only_to_reuse_an_id_that_was_just_freed(monkeypatch):
    waiters = []
    monkeypatch.setattr(XdpProgram, "grace", lambda _: waiters.append(threading.current_thread()))
    comeback = [
        (tables.BACKUPS, 16, do.Backup(3, 0)),
        (tables.ADJACENCY_WATCHES, 1, do.Stop(Reason.LINK_DOWN)),
        (tables.NEXTHOPS, 2, group(do.Via(2, 1500))),
    ]
    with loaded() as (_, device):
        waits = []
        for table, number, action in comeback:
            waiters.clear()
            write(device, table, number, None)
            write(device, table, number, action)
            waits.append(len(waiters))
        assert waits == [0, 0, 1]

        waiters.clear()
        write(device, table, number, None)
        until(lambda: device.housekeep() or waiters, "a thread to wait")
        device._chore.result()
        write(device, table, number, action)
        assert threading.current_thread() not in waiters
