"""Reads from the kernel the whole state, or the parts that events only point at."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    Family,
    Reachability,
    Rule,
)
from fibmirror.netlink import (
    bridges,
    exceptions,
    hash_probe,
    links,
    neighbours,
    nexthops,
    routes,
    rules,
    siblings,
    sysctls,
    tunnels,
)
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.icmp import Hint
from fibmirror.netlink.reader import Reader

# Past this many links, one dump is cheaper than a request for each.
_FEW_LINKS = 32
_BUILT_IN_RULES = Rule(0, table=LOCAL_TABLE), Rule(32766, table=MAIN_TABLE)


@dataclass
class Dump:
    reader: Reader
    resolving: list[tuple[int, bytes]]  # neighbours in a state that the kernel does not announce
    exceptions: set[Hint]


def everything(channel: Netlink, datagram_size: int) -> Dump:
    """Dumps the namespace into a new state. It shares nothing, so it may run in a thread."""
    reader = Reader(KernelState())
    state = reader.state
    settings(state)
    for body in links.dump(channel):
        state.set_link(links.decode_link(body))
        _take_link_settings(state, body)
    for body in channel.dump(links.GET_ADDRESS, links.IFADDR.pack(0, 0, 0, 0, 0)):
        if address := links.decode_address(body):
            state.add_address(*address)
    for body in channel.dump(nexthops.GET_NEXTHOP, nexthops.NHMSG.pack(0, 0, 0, 0)):
        reader.other(nexthops.NEW_NEXTHOP, body)
    resolving = []
    for body in channel.dump(neighbours.GET_NEIGHBOUR, neighbours.NDMSG.pack(0, 0, 0, 0, 0)):
        if not (entry := neighbours.decode(body)):
            reader.other(neighbours.NEW_NEIGHBOUR, body)
        elif entry[1].reachability is Reachability.RESOLVING:
            resolving.append(entry[0])
        else:
            state.neighbours[entry[0]] = entry[1]  # no one reads this state's record of changes
    for body in bridges.dump_fdb(channel) if state.bridge_settings else ():
        reader.other(neighbours.NEW_NEIGHBOUR, body)
    # The kernel makes the next dump on another core while this one is decoded.
    with ThreadPoolExecutor(1, "dump") as ahead:
        dumps = [ahead.submit(_dump_routes, family, datagram_size) for family in Family]
        hints = ahead.submit(exceptions.dump)
        for datagrams in map(Future.result, dumps):
            datagrams.reverse()
            while datagrams:
                reader.apply(datagrams.pop(), dumped=True)
    # The kernel announces that a link is down before it has flushed the link's routes.
    state.flush_dead_routes(Family.IPV4, {x.index for x in state.links.values() if not x.up})
    reader.stale_rules = reader.stale_vlans = True
    reader.contested = set()
    stale(channel, reader)
    for key, prefix in list(siblings.likeliest(state)):
        siblings.learn(channel, reader, key, prefix)
    state.routes.consume_changes()
    state.resync_reason = ""
    return Dump(reader, resolving, hints.result())


def _dump_routes(family: Family, datagram_size: int) -> list[bytes]:
    with Netlink() as unused:
        unused.widen(datagram_size)
        return unused.dump_raw(routes.GET_ROUTE, routes.dump_request(family), datagram_size)


def settings(state: KernelState) -> None:
    for family in Family:
        new = sysctls.settings(family)
        if new.hash_seed:
            new = replace(new, unknown_hash=hash_probe.obstacle(family, new.hash_policy))
        if state.dead_hops and new != state.settings.get(family):
            state.resync_reason = "a setting that can revive dead hops may have changed"
        state.settings.put(family, new)
    state.tunnel_settings.put(Family.IPV6, tunnels.settings())


def stale(channel: Netlink, reader: Reader) -> bool:
    """Fetches what the reader marked as stale. False if there was nothing."""
    state = reader.state
    wanted = reader.stale_links & state.links.keys()
    groups = [
        n for n in reader.stale_buckets if n in state.nexthops and state.nexthops[n].resilient
    ]
    busy = bool(wanted or groups or reader.stale_rules or reader.stale_settings)
    if reader.stale_settings:
        settings(state)
    if reader.stale_settings or len(wanted) > _FEW_LINKS:
        bodies = links.dump(channel)
    else:
        bodies = [body for index in wanted if (body := links.get(channel, index))]
    before = _filtering_bridges(state)
    for body in bodies:
        _take_link_settings(state, body)
    filtering = _filtering_bridges(state)
    if reader.stale_vlans or reader.stale_settings or filtering != before:
        state.bridge_vlans.become(bridges.dump_vlans(channel) if filtering else {})
    for group in groups:
        state.set_buckets(group, nexthops.buckets(channel, group))
    if reader.stale_rules:
        for family in Family:
            found = rules.dump(channel, family)
            state.rules.put(family, _BUILT_IN_RULES if found is None else found)
    reader.stale_links.clear()
    reader.stale_buckets.clear()
    reader.stale_rules = reader.stale_settings = reader.stale_vlans = False
    return busy


def _filtering_bridges(state: KernelState) -> set[int]:
    return {index for index, each in state.bridge_settings.items() if each.filters_vlans}


def _take_link_settings(state: KernelState, body: bytes) -> None:
    """Takes only the settings. The link itself must change in the order of its events."""
    link = state.links.get(links.IFINFO.unpack_from(body)[2])
    if link is None:
        return
    bridged = link.kind == "bridge" or link.bridge
    as_bridge, as_member = bridges.decode_settings(body) if bridged else (None, None)
    state.bridge_settings.put(link.index, as_bridge)
    state.member_settings.put(link.index, as_member)
    found = links.decode_settings(body)
    ipv6 = found.get(Family.IPV6)
    if ipv6 and not state.settings[Family.IPV6].forwarding:
        forced = sysctls.read(f"ipv6/conf/{link.name}/force_forwarding")
        found[Family.IPV6] = replace(ipv6, forwarding=bool(forced))
    for family in Family:
        state.set_link_settings(link.index, family, found.get(family))
