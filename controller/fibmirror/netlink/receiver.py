"""Receives many datagrams in one system call, which Python's sockets cannot do.

A thread must win back the interpreter's lock after each call, and beside a busy loop that takes
longer than the kernel does to fill a datagram.
"""

import ctypes
import mmap
import os
import socket

_libc = ctypes.CDLL(None, use_errno=True)


class _IoVector(ctypes.Structure):
    _fields_ = ("base", ctypes.c_void_p), ("size", ctypes.c_size_t)


class _MessageHeader(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint),
        ("vectors", ctypes.POINTER(_IoVector)),
        ("vector_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class _ReceivedMessage(ctypes.Structure):
    _fields_ = ("header", _MessageHeader), ("size", ctypes.c_uint)


class Receiver:
    """Has room for `count` datagrams of `size` bytes."""

    def __init__(self, count: int, size: int) -> None:
        self._memory = mmap.mmap(-1, count * size, mmap.MAP_PRIVATE)
        self._starts = range(0, count * size, size)
        self._messages = (_ReceivedMessage * count)()
        base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        for message, start in zip(self._messages, self._starts, strict=True):
            message.header.vectors = ctypes.pointer(_IoVector(base + start, size))
            message.header.vector_count = 1

    def waiting(self, handle: socket.socket) -> list[bytes]:
        """The datagrams that can be had at once, which may be none."""
        most = len(self._messages)
        count = _libc.recvmmsg(handle.fileno(), self._messages, most, socket.MSG_DONTWAIT, None)
        if count < 0:
            code = ctypes.get_errno()
            if not isinstance(error := OSError(code, os.strerror(code)), BlockingIOError):
                raise error
        filled = zip(self._starts[: max(count, 0)], self._messages, strict=False)
        return [self._memory[start : start + message.size] for start, message in filled]
