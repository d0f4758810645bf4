"""Defines the first lab: three routers, which give two hosts a long and a short path."""

from labs import traffic
from labs.demo import Lab
from labs.network import Network
from labs.plan import Cable, Plan
from labs.proof import Disproved, Proof
from rig.waiting import until

H1, H1_V6, H1_OTHER_V6 = "10.0.1.100", "2001:db8:1::100", "2001:db8:1::200"
H2, H2_V6 = "10.0.2.100", "2001:db8:2::100"

PICTURE = """\
                            r2
            10.0.12.0/24  /    \\  10.0.23.0/24
    h1 ---------------- r1 ---- r3 ---------------- h2
    10.0.1.100         10.0.13.0/24         10.0.2.100
    2001:db8:1::100                    2001:db8:2::100
"""


def _on(link: str, subnet: int, node: int) -> str:
    return f"""
        address add 10.0.{subnet}.{node}/24 dev {link}
        address add 2001:db8:{subnet}::{node}/64 dev {link}
    """


PLAN = Plan(
    picture=PICTURE,
    cables=[
        Cable(*ends)
        for ends in (("h1", "r1"), ("h2", "r3"), ("r1", "r2"), ("r2", "r3"), ("r1", "r3"))
    ],
    hosts={
        "h1": f"""
            {_on("eth0", 1, 100)}
            address add {H1_OTHER_V6}/64 dev eth0 preferred_lft 0
            route add default via 10.0.1.1
            route add ::/0 via 2001:db8:1::1
        """,
        "h2": f"""
            {_on("eth0", 2, 100)}
            route add default via 10.0.2.3
            route add ::/0 via 2001:db8:2::3
        """,
    },
    routers={
        "r1": f"""
            {_on("swp1", 1, 1)} {_on("swp2", 12, 1)} {_on("swp3", 13, 1)}
            nexthop add id 2 via 10.0.12.2 dev swp2
            nexthop add id 3 via 10.0.13.3 dev swp3
            nexthop add id 4 group 2
            nexthop add id 6 via 2001:db8:12::2 dev swp2
            route add 10.0.2.0/24 nhid 4
            route add 2001:db8:2::/64 nhid 6
        """,
        "r2": f"""
            {_on("swp1", 12, 2)} {_on("swp2", 23, 2)}
            route add 10.0.1.0/24 via 10.0.12.1
            route add 10.0.2.0/24 via 10.0.23.3
            route add 2001:db8:1::/64 via 2001:db8:12::1
            route add 2001:db8:2::/64 via 2001:db8:23::3
        """,
        "r3": f"""
            {_on("swp1", 2, 3)} {_on("swp2", 23, 3)} {_on("swp3", 13, 3)}
            route add 10.0.1.0/24 via 10.0.23.2
            route add 2001:db8:1::/64 via 2001:db8:23::2
        """,
    },
)


def warm_up(network: Network) -> None:
    for node, address in (("h1", H2), ("h1", H2_V6), ("r1", "10.0.13.3"), ("r1", "2001:db8:13::3")):
        traffic.warm(network.nodes[node], address)
    network.wait()


def ping(proof: Proof) -> None:
    for address in (H2, H2_V6):
        with proof.forwarded(f"5 pings to {address}", r1=10, r2=10, r3=10):
            traffic.ping(proof.network.nodes["h1"], address, 5)


def tcp(proof: Proof) -> None:
    h1, h2 = proof.network.nodes["h1"], proof.network.nodes["h2"]
    size = 2**20
    full_segments = size // 1500
    # Acknowledgements and retransmissions come on top, in numbers that depend on timing.
    packets = range(full_segments, 10 * full_segments)
    for source, address in ((H1, H2), (H1_V6, H2_V6)):
        with proof.forwarded(f"1 MiB to {address}, intact", r1=packets, r2=packets, r3=packets):
            traffic.transfer(h1, source, h2, address, size)
            # A round trip behind the last segments keeps them out of the next count.
            traffic.ping(h1, address, 1)


def traceroute(proof: Proof) -> None:
    for path in (
        ["10.0.1.1", "10.0.12.2", "10.0.23.3", H2],
        ["2001:db8:1::1", "2001:db8:12::2", "2001:db8:23::3", H2_V6],
    ):
        # A router forwards a probe and its answer for each hop that lies beyond it.
        with proof.forwarded(f"traceroute to {path[-1]}", r1=6, r2=4, r3=2):
            hops = traffic.traceroute(proof.network.nodes["h1"], path[-1])
        proof.say(f"  {' > '.join(hops)}")
        if hops != path:
            raise Disproved(f"the path should be {' > '.join(path)}")


def source_route(proof: Proof) -> None:
    proof.ip("r1", f"-6 route add {H2_V6} from {H1_OTHER_V6} via 2001:db8:13::3")
    with proof.forwarded(f"20 flows from {H1_OTHER_V6}", r1=20, r3=20):
        _flows(proof, H1_OTHER_V6, H2_V6, 20)
    with proof.forwarded(f"20 flows from {H1_V6}", r1=20, r2=20, r3=20):
        _flows(proof, H1_V6, H2_V6, 20)


def nexthop_replace(proof: Proof) -> None:
    r1 = proof.network.routers["r1"]
    before = r1.status()["writes"]
    proof.ip("r1", "nexthop replace id 6 via 2001:db8:13::3 dev swp3")
    proof.say(f"device writes: {r1.status()['writes'] - before}")
    with proof.forwarded(f"20 flows from {H1_V6}", r1=20, r3=20):
        _flows(proof, H1_V6, H2_V6, 20)


def weighted_split(proof: Proof) -> None:
    proof.ip("r1", "nexthop replace id 4 group 2,1/3,3")
    # A fair hash puts 250 on r2, with a standard deviation of 14. A 1:2 split would put 333.
    with proof.forwarded("1000 flows", r1=1000, r2=range(190, 311), r3=1000) as counts:
        _flows(proof, H1, H2, 1000)
    proof.say(f"  {counts['r2']} by way of r2, {counts['r3'] - counts['r2']} straight to r3")


def firewall(proof: Proof) -> None:
    nodes, r1 = proof.network.nodes, proof.network.routers["r1"].processes
    for command in (
        "add table inet guard",
        "add set inet guard banned '{ type ipv6_addr; }'",
        "add chain inet guard transit '{ type filter hook forward priority 0; policy drop; }'",
        "add rule inet guard transit ip6 saddr @banned drop",
        f"add rule inet guard transit iifname swp1 udp dport {traffic.PORT} accept",
        f"add element inet guard banned '{{ {H1_OTHER_V6} }}'",
    ):
        proof.type("r1", f"nft {command}")
    with proof.forwarded(f"20 flows from {H1_V6}", r1=20, r3=20):
        _flows(proof, H1_V6, H2_V6, 20)
    with proof.forwarded(f"20 packets from {H1_OTHER_V6}"), traffic.undisturbed(nodes["h2"], "h2"):
        traffic.send_unanswered(nodes["h1"], H1_OTHER_V6, H2_V6, 20)
        until(lambda: r1.api.counters()["dropped"].get("filtered") == 20, "r1 to drop them")
    proof.say("  the data plane of r1 dropped all 20")
    proof.show("r1", "fibmirror firewall list")
    proof.type("r1", "nft flush ruleset")


def link_failure(proof: Proof) -> None:
    network = proof.network
    proof.say("the cable between r1 and r3 is pulled")
    network.pull_cable("r1", "r3")
    until(lambda: "swp3" not in network.nodes["r1"].ip("nexthop show"), "r1 to lose carrier")
    network.wait()
    with proof.forwarded("200 of the same flows", r1=200, r2=200, r3=200):
        _flows(proof, H1, H2, 200)


def _flows(proof: Proof, source: str, address: str, count: int) -> None:
    nodes = proof.network.nodes
    traffic.send_flows(nodes["h1"], source, nodes["h2"], address, count)


LAB = Lab(
    PLAN,
    warm_up,
    {
        "IPv4 and IPv6 ping cross three routers": ping,
        "TCP transfers arrive intact": tcp,
        "traceroute works: Linux answers the probes that expire": traceroute,
        "An IPv6 source route sends one source the short way": source_route,
        "Replacing a nexthop moves the route that uses it": nexthop_replace,
        "A group with weights 1:3 splits the flows": weighted_split,
        "An nftables ruleset filters in the data plane": firewall,
        "When a link fails, the group's other hop takes its flows": link_failure,
    },
    hints=["h1 ping -c 3 h2", "r1 ip route"],
)
