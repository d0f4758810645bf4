"""Reports what `run` will do to each XDP port, and what its driver cannot offload."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fibmirror.doctor.finding import NOTE, OK, WARNING, Finding
from fibmirror.netlink import links
from fibmirror.netlink.framing import Netlink
from fibmirror.targets.xdp import advice, plan, resets
from fibmirror.targets.xdp.attach import GENERIC, NATIVE
from fibmirror.targets.xdp.features import Xdp
from fibmirror.targets.xdp.survey import Facts, PortSurvey

_SEE_DRIVERS = "see docs/drivers.md"


def check(channel: Netlink, names: Sequence[str], wanted_mode: str) -> Iterator[Finding]:
    bodies = {name: links.get(channel, name) for name in names}
    yield from (Finding.of(WARNING, advice.absent(n)) for n, body in bodies.items() if not body)
    every = list(map(links.decode_link, links.dump(channel)))
    ports = PortSurvey(channel).ports(map(links.decode_link, filter(None, bodies.values())), every)
    modes, started = {}, []
    for port in ports:
        after = _with_tags_shown(port)
        obstacle = plan.native_obstacle(after) if wanted_mode == "auto" else ""
        mode = modes[port.link.index] = GENERIC if obstacle or wanted_mode == GENERIC else NATIVE
        started.append(_with_program(after) if mode == NATIVE else after)
        for wire in port.wires:
            yield from _driver(wire)
            yield from _tags(wire)
        yield from _generic(after, obstacle)
        yield from _reset(channel, port, mode)
    yield from (Finding.of(WARNING, each, _SEE_DRIVERS) for each in advice.ways_out(started, modes))


def _with_tags_shown(facts: Facts) -> Facts:
    peer = facts.peer and replace(facts.peer, defers_tags=False)
    return replace(facts, peer=peer, members=tuple(map(_with_tags_shown, facts.members)))


def _with_program(facts: Facts) -> Facts:
    """A NIC does not say what it can send until it runs a program."""
    xdp = facts.xdp
    if xdp is not None and not facts.link.kind and Xdp.SENDS not in xdp and not facts.attached:
        xdp |= Xdp.SENDS | Xdp.SENDS_PIECES
    return replace(facts, xdp=xdp, members=tuple(map(_with_program, facts.members)))


def _driver(wire: Facts) -> Iterator[Finding]:
    driver, has = wire.driver, f"{wire.link.name} has the driver {wire.driver.name}"
    if driver.run:
        yield Finding(OK, f"{has}, which has been run on Linux ({driver.run})")
    elif driver.read:
        remedy = f"it needs {driver.needs}" if driver.needs else _SEE_DRIVERS
        yield Finding(NOTE, f"{has}, which has been read and never run", remedy)
    elif not wire.link.kind:
        remedy = "watch `lost` for the port in `fibmirror status --json`"
        yield Finding(NOTE, f"the driver of {wire.link.name} has been neither read nor run", remedy)


def _tags(wire: Facts) -> Iterator[Finding]:
    name = wire.link.name
    if plan.stripping(wire):
        remedy = f"`run` does `ethtool -K {shlex.quote(name)} rxvlan off`"
        yield Finding(NOTE, f"{name} strips VLAN tags, which XDP must see", remedy)
    if wire.peer and wire.peer.defers_tags:
        remedy = f"`run` does `ethtool -K {shlex.quote(wire.peer.name)} txvlan off` there"
        yield Finding(NOTE, f"the veth peer of {name} would hide VLAN tags from XDP", remedy)


def _generic(port: Facts, obstacle: str) -> Iterator[Finding]:
    weak = [(x.link, x.peer) for x in port.wires if x.peer and x.peer.forces_generic]
    for link, peer in weak:
        finding = f"the veth peer of {link.name} forces generic XDP, which is slower"
        yield Finding(WARNING, finding, f"there, ethtool -K {shlex.quote(peer.name)} gro on tx off")
    if obstacle and not weak:
        yield Finding.of(WARNING, advice.generic_mode(port, obstacle), _SEE_DRIVERS)


def _reset(channel: Netlink, port: Facts, mode: str) -> Iterator[Finding]:
    is_native = port.attached is not None and port.attached.mode == NATIVE
    touched = port.wires if is_native != (mode == NATIVE) else plan.stripping(port)
    if not any(resets.can_reset(x.link) and not x.driver.keeps_carrier for x in touched):
        return
    finding = f"`run` may reset {port.link.name} once, which takes its carrier for some seconds"
    at_risk = resets.at_risk(channel, [each.link.index for each in (port, *port.wires)])
    if numbers := ", ".join(map(str, sorted(at_risk.hops))):
        remedy = f"Linux then deletes nexthops {numbers} and their routes, and `run` puts them back"
        yield Finding(WARNING, finding, remedy)
    else:
        yield Finding(NOTE, finding, "start it before the routing daemon, or when traffic is light")
