"""Keeping the XDP program on its links, in a mode that works, with VLAN tags where it can see them.

All ports share one mode, because a frame that native XDP redirects to a link without native support
is dropped.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from fibmirror.errors import FibmirrorError
from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Link
from fibmirror.linux import ethtool, links
from fibmirror.linux.ethtool import Offload
from fibmirror.linux.netlink import Netlink
from fibmirror.targets.xdp import attach, features, libbpf
from fibmirror.targets.xdp.attach import GENERIC, NATIVE
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.peers import Peer, Peers

log = logging.getLogger(__name__)


class XdpPorts:
    def __init__(self, names: Sequence[str], mode: str, device: XdpDevice) -> None:
        self._names = names
        self._wanted_mode = mode
        self._device = device
        self._channel = Netlink()
        self._peers = Peers(self._channel)
        self._modes: dict[str, str] = {}
        self._refusals: dict[tuple[int, int], str] = {}  # of native mode, by link and MTU
        self._warnings: list[str] = []
        self._ever_attached = False

    def check(self) -> None:
        for name in self._names:
            body = links.existing(self._channel, name)
            link, current = links.decode_link(body), attach.attached(body)
            if link.kind == "vlan":
                raise FibmirrorError(f"{name} is a VLAN; give the link under it as the --port")
            if link.master_kind == "bond":
                raise FibmirrorError(f"{name} is a member of a bond; give the bond as the --port")
            if not link.mac or link.vrf_table or link.index > lib.MAX_IFINDEX:
                raise FibmirrorError(f"{name} is not an Ethernet port; leave it out")
            if current and not current.is_ours:
                raise FibmirrorError(
                    f"{name} runs another XDP program (id {current.program_id}); "
                    f"remove that with `ip link set {name} xdp off`"
                )

    def open(self) -> None:
        """The links are the operator's own."""

    def start(self, wake: Callable[[], None]) -> None:
        """Everything that matters here shows in link events or is polled."""

    def close(self) -> None:
        self._channel.close()

    def tend(self, state: KernelState, filled: bool) -> None:
        ports = [x for x in state.links.values() if {x.name, *x.altnames} & set(self._names)]
        carriers = {
            port: [x for x in state.links.values() if x.master == port.index]
            if port.kind == "bond"
            else [port]
            for port in ports
        }
        peers = {
            link: self._peers.of(link.index)
            for members in carriers.values()
            for link in members
            if link.kind == "veth"
        }
        tagged = {link.parent for link in state.links.values() if link.vlan}
        wanted = {}
        for port, members in carriers.items():
            causes = [self._stripping(x, peers, port.index in tagged) for x in (port, *members)]
            wanted[port.index] = Port(port.index, next(filter(None, causes), ""))
        state.ports.become(wanted)

        found = {name for port in ports for name in (port.name, *port.altnames)}
        self._warnings = [f"port {name} is gone" for name in self._names if name not in found]
        if filled:
            self._device.vouch()
            self._attach_all(carriers, peers)
            if not self._ever_attached:
                self._remove_leftovers(state.links.keys() - wanted.keys())
            self._ever_attached = True

    def _remove_leftovers(self, links_but_ports: set[int]) -> None:
        """An earlier controller's program would go on forwarding by routes that nobody updates."""
        others = filter(None, (links.get(self._channel, index) for index in links_but_ports))
        for name in attach.remove_ours(self._channel, others):
            log.warning(
                "removed an earlier controller's program from %s, which is not a port", name
            )

    def _stripping(self, link: Link, peers: dict[Link, Peer | None], has_vlans: bool) -> str:
        with suppress(OSError):
            if not ethtool.turn_off(link.name, Offload.RX_VLAN) and link.kind != "bond":
                return f"the driver of {link.name} will not stop stripping VLAN tags"
        if not has_vlans or link not in peers:
            return ""
        peer = peers[link]
        if peer is None:
            return f"the veth peer of {link.name} may hide VLAN tags, and cannot be seen from here"
        if peer.defers_tags:
            return f"its veth peer hides VLAN tags; run `ethtool -K {peer.name} txvlan off` there"
        return ""

    def _attach_all(self, carriers: dict[Link, list[Link]], peers: dict[Link, Peer | None]) -> None:
        self._modes.clear()
        obstacle = ""
        if self._wanted_mode == "auto":
            causes = [_veth_obstacle(link, peer) for link, peer in peers.items()]
            causes += [self._refusals.get((port.index, port.mtu), "") for port in carriers]
            obstacle = next(filter(None, causes), "")
        if self._wanted_mode != GENERIC and not obstacle:
            obstacle = self._attach_native(carriers)
            if not obstacle:
                return
            if self._wanted_mode == NATIVE:
                self._fail(f"{obstacle}; use --xdp-mode auto or generic")
        if obstacle:
            self._warnings.append(f"XDP runs in generic mode, which is slower, because {obstacle}")
        for port in carriers:
            try:
                self._attach(port, GENERIC)
            except OSError as error:
                self._fail(f"cannot attach XDP to {port.name}: {error.strerror}; leave it out")

    def _attach_native(self, carriers: dict[Link, list[Link]]) -> str:
        for port, members in carriers.items():
            try:
                changed = self._attach(port, NATIVE)
            except OSError as error:
                cause = f"{port.name} refused native mode ({error.strerror})"
            else:
                drivers = (link for link in members if changed and link.kind != "veth")
                if all(features.can_redirect(link.index) for link in drivers):
                    continue
                cause = f"the driver of {port.name} cannot redirect in native mode"
            self._refusals[port.index, port.mtu] = cause
            return cause
        return ""

    def _attach(self, port: Link, mode: str) -> bool:
        """False if there was nothing to do."""
        body = links.get(self._channel, port.index)
        if body is None:
            return False
        current, fd = attach.attached(body), self._device.program_fd
        changed = current != (mode, libbpf.program_identity(fd)[0])
        if changed and current and not current.is_ours:
            self._warnings.append(f"{port.name} runs another XDP program in place of ours")
            return False
        if current and current.mode != mode:
            attach.set_program(self._channel, port.index, -1, current.mode)
        if changed:
            attach.set_program(self._channel, port.index, fd, mode)
        self._modes |= dict.fromkeys((port.name, *port.altnames), mode)
        return changed

    def _fail(self, message: str) -> None:
        """At the start this ends the controller. Later the other ports carry on."""
        if not self._ever_attached:
            raise FibmirrorError(message)
        self._warnings.append(message)

    def set_carrier(self, name: str, up: bool) -> None:
        raise FibmirrorError(f"the carrier of {name} is its driver's to report; use `ip link set`")

    def describe(self, state: KernelState) -> list[dict[str, object]]:
        return [
            {"name": name, "up": state.is_live(name), "mode": self._modes.get(name)}
            for name in self._names
        ]

    def warnings(self) -> list[str]:
        return self._warnings


def _veth_obstacle(link: Link, peer: Peer | None) -> str:
    if peer is None:
        return f"the veth peer of {link.name} cannot be seen from here; see --xdp-mode native"
    if peer.defers_checksums or not peer.takes_redirects:
        return f"the veth peer of {link.name} needs `ethtool -K {peer.name} gro on tx off`"
    return ""
