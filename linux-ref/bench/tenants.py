"""Builds a gateway's kernel state as values, so that a kernel without SRv6 can measure it.

Each tenant is set up as by `fibmirror apply`, has one host on its VLAN, and has the same routes
as all the others, over a tunnel to each site. Tenant n has VLAN n, and its SIDs end in n. `script`
gives the same to a kernel that can hold it, and `routed_state` has tenants with no tunnels.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from bench.testbed import ROUTER_MAC, gateway_mac
from fibmirror.kernel import prefix, routeset
from fibmirror.kernel.ports import Port
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    Address,
    Family,
    FamilySettings,
    Hop,
    Link,
    LinkSettings,
    Neighbour,
    Route,
    RouteType,
    Rule,
    TunnelSettings,
)

MOST = 4000
ROUTES = 100
SITES = 10
# As in ring.bpf.c. Site 0 is the gateway itself.
HOST = bytes((10, 0, 0, 2))
_SIDS = prefix.parse("2001:2:1::/48")
_FABRIC_HOP, _HOST_HOP = 0, 1
_UPLINK_VLAN = 1

_OWN = bytes((10, 0, 0, 1))
_NEIGHBOUR = prefix.parse("fe80::2")[:-1]
_LAST_RESORT = 4278198272
_FIRST_LINK = 10_000
_FIRST_TABLE = 1000


def remote_host(route: int, host: int) -> bytes:
    return bytes((10, 1, route, host))


def destinations(tenants: int, routes: int, count: int, seed: int) -> list[tuple[bytes, int]]:
    """An address followed by its tenant, and the site that it is at."""
    chance = random.Random(seed)
    found = []
    for route in chance.choices(range(routes), k=count):
        tenant = 1 + chance.randrange(tenants)
        address = remote_host(route, chance.randrange(256))
        found.append((address + tenant.to_bytes(4, "big"), _site(route)))
    return found


def state(tenants: int, routes: int, access: int, fabric: int) -> KernelState:
    """`access` and `fabric` are the indexes of the two ports."""
    made = _bare([Rule(1000, l3mdev=True)], access, fabric)
    made.tunnel_settings.put(Family.IPV6, TunnelSettings(_sid(0, 0), flow_label=1))
    made.neighbours.put((fabric, _NEIGHBOUR), _neighbour(_FABRIC_HOP))
    _add_route(made, MAIN_TABLE, _SIDS, Route(hops=(Hop(fabric, _NEIGHBOUR),)))
    for tenant in range(1, tenants + 1):
        _add_tenant(made, tenant, routes, access)
    return made


def routed_state(
    hops: Sequence[Sequence[int]], vrfs: bool, access: int, uplink: int
) -> KernelState:
    """A VRF or an `iif` rule for each tenant, whose nth route is by its nth hop on the uplink."""
    numbers = range(1, len(hops) + 1)
    by_link = [Rule(n, table=_FIRST_TABLE + n, iif=f"vlan{n}") for n in numbers]
    made = _bare([Rule(1000, l3mdev=True)] if vrfs else by_link, access, uplink)
    _add_link(
        made,
        Link(_FIRST_LINK, "out", _mac(ROUTER_MAC), kind="vlan", parent=uplink, vlan=_UPLINK_VLAN),
    )
    ways = {}
    for hop in set().union(*hops):
        gateway = bytes((198, 18, 1, 10 + hop))
        made.neighbours.put((_FIRST_LINK, gateway), _neighbour(hop))
        ways[hop] = Route(hops=(Hop(_FIRST_LINK, gateway),))
    for tenant, chosen in zip(numbers, hops, strict=True):
        _add_vlan(made, tenant, access, vrfs)
        for route, hop in enumerate(chosen):
            to = prefix.make(remote_host(route, 0), 24)
            _add_route(made, _FIRST_TABLE + tenant, to, ways[hop])
    return made


class IpBatch(NamedTuple):
    """For `ip -batch`. Links come before routes, since each new one makes Linux walk its tables."""

    vrfs: str
    vlans: str
    routes: str


def script(tenants: int, routes: int, access: str, fabric: str) -> IpBatch:
    """What `state` holds, for the kernel."""
    vrfs, vlans = [], []
    lines = [
        f"sr tunsrc set {IPv6Address(_sid(0, 0))}",
        f"neigh add {IPv6Address(_NEIGHBOUR)} lladdr {gateway_mac(_FABRIC_HOP)} dev {fabric}",
        f"route add {IPv6Address(_SIDS[:-1])}/48 via {IPv6Address(_NEIGHBOUR)} dev {fabric}",
    ]
    for n in range(1, tenants + 1):
        table = _FIRST_TABLE + n
        sids = [IPv6Address(_sid(site, n)) for site in range(min(SITES, routes) + 1)]
        vrfs.append(f"link add vrf{n} up type vrf table {table}")
        vlans += [
            f"link add vlan{n} link {access} master vrf{n} type vlan id {n}",
            f"link set vlan{n} up",
        ]
        lines += [
            f"address add {IPv4Address(_OWN)}/24 dev vlan{n}",
            f"neigh add {IPv4Address(HOST)} lladdr {gateway_mac(_HOST_HOP)} dev vlan{n}",
            *(
                f"route add unreachable {everything} metric {_LAST_RESORT} table {table}"
                for everything in ("0.0.0.0/0", "::/0")
            ),
            *(f"route add throw {sid} table {table}" for sid in sids[1:]),
            *(
                f"route add {IPv4Address(remote_host(route, 0))}/24 table {table} "
                f"encap seg6 mode encap.red segs {sids[_site(route)]} dev vrf{n}"
                for route in range(routes)
            ),
            f"route add {sids[0]} encap seg6local action End.DT46 vrftable {table} dev vrf{n}",
        ]
    return IpBatch(*("".join(f"{line}\n" for line in each) for each in (vrfs, vlans, lines)))


def _bare(rules: Sequence[Rule], *ports: int) -> KernelState:
    made = KernelState()
    for family in Family:
        made.settings.put(family, FamilySettings())
        made.rules.put(family, (Rule(0, table=LOCAL_TABLE), *rules, Rule(32766, table=MAIN_TABLE)))
    for port in ports:
        _add_link(made, Link(port, f"port{port}", _mac(ROUTER_MAC)))
        made.ports.put(port, Port(port))
    return made


def _add_vlan(made: KernelState, tenant: int, port: int, in_vrf: bool) -> None:
    """With its host, and a table that nothing falls through."""
    table, vrf = _FIRST_TABLE + tenant, _vrf(tenant)
    vlan = Link(vrf + 1, f"vlan{tenant}", _mac(ROUTER_MAC), kind="vlan", parent=port, vlan=tenant)
    if in_vrf:
        _add_link(made, Link(vrf, f"vrf{tenant}", kind="vrf", vrf_table=table))
        vlan = replace(vlan, master=vrf, master_kind="vrf")
    _add_link(made, vlan)
    made.add_address(vlan.index, Address(_OWN, 24))
    made.neighbours.put((vlan.index, HOST), _neighbour(_HOST_HOP))
    _add_route(made, table if in_vrf else LOCAL_TABLE, prefix.host(_OWN), Route(RouteType.LOCAL))
    _add_route(made, table, prefix.make(_OWN, 24), Route(hops=(Hop(vlan.index),)))
    for family in Family:
        closed = Route(RouteType.UNREACHABLE, metric=_LAST_RESORT)
        _add_route(made, table, prefix.everything(family.size), closed)


def _add_tenant(made: KernelState, tenant: int, routes: int, port: int) -> None:
    table, vrf = _FIRST_TABLE + tenant, _vrf(tenant)
    _add_vlan(made, tenant, port, in_vrf=True)
    tunnels = {}
    for site in range(1, min(SITES, routes) + 1):
        _add_route(made, table, prefix.host(_sid(site, tenant)), Route(RouteType.THROW))
        headend = Headend(Mode.ENCAP_RED, (_sid(site, tenant),))
        tunnels[site] = Route(hops=(Hop(vrf, encapsulation=headend),))
    for route in range(routes):
        _add_route(made, table, prefix.make(remote_host(route, 0), 24), tunnels[_site(route)])
    end = Hop(vrf, encapsulation=LocalSid(Behaviour.END_DT46, vrf_table=table))
    _add_route(made, MAIN_TABLE, prefix.host(_sid(0, tenant)), Route(hops=(end,)))


def _vrf(tenant: int) -> int:
    return _FIRST_LINK + 2 * tenant


def _site(route: int) -> int:
    return 1 + route % SITES


def _sid(site: int, tenant: int) -> bytes:
    return _SIDS[:6] + site.to_bytes(2, "big") + tenant.to_bytes(8, "big")


def _mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def _neighbour(hop: int) -> Neighbour:
    return Neighbour(_mac(gateway_mac(hop)))


def _add_link(made: KernelState, link: Link) -> None:
    made.links.put(link.index, link)
    for family in Family:
        made.link_settings.put((link.index, family), LinkSettings())


def _add_route(made: KernelState, table: int, to: Prefix, route: Route) -> None:
    made.routes.add((Family.of(to[:-1]), table), to, route, routeset.NLM_F_REPLACE)
