"""Dumps and decodes the policy routing rules (`ip rule`)."""

import errno
import struct

from fibmirror.kernel import prefix
from fibmirror.kernel.values import ANY_PORT, Family, Rule, RuleAction
from fibmirror.netlink import framing
from fibmirror.netlink.framing import Attributes, Netlink, number, sized

NEW_RULE, DEL_RULE, GET_RULE = 32, 33, 34

_HEADER = struct.Struct("=BBBBBxxBI")
_DESTINATION, _SOURCE, _IIF, _GOTO, _PRIORITY = 1, 2, 3, 4, 6
_REALMS, _SUPPRESS_GROUP, _SUPPRESS_LENGTH, _TABLE, _OIF = 11, 13, 14, 15, 17
_PADDING, _L3MDEV, _ORIGIN, _PROTOCOL = 18, 19, 21, 22
_SOURCE_PORTS, _DESTINATION_PORTS, _DSCP = 23, 24, 25
_SOURCE_PORT_MASK, _DESTINATION_PORT_MASK, _DSCP_MASK = 28, 29, 30
_UNDERSTOOD = {
    *(_DESTINATION, _SOURCE, _IIF, _GOTO, _PRIORITY, _REALMS, _SUPPRESS_LENGTH, _TABLE, _OIF),
    *(_PADDING, _L3MDEV, _ORIGIN, _PROTOCOL, _SOURCE_PORTS, _DESTINATION_PORTS, _DSCP, _DSCP_MASK),
}
_NAMES = {
    10: "fwmark",
    16: "fwmark",
    12: "tun_id",
    _SUPPRESS_GROUP: "suppress_ifgroup",
    20: "uidrange",
    26: "flowlabel",
    27: "flowlabel",
    _SOURCE_PORT_MASK: "a port mask",
    _DESTINATION_PORT_MASK: "a port mask",
}
_INVERT = 0x2
_UNSET = 0xFFFFFFFF
_ACTIONS = {each.value: each for each in RuleAction}
# IPv4 compares only the three bits of RFC 791's old ToS field.
_TOS_MASKS = {Family.IPV4: 0x1C, Family.IPV6: 0xFC}


def dump(channel: Netlink, family: Family) -> tuple[Rule, ...] | None:
    """The family's rules in order. None if the kernel was built without policy routing."""
    try:
        bodies = channel.dump(GET_RULE, _HEADER.pack(family, 0, 0, 0, 0, 0, 0))
    except OSError as error:
        if error.errno in (errno.EAFNOSUPPORT, errno.EOPNOTSUPP):
            return None
        raise
    return tuple(decode(body) for body in bodies if body[0] == family)


@framing.decoder
def decode(body: bytes) -> Rule:
    family, length, source_length, tos, table, action, flags = _HEADER.unpack_from(body)
    size = Family(family).size
    found = framing.whole_attributes(body, _HEADER.size)
    source_ports = _ports(found, _SOURCE_PORTS, _SOURCE_PORT_MASK)
    destination_ports = _ports(found, _DESTINATION_PORTS, _DESTINATION_PORT_MASK)
    if _DSCP in found:
        tos_match = number(found, _DSCP) << 2, number(found, _DSCP_MASK, 0x3F) << 2
    else:
        tos_match = tos, _TOS_MASKS[family] if tos else 0
    if action == RuleAction.GOTO and number(found, _GOTO) <= number(found, _PRIORITY):
        raise ValueError("a rule jumps backwards")
    suppress = number(found, _SUPPRESS_LENGTH, _UNSET)
    unknown = (_NAMES.get(kind, f"attribute {kind}") for kind in found.keys() - _UNDERSTOOD)
    return Rule(
        priority=number(found, _PRIORITY),
        action=_ACTIONS.get(action, RuleAction.OTHER),
        table=number(found, _TABLE, table),
        goto=number(found, _GOTO),
        l3mdev=bool(number(found, _L3MDEV)),
        suppress_length=-1 if suppress >> 31 else suppress,
        invert=bool(flags & _INVERT),
        iif=framing.text(found.get(_IIF, b"")),
        source=prefix.make(sized(found[_SOURCE], size), source_length) if source_length else b"",
        destination=prefix.make(sized(found[_DESTINATION], size), length) if length else b"",
        tos=tos_match,
        protocol=number(found, _PROTOCOL),
        source_ports=source_ports,
        destination_ports=destination_ports,
        oif=framing.text(found.get(_OIF, b"")),
        unsupported=" and ".join(sorted(set(unknown))),
    )


def _ports(found: Attributes, kind: int, mask_kind: int) -> tuple[int, int]:
    """Takes a whole mask out of `found`. Any other is left as unsupported, with every port."""
    if number(found, mask_kind, 0xFFFF) != 0xFFFF:
        return ANY_PORT
    found.pop(mask_kind, None)
    first, last = struct.unpack("=HH", found[kind]) if kind in found else ANY_PORT
    return first, last
