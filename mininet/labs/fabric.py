"""Defines a leaf-spine lab whose routes all come from unnumbered BGP with ECMP, by FRR and BIRD."""

import json
import time
from collections.abc import Mapping
from itertools import permutations

from labs import traffic
from labs.demo import Lab
from labs.network import Network
from labs.plan import Cable, Plan
from labs.proof import Disproved, Expected, Proof
from rig.waiting import until

RACKS = (1, 2, 3)
SPINES = (1, 2)
BIRD_RACK = 3
SPINE_AS = 65000
FLOWS = 100
# A fair hash puts 50 on each spine, with a standard deviation of 5.
HALF = range(25, 76)

PICTURE = """\
         spine1 (FRR)      spine2 (FRR)        every leaf is cabled to both spines
          /    |    \\      /    |    \\
    leaf1 (FRR)   leaf2 (FRR)   leaf3 (BIRD)
         |             |             |
         h1            h2            h3        10.0.N.100, 2001:db8:N::100
"""


def _hosts(rack: int) -> tuple[str, str]:
    return f"10.0.{rack}.100", f"2001:db8:{rack}::100"


def _prefixes(rack: int) -> tuple[str, str]:
    return f"10.0.{rack}.0/24", f"2001:db8:{rack}::/64"


def _host(rack: int) -> str:
    return f"""
        address add 10.0.{rack}.100/24 dev eth0
        address add 2001:db8:{rack}::100/64 dev eth0
        route add default via 10.0.{rack}.1
        route add ::/0 via 2001:db8:{rack}::1
    """


def _leaf(rack: int) -> str:
    return f"""
        address add 10.0.{rack}.1/24 dev swp3
        address add 2001:db8:{rack}::1/64 dev swp3
    """


PLAN = Plan(
    picture=PICTURE,
    cables=[
        *(Cable(f"leaf{rack}", f"spine{spine}") for spine in SPINES for rack in RACKS),
        *(Cable(f"h{rack}", f"leaf{rack}") for rack in RACKS),
    ],
    hosts={f"h{rack}": _host(rack) for rack in RACKS},
    routers={
        **{f"leaf{rack}": _leaf(rack) for rack in RACKS},
        **{f"spine{spine}": f"address add 10.255.0.{spine}/32 dev lo" for spine in SPINES},
    },
    always={"leaf1": "xdp", "leaf3": "xdp", "spine2": "xdp"},
)


def _frr(number: int, router_id: str, uplinks: int, prefixes: tuple[str, ...] = ()) -> str:
    peers = (f"neighbor swp{n} interface peer-group fabric" for n in range(1, uplinks + 1))
    ipv4, ipv6 = (f"network {prefix}" for prefix in prefixes) if prefixes else ("", "")
    return f"""
        ! Linux takes a hop out of its groups when the link fails. FRR 8.4 would use such a group
        ! again once the link is back, without the hop, for as long as it keeps the group.
        zebra nexthop-group keep 1
        router bgp {number}
         bgp router-id {router_id}
         no bgp ebgp-requires-policy
         neighbor fabric peer-group
         neighbor fabric remote-as external
         neighbor fabric timers connect 1
         {(chr(10) + " " * 9).join(peers)}
         address-family ipv4 unicast
          {ipv4}
         exit-address-family
         address-family ipv6 unicast
          neighbor fabric activate
          {ipv6}
         exit-address-family
    """


def _bird(rack: int, spines: Mapping[str, str]) -> str:
    """BIRD cannot find a peer by itself, so `spines` gives each uplink's link-local neighbour."""
    peers = "".join(
        f"""
        protocol bgp from fabric {{ neighbor {address} as {SPINE_AS}; interface "{link}"; }}"""
        for link, address in spines.items()
    )
    return f"""
        log stderr all;
        router id 10.0.{rack}.1;
        protocol device {{ }}
        protocol direct {{ ipv4; ipv6; interface "swp3"; }}
        protocol kernel {{ ipv4 {{ export where source = RTS_BGP; }}; merge paths; }}
        protocol kernel {{ ipv6 {{ export where source = RTS_BGP; }}; merge paths; }}
        # FRR finds its unnumbered peers by their router advertisements.
        protocol radv {{ interface "swp1", "swp2" {{ max ra interval 4; default lifetime 0; }}; }}
        template bgp fabric {{
            local as {SPINE_AS + rack};
            connect delay time 1;
            connect retry time 1;
            error wait time 1, 1;
            ipv4 {{ import all; export where source = RTS_DEVICE; extended next hop; }};
            ipv6 {{ import all; export where source = RTS_DEVICE; }};
        }}{peers}
    """


def _link_local(network: Network, name: str, link: str) -> str:
    (found,) = json.loads(network.nodes[name].run(f"ip -j -6 address show dev {link}").stdout)
    return str(found["addr_info"][0]["local"])


def warm_up(network: Network) -> None:
    for spine in SPINES:
        config = _frr(SPINE_AS, f"10.255.0.{spine}", len(RACKS))
        network.routers[f"spine{spine}"].start_daemon("frr", config)
    for rack in RACKS:
        if rack == BIRD_RACK:
            spines = {f"swp{n}": _link_local(network, f"spine{n}", f"swp{rack}") for n in SPINES}
            network.routers[f"leaf{rack}"].start_daemon("bird", _bird(rack, spines))
        else:
            config = _frr(SPINE_AS + rack, f"10.0.{rack}.1", len(SPINES), _prefixes(rack))
            network.routers[f"leaf{rack}"].start_daemon("frr", config)
    for rack in RACKS:
        for gateway in (f"10.0.{rack}.1", f"2001:db8:{rack}::1"):
            traffic.warm(network.nodes[f"h{rack}"], gateway)
    _converge(network, dict.fromkeys(RACKS, SPINES))


def _converge(network: Network, spines_of: Mapping[int, tuple[int, ...]]) -> None:
    """Waits until the leaves reach each other by just those spines that both are cabled to."""

    def converged() -> bool:
        time.sleep(0.1)  # Each poll starts dozens of processes.
        for near, far in permutations(RACKS, 2):
            spines = set(spines_of[near]) & set(spines_of[far])
            for prefix in _prefixes(far):
                if _ways_out(network, f"leaf{near}", prefix) != {f"swp{n}" for n in spines}:
                    return False
                if any(_ways_out(network, f"spine{n}", prefix) != {f"swp{far}"} for n in spines):
                    return False
        return not any(_keeps_a_shrunken_group(network, f"leaf{rack}") for rack in RACKS)

    until(converged, "BGP to converge", 120)
    network.wait()


def _ways_out(network: Network, name: str, prefix: str) -> set[str]:
    family = "-6" if ":" in prefix else "-4"
    routes = json.loads(network.nodes[name].run(f"ip -j {family} route show {prefix}").stdout)
    return {hop["dev"] for route in routes for hop in route.get("nexthops", [route])}


def _keeps_a_shrunken_group(network: Network, name: str) -> bool:
    groups = json.loads(network.nodes[name].run("ip -j nexthop show groups").stdout)
    return any(len(each["group"]) == 1 for each in groups)


def _flows(proof: Proof, near: int, far: int, **spines: Expected) -> None:
    nodes, leaves = proof.network.nodes, {f"leaf{near}": FLOWS, f"leaf{far}": FLOWS}
    for source, address in zip(_hosts(near), _hosts(far), strict=True):
        what = f"{FLOWS} flows, h{near} to {address}"
        with proof.forwarded(what, **leaves, **spines) as counts:
            traffic.send_flows(nodes[f"h{near}"], source, nodes[f"h{far}"], address, FLOWS)
        if (crossed := counts["spine1"] + counts["spine2"]) != FLOWS:
            raise Disproved(f"the spines forwarded {crossed} packets, not {FLOWS}")


def learned(proof: Proof) -> None:
    for name in ("leaf1", f"leaf{BIRD_RACK}"):
        proof.show(name, f"ip route show {_prefixes(2)[0]}")
    proof.all_offloaded()


def both_spines(proof: Proof) -> None:
    for near, far in ((1, 2), (2, 3), (3, 1)):
        _flows(proof, near, far, spine1=HALF, spine2=HALF)


def far_link_fails(proof: Proof) -> None:
    proof.say("the cable between spine2 and leaf2 is pulled")
    proof.network.pull_cable("spine2", "leaf2")
    _converge(proof.network, {1: SPINES, 2: (1,), 3: SPINES})
    _flows(proof, 1, 2, spine1=FLOWS)
    _flows(proof, 3, 2, spine1=FLOWS)
    _flows(proof, 1, 3, spine1=HALF, spine2=HALF)
    proof.say("it is plugged in again")
    proof.network.plug_cable("spine2", "leaf2")
    _converge(proof.network, dict.fromkeys(RACKS, SPINES))


def spine_fails(proof: Proof) -> None:
    proof.say("every cable of spine1 is pulled")
    for rack in RACKS:
        proof.network.pull_cable("spine1", f"leaf{rack}")
    _converge(proof.network, dict.fromkeys(RACKS, (2,)))
    for near, far in ((1, 2), (2, 3), (3, 1)):
        _flows(proof, near, far, spine2=FLOWS)


def spine_returns(proof: Proof) -> None:
    for rack in RACKS:
        proof.network.plug_cable("spine1", f"leaf{rack}")
    _converge(proof.network, dict.fromkeys(RACKS, SPINES))
    both_spines(proof)


LAB = Lab(
    PLAN,
    warm_up,
    {
        "FRR and BIRD learn the racks, and every route is offloaded": learned,
        "ECMP spreads each leaf's flows over both spines": both_spines,
        "A distant link fails, and BGP steers around it": far_link_fails,
        "A spine fails, and the other carries everything": spine_fails,
        "The spine returns, and takes its share again": spine_returns,
    },
    hints=[
        "h1 ping -c 3 h3",
        "leaf1 vtysh -c 'show bgp summary'",
        "leaf3 birdc show route",
        "link spine1 leaf1 down",
    ],
)
