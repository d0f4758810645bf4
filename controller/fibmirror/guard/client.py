"""Starts or finds the guard's process, and reports the controller's progress to it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from fibmirror.config.options import Options
from fibmirror.guard import coverage
from fibmirror.guard.pending import ChangeKind, Coverage
from fibmirror.process import resident
from fibmirror.process.resident import Message
from fibmirror.sync.target import GatePlan

log = logging.getLogger(__name__)

_QUIET_SECONDS = 5
# A switch can hold the guard up in a write for half of this.
_HUNG_SECONDS = 60
_RESTART_SECONDS = 0.5
_LOG_SECONDS = 10


class GuardClient:
    def __init__(self, options: Options, *, has_lease: bool) -> None:
        # A guard that runs with other arguments is replaced, as is one for another target.
        settings = options.target, has_lease, float(options.stale_after), options.bypass_netfilter
        self._plan = resident.ResidentSpec(
            resident.GUARD, "fibmirror.guard", list(map(str, settings))
        )
        self.wake: Callable[[], None] = lambda: None
        self.closures = 0
        self.must_restore = False  # entries that the guard stopped are to be written again
        self._connection = resident.find(self._plan) or resident.start(self._plan)
        self._gate: Callable[[], GatePlan] | None = None
        self._coverage = self._covered = Coverage({}, ())
        self._applied: dict[ChangeKind, float] = {}
        self._deadline = 0.0
        self._expiry: float | None = None  # until the first write, the last controller's holds
        self._state: Message = {}
        self._asked_at = self._next_log = 0.0
        self._serial = 0
        self._state_received = asyncio.Event()

    @property
    def waiting_for(self) -> str:
        if cause := self._state.get("closed"):
            what = "the data plane" if self._state["all"] else "interfaces"
            return f"the guard to open {what}, which it closed for {cause}"
        return "the guard's interfaces to be written again" if self.must_restore else ""

    @property
    def closed(self) -> bool:
        return bool(self._state.get("closed"))

    def wants(self, stage: ChangeKind) -> bool:
        """Whether the guard waits for a later time than the last that it was given."""
        fresh = self._applied.get(stage, 0) > self._asked_at
        return stage in self._state.get("wanted", ()) and not fresh

    def warnings(self) -> list[str]:
        error = self._state.get("error")
        return [f"the guard cannot close the data plane: {error}"] if error else []

    def close(self) -> None:
        """Leaves the guard running."""
        self._connection.close()

    def hand_over(self, gate: Callable[[], GatePlan]) -> None:
        """Follows each connection to the device."""
        self._gate = gate
        kind, settings, fd = gate()
        self._send({"gate": [kind, settings]}, fd)

    def cover(self, new: Coverage) -> None:
        """Comes before the write, so the device may still depend on the last one as well."""
        both, self._coverage = coverage.union(self._coverage, new), new
        if both != self._covered:
            self._covered = both
            self._send({"coverage": both})

    def report(self, applied: dict[ChangeKind, float], deadline: float, expiry: float) -> None:
        """For each stage, a time before which every change has reached the device."""
        wanted = any(self.wants(s) and at > self._applied.get(s, 0) for s, at in applied.items())
        news = wanted or (deadline, expiry) != (self._deadline, self._expiry)
        self._applied |= applied
        self._deadline, self._expiry = deadline, expiry
        if news:
            self._report()

    async def is_clear(self, *, strictly: bool) -> bool:
        """Whether the data plane is open, and with `strictly` is not about to be closed."""
        serial = self._ask()
        while self._state.get("serial", 0) < serial:
            await self._state_received.wait()
        state = self._state
        return state["enforced"] and not (self.waiting_for or (strictly and state["restrictive"]))

    async def dismiss_predecessors(self) -> None:
        """A guard of another version or with other settings watches until the device is in sync."""
        if await asyncio.to_thread(resident.dismiss, resident.GUARD, self._plan) and self._gate:
            self.hand_over(self._gate)
            self.must_restore = True
            self.wake()

    async def run(self) -> None:
        while True:
            cause = await self._listen()
            log.warning("the guard %s; starting another", cause)
            await asyncio.to_thread(self._connection.dismiss)
            self._state = {}
            await asyncio.sleep(_RESTART_SECONDS)
            try:
                self._connection = resident.start(self._plan)
            except OSError as error:
                log.warning("cannot start the guard: %s", error.strerror)
                continue
            if self._gate:
                self.hand_over(self._gate)
            if self._covered.interfaces:
                self._send({"coverage": self._covered})
            # What it missed meanwhile is not covered by any earlier report.
            self._applied, self.must_restore = {}, True
            self._ask()

    async def _listen(self) -> str:
        """Returns why it cannot go on."""
        loop, readable, silence = asyncio.get_running_loop(), asyncio.Event(), 0
        if (fd := self._connection.fileno()) < 0:
            return "is not running"
        loop.add_reader(fd, readable.set)
        try:
            while silence < _HUNG_SECONDS:
                timer = loop.call_later(_QUIET_SECONDS, readable.set)
                await readable.wait()
                timer.cancel()
                readable.clear()
                silence += _QUIET_SECONDS
                while message := self._connection.receive():
                    if "failure" in message:
                        return f"failed ({message['failure']})"
                    self._take_state(message)
                    silence = 0
                if silence > _QUIET_SECONDS:
                    self._ask()
        except OSError:
            return "has ended"
        finally:
            loop.remove_reader(fd)
        return "does not answer"

    def _take_state(self, state: Message) -> None:
        before, self._state, self._asked_at = self._state, state, time.monotonic()
        self.must_restore |= state["reopenings"] != before.get("reopenings", 0)
        if state["closed"] and not before.get("closed"):
            self.closures += 1
            if self._asked_at >= self._next_log:
                self._next_log = self._asked_at + _LOG_SECONDS
                log.info("punting, and waiting for %s", self.waiting_for)
        self._state_received.set()
        self._state_received = asyncio.Event()
        if state["wanted"] or self.must_restore:
            self.wake()

    def _ask(self) -> int:
        """A serial is a time, so that a later controller's are higher."""
        self._serial = max(self._serial + 1, time.monotonic_ns())
        self._report({"serial": self._serial})
        return self._serial

    def _report(self, more: Message | None = None) -> None:
        times = {"deadline": self._deadline, "expiry": self._expiry}
        self._send({"applied": self._applied, **times, **(more or {})})

    def _send(self, message: Message, fd: int = -1) -> None:
        """A guard that has gone or does not read is replaced, and its successor is told all."""
        with suppress(OSError):
            self._connection.send(message, fd)
