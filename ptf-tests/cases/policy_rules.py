"""Tests each selector and action of a rule, and each order in which two tables are searched."""

from itertools import permutations, product

from fibmirror.kernel.values import MAIN_TABLE, RouteType, RuleAction
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import flush_rules, link, route, rule
from harness.names import V4, V6
from harness.packets import DONT_FRAGMENT, ICMP, MORE_FRAGMENTS, SCTP, TCP, UDP, Packet, flows
from harness.steps import Send

OTHER = 100
TABLES = route("0.0.0.0/0", "eth2"), route("0.0.0.0/0", "eth3", table=OTHER)


def selects(matching, others, **selector):
    """The rule takes these packets and not those. Inverted, it takes those and not these."""
    for invert in (False, True):
        yield from (*TABLES, flush_rules(), rule(20, MAIN_TABLE))
        yield rule(10, OTHER, invert=invert, **selector)
        yield from (Send(packet, "eth2" if invert else "eth3") for packet in matching)
        yield from (Send(packet, "eth3" if invert else "eth2") for packet in others)


def from_hosts(*hosts):
    return [Packet(source=f"192.0.2.{host}") for host in hosts]


def with_ports(*pairs):
    return [Packet(ports=ports, protocol=protocol) for ports in pairs for protocol in (TCP, UDP)]


class RuleSelectsBySource(Case):
    steps = tuple(selects(from_hosts(64, 127), from_hosts(63, 128), source="192.0.2.64/26"))


class RuleSelectsByDestination(Case):
    steps = tuple(
        selects(
            [Packet("198.18.2.0"), Packet("198.18.3.255")],
            [Packet("198.18.1.255"), Packet("198.18.4.0"), Packet(source="198.18.2.1")],
            to="198.18.2.0/23",
        )
    )


class RuleSelectsByTheLowHalfOfAnIpv6Address(Case):
    families = (V6,)
    steps = tuple(
        selects(
            [Packet("2001:db8::8000:0:0:1", "2001:db8:a::1")],
            [
                Packet("2001:db8::1", "2001:db8:a::1"),
                Packet("2001:db8:0:1:8000::1", "2001:db8:a::1"),
                Packet("2001:db8::8000:0:0:1", "2001:db8:a::"),
            ],
            to="2001:db8:0:0:8000::/65",
            source="2001:db8:a::1/128",
        )
    )


class RuleSelectsByIncomingLink(Case):
    steps = (
        link("eth1.100"),
        *selects([Packet(on="eth1.100")], [Packet(on="eth1"), Packet(on="eth4")], iif="eth1.100"),
    )


class RuleForAnOutgoingLinkNeverSelectsTransitPackets(Case):
    steps = tuple(selects([], [Packet()], oif="eth2"))


class RuleSelectsByDscpAndIgnoresEcn(Case):
    steps = tuple(
        selects(
            [Packet(tos=tos) for tos in (0xB8, 0xBB)],
            [Packet(tos=tos) for tos in (0x00, 0x38, 0xBC)],
            tos=(0xB8, 0xFC),
        )
    )


class RuleSelectsByProtocol(Case):
    steps = tuple(selects([Packet(protocol=TCP)], [Packet(), Packet(protocol=ICMP)], protocol=TCP))


class RuleSelectsBySourcePort(Case):
    steps = tuple(
        selects(
            with_ports((1000, 1), (2001, 1)),
            [*with_ports((999, 1), (2002, 1), (1, 1500)), Packet(protocol=253, ports=(1500, 1))],
            source_ports=(1000, 2001),
        )
    )


class RuleSelectsByDestinationPort(Case):
    steps = tuple(
        selects(
            with_ports((1, 443)),
            with_ports((1, 442), (1, 444), (443, 1), (1, 0xBB01)),
            destination_ports=(443, 443),
        )
    )


class PortRuleNeverSelectsIpv4Fragments(Case):
    families = (V4,)
    steps = tuple(
        selects(
            [Packet(fragment=DONT_FRAGMENT)],
            [Packet(fragment=MORE_FRAGMENTS), Packet(fragment=10)],
            destination_ports=(2048, 2048),
        )
    )


class PortsThatOnlyLinuxCanFindArePunted(Case):
    families = (V6,)
    steps = (
        *TABLES,
        rule(10, OTHER, destination_ports=(443, 443)),
        *(Send(Packet(protocol=p), Reason.UNSUPPORTED_RULE) for p in (SCTP, 43, 44, 60)),
        Send(Packet(protocol=58), "eth2"),
    )


class FirstRuleThatMatchesDecides(Case):
    steps = (
        *TABLES,
        rule(10, MAIN_TABLE, source="192.0.2.1/32"),
        rule(11, RuleAction.BLACKHOLE, source="192.0.2.0/30"),
        rule(12, RuleAction.UNREACHABLE, source="192.0.2.0/29"),
        rule(13, RuleAction.PROHIBIT, source="192.0.2.0/28"),
        rule(14, RuleAction.NOP, source="192.0.2.0/27"),
        rule(15, RuleAction.GOTO, source="192.0.2.0/27", goto=17),
        rule(16, RuleAction.PROHIBIT, source="192.0.2.0/26"),
        rule(17, OTHER, source="192.0.2.0/25"),
        *(
            Send(*from_hosts(host), expected)
            for host, expected in {
                1: "eth2",
                2: Reason.BLACKHOLE,
                4: Reason.UNREACHABLE,
                8: Reason.PROHIBIT,
                16: "eth3",
                32: Reason.PROHIBIT,
                64: "eth3",
                128: "eth2",
            }.items()
        ),
    )


class UnsupportedRulePuntsOnlyWhatItCouldAffect(Case):
    steps = (
        *TABLES,
        rule(10, OTHER, source="192.0.2.0/25", unsupported="fwmark"),
        Send(*from_hosts(1), Reason.UNSUPPORTED_RULE),
        Send(*from_hosts(129), "eth2"),
    )


class PacketThatNeedsAThirdTableIsPunted(Case):
    steps = (
        route("198.18.0.0/24", "eth3", table=OTHER),
        route("198.18.1.0/24", "eth4", table=OTHER + 1),
        rule(10, OTHER),
        rule(11, OTHER + 1),
        Send(Packet(), "eth3"),
        Send(Packet("198.18.1.1"), Reason.LONG_CHAIN),
    )


class PacketsBeyondAFullRuleSetArePunted(Case):
    steps = (
        *TABLES,
        *(rule(1 + n, OTHER, source=f"198.19.{n >> 8}.{n & 255}/32") for n in range(260)),
        *(Send(packet, "eth3") for packet in flows(256)),
        Send(Packet(source="198.19.1.0"), Reason.TABLE_FULL),
        Send(Packet(), Reason.TABLE_FULL),
    )


# What a table can hold for an address. The long and the throw route lie inside a short one.
HOLDINGS = "nothing", "short", "long", "throw"
LINKS = {
    (MAIN_TABLE, "short"): "eth2",
    (MAIN_TABLE, "long"): "eth3",
    (OTHER, "short"): "eth4",
    (OTHER, "long"): "eth4.100",
}
SHORT = 24
LOOKUPS = list(product((MAIN_TABLE, OTHER), (SHORT, -1)))


def as_linux_walks(chain, contents):
    for position, (table, suppress) in enumerate(chain):
        # The one walk that the pipeline cannot rank: both suppressed, then the other, then main.
        if position == 3 and chain[2:] == ((OTHER, -1), (MAIN_TABLE, -1)):
            return Reason.LONG_CHAIN
        if contents[table] == "long" or (contents[table] == "short" and suppress < 0):
            return LINKS[table, contents[table]]
    return Reason.NO_ROUTE


def every_order():
    blocks = [{MAIN_TABLE: main, OTHER: other} for main, other in product(HOLDINGS, repeat=2)]
    for n, contents in enumerate(blocks):
        for table, content in contents.items():
            if content != "nothing":
                yield route(f"198.18.{n}.0/{SHORT}", LINKS[table, "short"], table=table)
            if content == "long":
                yield route(f"198.18.{n}.0/25", LINKS[table, "long"], table=table)
            if content == "throw":
                yield route(f"198.18.{n}.0/25", type=RouteType.THROW, table=table)
    for chain in (each for count in range(1, 5) for each in permutations(LOOKUPS, count)):
        yield flush_rules()
        for priority, (table, suppress) in enumerate(chain, 1):
            yield rule(priority, table, suppress=suppress)
        for n, contents in enumerate(blocks):
            yield Send(Packet(f"198.18.{n}.1"), as_linux_walks(chain, contents))


class EveryOrderOfTwoTablesWithSuppressionAndThrow(Case):
    steps = (link("eth4.100"), *every_order())


class SelectedPacketsGetTheirOwnOrder(Case):
    """As wg-quick sets it up: main but for its default route, and then the tunnel's table."""

    steps = (
        *TABLES,
        route("198.18.1.0/24", "eth4"),
        rule(10, MAIN_TABLE, source="192.0.2.0/25", suppress=0),
        rule(11, OTHER, source="192.0.2.0/25"),
        Send(Packet(), "eth3"),
        Send(Packet("198.18.1.1"), "eth4"),
        Send(*from_hosts(129), "eth2"),
    )
