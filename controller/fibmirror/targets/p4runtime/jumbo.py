"""Limits frames to the length that a Tofino's server can carry whole on the punt path.

The driver moves packets in buffers of 2,048 bytes. Stratum passes on only the first buffer of a
packet-in, and the SDE's server refuses a packet-out that needs a second. Neither tells the client.

Any packet may have to be punted, so the ports are held to an MTU whose frames fit. Linux then
neither accepts nor sends a longer one. The filter is for a neighbour with a larger MTU, and for
an MTU that is raised while no controller runs.
"""

from fibmirror.targets.p4runtime.endpoint import BMV2, SDE, STRATUM

_BUFFER_BYTES = 2048
# The rest of a buffer is for our own header, Ethernet's, VLAN tags and the FCS.
_SAFE_MTU = 2000


def safe_mtu(server: str) -> int | None:
    """The largest MTU of a port whose every frame the punt path carries, if there is a limit."""
    return None if server == BMV2 else _SAFE_MTU


def kept_mtu_warning(port: str, mtu: int, safe: int) -> str:
    return (
        f"port {port} keeps MTU {mtu} because of --keep-mtu, so its packets of over {safe} bytes "
        "may be lost on their way to or from Linux"
    )


def mtu_warning(port: str, mtu: int, safe: int) -> str:
    return (
        f"lowered the MTU of port {port} from {mtu} to {safe}, because the switch's server cannot "
        f"carry longer packets to and from Linux; use {safe} or less at both ends of the link"
    )


def loss_warning(count: int) -> str:
    return (
        f"dropped {count} frames that were too long for the punt path of the switch's server; "
        f"set the MTU to {_SAFE_MTU} or less at both ends of each link"
    )


class JumboFilter:
    def __init__(self, server: str, in_header_bytes: int, out_header_bytes: int) -> None:
        self._cut_length = _BUFFER_BYTES - in_header_bytes if server == STRATUM else None
        self._longest_out = _BUFFER_BYTES - out_header_bytes if server == SDE else None
        # One for each direction, since each has its own thread.
        self._cut = self._refused = 0

    @property
    def dropped(self) -> int:
        return self._cut + self._refused

    def admits_in(self, frame: bytes) -> bool:
        """A frame that exactly fills the buffer cannot be told from one that was cut."""
        cut = len(frame) == self._cut_length
        self._cut += cut
        return not cut

    def admits_out(self, frame: bytes) -> bool:
        refused = self._longest_out is not None and len(frame) > self._longest_out
        self._refused += refused
        return not refused
