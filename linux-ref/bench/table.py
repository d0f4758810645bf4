"""Reads routing tables from text files, as lists of prefixes."""

import gzip
import re
import socket
import zlib
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import webencodings

from fibmirror.errors import FibmirrorError


class TableFamily(Enum):
    IPV4 = ("IPv4", socket.AF_INET, 32)
    IPV6 = ("IPv6", socket.AF_INET6, 128)

    def __init__(self, label: str, number: int, bits: int) -> None:
        self.label = label
        self.number = number
        self.bits = bits

    def pack(self, address: int) -> bytes:
        return address.to_bytes(self.bits // 8, "big")

    def show(self, address: int) -> str:
        return socket.inet_ntop(self.number, self.pack(address))

    def parse(self, text: str) -> int:
        return int.from_bytes(socket.inet_pton(self.number, text), "big")


class Prefix(NamedTuple):
    network: int
    length: int


@dataclass(frozen=True)
class PrefixTable:
    """Each family's prefixes, without repeats and in the order given, and any nexthops given."""

    name: str
    prefixes: dict[TableFamily, list[Prefix]]
    nexthops: dict[TableFamily, dict[Prefix, str]] = field(default_factory=dict)


_SEPARATORS = re.compile(r"""[\s,;|"']+""")


def read(path: Path) -> PrefixTable:
    """Reads one prefix a line. A nexthop may follow it."""
    found: dict[TableFamily, dict[Prefix, None]] = {family: {} for family in TableFamily}
    nexthops: dict[TableFamily, dict[Prefix, str]] = {family: {} for family in TableFamily}
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        words = [word for word in _SEPARATORS.split(line.partition("#")[0]) if word]
        if not words:
            continue
        try:
            family, prefix = parse_prefix(words[0])
            _check_nexthop(words[1:])
            if len(words) == 2 and "/" not in words[0] and _is_length(words[1], family):
                raise ValueError(f"{words[1]!r} may be a length; write it after a /, as in /24")
        except ValueError as error:
            raise FibmirrorError(f"{path}, line {number}: {error}") from None
        found[family][prefix] = None
        if words[1:] not in ([], ["via"]):
            nexthops[family].setdefault(prefix, words[-1])
    if not any(found.values()):
        raise FibmirrorError(f"{path} holds no prefixes; write one a line, such as 192.0.2.0/24")
    return PrefixTable(
        path.name, {family: list(prefixes) for family, prefixes in found.items()}, nexthops
    )


def parse_prefix(text: str) -> tuple[TableFamily, Prefix]:
    """An address with no length is a host route, as `ip route` shows one."""
    address, slash, digits = text.partition("/")
    family = TableFamily.IPV6 if ":" in address else TableFamily.IPV4
    try:
        network = family.parse(address)
    except (OSError, ValueError):
        raise ValueError(
            f"{text[:60]!r} is not a prefix such as 192.0.2.0/24; correct it or put # before it"
        ) from None
    if not slash:
        return family, Prefix(network, family.bits)
    if not (
        digits.isascii() and digits.isdigit() and len(digits) <= 3 and int(digits) <= family.bits
    ):
        raise ValueError(f"the length of {text[:60]!r} must be from 0 to {family.bits}")
    length = int(digits)
    if host := network % (1 << family.bits - length):
        raise ValueError(f"{text} has host bits set; write {family.show(network - host)}/{length}")
    return family, Prefix(network, length)


def _is_length(word: str, family: TableFamily) -> bool:
    """Or a netmask. No gateway has an address that begins so."""
    if word.isascii() and word.isdigit():
        return len(word) <= 3 and int(word) <= family.bits
    return word.lower().startswith(("255.", "ffff:"))


def _check_nexthop(words: list[str]) -> None:
    # Taking a second prefix for a nexthop would drop a route without a word.
    if any("/" in word for word in words) or len(words) - (words[:1] == ["via"]) > 1:
        raise ValueError(
            f"{' '.join(words)[:60]!r} is not a nexthop; write one prefix and at most one nexthop"
        )


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FibmirrorError(f"cannot read the table {path}: {error.strerror}") from None
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise FibmirrorError(f"{path} is a damaged gzip file ({error})") from None
    # Only comments can hold anything but ASCII, so their encoding does not matter.
    return webencodings.decode(data, "utf-8", errors="replace")[0]
