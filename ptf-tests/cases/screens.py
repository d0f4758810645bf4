"""Tests the addresses and settings that leave a packet to Linux whatever the routes say."""

from fibmirror.kernel.filters import Reach
from fibmirror.kernel.values import LOCAL_TABLE, RouteType
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import firewall, inspect, link, link_sysctl, route, sysctl
from harness.names import PORTS, V4, V6
from harness.packets import ICMP, MORE_FRAGMENTS, Packet, Srh
from harness.steps import Send

DEFAULT = route("0.0.0.0/0", "eth2")


class SpecialIpv4AddressesArePunted(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        *(Send(Packet(to), Reason.MARTIAN) for to in ("0.0.0.0", "127.0.0.1", "127.255.255.255")),
        *(
            Send(Packet(to), Reason.MULTICAST)
            for to in ("224.0.0.0", "239.255.255.255", "255.255.255.255")
        ),
        *(
            Send(Packet(source=source), Reason.MARTIAN)
            for source in ("0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255")
        ),
        *(
            Send(packet, "eth2")
            for address in ("0.0.0.1", "169.254.0.1", "240.0.0.0", "255.255.255.254")
            for packet in (Packet(address), Packet(source=address))
        ),
    )


class SpecialIpv6AddressesArePunted(Case):
    families = (V6,)
    steps = (
        DEFAULT,
        *(Send(Packet(to), Reason.MARTIAN) for to in ("::", "::1")),
        *(Send(Packet(to), Reason.LINK_LOCAL) for to in ("fe80::1", "febf:ffff::1")),
        *(Send(Packet(to), Reason.MULTICAST) for to in ("ff02::1", "ff3e::1")),
        *(Send(Packet(source=s), Reason.MARTIAN) for s in ("::", "::1", "fe80::1", "ff02::1")),
        *(Send(Packet(to), "eth2") for to in ("::2", "fd00::1", "fe7f::1", "fec0::1")),
    )


class OwnAddressesArePuntedEvenUnderALongerRoute(Case):
    steps = (
        route("10.0.3.1", "eth2"),
        route("203.0.113.0/24", type=RouteType.LOCAL, table=LOCAL_TABLE),
        route("203.0.113.0/25", "eth2"),
        route("198.18.0.0/24", type=RouteType.LOCAL),
        *(Send(Packet(f"10.0.{port}.1"), Reason.LOCAL) for port in PORTS),
        Send(Packet("203.0.113.9"), Reason.LOCAL),
        Send(Packet("198.18.0.9"), Reason.LOCAL),
    )


class Ipv4FromAnOwnAddressIsPunted(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        route("10.0.2.255", type=RouteType.BROADCAST, table=LOCAL_TABLE),
        Send(Packet(source="10.0.1.1"), Reason.OWN_SOURCE),
        Send(Packet(source="10.0.3.1"), Reason.OWN_SOURCE),
        Send(Packet(source="10.0.1.2"), "eth2"),
        Send(Packet("10.0.2.255"), Reason.LOCAL),
    )


class Ipv6FromAnOwnAddressIsForwarded(Case):
    families = (V6,)
    steps = (DEFAULT, Send(Packet(source="10.0.3.1"), "eth2"))


class ForwardingIsSwitchedOffByIncomingLink(Case):
    steps = (
        DEFAULT,
        link_sysctl("eth1", forwarding=False),
        Send(Packet(), Reason.FORWARDING_OFF),
        Send(Packet(on="eth3"), "eth2"),
        Send(Packet("10.0.1.2", on="eth3"), "eth1"),
        link_sysctl("eth1", forwarding=True),
        Send(Packet(), "eth2"),
    )


class UnsupportedSettingPuntsEverything(Case):
    steps = (DEFAULT, sysctl(unsupported="a setting"), Send(Packet(), Reason.UNSUPPORTED_SETTING))


class FirewallKeepsItsTrafficInLinux(Case):
    steps = (
        DEFAULT,
        firewall(),
        Send(Packet(), Reason.FIREWALL),
        firewall(present=False),
        firewall("eth3"),
        Send(Packet(), "eth2"),
        Send(Packet(on="eth3"), Reason.FIREWALL),
        Send(Packet("10.0.3.2"), Reason.FIREWALL),
    )


class Ipv4FragmentsAndIcmpArePuntedWhileLinuxMustSeeThem(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        inspect(Reach.FRAGMENTS),
        *(Send(Packet(fragment=bits), Reason.FIREWALL) for bits in (MORE_FRAGMENTS, 1)),
        Send(Packet(fragment=1, ttl=1), Reason.FIREWALL),
        Send(Packet("10.0.1.1", fragment=1), Reason.LOCAL),
        Send(Packet(protocol=ICMP), "eth2"),
        inspect(Reach.ICMP),
        Send(Packet(protocol=ICMP), Reason.FIREWALL),
        Send(Packet(), "eth2"),
    )


class Ipv6FragmentsAndIcmpArePuntedWhileLinuxMustSeeThem(Case):
    families = (V6,)
    srh = Srh(("2001:db8::1",), 0)
    steps = (
        DEFAULT,
        inspect(Reach.FRAGMENTS),
        *(Send(Packet(protocol=header), Reason.FIREWALL) for header in (44, 51, 60)),
        Send(Packet(srh=srh, protocol=44), Reason.FIREWALL),
        Send(Packet(srh=srh), "eth2"),
        Send(Packet(protocol=58), "eth2"),
        inspect(Reach.ICMP),
        Send(Packet(protocol=58), Reason.FIREWALL),
        Send(Packet(), "eth2"),
    )


class NoOffloadKeepsALinkOrAVrfInLinux(Case):
    steps = (
        DEFAULT,
        link("eth1.666"),
        link("eth2.666"),
        link("eth1.100", vrf=666),
        route("198.18.1.0/24", "eth2.666"),
        Send(Packet(), "eth2"),
        Send(Packet(on="eth1.666"), Reason.NO_OFFLOAD),
        Send(Packet(on="eth1.100"), Reason.NO_OFFLOAD),
        Send(Packet("198.18.1.1"), Reason.NO_OFFLOAD),
    )


def passes_rp_filter(source, on="eth1"):
    return Send(Packet(source=source, on=on), "eth2", Reason.RP_FILTER)


SOURCES = (
    route("198.18.0.0/16", "eth2"),
    route("192.0.2.0/26", "eth1"),
    route("192.0.2.64/26", "eth3"),
    route("192.0.2.128/27", "eth3", "eth1"),
    route("192.0.2.160/27", type=RouteType.BLACKHOLE),
)


class StrictRpFilterWantsTheWayBackOnTheSameLink(Case):
    families = (V4,)
    steps = (
        *SOURCES,
        link_sysctl("eth1", rp_filter=1),
        *map(passes_rp_filter, ("192.0.2.1", "192.0.2.129", "10.0.1.77")),
        *(Send(Packet(source=f"192.0.2.{host}"), Reason.RP_FILTER) for host in (65, 161, 200)),
        Send(Packet(source="192.0.2.200", on="eth3"), "eth2"),
    )


class LooseRpFilterWantsAnyWayBack(Case):
    families = (V4,)
    steps = (
        *SOURCES,
        link_sysctl("eth1", rp_filter=1),
        sysctl(rp_filter=2),
        *map(passes_rp_filter, ("192.0.2.1", "192.0.2.65")),
        passes_rp_filter("192.0.2.1", on="eth4"),
        *(Send(Packet(source=f"192.0.2.{host}"), Reason.RP_FILTER) for host in (161, 200)),
        sysctl(rp_filter=0),
        link_sysctl("eth1", rp_filter=0),
        Send(Packet(source="192.0.2.200"), "eth2"),
    )
