"""Makes a cable of two taps, with a thread between them that does what a hypervisor does.

The sender may leave checksums and segmentation undone, and says so in a virtio header, as a
virtual machine does. It takes only finished frames back, so their headers are ignored.
"""

import fcntl
import os
import select
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from fibmirror.mininet.namespace import Namespace

_DEVICE = Path("/dev/net/tun")
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4, _TUN_F_TSO6 = 1, 2, 4
_HEADER = 10
_LONGEST = 1 << 17


class TapCable:
    def __init__(self, router: Namespace, near: str, wire: Namespace, far: str) -> None:
        if not _DEVICE.exists():
            subprocess.run(["modprobe", "tun"], check=True)
        self._near, self._far = _open(router, near), _open(wire, far)
        fcntl.ioctl(self._far, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4 | _TUN_F_TSO6)
        self._closing = os.eventfd(0)
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.eventfd_write(self._closing, 1)
        self._thread.join()
        for fd in (self._near, self._far, self._closing):
            os.close(fd)

    def _carry(self) -> None:
        watched = [self._near, self._far, self._closing]
        while self._closing not in (ready := select.select(watched, [], [])[0]):
            for fd in ready:
                # A tap that is down refuses the frame.
                with suppress(OSError):
                    data = os.read(fd, _LONGEST)
                    if fd == self._far:
                        os.write(self._near, data)
                    else:
                        os.write(self._far, bytes(_HEADER) + data[_HEADER:])


def _open(namespace: Namespace, name: str) -> int:
    with namespace.entered():
        # A tap runs XDP before it makes an skb only for a writer that does not block.
        fd = os.open(_DEVICE, os.O_RDWR | os.O_NONBLOCK)
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    return fd
