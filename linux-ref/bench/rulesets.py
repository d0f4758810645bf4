"""Writes the two rulesets that the firewall is measured with, and picks traffic that they pass."""

import random
from collections.abc import Sequence

from bench.table import Prefix, TableFamily, parse_prefix
from bench.workload import Destination, Ranges

RULES = 200
TABLE = "inet border"
STATEFUL = """
table inet stateful {
    chain forward {
        type filter hook forward priority filter; policy drop;
        ct state established,related accept
        ct state invalid drop
        iifname "out*" accept
    }
}
"""

_BOGONS = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24", "192.168.0.0/16", "198.51.100.0/24"),
    *("203.0.113.0/24", "224.0.0.0/3"),
    *("::/8", "100::/64", "2001:10::/28", "2001:db8::/32", "3ffe::/16", "fc00::/7", "fec0::/10"),
)
# The network behind the router, which no packet from outside may claim as its source.
_OWN = {TableFamily.IPV4: "198.19.0.0/16", TableFamily.IPV6: "2001:2:0:100::/56"}
_LENGTHS = {TableFamily.IPV4: (24, 24, 28, 32), TableFamily.IPV6: (48, 48, 56, 64)}
_PORTS = 19, 22, 23, 69, 111, 123, 135, 161, 179, 389, 445, 1900, 3389, 5900, 11211


class Border:
    """Bogons, anti-spoofing and a blocklist before routing, then an access list for services."""

    def __init__(self, family: TableFamily, routed: Sequence[Destination], blocked: int) -> None:
        self._family, chance = family, random.Random(0)
        self._bogons = [prefix for each, prefix in map(parse_prefix, _BOGONS) if each is family]
        shift = family.bits - _LENGTHS[family][0]
        # At most half of the traffic is lost to the list, however few networks the table has.
        bogus = Ranges(family, dict.fromkeys(self._bogons, 1))
        apart = list({x >> shift: x for x, _ in routed if not bogus.hop(x)}.values())
        self.flood = apart[: min(blocked, len(apart) // 2)]
        self._blocked = [self._around(x, chance.choice(_LENGTHS[family])) for x in self.flood]
        barred = Ranges(family, dict.fromkeys([*self._bogons, *self._blocked], 1))
        self.passing = [each for each in routed if not barred.hop(each.address)]
        self._rules = [self._rule(chance) for _ in range(RULES)]

    def _around(self, address: int, length: int) -> Prefix:
        shift = self._family.bits - length
        return Prefix(address >> shift << shift, length)

    def _listed(self, prefixes: Sequence[Prefix]) -> str:
        return ", ".join(f"{self._family.show(network)}/{length}" for network, length in prefixes)

    @property
    def _ip(self) -> str:
        return "ip" if self._family is TableFamily.IPV4 else "ip6"

    def _rule(self, chance: random.Random) -> str:
        """None of them matches the traffic, which therefore meets them all."""
        own = parse_prefix(_OWN[self._family])[1]
        server = own.network | chance.getrandbits(self._family.bits - own.length)
        service = f"{chance.choice(('tcp', 'udp'))} dport {chance.choice(_PORTS)}"
        if chance.random() < 0.5:
            subnet = self._listed([self._around(server, own.length + 8)])
            return f"{self._ip} daddr {subnet} {service} drop"
        client = self._listed([self._around(chance.choice(self.passing).address, own.length + 8)])
        hosts = f"{self._ip} saddr {client} {self._ip} daddr {self._family.show(server)}"
        return f"{hosts} {service} accept"

    def describe(self) -> str:
        return f"bogons, anti-spoofing, {RULES} rules and {len(self._blocked):,} blocked prefixes"

    def text(self) -> str:
        kind = f"type {self._family.label.lower()}_addr; flags interval;"
        rules = "\n".join(self._rules)
        return f"""
table {TABLE} {{
    set bogons {{ {kind} elements = {{ {self._listed(self._bogons)} }}; }}
    set blocked {{ {kind} elements = {{ {self._listed(self._blocked)} }}; }}
    counter flood {{ }}
    chain early {{
        type filter hook prerouting priority raw;
        {self._ip} saddr @bogons drop
        iifname "in*" {self._ip} saddr {_OWN[self._family]} drop
        {self._ip} saddr @blocked counter name flood drop
    }}
    chain services {{
        type filter hook forward priority filter;
        {rules}
    }}
}}
"""
