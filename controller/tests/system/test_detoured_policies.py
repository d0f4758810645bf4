"""Checks XDP's detours for SRv6 policies on entries written by hand, so on any kernel."""

import asyncio
import socket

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


@pytest.mark.parametrize("failure", ["carrier", "controller"])
def test_a_policy_takes_its_backup_or_its_underlays_and_is_punted_without_one(failure):
    with Namespace() as namespace, namespace.entered():
        namespace.ip("link add near up type veth peer name far\nlink set far up")
        device, port = XdpDevice(0, ports=["lo"]), socket.if_nametoindex("near")
        asyncio.run(device.connect(print))
        try:
            device.limits.set_traits({port: 0})
            asyncio.run(device.write(entries(port), {}))
            assert {n: ways(device, n) for n in CASES} == {n: x[2] for n, x in CASES.items()}
            if failure == "carrier":
                namespace.ip("link set far down")
            else:
                failed = {(table, 1): {(): do.Stop(Reason.LINK_DOWN)} for table in tables.WATCHES}
                asyncio.run(device.write(failed, {}))
            assert {n: ways(device, n) for n in CASES} == {n: x[3] for n, x in CASES.items()}
        finally:
            asyncio.run(device.close())
