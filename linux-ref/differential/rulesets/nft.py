"""Generates a ruleset in the language of nft.

The reference router gets one more rule before each that a data plane cannot carry out. It logs the
packets that meet that rule, which are the ones that may be punted.
"""

from dataclasses import dataclass, field
from ipaddress import collapse_addresses
from typing import NamedTuple

from differential.plan import FAMILIES
from differential.rulesets.matches import Matches, Place
from differential.rulesets.scene import TRANSPORT_PORTS, Scene
from differential.rulesets.witness import GROUP

WITNESS = f"log group {GROUP}"
_FAMILIES = {"inet": FAMILIES, "ip": (4,), "ip6": (6,), "netdev": FAMILIES}
_PRIORITIES = (-300, -300, -150, 0, 0, 10, 50)
_STATEMENTS = (
    *("log group 9", "limit rate 1000000/second burst 100000 packets"),
    *("quota 1000 mbytes", "meta mark set 5", "meta priority set 1:1"),
)


class RulesetLine(NamedTuple):
    text: str
    only_reference: bool = False


@dataclass
class Generated:
    lines: list[RulesetLine] = field(default_factory=list)
    stateful: bool = False  # a rule that transit packets meet tests the state, or translates
    tracks: bool = False
    # No counter sees a router's own packets, or depends on the order of two chains.
    counts_alike: bool = False
    changes: list[str] = field(default_factory=list)  # to make once the first packets have passed
    nat_chains: list[str] = field(default_factory=list)

    def text(self, *, reference: bool) -> str:
        return "".join(f"{x.text}\n" for x in self.lines if reference or not x.only_reference)


def generate(scene: Scene, *, stateful: bool) -> Generated:
    made, hooks = Generated(), []
    for number in range(scene.rng.choice((1, 1, 2, 3))):
        kind = scene.rng.choice(("inet", "inet", "inet", "ip", "ip6", "netdev"))
        hooks += _TableWriter(scene, made, kind, f"t{number}", stateful).write()
    own = any(hook in ("postrouting", "egress") for hook, _ in hooks)
    # nft 1.0.6 prints broken JSON for a dormant table.
    dormant = "dormant" in made.text(reference=False) + "".join(made.changes)
    made.counts_alike = len(set(hooks)) == len(hooks) and not (own or dormant)
    return made


class _TableWriter:
    def __init__(self, scene: Scene, made: Generated, kind: str, name: str, stateful: bool) -> None:
        self._scene, self._rng, self._made = scene, scene.rng, made
        self._kind, self._name = kind, f"{kind} {name}"
        self._stateful = stateful and kind != "netdev"
        self._dormant = scene.chance(0.05)
        self._chains = 0

    def write(self) -> list[tuple[str, int]]:
        """Returns the hooks that it took, each with its priority."""
        rng = self._rng
        self._add(f"add table {self._name}" + " { flags dormant; }" * self._dormant)
        self._sets()
        hooks = ["ingress", "ingress", "egress"]
        if self._kind != "netdev":
            hooks = ["prerouting", "forward", "forward", "forward", "postrouting", "input"]
            hooks += ["ingress"] * (self._kind == "inet")
        taken = [
            (hook, rng.choice(_PRIORITIES)) for hook in rng.choices(hooks, k=rng.randint(1, 3))
        ]
        for hook, priority in taken:
            self._base_chain(hook, priority)
        if self._stateful and self._scene.chance(0.3):
            self._nat()
        return taken

    def _add(self, text: str) -> None:
        self._made.lines.append(RulesetLine(text))

    def _sets(self) -> None:
        scene, rng = self._scene, self._rng
        for family in _FAMILIES[self._kind]:
            kind = f"type ipv{family}_addr"
            hosts = rng.sample(scene.hosts[family], 7)
            networks = {scene.network(family) for _ in range(rng.randint(2, 8))}
            small = [x for x in networks if x.prefixlen > (22 if family == 4 else 46)]
            listed = [str(x) for x in collapse_addresses(small)]  # type: ignore[type-var]
            pairs = [f"{x} . {rng.choice(TRANSPORT_PORTS[:4])}" for x in hosts]
            verdicts = [f"{x} : {rng.choice(('accept', 'drop', 'continue'))}" for x in hosts]
            for name, declared, elements in (
                ("hosts", f"{kind}; flags timeout", [f"{hosts[0]} timeout 1h", *hosts[1:]]),
                ("nets", f"{kind}; flags interval", listed),
                ("pairs", f"{kind} . inet_service", pairs),
                ("fates", f"{kind} : verdict", verdicts),
                ("seen", f"{kind}; flags dynamic", []),
            ):
                full = f"{self._name} {name}{family}"
                self._add(f"add {'map' if name == 'fates' else 'set'} {full} {{ {declared}; }}")
                for place, element in enumerate(elements):
                    if place < 2 and scene.chance(0.5):
                        self._made.changes.append(f"add element {full} {{ {element} }}")
                        continue
                    self._add(f"add element {full} {{ {element} }}")
                    if scene.chance(0.2):
                        key = element.partition(" timeout")[0].partition(" : ")[0]
                        self._made.changes.append(f"delete element {full} {{ {key} }}")

    def _new_chain(self, declaration: str = "") -> str:
        self._chains += 1
        self._add(f"add chain {self._name} c{self._chains} {declaration}")
        return f"{self._name} c{self._chains}"

    def _base_chain(self, hook: str, priority: int) -> None:
        device = f"device {self._rng.choice(self._scene.ports)}" * hook.endswith("gress")
        policy = "drop" if self._scene.chance(0.15) else "accept"
        declared = f"{{ type filter hook {hook} {device} priority {priority}; policy {policy}; }}"
        chain = self._new_chain(declared)
        if self._kind == "netdev":
            # The tester's own markers must pass.
            self._add(f"add rule {chain} meta protocol != {{ ip, ip6 }} accept")
        elif not device and hook != "forward":
            # And so must P4Runtime.
            self._add(f"add rule {chain} {'o' if hook == 'postrouting' else 'i'}if lo accept")
        early = hook == "prerouting" and priority < -200
        self._fill(
            chain, Place(self._kind, hook, self._stateful and not (early or device)), 0, early
        )

    def _fill(self, chain: str, place: Place, depth: int, early: bool) -> None:
        if place.stateful and self._scene.chance(0.5 if depth == 0 else 0.1):
            self._note_state(place)
            self._add(f"add rule {chain} ct state established,related accept")
        for _ in range(self._rng.choice((0, 1, 2, 3, 5, 8))):
            self._rule(chain, place, depth, early)
        if self._scene.chance(0.15):
            port = self._rng.choice(TRANSPORT_PORTS)
            self._made.changes.append(f"insert rule {chain} udp dport {port} counter drop")

    def _note_state(self, place: Place) -> None:
        self._made.tracks = True
        self._made.stateful |= place.hook != "input" and not self._dormant

    def _rule(self, chain: str, place: Place, depth: int, early: bool) -> None:
        scene, rng = self._scene, self._rng
        matches = Matches(scene, place, rng.choice(_FAMILIES[self._kind]))
        words = matches.some(rng.choice((1, 1, 2, 2, 3)))

        def verdict() -> str:
            simple = ("accept", "accept", "drop", "drop", "return", "continue")
            if depth > 1 or scene.chance(0.75):
                return rng.choice(simple)
            self._fill(callee := self._new_chain(), place, depth + 1, early)
            return f"{rng.choice(('jump', 'jump', 'goto'))} {callee.split()[-1]}"

        if scene.chance(0.12):
            known = " ".join(words)
            words.append(matches.unsupported() if scene.chance(0.4) else self._statement(matches))
            self._made.lines.append(RulesetLine(f"add rule {chain} {known} {WITNESS}", True))
        elif early and scene.chance(0.3):
            words.append("notrack")
        if scene.chance(0.3) and words[-1] != "reject":
            words.insert(rng.randint(1, len(words)), "counter")
        if words[-1] != "reject":
            words.append(matches.verdict_map(verdict) if scene.chance(0.15) else verdict())
            # After `continue`, the same rule goes on.
            if "continue" in words[-1] or "@fates" in words[-1]:
                words += rng.choice(([], ["drop"], ["accept"]))
        if matches.uses_state:
            self._note_state(place)
        self._add(f'add rule {chain} {" ".join(words)} comment "r{len(self._made.lines)}"')

    def _statement(self, matches: Matches) -> str:
        ip, hook = matches.ip, matches.place.hook
        choices = [
            *_STATEMENTS,
            f"add @seen{matches.family} {{ {ip} saddr }}",
            f"{ip} dscp set cs1",
        ]
        choices += ["reject"] * 3 * (hook == "forward")
        choices += ["tcp option maxseg size set 1000"] * 3 * (matches.protocol == "tcp")
        return self._rng.choice(choices)

    def _nat(self) -> None:
        scene, rng = self._scene, self._rng
        family, hook = rng.choice(_FAMILIES[self._kind]), rng.choice(("prerouting", "postrouting"))
        chain = self._new_chain(f"{{ type nat hook {hook} priority {rng.choice((-100, 100))}; }}")
        matches = Matches(scene, Place(self._kind, hook, False), family)
        kind = f"{'dnat' if hook == 'prerouting' else 'snat'} {matches.ip} to"
        one, other = rng.sample(scene.hosts[family], 2)
        choices = [f"{kind} {one}", f"{kind} {matches.ip} daddr map {{ {other} : {one} }}"]
        choices += ["masquerade"] * (hook == "postrouting")
        self._add(f"add rule {chain} {'o' if hook == 'postrouting' else 'i'}if lo accept")
        tests = " ".join([matches.address(), *matches.some(rng.randint(0, 1))])
        self._add(f"add rule {chain} {tests} {rng.choice(choices)}")
        self._made.nat_chains.append(chain)
        self._note_state(matches.place)
