"""Builds a lab from a topology file."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

from labs import traffic
from labs.demo import Lab
from labs.layout import Addressing
from labs.network import Network
from labs.plan import Plan
from labs.proof import Disproved, Proof
from labs.topology import Topology


def warm_up(layout: Addressing, network: Network) -> None:
    for name, site in layout.sites.items():
        traffic.warm(network.nodes[name], str(site.gateway))
    for name, hops in layout.hops.items():
        for hop in hops:
            traffic.warm(network.nodes[name], str(hop.gateway))
    network.wait()


def ping_all(layout: Addressing, proof: Proof) -> None:
    for (name, near), (_, far) in combinations(layout.sites.items(), 2):
        out, back = layout.distances[near.switch], layout.distances[far.switch]
        length = out[far.switch]
        possible = {x: range(3) for x in out if out[x] + back[x] == length}
        with proof.forwarded(f"{name} pings {far.address.ip}", **possible) as counts:
            traffic.ping(proof.network.nodes[name], str(far.address.ip), 1)
        if sum(counts.values()) != 2 * (length + 1):
            raise Disproved(f"each way should cross {length + 1} switches")


def lab(topology: Topology) -> Lab:
    layout = Addressing(topology)
    plan = Plan(
        picture="".join(layout.picture()),
        hosts={name: "\n".join(layout.host_commands(name)) for name in topology.hosts},
        routers={name: "\n".join(layout.switch_commands(name)) for name in topology.switches},
        cables=topology.cables,
    )
    steps: dict[str, Callable[[Proof], None]] = {
        "Every route is offloaded": Proof.all_offloaded,
        "Every host reaches every other by a shortest path": partial(ping_all, layout),
    }
    return Lab(
        plan, partial(warm_up, layout), steps, ["pingall", f"{topology.switches[0]} ip route"]
    )
