"""Asking a driver whether it can send the frames that native XDP redirects to it."""

import struct

from fibmirror.linux import netlink
from fibmirror.linux.netlink import Netlink

_GENERIC_HEADER = struct.Struct("=BBxx")
_CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 3, 1, 2
_GET_DEVICE, _IFINDEX, _XDP_FEATURES = 1, 1, 3
_REDIRECT, _SEND_REDIRECTED = 1 << 1, 1 << 2


def can_redirect(index: int) -> bool:
    """True too on kernels before 6.3, which cannot say. Some drivers know only once attached."""

    def ask(channel: Netlink, family: int, command: int, packed: bytes) -> netlink.Attributes:
        reply = channel.request(family, _GENERIC_HEADER.pack(command, 1) + packed)[0]
        return netlink.attributes(reply, _GENERIC_HEADER.size)

    try:
        with Netlink(netlink.NETLINK_GENERIC) as channel:
            found = ask(channel, _CONTROLLER, _GET_FAMILY, netlink.pack(_FAMILY_NAME, "netdev"))
            family = netlink.number(found, _FAMILY_ID)
            found = ask(channel, family, _GET_DEVICE, netlink.pack(_IFINDEX, index))
    except OSError:
        return True
    both = _REDIRECT | _SEND_REDIRECTED
    return netlink.number(found, _XDP_FEATURES) & both == both
