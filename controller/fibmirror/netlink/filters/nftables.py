"""Finds the nftables chains that transit packets pass, and the rules that turn on reassembly.

Both include those of iptables-nft.
"""

import errno
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fibmirror.kernel.filters import Filter, Reach
from fibmirror.kernel.values import Family, Link
from fibmirror.netlink import framing
from fibmirror.netlink.filters import conntrack
from fibmirror.netlink.filters.source import EventSource, Findings, at, everywhere
from fibmirror.netlink.framing import Attributes, attribute_list, attributes, pack, text

GROUP = 7
_SUBSYSTEM = 10 << 8
_GET_TABLE, _GET_CHAIN, _GET_RULE, _GET_GENERATION = (_SUBSYSTEM | n for n in (1, 4, 7, 16))
_GET_SET, _GET_OBJECT = _SUBSYSTEM | 10, _SUBSYSTEM | 19
# Events about the elements of sets, and about generations: frequent, and no concern.
IRRELEVANT = frozenset(_SUBSYSTEM | n for n in (12, 14, 15, 30))
_HEADER_SIZE = 4

_TABLE_NAME, _TABLE_FLAGS = 1, 2
_DORMANT, _OWNED = 1, 2
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY, _CHAIN_TYPE = 1, 3, 4, 5, 7
_HOOK_NUMBER, _HOOK_DEVICE, _HOOK_DEVICES = 1, 3, 4
_DEVICE_PREFIX = 2
_RULE_TABLE, _RULE_CHAIN = 1, 2
_GENERATION_ID = 1
_ACCEPT = 1

_NETDEV, _BRIDGE = 5, 7
_NETDEV_EGRESS = 1
_INPUT, _OUTPUT, _INGRESS = 1, 3, 5
# Bridge and ARP tables are left out, since neither kind of traffic is ever offloaded.
_FAMILIES = {
    1: ("inet", tuple(Family)),
    2: ("ip", (Family.IPV4,)),
    _NETDEV: ("netdev", tuple(Family)),
    10: ("ip6", (Family.IPV6,)),
}
_ATTEMPTS = 5

# nf_ct_netns_get tracks both IP families for a bridge table, and refuses a netdev table.
_TRACKING_FAMILIES = {n: x for n, x in _FAMILIES.items() if n != _NETDEV} | {
    _BRIDGE: ("bridge", tuple(Family))
}
_EXPRESSIONS = "ct", "connlimit", "flow_offload", "masq", "nat", "redir", "synproxy", "tproxy"
# An expression's name is its first attribute, and so is that of an iptables match or target.
_TRACKING = re.compile(
    b"|".join(re.escape(pack(1, name)) for name in (*_EXPRESSIONS, *conntrack.EXTENSIONS))
)
_OWNING_TABLE, _OBJECT_TYPE = 1, 3
_TRACKING_OBJECTS = 3, 5, 7, 9, 10  # helper, connlimit, timeout, expectation and synproxy

_Tables = dict[tuple[int, bytes], int]  # flags by family and name


@dataclass(frozen=True)
class _Chain:
    label: str
    families: tuple[Family, ...]
    side: Reach | None  # for a chain on devices
    names: frozenset[str]
    prefixes: tuple[str, ...]

    def findings(self, links: Mapping[int, Link]) -> Findings:
        if self.side is None:
            return everywhere(self.families, Filter(self.label))
        return [
            finding
            for link in links.values()
            if link.name in self.names
            or link.name.startswith(self.prefixes)
            or not self.names.isdisjoint(link.altnames)
            for finding in at(self.side, self.families, Filter(self.label), link.index)
        ]


class Nftables(EventSource):
    subject = "nftables rules"

    def __init__(self) -> None:
        super().__init__(framing.NETLINK_NETFILTER, (GROUP,))
        self._tables: _Tables = {}
        self._chains: list[_Chain] = []
        self._links: dict[int, Link] = {}
        self._reassembly: Findings = []
        self._found: Findings = []

    def handle_event(self, kind: int, body: bytes) -> bool:
        self.stale |= kind not in IRRELEVANT
        return self.stale

    def scan(self, links: Mapping[int, Link]) -> Findings:
        # A table that a process owns goes with that process, and no event tells of it.
        if not self.stale and any(flags & _OWNED for flags in self._tables.values()):
            self.stale = self._read_tables() != self._tables
        # Before Linux 6.16 a hook follows its device through a rename, also with no event.
        moved = any(chain.side for chain in self._chains) and links != self._links
        if self.stale or moved:
            if self.stale or _names(links) != _names(self._links):
                self._read()
            self.stale = False
            self._links = dict(links)
            self._found = [each for chain in self._chains for each in chain.findings(links)]
            self._found += self._reassembly
        return self._found

    def _read(self) -> None:
        """Reads one generation: the chains of one and the rules of the next could look empty."""
        for _ in range(_ATTEMPTS):
            generation = self._generation()
            if generation is None:
                return
            self._tables = self._read_tables()
            self._chains = list(self._read_chains())
            self._reassembly = self._read_reassembly()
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
            if body[0] in _FAMILIES or (body[0], kind) == (_BRIDGE, _GET_TABLE):
                yield body[0], attributes(body, _HEADER_SIZE)

    def _read_tables(self) -> _Tables:
        return {
            (family, table[_TABLE_NAME]): _number(table[_TABLE_FLAGS])
            for family, table in self._dump(_GET_TABLE)
        }

    def _read_chains(self) -> Iterator[_Chain]:
        covered: set[Family] = set()
        self.nat_hooks = frozenset()
        for family, chain in self._dump(_GET_CHAIN):
            table = chain[_CHAIN_TABLE]
            if _CHAIN_HOOK not in chain or self._tables.get((family, table), 0) & _DORMANT:
                continue
            hook = attributes(chain[_CHAIN_HOOK])
            word, families = _FAMILIES[family]
            if text(chain.get(_CHAIN_TYPE, b"")) == "nat":
                self.nat_hooks |= set(families)
            side = _side(family, _number(hook[_HOOK_NUMBER]))
            local = not side and _number(hook[_HOOK_NUMBER]) in (_INPUT, _OUTPUT)
            if local or covered.issuperset(families):
                continue
            if _number(chain[_CHAIN_POLICY]) != _ACCEPT or self._has_rules(family, chain):
                label = f"nftables chain {word} {text(table)} {text(chain[_CHAIN_NAME])}"
                yield _Chain(label, families, side, *_devices(hook))
                covered.update(() if side else families)

    def _has_rules(self, family: int, chain: Attributes) -> bool:
        # The chain's use count would be cheaper, but it includes uncommitted transactions.
        which = pack(_RULE_TABLE, chain[_CHAIN_TABLE]) + pack(_RULE_CHAIN, chain[_CHAIN_NAME])
        return bool(self.channel.dump(_GET_RULE, _header(family) + which))

    def _read_reassembly(self) -> Findings:
        """Even a dormant table, or a chain that nothing jumps to, turns it on."""
        covered = {family for chain in self._chains if not chain.side for family in chain.families}
        found: Findings = []
        for family in sorted(_TRACKING_FAMILIES.keys() & {family for family, _ in self._tables}):
            word, families = _TRACKING_FAMILIES[family]
            if not covered.issuperset(families) and (table := self._tracking_table(family)):
                found += conntrack.reassembly(families, f"nftables table {word} {text(table)}")
                covered.update(families)
        return found

    def _tracking_table(self, family: int) -> bytes | None:
        for kind in (_GET_RULE, _GET_SET):
            for body in filter(_TRACKING.search, self.channel.dump(kind, _header(family))):
                found = attributes(body, _HEADER_SIZE)
                # The table's own name looks like an expression's, and may well be `nat`.
                table = found.pop(_OWNING_TABLE)
                if any(map(_TRACKING.search, found.values())):
                    return table
        for body in self.channel.dump(_GET_OBJECT, _header(family)):
            found = attributes(body, _HEADER_SIZE)
            if _number(found[_OBJECT_TYPE]) in _TRACKING_OBJECTS:
                return found[_OWNING_TABLE]
        return None


def _side(family: int, hook: int) -> Reach | None:
    if family == _NETDEV:
        return Reach.EGRESS if hook == _NETDEV_EGRESS else Reach.INGRESS
    return Reach.INGRESS if hook == _INGRESS else None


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
