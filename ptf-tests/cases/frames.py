"""Tests what a frame must be like to be forwarded, and how it is rewritten."""

from itertools import permutations

from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import route, set_link
from harness.names import PORTS, V4, V6, mac
from harness.packets import DONT_FRAGMENT, ICMP, MORE_FRAGMENTS, SCTP, TCP, UDP, Packet
from harness.steps import FromLinux, Send

DEFAULT = route("0.0.0.0/0", "eth2")


class ForwardingChangesOnlyMacsTtlAndChecksum(Case):
    steps = (
        DEFAULT,
        *(Send(Packet(protocol=protocol), "eth2") for protocol in (ICMP, TCP, UDP, SCTP, 255)),
        *(Send(Packet(tos=tos), "eth2") for tos in (0x01, 0x03, 0xB8, 0xFF)),
        Send(Packet(label=0xFFFFF, fragment=DONT_FRAGMENT), "eth2"),
    )


class EveryPortReachesEveryOther(Case):
    steps = tuple(
        Send(Packet(f"10.0.{out}.2", on=f"eth{into}"), f"eth{out}")
        for into, out in permutations(PORTS, 2)
    )


class LinuxSendsTheTimeExceeded(Case):
    steps = (
        DEFAULT,
        *(Send(Packet(ttl=ttl), Reason.TTL_EXPIRED) for ttl in (0, 1)),
        *(Send(Packet(ttl=ttl), "eth2") for ttl in (2, 128, 255)),
        Send(Packet("10.0.1.1", ttl=1), Reason.LOCAL),
    )


class ChecksumIsRightAcrossItsCarries(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        *(
            Send(Packet(checksum=checksum), "eth2")
            for checksum in (0x0000, 0x0001, 0x00FF, 0xFEFE, 0xFEFF, 0xFF00, 0xFFFE)
        ),
    )


class ChecksumOfNegativeZeroIsValid(Case):
    families = (V4,)
    steps = (DEFAULT, Send(Packet(checksum=0xFFFF), "eth2"))


class BadChecksumIsPunted(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        *(Send(Packet(checksum_error=1 << bit), Reason.BAD_CHECKSUM) for bit in range(16)),
        Send(Packet(checksum_error=1, ttl=1), Reason.BAD_CHECKSUM),
        Send(Packet("10.0.1.1", checksum_error=1), Reason.BAD_CHECKSUM),
    )


class Ipv4OptionsArePunted(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        Send(Packet(options=bytes.fromhex("94040000")), Reason.IP_OPTIONS),
        Send(Packet(options=b"\x01" * 40), Reason.IP_OPTIONS),
        Send(Packet(options=b"\x01" * 4, ttl=1), Reason.IP_OPTIONS),
        Send(Packet("224.0.0.22", options=bytes.fromhex("94040000")), Reason.MULTICAST),
    )


class OnlyTheHopByHopHeaderIsPunted(Case):
    families = (V6,)
    steps = (
        DEFAULT,
        Send(Packet(protocol=0), Reason.IP_OPTIONS),
        Send(Packet(protocol=0, claimed_length=40), Reason.IP_OPTIONS),
        *(Send(Packet(protocol=header), "eth2") for header in (43, 44, 50, 51, 59, 60)),
    )


class Ipv4FragmentsAreForwarded(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        *(Send(Packet(fragment=bits), "eth2") for bits in (MORE_FRAGMENTS, 1, 0x1FFF, 0x8000)),
        Send(Packet(fragment=10, length=21), "eth2"),
    )


class PaddingIsTrimmedUnlessThePacketIsPunted(Case):
    steps = (
        DEFAULT,
        *(Send(Packet(length=48, padding=padding), "eth2") for padding in (1, 4, 18, 1400)),
        Send(Packet(length=1500, padding=4), "eth2"),
        Send(Packet(length=48, padding=18, ttl=1), Reason.TTL_EXPIRED),
    )


class SmallestIpv4PacketsAreForwarded(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        Send(Packet(length=20, protocol=253), "eth2"),
        Send(Packet(length=20, protocol=253, padding=26), "eth2"),
        Send(Packet(length=24), "eth2"),
    )


class SmallestIpv6PacketsAreForwarded(Case):
    families = (V6,)
    steps = (
        DEFAULT,
        Send(Packet(length=40, protocol=59), "eth2"),
        Send(Packet(length=40, protocol=59, padding=6), "eth2"),
        Send(Packet(length=44), "eth2"),
    )


class TruncatedPacketsArePunted(Case):
    steps = (
        DEFAULT,
        *(Send(Packet(cut_to=size), Reason.MALFORMED) for size in (*range(4, 46), 99)),
        Send(Packet(claimed_length=101), Reason.MALFORMED),
        Send(Packet(claimed_length=65535), Reason.MALFORMED),
        Send(Packet(cut_to=99, checksum_error=1), Reason.MALFORMED),
    )


class FramesWithHardlyAnIpHeaderArePunted(Case):
    steps = (DEFAULT, *(Send(Packet(cut_to=size), Reason.MALFORMED) for size in range(1, 4)))


class MalformedIpv4HeadersArePunted(Case):
    families = (V4,)
    steps = (
        DEFAULT,
        *(Send(Packet(version=version), Reason.MALFORMED) for version in (0, 5, 6)),
        *(Send(Packet(header_words=words), Reason.MALFORMED) for words in (0, 4)),
        *(Send(Packet(claimed_length=n, protocol=ICMP), Reason.MALFORMED) for n in (0, 19)),
        # The ports would be read from the padding.
        *(Send(Packet(length=23, padding=23, protocol=p), Reason.MALFORMED) for p in (TCP, UDP)),
    )


class MalformedIpv6HeadersArePunted(Case):
    families = (V6,)
    steps = (
        DEFAULT,
        *(Send(Packet(version=version), Reason.MALFORMED) for version in (0, 4, 7)),
        *(Send(Packet(length=43, padding=3, protocol=p), Reason.MALFORMED) for p in (TCP, UDP)),
    )


class OtherProtocolsArePunted(Case):
    steps = (
        DEFAULT,
        Send(Packet(ether_type=0x0806, mac=b"\xff" * 6), Reason.NOT_IP),
        *(Send(Packet(ether_type=kind), Reason.NOT_IP) for kind in (100, 0x0806, 0x8847, 0x88CC)),
    )


class FramesForAnotherMacArePunted(Case):
    steps = (
        DEFAULT,
        Send(Packet(mac=mac("eth2")), Reason.NOT_ROUTED),
        Send(Packet(mac=b"\xff" * 6), Reason.NOT_ROUTED),
        Send(Packet(mac=b"\x06" + mac("eth1")[1:]), Reason.NOT_ROUTED),
        Send(Packet(mac=mac("eth1")[:5] + b"\x01"), Reason.NOT_ROUTED),
        Send(Packet(mac=mac("eth1"), on="eth4"), Reason.NOT_ROUTED),
        set_link("eth1", mac=mac("eth1", 7)),
        Send(Packet(), Reason.NOT_ROUTED),
        Send(Packet(mac=mac("eth1", 7)), "eth2"),
    )


class FramesFromLinuxReachTheWireUntouched(Case):
    steps = (
        DEFAULT,
        *(FromLinux(Packet(on=f"eth{port}")) for port in PORTS),
        FromLinux(Packet(on="eth3.100", ttl=1)),
        FromLinux(Packet(ether_type=0x0806, mac=b"\xff" * 6, length=28, claimed_length=40)),
        FromLinux(Packet(length=48, padding=18, checksum_error=1)),
        FromLinux(Packet(length=9000)),
    )
