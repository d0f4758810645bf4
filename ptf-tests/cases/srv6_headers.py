"""Sends SRHs that are cut short, contradict themselves or hold TLVs, and captured ones."""

import os
from dataclasses import replace
from pathlib import Path

from scapy.utils import RawPcapReader

from fibmirror.kernel.prefix import show_address
from fibmirror.pipeline.reasons import Reason
from harness.case import Case
from harness.kernel import route
from harness.names import V6
from harness.packets import Captured, Packet, Srh
from harness.rewrites import Advanced, Becomes, forwarded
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
DATA = Path(os.environ.get("FIBMIRROR_DATA") or Path(__file__).parents[3] / "shared" / "data")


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


def _captured(name):
    with RawPcapReader(str(DATA / "pcap" / f"{name}.pcap")) as reader:
        return next(iter(reader))[0][14:]


def _at_an_end(ip, expected):
    """In transit first, and then with its destination as a SID."""
    to = show_address(ip[24:40])
    yield route(to, "eth3")
    yield Send(Captured(ip), "eth3")
    yield sid(to, "End")
    yield Send(Captured(ip), expected)


def _advanced(ip):
    left = ip[43] - 1
    segment = ip[48 + 16 * left :][:16]
    moved = Captured(ip[:24] + segment + ip[40:43] + bytes([left]) + ip[44:])
    return out("eth4", Becomes(forwarded(moved, V6)))


def captures():
    yield from (*FABRIC, route("::/0", "eth4"))
    # The earlier of the two has more segments left, whatever its file is called.
    after, before = sorted(map(_captured, ("end-before", "end-after")), key=lambda ip: ip[43])
    yield from _at_an_end(before, out("eth4", Becomes(after)))
    for ip in map(_captured, ("ipv6-srh-ext-header", "ipv6-srh-insert-cksum")):
        yield from _at_an_end(ip, _advanced(ip))
    for name in ("ipproto-ether", "tlv-hmac", "tlv-pad1-padn-5"):
        ip = _captured(f"ipv6-srh-{name}")
        yield from _at_an_end(ip, Reason.ENCAPSULATION)
        yield sid(show_address(ip[24:40]), "End.DT6", table=254)
        yield Send(Captured(ip), Reason.ENCAPSULATION)


class PacketsCapturedFromOtherStacks(Case):
    families = (V6,)

    def setUp(self):
        if not (DATA / "pcap").is_dir():
            self.skipTest("FIBMIRROR_DATA names no folder with pcap/ in it")
        super().setUp()
        self.steps = tuple(captures())
