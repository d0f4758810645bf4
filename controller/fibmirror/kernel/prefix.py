"""Represents prefixes as plain bytes: the address, then one byte of length.

A full table holds over a million of them. In this form they are small, they are slices of a netlink
message, they pass to C by joining, and they sort by address and then by length.
"""

import ipaddress
from collections.abc import Iterator

Prefix = bytes


def parse(text: str) -> Prefix:
    network = ipaddress.ip_network(text)
    return make(network.network_address.packed, network.prefixlen)


def show(prefix: Prefix) -> str:
    if len(prefix) in (5, 17):
        return f"{show_address(prefix[:-1])}/{prefix[-1]}"
    return f"0x{prefix[:-1].hex()}/{prefix[-1]}"


def show_address(address: bytes) -> str:
    return str(ipaddress.ip_address(address))


def make(address: bytes, length: int) -> Prefix:
    """The prefix of that length which holds the address."""
    spare = 8 * len(address) - length
    value = int.from_bytes(address, "big") >> spare << spare
    return value.to_bytes(len(address), "big") + bytes((length,))


def host(address: bytes) -> Prefix:
    return address + bytes((8 * len(address),))


def last_host(prefix: Prefix) -> Prefix:
    """Of all the prefixes inside it, the one that sorts last."""
    size = len(prefix) - 1
    address = int.from_bytes(prefix[:-1], "big") | (1 << 8 * size - prefix[-1]) - 1
    return host(address.to_bytes(size, "big"))


def everything(size: int) -> Prefix:
    """The /0 of addresses that are `size` bytes long."""
    return bytes(size + 1)


def covers(outer: Prefix, inner: Prefix) -> bool:
    return outer[-1] <= inner[-1] and make(inner[:-1], outer[-1]) == outer


def enclosing(prefix: Prefix) -> Iterator[Prefix]:
    """The prefix itself and every shorter one around it, longest first."""
    return (make(prefix[:-1], length) for length in range(prefix[-1], -1, -1))


def spanning(start: int, end: int, size: int) -> Iterator[Prefix]:
    """The fewest prefixes that hold exactly the values from `start` up to, not including, `end`."""
    bits = 8 * size
    while start < end:
        aligned = (start & -start).bit_length() - 1 if start else bits
        spare = min(aligned, (end - start).bit_length() - 1)
        yield start.to_bytes(size, "big") + bytes((bits - spare,))
        start += 1 << spare
