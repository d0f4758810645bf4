"""Sets up what the SRv6 labs share: two tenants with the same addresses, at two sites each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fibmirror.mininet.namespace import Namespace
from labs import traffic
from labs.proof import Disproved, Expected, Proof

NEEDS = frozenset({"srv6", "vrf", "vlan"})
MTU = 9000
# With room for an outer header and an SRH of three segments.
FABRIC_MTU = 9100
FLOWS = 20
_LAST_RESORT = 4278198272


@dataclass(frozen=True)
class Tenant:
    """`number` is its VLAN and its table. Its hosts are called NAME1 and NAME2, by their site."""

    name: str
    number: int
    ipv6: bool = True

    def addresses(self, site: int, node: int = 100) -> list[str]:
        return [f"10.{site}.0.{node}", f"2001:db8:{site}::{node}"][: 1 + self.ipv6]

    def with_lengths(self, site: int, node: int) -> list[str]:
        return [f"{each}/{64 if ':' in each else 24}" for each in self.addresses(site, node)]

    def subnets(self, site: int) -> list[str]:
        return [f"10.{site}.0.0/24", f"2001:db8:{site}::/64"][: 1 + self.ipv6]

    def host(self, site: int) -> str:
        """The `ip` commands of its host at a site."""
        return "\n".join(
            [f"address add {each} dev eth0" for each in self.with_lengths(site, 100)]
            + [f"route add default via {each}" for each in self.addresses(site, 1)]
        )


def close_vrf(router: Namespace, tenant: Tenant, site: int, link: str) -> None:
    """Puts a link in a VRF from which nothing falls through to main."""
    table = f"table {tenant.number}"
    router.ip(f"link add {tenant.name} up type vrf {table}")
    router.sysctl("vrf/strict_mode", 1)
    router.sysctl("ipv6/seg6_flowlabel", 1)
    router.sysctl(f"ipv6/conf/{link}/disable_ipv6", int(not tenant.ipv6))
    script = [
        *(f"route add unreachable {x} metric {_LAST_RESORT} {table}" for x in ("0/0", "::/0")),
        f"link set {link} master {tenant.name}",
        *(f"address add {each} dev {link}" for each in tenant.with_lengths(site, 1)),
    ]
    router.ip("\n".join(script))


def let_out(router: Namespace, tenant: Tenant, first_segments: Iterable[str]) -> None:
    """Linux looks a tunnel's first segment up in the tenant's own VRF."""
    router.ip("\n".join(f"route add throw {x}/128 table {tenant.number}" for x in first_segments))


def pairs(tenant: Tenant, near: int) -> Iterator[tuple[str, str]]:
    """A source at one site and a destination at the other, for each family."""
    return zip(tenant.addresses(near), tenant.addresses(3 - near), strict=True)


def stay_apart(proof: Proof, tenant: Tenant, other: Tenant, path: Iterable[str]) -> None:
    """Sends flows each way. The other tenant's host has the same address, and must get none."""
    nodes, counts = proof.network.nodes, dict.fromkeys(path, FLOWS)
    for near, far in ((1, 2), (2, 1)):
        sender, receiver = nodes[f"{tenant.name}{near}"], nodes[f"{tenant.name}{far}"]
        for source, address in pairs(tenant, near):
            with (
                proof.forwarded(f"{FLOWS} flows, {tenant.name}{near} to {address}", **counts),
                traffic.undisturbed(nodes[f"{other.name}{far}"], f"{other.name}{far}"),
            ):
                traffic.send_flows(sender, source, receiver, address, FLOWS)


def full_size_tcp(proof: Proof, tenant: Tenant, path: Iterable[str]) -> None:
    nodes, segments = proof.network.nodes, 30
    # Acknowledgements come on top, and a plain Linux router counts what GRO merged as one.
    counts: dict[str, Expected] = {
        name: range(segments if name in proof.network.routers else 1, 10 * segments)
        for name in path
    }
    for near, far in ((1, 2), (2, 1)):
        sender, receiver = nodes[f"{tenant.name}{near}"], nodes[f"{tenant.name}{far}"]
        for source, address in pairs(tenant, near):
            # Less IP, TCP and its timestamps.
            full = MTU - (40 if ":" in address else 20) - 20 - 12
            with proof.forwarded(f"TCP, {tenant.name}{near} to {address}", **counts):
                largest = traffic.transfer(sender, source, receiver, address, segments * full)
                # A round trip behind the last segments keeps them out of the next count.
                traffic.ping(sender, address, 1)
            proof.say(f"  intact, in segments of {largest} bytes")
            if largest != full:
                raise Disproved(f"a full-size segment has {full} bytes")
