"""The IPsec policies that transit packets are checked against."""

import errno
import socket
import struct
from collections.abc import Mapping

from fibmirror.kernel.values import Family, Link
from fibmirror.linux import netlink
from fibmirror.linux.filters.source import EVERY_LINK, Announced, Findings

_EXPIRY_GROUP, POLICY_GROUP = 2, 4
_STATE_EXPIRED = 0x18
_GET_POLICY, _GET_DEFAULT = 0x15, 0x28
# Of struct xfrm_userpolicy_info: the selector's addresses, family and lengths, and the direction.
_POLICY = struct.Struct("=16s16s8xHBB116xB7x")
_INTERFACE_ID = 31
# Direction 0 is for local delivery, and those from 3 up belong to single sockets.
_DIRECTIONS = {1: "out", 2: "fwd"}
_BLOCK = 1


class Ipsec(Announced):
    subject = "IPsec policies"

    def __init__(self) -> None:
        super().__init__(netlink.NETLINK_XFRM, (_EXPIRY_GROUP, POLICY_GROUP))
        self._found: Findings = {}

    def notice(self, kind: int, body: bytes) -> bool:
        self.stale |= kind != _STATE_EXPIRED
        return self.stale

    def scan(self, links: Mapping[int, Link]) -> Findings:
        if self.stale:
            self._found = self._policies() | self._defaults()
            self.stale = False
        return self._found

    def _policies(self) -> Findings:
        found: Findings = {}
        for body in self.channel.dump(_GET_POLICY, b""):
            to, source, code, to_length, source_length, direction = _POLICY.unpack_from(body)
            # A socket's own policy, which has another direction, may have no family.
            if direction not in _DIRECTIONS or (EVERY_LINK, family := Family(code)) in found:
                continue
            # Such a policy is only for packets routed through an xfrm link, and those are punted.
            if netlink.number(netlink.attributes(body, _POLICY.size), _INTERFACE_ID):
                continue
            found[EVERY_LINK, family] = (
                f"IPsec policy src {_show(family, source, source_length)} "
                f"dst {_show(family, to, to_length)} dir {_DIRECTIONS[direction]}"
            )
        return found

    def _defaults(self) -> Findings:
        try:
            (reply,) = self.channel.request(_GET_DEFAULT, bytes(4))
        except OSError as error:
            if error.errno == errno.EINVAL:  # before Linux 5.16 the default is always to accept
                return {}
            raise
        return {
            (EVERY_LINK, family): f"the default IPsec policy {direction} block"
            for direction, default in (("out", reply[2]), ("fwd", reply[1]))
            if default == _BLOCK
            for family in Family
        }


def _show(family: Family, address: bytes, length: int) -> str:
    return f"{socket.inet_ntop(family, address[: family.size])}/{length}"
