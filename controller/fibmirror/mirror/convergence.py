"""Says whether the device is in sync with the kernel, and lets callers wait until it is."""

import asyncio
import time
from contextlib import suppress
from itertools import count

from fibmirror.errors import FibmirrorError
from fibmirror.mirror.firewall import FirewallFollower
from fibmirror.mirror.guarding import GuardReporter
from fibmirror.mirror.wakeup import Wakeup
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink.watcher import Watcher

_STRICT_ATTEMPTS = 3
_PAUSE_STEP, _LONGEST_PAUSE = 0.002, 0.2


class Convergence:
    def __init__(
        self, watcher: Watcher, writer: FibWriter, guard: GuardReporter, firewall: FirewallFollower
    ) -> None:
        self.in_sync_at = time.monotonic()
        self._watcher = watcher
        self._writer = writer
        self._guard = guard
        self._firewall = firewall

    @property
    def waiting_for(self) -> str:
        """Empty when the device has what the kernel had when it was last read."""
        writer, backlog = self._writer, self._writer.backlog
        return (
            writer.connection.lost
            or self._watcher.waiting_for
            or ("the firewall to be compiled" if self._firewall.pending else "")
            or ("" if writer.connection.in_use else "the device's entries to be adopted")
            or (f"{backlog} routes to be written" if backlog else "")
            or ("" if writer.caught_up else "changes to be written")
            or self._guard.waiting_for
        )

    @property
    def lag(self) -> float:
        """For how many seconds the device has been behind the kernel."""
        return time.monotonic() - self.in_sync_at if self.waiting_for else 0

    async def is_open(self, *, strictly: bool) -> bool:
        """Whether nothing punts because of the guard, and with `strictly` nothing is about to."""
        return await self._guard.is_clear(strictly=strictly) and not self._writer.restoring


class SyncWaiters:
    """A waiter is released only after a poll that began after it came, since not all has events."""

    def __init__(self, convergence: Convergence, wakeup: Wakeup) -> None:
        self._convergence = convergence
        self._wakeup = wakeup
        self._new: list[asyncio.Future[None]] = []
        self._polled_for: list[asyncio.Future[None]] = []

    async def wait(self, timeout: float) -> None:
        """Returns once all that the kernel has now is mirrored."""
        try:
            # Even a timeout of 0 must allow for one poll of the kernel.
            await asyncio.wait_for(self._in_sync_and_open(), max(timeout, 0.5))
        except asyncio.TimeoutError:
            cause = self._convergence.waiting_for or "a round"
            raise FibmirrorError(
                f"not in sync after {timeout:.3g} s; waiting for {cause}"
            ) from None

    async def _in_sync_and_open(self) -> None:
        for attempt in count():
            done = asyncio.get_running_loop().create_future()
            self._new = [each for each in self._new if not each.done()] + [done]
            self._wakeup.set()
            await done
            # Changes that keep coming would keep the guard from ever having none.
            if await self._convergence.is_open(strictly=attempt < _STRICT_ATTEMPTS):
                return
            await asyncio.sleep(min(attempt * _PAUSE_STEP, _LONGEST_PAUSE))

    def begin_poll(self) -> bool:
        """Whether there are new waiters, for whom the poll must be thorough."""
        new, self._new = self._new, []
        self._polled_for = [done for done in self._polled_for + new if not done.done()]
        return bool(new)

    def release(self) -> None:
        """All that was read and polled has been written."""
        for done in self._polled_for:
            with suppress(asyncio.InvalidStateError):
                done.set_result(None)
        self._polled_for.clear()
