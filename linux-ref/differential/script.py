"""Parses written cases and shrunk failures, as docs/contributing/testing.md describes them."""

from dataclasses import dataclass, field, replace

from differential.plan import CABLES, ETHERNET_MTU, LINKS, PORTS, RouterInterface, Uplink
from differential.probe import Probe

TARGETS = ("xdp", "bmv2")
WHO = ("dataplane", "kernel", "either")
PROGRAMS = (
    *("ip", "sysctl", "ethtool", "tc", "bridge", "ipvsadm", "ebtables"),
    *("nft", "iptables", "ip6tables", "iptables-legacy", "ip6tables-legacy"),
)
_DETAILS = ("to", "from", "grown", "back")


@dataclass(frozen=True)
class Expectation:
    """Who must handle a packet on each target, and what may come out."""

    who: tuple[str, ...]
    outputs: tuple[str, ...]
    mac: str = ""
    # Of each frame passed on: `to`, `from` and the bytes that it has `grown` by. And the interface
    # by which any answer goes `back`.
    details: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, words: list[str]) -> "Expectation":
        details = tuple((w.partition("=")[0], w.partition("=")[2]) for w in words if "=" in w)
        words = [word for word in words if "=" not in word]
        if len(words) not in (2, 3) or not set(dict(details)) <= set(_DETAILS):
            raise ValueError(f"write => WHO OUTPUT [MAC] [{'=|'.join(_DETAILS)}=]")
        who = tuple(words[0].split("/"))
        if not set(who) <= set(WHO) or len(who) > len(TARGETS):
            raise ValueError(f"who is one of {', '.join(WHO)}, or one for XDP/one for BMv2")
        return cls(who, tuple(words[1].split("|")), "".join(words[2:]), details)

    def handler(self, target: str) -> str:
        return self.who[TARGETS.index(target) % len(self.who)]

    @property
    def redirects(self) -> bool:
        return any("redirect" in output for output in self.outputs)

    def __str__(self) -> str:
        words = ["/".join(self.who), "|".join(self.outputs), self.mac, *map("=".join, self.details)]
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Command:
    """Runs on both routers, or with `wire` in front at the far end of their cables."""

    line: str

    def __str__(self) -> str:
        return self.line


@dataclass(frozen=True)
class SendStep:
    probe: Probe
    expected: Expectation | None = None
    # Repeat until the expectation holds: for what takes the kernel's timers.
    eventually: bool = False

    def __str__(self) -> str:
        verb = "eventually" if self.eventually else "send"
        return f"{verb} {self.probe}" + (f" => {self.expected}" if self.expected else "")


@dataclass(frozen=True)
class SpreadStep:
    """Many flows that differ in one field, and how they must be shared among the ways out."""

    probe: Probe
    vary: str
    who: Expectation
    shares: tuple[tuple[str, float], ...]  # none: all on one path
    moves: tuple[str, ...] | None  # since the last spread, as `e1>e2`
    line: str = field(compare=False)
    pinned: bool = False  # Linux keeps the flows on one path, and only fibmirror must share them
    followed: bool = False  # an ICMP error about each flow must take the flow's path
    as_linux: bool = False  # each flow must take Linux's path

    def __str__(self) -> str:
        return self.line


@dataclass(frozen=True)
class TrafficStep:
    """Keeps a packet coming until `stop`, while the lines in between run."""

    probe: Probe
    expected: Expectation

    def __str__(self) -> str:
        return f"traffic {self.probe} => {self.expected}"


@dataclass(frozen=True)
class Check:
    """`until`, `until-mirrored`, `status`, `verify` or `stop`, with the rest of its line."""

    verb: str
    command: str = ""
    text: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.command}".strip() + (f" ~ {self.text}" if self.text else "")


Step = Command | SendStep | SpreadStep | TrafficStep | Check


@dataclass(frozen=True)
class Setup:
    """What must be known before the controller starts."""

    ports: tuple[str, ...] = PORTS
    flags: tuple[str, ...] = ()
    # One for each link. With none, all are veths.
    cables: tuple[str, ...] = ()
    mtu: int = ETHERNET_MTU

    def cable(self, link: str) -> Uplink:
        return Uplink(self.cables[LINKS.index(link)] if self.cables else "veth")

    @property
    def nics(self) -> list[str]:
        """The model of each pair of NICs that one router needs."""
        cables = [cable for cable in map(Uplink, self.cables) if cable.is_nic]
        return [cable.kind for cable in cables for _ in range(1 + cable.bonded)]


VETHS = Setup()


@dataclass
class Script:
    steps: list[Step] = field(default_factory=list)
    setup: Setup = field(default_factory=Setup)
    # Needs routers on which nothing has run: some of the kernel's state cannot be undone.
    fresh: bool = False
    targets: tuple[str, ...] = TARGETS

    def __str__(self) -> str:
        head = [
            f"ports {' '.join(self.setup.ports)}" if self.setup.ports != PORTS else "",
            f"flags {' '.join(self.setup.flags)}" if self.setup.flags else "",
            f"cables {' '.join(self.setup.cables)}" if self.setup.cables else "",
            f"mtu {self.setup.mtu}" if self.setup.mtu != ETHERNET_MTU else "",
            "fresh" if self.fresh else "",
            f"targets {' '.join(self.targets)}" if self.targets != TARGETS else "",
        ]
        return "".join(f"{line}\n" for line in (*head, *self.steps) if line)


class BadScript(Exception):
    """A line that cannot be read."""


def parse(text: str) -> Script:
    script = Script()
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            try:
                _add(script, line)
            except (ValueError, IndexError) as error:
                raise BadScript(f"{line}: {error}") from None
    return script


def _add(script: Script, line: str) -> None:
    verb, *rest = line.split()
    if verb == "ports":
        script.setup = replace(script.setup, ports=tuple(rest))
    elif verb == "flags":
        script.setup = replace(script.setup, flags=tuple(rest))
    elif verb == "cables":
        if len(rest) != len(LINKS) or not set(rest) <= set(CABLES):
            raise ValueError(f"give each of the {len(LINKS)} links one of {', '.join(CABLES)}")
        script.setup = replace(script.setup, cables=tuple(rest))
    elif verb == "mtu":
        script.setup = replace(script.setup, mtu=int(rest[0]))
    elif verb == "fresh":
        script.fresh = True
    elif verb == "targets":
        if not rest or not set(rest) <= set(TARGETS):
            raise ValueError(f"the targets are {' and '.join(TARGETS)}")
        script.targets = tuple(rest)
    elif verb == "provision":
        script.steps += map(Command, RouterInterface(rest[0]).provision(*rest[1:2]))
    else:
        script.steps.append(_step(verb, rest, line))


def _step(verb: str, rest: list[str], line: str) -> Step:
    if (rest[0] if verb == "wire" else verb) in PROGRAMS:
        return Command(line)
    if verb in ("until", "until-mirrored", "status", "verify", "stop"):
        command, _, text = " ".join(rest).partition("~")
        if bool(text) == (verb in ("verify", "stop")):
            raise ValueError("`~ TEXT` goes with until, until-mirrored and status")
        return Check(verb, command.strip(), text.strip())
    packet, _, result = (part.split() for part in " ".join(rest).partition("=>"))
    if verb == "spread":
        return _spread(packet, result, line)
    if verb == "send":
        return SendStep(Probe.parse(packet), Expectation.parse(result) if result else None)
    if verb == "eventually":
        return SendStep(Probe.parse(packet), Expectation.parse(result), eventually=True)
    if verb == "traffic":
        return TrafficStep(Probe.parse(packet), Expectation.parse(result))
    raise ValueError(f"no line starts with {verb}")


def _spread(packet: list[str], result: list[str], line: str) -> SpreadStep:
    vary = packet.pop().removeprefix("vary=")
    if vary.removeprefix("inner-") not in ("from", "to", "ends", "sport", "label"):
        raise ValueError("end the packet with vary=from, to, ends, sport, label, inner-to or so")
    flags = "linux-pins", "followed", "as-linux"
    moves = None
    if result[-1].startswith("moves="):
        moves = tuple(result.pop().removeprefix("moves=").split(","))
    who, *rest = (word for word in result if word not in flags)
    pairs = [] if rest == ["one-path"] else [word.split(":") for word in rest]
    shares = tuple((name, float(percent) / 100) for name, percent in pairs)
    expected = Expectation.parse([who, "any"])
    return SpreadStep(
        Probe.parse(packet),
        vary,
        expected,
        shares,
        moves,
        line,
        *(each in result for each in flags),
    )
