"""Assigns addresses and routes to a topology. Each switch is a router, with shortest-path ECMP."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_interface, ip_network

from fibmirror.errors import FibmirrorError
from fibmirror.mininet.lab.plan import Cable
from fibmirror.mininet.lab.topology import IPAddress, IPInterface, Topology

IPNetwork = IPv4Network | IPv6Network


@dataclass(frozen=True)
class _Pools:
    """Each subnet has `length`, and starts at a multiple of `step`."""

    ranges: tuple[str, ...]
    step: int
    length: int


_HOST_POOLS = {
    4: _Pools(("10.0.0.0/8", "192.168.0.0/16"), 24, 24),
    6: _Pools(("2001:db8::/32", "fd01::/32"), 48, 64),
}
_LINK_POOLS = {
    4: _Pools(("172.16.0.0/12", "100.64.0.0/10"), 30, 30),
    6: _Pools(("fd00::/32", "3fff::/32"), 48, 64),
}


@dataclass(frozen=True)
class Site:
    """A host's place. `prefix` is its subnet if it has that to itself, and else its address."""

    switch: str
    port: str
    address: IPInterface
    gateway: IPAddress
    prefix: IPNetwork


@dataclass(frozen=True)
class PathHop:
    port: str
    own: IPAddress
    neighbour: str
    gateway: IPAddress


class Addressing:
    """The addresses and routes of one IP version."""

    def __init__(self, topology: Topology, version: int = 4) -> None:
        self.topology = topology
        self._version = version
        given = {name: host.addresses.get(version) for name, host in topology.hosts.items()}
        gateways = (host.gateways.get(version) for host in topology.hosts.values())
        self._taken = [each.network for each in given.values() if each]
        self._taken += [ip_network(each) for each in gateways if each]
        subnets, self._links = self._free(_HOST_POOLS[version]), self._free(_LINK_POOLS[version])
        self._addresses = {
            name: address or ip_interface(f"{next(subnets)[1]}/{_HOST_POOLS[version].length}")
            for name, address in given.items()
        }
        self.sites: dict[str, Site] = {}
        self.hops: dict[str, list[PathHop]] = defaultdict(list)
        for cable in topology.cables:
            if cable.near in topology.hosts:
                self.sites[cable.near] = self._site(cable)
            else:
                link = next(self._links)
                near, far = link[1], link[2]
                self.hops[cable.near].append(PathHop(f"swp{cable.near_port}", near, cable.far, far))
                self.hops[cable.far].append(PathHop(f"swp{cable.far_port}", far, cable.near, near))
        self.distances = {name: self._distances_from(name) for name in topology.switches}

    def _free(self, pools: _Pools) -> Iterator[IPNetwork]:
        for pool in map(ip_network, pools.ranges):
            if not any(pool[0] in each and pool[-1] in each for each in self._taken):
                blocks = pool.subnets(new_prefix=pools.step)
                next(blocks)  # So that the first host is 10.0.1.1, as in the tutorials.
                subnets = (ip_network(f"{block[0]}/{pools.length}") for block in blocks)
                yield from (x for x in subnets if not any(map(x.overlaps, self._taken)))
        raise FibmirrorError(f"the hosts' subnets leave no room in {' or '.join(pools.ranges)}")

    def _site(self, cable: Cable) -> Site:
        address = self._addresses[cable.near]
        subnet, everyone = address.network, self._addresses.values()
        gateway = self.topology.hosts[cable.near].gateways.get(self._version)
        if gateway is None:
            # 10.0.1.254, or 2001:db8:1::fe.
            size = subnet.num_addresses if self._version == 4 else min(subnet.num_addresses, 256)
            last = subnet[size - 2] if size > 2 else address.ip
            free = all(each.ip != last for each in everyone)
            gateway = last if free else next(self._links)[1]
        alone = sum(subnet.overlaps(each.network) for each in everyone) == 1
        usable = subnet.num_addresses <= 2 or not {address.ip, gateway} & {subnet[0], subnet[-1]}
        on_link = gateway in subnet or (self._version == 6 and gateway.is_link_local)
        prefix = subnet if alone and usable and on_link else ip_network(address.ip)
        return Site(cable.far, f"swp{cable.far_port}", address, gateway, prefix)

    def _distances_from(self, start: str) -> dict[str, int]:
        distances, queue = {start: 0}, [start]
        for switch in queue:
            for hop in self.hops[switch]:
                if hop.neighbour not in distances:
                    distances[hop.neighbour] = distances[switch] + 1
                    queue.append(hop.neighbour)
        for switch in self.topology.switches:
            if switch not in distances:
                raise FibmirrorError(f"the topology has no path from {start} to {switch}")
        return distances

    def host_commands(self, name: str) -> Iterator[str]:
        site = self.sites[name]
        if self._version == 4 and (mac := self.topology.hosts[name].mac):
            yield f"link set eth0 address {mac}"
        yield f"address add {site.address.ip}/{site.prefix.prefixlen} dev eth0"
        yield f"route add default via {site.gateway} dev eth0 onlink"

    def switch_commands(self, name: str) -> Iterator[str]:
        for hop in self.hops[name]:
            yield f"address add {hop.own}/{_LINK_POOLS[self._version].length} dev {hop.port}"
        for site in self.sites.values():
            if site.switch != name:
                distance = self.distances[site.switch]
                nearer = (x for x in self.hops[name] if distance[x.neighbour] < distance[name])
                ways = " ".join(f"nexthop via {hop.gateway}" for hop in nearer)
                yield f"route add {site.prefix} {ways}"
            elif site.gateway in site.prefix:
                yield f"address add {site.gateway}/{site.prefix.prefixlen} dev {site.port}"
            elif self._version == 4:
                yield f"address add {site.gateway} peer {site.prefix} dev {site.port}"
            else:
                yield f"address add {site.gateway}/128 dev {site.port}"
                yield f"route add {site.prefix} dev {site.port}"

    def picture(self) -> Iterator[str]:
        for name, site in self.sites.items():
            near = f"{name} {site.address.ip}/{site.prefix.prefixlen}"
            yield f"    {near:<28} --- {site.switch} {site.port} {site.gateway}"
        order = self.topology.switches.index
        for name in self.topology.switches:
            for hop in (hop for hop in self.hops[name] if order(hop.neighbour) > order(name)):
                back = next(x for x in self.hops[hop.neighbour] if x.own == hop.gateway)
                near = f"{name} {hop.port} {hop.own}"
                yield f"    {near:<28} --- {hop.neighbour} {back.port} {back.own}"
