"""Generates random SRv6 policies, SIDs and settings, and packets that are aimed at them.

Policies and SIDs lie in prefixes.STEERED, and the segments that this router pushes never do. An
encapsulation that leads back to itself would recurse, which not every kernel survives.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from ipaddress import IPv6Address, ip_network

from differential import prefixes, srh
from differential.prefixes import Network
from differential.probe import Probe
from differential.world import FULL_MTU_LINKS, World

_POLICY_OBJECTS, _SID_OBJECTS, _GROUPS = range(41, 45), range(45, 47), range(51, 53)
_TUNNEL_SOURCES = ("fd00::1", "fc00:1::1", "2001:db8::1")
_CSID_FORMATS = ((32, 16), (32, 16), (32, 16), (32, 32), (48, 16), (40, 8))


@dataclass(frozen=True)
class _Steered:
    prefix: Network
    key: str
    way: str


class Srv6Changes:
    def __init__(self, world: World, other_tables: bool) -> None:
        self._world, self._rng, self._other_tables = world, world.rng, other_tables
        self._routes: list[_Steered] = []
        self._objects: dict[int, str] = {}

    def opening(self) -> list[str]:
        world = self._world
        lines = ["sysctl -w net.vrf.strict_mode=1"] * bool(world.vrfs)
        lines += [f"ip sr tunsrc set {_TUNNEL_SOURCES[0]}"] * world.chance(0.6)
        hop = world.interface()
        return [*lines, f"ip -6 route add {prefixes.SEGMENTS} via {hop.address(6, 2)}"]

    def forget(self, link: str) -> None:
        self._routes = [route for route in self._routes if not route.way.endswith(f"dev {link}")]
        self._objects = {n: w for n, w in self._objects.items() if not w.endswith(f"dev {link}")}

    def policy(self) -> list[str]:
        world, rng = self._world, self._rng
        family = world.family()
        way = self._headend(inline=family == 6)
        numbers = [n for n in self._objects if n not in _SID_OBJECTS]
        if numbers and world.chance(0.25):
            way = f"nhid {rng.choice(numbers)}"
        elif family == 4 and world.multipath and world.chance(0.1):
            way = " ".join(f"nexthop {self._headend()} weight {w}" for w in (1, rng.randint(1, 3)))
        return self._route(world.destination(4) if family == 4 else self._steered(), way)

    def sid(self) -> list[str]:
        world, rng = self._world, self._rng
        prefix = self._steered()
        if (numbers := [n for n in self._objects if n in _SID_OBJECTS]) and world.chance(0.15):
            return self._route(prefix, f"nhid {rng.choice(numbers)}")
        if world.chance(0.2):
            block, function = rng.choice(_CSID_FORMATS)
            action = rng.choice(("End", "End", f"End.X nh6 {self._next_hop(6)}"))
            way = f"{action} flavors next-csid lblen {block} nflen {function} dev {self._device()}"
            prefix = ip_network((prefix.network_address, block + function), strict=False)
            return self._route(prefix, f"encap seg6local action {way}")
        return self._route(prefix, self._endpoint())

    def removal(self) -> list[str]:
        if not self._routes:
            return []
        route = self._routes.pop(self._rng.randrange(len(self._routes)))
        return [f"ip -{route.prefix.version} route del {route.key}"]

    def nexthop(self) -> list[str]:
        world, rng = self._world, self._rng
        if self._objects and world.chance(0.1):
            number = rng.choice(list(self._objects))
            del self._objects[number]
            return [f"ip nexthop del id {number}"]
        usable = [number for number in self._objects if number in _POLICY_OBJECTS]
        if len(usable) > 1 and world.multipath and world.chance(0.5):
            number = rng.choice(_GROUPS)
            self._objects[number] = ""
            group = "/".join(f"{n},{rng.randint(1, 3)}" for n in rng.sample(usable, 2))
            return [f"ip nexthop replace id {number} group {group}"]
        number = rng.choice((*_POLICY_OBJECTS, *_SID_OBJECTS))
        self._objects[number] = self._endpoint() if number in _SID_OBJECTS else self._headend()
        return [f"ip -6 nexthop replace id {number} {self._objects[number]}"]

    def setting(self) -> list[str]:
        rng, link = self._rng, self._world.interface().link
        lines = (
            f"ip sr tunsrc set {rng.choice(('::', *_TUNNEL_SOURCES))}",
            f"sysctl -w net.ipv6.seg6_flowlabel={rng.choice((-1, 0, 1))}",
            f"sysctl -w net.ipv6.conf.{link}.hop_limit={rng.choice((2, 64, 255))}",
        )
        return [rng.choice(lines)]

    def aim(self, ordinary: Callable[[int], Probe]) -> Probe:
        """`ordinary` makes a packet of a family, which here gets another destination or a wrap."""
        world, rng = self._world, self._rng
        if not self._routes:
            return ordinary(world.family())
        route = rng.choice(self._routes[-5:] if world.chance(0.4) else self._routes)
        way = self._objects.get(int(route.way[5:]), "") if "nhid" in route.way else route.way
        probe = replace(ordinary(route.prefix.version), to=prefixes.near(rng, route.prefix))
        if "seg6local" not in way and (probe.family == 4 or world.chance(0.8)):
            return probe
        if "next-csid" in way and world.chance(0.7):
            probe = replace(probe, to=self._carrier(route.prefix))
        decapsulates = ("End.D" in way) != world.chance(0.08)
        if world.chance(0.5 if decapsulates or "next-csid" in way else 0.95):
            probe = self._with_srh(probe, finished=decapsulates)
        if decapsulates or world.chance(0.4):
            named = re.search(r"End\.D[XT]([46]) ", way)
            inner = ordinary(int(named[1]) if named and world.chance(0.9) else world.family())
            into = rng.choice(FULL_MTU_LINKS) if inner.size else probe.into
            inner = replace(inner, into=into, mac="", priority=0, size=min(inner.size, 1401))
            probe = replace(probe, into=into, proto="udp", size=0, inner=inner)
        return probe

    def _with_srh(self, probe: Probe, finished: bool) -> Probe:
        world, rng = self._world, self._rng
        count = rng.choice((1, 1, 2, 2, 3, 5, 8, 9))
        segments = [prefixes.near(rng, world.destination(6)) for _ in range(count)]
        left = 0 if finished else rng.choice((1, rng.randint(1, count)))
        return replace(
            probe,
            segs=",".join(segments),
            left=count + 1 if world.chance(0.02) else left,
            srh=rng.choice(srh.ODDITIES) if world.chance(0.1) else "",
        )

    def _carrier(self, sid: Network) -> str:
        """The SID, followed by what comes after the block in some other destination."""
        rest = int(IPv6Address(prefixes.near(self._rng, self._world.destination(6)))) % (1 << 96)
        return str(sid.network_address + (rest << 32 >> sid.prefixlen))

    def _route(self, prefix: Network, way: str) -> list[str]:
        world, rng = self._world, self._rng
        table = f" table {rng.choice(world.tables)}" * (self._other_tables and world.chance(0.3))
        # Metrics of their own, so that no plain IPv6 route merges with one.
        key = f"{prefix}{table} metric {rng.choice((5, 5, 15))}"
        self._routes = [route for route in self._routes if route.key != key]
        self._routes.append(_Steered(prefix, key, way))
        return [f"ip -{prefix.version} route replace {key} {way}"]

    def _headend(self, inline: bool = False) -> str:
        mode = self._rng.choice(("encap", "encap.red", *["inline"] * inline))
        return f"encap seg6 mode {mode} segs {self._segments()} dev {self._device()}"

    def _endpoint(self) -> str:
        world, rng = self._world, self._rng
        table = rng.choice((254, *world.tables)) if self._other_tables else 254
        actions = [
            *("End", "End flavors psp", f"End.X nh6 {self._next_hop(6)}", f"End.T table {table}"),
            *(f"End.DX4 nh4 {self._next_hop(4)}", f"End.DX6 nh6 {self._next_hop(6)}"),
            *(f"End.DT6 table {table}", f"End.B6.Encaps srh segs {self._segments()}"),
        ]
        ways = [f"{action} dev {self._device()}" for action in actions]
        if world.vrfs:
            vrf = rng.choice(list(world.vrfs))
            ways += [f"End.DT{kind} vrftable {world.vrfs[vrf]} dev {vrf}" for kind in (4, 6, 46)]
        return f"encap seg6local action {rng.choice(ways)}"

    def _steered(self) -> Network:
        return self._rng.choice(self._world.steered)

    def _device(self) -> str:
        world = self._world
        on_vrf = world.vrfs and world.chance(0.15)
        return self._rng.choice(list(world.vrfs)) if on_vrf else world.interface().name

    def _next_hop(self, family: int) -> str:
        world = self._world
        if world.chance(0.6):
            return world.interface().address(family, world.host())
        return self._segment() if family == 6 else prefixes.near(self._rng, world.destination(4))

    def _segment(self) -> str:
        world = self._world
        if world.chance(0.1):
            return world.interface().address(6, world.host())
        prefix = self._rng.choice(world.segments)
        return str(self._rng.choice((prefix.network_address, prefix.broadcast_address)))

    def _segments(self) -> str:
        count = self._rng.choice((1, 1, 1, 2, 2, 3, 4, 5, 6, 6, 7))
        return ",".join(self._segment() for _ in range(count))
