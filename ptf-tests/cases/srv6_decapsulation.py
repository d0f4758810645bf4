"""Tests the SIDs that end a tunnel: End.DX4, End.DX6, End.DT4, End.DT6 and End.DT46."""

from dataclasses import replace

from fibmirror.kernel.filters import Reach
from fibmirror.kernel.values import RouteType
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import inspect, link, neighbour, route, rule, sysctl
from harness.names import V4, V6
from harness.packets import ETHERNET, ICMP, MORE_FRAGMENTS, Packet, Srh, flows
from harness.rewrites import Decapsulated
from harness.srv6 import FABRIC, SID, path, seg6, sid, through
from harness.steps import Send, Spread, Together, out

VRF = (
    *FABRIC,
    rule(1000, l3mdev=True),
    *(link(f"eth{port}.10", vrf=10) for port in (2, 3)),
    route("198.18.0.0/16", "eth2.10", table=10),
    route("198.18.0.0/16", "eth4"),
)
DT46 = (*VRF, sid(SID, "End.DT46", vrf=10))
TENANT = out("eth2.10", Decapsulated())


def carrying(inner=None, **fields):
    return Packet(SID, "fc00:2::9", inner=inner or Packet(), **fields)


def every_shape(expected):
    """With no SRH, and with each length of one that has no segment left."""
    for srh in (None, *(Srh((*path(count), SID), 0) for count in range(8))):
        yield Send(carrying(srh=srh), expected)
    yield Send(through("fc00:2::5"), Reason.ENCAPSULATION)
    yield Send(Packet(SID), Reason.ENCAPSULATION)
    yield Send(Packet(SID, protocol=ETHERNET), Reason.ENCAPSULATION)


class Dt46LooksBothFamiliesUpInItsVrf(Case):
    steps = (
        *DT46,
        *every_shape(TENANT),
        Send(carrying(Packet("10.0.3.2")), out("eth3.10", Decapsulated())),
        Send(carrying(Packet("10.0.3.9")), Reason.UNRESOLVED),
        Send(carrying(Packet("10.0.3.1")), Reason.LOCAL),
    )


class Dt4TakesOnlyIpv4(Case):
    families = (V4,)
    steps = (
        *VRF,
        route("fc00:4::/32", "eth4"),
        sid(SID, "End.DT4", vrf=10),
        *every_shape(TENANT),
        Send(carrying(Packet("fc00:4::1")), Reason.ENCAPSULATION),
    )


class Dt6TakesOnlyIpv6(Case):
    families = (V6,)
    steps = (
        *VRF,
        sid(SID, "End.DT6", vrf=10),
        *every_shape(TENANT),
        Send(carrying(Packet(only=V4)), Reason.ENCAPSULATION),
    )


class Dt6WithATableSearchesNoOther(Case):
    families = (V6,)
    steps = (
        *FABRIC,
        route("198.18.0.0/24", "eth3", table=7),
        route("198.18.0.0/16", "eth4"),
        rule(5, 254),
        sid(SID, "End.DT6", table=7),
        *every_shape(out("eth3", Decapsulated())),
        Send(carrying(Packet("198.18.1.1")), Reason.NO_ROUTE),
    )


class MissInTheVrfFallsThroughToMain(Case):
    steps = (
        *DT46,
        route("203.0.113.0/24", "eth4"),
        Send(carrying(Packet("203.0.113.1")), out("eth4", Decapsulated())),
        route("0.0.0.0/0", type=RouteType.UNREACHABLE, table=10),
        Send(carrying(Packet("203.0.113.1")), Reason.UNREACHABLE),
    )


class Dx6SendsToItsNeighbour(Case):
    families = (V6,)
    steps = (
        *FABRIC,
        neighbour("eth3", 5),
        route("198.18.0.0/16", "eth4"),
        sid(SID, "End.DX6", nexthop="10.0.3.5"),
        *every_shape(out("eth3", Decapsulated(), 5)),
        Send(carrying(Packet(only=V4)), Reason.ENCAPSULATION),
        Send(carrying(Packet(ttl=1)), Reason.TTL_EXPIRED),
        sid(SID, "End.DX6", nexthop="::"),
        Send(carrying(), out("eth4", Decapsulated())),
    )


class Dx4FollowsTheRouteOfItsNexthop(Case):
    families = (V4,)
    steps = (
        *FABRIC,
        route("203.0.113.0/24", "eth3"),
        route("198.18.0.0/16", "eth4"),
        sid(SID, "End.DX4", nexthop="203.0.113.1"),
        *every_shape(out("eth3", Decapsulated())),
        Send(carrying(Packet("fc00:2::1")), Reason.ENCAPSULATION),
        Send(carrying(Packet(ttl=1)), Reason.TTL_EXPIRED),
        sid(SID, "End.DX4", nexthop="0.0.0.0"),
        Send(carrying(), out("eth4", Decapsulated())),
    )


class Dx4OnALinkResolvesTheInnerDestination(Case):
    families = (V4,)
    steps = (
        *FABRIC,
        neighbour("eth3", 5),
        sid(SID, "End.DX4", nexthop="10.0.3.2"),
        Send(carrying(Packet("10.0.3.5")), out("eth3", Decapsulated(), 5)),
        Send(carrying(), Reason.UNRESOLVED),
    )


class OuterHeaderLeavesNoTrace(Case):
    steps = (
        *DT46,
        *(Send(carrying(ttl=ttl), TENANT) for ttl in (0, 1, 255)),
        *(Send(carrying(Packet(tos=tos), tos=0xFF, label=0xFFFFF), TENANT) for tos in (0, 1, 2)),
        Send(carrying(Packet(tos=0xB8, label=0x12345, ttl=2)), TENANT),
        Send(carrying(Packet(length=44), padding=11), TENANT),
        Send(carrying(Packet(length=40, protocol=59)), TENANT),
        Send(replace(carrying(), source="ff02::1"), Reason.MARTIAN),
    )


class InnerPacketMustFillTheOuterOne(Case):
    steps = (
        *DT46,
        *(
            Send(replace(each, srh=srh), Reason.MALFORMED)
            for srh in (None, Srh((SID,), 0))
            for each in (
                carrying(trailer=1),
                carrying(Packet(claimed_length=101), padding=4),
                carrying(Packet(version=5)),
                *(carrying(Packet(cut_to=size), padding=60) for size in (0, 1, 19, 20, 39, 40, 99)),
                *(carrying(Packet(cut_to=size)) for size in range(46)),
            )
        ),
    )


class InnerIpv4IsScreened(Case):
    families = (V4,)
    steps = (
        *DT46,
        *(Send(carrying(Packet(ttl=ttl)), Reason.TTL_EXPIRED) for ttl in (0, 1)),
        Send(carrying(Packet(checksum_error=1)), Reason.BAD_CHECKSUM),
        Send(carrying(Packet(options=b"\x01" * 4)), Reason.IP_OPTIONS),
        Send(carrying(Packet(header_words=4)), Reason.MALFORMED),
        Send(carrying(Packet(source="127.0.0.1")), Reason.MARTIAN),
        Send(carrying(Packet("224.0.0.5")), Reason.MULTICAST),
        route("203.0.113.1", type=RouteType.LOCAL, table=10),
        Send(carrying(Packet(source="203.0.113.1")), Reason.OWN_SOURCE),
        *(Send(carrying(Packet(checksum=each)), TENANT) for each in (0, 0xFEFF, 0xFF00, 0xFFFF)),
        *(Send(carrying(Packet(fragment=bits)), TENANT) for bits in (MORE_FRAGMENTS, 9)),
        Send(carrying(Packet(length=20, protocol=ICMP)), TENANT),
    )


class InnerIpv6IsScreened(Case):
    families = (V6,)
    steps = (
        *DT46,
        *(Send(carrying(Packet(ttl=ttl)), Reason.TTL_EXPIRED) for ttl in (0, 1)),
        Send(carrying(Packet(protocol=0)), Reason.IP_OPTIONS),
        Send(carrying(Packet(source="::1")), Reason.MARTIAN),
        Send(carrying(Packet("ff02::1")), Reason.MULTICAST),
        Send(carrying(Packet("fe80::1")), Reason.LINK_LOCAL),
        Send(carrying(Packet(srh=Srh(path(3), 1), inner=Packet())), TENANT),
    )


class SecondSidOrPolicyAfterDecapsulationIsPunted(Case):
    steps = (
        *DT46,
        route("198.18.1.0/24", seg6(path(1)), table=10),
        Send(carrying(Packet("198.18.1.1")), Reason.ENCAPSULATION),
        Send(carrying(carrying()), Reason.ENCAPSULATION),
    )


class InnerFlowChoosesTheHop(Case):
    hops = (TENANT, out("eth3.10", Decapsulated()))
    by_ports = tuple(carrying(Packet(ports=(1024 + n, 443))) for n in range(150))
    steps = (
        *DT46,
        route("198.18.0.0/16", "eth2.10", "eth3.10", table=10),
        Spread([carrying(each) for each in flows(150)], dict.fromkeys(hops, 1)),
        Together(
            [(carrying(each), carrying(each, label=7, srh=Srh((SID,), 0))) for each in flows(30)],
            hops,
        ),
        sysctl(hash_policy=1),
        Spread(by_ports, dict.fromkeys(hops, 1)),
    )


class MtuAppliesToTheInnerPacket(Case):
    steps = (
        *DT46,
        link("eth1", mtu=9000),
        Send(carrying(Packet(length=1500), srh=Srh(path(6), 0)), TENANT),
        Send(carrying(Packet(length=1501)), Reason.TOO_BIG),
        link("eth1.100", mtu=9000),
        link("eth2", mtu=9000),
        link("eth2.10", vrf=10, mtu=8900),
        *(
            Send(carrying(Packet(length=length), on=on, padding=padding), TENANT)
            for on in ("eth1", "eth1.100")
            for length, padding in ((3400, 0), (3500, 0), (4000, 0), (8900, 0), (100, 8000))
        ),
        Send(carrying(Packet(length=8901)), Reason.TOO_BIG),
    )


class InnerFragmentsArePuntedWhileLinuxReassembles(Case):
    families = (V4,)
    steps = (
        *DT46,
        inspect(Reach.FRAGMENTS),
        Send(carrying(Packet(fragment=1)), Reason.FIREWALL),
        Send(carrying(), TENANT),
    )
