"""Says why a packet need not be offloaded, given the kinds of link that it came and left by.

Nothing is asked of the controller. Its kernel tells each port's offloads, and in which mode it runs
XDP there.
"""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from differential.outcome import Outcome
from differential.plan import far_end
from differential.probe import PROTOCOLS, Probe
from differential.script import Setup
from differential.side import Side

_NATIVE = 1
# The longest frame that is sure to fit in a page, beside XDP's headroom and an skb's tail.
_ONE_PAGE = 3500
# virtio-net sizes its buffers by the frames that it has seen, and never below this.
_VIRTIO_BUFFER = 1518


class LinkOracle:
    def __init__(self, mirrored: Side, setup: Setup) -> None:
        self._side, self._setup = mirrored, setup

    def is_native(self, link: str) -> bool:
        return link in self._native

    def why_punt(self, outcome: Outcome) -> str | None:
        return next(self._reasons(outcome), None)

    def _reasons(self, outcome: Outcome) -> Iterator[str]:
        probe = outcome.probe
        link = probe.interface.link
        kind = self._setup.cable(link).kind
        if probe.mss:
            yield "merged segments"
        if kind == "tap" or self._far_offloads(link, "tx-checksumming"):
            yield from _unfinished_reasons(probe)
        for frame in outcome.passed_on:
            yield from self._redirect_reasons(link, frame.link, len(probe.frame(0)))

    def _redirect_reasons(self, way_in: str, way_out: str, size: int) -> Iterator[str]:
        native, out = self.is_native(way_in), self._setup.cable(way_out)
        if native and out.is_nic and not self.is_native(way_out):
            yield "from native mode to a NIC that is not in it"
        kind = self._setup.cable(way_in).kind
        if size <= (_VIRTIO_BUFFER if native and kind == "virtio-net" else _ONE_PAGE):
            return
        if native and (_release() < (6, 3) or out.kind == "tap"):
            yield "several buffers, which native mode cannot send there"
        # A tap gives long frames to generic XDP in either mode.
        if (not native or kind == "tap") and not self._has(way_out, "tx-scatter-gather"):
            yield "several buffers, for a link without scatter-gather"

    def _far_offloads(self, link: str, feature: str) -> bool:
        """Of veths only. A NIC finishes a frame before it is on the cable."""
        return self._setup.cable(link).kind == "veth" and self._has(far_end(link), feature)

    def _has(self, link: str, feature: str) -> bool:
        return f"{feature}: on" in self._side.offloads(link)

    @cached_property
    def _native(self) -> set[str]:
        links = self._side.shell.query("link show")
        return {link["ifname"] for link in links if link.get("xdp", {}).get("mode") == _NATIVE}


def _unfinished_reasons(probe: Probe) -> Iterator[str]:
    """For a sender that may leave work undone. XDP can tell only by checking the checksum."""
    if probe.offload:
        yield "an unfinished checksum"
    if probe.segs or probe.inner or probe.extra or probe.proto not in PROTOCOLS:
        yield "perhaps unfinished, and not plain TCP, UDP or ICMP"
    if len(probe.frame(0)) > _ONE_PAGE:
        yield "perhaps unfinished, and in several buffers"


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
