"""Runs the guard, which knows only that changes happened and how far the controller has got.

It sends its state whenever that changes, and in answer to each of the controller's reports.
"""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator

from fibmirror.errors import TargetError
from fibmirror.guard.churn import Churn
from fibmirror.guard.pending import EVERYTHING, ChangeKind, Coverage, KernelChange, Pending
from fibmirror.guard.polling import Poller
from fibmirror.guard.restrictions import Restrictions
from fibmirror.process import resident
from fibmirror.process.resident import Message, Resident
from fibmirror.sync.target import Gate, GatePlan
from fibmirror.targets import factory

_ORDINARY = KernelChange(ChangeKind.ROUTES, "changes older than --stale-after", restrictive=False)
# A switch stays open without a controller. A recent report shows how old a slow poll's find can be.
_REPORT_DUE = _ORDINARY._replace(closes=False)
_SHORTEST_RENEWAL, _LONGEST_RENEWAL = 0.02, 1
_REASSERT_SECONDS = 0.05
_RETRY_SECONDS = 0.5
_EXIT_CHECK_SECONDS = 1


class Guard:
    def __init__(
        self, process: Resident, has_lease: bool, stale_after: float, bypass: bool
    ) -> None:
        self._resident = process
        self._stale_after = stale_after
        self._pending = Pending(stale_after)
        self._restrictions = Restrictions(bypass)
        self._has_lease = has_lease
        # With a lease, a controller that is gone is reason enough to close.
        self._churn = None if has_lease else Churn()
        self._gate: Gate | None = None
        self._replaced: list[Gate] = []  # programs that forward until the new one is filled
        self._closed: dict[int, str] = {}
        self._in_sync_at = 0.0  # as of when the device holds all that the kernel did
        self._must_reassert = False  # what the device has closed is not known
        self._error = ""
        self._serial = self._reopenings = 0
        self._last_sent: Message = {}
        self._started = self._enforced = time.monotonic()
        self._next_renewal = self._next_exit_check = self._next_attempt = 0.0
        self._pending.note(_ORDINARY, self._started, self._started)
        self._asked = 0, 0.0  # a serial, which is answered after a poll that began this late
        # The first needs no RTNL, and so goes on while the kernel flushes a table.
        self._pollers = Poller(self._restrictions.poll), Poller(self._poll_links)

    def run(self) -> None:
        while not self._resident.dismissed:
            messages = self._resident.receive()
            self._read_changes()
            for message in messages:
                self._handle(message)
            now = time.monotonic()
            self._enforce(now)
            self._send_state(anyway=any("applied" in each or "gate" in each for each in messages))
            if self._is_needless(now):
                return
            watch = select.poll()
            bells = (each.fileno() for each in self._pollers)
            for fd in (*self._resident.filenos(), *self._restrictions.filenos(), *bells):
                watch.register(fd, select.POLLIN)
            due = min(now + _RETRY_SECONDS, self._pending.next_due(now), self._next_renewal)
            watch.poll(max(1000 * (due - time.monotonic()), 0))

    def abandon(self) -> None:
        """Hands the traffic to Linux, if Linux can carry it."""
        if self._gate and self._has_lease:
            for each in (self._gate, *self._replaced):
                each.close({EVERYTHING})

    def _read_changes(self) -> None:
        began, polled = time.monotonic(), min(each.polled for each in self._pollers)
        events = [(change, began) for change in self._restrictions.read()]
        for change, earliest in (*events, *(x for each in self._pollers for x in each.read())):
            self._pending.note(change, earliest, time.monotonic())
        if polled >= self._asked[1]:
            self._serial = self._asked[0]
        # This has the controller report, which renews a lease. It must not wait for a slow poll.
        if began >= self._next_renewal:
            period = min(max(self._stale_after / 4, _SHORTEST_RENEWAL), _LONGEST_RENEWAL)
            self._next_renewal = began + period
            self._pending.note(_ORDINARY if self._has_lease else _REPORT_DUE, began, began)

    def _poll_links(self) -> Iterator[KernelChange]:
        now, coverage = time.monotonic(), self._pending.coverage
        links = coverage.interfaces if coverage else {}
        yield from self._restrictions.poll_links(links)
        if self._churn and self._churn.poll(now, links):
            yield _ORDINARY

    def _handle(self, message: Message) -> None:
        if "gate" in message:
            kind, settings = message["gate"]
            self._take_gate(factory.open_gate(GatePlan(kind, settings, message["fd"])))
        if "coverage" in message:
            interfaces, *rest = message["coverage"]
            self._pending.coverage = Coverage({int(n): x for n, x in interfaces.items()}, *rest)
        if "serial" in message:
            self._asked = message["serial"], time.monotonic()
            for each in self._pollers:
                each.hurry()
        for stage, until in message.get("applied", {}).items():
            self._pending.applied(ChangeKind(stage), until)
            if stage == ChangeKind.ROUTES and until > self._in_sync_at and self._gate:
                self._must_reassert |= not self._in_sync_at
                self._in_sync_at = until
                self._gate.lease(until + self._stale_after)
                while self._replaced:
                    self._replaced.pop().release()
        if message.get("expiry") is not None:
            self._pending.expiry = message["expiry"]
        if "applied" in message:
            if self._churn:
                self._churn.deadline = message["deadline"]
            # The controller may have written over what we closed.
            if self._closed and time.monotonic() > self._enforced + _REASSERT_SECONDS:
                self._must_reassert = True

    def _take_gate(self, new: Gate) -> None:
        if self._gate and self._gate.key != new.key:
            self._replaced.append(self._gate)
        elif self._gate:
            self._gate.release()
        self._gate, self._must_reassert, self._next_attempt = new, True, 0

    def _enforce(self, now: float) -> None:
        wanted = self._pending.closed(now)
        if not self._gate or (now < self._next_attempt and wanted.keys() <= self._closed.keys()):
            return
        if wanted.keys() == self._closed.keys() and not self._must_reassert:
            return
        try:
            if wanted:
                self._gate.close(wanted.keys())
                for each in self._replaced:
                    each.close({EVERYTHING})
            # What an earlier guard closed stays so until the controller has been in sync.
            if self._in_sync_at:
                self._gate.open(but=wanted.keys())
        except TargetError as error:
            self._closed |= wanted
            self._must_reassert, self._error, self._next_attempt = (
                True,
                str(error),
                now + _RETRY_SECONDS,
            )
            return
        self._reopenings += any(self._closed) and not any(wanted)
        self._closed, self._must_reassert, self._error, self._enforced = wanted, False, "", now

    def _send_state(self, *, anyway: bool) -> None:
        state = {
            "wanted": sorted(self._pending.stages),
            "restrictive": self._pending.restrictive or not self._restrictions.drained,
            "closed": self._closed.get(EVERYTHING) or next(iter(self._closed.values()), ""),
            "all": EVERYTHING in self._closed,
            "enforced": bool(self._in_sync_at) and not self._must_reassert,
            "error": self._error,
            "reopenings": self._reopenings,
            "serial": self._serial,
        }
        if anyway or state != self._last_sent:
            self._resident.tell(state)
        self._last_sent = state

    def _is_needless(self, now: float) -> bool:
        if self._resident.attended or now < self._next_exit_check:
            return False
        self._next_exit_check = now + _EXIT_CHECK_SECONDS
        coverage, present = self._pending.coverage, dict(socket.if_nameindex())
        lapsed = self._has_lease and now > (self._in_sync_at or self._started) + self._stale_after
        portless = coverage and present.keys().isdisjoint(coverage.interfaces)
        return bool(not self._gate or lapsed or portless or resident.deserted())


def main() -> None:
    process = Resident()
    _target, has_lease, stale_after, bypass = process.arguments
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    guard = None
    try:
        guard = Guard(process, has_lease == str(True), float(stale_after), bypass == str(True))
        guard.run()
    except Exception as error:
        process.tell({"failure": f"{type(error).__name__}: {error}"})
    finally:
        # One that is dismissed has a successor, or is not wanted.
        if guard and not process.dismissed:
            guard.abandon()
        os._exit(0)  # gRPC's threads would hold up a normal exit


if __name__ == "__main__":
    main()
