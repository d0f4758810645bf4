"""Assigns addresses and routes to a topology. Each switch is a router, with shortest-path ECMP."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from fibmirror.errors import FibmirrorError
from labs.plan import Cable
from labs.topology import Topology

_HOST_POOLS = ("10.0.0.0/8", "192.168.0.0/16")
_LINK_POOLS = ("172.16.0.0/12", "100.64.0.0/10")


@dataclass(frozen=True)
class Site:
    """A host's place. `prefix` is its subnet if it has that to itself, and else its address."""

    switch: str
    port: str
    address: IPv4Interface
    gateway: IPv4Address
    prefix: IPv4Network


@dataclass(frozen=True)
class PathHop:
    port: str
    own: IPv4Address
    neighbour: str
    gateway: IPv4Address


class Addressing:
    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        hosts = topology.hosts.values()
        self._taken = [host.address.network for host in hosts if host.address]
        self._taken += [IPv4Network(host.gateway) for host in hosts if host.gateway]
        subnets, self._links = self._free(_HOST_POOLS, 24), self._free(_LINK_POOLS, 30)
        self._addresses = {
            name: host.address or IPv4Interface((next(subnets)[1], 24))
            for name, host in topology.hosts.items()
        }
        self.sites: dict[str, Site] = {}
        self.hops: dict[str, list[PathHop]] = defaultdict(list)
        for cable in topology.cables:
            if cable.near in topology.hosts:
                self.sites[cable.near] = self._site(cable)
            else:
                near, far = next(self._links).hosts()
                self.hops[cable.near].append(PathHop(f"swp{cable.near_port}", near, cable.far, far))
                self.hops[cable.far].append(PathHop(f"swp{cable.far_port}", far, cable.near, near))
        self.distances = {name: self._distances_from(name) for name in topology.switches}

    def _free(self, pools: tuple[str, ...], length: int) -> Iterator[IPv4Network]:
        for pool in map(IPv4Network, pools):
            if not any(pool.subnet_of(each) for each in self._taken):
                subnets = pool.subnets(new_prefix=length)
                next(subnets)  # So that the first host is 10.0.1.1, as in the tutorials.
                yield from (x for x in subnets if not any(map(x.overlaps, self._taken)))
        raise FibmirrorError(f"the hosts' subnets leave no room in {' or '.join(pools)}")

    def _site(self, cable: Cable) -> Site:
        address = self._addresses[cable.near]
        subnet, everyone = address.network, self._addresses.values()
        gateway = self.topology.hosts[cable.near].gateway
        if gateway is None:
            last = subnet[-2] if subnet.num_addresses > 2 else address.ip
            free = all(each.ip != last for each in everyone)
            gateway = last if free else next(self._links)[1]
        alone = sum(subnet.overlaps(each.network) for each in everyone) == 1
        usable = subnet.prefixlen > 30 or not {address.ip, gateway} & {subnet[0], subnet[-1]}
        prefix = subnet if alone and usable and gateway in subnet else IPv4Network(address.ip)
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
        if mac := self.topology.hosts[name].mac:
            yield f"link set eth0 address {mac}"
        yield f"address add {site.address.ip}/{site.prefix.prefixlen} dev eth0"
        yield f"route add default via {site.gateway} dev eth0 onlink"

    def switch_commands(self, name: str) -> Iterator[str]:
        for hop in self.hops[name]:
            yield f"address add {hop.own}/30 dev {hop.port}"
        for site in self.sites.values():
            if site.switch != name:
                distance = self.distances[site.switch]
                nearer = (x for x in self.hops[name] if distance[x.neighbour] < distance[name])
                ways = " ".join(f"nexthop via {hop.gateway}" for hop in nearer)
                yield f"route add {site.prefix} {ways}"
            elif site.gateway in site.prefix:
                yield f"address add {site.gateway}/{site.prefix.prefixlen} dev {site.port}"
            else:
                yield f"address add {site.gateway} peer {site.prefix} dev {site.port}"

    def picture(self) -> Iterator[str]:
        for name, site in self.sites.items():
            near = f"{name} {site.address.ip}/{site.prefix.prefixlen}"
            yield f"    {near:<28} --- {site.switch} {site.port} {site.gateway}\n"
        order = self.topology.switches.index
        for name in self.topology.switches:
            for hop in (hop for hop in self.hops[name] if order(hop.neighbour) > order(name)):
                back = next(x for x in self.hops[hop.neighbour] if x.own == hop.gateway)
                near = f"{name} {hop.port} {hop.own}"
                yield f"    {near:<28} --- {hop.neighbour} {back.port} {back.own}\n"
        if ignored := self.topology.ignored:
            yield f"\nNot used, since routes come from Linux here: {', '.join(ignored)}.\n"
