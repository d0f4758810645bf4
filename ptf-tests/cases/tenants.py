"""Tests the gateway: tenants on VLANs, each closed in its VRF, with tunnels toward the fabric."""

from dataclasses import replace

from fibmirror.kernel.values import RouteType
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import KernelEdit, delete_link, delete_route, link, route, rule
from harness.packets import Packet, Srh
from harness.rewrites import Decapsulated, Encapsulated
from harness.srv6 import FABRIC, seg6, sid
from harness.steps import Send, out

LAST_RESORT = 4278198272
GATEWAY = (*FABRIC, rule(1000, l3mdev=True))
TENANTS = range(1001, 2001)
ROUTES_OF_A_FAMILY = 50


def local(tenant):
    return f"fc00:1::{tenant}"


def remote(tenant):
    return f"fc00:2::{tenant}"


def steer(tenant, to):
    return route(to, seg6((remote(tenant),), "encap.red", dev=f"vrf{tenant}"), table=tenant)


def recipe(tenant):
    yield route("0.0.0.0/0", type=RouteType.UNREACHABLE, table=tenant, metric=LAST_RESORT)
    yield route(remote(tenant), type=RouteType.THROW, table=tenant)
    yield link(f"eth1.{tenant}", vrf=tenant)
    yield steer(tenant, "198.18.0.0/24")
    yield sid(local(tenant), "End.DT46", vrf=tenant, dev=f"vrf{tenant}")


def tunnelled(tenant):
    return out("eth2", Encapsulated((remote(tenant),), reduced=True))


def inbound(tenant, inner=None):
    return Packet(local(tenant), remote(tenant), on="eth2", inner=inner or Packet("10.0.1.2"))


def both_ways(tenant, to="198.18.0.1"):
    yield Send(Packet(to, on=f"eth1.{tenant}"), tunnelled(tenant))
    yield Send(inbound(tenant), out(f"eth1.{tenant}", Decapsulated()))


def aimed(tenant, to):
    """What a tenant could make to pass for the fabric's packets."""
    for srh in (None, Srh((to,), 0), Srh((to, local(20)), 1)):
        yield Packet(to, on=f"eth1.{tenant}", srh=srh, inner=Packet("10.0.1.2"))


FOREIGN = local(10), local(20), remote(20), "fc00:1::e"
TWO = (*GATEWAY, *recipe(10), *recipe(20), sid("fc00:1::e", "End"), route("0.0.0.0/0", "eth3"))


class TenantsWithTheSameAddressesStayApart(Case):
    steps = (
        *TWO,
        *both_ways(10),
        *both_ways(20),
        Send(Packet("203.0.113.1", on="eth1.10"), Reason.UNREACHABLE),
        Send(Packet("10.0.1.1", on="eth1.10"), Reason.LOCAL),
        Send(inbound(10, Packet("10.0.1.9")), Reason.UNRESOLVED),
        Send(inbound(10, Packet("10.0.3.2")), Reason.UNREACHABLE),
    )


class TenantReachesNoSidButItsOwnRemoteOne(Case):
    steps = (
        *TWO,
        *(Send(each, Reason.UNREACHABLE) for to in FOREIGN for each in aimed(10, to)),
        *(Send(each, "eth2") for each in aimed(10, remote(10))),
        # Nor from inside its own tunnel.
        *(Send(inbound(10, each), Reason.UNREACHABLE) for to in FOREIGN for each in aimed(10, to)),
    )


class TenantsDefaultRouteTakesPacketsForSidsIntoItsOwnTunnel(Case):
    steps = (
        *TWO,
        steer(10, "0.0.0.0/0"),
        *(Send(each, tunnelled(10)) for to in FOREIGN for each in aimed(10, to)),
    )


class RemovedTenantLeavesNothingBehind(Case):
    steps = (
        *TWO,
        delete_route(local(10)),
        Send(inbound(10), "eth3"),
        delete_route("198.18.0.0/24", table=10),
        Send(Packet(on="eth1.10"), Reason.UNREACHABLE),
        delete_link("eth1.10"),
        delete_link("vrf10"),
        *(Send(each, Reason.NOT_ROUTED) for each in aimed(10, local(20))),
        *both_ways(20),
    )


def _all_tenants(state, family):
    for tenant in TENANTS:
        more = (steer(tenant, f"198.18.{n}.0/24") for n in range(1, ROUTES_OF_A_FAMILY))
        for step in (*recipe(tenant), *more):
            step.apply(state, family)


class ThousandTenantsWithHundredThousandRoutes(Case):
    steps = (
        *GATEWAY,
        KernelEdit(_all_tenants),
        *(
            step
            for tenant in (*TENANTS[::7], TENANTS[-1])
            for step in (
                *both_ways(tenant, f"198.18.{tenant % ROUTES_OF_A_FAMILY}.1"),
                Send(replace(inbound(tenant ^ 1), on=f"eth1.{tenant}"), Reason.UNREACHABLE),
            )
        ),
    )
