"""Why a packet need not be offloaded, given the kinds of link that it came and left by.

These are limits of Linux and its drivers. The one thing that is asked of the router under test is
the mode in which its kernel runs XDP on each port.
"""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from differential.outcome import Outcome
from differential.plan import LINKS, far_end
from differential.script import Setup
from differential.side import Side

_NATIVE = 1
# The longest frame that is sure to fit in a page, beside XDP's headroom and an skb's tail.
_ONE_BUFFER = 3500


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
        if probe.offload and (kind == "tap" or self._far_offloads(link, "tx-checksumming")):
            yield "an unfinished checksum"
        if self._far_offloads(link, "tx-vlan-offload"):
            yield "a veth's peer may keep tags beside the frame"
        if not self.is_native(link):
            return
        for frame in outcome.passed_on:
            if self._setup.cable(frame.link).kind == "e1000e":
                yield "from native mode to a driver that has no XDP"
            if len(probe.frame(0)) > _ONE_BUFFER and _release() < (6, 3):
                yield "a frame in several buffers, which native mode cannot redirect before 6.3"

    def _far_offloads(self, link: str, feature: str) -> bool:
        return f"{feature}: on" in self._far_features.get(link, "")

    @cached_property
    def _far_features(self) -> dict[str, str]:
        """Of veths only. A NIC finishes a frame before it is on the cable."""
        if not self._side.has_run("ethtool"):
            return {}
        veths = [link for link in LINKS if self._setup.cable(link).kind == "veth"]
        return {link: self._side.run(f"wire ethtool -k {far_end(link)}").text for link in veths}

    @cached_property
    def _native(self) -> set[str]:
        links = self._side.shell.query("link show")
        return {link["ifname"] for link in links if link.get("xdp", {}).get("mode") == _NATIVE}


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
