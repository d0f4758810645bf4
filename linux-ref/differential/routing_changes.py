"""Generates random changes to routes, nexthop objects and rules.

The generator only half remembers what the kernel holds. A command that the kernel refuses is
harmless, and is not counted as a change.
"""

from differential.plan import FAMILIES, RouterInterface
from differential.prefixes import DESTINATIONS
from differential.world import TOS, TRANSPORT_PORTS, World

_SINGLES = {4: range(1, 7), 6: range(11, 17)}
_GROUPS = {4: range(21, 25), 6: range(31, 35)}
_MOST_RULES = 6


class RoutingChanges:
    def __init__(self, world: World, other_tables: bool) -> None:
        self._world, self._rng = world, world.rng
        self._other_tables = other_tables
        # For IPv6 it caches the prefix length too, and suppresses by that. So one or the other.
        self._ipv6_objects = not other_tables or world.chance(0.5)
        self._routes: list[tuple[int, str, str]] = []
        self._rules: list[tuple[int, int]] = []
        self._nexthops: dict[int, RouterInterface | None] = {}

    def opening(self) -> list[str]:
        """Mostly a route that covers every destination, so that misses are not all there is."""
        return [
            f"ip -{family} route add {DESTINATIONS[family].supernet()} {self._hop(family)}"
            for family in FAMILIES
            if self._world.chance(0.7)
        ]

    def forget(self, link: str) -> None:
        """The kernel deletes what leads out of a link that goes down."""
        self._routes = [route for route in self._routes if f"dev {link}" not in route[2]]
        self._nexthops = {n: i for n, i in self._nexthops.items() if not (i and i.link == link)}

    def route(self) -> list[str]:
        world, rng = self._world, self._rng
        if self._routes and world.chance(min(0.15 + len(self._routes) / 300, 0.5)):
            family, key, way = self._routes.pop(rng.randrange(len(self._routes)))
            return [f"ip -{family} route del {key} {way if world.chance(0.3) else ''}".strip()]
        family = world.family()
        key = self._key(family)
        kind = rng.choice(("blackhole", "blackhole", "unreachable", "prohibit", "throw", "throw"))
        verbs = ["add", "replace", "replace"]
        if family == 4 or world.multipath:
            verbs += ["append", "prepend"]
        else:
            verbs.remove("add")
        head = f"ip -{family} route {rng.choice(verbs)}"
        if world.chance(0.12):
            self._routes.append((family, key, ""))
            return [f"{head} {kind} {key}"]
        if world.chance(0.01):
            self._routes.append((family, f"local {key}", ""))
            return [f"{head} local {key} dev lo"]
        way = self._way(family, objects=family == 4 or (self._ipv6_objects and "from" not in key))
        mtu = rng.choice(("1280", "1400", "lock 1300", "9000"))
        # Linux caches one MTU for all the routes of an object: that of the first one used.
        limit = f"mtu {mtu} " if world.chance(0.08) and "nhid" not in way else ""
        if limit and family == 6:
            # Hops that merge keep their own MTUs, which no dump shows. So these never merge.
            head, key = "ip -6 route replace", f"{key.rpartition(' ')[0]} 9"
        self._routes.append((family, key, way))
        return [f"{head} {key} {limit}{way}"]

    def nexthop(self) -> list[str]:
        world, rng = self._world, self._rng
        family = world.family()
        if self._nexthops and world.chance(0.1):
            number = rng.choice(list(self._nexthops))
            del self._nexthops[number]
            return [f"ip nexthop del id {number}"]
        # A group for IPv4 may hold IPv6 hops.
        usable = [n for n in self._nexthops if n in _SINGLES[family] or n in _SINGLES[6]]
        if usable and world.multipath and world.chance(0.4):
            return self._group(rng.choice(_GROUPS[family]), usable)
        number, interface = rng.choice(_SINGLES[family]), world.interface()
        way = f"via {interface.address(family, world.host())} dev {interface.name}"
        if world.chance(0.12):
            way = rng.choice(("blackhole", f"dev {interface.name}"))
        self._nexthops[number] = interface
        return [f"ip -{family} nexthop replace id {number} {way}"]

    def rule(self) -> list[str]:
        world, rng = self._world, self._rng
        if self._rules and world.chance(len(self._rules) / _MOST_RULES / 2 + 0.1):
            family, priority = self._rules.pop(rng.randrange(len(self._rules)))
            return [f"ip -{family} rule del pref {priority}"]
        family = world.family()
        priority = rng.choice((10, 20, 30, 40, 2000, 40000)) + rng.randrange(2)
        self._rules.append((family, priority))
        words = [*self._selectors(family), self._action(family, priority)]
        return [f"ip -{family} rule add pref {priority} {' '.join(words)}"]

    def _key(self, family: int) -> str:
        world = self._world
        words = [str(world.destination(family))]
        if family == 6 and world.chance(0.15):
            words.append(f"from {world.source(family)}")
        if family == 4 and world.chance(0.01):
            words.append(f"tos {self._rng.choice(TOS):#x}")
        if self._other_tables and world.chance(0.5):
            words.append(f"table {self._rng.choice(world.tables)}")
        return " ".join([*words, f"metric {self._rng.choice((10, 10, 20, 1024))}"])

    def _way(self, family: int, objects: bool) -> str:
        world, rng = self._world, self._rng
        numbers = [n for n in self._nexthops if family == 4 or n in (*_SINGLES[6], *_GROUPS[6])]
        if objects and numbers and world.chance(0.4):
            return f"nhid {rng.choice(numbers)}"
        if world.multipath and world.chance(0.2):
            weights = self._weights(rng.randint(2, 3))
            return " ".join(f"nexthop {self._hop(family)} weight {w}" for w in weights)
        return f"dev {world.interface().name}" if world.chance(0.05) else self._hop(family)

    def _hop(self, family: int) -> str:
        world = self._world
        interface = world.interface()
        if family == 4 and world.chance(0.15):
            return f"via inet6 {interface.address(6, world.host())} dev {interface.name}"
        onlink = " onlink" if family == 4 and world.chance(0.2) else ""
        return f"via {interface.address(family, world.host())} dev {interface.name}{onlink}"

    def _weights(self, count: int) -> list[int]:
        choices = self._rng.choice(((1,), (1, 2, 3), (1, 5, 16), (85, 127, 253, 254)))
        return self._rng.choices(choices, k=count)

    def _group(self, number: int, usable: list[int]) -> list[str]:
        members = self._rng.sample(usable, min(len(usable), self._rng.randint(1, 3)))
        weighted = zip(members, self._weights(len(members)), strict=True)
        self._nexthops[number] = None
        # Offloaded buckets look idle to Linux and move sooner. With no timer, all move at once.
        kind = " type resilient buckets 8 idle_timer 0" if number % 4 == 0 else ""
        group = "/".join(f"{member},{weight}" for member, weight in weighted)
        return [f"ip nexthop replace id {number} group {group}{kind}"]

    def _selectors(self, family: int) -> list[str]:
        world, rng = self._world, self._rng
        low, high = sorted(rng.sample(TRANSPORT_PORTS, 2))
        devices = [*(interface.name for interface in world.interfaces), *world.vrfs, "lo", "absent"]
        protocols = ("tcp", "udp", "udp", "1" if family == 4 else "58", "132")
        options = (
            (0.06, "not"),
            (0.35, f"from {world.source(family)}"),
            (0.35, f"to {world.destination(family)}"),
            (0.35, f"iif {rng.choice(devices)}"),
            (0.12, f"tos {rng.choice(TOS):#x}"),
            (0.12, f"ipproto {rng.choice(protocols)}"),
            (0.08, f"sport {rng.choice((low, f'{low}-{high}'))}"),
            (0.08, f"dport {rng.choice((high, f'{low}-{high}'))}"),
            (0.06, rng.choice(("fwmark 1", "fwmark 0/0xff", "uidrange 0-9", "oif e1"))),
        )
        return [words for probability, words in options if world.chance(probability)]

    def _action(self, family: int, priority: int) -> str:
        world, rng = self._world, self._rng
        if world.chance(0.7):
            table = 254 if world.chance(0.25) else rng.choice(world.tables)
            length = rng.choice((0, world.destination(family).prefixlen))
            suppress = world.chance(0.3) and (family == 4 or not self._ipv6_objects)
            return f"lookup {table}" + f" suppress_prefixlength {length}" * suppress
        later = [p for f, p in self._rules if f == family and p > priority]
        goto = f"goto {rng.choice([*later, *later, 32766, priority + 10])}"
        return rng.choice((goto, goto, goto, "nop", "blackhole", "unreachable", "prohibit"))
