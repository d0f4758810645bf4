"""Defines an SRv6 L3VPN lab whose SIDs and routes all come from FRR's BGP."""

import re
import time
from functools import partial
from itertools import product

from fibmirror.mininet.namespace import Namespace
from labs import tenants, traffic
from labs.demo import Lab
from labs.network import Network
from labs.plan import Cable, Plan
from labs.proof import Disproved, Proof
from labs.tenants import FABRIC_MTU, MTU, Tenant
from rig.waiting import until

RED, BLUE = TENANTS = Tenant("red", 10), Tenant("blue", 20)
SITES = (1, 2)
PATH = ("pe1", "pe2")

PICTURE = """\
    red1  --+                           +-- red2
            +-- pe1 (XDP) ------- pe2 --+
    blue1 --+  fc00:1::/64  fc00:2::/64 +-- blue2
    10.1.0.100, 2001:db8:1::100             10.2.0.100, 2001:db8:2::100
"""

PLAN = Plan(
    picture=PICTURE,
    cables=[
        Cable("pe1", "pe2", FABRIC_MTU),
        *(Cable(f"{each.name}{site}", f"pe{site}", MTU) for each in TENANTS for site in SITES),
    ],
    hosts={f"{each.name}{site}": each.host(site) for each in TENANTS for site in SITES},
    routers={
        f"pe{site}": f"address add 2001:db8:f::{site}/64 dev swp1\nsr tunsrc set 2001:db8:f::{site}"
        for site in SITES
    },
    always={"pe1": "xdp"},
    needs=tenants.NEEDS,
)


def _frr(site: int) -> str:
    peer = f"2001:db8:f::{3 - site}"
    config = f"""
        segment-routing
         srv6
          locators
           locator main
            prefix fc00:{site}::/64
        router bgp {65000 + site}
         bgp router-id 10.255.0.{site}
         no bgp ebgp-requires-policy
         no bgp default ipv4-unicast
         no bgp network import-check
         neighbor {peer} remote-as external
         neighbor {peer} timers connect 1
         neighbor {peer} capability extended-nexthop
         segment-routing srv6
          locator main
         exit
         address-family ipv6 unicast
          neighbor {peer} activate
          network fc00:{site}::/64
         exit-address-family
         address-family ipv4 vpn
          neighbor {peer} activate
         exit-address-family
         address-family ipv6 vpn
          neighbor {peer} activate
         exit-address-family"""
    for tenant in TENANTS:
        config += f"""
        router bgp {65000 + site} vrf {tenant.name}
         bgp router-id 10.255.0.{site}"""
        for family in (4, 6):
            config += f"""
         address-family ipv{family} unicast
          redistribute connected
          sid vpn export auto
          rd vpn export {65000 + site}:{tenant.number}
          rt vpn both 65000:{tenant.number}
          import vpn
          export vpn
         exit-address-family"""
    return config + "\n"


def _remote_sids(router: Namespace, tenant: Tenant) -> list[str]:
    """The segment of the VPN route of each family, or nothing until FRR has installed both."""
    shown = (router.run(f"ip -{x} route show vrf {tenant.name} proto bgp").stdout for x in (4, 6))
    found = [re.search(r"segs 1 \[ (\S+) \]", routes) for routes in shown]
    if all(found):
        return [match[1] for match in found if match]
    time.sleep(0.5)  # An emulated CPU is better left to the daemons.
    return []


def warm_up(network: Network) -> None:
    routers = {site: network.nodes[f"pe{site}"] for site in SITES}
    for site, router in routers.items():
        for port, tenant in enumerate(TENANTS, 2):
            tenants.close_vrf(router, tenant, site, f"swp{port}")
        network.routers[f"pe{site}"].start_daemon("frr", _frr(site))
    for router, tenant in product(routers.values(), TENANTS):
        sids = until(partial(_remote_sids, router, tenant), "BGP to converge", 120)
        tenants.let_out(router, tenant, sids)
    network.wait()
    for tenant in TENANTS:
        for address in tenant.addresses(2):
            traffic.warm(network.nodes[f"{tenant.name}1"], address)
    network.wait()


def from_bgp(proof: Proof) -> None:
    proof.show("pe1", "ip route show vrf red proto bgp")
    installed = proof.show("pe2", "ip -6 route show proto bgp")
    for tenant in TENANTS:
        for sid in _remote_sids(proof.network.nodes["pe1"], tenant):
            if not re.search(rf"^{sid} .* seg6local .* dev {tenant.name} ", installed, re.M):
                raise Disproved(f"FRR on pe2 has installed no SID {sid} for {tenant.name}")
    proof.all_offloaded()


def apart(proof: Proof) -> None:
    tenants.stay_apart(proof, RED, BLUE, PATH)
    tenants.stay_apart(proof, BLUE, RED, PATH)


def new_subnet(proof: Proof) -> None:
    network, subnet, address = proof.network, "10.3.0.0/24", "10.3.0.100"
    pe1, (source, _) = network.nodes["pe1"], RED.addresses(1)
    network.nodes["red2"].ip(f"address add {address}/24 dev eth0")
    proof.ip("pe2", "address add 10.3.0.1/24 dev swp2")
    traffic.warm(network.nodes["red2"], "10.3.0.1")
    until(lambda: pe1.ip(f"route show vrf red {subnet}"), f"pe1 to learn {subnet}", 120)
    network.wait()
    with proof.forwarded(f"20 flows, red1 to {address}", pe1=20, pe2=20):
        traffic.send_flows(network.nodes["red1"], source, network.nodes["red2"], address, 20)

    proof.ip("pe2", "address del 10.3.0.1/24 dev swp2")
    until(lambda: not pe1.ip(f"route show vrf red {subnet}"), f"pe1 to forget {subnet}", 120)
    network.wait()
    with proof.forwarded(f"a ping to {address}, which is refused"):
        if network.nodes["red1"].answers(address):
            raise Disproved(f"{address} still answers")


LAB = Lab(
    PLAN,
    warm_up,
    {
        "FRR installs the SIDs and the VPN routes, and all are offloaded": from_bgp,
        "Each tenant reaches its own hosts, and not the other's": apart,
        "TCP runs both ways with full-size segments": (
            lambda proof: tenants.full_size_tcp(proof, RED, PATH)
        ),
        "A subnet is announced, and then withdrawn": new_subnet,
    },
    hints=["red1 ping -c 3 10.2.0.100", "pe1 vtysh -c 'show bgp ipv4 vpn'", "pe1 ip -6 route"],
)
