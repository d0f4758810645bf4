"""Keeps a KernelState equal to the kernel: by events, and by a dump where they may not suffice.

Events go on changing the live state while a dump runs. They are also kept, and replayed over the
dump before it corrects the live state. Once there is a live state only the owner calls `read`, so
that it can act on a failure before anything else is done.

The dump that `dump_early` begins is decoded straight into the state, a few datagrams at a time, so
that an empty device can be filled meanwhile. Events wait for its end, and so does `ready`.
"""

import asyncio
import itertools
import logging
import select
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from fibmirror.kernel.state import KernelState
from fibmirror.netlink import asking, bridges, fetch, links, siblings
from fibmirror.netlink.framing import Events, Netlink
from fibmirror.netlink.gaps import DATAGRAM_SIZES, DUMPS_NEEDED, Gaps
from fibmirror.netlink.reader import Reader
from fibmirror.netlink.snapshot import DumpedState
from fibmirror.netlink.unannounced import Unannounced

log = logging.getLogger(__name__)

# Links, neighbours, IPv4 and IPv6 addresses, routes, rules and netconf, prefixes, and nexthops.
_GROUPS = 1, 3, 5, 7, 8, 9, 11, 18, 19, 24, 25, 32, bridges.VLAN_GROUP
_EVENTS_AT_ONCE = 2000
_DECODED_AT_ONCE = 150
_MAX_JOURNAL = 256 << 20
_REPLAY_SECONDS = 0.002
# A turn then gives over MANY_CHANGES routes, which the translation takes in most cheaply.
_STREAMING_SECONDS = 0.004
# Correcting this many prefixes one by one takes about 5 ms.
_MANY_DIFFERENCES = 2000
_FETCHES_AFTER_A_DUMP = 5
_MAY_HAVE_GAPS = "routes were deleted during the last one"
_RACED = "changes raced with the last one"
_TOO_MUCH = "too much changed during the last one"


class Watcher:
    def __init__(self, buffer: int) -> None:
        self.state = KernelState()
        self.state.routes.postpones = True
        self.state.resync_reason = "the first dump"
        self.channel = Netlink()  # only for route lookups, which never wait for the RTNL
        self.resyncs = self.overruns = self.reads_drained = 0
        self.ready = False
        self.drained = False  # the last `read` left no event
        self.whole = False  # the state lacks no route merely because a dump skipped it
        self.next_deadline: float | None = None
        self.wake: Callable[[], None] = lambda: None  # asks the owner to call `read`
        self.is_far_ahead: Callable[[], bool] = lambda: False  # of the owner's writes
        self._events = Events(_GROUPS, buffer=buffer)
        self._reader = Reader(self.state)
        self._unannounced = Unannounced(self._reader)
        self._sources = select.epoll()
        self._sources.register(self._events.fileno(), select.EPOLLIN)
        for source in self._unannounced.listener.sockets:
            self._sources.register(source.fileno(), select.EPOLLIN)
        self._wake_at = 0.0
        self._unread = b""
        self._overrun = self._is_fetching = False
        self._drained = asyncio.Event()
        self._journal: deque[bytes] | None = None
        self._journal_size = 0
        self._journal_error = ""
        self._one_dump = asyncio.Lock()
        self._early_dump: asyncio.Future[fetch.Dump] | None = None
        self._dumping_for = ""
        self._gaps = Gaps()
        self._consistent_dumps = 0
        self._datagram_sizes = itertools.cycle(DATAGRAM_SIZES)

    def fileno(self) -> int:
        return self._sources.fileno()

    def close(self) -> None:
        self._sources.close()
        self._unannounced.listener.close()
        self._events.close()
        self.channel.close()

    @property
    def waiting_for(self) -> str:
        """Why the state may differ from the kernel's, once the events have been read."""
        cause = self._dumping_for or self.state.resync_reason
        if cause:
            return f"a dump of the kernel ({cause})"
        return "a check of which buckets are busy" if self.state.unweighed else ""

    @property
    def has_events(self) -> bool:
        return bool(self._unread or self._sources.poll(0, 1))

    def read(self, limit: int = _EVENTS_AT_ONCE, briefly: bool = False) -> bool:
        """Applies up to `limit` events, and asks the kernel nothing. True if none is left.

        `briefly` applies fewer if they are slow to decode, and may leave the state a `removal`,
        which the caller must run before anything else.
        """
        data, empty = (self._unread, False) if self._unread else self._receive(limit)
        if self.ready and data:
            self.state.postpones_removals = briefly
            try:
                most = _DECODED_AT_ONCE if briefly else -1
                self._unread = self._reader.apply(data, most_decoded=most)
            finally:
                self.state.postpones_removals = False
        if any(source != self._events.fileno() for source, _ in self._sources.poll(0, 4)):
            self._unannounced.read_hints()
        self._schedule_wake()
        self.drained = empty and not self._unread
        if self.drained:
            self.reads_drained += 1
            self._drained.set()
        return self.drained

    def _schedule_wake(self) -> None:
        """Has the owner woken when a poll that had to wait is due."""
        due = self._unannounced.not_before
        if due != self._wake_at and self._unannounced.has_work:
            self._wake_at = due
            with suppress(RuntimeError):  # there is no event loop
                asyncio.get_running_loop().call_later(due - time.monotonic(), self.wake)

    def _receive(self, limit: int) -> tuple[bytes, bool]:
        data, empty = self._events.read(limit)
        if self._journal is not None and data:
            self._journal_size += len(data)
            if self._journal_size < _MAX_JOURNAL:
                self._journal.append(data)
            else:
                self._journal_error = _TOO_MUCH
        # After an overrun the kernel drops events, with no new error, until the queue is empty.
        if self._events.overrun:
            self.overruns += not self._overrun
            self.state.resync_reason = "events were lost"
            self._journal_error = self._journal_error or self.state.resync_reason
            self._overrun = self._events.overrun = not empty
        return data, empty

    @property
    def must_fetch(self) -> bool:
        """Whether events have pointed at something that they do not carry."""
        reader = self._reader
        return bool(
            self._is_fetching
            or reader.stale_links
            or reader.stale_buckets
            or reader.stale_rules
            or reader.stale_vlans
            or reader.stale_settings
            or self._unannounced.is_due
        )

    async def fetch_stale(self) -> None:
        """What is fetched may be ahead of the events, so `read` must follow."""
        self._is_fetching = True
        try:
            if self._unannounced.is_due:
                await asking.off_the_loop(self._unannounced.fetch(self.channel), self.state)
            await asking.off_the_loop(fetch.stale(self._reader), self.state)
        except InterruptedError:
            log.debug("changes interrupted a request, which the next round repeats")
        finally:
            self._is_fetching = False

    def mark_overdue_routes(self) -> None:
        """Marks the routes whose time is up."""
        now = time.monotonic()
        if self._reader.has_deadlines or (self.next_deadline and self.next_deadline <= now):
            self._reader.has_deadlines = False
            self.next_deadline, protocols = self.state.mark_overdue_routes(now)
            self._reader.watch(*protocols)
            if protocols:
                self.wake()

    async def poll(self, *, thorough: bool) -> None:
        """Reads what changes without an event. Thorough costs time for each link."""
        await asking.off_the_loop(fetch.settings(self.state), self.state)
        await asking.off_the_loop(self._unannounced.poll(thorough=thorough), self.state)
        if thorough:
            self._reader.stale_settings = True
            # Asking for one link makes the kernel report a carrier change that it was delaying.
            ports = list(self.state.ports)
            await asking.in_thread(lambda channel: [links.get(channel, x) for x in ports])

    async def _drain(self) -> None:
        """Returns once the events that were sent before the call have been read."""
        self._drained.clear()
        while not (self.ready or self.read()):
            await asyncio.sleep(0)
        self.wake()
        await self._drained.wait()

    async def snapshot(self, *, compared: bool = False) -> DumpedState:
        """A state from a fresh dump, as of the same event as the live state when it returns."""
        async with self._one_dump:
            if self._early_dump is None:
                await self._drain()
                self._begin_journal()
            journal, recording = self._journal, ExitStack()
            assert journal is not None
            try:
                dump = await self._dump()
                snapshot = DumpedState(dump.reader)
                for hint in dump.routes.exceptions():
                    self._unannounced.exceptions.add_candidate(hint)
                if compared:
                    recording.enter_context(self.state.routes.recording(snapshot.translated))
                    await asyncio.to_thread(snapshot.compare, self.state.routes)
                    await asyncio.to_thread(snapshot.compare_neighbours, self.state)
                await self._drain()
                snapshot.inconsistency = await self._replay(dump, journal)
                stores = snapshot.state.learned_stores(), self.state.learned_stores()
                for its, ours in zip(*stores, strict=True) if self.ready else ():
                    its.become(ours)
                return snapshot
            finally:
                self._journal = None
                recording.close()

    def dump_early(self) -> None:
        """Begins the first dump in a thread, while the caller does the rest of its start."""
        while not self.read():
            pass
        self._begin_journal()
        self._early_dump = self._start_dump(fetch.begin)

    def _begin_journal(self) -> None:
        self._journal, self._journal_size, self._journal_error = deque(), 0, ""

    def _start_dump(self, dump: Callable[[Netlink, int], fetch.Dump]) -> asyncio.Future[fetch.Dump]:
        def run() -> fetch.Dump:
            with Netlink() as channel:
                return dump(channel, next(self._datagram_sizes))

        return asyncio.get_running_loop().run_in_executor(None, run)

    async def _stream(self, dump: fetch.Dump) -> fetch.Dump:
        """Completes a dump that has begun, in the live state."""
        self.state.become(dump.reader.state)
        dump.reader.state, routes = self.state, dump.routes
        while part := await asyncio.to_thread(routes.take) if routes.must_wait else routes.take():
            await self._in_turns(dump.reader.apply(data, dumped=True) for data in part)
        await self._in_turns(fetch.finish(self.channel, dump))
        return dump

    async def _in_turns(self, steps: Iterator[object]) -> None:
        """What a dump finds is no reason for another, so the steps cannot ask for one."""
        unfinished = True
        while unfinished:
            while self.state.is_being_translated:
                await asyncio.sleep(0)
            reason, pause = self.state.resync_reason, time.monotonic() + _STREAMING_SECONDS
            unfinished = any(time.monotonic() > pause for _ in steps)
            self.state.resync_reason = reason
            self.wake()
            # A write takes many turns of the loop, and a switch would stand idle for most of them.
            await asyncio.sleep(_STREAMING_SECONDS if self.is_far_ahead() else 0)

    async def _dump(self) -> fetch.Dump:
        while True:
            early, self._early_dump = self._early_dump, None
            try:
                if early:
                    return await self._stream(await early)
                return await self._start_dump(fetch.everything)
            except InterruptedError:
                await asyncio.sleep(0.1)
            except OSError as error:
                log.warning("could not dump the kernel, and will try again: %s", error)
                await asyncio.sleep(1)

    async def _replay(self, dump: fetch.Dump, journal: deque[bytes]) -> str:
        """Returns why the outcome may be wrong."""
        reader, fresh = dump.reader, dump.reader.state
        # A neighbour that is being tried has not been announced as such.
        for key in dump.resolving:
            known = self.state.neighbours.get(key)
            if known and not known.mac:
                fresh.neighbours.put(key, known)
        silent_changes = fresh.silent_changes
        await self._catch_up(reader, journal)
        # Events that come during a fetch may call for another.
        for _ in range(_FETCHES_AFTER_A_DUMP):
            if not fetch.has_stale(reader):
                break
            with suppress(OSError):
                await asking.off_the_loop(fetch.stale(reader), fresh)
            await self._catch_up(reader, journal)
        problem = self._journal_error or fresh.resync_reason
        # Where the order of a replay could matter, the live state must have come to the same end.
        contested = reader.contested or ()
        disputed = any(
            not self.ready or fresh.routes.get(*at) != self.state.routes.get(*at)
            for at in contested
        )
        if disputed or fresh.silent_changes != silent_changes or fetch.has_stale(reader):
            problem = problem or _RACED
        try:
            # A dump leaves some multipath routes unasked, but must not lose what events told.
            for place in self._reader.uneven - reader.uneven:
                siblings.learn(self.channel, reader, *place)
        except OSError:
            problem = problem or _RACED
        return problem

    async def _catch_up(self, reader: Reader, journal: deque[bytes]) -> None:
        """Returns once the reader has applied all the events that the live state has."""
        while journal or self._unread or self.state.removal or self.state.is_being_translated:
            await asyncio.sleep(0)
            pause = time.monotonic() + _REPLAY_SECONDS
            # Two pieces a turn outpace the reading, which adds one.
            for count in itertools.count():
                is_over = count > 1 and time.monotonic() > pause
                # The first dump's state is the live one.
                if not journal or is_over or reader.state.is_being_translated:
                    break
                if rest := reader.apply(journal.popleft(), most_decoded=_DECODED_AT_ONCE):
                    journal.appendleft(rest)

    async def resync(self) -> None:
        """Corrects the live state by one dump, and requests another if one is not enough."""
        await self._drain()
        self._dumping_for, self.state.resync_reason = self.state.resync_reason, ""
        try:
            snapshot = await self.snapshot(compared=self.ready)
            if self._dumping_for != _MAY_HAVE_GAPS:
                self._consistent_dumps = 0
            self._consistent_dumps = 0 if snapshot.inconsistency else self._consistent_dumps + 1
            converged = snapshot.exact or self._consistent_dumps >= DUMPS_NEEDED
            first = not self.ready
            if first:
                if snapshot.state is not self.state:
                    self.state.become(snapshot.state)
            # With part of the journal missing, the dump is older than the live state.
            elif snapshot.inconsistency != _TOO_MUCH:
                snapshot.correct(self.state, self._gaps, _MANY_DIFFERENCES)
                self.resyncs += 1
                log.debug("read the kernel again, because %s", self._dumping_for)
            if converged:
                self._gaps = Gaps()
            self.state.resync_reason = self.state.resync_reason or snapshot.inconsistency
            self.state.resync_reason = self.state.resync_reason or (
                "" if converged else _MAY_HAVE_GAPS
            )
            self.whole |= converged or self.resyncs + 1 >= DUMPS_NEEDED
            self.ready = True
            self._after_dump(snapshot)
        finally:
            self._dumping_for = ""
        if not first:
            await asyncio.to_thread(snapshot.discard)

    async def audit(self) -> int:
        """Corrects a state that seemed right, and returns how many things were wrong."""
        gaps, total = Gaps(), 0
        for _ in range(DUMPS_NEEDED):
            snapshot = await self.snapshot(compared=True)
            unsure = False
            if not (snapshot.inconsistency or self.waiting_for):
                wrong, unsure = snapshot.correct(self.state, gaps)
                total += wrong
                self._after_dump(snapshot)
            await asyncio.to_thread(snapshot.discard)
            if not unsure:
                break
        return total

    def _after_dump(self, snapshot: DumpedState) -> None:
        self._reader.forget()
        self._reader.has_deadlines |= snapshot.reader.has_deadlines
        self._reader.uneven |= snapshot.reader.uneven
        self._reader.stale_siblings |= snapshot.reader.stale_siblings
        # The dump may be older than the last poll of the lifetimes.
        self._reader.watch(*snapshot.reader.mutable_protocols, *self._reader.mutable_protocols)
        self.wake()
