"""A gateway's kernel state as values, so that it can be measured on a kernel without SRv6.

Each tenant follows the recipe, has one host on its VLAN, and has the same routes as all the others,
over a tunnel to each site. Tenant n has VLAN n, and its SIDs end in n.
"""

import random

from bench.testbed import ROUTER_MAC
from fibmirror import prefix
from fibmirror.kernel import routeset
from fibmirror.kernel.srv6 import Behaviour, Headend, LocalSid, Mode
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    Address,
    Family,
    Hop,
    Link,
    LinkSettings,
    Neighbour,
    Port,
    Route,
    RouteType,
    Rule,
    Settings,
    TunnelSettings,
)
from fibmirror.prefix import Prefix

MOST = 4000
ROUTES = 100
SITES = 10
# As in ring.bpf.c. Site 0 is the gateway itself.
HOST = bytes((10, 0, 0, 2))
_SIDS = prefix.parse("2001:2:1::/48")
_FABRIC_HOP, _HOST_HOP = 0, 1

_NEIGHBOUR = prefix.parse("fe80::2")[:-1]
_LAST_RESORT = 4278198272
_FIRST_LINK = 10_000
_FIRST_TABLE = 1000


def remote_host(route: int, host: int) -> bytes:
    return bytes((10, 1, route, host))


def destinations(tenants: int, count: int, seed: int) -> list[tuple[bytes, int]]:
    """An address followed by its tenant, and the site that it is at."""
    chance = random.Random(seed)
    found = []
    for route in chance.choices(range(ROUTES), k=count):
        tenant = 1 + chance.randrange(tenants)
        address = remote_host(route, chance.randrange(256))
        found.append((address + tenant.to_bytes(4, "big"), _site(route)))
    return found


def state(tenants: int, access: int, fabric: int) -> KernelState:
    """`access` and `fabric` are the indexes of the two ports."""
    made = KernelState()
    rules = Rule(0, table=LOCAL_TABLE), Rule(1000, l3mdev=True), Rule(32766, table=MAIN_TABLE)
    for family in Family:
        made.settings.put(family, Settings())
        made.rules.put(family, rules)
    made.tunnel_settings.put(Family.IPV6, TunnelSettings(_sid(0, 0), flow_label=1))
    for port in (access, fabric):
        _add_link(made, Link(port, f"port{port}", _mac(ROUTER_MAC)))
        made.ports.put(port, Port(port))
    made.neighbours.put((fabric, _NEIGHBOUR), _neighbour(_FABRIC_HOP))
    _add_route(made, MAIN_TABLE, _SIDS, Route(hops=(Hop(fabric, _NEIGHBOUR),)))
    for tenant in range(1, tenants + 1):
        _add_tenant(made, tenant, access)
    return made


def _add_tenant(made: KernelState, tenant: int, port: int) -> None:
    table, vrf = _FIRST_TABLE + tenant, _FIRST_LINK + 2 * tenant
    vlan, own = vrf + 1, HOST[:3] + b"\1"
    _add_link(made, Link(vrf, f"vrf{tenant}", kind="vrf", vrf_table=table))
    _add_link(
        made,
        Link(
            *(vlan, f"vlan{tenant}", _mac(ROUTER_MAC)),
            kind="vlan",
            parent=port,
            vlan=tenant,
            master=vrf,
            master_kind="vrf",
        ),
    )
    made.add_address(vlan, Address(own, 24))
    made.neighbours.put((vlan, HOST), _neighbour(_HOST_HOP))
    _add_route(made, table, prefix.host(own), Route(RouteType.LOCAL))
    _add_route(made, table, prefix.make(own, 24), Route(hops=(Hop(vlan),)))
    for family in Family:
        closed = Route(RouteType.UNREACHABLE, metric=_LAST_RESORT)
        _add_route(made, table, prefix.everything(family.size), closed)

    tunnels = {}
    for site in range(1, SITES + 1):
        _add_route(made, table, prefix.host(_sid(site, tenant)), Route(RouteType.THROW))
        headend = Headend(Mode.ENCAP_RED, (_sid(site, tenant),))
        tunnels[site] = Route(hops=(Hop(vrf, encapsulation=headend),))
    for route in range(ROUTES):
        _add_route(made, table, prefix.make(remote_host(route, 0), 24), tunnels[_site(route)])
    end = Hop(vrf, encapsulation=LocalSid(Behaviour.END_DT46, vrf_table=table))
    _add_route(made, MAIN_TABLE, prefix.host(_sid(0, tenant)), Route(hops=(end,)))


def _site(route: int) -> int:
    return 1 + route % SITES


def _sid(site: int, tenant: int) -> bytes:
    return _SIDS[:6] + site.to_bytes(2, "big") + tenant.to_bytes(8, "big")


def _mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))


def _neighbour(hop: int) -> Neighbour:
    return Neighbour(bytes((2, 0, 0, 0, 1, hop)))


def _add_link(made: KernelState, link: Link) -> None:
    made.links.put(link.index, link)
    for family in Family:
        made.link_settings.put((link.index, family), LinkSettings())


def _add_route(made: KernelState, table: int, to: Prefix, route: Route) -> None:
    made.routes.add((Family.of(to[:-1]), table), to, route, routeset.NLM_F_REPLACE)
