"""Decodes nexthop objects, and reads the buckets of resilient groups."""

import struct

from fibmirror.kernel.values import SCOPE_HOST, Hop, Nexthop
from fibmirror.netlink import encapsulations, framing
from fibmirror.netlink.framing import Netlink, attributes, number, sized, whole_attributes

NEW_NEXTHOP, DEL_NEXTHOP, GET_NEXTHOP = 104, 105, 106
NEW_BUCKET, GET_BUCKET = 116, 118
NHMSG = struct.Struct("=BBBxI")

_ID, _GROUP, _GROUP_TYPE, _BLACKHOLE, _OIF, _GATEWAY, _ENCAP_TYPE, _ENCAP = range(1, 9)
_FDB, _RESILIENCE, _BUCKET = 11, 12, 13
_NEWEST_KNOWN = 18
_MEMBER = struct.Struct("=IBBxx")
_RESILIENT = 1
_BUCKET_INDEX, _BUCKET_MEMBER = 1, 3
_IDLE_TIMER, _UNBALANCED_TIMER = 2, 3


@framing.decoder
def identify(body: bytes) -> int:
    return number(whole_attributes(body, NHMSG.size), _ID)


@framing.decoder
def decode(body: bytes) -> Nexthop:
    found = whole_attributes(body, NHMSG.size)
    newer = max(found) > _NEWEST_KNOWN or number(found, _GROUP_TYPE) > _RESILIENT
    unsupported = newer or _FDB in found
    if _GROUP in found:
        entries = _MEMBER.iter_unpack(found[_GROUP])
        members = tuple((member, (high << 8 | low) + 1) for member, low, high in entries)
        if any(member == number(found, _ID) for member, _ in members):
            raise ValueError("a group is a member of itself")
        timers = attributes(found.get(_RESILIENCE, b""))
        return Nexthop(
            members=members,
            resilient=number(found, _GROUP_TYPE) == _RESILIENT,
            unsupported=unsupported,
            idle_timer=number(timers, _IDLE_TIMER) / framing.TICKS,
            unbalanced_timer=number(timers, _UNBALANCED_TIMER) / framing.TICKS,
        )
    if _BLACKHOLE in found:
        return Nexthop()
    encapsulation = encapsulations.decode(number(found, _ENCAP_TYPE), found.get(_ENCAP, b""))
    # An IPv4 gateway that was our own address gives the hop host scope, and is then ignored.
    gateway = b"" if NHMSG.unpack_from(body)[1] == SCOPE_HOST else found.get(_GATEWAY, b"")
    hop = Hop(number(found, _OIF), sized(gateway, 0, 4, 16), encapsulation)
    return Nexthop(hop, unsupported=unsupported)


def buckets(channel: Netlink, group: int) -> tuple[int, ...] | None:
    """The member in each bucket of a resilient group. None if it is gone or is changing."""
    try:
        bodies = channel.dump(GET_BUCKET, NHMSG.pack(0, 0, 0, 0) + framing.pack(_ID, group))
    except OSError:
        return None
    found = (attributes(attributes(body, NHMSG.size)[_BUCKET]) for body in bodies)
    members = {number(each, _BUCKET_INDEX): number(each, _BUCKET_MEMBER) for each in found}
    return tuple(members[index] for index in sorted(members))
