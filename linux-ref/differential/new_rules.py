"""Adds rules with selectors that kernels know and Debian 12's `ip` does not."""

import os
import socket
import struct
from functools import cache

from fibmirror.mininet.namespace import Namespace

SELECTORS = ("dscp", "flowlabel")

_RTM_NEWRULE, _FR_ACT_TO_TBL = 32, 1
_REQUEST_ACK_CREATE = 0x405
# From linux/fib_rules.h: each word's attribute and its format.
_ATTRIBUTES = {"pref": (6, "I"), "lookup": (15, "I"), "dscp": (25, "B"), "flowlabel": (26, "!I")}
_FLOWLABEL_MASK = (27, struct.pack("!I", 0xFFFFF))


def add(namespace: Namespace, family: int, words: list[str]) -> str:
    """Takes pairs such as `pref 10 dscp 46 lookup 7`, and returns the kernel's error, if any."""
    attributes = []
    for name, value in zip(words[::2], words[1::2], strict=False):
        if name not in _ATTRIBUTES:
            return f"such a rule can have only {', '.join(_ATTRIBUTES)}"
        kind, layout = _ATTRIBUTES[name]
        attributes.append((kind, struct.pack(layout, int(value, 0))))
    if "flowlabel" in words:
        attributes.append(_FLOWLABEL_MASK)
    body = struct.pack(
        "7BB4x", socket.AF_INET6 if family == 6 else socket.AF_INET, *[0] * 6, _FR_ACT_TO_TBL
    )
    for kind, data in attributes:
        body += struct.pack("HH", 4 + len(data), kind) + data.ljust(4, b"\0")
    header = struct.pack("IHHII", 16 + len(body), _RTM_NEWRULE, _REQUEST_ACK_CREATE, 1, 0)
    with namespace.entered(), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        netlink.send(header + body)
        (code,) = struct.unpack_from("i", netlink.recv(4096), 16)
    return os.strerror(-code) if code else ""


@cache
def understood(selector: str) -> bool:
    """An old kernel may ignore a selector. One that reads it refuses a value out of range."""
    too_large = {"dscp": "64", "flowlabel": "0x100000"}[selector]
    with Namespace() as namespace:
        good, bad = (add(namespace, 6, [selector, v, "lookup", "1"]) for v in ("1", too_large))
    return not good and bool(bad)
