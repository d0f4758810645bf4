"""Sends packets at and over each kind of MTU."""

from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import link, link_sysctl, route, set_link
from harness.names import V6
from harness.packets import DONT_FRAGMENT, Packet
from harness.steps import Send


def edge(mtu, out="eth2", on="eth1"):
    return (
        Send(Packet(on=on, length=mtu - 1), out),
        Send(Packet(on=on, length=mtu), out),
        Send(Packet(on=on, length=mtu + 1), Reason.TOO_BIG),
        Send(Packet(on=on, length=mtu + 1, fragment=DONT_FRAGMENT), Reason.TOO_BIG),
    )


class OutgoingLinksMtuApplies(Case):
    steps = (
        set_link("eth1", mtu=9000),
        route("198.18.0.0/16", "eth2"),
        *edge(1500),
        Send(Packet("10.0.2.2", length=1500), "eth2"),
        Send(Packet("10.0.2.2", length=1501), Reason.TOO_BIG),
        set_link("eth2", mtu=1280),
        *edge(1280),
    )


class RoutesMtuApplies(Case):
    steps = (
        route("198.18.0.0/16", "eth2", mtu=1300),
        route("198.18.1.0/24", "eth2"),
        *edge(1300),
        Send(Packet("198.18.1.1", length=1500), "eth2"),
    )


class Ipv6HasALinkMtuOfItsOwn(Case):
    families = (V6,)
    steps = (route("198.18.0.0/16", "eth2"), link_sysctl("eth2", mtu=1400), *edge(1400))


class TagsDoNotCountTowardsTheMtu(Case):
    steps = (
        link("eth1.100"),
        link("eth2.200", mtu=1400),
        route("198.18.0.0/16", "eth2.200"),
        *edge(1400, "eth2.200"),
        *edge(1400, "eth2.200", on="eth1.100"),
    )


class JumboFramesAreForwardedAndPuntedWhole(Case):
    steps = (
        *(link(name, mtu=9000) for name in ("eth1", "eth2", "eth1.100", "eth2.200")),
        route("198.18.0.0/16", "eth2"),
        *edge(9000),
        *edge(9000, on="eth1.100"),
        # Around the size at which XDP needs a second buffer.
        *(Send(Packet(length=length), "eth2") for length in range(3400, 4200, 100)),
        Send(Packet(length=8000, padding=1000), "eth2"),
        Send(Packet(length=100, padding=8000), "eth2"),
        Send(Packet(length=9000, cut_to=8999), Reason.MALFORMED),
        route("198.18.0.0/16", "eth2.200"),
        *edge(9000, "eth2.200"),
    )
