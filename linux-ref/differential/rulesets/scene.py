"""Draws the addresses, routes and links that one ruleset and its packets share."""

import random
from ipaddress import ip_address, ip_network

from differential.plan import FAMILIES, LINKS, NEIGHBOURS, PORTS, RouterInterface
from differential.prefixes import Network

TRANSPORT_PORTS = (22, 53, 80, 255, 256, 443, 1023, 1024, 5000, 65535)
CLASSES = (0, 0x01, 0x10, 0x28, 0xB8, 0xBB)
TTLS = (2, 3, 63, 64, 65, 255)
SIZES = (100, 101, 255, 256, 1000)
GROUPS = (0, 7, 300)
_WHOLE: dict[int, Network] = {4: ip_network("198.18.0.0/21"), 6: ip_network("2001:db8::/45")}


class Scene:
    def __init__(
        self, rng: random.Random, slow: random.Random, vlans: tuple[str, ...], vrf: tuple[str, ...]
    ) -> None:
        """`vrf` has the links that are in one. Its routes are those of main.

        `slow` is for the groups, since a change to them has the last ruleset compiled again.
        """
        self.rng, self.vrf = rng, vrf
        self.ports = (*PORTS, *vlans)
        self.links = (*LINKS, *vlans)
        self.groups = {link: slow.choice(GROUPS) for link in PORTS}
        self.routes: dict[Network, str | None] = {}  # None for a blackhole
        self.hosts: dict[int, list[str]] = {}
        for family in FAMILIES:
            networks: list[Network] = [*_WHOLE[family].subnets(3)]
            ways = [*rng.sample(self.ports, 4), *rng.choices(self.ports, k=3)]
            self.routes.update(zip(networks, (*ways, rng.choice((LINKS[-1], None))), strict=True))
            offsets = (1, 2, 127, 128, 254) if family == 4 else (1, 2, 1 << 64, 1 << 79)
            self.hosts[family] = [str(x[n]) for x in networks for n in rng.sample(offsets, 2)]

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def host(self, family: int) -> str:
        return self.rng.choice(self.hosts[family])

    def network(self, family: int) -> Network:
        lengths = (20, 22, 23, 24, 25, 31, 32) if family == 4 else (32, 46, 47, 48, 49, 64, 128)
        return ip_network(self.host(family)).supernet(new_prefix=self.rng.choice(lengths))

    def span(self, family: int) -> str:
        return "-".join(sorted(self.rng.sample(self.hosts[family], 2), key=ip_address))

    def way_to(self, address: str) -> str | None:
        found = ip_address(address)
        return next((way for network, way in self.routes.items() if found in network), None)

    def commands(self) -> list[str]:
        lines = [f"ip link set {link} group {group}" for link, group in self.groups.items()]
        for network, link in self.routes.items():
            gateway = RouterInterface(link or LINKS[0]).address(network.version, NEIGHBOURS[0])
            way = f"{network} via {gateway} dev {link}" if link else f"blackhole {network}"
            lines.append(f"ip route replace {way}")
        return lines
