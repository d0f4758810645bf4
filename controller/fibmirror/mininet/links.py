"""Makes Mininet's links fit to be a router's ports.

On BMv2 the switch must have the cable's veth to itself, and Linux routes by a port netdev. So the
veth is renamed, to become the *wire*, and the port netdev takes its name. Addresses, routes and
`link down` then reach the port as they do on XDP, and BMv2 never sees its own link set down, which
would stop it reading all of them. Only shaping goes to the wire.
"""

from functools import partial
from typing import Any

from fibmirror.errors import FibmirrorError
from fibmirror.kernel.values import Link
from fibmirror.mininet.namespace import Namespace, wire_offloads
from fibmirror.netlink import links
from fibmirror.netlink.framing import Netlink
from fibmirror.targets.p4runtime import netdevs


def mtu(namespace: Namespace, link: str) -> int:
    with namespace.entered(), Netlink() as channel:
        return _link(channel, link).mtu


def _link(channel: Netlink, name: str) -> Link:
    return links.decode_link(links.existing(channel, name))


def split(namespace: Namespace, intf: Any, wire: str) -> None:
    """Puts a port netdev in the place of a Mininet interface that is not configured yet."""
    port = intf.name

    def change(*words: str) -> None:
        namespace.run(["ip", "link", "set", "dev", *words])

    change(port, "down", "name", wire)
    with namespace.entered(), Netlink() as channel:
        netdevs.silence(channel, cable := _link(channel, wire))
        netdevs.ensure(channel, port)
        fresh = _link(channel, port)
    # Mininet remembers the MAC with which it made the veth.
    change(wire, "address", fresh.mac.hex(":"), "up")
    change(port, "address", cable.mac.hex(":"), "mtu", str(cable.mtu))
    # With carrier, the port takes nexthop objects before the controller runs.
    change(netdevs.far_end(port), "up")
    if hasattr(intf, "tc"):
        intf.tc = lambda command, tc="tc": intf.cmd(command % (tc, wire))


def far_end(intf: Any) -> Any:
    """None for an interface that is no end of a link, such as a NIC."""
    link = intf.link
    return link and (link.intf2 if link.intf1 is intf else link.intf1)


def finish_frames(intf: Any, wire: str | None) -> None:
    """Neither data plane can finish a checksum or split segments, and BMv2 cannot have GRO."""
    said, complaint, status = intf.node.pexec(wire_offloads(wire or intf.name, gro=not wire))
    if status:
        raise FibmirrorError(f"cannot set the offloads of {intf}: {(complaint or said).strip()}")
    if hasattr(intf, "tc"):
        # A TCIntf sets both whenever a script changes its rate or delay.
        intf.config = partial(type(intf).config, intf, txo=False, gro=not wire)
