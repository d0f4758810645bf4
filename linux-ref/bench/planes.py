"""Fills the shipped XDP program from kernel state that was built as values.

The state goes through the controller's own translation, so it needs nothing of the kernel.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bench import ring
from bench.testbed import Testbed
from fibmirror.config.options import DEFAULT_TRIE_MIB
from fibmirror.kernel.state import KernelState
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.sync.target import config_for
from fibmirror.targets.xdp.device import XdpDevice
from fibmirror.translate.translator import Translator


class Planes:
    def __init__(self, bed: Testbed) -> None:
        self._bed = bed
        self.devices: list[XdpDevice] = []

    def add(self, access: str, fabric: str, state: Callable[[int, int], KernelState]) -> None:
        """A data plane with two new ports, whose far ends are named PORT-end.

        `state` is given their indexes.
        """
        device, router = XdpDevice(DEFAULT_TRIE_MIB << 20), self._bed.router
        for port in (access, fabric):
            self._bed.cable(port, f"{port}-end")
        indexes = ring.index_of(router, access), ring.index_of(router, fabric)
        self.devices.append(device)
        asyncio.run(_fill(device, state(*indexes)))
        for port in (access, fabric):
            ring.put_program(router, port, device.program_fd)

    def forwarded(self) -> int:
        return sum(asyncio.run(device.counters())[Reason.FORWARDED] for device in self.devices)


@contextmanager
def rigged(bed: Testbed) -> Iterator[tuple[Planes, ring.Ring]]:
    planes = Planes(bed)
    try:
        with ring.rigged(bed, planes.forwarded) as circle:
            yield planes, circle
    finally:
        for device in planes.devices:
            asyncio.run(device.close())


async def _fill(device: XdpDevice, state: KernelState) -> None:
    await device.connect(print)
    config = config_for(device)
    await Synchronizer(device).apply(Translator(state, config).update())
