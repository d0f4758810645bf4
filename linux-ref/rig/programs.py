"""Attaches BPF programs with one fixed verdict to the hooks that other software uses."""

import ctypes
import os
import struct
from typing import BinaryIO

import pytest

from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink.filters import bpf

_LOAD, _CREATE_LINK = 5, 28
_CLASSIFIER, _NETFILTER, _NETFILTER_HOOK = 3, 32, 45


def attach_tcx(namespace: Namespace, index: int, hook: int) -> BinaryIO:
    """Passes everything, until the returned file is closed."""
    return _attach(namespace, _CLASSIFIER, 0, struct.pack("3I", index, hook, 0))


def attach_netfilter(namespace: Namespace, family: int, hook: int, flags: int = 0) -> BinaryIO:
    """Drops everything, until the returned file is closed."""
    target = struct.pack("7I", 0, _NETFILTER_HOOK, 0, family, hook, 77, flags)
    return _attach(namespace, _NETFILTER, _NETFILTER_HOOK, target)


def _attach(namespace: Namespace, kind: int, attach_type: int, target: bytes) -> BinaryIO:
    code = ctypes.create_string_buffer(struct.pack("=B7xB7x", 0xB7, 0x95))  # r0 = 0; exit
    licence = ctypes.create_string_buffer(b"Apache-2.0")
    pointers = ctypes.addressof(code), ctypes.addressof(licence)
    program = struct.pack("=IIQQ44xI", kind, 2, *pointers, attach_type)
    with namespace.entered(), _call(_LOAD, program) as loaded:
        return _call(_CREATE_LINK, struct.pack("I", loaded.fileno()) + target)


def _call(command: int, attributes: bytes) -> BinaryIO:
    try:
        return os.fdopen(bpf.call(command, bpf.words(attributes)), "rb", buffering=0)
    except OSError as error:
        pytest.skip(f"this kernel lacks the hook: {error.strerror}")
