"""Gives the lab of a topology file the steps of a demo."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

from fibmirror.mininet.lab.routed import RoutedTopology
from fibmirror.mininet.lab.settings import LabSettings
from labs import traffic
from labs.demo import Lab
from labs.proof import Disproved, Proof


def ping_all(routed: RoutedTopology, proof: Proof) -> None:
    for layout in routed.families:
        for (name, near), (_, far) in combinations(layout.sites.items(), 2):
            out, back = layout.distances[near.switch], layout.distances[far.switch]
            length = out[far.switch]
            possible = {x: range(3) for x in out if out[x] + back[x] == length}
            with proof.forwarded(f"{name} pings {far.address.ip}", **possible) as counts:
                traffic.ping(proof.network.nodes[name], str(far.address.ip), 1)
            if sum(counts.values()) != 2 * (length + 1):
                raise Disproved(f"each way should cross {length + 1} switches")


def lab(routed: RoutedTopology, settings: LabSettings) -> Lab:
    steps: dict[str, Callable[[Proof], None]] = {
        "Every route is offloaded": Proof.all_offloaded,
        "Every host reaches every other by a shortest path": partial(ping_all, routed),
    }
    hints = ["pingall", f"{routed.topology.switches[0]} ip route"]
    return Lab(routed.plan(settings), routed.warm_up, steps, hints)
