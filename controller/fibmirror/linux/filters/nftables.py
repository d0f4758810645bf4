"""The nftables base chains that transit packets pass, which include those of iptables-nft."""

import errno
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fibmirror.kernel.values import Family, Link
from fibmirror.linux import netlink
from fibmirror.linux.filters.source import EVERY_LINK, Announced, Findings
from fibmirror.linux.netlink import Attributes, attribute_list, attributes, pack, text

GROUP = 7
_SUBSYSTEM = 10 << 8
_GET_TABLE, _GET_CHAIN, _GET_RULE, _GET_GENERATION = (_SUBSYSTEM | n for n in (1, 4, 7, 16))
# Events about sets, their elements, generations and stateful objects: frequent, and no concern.
IRRELEVANT = frozenset(_SUBSYSTEM | n for n in (9, 11, 12, 14, 15, 18, 20, 29, 30, 31))
_HEADER_SIZE = 4

_TABLE_NAME, _TABLE_FLAGS = 1, 2
_DORMANT, _OWNED = 1, 2
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY = 1, 3, 4, 5
_HOOK_NUMBER, _HOOK_DEVICE, _HOOK_DEVICES = 1, 3, 4
_DEVICE_PREFIX = 2
_RULE_TABLE, _RULE_CHAIN = 1, 2
_GENERATION_ID = 1
_ACCEPT = 1

_NETDEV = 5
_INPUT, _OUTPUT, _INGRESS = 1, 3, 5
# Bridge and ARP tables are left out, since neither kind of traffic is ever offloaded.
_FAMILIES = {
    1: ("inet", tuple(Family)),
    2: ("ip", (Family.IPV4,)),
    _NETDEV: ("netdev", tuple(Family)),
    10: ("ip6", (Family.IPV6,)),
}
_ATTEMPTS = 5

_Tables = dict[tuple[int, bytes], int]  # flags by family and name


@dataclass(frozen=True)
class _Chain:
    label: str
    families: tuple[Family, ...]
    by_device: bool
    names: frozenset[str]
    prefixes: tuple[str, ...]

    def links(self, links: Mapping[int, Link]) -> list[int]:
        if not self.by_device:
            return [EVERY_LINK]
        return [
            link.index
            for link in links.values()
            if link.name in self.names
            or link.name.startswith(self.prefixes)
            or not self.names.isdisjoint(link.altnames)
        ]


class Nftables(Announced):
    subject = "nftables rules"

    def __init__(self) -> None:
        super().__init__(netlink.NETLINK_NETFILTER, (GROUP,))
        self._tables: _Tables = {}
        self._chains: list[_Chain] = []
        self._links: dict[int, Link] = {}
        self._found: Findings = {}

    def notice(self, kind: int, body: bytes) -> bool:
        self.stale |= kind not in IRRELEVANT
        return self.stale

    def scan(self, links: Mapping[int, Link]) -> Findings:
        # A table that a process owns goes with that process, and no event tells of it.
        if not self.stale and any(flags & _OWNED for flags in self._tables.values()):
            self.stale = self._read_tables() != self._tables
        # Before Linux 6.16 a hook follows its device through a rename, also with no event.
        moved = any(chain.by_device for chain in self._chains) and links != self._links
        if self.stale or moved:
            if self.stale or _names(links) != _names(self._links):
                self._read()
            self.stale = False
            self._links = dict(links)
            self._found = {
                (index, family): chain.label
                for chain in reversed(self._chains)
                for index in chain.links(links)
                for family in chain.families
            }
        return self._found

    def _read(self) -> None:
        """Reads one generation: the chains of one and the rules of the next could look empty."""
        for _ in range(_ATTEMPTS):
            generation = self._generation()
            if generation is None:
                return
            self._tables = self._read_tables()
            self._chains = list(self._read_chains())
            if self._generation() == generation:
                return
        raise InterruptedError(errno.EINTR, "they keep changing")

    def _generation(self) -> bytes | None:
        """None if the kernel has no nftables."""
        try:
            (reply,) = self.channel.request(_GET_GENERATION, _header(0))
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
                return None
            raise
        return attributes(reply, _HEADER_SIZE)[_GENERATION_ID]

    def _dump(self, kind: int) -> Iterator[tuple[int, Attributes]]:
        for body in self.channel.dump(kind, _header(0)):
            if body[0] in _FAMILIES:
                yield body[0], attributes(body, _HEADER_SIZE)

    def _read_tables(self) -> _Tables:
        return {
            (family, table[_TABLE_NAME]): _number(table[_TABLE_FLAGS])
            for family, table in self._dump(_GET_TABLE)
        }

    def _read_chains(self) -> Iterator[_Chain]:
        covered: set[Family] = set()
        for family, chain in self._dump(_GET_CHAIN):
            table = chain[_CHAIN_TABLE]
            if _CHAIN_HOOK not in chain or self._tables.get((family, table), 0) & _DORMANT:
                continue
            hook = attributes(chain[_CHAIN_HOOK])
            word, families = _FAMILIES[family]
            by_device = family == _NETDEV or _number(hook[_HOOK_NUMBER]) == _INGRESS
            local = not by_device and _number(hook[_HOOK_NUMBER]) in (_INPUT, _OUTPUT)
            if local or covered.issuperset(families):
                continue
            if _number(chain[_CHAIN_POLICY]) != _ACCEPT or self._has_rules(family, chain):
                label = f"nftables chain {word} {text(table)} {text(chain[_CHAIN_NAME])}"
                yield _Chain(label, families, by_device, *_devices(hook))
                covered.update(() if by_device else families)

    def _has_rules(self, family: int, chain: Attributes) -> bool:
        # The chain's use count would be cheaper, but it includes uncommitted transactions.
        which = pack(_RULE_TABLE, chain[_CHAIN_TABLE]) + pack(_RULE_CHAIN, chain[_CHAIN_NAME])
        return bool(self.channel.dump(_GET_RULE, _header(family) + which))


def _devices(hook: Attributes) -> tuple[frozenset[str], tuple[str, ...]]:
    """The names that a hook is bound to, and the prefixes of its wildcards."""
    listed = list(attribute_list(hook.get(_HOOK_DEVICES, b"")))
    if not listed and _HOOK_DEVICE in hook:
        return frozenset([text(hook[_HOOK_DEVICE])]), ()
    names = frozenset(text(name) for kind, name in listed if kind != _DEVICE_PREFIX)
    return names, tuple(text(name) for kind, name in listed if kind == _DEVICE_PREFIX)


def _names(links: Mapping[int, Link]) -> dict[int, str]:
    return {index: link.name for index, link in links.items()}


def _header(family: int) -> bytes:
    return bytes([family]).ljust(_HEADER_SIZE, b"\0")


def _number(value: bytes) -> int:
    return int.from_bytes(value, "big")
