"""Generates lone packets of every kind, and whole TCP and UDP conversations."""

import struct
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

from differential.outcome import Outcome
from differential.plan import FAMILIES
from differential.probe import Probe
from differential.rulesets.scene import CLASSES, SIZES, TRANSPORT_PORTS, TTLS, Scene

FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
_UNREACHABLE = {4: (3, 3), 6: (1, 4)}
_ICMP_TYPES = {4: (0, 3, 8, 11), 6: (1, 3, 128, 129)}
_HEADERS = {4: 40, 6: 60}


class Turn(NamedTuple):
    probe: Probe
    steady: bool = False  # it neither opens nor closes its flow, and has nothing wrong with it


Conversation = Generator[Turn, Outcome, None]


def _between(scene: Scene) -> Probe:
    rng, family = scene.rng, scene.rng.choice(FAMILIES)
    while True:
        source, to = rng.sample(scene.hosts[family], 2)
        into = scene.way_to(source)
        if into not in scene.ports or scene.chance(0.1):
            into = rng.choice(scene.ports)
        if into and (into != scene.way_to(to) or scene.chance(0.1)):
            break
    return Probe(
        into,
        to,
        source,
        ttl=rng.choice((64, 64, *TTLS)),
        tos=rng.choice((0, 0, *CLASSES)),
        sport=rng.choice(TRANSPORT_PORTS),
        dport=rng.choice(TRANSPORT_PORTS),
        size=rng.choice(SIZES),
    )


def lone(scene: Scene) -> Probe:
    rng, probe = scene.rng, _between(scene)
    kind = rng.choices(("udp", "tcp", "icmp", "47", "fragment", "extra"), (36, 40, 16, 3, 4, 1))[0]
    if kind == "tcp":
        flags = rng.choice((SYN, SYN, SYN, SYN | ACK, ACK | PSH, RST, FIN | ACK, 0, 0x3F))
        return replace(probe, proto=kind, flags=flags, seq=rng.choice((1, 5000)))
    if kind == "icmp":
        icmp_type = rng.choice(_ICMP_TYPES[probe.family])
        return replace(probe, proto=kind, type=icmp_type, code=rng.choice((0, 0, 1, 3, 4)))
    if kind == "fragment":
        # A size that is no multiple of 8 would be refused, and the two never make a whole.
        return replace(
            probe, fragment=rng.choice(("first", "later")), size=1288 - probe.family % 3 * 4
        )
    if kind == "extra" and probe.family == 6:
        return replace(probe, extra="destination-options")
    return replace(probe, proto=kind if kind == "47" else "udp", df=rng.randrange(2))


def _answer(scene: Scene, request: Probe, seen: Outcome) -> Probe:
    """To the packet as it left, which NAT may have changed."""
    into, source, to = scene.way_to(request.to), request.to, request.sender
    ports = request.sport, request.dport
    for frame in seen.passed_on[:1]:
        into, source, to = frame.interface, frame.destination, frame.source
        ports = struct.unpack_from("!HH", frame.packet, 20 if request.family == 4 else 40)
    if into is None or scene.chance(0.1):
        into = scene.rng.choice(scene.ports)
    return replace(request, into=into, source=source, to=to, sport=ports[1], dport=ports[0])


def _error(scene: Scene, back: Probe) -> Turn:
    """From a router on the way, about the packet that `back` would answer."""
    quoted = replace(back, source=back.to, to=back.sender, sport=back.dport, dport=back.sport)
    kind, code = _UNREACHABLE[back.family]
    fields = {"proto": "icmp", "type": kind, "code": code, "sport": 0, "dport": 0}
    source = scene.host(back.family)
    return Turn(replace(back, source=source, inner=replace(quoted, size=0), **fields))  # type: ignore[arg-type]


def conversations(scene: Scene, ports: Iterator[int], count: int) -> list[Conversation]:
    """Each has a source port of its own, so NAT never has to pick another."""
    firsts = (replace(_between(scene), sport=next(ports), ttl=64) for _ in range(count))
    return [(_tcp if scene.chance(0.65) else _udp)(scene, each) for each in firsts]


def _udp(scene: Scene, out: Probe) -> Conversation:
    back = _answer(scene, out, (yield Turn(out)))
    for each in (back, out, back, out, back, out, back):
        if scene.chance(0.08):
            yield (
                _error(scene, back)
                if scene.chance(0.5)
                else Turn(replace(each, damage="transport"))
            )
        else:
            yield Turn(replace(each, size=scene.rng.choice(SIZES)), steady=True)


def _tcp(scene: Scene, first: Probe) -> Conversation:
    rng = scene.rng
    ends = [replace(first, proto="tcp")] * 2
    sequence = [rng.getrandbits(31), rng.getrandbits(31)]

    def segment(side: int, flags: int) -> Probe:
        probe = replace(ends[side], flags=flags, seq=sequence[side], size=rng.choice(SIZES[:4]))
        probe = replace(probe, ack=sequence[1 - side] if flags & ACK else 0)
        sequence[side] += probe.size - _HEADERS[probe.family] + bool(flags & (SYN | FIN))
        return probe

    ends[1] = _answer(scene, ends[0], (yield Turn(segment(0, SYN))))
    yield Turn(segment(1, SYN | ACK))
    yield Turn(segment(0, ACK | PSH))
    for turn in range(6):
        if scene.chance(0.08):
            broken = replace(segment(turn % 2, ACK | PSH), damage="transport")
            yield _error(scene, ends[1]) if scene.chance(0.5) else Turn(broken)
        else:
            yield Turn(segment(turn % 2, ACK | PSH), steady=True)
    closer = rng.randrange(2)
    if scene.chance(0.3):
        yield Turn(segment(closer, RST | ACK))
        return
    for side, flags in (
        (closer, FIN | ACK),
        (1 - closer, ACK),
        (1 - closer, FIN | ACK),
        (closer, ACK),
    ):
        yield Turn(segment(side, flags | PSH))
