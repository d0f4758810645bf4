"""Keeps a netdev for each of a switch's ports, with the carrier of the link behind it."""

import asyncio
import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from fibmirror.config.options import SwitchPort
from fibmirror.config.patterns import wires_of
from fibmirror.config.ports import PortList
from fibmirror.errors import FibmirrorError, unknown
from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Link
from fibmirror.netlink import ethtool, links, netns
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.veths import Veths
from fibmirror.process.pacing import to_its_end
from fibmirror.sync.target import PortState
from fibmirror.targets.originals import LinkPlace, Originals
from fibmirror.targets.p4runtime import jumbo, matching, netdevs, shared_routes
from fibmirror.targets.p4runtime.gnmi import Gnmi
from fibmirror.targets.p4runtime.side import WireNamespace

log = logging.getLogger(__name__)


class SwitchPorts:
    """A port has the carrier of its `@IFACE`, or else what gNMI says, or else what it was set to.

    The carrier is the state of the far end, and so outlasts the controller.

    Requests wait for the RTNL, so once the mirror runs they are made in threads, one at a time.
    """

    def __init__(
        self,
        ports: Sequence[SwitchPort],
        gnmi: Gnmi | None = None,
        safe_mtu: int | None = None,
        *,
        keep_mtu: bool = False,
        wanted: PortList | None = None,
    ) -> None:
        """`ports` are those that are given by name, and `wanted` adds its patterns."""
        self._named = list(ports)
        self._ports = list(ports)
        self._wanted = wanted
        self._cpu_port: int | None = None
        self._originals = Originals("p4")
        self._unmatched: list[str] = []  # warnings about the patterns
        self._udev: asyncio.Future[None] | None = None
        self._is_watching = False
        self._turn = asyncio.Lock()
        self._state = KernelState()  # the mirror's, from the first `reconcile` on
        self.on_new_far_ends: Callable[[], None] = lambda: None
        self._gnmi = gnmi
        self._safe_mtu = safe_mtu
        self._keep_mtu = keep_mtu
        self._refused_mtus: dict[str, int] = {}
        self._channel = Netlink()
        self._sides: dict[str, WireNamespace] = {}
        self._prepared: dict[SwitchPort, int] = {}
        self._wire_warnings: list[str] = []
        self._warnings: list[str] = []
        self._new: list[str] = []  # netdevs that we have made, until udev and the start are over
        self._live: dict[str, bool] = {}  # the carriers as they were last set
        self._asked: dict[str, bool] = {}  # those that the next `reconcile` is to set
        self._wake: Callable[[], None] = lambda: self._follow_carriers(self._take_news())

    @property
    def far_ends(self) -> dict[int, str]:
        """By port number, the links that punted packets are sent out of."""
        return {port.number: netdevs.far_end(port.name) for port in self._ports}

    async def resolve(self, cpu_port: int | None) -> None:
        """Asks the switch for the numbers of the ports that were given by name."""
        self._cpu_port = cpu_port
        self._named = self._ports = await self._resolved(self._named)

    async def _resolved(self, ports: list[SwitchPort]) -> list[SwitchPort]:
        if self._gnmi:
            ports = await self._gnmi.resolve(ports)
        for port in ports:
            if port.number == self._cpu_port:
                raise FibmirrorError(
                    f"--port {port.name} is the CPU port, {port.number}; remove it"
                )
        return ports

    def _side(self, namespace: str) -> WireNamespace:
        if namespace not in self._sides:
            self._sides[namespace] = side = WireNamespace(namespace)
            if self._is_watching:
                side.watch(self._wake)
        return self._sides[namespace]

    def check(self) -> None:
        """A wire may be absent. If all are, and no controller has been here, it is a mistake."""
        for port in self._ports:
            netdevs.check(self._channel, port.name)
        if any(not p.link or self._wire(p) or _find(self._channel, p.name) for p in self._ports):
            return
        for port in () if self._wanted and self._wanted.patterns else self._ports:
            self._require_wire(port)

    def _require_wire(self, port: SwitchPort) -> None:
        if (channel := self._side(port.namespace).channel()) is None:
            raise FibmirrorError(
                f"cannot enter namespace {port.namespace}; see `ip netns`, and run as root"
            )
        links.existing(channel, port.link, port.namespace)

    def absent_wires(self) -> list[str]:
        return [_absent(port) for port in self._ports if port.link and not self._wire(port)]

    def _wire(self, port: SwitchPort) -> Link | None:
        there = self._side(port.namespace).channel()
        return _find(there, port.link) if there else None

    def open(self) -> None:
        self._ports = [*self._named, *self._matched(self._named, self._wanted)]
        if self._make(self._ports):
            netdevs.await_udev()
        self._undo_udev()
        self._follow_carriers(self._take_news())

    def _make(self, ports: Sequence[SwitchPort]) -> list[str]:
        """Returns the names of the netdevs that were not there."""
        made = []
        for port in ports:
            if netdevs.ensure(self._channel, port.name):
                made.append(port.name)
                if self._source(port) == "api":
                    self._set_far_end(port, True)
        self._new += made
        return made

    def _matched(self, named: Sequence[SwitchPort], wanted: PortList | None) -> list[SwitchPort]:
        if not (wanted and wanted.patterns):
            self._unmatched = []
            return []
        wires = {x: self._side(x).link_names() for x, _ in map(wires_of, wanted.patterns)}
        own = wires.get("") or WireNamespace("").link_names()
        found, self._unmatched = matching.ports_of_patterns(wanted, named, wires, set(own))
        return found

    async def change(self, wanted: PortList) -> list[str]:
        named = wanted.options.switch_ports()
        unchanged = self._wanted is not None and named == self._wanted.options.switch_ports()
        named = self._named if unchanged else await self._resolved(named)
        async with self._turn:
            self._follow_namespaces(named, wanted)
            ports = await to_its_end(self._checked, named, wanted)
            before = {port.name for port in self._ports}
            shared_routes.check(self._state, before - {port.name for port in ports})
            made = await self._become(ports, repair=True)
            self._named, self._wanted = named, wanted
        if self._gnmi and not unchanged:
            self._gnmi.watch(self._wake)
        if self._udev:
            await asyncio.shield(self._udev)
        return [f"made the netdev {name} again" for name in made if name in before]

    def _checked(self, named: list[SwitchPort], wanted: PortList) -> list[SwitchPort]:
        for port in named:
            netdevs.check(self._channel, port.name)
            if port.link and self._wanted and port.name in wanted.newly_added(self._wanted):
                self._require_wire(port)
        return [*named, *self._matched(named, wanted)]

    def _follow_namespaces(self, ports: Sequence[SwitchPort], wanted: PortList | None) -> None:
        """Opens what a thread will use, since only the loop can begin to watch a socket."""
        for port in ports:
            if port.link:
                self._side(port.namespace)
        for namespace, _ in map(wires_of, wanted.patterns if wanted else ()):
            self._side(namespace)
        for side in self._sides.values():
            side.follow_name()

    def release(self) -> None:
        """A port has gone at once, as a link that fails does. Linux could not carry its traffic."""

    async def _become(self, ports: list[SwitchPort], *, repair: bool = False) -> list[str]:
        """With `repair`, also makes the netdevs that someone has deleted."""
        before, names = self._ports, {port.name for port in ports}

        def make() -> list[str]:
            gone = [x for x in ports if repair and not _find(self._channel, x.name)]
            return self._make([x for x in ports if x not in before or x in gone])

        if made := await to_its_end(make):
            self._udev = asyncio.get_running_loop().run_in_executor(None, netdevs.await_udev)
            self._udev.add_done_callback(lambda _: self._wake())
        self._ports = ports
        self.on_new_far_ends()
        for port in (each for each in before if each not in ports):
            await to_its_end(self._give_up, port, keep_netdev=port.name in names)
        self._wake()
        return made

    def _give_up(self, port: SwitchPort, *, keep_netdev: bool) -> None:
        if not keep_netdev:
            netdevs.remove(self._channel, port.name)
        for state in (self._live, self._asked, self._refused_mtus):
            state.pop(port.name, None)
        self._prepared.pop(port, None)
        for done in self._originals.put_back(lambda each: each.port == port.name):
            log.info("%s", done)

    async def _follow_patterns(self) -> None:
        if not (self._wanted and self._wanted.patterns):
            return
        ports = [*self._named, *await to_its_end(self._matched, self._named, self._wanted)]
        try:
            if ports != self._ports:
                await self._become(ports)
        except FibmirrorError as error:
            self._unmatched.append(str(error))

    def _undo_udev(self) -> None:
        for name in self._new:
            netdevs.clear_loose_rp_filter(name)

    def _prepare_wire(self, port: SwitchPort, wire: Link) -> None:
        # BMv2 would be handed merged segments that are larger than any MTU.
        with self._side(port.namespace).entered():
            site = LinkPlace(wire.index, False, port.namespace, netns.cookie())
            self._originals.turn_off(site, port.name, wire.name, ["rx-gro"])
        # It would also copy a checksum that the sender has left to its link.
        if wire.kind == "veth" and (there := self._side(port.namespace).channel()):
            entered = self._side(port.namespace).entered()
            with suppress(OSError), entered, Veths(there).at_peer(wire.index) as peer:
                name = links.decode_link(peer).name
                checksums = [x for x in ethtool.features(name).active if "tx-checksum-" in x]
                self._originals.turn_off(replace(site, of_peer=True), port.name, name, checksums)
        # In our namespace the kernel would answer ARP for the port's addresses with the wire's MAC.
        if not port.namespace:
            self._originals.note_silencing(site, port.name, wire, netdevs.SILENCE)
            netdevs.silence(self._channel, wire)
        self._prepared[port] = wire.index

    def start(self, wake: Callable[[], None]) -> None:
        self._wake, self._is_watching = wake, True
        for side in self._sides.values():
            side.watch(wake)
        if self._gnmi:
            self._gnmi.watch(wake)

    def close(self) -> None:
        for side in self._sides.values():
            side.close()
        if self._gnmi:
            self._gnmi.close()
        self._channel.close()

    def _source(self, port: SwitchPort) -> str:
        return "link" if port.link else "gnmi" if self._gnmi and port.interface else "api"

    def _take_news(self) -> dict[SwitchPort, bool | None]:
        """The carriers that gNMI or the API gave. What comes later is for the next `reconcile`."""
        reported = {port: self._reported(port) for port in self._ports}
        self._asked.clear()
        for side in self._sides.values():
            side.dead.clear()
        return reported

    def _follow_carriers(self, reported: dict[SwitchPort, bool | None]) -> None:
        warnings: list[str] = []
        for port, live in reported.items():
            if port.link:
                self._set_far_end(port, self._follow_wire(port, warnings))
            elif live is not None:
                self._set_far_end(port, live)
        self._wire_warnings = warnings

    def _follow_wire(self, port: SwitchPort, warnings: list[str]) -> bool:
        if (wire := self._wire(port)) is None:
            self._prepared.pop(port, None)
            warnings.append(_absent(port))
            return False
        if wire.index != self._prepared.get(port):
            with suppress(OSError):
                self._prepare_wire(port, wire)
        if not wire.up:
            warnings.append(
                f"{wire.name} is set down, and BMv2 reads no port until it is up again; "
                f"to close a port, set {port.name} or the far end of the cable down"
            )
        return wire.up and wire.carrier

    def _set_far_end(self, port: SwitchPort, live: bool) -> None:
        """A veth has carrier while its far end is up."""
        self._live[port.name] = live
        far = _find(self._channel, netdevs.far_end(port.name))
        if far and far.up != live:
            on, off = (links.IFF_UP, 0) if live else (0, links.IFF_UP)
            with suppress(OSError):
                links.change(self._channel, far.index, on=on, off=off)
            # Asking makes the kernel act on the carrier now, and not within a second.
            links.get(self._channel, port.name)

    async def reconcile(self, state: KernelState, filled: bool) -> None:
        self._state = state
        async with self._turn:
            self._follow_namespaces(self._ports, self._wanted)
            await self._follow_patterns()
            is_settled = filled and (self._udev is None or self._udev.done())
            known = {port: state.link_named(port.name) for port in self._ports}
            asked = dict(self._asked)
            try:
                found = await to_its_end(self._reconcile, known, self._take_news())
            except OSError:
                self._asked = asked | self._asked
                raise
            if is_settled:
                self._new.clear()
            state.ports.become(found)

    def _reconcile(
        self, known: dict[SwitchPort, Link | None], reported: dict[SwitchPort, bool | None]
    ) -> dict[int, Port]:
        self._undo_udev()
        self._follow_carriers(reported)
        # The event of a netdev that we have just made is yet to be read.
        found = {port: link or _find(self._channel, port.name) for port, link in known.items()}
        warnings = [
            f"port {port.name} is gone; `fibmirror port add {shlex.quote(port.name)}` remakes it"
            for port, link in found.items()
            if link is None
        ]
        for link in filter(None, found.values()):
            if self._safe_mtu:
                warnings += self._limit_mtu(link, self._safe_mtu)
        self._warnings = warnings
        return {link.index: Port(port.number) for port, link in found.items() if link}

    def _limit_mtu(self, link: Link, safe: int) -> list[str]:
        """A veth cannot be made to refuse an MTU. The warning lasts until a lower one is set."""
        if self._keep_mtu and link.mtu > safe:
            return [jumbo.kept_mtu_warning(link.name, link.mtu, safe)]
        if link.mtu < safe:
            self._refused_mtus.pop(link.name, None)
        elif link.mtu > safe and (refused := netdevs.lower_mtu(self._channel, link.name, safe)):
            self._refused_mtus[link.name] = refused
        refused = self._refused_mtus.get(link.name, 0)
        return [jumbo.mtu_warning(link.name, refused, safe)] if refused else []

    def set_carrier(self, name: str, up: bool) -> None:
        by_name = {port.name: port for port in self._ports}
        if (port := by_name.get(name)) is None:
            raise FibmirrorError(unknown("port", name, by_name))
        if self._source(port) != "api":
            source = f"its link, {port.link}" if port.link else "gNMI"
            raise FibmirrorError(f"port {name} takes its carrier from {source}")
        self._asked[name] = up
        self._wake()

    def failing(self) -> set[str]:
        """The ports that are known to be dead, and whose netdevs still have carrier."""
        return {p.name for p in self._ports if self._live.get(p.name, True) and self._is_dead(p)}

    def _is_dead(self, port: SwitchPort) -> bool:
        if port.link:
            return port.link in self._side(port.namespace).dead
        return self._reported(port) is False

    def _reported(self, port: SwitchPort) -> bool | None:
        carriers = self._gnmi.carriers if self._gnmi else {}
        return carriers.get(port.interface, self._asked.get(port.name))

    def describe(self, state: KernelState) -> list[PortState]:
        return [
            {
                "name": port.name,
                "up": state.is_live(port.name),
                "number": port.number,
                "carrier_from": self._source(port),
            }
            for port in self._ports
        ]

    def warnings(self) -> list[str]:
        of_gnmi = self._gnmi.warnings() if self._gnmi else ()
        return [*self._wire_warnings, *self._warnings, *self._unmatched, *of_gnmi]


def _absent(port: SwitchPort) -> str:
    where = f" in namespace {port.namespace}" if port.namespace else ""
    return (
        f"{port.link} does not exist{where}, so port {port.name} has no carrier; "
        "it gets that as soon as the link appears"
    )


def _find(channel: Netlink, name: str) -> Link | None:
    body = links.get(channel, name)
    return links.decode_link(body) if body else None
