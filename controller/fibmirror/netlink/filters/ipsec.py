"""Finds the IPsec policies that transit packets are checked against."""

import errno
import struct
from collections import defaultdict
from collections.abc import Mapping

from fibmirror.kernel import prefix
from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink import framing
from fibmirror.netlink.filters.source import EventSource, Findings, at, everywhere

_EXPIRY_GROUP, POLICY_GROUP = 2, 4
_STATE_EXPIRED = 0x18
_GET_POLICY, _GET_DEFAULT = 0x15, 0x28
# Of struct xfrm_userpolicy_info: the selector's addresses, family and lengths, the
# direction and the flags.
_POLICY = struct.Struct("=16s16s8xHBB116xBxB5x")
_INTERFACE_ID = 31
# Direction 0 is for local delivery, and those from 3 up belong to single sockets.
_DIRECTIONS = {1: "out", 2: "fwd"}
_BLOCK = 1
_COVERS_ICMP_ERRORS = 2
_MOST_PREFIXES = 256


class Ipsec(EventSource):
    subject = "IPsec policies"

    def __init__(self) -> None:
        super().__init__(framing.NETLINK_XFRM, (_EXPIRY_GROUP, POLICY_GROUP))
        self._found: Findings = []

    def handle_event(self, kind: int, body: bytes) -> bool:
        self.stale |= kind != _STATE_EXPIRED
        return self.stale

    def scan(self, links: Mapping[int, Link]) -> Findings:
        if self.stale:
            self._found = self._policies() + self._defaults()
            self.stale = False
        return self._found

    def _policies(self) -> Findings:
        names: dict[tuple[Reach, Family], str] = {}
        prefixes: defaultdict[tuple[Reach, Family], set[Prefix]] = defaultdict(set)
        for body in self.channel.dump(_GET_POLICY, b""):
            to, source, code, to_length, source_length, direction, flags = _POLICY.unpack_from(body)
            # A socket's own policy, which has another direction, may have no family.
            if direction not in _DIRECTIONS or (Reach.INGRESS, family := Family(code)) in names:
                continue
            # Such a policy is only for packets routed through an xfrm link, and those are punted.
            if framing.number(framing.attributes(body, _POLICY.size), _INTERFACE_ID):
                continue
            to = prefix.make(to[: family.size], to_length)
            source = prefix.make(source[: family.size], source_length)
            reach, chosen = (Reach.DESTINATIONS, to) if to_length else (Reach.SOURCES, source)
            prefixes[reach, family].add(chosen)
            many = len(prefixes[reach, family]) > _MOST_PREFIXES
            if many or not chosen[-1] or flags & _COVERS_ICMP_ERRORS:
                reach = Reach.INGRESS
            selector = f"src {prefix.show(source)} dst {prefix.show(to)}"
            names.setdefault(
                (reach, family), f"IPsec policy {selector} dir {_DIRECTIONS[direction]}"
            )
        found: Findings = []
        for (reach, family), name in names.items():
            if reach is Reach.INGRESS:
                found += everywhere([family], Filter(name))
            elif (Reach.INGRESS, family) not in names:
                listed = frozenset(prefixes[reach, family])
                name += f" (and {len(listed) - 1} more)" if len(listed) > 1 else ""
                found += at(reach, [family], Filter(name, prefixes=listed))
        return found

    def _defaults(self) -> Findings:
        try:
            (reply,) = self.channel.request(_GET_DEFAULT, bytes(4))
        except OSError as error:
            if error.errno == errno.EINVAL:  # before Linux 5.16 the default is always to accept
                return []
            raise
        return [
            finding
            for way, default in (("out", reply[2]), ("fwd", reply[1]))
            if default == _BLOCK
            for finding in everywhere(Family, Filter(f"the default IPsec policy {way} block"))
        ]
