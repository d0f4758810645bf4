"""Checks the namespace's sysctls and filters, and its ports' offloads."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing

from fibmirror.doctor.finding import ERROR, NOTE, OK, WARNING, Finding
from fibmirror.kernel.values import LOOPBACK, Family, Link
from fibmirror.netlink import links, neighbours, sysctls
from fibmirror.netlink.filters import Filters
from fibmirror.netlink.framing import Netlink
from fibmirror.translate import bypass


def _set(name: str, value: int) -> str:
    return shlex.join(("sysctl", "-w", f"net/{name}={value}"))


def every_link(channel: Netlink) -> dict[int, Link]:
    return {link.index: link for link in map(links.decode_link, links.dump(channel))}


def check(channel: Netlink, target: str, names: Sequence[str]) -> list[Finding]:
    every = every_link(channel)
    ports = [link for link in every.values() if link.name in names]
    return [
        *(list(_forwarding(ports)) or [Finding(OK, "forwarding is on")]),
        *(list(_sysctls(target, ports, every)) or [Finding(OK, "no sysctl prevents offload")]),
        *_neighbour_limits(channel),
        *_links(ports),
    ]


def _forwarding(ports: list[Link]) -> Iterator[Finding]:
    off = [port.name for port in ports if not sysctls.read(f"ipv4/conf/{port.name}/forwarding")]
    ipv4 = len(off) < len(ports) if ports else sysctls.read("ipv4/ip_forward")
    ipv6 = sysctls.read("ipv6/conf/all/forwarding")
    level = WARNING if ipv4 or ipv6 else ERROR
    if not ipv4:
        yield Finding(level, "IPv4 forwarding is off", _set("ipv4/conf/all/forwarding", 1))
    for name in off if ipv4 else ():
        remedy = _set(f"ipv4/conf/{name}/forwarding", 1)
        yield Finding(WARNING, f"IPv4 forwarding is off on {name}", remedy)
    if not ipv6:
        yield Finding(level, "IPv6 forwarding is off", _set("ipv6/conf/all/forwarding", 1))


def _sysctls(target: str, ports: list[Link], every: dict[int, Link]) -> Iterator[Finding]:
    for family in Family:
        found, folder = sysctls.settings(family), family.name.lower()
        if found.unsupported:
            finding = f"{family.label} is punted while {found.unsupported} is on"
            yield Finding(WARNING, finding, f"sysctl -w {found.unsupported}=0")
        if found.hash_policy > 1:
            finding = f"{family.label} multipath is punted under hash policy {found.hash_policy}"
            yield Finding(WARNING, finding, _set(f"{folder}/fib_multipath_hash_policy", 1))
    for name in () if target == "xdp" else ("all", *(port.name for port in ports)):
        if sysctls.read(setting := f"ipv4/conf/{name}/rp_filter"):
            finding = f"a P4 target punts IPv4 while rp_filter is on for {name}"
            yield Finding(WARNING, finding, _set(setting, 0))
    if not any(link.vrf_table for link in every.values()):
        return
    if not every[LOOPBACK].up:
        finding = "lo is down, so no VRF has an IPv6 unreachable route and tenants are not closed"
        yield Finding(ERROR, finding, "ip link set lo up, and `fibmirror apply` again")
    if sysctls.read("vrf/strict_mode") and sysctls.read("ipv6/seg6_flowlabel") != 1:
        finding = "each SRv6 tunnel takes one path through the fabric, and one receive queue"
        yield Finding(NOTE, finding, _set("ipv6/seg6_flowlabel", 1))


def _neighbour_limits(channel: Netlink) -> Iterator[Finding]:
    """Only the first namespace shows the limit."""
    for family in Family:
        name = f"{family.name.lower()}/neigh/default/gc_thresh3"
        request = neighbours.NDMSG.pack(family, 0, 0, 0, 0)
        count, most = len(channel.dump(neighbours.GET_NEIGHBOUR, request)), sysctls.read(name)
        if 0 < most < 2 * count:
            finding = f"the kernel holds {count} {family.label} neighbours, of at most {most}"
            yield Finding(WARNING, finding, _set(name, 8 * most))


def _links(ports: list[Link]) -> Iterator[Finding]:
    for port in ports:
        if not port.up:
            yield Finding(
                WARNING, f"port {port.name} is down", f"ip link set {shlex.quote(port.name)} up"
            )
        elif not port.carrier:
            yield Finding(WARNING, f"port {port.name} has no carrier", "check its far end")
        else:
            yield Finding(OK, f"port {port.name} is up")


def filters(channel: Netlink, bypass_netfilter: bool, mirrored: bool) -> Iterator[Finding]:
    with closing(Filters(without_nftables=mirrored)) as sources:
        found = sources.scan(every_link(channel))
    warnings = {bypass.warning(x, key[0], bypass_netfilter) for key in found for x in found[key]}
    for warning in sorted(warnings):
        yield Finding.of(WARNING, warning)
    if not found:
        yield Finding(OK, "no filter, IPsec policy, shaper or IPVS service prevents offload")
