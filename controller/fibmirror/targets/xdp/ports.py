"""Keeps the XDP program on its links, each in a mode that works, and tells it what they can do.

A port's mode follows from its own facts alone, so a restart or another port changes none. All that
may reset a link is done in one go, so that it loses its carrier once.

Requests wait for the RTNL, so a thread makes them. It goes by a copy of the links, and holds the
device's `stays_open`, which also keeps two threads from sharing the socket.
"""

import errno
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from fibmirror.config.patterns import is_pattern
from fibmirror.config.ports import PortList
from fibmirror.errors import FibmirrorError
from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Link
from fibmirror.netlink import links
from fibmirror.netlink.framing import Netlink
from fibmirror.process.pacing import to_its_end
from fibmirror.sync.target import PortState
from fibmirror.targets.originals import LinkPlace, Originals
from fibmirror.targets.xdp import advice, attach, libbpf, plan, uppers
from fibmirror.targets.xdp.attach import GENERIC, NATIVE
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.losses import Losses
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.resets import Restorer
from fibmirror.targets.xdp.survey import Facts, PortSurvey

log = logging.getLogger(__name__)


def unfit(link: Link) -> str:
    """Why the link cannot be a port, with the remedy."""
    if link.kind == "vlan":
        return f"{link.name} is a VLAN; give the link under it as the --port"
    if link.master_kind == "bond":
        return f"{link.name} is a member of a bond; give the bond as the --port"
    if not link.mac or link.vrf_table or link.index > lib.MAX_IFINDEX:
        return f"{link.name} is not an Ethernet port; leave it out"
    return ""


def hosts(port: Facts, mode: str) -> tuple[Facts, ...]:
    """The links to attach to. Generic XDP on a bond would run after Linux has taken the tag out."""
    return (port,) if mode == NATIVE else port.wires


class XdpPorts:
    def __init__(self, wanted: PortList, device: XdpDevice) -> None:
        self._wanted = wanted
        self._former = wanted  # whose links keep the program until `release`
        self._wanted_mode = wanted.options.xdp_mode
        self._wake: Callable[[], None] = lambda: None
        self._device = device
        self._channel = Netlink()
        self._originals = Originals("xdp")
        self._survey = PortSurvey(self._channel, self._originals)
        self._restorer = Restorer()
        self._ports: list[Facts] = []
        self._modes: dict[int, str] = {}
        self._refusals: dict[tuple[int, ...], str] = {}  # of native mode
        self._hosts: set[int] = set()  # the links that we have put the program on
        self._losses = Losses()
        self._warnings: list[str] = []  # as they are gathered
        self._published: list[str] = []
        self._ever_attached = False

    def check(self) -> None:
        """A port may be absent. If all are, and no earlier program needs us, it is a mistake."""
        names = [port for port in self._wanted.from_settings if not is_pattern(port)]
        are_all = len(names) == len(self._wanted.options.ports)
        if names and are_all and not any(links.get(self._channel, name) for name in names):
            running = filter(None, map(attach.attached, links.dump(self._channel)))
            if not any(each.is_ours for each in running):
                links.existing(self._channel, names[0])
        self._check_fit(names)

    def _check_fit(self, names: Sequence[str]) -> None:
        for body in filter(None, (links.get(self._channel, name) for name in names)):
            if cause := unfit(links.decode_link(body)):
                raise FibmirrorError(cause)
        for body in attach.with_members(self._channel, names):
            if (current := attach.attached(body)) and not current.is_ours:
                raise FibmirrorError(advice.foreign(links.decode_link(body), current))

    def open(self) -> None:
        """The links are the operator's own, and one of them may have a program to adopt."""
        every = list(map(links.decode_link, links.dump(self._channel)))
        self._device.ports = self._wanted.names_among(every)

    async def change(self, wanted: PortList) -> list[str]:
        def check() -> None:
            for name in wanted.newly_added(self._wanted):
                links.existing(self._channel, name)
            self._check_fit([name for name in wanted.names if name not in self._wanted.names])

        async with self._device.stays_open:
            await to_its_end(check)
            self._wanted = wanted
        self._wake()
        return []

    def release(self) -> None:
        self._former = self._wanted
        self._wake()

    def start(self, wake: Callable[[], None]) -> None:
        """All else that matters here shows in link events or is polled."""
        self._device.on_new_program = self._wake = wake

    def close(self) -> None:
        self._restorer.close()
        self._channel.close()

    async def reconcile(self, state: KernelState, filled: bool) -> None:
        async with self._device.stays_open:
            ports = await to_its_end(self._reconcile, dict(state.links), filled)
            state.ports.become(ports)
            wires = {x.link.index: [wire.link.index for wire in x.wires] for x in self._ports}
            self._device.limits.set_uppers(uppers.of(state, wires))
            self._published = [*self._warnings, *self._advice(state)]

    def _reconcile(self, every: Mapping[int, Link], filled: bool) -> dict[int, Port]:
        self._warnings = []
        named = list(filter(self._wanted.takes, every.values()))
        self._warnings += self._absences(named)
        self._warnings += filter(None, map(unfit, named))
        served = {link.index for link in named}
        if (former := self._former) is not self._wanted:
            named += (x for x in every.values() if x.index not in served and former.takes(x))
        fit = [link for link in named if not unfit(link)]

        self._read_ports(fit, every.values())
        first = filled and not self._ever_attached
        if filled:
            self._device.grant_lease()
            try:
                # The second time is for a port that had to make way for one below it.
                for _ in range(2):
                    if not self._set_up(every):
                        break
                    self._read_ports(fit, every.values())
                self._ever_attached = True
            except OSError as error:
                # A link is not touched until what its reset would delete has been read.
                self._warnings.append(f"the ports are not set up yet: {error.strerror or error}")
        if first:
            self._restorer.wait()
        return {
            x.link.index: Port(x.link.index, self._why_not_offloaded(x))
            for x in self._ports
            if x.link.index in served
        }

    def _absences(self, named: list[Link]) -> Iterator[str]:
        found = {name for link in named for name in (link.name, *link.altnames)}
        yield from (advice.absent(name) for name in self._wanted.names if name not in found)
        for pattern in self._wanted.patterns:
            if not any(self._wanted.matches(pattern, link) for link in named):
                yield advice.unmatched(pattern)

    def _read_ports(self, fit: list[Link], every: Collection[Link]) -> None:
        """Reads the ports, and has the program go by what they are now."""
        before, self._ports = self._ports, self._survey.ports(fit, every)
        self._device.ports = [port.link.name for port in self._ports]
        self._modes = {x.link.index: mode for x in self._ports if (mode := self._running(x))}
        limits, cpus = self._device.limits, libbpf.possible_cpus()
        limits.set_refusals(
            {x.link.index: plan.egress(x, self._modes.get(x.link.index), cpus) for x in self._ports}
        )
        self._set_traits()
        for port in self._ports:
            if port not in before:
                limits.forget([each.link.index for each in (port, *port.wires)])
        tags = any(plan.hidden_tags(x) and self._mode(x) == GENERIC for x in self._ports)
        self._device.tracer.watch([port.link.index for port in self._ports], tags=tags)

    def _set_traits(self) -> None:
        """Until a port is in the mode that it is to have, its frames may be of either kind."""
        traits = {}
        for port in self._ports:
            present = self._modes.get(port.link.index)
            traits[port.link.index] = 0  # a bond is listed too, for its carrier
            for wire in port.wires:
                bits = plan.traits(port, wire, self._mode(port))
                bits |= plan.traits(port, wire, present) if present else 0
                # A veth has the switch, and leaves its peer's tags where they are.
                strips = wire in plan.stripping(port) and wire.link.kind != "veth"
                traits[wire.link.index] = bits | (lib.HIDDEN_TAG if strips else 0)
        self._device.limits.set_traits(traits)

    def _running(self, port: Facts) -> str | None:
        """The mode in which our own program is on the port."""
        ours = libbpf.program_identity(self._device.program_fd)[0]
        for mode in (NATIVE, GENERIC):
            if (found := hosts(port, mode)) and all(x.attached == (mode, ours) for x in found):
                return mode
        return None

    def _obstacle(self, port: Facts) -> str:
        """Why the port is in generic mode although that was not asked for."""
        if self._wanted_mode == GENERIC:
            return ""
        auto = self._wanted_mode == "auto"
        known = plan.native_obstacle(port) if auto else plan.drops_long_frames(port)
        return known or self._refusals.get(_circumstances(port), "")

    def _mode(self, port: Facts) -> str:
        return GENERIC if self._wanted_mode == GENERIC or self._obstacle(port) else NATIVE

    def _why_not_offloaded(self, port: Facts) -> str:
        """Why nothing that comes in on the port can be offloaded."""
        cause, semicolon, remedy = plan.hidden_tags(port).partition("; ")
        if cause and self._mode(port) == NATIVE:
            return f"{cause}; {remedy or '--xdp-mode auto offloads its untagged frames'}"
        if cause and (failure := self._device.tracer.failure):
            return f"{cause}, and we cannot trace the kernel ({failure}){semicolon}{remedy}"
        return ""

    def _set_up(self, every: Mapping[int, Link]) -> bool:
        """False if there was nothing to do."""
        due = [port for port in self._ports if plan.stripping(port) or self._lacks_program(port)]
        wanted = {each.link.index for port in self._ports for each in (port, *port.wires)}
        # An earlier controller's program would go on forwarding by routes that nobody updates.
        suspects = (self._hosts if self._ever_attached else every.keys()) - wanted
        altered = {each.site.index for each in self._originals} - wanted
        found = {index: links.get(self._channel, index) for index in suspects | altered}
        leftovers = [
            x for index, x in found.items() if x and (attach.attached(x) or index in altered)
        ]
        changed = [each.link for port in due for each in (port, *port.wires)]
        with self._restorer.around([*changed, *map(links.decode_link, leftovers)]):
            try:
                for name in attach.remove_ours(self._channel, leftovers):
                    level = logging.INFO if self._ever_attached else logging.WARNING
                    log.log(level, "removed the XDP program from %s, which is not a port", name)
            except FibmirrorError as error:
                self._fail(str(error))
            for done in self._originals.put_back(lambda each: each.site.index in altered):
                log.info("%s", done)
            for port in sorted(due, key=plan.is_stacked):
                self._set_up_port(port)
        self._hosts = wanted
        return bool(due)

    def _lacks_program(self, port: Facts) -> bool:
        for each in (port, *port.wires):
            if each.attached and not each.attached.is_ours:
                self._warnings.append(advice.foreign(each.link, each.attached))
                return False
        mode = self._mode(port)
        return self._modes.get(port.link.index) != mode and bool(hosts(port, mode))

    def _set_up_port(self, port: Facts) -> None:
        name = port.link.name
        for wire in plan.stripping(port):
            with suppress(OSError):
                self._originals.turn_off(
                    LinkPlace(wire.link.index), name, wire.link.name, plan.STRIPPING
                )
        if self._lacks_program(port) and self._mode(port) == NATIVE:
            try:
                self._attach(port, NATIVE)
                return
            except OSError as error:
                cause = f"{name} refused native mode ({error.strerror})"
                if self._wanted_mode == NATIVE and error.errno != errno.ENODEV:
                    self._fail(f"{cause}; use --xdp-mode auto or generic", port)
                self._refusals[_circumstances(port)] = cause
                self._set_traits()
        elif not self._lacks_program(port):
            return
        try:
            self._attach(port, GENERIC)
        except OSError as error:
            if error.errno != errno.ENODEV:
                self._fail(f"cannot attach XDP to {name}: {error.strerror}; leave it out", port)

    def _attach(self, port: Facts, mode: str) -> None:
        targets = {each.link.index for each in hosts(port, mode)}
        for index in dict.fromkeys(each.link.index for each in (port, *port.wires)):
            body = links.get(self._channel, index)
            current = attach.attached(body) if body else None
            if current and (current.mode != mode or index not in targets):
                self._set_program(index, -1, current.mode)
        # generic_xdp_install turns these off, and nothing turns them on again.
        for wire in port.wires if mode == GENERIC else ():
            merging = wire.offloads.changeable & plan.MERGING
            self._originals.note_features(LinkPlace(wire.link.index), port.link.name, merging)
        for index in targets:
            self._set_program(index, self._device.program_fd, mode)

    def _set_program(self, index: int, fd: int, mode: str) -> None:
        try:
            attach.set_program(self._channel, index, fd, mode)
        except FileExistsError:
            # A link above it has a program. If that is a port of ours, it gets it back afterwards.
            above = (x.link for x in self._ports if plan.is_stacked(x) and x.link.kind != "bond")
            bodies = (links.get(self._channel, x.index) for x in above if x.index != index)
            with suppress(FibmirrorError):
                attach.remove_ours(self._channel, filter(None, bodies))
            attach.set_program(self._channel, index, fd, mode)

    def _fail(self, message: str, port: Facts | None = None) -> None:
        """At the start this ends the controller, unless the settings do not name that port."""
        names = {port.link.name, *port.link.altnames} if port else None
        is_named = names is None or not names.isdisjoint(self._wanted.from_settings)
        if is_named and not self._ever_attached:
            raise FibmirrorError(message)
        self._warnings.append(message)

    def _advice(self, state: KernelState) -> Iterator[str]:
        limits, tracer = self._device.limits, self._device.tracer
        tagged = {link.parent for link in state.links.values() if link.vlan}
        for port in self._ports:
            index = port.link.index
            if port.wires and (cause := self._obstacle(port)):
                yield advice.generic_mode(port, cause)
            if (
                index in tagged
                and (cause := plan.hidden_tags(port))
                and not self._why_not_offloaded(port)
            ):
                yield f"tagged frames from {port.link.name} are punted, because {cause}"
            yield from self._losses.review(port, limits, tracer.lost(index), time.monotonic())
            for wire in port.wires:
                if limits.met_unfinished(wire.link.index):
                    yield advice.unfinished(wire)
        yield from advice.ways_out(self._ports, self._modes)
        if tracer.failure:
            yield advice.untraced(tracer.failure)

    def failing(self) -> set[str]:
        """The kernel is the first to know of a failed link."""
        return set()

    def set_carrier(self, name: str, up: bool) -> None:
        raise FibmirrorError(f"the carrier of {name} is its driver's to report; use `ip link set`")

    def describe(self, state: KernelState) -> list[PortState]:
        indexes = {n: x.link.index for x in self._ports for n in (x.link.name, *x.link.altnames)}
        return [
            {
                "name": name,
                "up": state.is_live(name),
                "mode": self._modes.get(indexes.get(name, 0)),
                "lost": self._device.tracer.lost(indexes[name]) if name in indexes else {},
            }
            for name in self._wanted.names_among([port.link for port in self._ports])
        ]

    def warnings(self) -> list[str]:
        return [*dict.fromkeys(self._published), *self._restorer.warnings()]


def _circumstances(port: Facts) -> tuple[int, ...]:
    """While these stay the same, a driver that refused native mode would refuse it again."""
    return port.link.index, port.link.mtu, *(each.link.index for each in port.members)
