"""Tests small tables: what is left out is punted, and is installed once there is space."""

from dataclasses import replace

from fibmirror.kernel.values import RouteType
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import delete_route, link, route, rule
from harness.names import V4, V6
from harness.packets import Packet
from harness.rewrites import Advanced, Encapsulated
from harness.srv6 import FABRIC, path, seg6, sid, through
from harness.steps import PUNTED, Send, out

DEFAULT = route("0.0.0.0/0", "eth2")


class RouteThatDoesNotFitFallsToNoShorterOne(Case):
    families = (V4,)
    capacities = (("main.ipv4_routes", 7),)
    steps = (
        DEFAULT,
        route("198.18.0.0/24", "eth3"),
        *(route(f"198.18.0.{n}", "eth4") for n in range(4)),
        *(Send(Packet(f"198.18.0.{n}"), Reason.TABLE_FULL) for n in range(4)),
        Send(Packet("198.18.0.4"), "eth3"),
        Send(Packet("198.19.0.1"), "eth2"),
        *(delete_route(f"198.18.0.{n}") for n in range(3)),
        Send(Packet("198.18.0.2"), "eth3"),
        Send(Packet("198.18.0.3"), "eth4"),
    )


class VrfThatDoesNotFitNeverFallsThroughToMain(Case):
    capacities = (("other.ipv4_routes", 3), ("other.ipv6_routes", 3))
    steps = (
        DEFAULT,
        rule(1000, l3mdev=True),
        link("eth1.10", vrf=10),
        route("0.0.0.0/0", type=RouteType.UNREACHABLE, table=10),
        Send(Packet(on="eth1.10"), Reason.UNREACHABLE),
        link("eth1.20", vrf=20),
        route("0.0.0.0/0", type=RouteType.UNREACHABLE, table=20),
        Send(Packet(on="eth1.20"), Reason.TABLE_FULL),
        Send(Packet(on="eth1.10"), Reason.UNREACHABLE),
        Send(Packet(), "eth2"),
    )


class RouteWaitsForItsNexthop(Case):
    families = (V4,)
    capacities = (("nexthops", 10),)  # eight are those of the links' own prefixes
    steps = (
        DEFAULT,
        route("198.19.0.0/16", "eth3"),
        Send(Packet(), "eth2"),
        route("198.18.0.0/16", "eth4"),
        Send(Packet(), Reason.TABLE_FULL),
        Send(Packet("198.19.0.1"), "eth3"),
        delete_route("198.19.0.0/16"),
        Send(Packet(), "eth4"),
    )


class InterfaceWhoseRulesDoNotFitIsPunted(Case):
    capacities = (("ipv4_rules", 1), ("ipv6_rules", 1))
    steps = (
        DEFAULT,
        route("0.0.0.0/0", "eth4", table=7),
        rule(5, 7, iif="eth1", source="192.0.2.0/24"),
        Send(Packet(), "eth4"),
        rule(6, 7, iif="eth1", source="203.0.113.0/24"),
        Send(Packet(), Reason.TABLE_FULL),
        Send(Packet(source="203.0.113.1"), Reason.TABLE_FULL),
        Send(Packet(on="eth3"), "eth2"),
    )


class SourceRouteThatDoesNotFitFallsToNoOther(Case):
    families = (V6,)
    capacities = (("main.ipv6_sources", 2),)
    steps = (
        DEFAULT,
        *(route("198.18.0.0/16", "eth3", source=f"192.0.2.{n}") for n in (0, 1)),
        Send(Packet(), Reason.TABLE_FULL),
        Send(Packet(source="192.0.2.2"), "eth2"),
        delete_route("198.18.0.0/16", source="192.0.2.0"),
        Send(Packet(), "eth3"),
    )


class OwnAddressesAreNeverForwardedForLackOfRoom(Case):
    families = (V4,)
    capacities = (("ipv4_destination_screen", 8),)
    steps = (
        DEFAULT,
        *(route(f"198.18.0.{n}", type=RouteType.LOCAL, table=255) for n in range(8)),
        *(Send(Packet(f"198.18.0.{n}"), PUNTED) for n in range(8)),
        *(Send(Packet(to), PUNTED) for to in ("10.0.3.1", "224.0.0.1", "127.0.0.1")),
        Send(Packet("100.64.0.1"), "eth2"),
    )


class PolicyWaitsForItsTunnel(Case):
    families = (V6,)
    capacities = (("segment_lists", 1),)
    steps = (
        *FABRIC,
        route("198.19.0.0/16", seg6(path(1))),
        Send(Packet("198.19.0.1"), out("eth2", Encapsulated(path(1)))),
        route("198.18.0.0/16", seg6(path(2))),
        Send(Packet(), Reason.TABLE_FULL),
        delete_route("198.19.0.0/16"),
        Send(Packet(), out("eth2", Encapsulated(path(2)))),
    )


class ShadowThatDoesNotFitExposesNoSid(Case):
    families = (V6,)
    capacities = (("local_sids", 2),)
    at_sid = through("fc00:2::5", "fc00:3::5")
    steps = (
        *FABRIC,
        sid("fc00:1::/32", "End"),
        route("fc00:1:1::/48", "eth3"),
        route("fc00:1:2::/48", "eth4"),
        sid("fc00:1:3::/48", "End", psp=True),
        Send(replace(at_sid, to="fc00:1:9::1"), out("eth2", Advanced())),
        Send(replace(at_sid, to="fc00:1:1::1"), "eth3"),
        Send(replace(at_sid, to="fc00:1:2::1"), "eth4"),
        Send(replace(at_sid, to="fc00:1:3::1"), Reason.ENCAPSULATION),
    )
