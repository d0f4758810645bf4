"""Reads from the kernel the whole state, or the parts that events only point at."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue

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


class RouteDump:
    """Has the kernel dump the routes on another core, and then their cached exceptions."""

    def __init__(self, datagram_size: int) -> None:
        self._parts: SimpleQueue[list[bytes]] = SimpleQueue()
        thread = ThreadPoolExecutor(1, "dump")
        self._outcome = thread.submit(self._receive, datagram_size)
        thread.shutdown(wait=False)

    def _receive(self, size: int) -> set[Hint]:
        try:
            for family in Family:
                with Netlink() as unused:
                    unused.widen(size)
                    request = routes.dump_request(family)
                    for part in unused.dump_in_parts(routes.GET_ROUTE, request, size):
                        self._parts.put(part)
            return exceptions.dump()
        finally:
            self._parts.put([])

    @property
    def must_wait(self) -> bool:
        return self._parts.empty()

    def take(self) -> list[bytes]:
        """Waits for the next datagrams. There are none at the end, or after a failure."""
        return self._parts.get()

    def exceptions(self) -> set[Hint]:
        """For the end. Raises OSError if the dump failed."""
        return self._outcome.result()


@dataclass
class Dump:
    reader: Reader
    resolving: list[tuple[int, bytes]]  # neighbours in a state that the kernel does not announce
    routes: RouteDump


def everything(channel: Netlink, datagram_size: int) -> Dump:
    """Dumps the namespace into a new state. It shares nothing, so it may run in a thread."""
    dump = begin(channel, datagram_size)
    while datagrams := dump.routes.take():
        for data in datagrams:
            dump.reader.apply(data, dumped=True)
    for _ in finish(channel, dump):
        pass
    dump.reader.state.routes.consume_changes()
    dump.reader.state.resync_reason = ""
    return dump


def begin(channel: Netlink, datagram_size: int) -> Dump:
    """Reads all but the routes, whose datagrams the caller must apply before `finish`."""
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
    reader.stale_rules = reader.stale_vlans = True
    stale(channel, reader)
    return Dump(reader, resolving, RouteDump(datagram_size))


def finish(channel: Netlink, dump: Dump) -> Iterator[None]:
    """Works out what the routes' messages do not say, in short steps."""
    reader, state = dump.reader, dump.reader.state
    dump.routes.exceptions()
    # The kernel announces that a link is down before it has flushed the link's routes.
    state.flush_dead_routes(Family.IPV4, {x.index for x in state.links.values() if not x.up})
    while state.routes.has_postponed:
        state.routes.catch_up_some()
        yield
    reader.contested = set()
    for key, prefix in list(siblings.likeliest(state)):
        siblings.learn(channel, reader, key, prefix)
        yield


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
