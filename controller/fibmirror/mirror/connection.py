"""Connects to the device, again after a loss, and reads the entries that it has."""

import asyncio
import logging
import time
from collections.abc import Callable

from fibmirror.errors import TargetError
from fibmirror.mirror.stats import Stats
from fibmirror.pipeline.declaration import Entries
from fibmirror.sync.target import Device

log = logging.getLogger(__name__)

_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 0.1, 5


class DeviceConnection:
    """A device is lost, then connected, then read, and then in use until it is lost again."""

    def __init__(self, device: Device, stats: Stats, wake: Callable[[], None]) -> None:
        self.lost = ""  # why the device cannot be written to
        self.unadopted: Entries | None = None  # what it was found to have, until that is adopted
        self.in_use = False
        self.write_lock = asyncio.Lock()
        self.on_connect: Callable[[], None] = lambda: None
        self._device = device
        self._stats = stats
        self._wake = wake
        self._unknown = asyncio.Event()
        self._backoff = _SHORTEST_BACKOFF
        self._next_attempt = 0.0

    async def open(self) -> None:
        """The first connection, whose failure ends the controller."""
        await self._device.connect(self.mark_lost)
        self.on_connect()
        self._unknown.set()

    def mark_lost(self, cause: str) -> None:
        if not self.lost:
            log.error("%s", cause)
        self.lost = f"the device: {cause}"
        self.in_use, self.unadopted = False, None
        self._unknown.set()
        self._wake()

    def reset_backoff(self) -> None:
        """The device took all that it was given. One that refuses a write is not hammered."""
        self._backoff = _SHORTEST_BACKOFF

    async def run(self) -> None:
        while True:
            await self._unknown.wait()
            if self.lost:
                await asyncio.sleep(self._next_attempt - time.monotonic())
            try:
                async with self.write_lock:
                    await self._read()
            except TargetError as error:
                self.mark_lost(str(error))

    async def _read(self) -> None:
        self._unknown.clear()
        if self.lost:
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
            self._next_attempt = time.monotonic() + self._backoff
            await self._device.connect(self.mark_lost)
            self.on_connect()
            if self._unknown.is_set():
                return
            self.lost = ""
            self._stats.reconnects += 1
            log.info("reconnected to the device")
        found = await self._device.read()
        if not self._unknown.is_set():
            self.unadopted = found
            self._wake()
