"""Wraps the bpf system call, for the few queries that every target needs."""

import ctypes
import errno
import os
import platform

_SYSCALLS = {
    "x86_64": 321,
    "aarch64": 280,
    "riscv64": 280,
    "loongarch64": 280,
    "ppc64le": 361,
    "s390x": 351,
    "armv7l": 386,
    "i686": 357,
}
_SYSCALL = _SYSCALLS.get(platform.machine())

_libc = ctypes.CDLL(None, use_errno=True)


def call(command: int, attributes: "ctypes.Array[ctypes.c_uint32]") -> int:
    """The kernel may write its answer into `attributes`."""
    if _SYSCALL is None:
        raise OSError(errno.EOPNOTSUPP, f"the bpf call of {platform.machine()} is not known")
    result = int(_libc.syscall(_SYSCALL, command, attributes, ctypes.sizeof(attributes)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def words(packed: bytes) -> "ctypes.Array[ctypes.c_uint32]":
    return (ctypes.c_uint32 * (len(packed) // 4)).from_buffer_copy(packed)
