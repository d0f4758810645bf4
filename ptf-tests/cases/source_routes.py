"""Tests IPv6 routes with a source: the destination first, then the source, with backtracking."""

from fibmirror.kernel.values import RouteType
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import delete_route, route, rule
from harness.names import V6
from harness.packets import Packet
from harness.steps import Send

A, A_HALF, B, ELSE = "2001:db8:a::1", "2001:db8:a:8000::1", "2001:db8:b::1", "2001:db8:e::1"
TO = "2001:db8:1:1::1"


class LongestSourceWins(Case):
    families = (V6,)
    steps = (
        route("2001:db8:1::/48", "eth2", source="2001:db8:a::/48"),
        route("2001:db8:1::/48", "eth3", source="2001:db8:a:8000::/49"),
        route("2001:db8:1::/48", "eth4", source="2001:db8:a:8000::2/128"),
        Send(Packet(TO, A), "eth2"),
        Send(Packet(TO, A_HALF), "eth3"),
        Send(Packet(TO, "2001:db8:a:8000::2"), "eth4"),
        Send(Packet(TO, ELSE), Reason.NO_ROUTE),
    )


class LongerDestinationBeatsLongerSource(Case):
    families = (V6,)
    steps = (
        route("2001:db8:1::/48", "eth2", source=f"{A}/128"),
        route("2001:db8:1:1::/64", "eth3", source="2001:db8::/32"),
        route("2001:db8:1:2::/64", "eth4"),
        Send(Packet(TO, A), "eth3"),
        Send(Packet("2001:db8:1:2::1", A), "eth4"),
        Send(Packet("2001:db8:1:3::1", A), "eth2"),
    )


class UnmatchedSourceBacktracksToShorterDestinations(Case):
    families = (V6,)
    steps = (
        route("2001:db8:1:1::/64", "eth2", source="2001:db8:a::/48"),
        route("2001:db8:1::/48", "eth3", source="2001:db8:b::/48"),
        route("2001:db8::/32", "eth4"),
        Send(Packet(TO, A), "eth2"),
        Send(Packet(TO, B), "eth3"),
        Send(Packet(TO, ELSE), "eth4"),
        route("2001:db8::/32", type=RouteType.BLACKHOLE),
        Send(Packet(TO, ELSE), Reason.BLACKHOLE),
        delete_route("2001:db8::/32"),
        delete_route("2001:db8:1::/48", source="2001:db8:b::/48"),
        Send(Packet(TO, A), "eth2"),
        Send(Packet(TO, B), Reason.NO_ROUTE),
        Send(Packet(TO, ELSE), Reason.NO_ROUTE),
    )


class SourceRouteHidesThePlainRouteOfItsPrefixExceptTheDefault(Case):
    families = (V6,)
    steps = (
        route("::/0", "eth4"),
        route("::/0", "eth3", source="2001:db8:b::/48"),
        route("2001:db8:1::/48", type=RouteType.PROHIBIT),
        route("2001:db8:1::/48", "eth2", source="2001:db8:a::/48"),
        Send(Packet(TO, A), "eth2"),
        Send(Packet(TO, B), "eth3"),
        Send(Packet(TO, ELSE), "eth4"),
        delete_route("2001:db8:1::/48", source="2001:db8:a::/48"),
        Send(Packet(TO, ELSE), Reason.PROHIBIT),
    )


class UnmatchedSourceInAnotherTableFallsThroughToMain(Case):
    families = (V6,)
    steps = (
        rule(10, 100),
        route("2001:db8:1::/48", "eth2", source="2001:db8:a::/48", table=100),
        route("2001:db8:1::/48", type=RouteType.THROW, source="2001:db8:a:8000::/49", table=100),
        route("2001:db8:1::/48", "eth3", source="2001:db8:a::/47"),
        Send(Packet(TO, A), "eth2"),
        Send(Packet(TO, A_HALF), "eth3"),
        Send(Packet(TO, B), "eth3"),
        Send(Packet(TO, ELSE), Reason.NO_ROUTE),
    )
