"""Reads from the kernel the whole state, or the parts that events only point at."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    Family,
    FamilySettings,
    Reachability,
    Rule,
)
from fibmirror.netlink import (
    asking,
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
from fibmirror.netlink.asking import Requests, ask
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
    asking.at_once(settings(state), channel)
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
    asking.at_once(stale(reader), channel)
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


def settings(state: KernelState) -> Requests[None]:
    found, of_tunnels = yield from ask(lambda _: (_family_settings(), tunnels.settings()))
    for family, new in found.items():
        if state.dead_hops and new != state.settings.get(family):
            state.resync_reason = "a setting that can revive dead hops may have changed"
        state.settings.put(family, new)
    state.tunnel_settings.put(Family.IPV6, of_tunnels)


def _family_settings() -> dict[Family, FamilySettings]:
    found = {family: sysctls.settings(family) for family in Family}
    for family, new in found.items():
        if new.hash_seed:
            found[family] = replace(new, unknown_hash=hash_probe.obstacle(family, new.hash_policy))
    return found


def has_stale(reader: Reader) -> bool:
    """Whether `stale` has anything to do."""
    state = reader.state
    return bool(
        reader.stale_settings
        or reader.stale_rules
        or (reader.stale_vlans and (state.bridge_vlans or _filtering_bridges(state)))
        or any(index in state.links for index in reader.stale_links)
        or any(_is_resilient(state, number) for number in reader.stale_buckets)
    )


def stale(reader: Reader) -> Requests[None]:
    """Fetches what the reader marked as stale.

    The marks are taken first, so that an event which overtakes an answer leaves a new one.
    """
    state = reader.state
    wanted = reader.stale_links & state.links.keys()
    groups = {number for number in reader.stale_buckets if _is_resilient(state, number)}
    of_settings, of_vlans, of_rules = reader.stale_settings, reader.stale_vlans, reader.stale_rules
    reader.stale_links.clear()
    reader.stale_buckets.clear()
    reader.stale_rules = reader.stale_settings = reader.stale_vlans = False
    before = _filtering_bridges(state)
    try:
        if of_settings:
            yield from settings(state)
        if of_settings or wanted:
            for body in (yield from ask(partial(_links, None if of_settings else wanted))):
                _take_link_settings(state, body)
        filtering = _filtering_bridges(state)
        if of_vlans := of_vlans or of_settings or filtering != before:
            state.bridge_vlans.become((yield from ask(bridges.dump_vlans)) if filtering else {})
        if groups:
            tables = yield from ask(lambda x: {n: nexthops.buckets(x, n) for n in groups})
            for number, table in tables.items():
                if _is_resilient(state, number):
                    state.set_buckets(number, table)
        if of_rules:
            found = yield from ask(lambda x: {family: rules.dump(x, family) for family in Family})
            for family, own in found.items():
                state.rules.put(family, _BUILT_IN_RULES if own is None else own)
    except BaseException:
        reader.stale_links |= wanted
        reader.stale_buckets |= groups
        reader.stale_settings |= of_settings
        reader.stale_vlans |= of_vlans
        reader.stale_rules |= of_rules
        raise


def _links(wanted: set[int] | None, channel: Netlink) -> list[bytes]:
    if wanted is None or len(wanted) > _FEW_LINKS:
        return links.dump(channel)
    return [body for index in wanted if (body := links.get(channel, index))]


def _is_resilient(state: KernelState, number: int) -> bool:
    return number in state.nexthops and state.nexthops[number].resilient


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
