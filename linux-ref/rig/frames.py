"""Builds and captures whole frames, for tests of what a link does to them."""

import fcntl
import os
import select
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from differential.probe import checksum
from fibmirror.mininet.namespace import Namespace

PORT = 9
_EVERY_PROTOCOL = 3
_SET_INTERFACE, _TAP, _NO_PACKET_INFO, _VIRTIO_HEADER = 0x400454CA, 0x2, 0x1000, 0x4000
_PATIENCE = 20
_TUN = Path("/dev/net/tun")


def mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def udp(source: str, destination: str, payload: bytes, ttl: int = 64) -> bytes:
    """An IPv4 packet from and to PORT, with both checksums right."""
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    length = 8 + len(payload)
    datagram = struct.pack("!HHH", PORT, PORT, length)
    covered = addresses + struct.pack("!HH", socket.IPPROTO_UDP, length) + datagram + payload
    datagram += struct.pack("!H", checksum(covered) or 0xFFFF) + payload
    start = struct.pack("!BxHHHBB", 0x45, 20 + length, 0, 0x4000, ttl, socket.IPPROTO_UDP)
    return start + struct.pack("!H", checksum(start + addresses)) + addresses + datagram


def ethernet(destination: str, source: str, packet: bytes, tag: bytes = b"") -> bytes:
    return mac(destination) + mac(source) + tag + b"\x08\x00" + packet


@contextmanager
def raw(namespace: Namespace, link: str) -> Iterator[int]:
    """A descriptor that sends and receives the link's frames."""
    with namespace.entered():
        handle = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    with handle:
        handle.bind((link, _EVERY_PROTOCOL))
        yield handle.fileno()


@contextmanager
def tap(namespace: Namespace, link: str, *, virtio_header: bool = False) -> Iterator[int]:
    """Makes a tap, and gives the descriptor that a virtual machine would have."""
    if not _TUN.exists():
        subprocess.run(["modprobe", "tun"], check=True)
    with namespace.entered():
        fd = os.open(_TUN, os.O_RDWR)
    try:
        flags = _TAP | _NO_PACKET_INFO | _VIRTIO_HEADER * virtio_header
        fcntl.ioctl(fd, _SET_INTERFACE, struct.pack("16sH22x", link.encode(), flags))
        yield fd
    finally:
        os.close(fd)


def catch(fd: int, destination: str) -> bytes:
    """The next IPv4 frame for that MAC."""
    while select.select([fd], [], [], _PATIENCE)[0]:
        frame = os.read(fd, 1 << 16)
        if frame[:6] == mac(destination) and frame[12:14] == b"\x08\x00":
            return frame
    raise TimeoutError(f"no frame came for {destination}")
