"""Works out which of a route's hops Linux uses now, and in what proportions."""

from collections import Counter
from dataclasses import dataclass, replace

from fibmirror.kernel.values import Family, FamilySettings, Hop, Nexthop, Route
from fibmirror.pipeline.actions import Action, Group, OrderedGroup, Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import weights
from fibmirror.translate.graph import Build


@dataclass(frozen=True)
class ResolvedHop:
    """What a unicast route does with a packet: a nexthop object's id, or inline hops."""

    nexthop: int
    hops: tuple[Hop, ...]
    mtu: int = 0
    hop_limit: int = 0

    @staticmethod
    def of(route: Route) -> "ResolvedHop":
        hops = tuple(replace(hop, onlink=False) for hop in route.hops)
        return ResolvedHop(route.nexthop, hops, route.mtu, route.hop_limit)


@dataclass(frozen=True)
class HopSelection:
    listed: list[Hop]  # dead ones too
    used: list[Hop]
    objects: tuple[int, ...] = ()  # those of `used`, unless the hops are inline
    resilient: bool = False  # whether buckets choose among them
    # In the order of the hash, each range's position in `used` and its weight, if they have moved.
    moved: tuple[tuple[int, int], ...] = ()


def is_dead(build: Build, family: Family, hop: Hop) -> bool | None:
    """Whether Linux passes over an inline hop, or None if that cannot be told from its link."""
    link = build.read(build.state.links, hop.link)
    if link is None or not link.up:
        return True
    if not link.carrier and ignores_linkdown(build, family, hop.link):
        # An IPv4 route's IPv6 gateway is marked only if the carrier went after the route came.
        return None if len(hop.gateway) > family.size else True
    # IPv4 goes by carrier alone. addrconf_notify marks the hops that a link has when it ceases to
    # be operationally up, but fib6_nh_init asks only for carrier.
    if link.dormant and family is Family.IPV6 and ignores_linkdown(build, family, hop.link):
        return None if build.read(build.state.unmarked_hops, hop.link) else True
    return None if build.read(build.state.dead_hops, (hop.link, family)) else False


def ignores_linkdown(build: Build, family: Family, link: int) -> bool:
    own = build.read(build.state.link_settings, (link, family))
    shared = build.read(build.state.settings, family)
    # IPv6 copies a write of `all` to every link and then reads only the link's own.
    inherited = family is Family.IPV4 and shared is not None and shared.ignore_linkdown
    return inherited or (own is not None and own.ignore_linkdown)


def has_failed(build: Build, family: Family, via: ResolvedHop) -> bool:
    """Whether Linux has certainly passed over the route, or removed it."""
    if via.nexthop:
        return build.read(build.state.nexthops, via.nexthop) is None
    return all(is_dead(build, family, hop) for hop in via.hops)


def objects(build: Build, number: int) -> dict[int, tuple[Nexthop, int]]:
    """A group's members with their weights, or the object itself. Empty if it is gone."""
    found = build.read(build.state.nexthops, number)
    return {
        member: (build.read(build.state.nexthops, member) or Nexthop(unsupported=True), weight)
        for member, weight in ((found.members or ((number, 1),)) if found else ())
    }


def listed(build: Build, via: ResolvedHop) -> list[Hop]:
    """Every hop, dead or alive."""
    if not via.nexthop:
        return list(via.hops)
    members = objects(build, via.nexthop).values()
    return [_weighted(each.hop, weight) for each, weight in members if each.hop]


def _weighted(hop: Hop, weight: int) -> Hop:
    return hop if hop.weight == weight else replace(hop, weight=weight)


def select(build: Build, family: Family, via: ResolvedHop) -> HopSelection | Stop:
    return _of_object(build, via) if via.nexthop else _inline(build, family, via)


def can_spread(build: Build, family: Family, found: HopSelection) -> bool:
    if len(found.used) > 1 and (policy := _settings(build, family).hash_policy) > 1:
        build.warnings.add(
            f"{family.label} multipath routes are punted, because "
            f"fib_multipath_hash_policy is {policy}; set it to 0 or 1 to offload them"
        )
        return False
    return True


def group(build: Build, hops: list[Hop], actions: list[Action]) -> Group | None:
    """Each hop's action with its weight. None if the target cannot hold those weights."""
    shares: Counter[Action] = Counter()
    for action, hop in zip(actions, hops, strict=True):
        if hop.weight:
            shares[action] += hop.weight
    fitted = weights.fit(list(shares.values()), build.config.max_group_weight)
    return None if fitted is None else Group.of(dict(zip(shares, fitted, strict=True)))


def linux_seed(build: Build, family: Family) -> int:
    """0 unless the data plane is to choose the very hop that Linux would."""
    settings = _settings(build, family)
    return settings.hash_seed if build.config.hashes_as_linux and not settings.unknown_hash else 0


def is_linuxs_choice(build: Build, family: Family) -> bool:
    """Whether a punted packet keeps its hop. Under policy 1 Linux prefers the NIC's hash."""
    return bool(linux_seed(build, family)) and not _settings(build, family).hash_policy


def ranges(found: HopSelection, actions: list[Action]) -> OrderedGroup:
    shares = found.moved or enumerate(hop.weight for hop in found.used)
    return OrderedGroup(tuple((actions[position], weight) for position, weight in shares))


def _settings(build: Build, family: Family) -> FamilySettings:
    return build.read(build.state.settings, family) or FamilySettings()


def _inline(build: Build, family: Family, via: ResolvedHop) -> HopSelection | Stop:
    dead = [is_dead(build, family, hop) for hop in via.hops]
    hops = [hop for hop, gone in zip(via.hops, dead, strict=True) if not gone]
    if not hops or (None in dead and (len(via.hops) > 1 or _is_unmarked(build, family, hops[0]))):
        return Stop(Reason.LINK_DOWN)
    if _settings(build, family).use_neighbours:
        return _around_failures(build, list(via.hops), hops)
    return HopSelection(list(via.hops), hops)


def _is_unmarked(build: Build, family: Family, hop: Hop) -> bool:
    return family is Family.IPV6 and bool(build.read(build.state.unmarked_hops, hop.link))


def _of_object(build: Build, via: ResolvedHop) -> HopSelection | Stop:
    found = build.read(build.state.nexthops, via.nexthop)
    if found is None:
        return Stop(Reason.SYNCING)
    members = objects(build, via.nexthop)
    if any(member.blackhole for member, _ in members.values()):
        return Stop(Reason.BLACKHOLE)
    hops = listed(build, via)
    unsupported = found.unsupported or any(member.unsupported for member, _ in members.values())
    if unsupported or len(hops) != len(members):
        return Stop(Reason.UNSUPPORTED_ROUTE)
    if found.resilient and len(hops) > 1:
        return HopSelection(hops, hops, tuple(members), resilient=True)
    return _around_failures(build, hops, hops, tuple(members))


def _around_failures(
    build: Build, every: list[Hop], hops: list[Hop], numbers: tuple[int, ...] = ()
) -> HopSelection:
    """Moves the weight of a hop with no valid neighbour to the next good hop, else to the first.

    The failed hop stays, with no weight, so that its adjacency is still watched and retried.
    """

    def good(hop: Hop) -> bool:
        neighbour = build.read(build.state.neighbours, (hop.link, hop.gateway))
        return neighbour is None or bool(neighbour.mac)

    if len(hops) == 1:
        return HopSelection(every, hops, numbers)
    usable = [position for position, hop in enumerate(hops) if good(hop)] or [0]
    moved = tuple(
        (next((later for later in usable if later >= position), usable[0]), hop.weight)
        for position, hop in enumerate(hops)
    )
    shares = [0] * len(hops)
    for position, weight in moved:
        shares[position] += weight
    used = list(map(_weighted, hops, shares))
    return HopSelection(every, used, numbers, moved=moved)
