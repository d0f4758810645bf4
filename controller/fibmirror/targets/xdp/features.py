"""Asks the kernel what a driver can do in native XDP, which it tells from Linux 6.3 on."""

from enum import IntFlag

from fibmirror.netlink import framing
from fibmirror.netlink.framing import GENERIC_HEADER, Netlink

_GET_DEVICE, _IFINDEX, _XDP_FEATURES = 1, 1, 3


class Xdp(IntFlag):
    """As enum netdev_xdp_act. Most drivers claim to send only while they run a program."""

    BASIC = 1 << 0
    REDIRECT = 1 << 1
    SENDS = 1 << 2
    TAKES_PIECES = 1 << 5
    SENDS_PIECES = 1 << 6


def of(index: int) -> Xdp | None:
    """None if the kernel cannot say."""
    request = GENERIC_HEADER.pack(_GET_DEVICE, 1) + framing.pack(_IFINDEX, index)
    try:
        with Netlink(framing.NETLINK_GENERIC) as channel:
            reply = channel.request(channel.generic_family("netdev"), request)[0]
    except OSError:
        return None
    return Xdp(framing.number(framing.attributes(reply, GENERIC_HEADER.size), _XDP_FEATURES))
