"""Generates the tests of one nft rule, which agree on the family and on the protocol."""

from collections.abc import Callable, Iterable
from ipaddress import collapse_addresses
from typing import NamedTuple

from differential.rulesets.scene import GROUPS, SIZES, TRANSPORT_PORTS, TTLS, Scene


class Place(NamedTuple):
    table_family: str
    hook: str
    stateful: bool


def _listed(values: Iterable[object]) -> str:
    return f"{{ {', '.join(map(str, dict.fromkeys(values)))} }}"


class Matches:
    def __init__(self, scene: Scene, place: Place, family: int) -> None:
        self._scene, self._rng = scene, scene.rng
        self.place, self.family = place, family
        self.ip = "ip" if family == 4 else "ip6"
        self.protocol = self._rng.choice(("tcp", "tcp", "udp", "udp", "icmp"))
        self.uses_state = False

    def some(self, count: int) -> list[str]:
        kinds = [self.address] * 4 + [self._link] * 3 + [self._transport] * 4
        kinds += [self._header] * 2 + [self._concatenation, self._routing]
        kinds += [self._state] * 3 * self.place.stateful
        return [kind() for kind in dict.fromkeys(self._rng.choices(kinds, k=count))]

    def _not(self) -> str:
        return "!= " if self._scene.chance(0.25) else ""

    def _side(self) -> str:
        return f"{self.ip} {self._rng.choice(('saddr', 'daddr'))}"

    def _number(self, among: tuple[int, ...]) -> str:
        low, high = sorted(self._rng.sample(among, 2))
        some = _listed(self._rng.sample(among, 3))
        plain = self._not() + self._rng.choice((str(low), f"{low}-{high}", some))
        return self._rng.choice((plain, plain, f"< {high}", f">= {high}"))

    def _networks(self, most: int) -> list[object]:
        found = [self._scene.network(self.family) for _ in range(self._rng.randint(2, most))]
        small = [each for each in found if each.num_addresses <= found[0].num_addresses]
        return list(collapse_addresses(small))  # type: ignore[type-var]

    def address(self) -> str:
        scene, family = self._scene, self.family
        hosts = _listed(self._rng.sample(scene.hosts[family], self._rng.choice((2, 9))))
        choices = (
            *(scene.host(family), scene.network(family), scene.network(family), scene.span(family)),
            *(hosts, _listed(self._networks(12)), f"@hosts{family}", f"@nets{family}"),
        )
        return f"{self._side()} {self._not()}{self._rng.choice(choices)}"

    def _way(self) -> str:
        ways = {"ingress": "i", "prerouting": "i", "input": "i", "egress": "o"}
        return self._rng.choice(ways.get(self.place.hook, "io")) + "if"

    def _names(self, count: int) -> list[str]:
        names = (*self._scene.links, *["red"] * bool(self._scene.vrf))
        return [f'"{each}"' for each in self._rng.sample(names, count)]

    def _link(self) -> str:
        name, other = self._names(2)
        kind, value = self._rng.choice(
            (
                *(("name", name), ("name", _listed((name, other))), ("name", '"gone0"')),
                *(("name", '"e*"'), ("name", '"e1*"'), ("", name), ("", _listed((name, other)))),
                ("group", str(self._rng.choice(GROUPS))),
            )
        )
        return f"{self._way()}{kind} {self._not()}{value}"

    def _icmp(self) -> str:
        return "icmp" if self.family == 4 else "icmpv6"

    def _transport(self) -> str:
        rng, protocol = self._rng, self.protocol
        if protocol == "icmp":
            kinds = "echo-request", "{ echo-reply, destination-unreachable }", "time-exceeded"
            kind = f"{self._icmp()} type {self._not()}{rng.choice(kinds)}"
            return rng.choice((kind, f"{kind} {self._icmp()} code 1", f"{self._icmp()} code != 0"))
        port, other = rng.sample(TRANSPORT_PORTS, 2)
        choices = [
            f"{protocol} {side} {self._number(TRANSPORT_PORTS)}" for side in ("sport", "dport")
        ]
        choices += [f"{protocol} dport {self._number(TRANSPORT_PORTS)}", f"meta l4proto {protocol}"]
        choices += [f"{protocol} sport {port} {protocol} dport {other}"]
        if protocol == "tcp":
            choices += ["tcp flags syn", "tcp flags & (syn|ack) == syn", "tcp flags == 0"]
            choices += ["tcp flags & (fin|syn|rst|ack) != syn", "tcp flags { syn, syn|ack, rst }"]
        return rng.choice(choices)

    def _header(self) -> str:
        ip, ipv4 = self.ip, self.family == 4
        choices = [
            f"{ip} dscp {self._not()}{self._rng.choice(('ef', 'af11', '0', '{ ef, 4 }'))}",
            f"{ip} ecn {self._not()}ce",
            f"{ip} {'ttl' if ipv4 else 'hoplimit'} {self._number(TTLS)}",
            f"{ip} length {self._number(SIZES)}",
            f"meta mark {self._not()}5",
        ]
        if self.place.hook not in ("ingress", "egress"):
            choices.append(f"meta length {self._number(SIZES)}")
        if ipv4:
            choices += ["ip frag-off & 0x1fff != 0", "ip frag-off & 0x3fff == 0"]
            choices += ["ip frag-off & 0x4000 != 0", f"ip protocol {self.protocol}"]
        else:
            choices += [f"exthdr frag {self._rng.choice(('exists', 'missing'))}"]
        return self._rng.choice(choices)

    def _concatenation(self) -> str:
        rng, links = self._rng, self._names(3)
        if self.protocol == "icmp" or self._scene.chance(0.4):
            pairs = _listed(f"{rng.choice(links)} . {x}" for x in self._networks(10))
            return f"{self._way()}name . {self._side()} {self._not()}{pairs}"
        spans = _listed(
            f"{x} . {rng.choice(('22-80', '443', '0-1023'))}" for x in self._networks(8)
        )
        which = rng.choice((spans, f"@pairs{self.family}"))
        return f"{self._side()} . {self.protocol} dport {self._not()}{which}"

    def _routing(self) -> str:
        if self.place.hook != "prerouting" or self._scene.vrf:
            return self._link()
        choices = "saddr . iif oif missing", "saddr . iif oif exists", "saddr oif missing"
        return f"fib {self._rng.choice((*choices, 'daddr type local', 'daddr type != local'))}"

    def _state(self) -> str:
        self.uses_state = True
        states = "new", "invalid", "established", "established,related", "untracked", "!= new"
        others = "status dnat", "direction reply", "direction original", "status assured"
        return f"ct {self._rng.choice((*(f'state {each}' for each in states), *others))}"

    def verdict_map(self, verdict: Callable[[], str]) -> str:
        choices = [
            (f"{self._way()}name", self._names(2)),
            (self._side(), [str(each) for each in self._networks(8)]),
        ]
        if self.protocol != "icmp":
            choices.append((f"{self.protocol} dport", ["22", "53-443", "*"]))
        if self.place.stateful:
            choices.append(("ct state", ["established", "related", "invalid"]))
        if self._scene.chance(0.2):
            return f"{self._side()} vmap @fates{self.family}"
        key, elements = self._rng.choice(choices)
        self.uses_state |= key == "ct state"
        fates = [verdict() for _ in range(2)]
        return f"{key} vmap {_listed(f'{x} : {self._rng.choice(fates)}' for x in elements)}"

    def unsupported(self) -> str:
        choices = [f"{self._side()} @seen{self.family}", f"jhash {self.ip} saddr mod 2 seed 1 0"]
        # The router's own ICMP has a random id, and passes the last two hooks.
        by_id = "ip id 0" if self.place.hook in ("postrouting", "egress") else "ip id & 1 == 0"
        choices += [by_id if self.family == 4 else "ip6 flowlabel 0"]
        choices += ["udp length > 100"] * (self.protocol == "udp")
        choices += ["tcp sequence > 1000"] * (self.protocol == "tcp")
        return self._rng.choice(choices)
