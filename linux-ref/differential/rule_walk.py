"""Lists the tables that Linux's rules could search for a packet, from the output of `ip rule`."""

import ipaddress
from collections.abc import Iterator
from typing import Any

from differential.probe import Probe

Listed = dict[str, Any]

MAIN, LOCAL = 254, 255
_IPV4_TOS_BITS, _DSCP_BITS = 0x1C, 0xFC
_KERNEL_ONLY = ("fwmark", "uid_start", "oif", "tun_id")
_TRANSPORT = ("ipproto", "sport", "sport_start", "dport", "dport_start")


class CannotEvaluate(Exception):
    """A rule that could match has a selector that a data plane need not understand."""


def tables(rules: list[Listed], probe: Probe, vrf: tuple[str, int] | None) -> Iterator[Listed]:
    """The matching rules that name a table, in order, up to the first that rejects the packet."""
    skip_to = 0
    for rule in rules:
        if rule["priority"] < skip_to or not _matches(rule, probe, vrf):
            continue
        if "goto" in rule:
            skip_to = 0 if "unresolved" in rule else rule["goto"]
        elif "action" in rule:
            return
        elif "l3mdev" in rule and vrf:
            yield {**rule, "table": vrf[1]}
        elif "table" in rule:
            yield {**rule, "table": int(rule["table"])}


def _has_plain_transport(probe: Probe) -> bool:
    """Of other packets, what counts as protocol and ports is up to Linux's flow dissector."""
    between = probe.fragment or probe.extra or probe.segs or probe.inner
    return probe.proto in ("tcp", "udp", "icmp") and not between


def covers(prefix: str, address: str) -> bool:
    if prefix in ("all", "default"):
        return True
    return ipaddress.ip_address(address) in ipaddress.ip_network(prefix, strict=False)


def _matches(rule: Listed, probe: Probe, vrf: tuple[str, int] | None) -> bool:
    verdicts = list(_selectors(rule, probe, vrf))
    if False in verdicts:
        return "not" in rule
    if None in verdicts:
        raise CannotEvaluate(f"rule {rule['priority']}")
    return "not" not in rule


def _selectors(rule: Listed, probe: Probe, vrf: tuple[str, int] | None) -> Iterator[bool | None]:
    for key, address in (("src", probe.sender), ("dst", probe.to)):
        if key in rule:
            length = rule.get(f"{key}len")
            yield covers(rule[key] if length is None else f"{rule[key]}/{length}", address)
    if "iif" in rule:
        # Whether a VRF's traffic matches by its name or its member's varies by kernel and family.
        unsure = vrf is not None and rule["iif"] in (vrf[0], probe.into)
        yield None if unsure else rule["iif"] == probe.into
    if "l3mdev" in rule:
        yield vrf is not None
    if "tos" in rule:
        bits = _IPV4_TOS_BITS if probe.family == 4 else _DSCP_BITS
        yield int(rule["tos"], 16) == probe.tos & bits
    if any(key in rule for key in _KERNEL_ONLY):
        yield None
    if any(key in rule for key in _TRANSPORT):
        yield _transport_matches(rule, probe) if _has_plain_transport(probe) else None


def _transport_matches(rule: Listed, probe: Probe) -> bool:
    if "ipproto" in rule and int(rule["ipproto"].removeprefix("ipproto-")) != probe.protocol:
        return False
    for key, port in (("sport", probe.sport), ("dport", probe.dport)):
        low, high = (rule.get(key) or rule.get(f"{key}_{edge}", 0) for edge in ("start", "end"))
        if low and (probe.proto == "icmp" or not low <= port <= high):
            return False
    return True
