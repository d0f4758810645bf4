"""Sends frames into a router, and collects all that they cause.

One packet socket sits at the far end of the cables. Another taps the router's own links: it sees
what reaches the kernel, and so tells for each packet whether the data plane kept it.

Nothing here sleeps. Links keep frames in order, so a marker sent in behind the probes shows that
the router has dealt with them, and one then sent out shows that its output has arrived.
"""

import select
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from differential.divergence import Divergence
from differential.outcome import Frame, Outcome
from differential.plan import LINKS, far_end
from differential.probe import VLAN, Probe, serial_in
from differential.script import Setup
from fibmirror.mininet.namespace import Namespace

# BMv2's queues hold 64 packets and drop the rest in silence.
WINDOW = 32
PATIENCE_SECONDS = 30

_ETH_P_ALL, _SOL_PACKET, _PACKET_AUXDATA, _PACKET_IGNORE_OUTGOING = 3, 263, 8, 23
_SO_RCVBUFFORCE, _TP_STATUS_VLAN_VALID, _PACKET_VNET_HDR = 33, 0x10, 15
# IEEE 802's type for local experiments, between two addresses that nobody has.
_MARKER = bytes.fromhex("02ffffffff01 02ffffffff02 88b5")
# A NIC takes no frame for an address that is not its own.
_BROADCAST_MARKER = b"\xff" * 6 + _MARKER[6:]
_LINK_OF_FAR_END = {far_end(link): link for link in LINKS}


class Cables:
    def __init__(self, router: Namespace, wire: Namespace, setup: Setup) -> None:
        self._near, self._far = _listen(router), _listen(wire)
        with wire.entered():
            self._offloading = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._offloading.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        self._setup = setup
        self._marker = _BROADCAST_MARKER if setup.nics else _MARKER
        self._markers = 0
        self._frames: dict[int, list[Frame]] = {}
        self._delivered: dict[int, bytes] = {}
        # The links with carrier, which the owner keeps up to date.
        self.live: frozenset[str] = frozenset()

    def close(self) -> None:
        self._near.close()
        self._far.close()
        self._offloading.close()

    def exchange(self, probes: Mapping[int, Probe]) -> dict[int, Outcome]:
        """Sends probes, keyed by their serial numbers, and returns what became of each."""
        waiting = list(probes.items())
        for start in range(0, len(waiting), WINDOW):
            window = waiting[start : start + WINDOW]
            for serial, probe in window:
                self.inject(serial, probe)
            self.flush({probe.interface.link for _, probe in window})
        return self.collect(probes)

    def inject(self, serial: int, probe: Probe) -> None:
        self._frames[serial] = []
        link = probe.interface.link
        if link not in self.live and self._setup.cable(link).is_nic:
            # QEMU would keep the frame until the link is up again.
            return
        sender = self._offloading if probe.offload else self._far
        data = probe.as_offloaded(serial) if probe.offload else probe.frame(serial)
        # A link that is down, or too small for the frame, loses it as a cable would.
        with suppress(OSError):
            sender.sendto(data, (probe.via or far_end(link), 0))

    def collect(self, probes: Mapping[int, Probe]) -> dict[int, Outcome]:
        return {
            serial: Outcome(
                probe, tuple(self._frames.pop(serial)), self._delivered.pop(serial, None)
            )
            for serial, probe in probes.items()
        }

    def flush(self, used: Iterable[str] = LINKS) -> None:
        """Returns once all that was sent into the `used` links has had its effect."""
        self._pass_markers(self._far, self._near, {far_end(n) for n in self.live & set(used)})
        self._pass_markers(self._near, self._far, set(self.live))

    def _pass_markers(self, start: socket.socket, end: socket.socket, devices: set[str]) -> None:
        self._markers += 1
        head = self._marker + struct.pack("!Q", self._markers)
        waiting = {(head + name.encode()).ljust(60, b"\0"): name for name in devices}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while waiting:
            if time.monotonic() > deadline:
                links = ", ".join(sorted(waiting.values()))
                raise Divergence("stuck", f"frames that are not IP, sent on {links}, never arrive")
            for marker, name in waiting.items():
                with suppress(OSError):
                    start.sendto(marker, (name, 0))
            # A link that has just come up drops frames for a moment, so markers are repeated.
            while waiting and time.monotonic() < deadline and select.select([end], [], [], 0.2)[0]:
                for link, data in self._received(end):
                    waiting.pop(data, None)
                    self._file(end, link, data)

    def _received(self, end: socket.socket) -> Iterator[tuple[str, bytes]]:
        """Leaves out stacked devices, and those that lie before BMv2 and not behind it."""
        names = _LINK_OF_FAR_END if end is self._far else dict(zip(LINKS, LINKS, strict=True))
        return ((names[device], data) for device, data in _drain(end) if device in names)

    def _file(self, end: socket.socket, link: str, data: bytes) -> None:
        # Frames with no open serial are ARP and the like, or waited in a neighbour's queue.
        serial = serial_in(data)
        if serial is None or serial not in self._frames:
            return
        if end is self._far:
            self._frames[serial].append(Frame(link, data))
        else:
            self._delivered.setdefault(serial, data)


def _listen(namespace: Namespace) -> socket.socket:
    with namespace.entered():
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL))
    tap.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
    tap.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
    tap.setblocking(False)
    return tap


def _drain(tap: socket.socket) -> Iterator[tuple[str, bytes]]:
    while True:
        try:
            data, ancillary, _, address = tap.recvmsg(16384, 64)
        except BlockingIOError:
            return
        # The kernel takes a VLAN tag out of the frame before any tap sees it.
        status, tag, protocol = struct.unpack("I12xHH", ancillary[0][2])
        if status & _TP_STATUS_VLAN_VALID:
            data = data[:12] + struct.pack("!HH", protocol or VLAN, tag) + data[12:]
        yield address[0], data
