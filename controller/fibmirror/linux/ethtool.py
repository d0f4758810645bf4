"""A link's offload switches, through the ethtool ioctl."""

import ctypes
import fcntl
import socket
import struct
from contextlib import suppress
from enum import Enum

_SIOCETHTOOL = 0x8946
_GET_FLAGS = 0x25


class Offload(Enum):
    """The command that reads it (the next number sets it), and its bit in a word of flags."""

    TX_CHECKSUM = 0x16, 0
    SCATTER_GATHER = 0x18, 0
    TSO = 0x1E, 0
    GSO = 0x23, 0
    GRO = 0x2B, 0
    TX_VLAN = _GET_FLAGS, 1 << 7
    RX_VLAN = _GET_FLAGS, 1 << 8


def _call(link: str, command: int, value: int = 0) -> int:
    data = (ctypes.c_uint32 * 2)(command, value)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(
            handle, _SIOCETHTOOL, struct.pack("16sP16x", link.encode(), ctypes.addressof(data))
        )
    return int(data[1])


def is_on(link: str, offload: Offload) -> bool:
    command, bit = offload.value
    return bool(_call(link, command) & (bit or 1))


def turn_off(link: str, offload: Offload) -> bool:
    """False if the driver keeps it on."""
    command, bit = offload.value
    if is_on(link, offload):
        with suppress(OSError):
            _call(link, command + 1, _call(link, command) & ~bit if bit else 0)
    return not is_on(link, offload)
