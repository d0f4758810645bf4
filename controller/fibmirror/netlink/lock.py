"""Locks the network namespace for one controller, whatever files each process sees."""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from fibmirror.errors import FibmirrorError

_SOL_PACKET, _FANOUT = 263, 18
_GROUP = 0xF1B0
# Only a socket that listens to something can join. IEEE 802 keeps this type for experiments.
_UNUSED_ETHER_TYPE = 0x88B6


@contextmanager
def sole_controller() -> Iterator[None]:
    """Holds the one place in a packet fanout group.

    Such groups are kept by namespace and end with their last socket. Unlike an abstract socket's
    name, one cannot be taken by an unprivileged user.
    """
    try:
        handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_UNUSED_ETHER_TYPE))
    except PermissionError:
        raise FibmirrorError("locking the namespace needs CAP_NET_RAW; run as root") from None
    with handle:
        try:
            handle.setsockopt(_SOL_PACKET, _FANOUT, struct.pack("=HHI", _GROUP, 0, 1))
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise FibmirrorError(
                    "a controller is running in this namespace; stop it first"
                ) from None
            raise FibmirrorError(
                f"cannot lock the namespace by packet fanout group {_GROUP}: {error.strerror}; "
                "stop the program that uses that group"
            ) from None
        yield
