"""A switch's ports in the kernel: their netdevs, and the carrier of the links behind them."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from fibmirror.errors import FibmirrorError
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Link, Port
from fibmirror.linux import ethtool, links
from fibmirror.linux.netlink import Netlink
from fibmirror.options import SwitchPort
from fibmirror.targets.p4runtime import netdevs
from fibmirror.targets.p4runtime.side import Side


class SwitchPorts:
    def __init__(self, ports: Sequence[SwitchPort]) -> None:
        self._ports = ports
        self.far_ends = {port.number: netdevs.far_end(port.name) for port in ports}
        self._channel = Netlink()
        self._sides = {port.namespace: Side(port.namespace) for port in ports if port.link}
        self._prepared: dict[SwitchPort, int] = {}
        self._warnings: list[str] = []

    def check(self) -> None:
        for port in self._ports:
            if port.link:
                channel = self._sides[port.namespace].channel()
                if channel is None:
                    raise FibmirrorError(
                        f"cannot enter namespace {port.namespace}; see `ip netns`, and run as root"
                    )
                links.existing(channel, port.link, port.namespace)
        for port in self._ports:
            netdevs.check(self._channel, port.name)

    def open(self) -> None:
        for port in self._ports:
            netdevs.ensure(self._channel, port.name)
        self._follow_carriers()

    def _prepare_wire(self, port: SwitchPort, wire: Link) -> None:
        # BMv2 would be handed merged segments that are larger than any MTU.
        with self._sides[port.namespace].entered():
            ethtool.turn_off(wire.name, ethtool.Offload.GRO)
        # In our namespace the kernel would answer ARP for the port's addresses with the wire's MAC.
        if not port.namespace:
            netdevs.silence(self._channel, wire)
        self._prepared[port] = wire.index

    def start(self, wake: Callable[[], None]) -> None:
        for side in self._sides.values():
            side.watch(wake)

    def close(self) -> None:
        for side in self._sides.values():
            side.close()
        self._channel.close()

    def _follow_carriers(self) -> None:
        """A veth has carrier while its far end is up."""
        self._warnings = []
        for port in self._ports:
            there = self._sides[port.namespace].channel() if port.link else None
            wire = _find(there, port.link) if there else None
            if wire is None:
                self._prepared.pop(port, None)
            if wire and wire.index != self._prepared.get(port):
                with suppress(OSError):
                    self._prepare_wire(port, wire)
            if wire and not wire.up:
                self._warnings.append(
                    f"{wire.name} is set down, and BMv2 reads no port until it is up again; "
                    f"to close a port, set {port.name} or the far end of the cable down"
                )
            live = not port.link or (wire is not None and wire.up and wire.carrier)
            far = _find(self._channel, self.far_ends[port.number])
            if far and far.up != live:
                on, off = (links.IFF_UP, 0) if live else (0, links.IFF_UP)
                with suppress(OSError):
                    links.change(self._channel, far.index, on=on, off=off)
                # Asking makes the kernel act on the carrier now, and not within a second.
                links.get(self._channel, port.name)

    def tend(self, state: KernelState, filled: bool) -> None:
        self._follow_carriers()
        found = {port: state.link_named(port.name) for port in self._ports}
        state.ports.become({link.index: Port(port.number) for port, link in found.items() if link})
        self._warnings += [
            f"port {port.name} is gone; restart `fibmirror run` to make it again"
            for port, link in found.items()
            if link is None
        ]

    def set_carrier(self, name: str, up: bool) -> None:
        raise FibmirrorError(f"port {name} has the carrier of its link")

    def describe(self, state: KernelState) -> list[dict[str, object]]:
        return [
            {"name": port.name, "up": state.is_live(port.name), "number": port.number}
            for port in self._ports
        ]

    def warnings(self) -> list[str]:
        return self._warnings


def _find(channel: Netlink, name: str) -> Link | None:
    body = links.get(channel, name)
    return links.decode_link(body) if body else None
