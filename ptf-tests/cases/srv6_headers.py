"""Sends SRHs that are cut short, contradict themselves or hold TLVs, and ones that Scapy built."""

from dataclasses import replace

from scapy.layers.inet import UDP
from scapy.layers.inet6 import (
    ICMPv6EchoRequest,
    IPv6,
    IPv6ExtHdrSegmentRouting,
    IPv6ExtHdrSegmentRoutingTLVPad1,
    IPv6ExtHdrSegmentRoutingTLVPadN,
)
from scapy.layers.l2 import Ether
from scapy.packet import Raw

from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import route
from harness.names import V6
from harness.packets import ETHERNET, Captured, Packet, Srh
from harness.rewrites import Advanced, Becomes
from harness.srv6 import FABRIC, SID, path, seg6, sid
from harness.steps import Send, out

DECAPSULATING, SHIFTING, TRANSIT, STEERED = "fc00:1::d", "fcbb:bb00:1:2::", "fc00:3::1", "fc00:4::1"
EVERYWHERE = SID, DECAPSULATING, SHIFTING, TRANSIT, STEERED
STATE = (
    *FABRIC,
    route("::/0", "eth4"),
    route(STEERED, seg6(path(1))),
    sid(SID, "End", psp=True),
    sid(DECAPSULATING, "End.DT6", table=254),
    sid("fcbb:bb00:1::/48", "End", csid=(32, 16)),
)
PADDING_TLV = bytes([4, 6]) + bytes(6)
HMAC_TLV = bytes([5, 38]) + bytes(38)
VISITED = "fd00:5::1", "fd00:6::f1:0", "fd00:7::2"


def bare(to, srh, **fields):
    return Packet(to, srh=srh, protocol=59, length=40, **fields)


def truncated():
    """The payload ends inside the SRH, with nothing after it or with the rest as padding."""
    for count in (1, 2, 8, 9):
        whole = bare(SID, Srh(path(count), 1))
        for size in range(43, 48 + 16 * count):
            each = replace(whole, to=EVERYWHERE[size % len(EVERYWHERE)])
            yield replace(each, claimed_length=size, cut_to=size)
            yield replace(each, claimed_length=size)
            if count == 2:
                yield replace(each, cut_to=size)
    for size in range(40, 43):
        yield bare(SID, Srh(path(1), 1), claimed_length=size)
        yield bare(SID, Srh(path(1), 1), claimed_length=size, cut_to=size)


def inconsistent():
    for count in range(1, 10):
        srh = Srh(path(count), 1)
        yield from (replace(srh, left=left) for left in (count + 1, 255))
        yield from (replace(srh, last_entry=last) for last in (count, 127, 255))
        yield from (replace(srh, claimed_words=n) for n in (0, 2 * count - 1, 255))
        yield replace(srh, left=0, last_entry=count)
        yield replace(srh, left=count + 1, tlvs=PADDING_TLV)


class TruncatedSrhIsNeverForwarded(Case):
    families = (V6,)
    steps = (*STATE, *(Send(each, Reason.MALFORMED) for each in truncated()))


class InconsistentSrhIsNeverForwarded(Case):
    families = (V6,)
    steps = (
        *STATE,
        *(
            Send(Packet(to, srh=srh, inner=Packet()), Reason.MALFORMED)
            for srh in inconsistent()
            for to in EVERYWHERE
        ),
    )


class SidPuntsAnSrhThatTransitForwards(Case):
    families = (V6,)
    steps = (
        *STATE,
        *(
            Send(Packet(to, srh=replace(srh, left=left), inner=Packet()), expected)
            for srh in (
                Srh(path(2), 0, tlvs=PADDING_TLV),
                Srh(path(2), 0, tlvs=PADDING_TLV * 2),
                Srh(path(2), 0, flags=0x08, tlvs=HMAC_TLV),
                Srh(path(9), 0),
                Srh(path(40), 0),
                *(Srh(path(2), 0, type=other) for other in (0, 2, 3, 5)),
            )
            for to, left, expected in (
                (SID, 1, Reason.ENCAPSULATION),
                (SID, 2, Reason.ENCAPSULATION),
                (DECAPSULATING, 0, Reason.ENCAPSULATION),
                (TRANSIT, 1, "eth3"),
            )
        ),
        *(Send(Packet(SID, protocol=header), Reason.ENCAPSULATION) for header in (44, 51, 60)),
        *(Send(bare(TRANSIT, Srh(path(n), n)), "eth3") for n in range(1, 10)),
        Send(bare(SID, Srh(path(2), 2)), out("eth2", Advanced())),
    )


def _by_scapy(payload, left, *, hop_limit=64, tlvs=(), **fields):
    """Scapy's SRH shares no code with the harness's, and so no misreading of RFC 8754."""
    listed = list(reversed(VISITED))
    outer = IPv6(src="2001:db8:a::1", dst=listed[left], tc=0x78, fl=0x9ABCD, hlim=hop_limit)
    srh = IPv6ExtHdrSegmentRouting(addresses=listed, segleft=left, tlv_objects=list(tlvs), **fields)
    return bytes(outer / srh / payload)


def built_by_scapy():
    """Each packet in transit first, and then with its destination as a SID."""
    ping = ICMPv6EchoRequest(id=1, seq=2, data=bytes(range(56)))
    inner = IPv6(src="2001:db8:b::1", dst="2001:db8:c::1", fl=0x889AD) / ping
    datagram = UDP(sport=40000, dport=5001) / bytes(range(256)) / bytes(768)
    frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / inner
    pads = IPv6ExtHdrSegmentRoutingTLVPad1(), IPv6ExtHdrSegmentRoutingTLVPadN(padding=bytes(5))

    yield from (*FABRIC, route("::/0", "eth4"))
    for left in (2, 1):
        before = [Captured(_by_scapy(each, left)) for each in (ping, inner, datagram)]
        after = [_by_scapy(each, left - 1, hop_limit=63) for each in (ping, inner, datagram)]
        yield route(VISITED[2 - left], "eth3")
        yield from (Send(each, "eth3") for each in before)
        yield sid(VISITED[2 - left], "End")
        for packet, ip in zip(before, after, strict=True):
            yield Send(packet, out("eth4", Becomes(ip)))
    last = [
        Captured(_by_scapy(frame, 0, nh=ETHERNET)),
        Captured(_by_scapy(b"", 0, tlvs=[Raw(HMAC_TLV)])),
        Captured(_by_scapy(b"", 0, tlvs=pads)),
        # The HMAC claims more bytes than the SRH has.
        Captured(_by_scapy(b"", 0, tlvs=[Raw(HMAC_TLV[:24])])),
    ]
    yield route(VISITED[2], "eth3")
    yield from (Send(each, "eth3") for each in last)
    for behaviour in (sid(VISITED[2], "End"), sid(VISITED[2], "End.DT6", table=254)):
        yield behaviour
        yield from (Send(each, Reason.ENCAPSULATION) for each in last)


class PacketsBuiltByAnotherStack(Case):
    families = (V6,)
    steps = tuple(built_by_scapy())
