"""Runs the programs that watch the kernel's tracepoints, for what XDP cannot see by itself.

Three count the frames that are dropped after a redirect, and one sees the VLAN tag beside a frame.
Unlike the XDP program they end with the controller. The counts stay, in that program's maps.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fibmirror.netlink import netns
from fibmirror.netlink.framing import U32
from fibmirror.targets.xdp import libbpf
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.program import LOSS_TRACEPOINTS, TAG_TRACEPOINT, XdpProgram

CAUSES = "unsupported", "no_queue", "queue_full", "link_down", "too_big", "other"
_FIELDS = {
    "device_ifindex": "net_device.ifindex",
    "device_net": "net_device.nd_net.net",
    "net_inode": "net.ns.inum",
    "skb_protocol": "sk_buff.protocol",
    "skb_vlan_protocol": "sk_buff.vlan_proto",
}
_LOSSES_BYTES = ffi.sizeof("struct losses")


class Tracer:
    def __init__(self, program: XdpProgram, path: Path) -> None:
        self.failure = ""  # why the kernel will not run them
        self._program = program
        self._path = path
        self._losses = program.maps["losses"]
        self._loaded: libbpf.Object | None = None
        self._running: dict[str, int] = {}
        # This takes tens of milliseconds, for which a running mirror should not have to wait.
        with suppress(OSError):
            self._load()

    def watch(self, ports: Collection[int], *, tags: bool) -> None:
        """Counts these ports' losses. `tags` costs time for every skb on the machine."""
        listed, present = set(map(U32.pack, ports)), set(libbpf.keys(self._losses, U32.size))
        for key in present - listed:
            libbpf.delete(self._losses, key)
        for key in listed - present:
            libbpf.update(self._losses, key, bytes(_LOSSES_BYTES))
        if not self.failure:
            try:
                self._run({*LOSS_TRACEPOINTS, *([TAG_TRACEPOINT] if tags else ())})
            except OSError as error:
                self.failure = error.strerror or str(error)

    def _load(self) -> libbpf.Object:
        if self._loaded is None:
            control, offsets = self._program.control, libbpf.kernel_offsets(*_FIELDS.values())
            control.offsets = dict(zip(_FIELDS, offsets, strict=True))
            control.namespace_inode = netns.OWN.stat().st_ino
            self._loaded = self._program.tracers(self._path)
        return self._loaded

    def _run(self, wanted: set[str]) -> None:
        loaded = self._load()
        for name in self._running.keys() - wanted:
            os.close(self._running.pop(name))
        for name in wanted - self._running.keys():
            self._running[name] = libbpf.trace(name, loaded.program_fd(name))

    def lost(self, port: int) -> dict[str, int]:
        """The frames that were to leave by the port, by cause. A cause with none is left out."""
        with suppress(OSError):
            counts = memoryview(libbpf.lookup(self._losses, U32.pack(port), _LOSSES_BYTES))
            by_cause = zip(CAUSES, counts.cast("Q")[: lib.LOSSES], strict=True)
            return {cause: count for cause, count in by_cause if count}
        return {}

    def close(self) -> None:
        while self._running:
            os.close(self._running.popitem()[1])
        if self._loaded:
            self._loaded.close()
            self._loaded = None
