"""Finds what a port's driver keeps from being offloaded, on ingress and on egress."""

from fibmirror.kernel.ports import Port
from fibmirror.kernel.values import Link
from fibmirror.pipeline.actions import MAX_MTU
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate.graph import Build


def ingress(build: Build, link: Link, base: Link, port: Port) -> Reason | None:
    """`link` is the port's own link, `base`, or a VLAN on that."""
    if port.strips_vlans:
        build.warnings.add(f"{base.name} is punted, because {port.strips_vlans}")
        return Reason.VLAN_STRIPPING
    return None


def egress(build: Build, link: Link, base: Link, port: Port) -> Reason | None:
    return None


def mtu(link: Link, base: Link, port: Port) -> int:
    """The longest IP packet that the data plane may send on the link."""
    return min(link.mtu, base.mtu, MAX_MTU)
