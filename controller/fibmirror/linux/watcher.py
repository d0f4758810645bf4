"""Keeping a KernelState equal to the kernel: events for speed, and dumps wherever there is doubt.

Events go on changing the live state while a dump runs. They are also kept, and replayed over the
dump before it replaces the live state.
"""

import asyncio
import itertools
import logging
import time
from dataclasses import dataclass

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Family, Reachability
from fibmirror.linux import fetch, links
from fibmirror.linux.gaps import DATAGRAM_SIZES, Gaps
from fibmirror.linux.netlink import Events, Netlink
from fibmirror.linux.reader import Reader

log = logging.getLogger(__name__)

# Links, neighbours, IPv4 and IPv6 addresses, routes, rules and netconf, and nexthops.
_GROUPS = 1, 3, 5, 7, 8, 9, 11, 19, 24, 25, 32
_EVENTS_AT_ONCE = 20_000
_MAX_JOURNAL = 256 << 20
_MAY_HAVE_GAPS = "IPv6 routes were deleted during the last one"


@dataclass
class Snapshot:
    reader: Reader
    flaw: str  # why it may be wrong, other than by gaps

    @property
    def exact(self) -> bool:
        return not (self.flaw or self.reader.ipv6_deletions)

    @property
    def state(self) -> KernelState:
        return self.reader.state


class Watcher:
    def __init__(self, buffer: int) -> None:
        self.state = KernelState()
        self.channel = Netlink()
        self.resyncs = 0
        self.ready = False
        self.next_deadline: float | None = None
        self._events = Events(_GROUPS, buffer=buffer)
        self._reader = Reader(self.state)
        self._journal: list[bytes] | None = None
        self._journal_size = 0
        self._journal_flaw = ""
        self._one_dump = asyncio.Lock()
        self._dumping_for = ""
        self._gaps = Gaps()
        self._datagram_sizes = itertools.cycle(DATAGRAM_SIZES)
        self._has_expired = False
        self.state.doubt = "the first dump"

    def fileno(self) -> int:
        return self._events.fileno()

    def close(self) -> None:
        self._events.close()
        self.channel.close()

    @property
    def waiting_for(self) -> str:
        """Why the state may differ from the kernel's, once the events have been read."""
        cause = self._dumping_for or self.state.doubt
        return f"a dump of the kernel ({cause})" if cause else ""

    def drain(self) -> bool:
        """Applies a bounded number of events. True if none is left."""
        for _ in range(3):
            if not self._read():
                return False
            # What is fetched may be ahead of the events, so the events are read once more.
            if not (self.ready and self._fetch_stale()):
                self._lapse()
                return True
        return False

    def _read(self) -> bool:
        data, empty = self._events.read(_EVENTS_AT_ONCE)
        if self.ready:
            self._reader.apply(data)
        if self._journal is not None and data:
            self._journal_size += len(data)
            if self._journal_size < _MAX_JOURNAL:
                self._journal.append(data)
            else:
                self._journal_flaw = "too much changed during the last one"
        # After an overrun the kernel drops events, with no new error, until the queue is empty.
        if self._events.overrun:
            self.state.doubt = self._journal_flaw = "events were lost"
            self._events.overrun = not empty
        return empty

    def _fetch_stale(self) -> bool:
        try:
            return fetch.stale(self.channel, self._reader)
        except InterruptedError:
            return True

    def _lapse(self) -> None:
        now = time.monotonic()
        if self._reader.has_deadlines or (self.next_deadline and self.next_deadline <= now):
            self._reader.has_deadlines = False
            self.next_deadline = self.state.lapse_routes(now)

    def poll(self, *, thorough: bool) -> None:
        """Looks at what changes without an event. Thorough costs time for each link."""
        if not self.ready:
            return
        fetch.settings(self.state)
        if thorough:
            self._reader.stale_settings = True
            # Asking for one link makes the kernel report a carrier change that it was holding.
            for index in self.state.ports:
                links.get(self.channel, index)
            if self._has_expired:
                self._has_expired = any(r.expired for r in self.state.routes.distinct(Family.IPV6))
            if self._has_expired:
                self.state.doubt = "an expired IPv6 route may have been renewed"

    async def snapshot(self) -> Snapshot:
        """A state from a fresh dump, as of the same event as the live state when it returns."""
        async with self._one_dump:
            while not self._read():
                await asyncio.sleep(0)
            self._journal, self._journal_size, self._journal_flaw = [], 0, ""
            try:
                dump = await self._dump()
                while not self._read():
                    await asyncio.sleep(0)
                return self._replay(dump, self._journal)
            finally:
                self._journal = None

    async def _dump(self) -> fetch.Dump:
        def run() -> fetch.Dump:
            with Netlink() as channel:
                return fetch.everything(channel, next(self._datagram_sizes))

        while True:
            try:
                return await asyncio.to_thread(run)
            except InterruptedError:
                await asyncio.sleep(0.1)
            except OSError as error:
                log.warning("could not dump the kernel, and will try again: %s", error)
                await asyncio.sleep(1)

    def _replay(self, dump: fetch.Dump, journal: list[bytes]) -> Snapshot:
        reader, fresh = dump.reader, dump.reader.state
        # A failed neighbour that is being tried again has not been announced as anything else.
        for key in dump.resolving:
            known = self.state.neighbours.get(key)
            if known and known.reachability is Reachability.FAILED:
                fresh.neighbours.put(key, known)
        silent_changes = fresh.silent_changes
        for data in journal:
            reader.apply(data)
        flaw = self._journal_flaw or fresh.doubt
        # Where the order of a replay could matter, the live state must have come to the same end.
        contested = reader.contested or ()
        disputed = any(fresh.routes.get(*at) != self.state.routes.get(*at) for at in contested)
        if disputed or fresh.silent_changes != silent_changes:
            flaw = flaw or "changes raced with the last one"
        try:
            fetch.stale(self.channel, reader)
        except OSError:
            flaw = "changes raced with the last one"
        return Snapshot(reader, flaw)

    async def resync(self) -> None:
        """Replaces the live state by a fresh one."""
        self._dumping_for, self.state.doubt = self.state.doubt, ""
        try:
            snapshot = await self.snapshot()
            if self._dumping_for != _MAY_HAVE_GAPS or snapshot.flaw:
                self._gaps = Gaps()
            whole = snapshot.exact or self._gaps.fill(self.state.routes, snapshot.state.routes)
            self.state.become(snapshot.state)
            again = snapshot.flaw or ("" if whole else _MAY_HAVE_GAPS)
            self.state.doubt = self.state.doubt or again
            self._reader.forget()
            self._reader.has_deadlines = True
            self._has_expired = any(r.expired for r in self.state.routes.distinct(Family.IPV6))
            if self.ready:
                self.resyncs += 1
                log.debug("read the kernel again, because %s", self._dumping_for)
            self.ready = True
        finally:
            self._dumping_for = ""
