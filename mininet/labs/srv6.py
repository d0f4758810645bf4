"""Defines a lab in which two tenants cross an SRv6 fabric of XDP, P4 and plain Linux routers.

A tenant's own IPv6 packet to the first segment of its routes looks to Linux like the outer packet,
and is let out. So the dual-stack tenant passes the waypoints by a uSID carrier, which can end
nowhere but in its own VRF. A classic list, which begins at a shared waypoint, is for the tenant
that has no IPv6.
"""

from fibmirror.mininet.namespace import Namespace
from labs import tenants, traffic
from labs.demo import Lab
from labs.network import Network
from labs.plan import LINUX, Cable, Plan
from labs.proof import Disproved, Expected, Proof
from labs.settings import PROJECT
from labs.tenants import FABRIC_MTU, MTU, Tenant
from rig.router import FIBMIRROR

RED, BLUE = Tenant("red", 10), Tenant("blue", 20, ipv6=False)
GATEWAYS = ("gw1", "gw2")
PATH = ("gw1", "w1", "w2", "pe")
LOCATORS = {1: "fc00:0:a", 2: "fc00:0:b"}
SITE = f"{LOCATORS[1]}::/48"
VIA_GW1, VIA_GW2 = "via 2001:db8:f1::1", "via 2001:db8:f2::1"

PICTURE = """\
    red1  --+         +-- gw1 (XDP) --+                          +-- red2
            +-- tor --+               +-- w1 -- w2 -- pe (Linux) +
    blue1 --+  VLANs  +-- gw2 (XDP) --+    waypoints             +-- blue2
    10.1.0.100          fc00:0:a::/48               fc00:0:b::/48    10.2.0.100
"""


def sid(tenant: Tenant, site: int) -> str:
    return f"{LOCATORS[site]}:{tenant.number}::"


def segments(tenant: Tenant, site: int) -> list[str]:
    """The way to a tenant's SID at a site, through both waypoints."""
    first, second = (1, 2) if site == 2 else (2, 1)
    if tenant.ipv6:
        return [sid(tenant, site).replace("fc00:0:", f"fc00:0:{first}:{second}:")]
    return [f"fc00:e:{first}::", f"fc00:e:{second}::", sid(tenant, site)]


def _waypoint(number: int) -> str:
    return f"""
        route add fc00:0:{number}::/48 encap seg6local action End flavors next-csid dev swp1
        route add fc00:e:{number}::/128 encap seg6local action End dev swp1
    """


def _toward(waypoint: int, gateway: str) -> str:
    return "".join(f"route add fc00:{x}:{waypoint}::/48 via {gateway}\n" for x in "0e")


def _gateway(number: int) -> str:
    return f"""
        address add 2001:db8:f{number}::1/64 dev swp2
        {_toward(1, f"2001:db8:f{number}::2")}
    """


PLAN = Plan(
    picture=PICTURE,
    cables=[
        *(Cable(node, "tor", MTU) for node in ("red1", "blue1", "gw1", "gw2")),
        *(Cable(node, "w1", FABRIC_MTU) for node in ("gw1", "gw2", "w2")),
        Cable("pe", "w2", FABRIC_MTU),
        *(Cable(node, "pe", MTU) for node in ("red2", "blue2")),
    ],
    hosts={f"{each.name}{site}": each.host(site) for each in (RED, BLUE) for site in (1, 2)},
    routers={
        "gw1": _gateway(1),
        "gw2": _gateway(2),
        "w1": f"""
            address add 2001:db8:f1::2/64 dev swp1
            address add 2001:db8:f2::2/64 dev swp2
            address add 2001:db8:f3::1/64 dev swp3
            route add {SITE} {VIA_GW1}
            {_toward(2, "2001:db8:f3::2")} {_waypoint(1)}
        """,
        "w2": f"""
            address add 2001:db8:f3::2/64 dev swp1
            address add 2001:db8:f4::2/64 dev swp2
            route add {LOCATORS[2]}::/48 via 2001:db8:f4::1
            {_toward(1, "2001:db8:f3::1")} {_waypoint(2)}
        """,
        "pe": f"""
            address add 2001:db8:f4::1/64 dev swp1
            sr tunsrc set 2001:db8:f4::1
            {_toward(2, "2001:db8:f4::2")}
        """,
        "tor": "link add br0 up type bridge vlan_filtering 1 vlan_default_pvid 0 mcast_snooping 0\n"
        + "".join(f"link set swp{number} master br0\n" for number in range(1, 5)),
    },
    always={"gw1": "xdp", "gw2": "xdp", "pe": LINUX, "tor": LINUX},
    needs=tenants.NEEDS,
)


def _add_to_pe(pe: Namespace, tenant: Tenant, link: str) -> None:
    """The recipe that `fibmirror apply` follows on the gateways, as plain `ip` commands."""
    way, table = segments(tenant, 1), tenant.number
    tenants.close_vrf(pe, tenant, 2, link)
    tenants.let_out(pe, tenant, way[:1])
    encapsulation = f"encap seg6 mode encap.red segs {','.join(way)} dev {tenant.name}"
    script = [f"route add {each} {encapsulation} table {table}" for each in tenant.subnets(1)]
    script.append(
        f"route add {sid(tenant, 2)}/128 encap seg6local "
        f"action End.DT{46 if tenant.ipv6 else 4} vrftable {table} dev {tenant.name}"
    )
    pe.ip("\n".join(script))


def warm_up(network: Network) -> None:
    nodes = network.nodes
    for port, tenant in enumerate((RED, BLUE), 1):
        ports = (f"swp{port} pvid untagged", "swp3", "swp4")
        script = "".join(f"vlan add vid {tenant.number} dev {each}\n" for each in ports)
        nodes["tor"].run("bridge -batch -", stdin=script)
        _add_to_pe(nodes["pe"], tenant, f"swp{port + 1}")
    for gateway in GATEWAYS:
        nodes[gateway].sysctl("ipv6/seg6_flowlabel", 1)
        nodes[gateway].run([FIBMIRROR, "apply", PROJECT / f"examples/srv6/{gateway}.toml"])
    for waypoint in ("w1", "w2"):
        # The outer packet has no ports. Its flow label stands for the tenant's flow.
        nodes[waypoint].sysctl("ipv6/fib_multipath_hash_policy", 0)
    traffic.warm(nodes["w1"], "2001:db8:f2::1")
    for tenant in (RED, BLUE):
        for address in (*tenant.addresses(1, 2), *tenant.addresses(2)):
            traffic.warm(nodes[f"{tenant.name}1"], address)
    network.wait()


def offloaded(proof: Proof) -> None:
    for tenant in (RED, BLUE):
        proof.show("gw1", f"ip route show vrf {tenant.name} {tenant.subnets(2)[0]}")
    proof.all_offloaded()
    for name in GATEWAYS:
        modes = {port["mode"] for port in proof.network.routers[name].status()["ports"]}
        if modes != {"native"}:
            raise Disproved(f"XDP's modes on {name} are {modes}")
    proof.say(f"both gateways run in native mode, with tenants at MTU {MTU}")


def tcp(proof: Proof) -> None:
    for tenant in (RED, BLUE):
        tenants.full_size_tcp(proof, tenant, PATH)


def closed(proof: Proof) -> None:
    nodes = proof.network.nodes
    (here,), (there,) = BLUE.addresses(1), BLUE.addresses(2)
    (own,) = segments(RED, 2)
    aims = {
        sid(BLUE, 1): (there, here),
        sid(BLUE, 2): (here, there),
        own.replace(f":{RED.number}::", f":{BLUE.number}::"): (here, there),
        segments(BLUE, 2)[0]: (here, there),
    }
    for aim, inner in aims.items():
        proof.say(f"red1 wraps a datagram for {inner[1]} in a packet to {aim}")
    # The last packet shows that such a wrapping works, and that the others are no longer under way.
    with (
        proof.forwarded("those, and one to its own carrier", **dict.fromkeys(PATH, 1)),
        traffic.undisturbed(nodes["blue1"], "blue1"),
        traffic.undisturbed(nodes["blue2"], "blue2"),
        traffic.expecting_one(nodes["red2"], there),
    ):
        for aim, inner in {**aims, own: (here, there)}.items():
            traffic.send_wrapped(nodes["red1"], aim, *inner)


def _from_afar(proof: Proof, flows: int, **gateways: Expected) -> None:
    nodes, others = proof.network.nodes, dict.fromkeys(PATH[1:], flows)
    for tenant in (RED, BLUE):
        sender, receiver = nodes[f"{tenant.name}2"], nodes[f"{tenant.name}1"]
        for source, address in tenants.pairs(tenant, 2):
            what = f"{flows} flows, {tenant.name}2 to {address}"
            with proof.forwarded(what, **gateways, **others) as counts:
                traffic.send_flows(sender, source, receiver, address, flows)
            if counts["gw1"] + counts["gw2"] != flows:
                raise Disproved(f"the gateways together should forward {flows} packets")


def anycast(proof: Proof) -> None:
    proof.ip("w1", f"-6 route replace {SITE} nexthop {VIA_GW1} nexthop {VIA_GW2}")
    # A fair hash gives each 30, with a standard deviation of 4.
    _from_afar(proof, 60, gw1=range(10, 51), gw2=range(10, 51))


def drain(proof: Proof) -> None:
    proof.ip("w1", f"-6 route replace {SITE} {VIA_GW2}")
    _from_afar(proof, 10, gw2=10)


LAB = Lab(
    PLAN,
    warm_up,
    {
        "The tenants' routes and every SID are offloaded": offloaded,
        "Red crosses the waypoints by a uSID carrier, and blue receives none of it": (
            lambda proof: tenants.stay_apart(proof, RED, BLUE, PATH)
        ),
        "Blue, with the same addresses, crosses them by an SRH, and red receives none of it": (
            lambda proof: tenants.stay_apart(proof, BLUE, RED, PATH)
        ),
        "TCP runs both ways with full-size segments": tcp,
        "A tenant cannot reach the other by addressing its SIDs": closed,
        "A second gateway takes a share of the flows to the same SIDs": anycast,
        "The first gateway is drained": drain,
    },
    hints=["red1 ping -c 3 10.2.0.100", "gw1 ip route show vrf blue", "w1 ip -6 route"],
)
