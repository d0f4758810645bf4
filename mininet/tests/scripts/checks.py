"""Checks, for the scripts in this folder, what crosses a user's network and who forwards it."""

import os
import socket
from contextlib import contextmanager

from fibmirror.mininet import Router
from fibmirror.mininet.namespace import Namespace
from rig import frames


@contextmanager
def inside(node):
    with Namespace(node.pid) as namespace:
        yield namespace


def counts(routers):
    return [(each.processes.forwarded(), each.namespace.kernel_forwarded()) for each in routers]


def facing(host):
    """The router's interface at the far end of a host's cable."""
    link = host.intf().link
    return link.intf1 if isinstance(link.intf1.node, Router) else link.intf2


def resolve(source, destination, *routers):
    with inside(source) as namespace:
        namespace.await_answer(destination.IP())
    for router in routers:
        router.wait()


def carry(source, destination, hops, size=100):
    """Sends one frame, which must arrive as `hops` routers would have left it."""
    sent, wanted = (
        frames.udp(source.IP(), destination.IP(), b"x" * size, 64 - n) for n in (0, hops)
    )
    with (
        inside(source) as near,
        inside(destination) as far,
        frames.raw(near, source.intf().name) as cable,
        frames.raw(far, destination.intf().name) as tap,
        far.entered(),
        # Or the host would answer that the port is closed.
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sink,
    ):
        sink.bind(("", frames.PORT))
        os.write(cable, frames.ethernet(facing(source).MAC(), source.MAC(), sent))
        arrived = frames.catch(tap, destination.MAC())
        sink.settimeout(20)
        sink.recv(1)
    expected = frames.ethernet(destination.MAC(), facing(destination).MAC(), wanted)
    assert arrived == expected, f"{arrived.hex()} is not {expected.hex()}"


def offloaded(source, destination, *routers, size=100):
    """The data plane of each router forwards the frame, and its kernel does not."""
    resolve(source, destination, *routers)
    before = counts(routers)
    carry(source, destination, len(routers), size)
    assert counts(routers) == [(plane + 1, kernel) for plane, kernel in before]
