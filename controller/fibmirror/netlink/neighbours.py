"""Decodes neighbour messages, and asks the kernel to probe a neighbour."""

import errno
import struct
from contextlib import suppress

from fibmirror.kernel.values import Family, Neighbour, Reachability
from fibmirror.netlink import framing
from fibmirror.netlink.framing import Netlink

NEW_NEIGHBOUR, DEL_NEIGHBOUR, GET_NEIGHBOUR = 28, 29, 30
NDMSG = struct.Struct("=BxxxiHBB")

_DESTINATION, _MAC, _EXTENDED_FLAGS = 1, 2, 15
_INCOMPLETE, _STALE, _FAILED = 0x01, 0x04, 0x20
_VALID = 0x02 | _STALE | 0x08 | 0x10 | 0x40 | 0x80
_USE, _PROXY, _EXTERNALLY_LEARNED = 0x01, 0x08, 0x10
_ADDRESS_SIZES: dict[int, int] = {family: family.size for family in Family}


@framing.decoder
def decode(body: bytes) -> tuple[tuple[int, bytes], Neighbour] | None:
    family, index, state, flags, _ = NDMSG.unpack_from(body)
    found = framing.whole_attributes(body, NDMSG.size)
    address, mac = found.get(_DESTINATION), found.get(_MAC, b"")
    if family not in _ADDRESS_SIZES or flags & _PROXY or not address:
        return None
    external = bool(flags & _EXTERNALLY_LEARNED or framing.number(found, _EXTENDED_FLAGS))
    if state & _FAILED:
        neighbour = Neighbour(b"", Reachability.FAILED, external)
    # The kernel makes entries for multicast and broadcast addresses without an event.
    elif state & _VALID and len(mac) == 6 and any(mac) and not mac[0] & 1:
        reachability = Reachability.STALE if state & _STALE else Reachability.CONFIRMED
        neighbour = Neighbour(mac, reachability, external)
    else:
        neighbour = Neighbour(b"", Reachability.RESOLVING, external)
    return (index, framing.sized(address, _ADDRESS_SIZES[family])), neighbour


def probe(channel: Netlink, index: int, address: bytes) -> bool:
    """Does to a neighbour what a packet through the kernel would: resolves or refreshes it.

    NTF_USE destroys a permanent entry. So a missing entry is made only if it is still missing, and
    one that exists is read again first.

    True if a missing one is now being resolved, which no event says.
    """

    def message(flags: int) -> bytes:
        header = NDMSG.pack(Family.of(address), index, 0, flags, 0)
        return header + framing.pack(_DESTINATION, address)

    # The link may have gone, or the neighbour table may be full. The next round tries again.
    with suppress(OSError):
        try:
            now = decode(channel.request(GET_NEIGHBOUR, message(0))[0])
        except OSError as error:
            if error.errno != errno.ENOENT:
                return False
            channel.request(NEW_NEIGHBOUR, message(_USE), framing.F_CREATE | framing.F_EXCL)
            state = NDMSG.unpack_from(channel.request(GET_NEIGHBOUR, message(0))[0])[2]
            return bool(state & _INCOMPLETE)
        needy = Reachability.STALE, Reachability.FAILED
        if now and now[1].reachability in needy and not now[1].external:
            channel.request(NEW_NEIGHBOUR, message(_USE))
    return False
