"""Defines the names and addresses of the router that every script starts from.

Link eN has 10.0.N.1/24 and fc00:N::1/64, with permanent neighbours at hosts 2 and 3. Its cable
ends at wN, in a namespace of its own. e1 to e4 are ports, and e5 is not.
"""

from dataclasses import dataclass

LINKS = ("e1", "e2", "e3", "e4", "e5")
PORTS = LINKS[:4]
BOND, BOND_MEMBERS = "bond0", ("e3", "e4")
ROUTER, NEIGHBOURS = 1, (2, 3)
FAMILIES = (4, 6)
ETHERNET_MTU, JUMBO = 1500, 9000
NICS = ("virtio-net", "e1000e")
CABLES = ("veth", "tap", *NICS, *(f"bond:{model}" for model in NICS))


@dataclass(frozen=True)
class Uplink:
    """One of CABLES. A bond has the link's name, and two members that are named after it."""

    name: str

    @property
    def kind(self) -> str:
        return self.name.removeprefix("bond:")

    @property
    def bonded(self) -> bool:
        return self.kind != self.name

    @property
    def is_nic(self) -> bool:
        return self.kind in NICS

    def far_mtu(self, near_mtu: int) -> int:
        """Only a veth's drivers look at the other end's MTU."""
        return near_mtu if self.kind == "veth" else JUMBO


@dataclass(frozen=True)
class RouterInterface:
    """A link such as `e1`, or a VLAN on it such as `e1.100`."""

    name: str

    @property
    def link(self) -> str:
        return self.name.partition(".")[0]

    @property
    def vlan(self) -> int | None:
        tag = self.name.partition(".")[2]
        return int(tag) if tag else None

    @property
    def _number(self) -> int:
        return int(self.link[1:])

    def address(self, family: int, host: int) -> str:
        if family == 4:
            return f"10.{(self.vlan or 0) % 256}.{self._number}.{host}"
        return f"fc00:{self._number}{f':{self.vlan}' if self.vlan else ''}::{host:x}"

    def own_address(self, family: int) -> str:
        return f"{self.address(family, ROUTER)}/{24 if family == 4 else 64}"

    def mac(self, host: int) -> str:
        return f"02:00:00:00:{self._number:02x}:{host:02x}"

    def provision(self, device: str | None = None) -> list[str]:
        """The commands that give the interface, or `device` in its place, its addresses."""
        device = device or self.name
        addresses = [f"ip address replace {self.own_address(f)} dev {device}" for f in FAMILIES]
        return addresses + [
            f"ip neigh replace {self.address(family, host)} lladdr {self.mac(host)} dev {device}"
            for family in FAMILIES
            for host in NEIGHBOURS
        ]


def far_end(link: str) -> str:
    return "w" + link[1:]


def members(bond: str) -> tuple[str, str]:
    return f"{bond}a", f"{bond}b"


def settings(links: tuple[str, ...]) -> dict[str, object]:
    """Sysctls that take the clock and chance out of what Linux sends."""
    hour = 3600
    frozen_neighbours = {
        f"{family}/neigh/{link}/{name}": value
        for family in ("ipv4", "ipv6")
        for link in links
        for name, value in (
            ("base_reachable_time_ms", hour * 1000),
            ("retrans_time_ms", hour * 1000),
            ("delay_first_probe_time", hour),
            ("gc_stale_time", hour),
        )
    }
    return {
        "ipv4/icmp_ratemask": 0,
        "ipv6/icmp/ratelimit": 0,
        "ipv6/icmp/ratemask": "\n",
        "ipv6/auto_flowlabels": 0,
        **frozen_neighbours,
    }
