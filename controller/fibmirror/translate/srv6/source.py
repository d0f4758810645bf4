"""Chooses a tunnel's outer source address: `ip sr tunsrc`, or else Linux's choice by RFC 6724."""

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Address, Family, Link, TunnelSettings
from fibmirror.translate import screens
from fibmirror.translate.graph import Build

# Site-local addresses have a narrower scope, and ORCHIDs a rule of their own.
_ODD = prefix.parse("fec0::/10"), prefix.parse("2001:10::/28")


def choose(build: Build, settings: TunnelSettings, link: int, destination: bytes) -> bytes | None:
    """`link` is the route's own `dev`, wherever the packet will leave."""
    source = settings.source or _select(build, settings, link, destination)
    if source is None:
        device = build.read(build.state.links, link)
        build.warnings.add(
            f"SRv6 routes on {device.name if device else link} are punted, because the source "
            "that Linux picks for them cannot be foreseen; run `ip sr tunsrc set ADDRESS`"
        )
    return None if source is None or screens.is_screened(prefix.host(source)) else source


def _select(build: Build, settings: TunnelSettings, index: int, destination: bytes) -> bytes | None:
    def label(link: int, address: bytes) -> int:
        fitting = (each for each in settings.labels if each.link in (0, link))
        host = prefix.host(address)
        return next((each.label for each in fitting if prefix.covers(each.prefix, host)), -1)

    def score(link: int, address: Address) -> tuple[bool, bool, bool, int]:
        difference = int.from_bytes(address.local, "big") ^ int.from_bytes(destination, "big")
        same_label = label(link, address.local) == label(index, destination)
        common = min(128 - difference.bit_length(), address.length)
        return not address.deprecated, link == index, same_label, common

    candidates = _global_addresses(build, [index])
    if all(address.deprecated for _, address in candidates):
        candidates = _global_addresses(build, [*_other_lenders(build, index), index])
    hosts = [prefix.host(each) for each in (destination, *(a.local for _, a in candidates))]
    odd = any(prefix.covers(each, host) for each in _ODD for host in hosts)
    if not candidates or odd or any(address.unusual for _, address in candidates):
        return None
    best = max(score(*each) for each in candidates)
    # A tie goes by the order of the kernel's lists.
    winners = {address.local for link, address in candidates if score(link, address) == best}
    return winners.pop() if len(winners) == 1 else None


def _other_lenders(build: Build, index: int) -> list[int]:
    """The links whose addresses every kernel considers. Newer ones go on to the rest of a VRF."""
    link = build.read(build.state.links, index)
    settings = build.read(build.state.link_settings, (index, Family.IPV6))
    if link is None or settings is None or settings.own_sources_only:
        return []
    if _in_vrf(link):
        return [link.master] if link.master_kind == "vrf" else []
    addressed = build.read(build.derived.addressed_links, Family.IPV6) or ()
    links = (build.read(build.state.links, each) for each in addressed)
    return [each.index for each in links if each and not _in_vrf(each)]


def _in_vrf(link: Link) -> bool:
    return bool(link.vrf_table) or link.master_kind == "vrf"


def _global_addresses(build: Build, links: list[int]) -> list[tuple[int, Address]]:
    return [
        (link, address)
        for link in links
        for address in build.read(build.state.addresses, (link, Family.IPV6)) or ()
        if not screens.is_screened(prefix.host(address.local))
        and (address.unusual or not address.tentative)
    ]
