"""Reads the namespace's settings for SRv6 tunnels, none of which sends an event."""

import struct
from functools import cache

from fibmirror.kernel import prefix
from fibmirror.kernel.values import AddressLabel, Family, TunnelSettings
from fibmirror.netlink import framing, sysctls
from fibmirror.netlink.framing import GENERIC_HEADER, Netlink

SET_SOURCE, GET_SOURCE, SOURCE = 3, 4, 1

_GET_LABELS = 74
_LABEL_MESSAGE = struct.Struct("=BxBxII")
_LABEL_ADDRESS, _LABEL = 1, 2


@cache
def generic_family() -> int | None:
    """None if the kernel has no SRv6. Asked once, since each miss makes it look for a module."""
    with Netlink(framing.NETLINK_GENERIC) as generic:
        try:
            return generic.generic_family("SEG6")
        except FileNotFoundError:
            return None


def settings() -> TunnelSettings | None:
    if (family := generic_family()) is None:
        return None
    with Netlink(framing.NETLINK_GENERIC) as generic:
        try:
            reply = generic.request(family, GENERIC_HEADER.pack(GET_SOURCE, 1))[0]
        except PermissionError:
            # Only the first user namespace may ask, or set it.
            return None
    source = framing.attributes(reply, GENERIC_HEADER.size)[SOURCE]
    return TunnelSettings(
        source=source if any(source) else b"",
        flow_label=sysctls.read("ipv6/seg6_flowlabel"),
        hooks=bool(sysctls.read("netfilter/nf_hooks_lwtunnel")),
        labels=() if any(source) else _labels(),
    )


def _labels() -> tuple[AddressLabel, ...]:
    """In the order that the kernel tries them."""
    with Netlink() as channel:
        bodies = channel.dump(_GET_LABELS, _LABEL_MESSAGE.pack(Family.IPV6, 0, 0, 0))
    labels = []
    for body in bodies:
        _, length, link, _ = _LABEL_MESSAGE.unpack_from(body)
        found = framing.attributes(body, _LABEL_MESSAGE.size)
        covered = prefix.make(found[_LABEL_ADDRESS], length)
        labels.append(AddressLabel(covered, link, framing.number(found, _LABEL)))
    return tuple(labels)
