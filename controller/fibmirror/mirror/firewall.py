"""Keeps the compiled firewall level with the kernel's ruleset, without holding up the loop.

A thread reads and compiles, and a large result is then staged. If a change that could touch a
transit packet takes more than a moment, every interface punts until it is done.
"""

import asyncio
import time
from concurrent.futures import Future
from functools import partial
from threading import Thread

from fibmirror.kernel.firewall import Fate
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Family
from fibmirror.mirror import firewall_inputs
from fibmirror.mirror.firewall_inputs import FirewallInputs
from fibmirror.mirror.firewall_staging import FirewallStaging
from fibmirror.mirror.firewall_worker import CompileOrder, CompileResult, FirewallWorker
from fibmirror.mirror.hits import HitCounts
from fibmirror.mirror.wakeup import Wakeup
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink import connections
from fibmirror.netlink.nftables.events import Commit, RulesetEvents
from fibmirror.process import heap
from fibmirror.translate.config import Config

# The guard closes the data plane after 25 ms, and the write takes some of those.
_PATIENCE = 0.015
# More than this would hold up the loop, so the interfaces punt while they go in portions.
_SET_ENTRIES_AT_ONCE = 2500
_GENERATIONS = 1 << 32


class FirewallFollower:
    def __init__(
        self, state: KernelState, config: Config, writer: FibWriter, hits: HitCounts, wakeup: Wakeup
    ) -> None:
        self._state = state
        self._config = config
        self._wakeup = wakeup
        self._events = RulesetEvents() if config.mirrors_firewall else None
        if self._events and not self._events.available:
            self._events = None
        self._inputs = FirewallInputs(state, config, writer.sync)
        self._staging = FirewallStaging(state.firewall, writer, hits, wakeup)
        self._worker = FirewallWorker()
        self._job: asyncio.Future[CompileResult] | None = None
        self._order: CompileOrder | None = None
        self._result: CompileResult | None = None
        self._queue: list[Commit] = []
        self._wants_poll = False
        # The oldest urgent commit that is queued, and the oldest that the thread has.
        self._queued: Commit | None = None
        self._working: Commit | None = None
        self._generation: int | None = None  # the newest that an event has told of
        self._awaited: int | None = None  # one that a dump has seen part of
        self._torn = False
        self._earlier_expiry = 0.0  # holds until the timeouts that wait are translated
        self._failure = self._tcp_warning = ""
        self.has_begun = self._events is None
        # Every change before this time is either in the state, or has the interfaces punt.
        self.safe_until = float("inf")

    def filenos(self) -> tuple[int, ...]:
        return self._events.filenos() if self._events else ()

    def close(self) -> None:
        self._staging.close()
        if self._events:
            self._events.close()

    @property
    def pending(self) -> bool:
        """Whether the kernel has something that is yet to be compiled."""
        unfinished = self._events is not None and self._events.unfinished
        return not self.has_begun or unfinished or self._job is not None or self._torn

    @property
    def has_work(self) -> bool:
        """A change is urgent, and the interfaces do not punt yet."""
        return bool(self._working or self._queued) and not self._state.firewall.behind

    @property
    def expiry(self) -> float:
        """When the first element may time out that the translated entries take for sure, or 0."""
        earlier = self._earlier_expiry if self._state.firewall.sets.are_ageing else 0
        latest = self._result.expiry if self._result else 0
        return min(filter(None, (earlier, latest)), default=0)

    @property
    def next_deadline(self) -> float | None:
        """When the interfaces must begin to punt, unless newer entries come first."""
        return self.expiry - _PATIENCE if self.expiry and not self._state.firewall.behind else None

    def warnings(self) -> list[str]:
        failure = f"nftables cannot be read ({self._failure}), so all is punted" * bool(
            self._failure
        )
        own = filter(None, (failure, self._tcp_warning))
        return [*self._state.firewall.report.warnings, *own]

    def read_events(self) -> None:
        for commit in self._events.read() if self._events else ():
            self._queue.append(commit)
            self._generation = commit.generation
            if commit.lost or self._has_seen(self._awaited):
                self._awaited = None
            if self._is_urgent(commit):
                self._queued = self._queued or commit

    def _has_seen(self, generation: int | None) -> bool:
        if generation is None or self._generation is None:
            return False
        return (self._generation - generation) % _GENERATIONS < _GENERATIONS // 2

    def _is_urgent(self, commit: Commit) -> bool:
        known, order = self._result, self._order
        if known is None or commit.lost or commit.reshaped:
            return True
        # The thread may be reading rules that lead to any chain or set.
        if self._working and order and any(x.reshaped or x.chains or x.lost for x in order.commits):
            return True
        return not (
            known.chains.isdisjoint(commit.chains) and known.sets.isdisjoint(commit.elements)
        )

    async def follow(self, *, poll: bool) -> None:
        """Comes just before a translation. `poll` also looks for what sends no event."""
        if self._events is None:
            return
        self._wants_poll |= poll
        try:
            self._advance(poll)
            oldest = self._working or self._queued
            if oldest and self._job and not (self._job.done() or self._state.firewall.behind):
                await asyncio.wait([self._job], timeout=oldest.ended + _PATIENCE - time.monotonic())
                self._advance(False)
        finally:
            self._close_if_behind()
        state = self._state
        if poll or state.changed or state.routes.changed:
            for family in Family:
                classifier = state.firewall.classifiers.get(family)
                checks = classifier is not None and classifier.checks_sources
                able = checks and firewall_inputs.main_table_answers(state, family)
                state.firewall.source_checks.put(family, able or None)
        if poll:
            self._read_timings()

    def _advance(self, poll: bool) -> None:
        self.safe_until = time.monotonic()
        self.read_events()
        self._inputs.notice(poll=poll)
        job = self._job if self._job and self._job.done() else None
        if job and (job.exception() or self._staging.advance(job.result().compiled.classifiers)):
            self._take(job)
        if self._job is None:
            self._start_if_needed()

    def _close_if_behind(self) -> None:
        assert self._events
        oldest = self._working or self._queued
        self._torn &= bool(oldest or self._awaited is not None)
        late = oldest is not None and time.monotonic() >= oldest.ended + _PATIENCE
        # No element ages while another result is being compiled or staged.
        late |= bool(self.expiry) and time.monotonic() >= self.expiry - _PATIENCE
        behind = self._state.firewall.behind
        if self._failure:
            behind.put((), Fate.PUNT)
        elif late or self._torn or self._events.unfinished or self._has_no_ruleset:
            behind.put((), Fate.LEFT_OUT)
        elif oldest:
            self.safe_until = oldest.began
        else:
            behind.put((), None)

    @property
    def _has_no_ruleset(self) -> bool:
        return self._staging.made_room or not self.has_begun

    def _start_if_needed(self) -> None:
        inputs, known, last = self._inputs, self._result, self._order
        poll, self._wants_poll = self._wants_poll, False
        if self._failure:
            needed = poll
        elif known and last and not (known.has_chains or self._queue):
            return
        else:
            inputs.refresh()
            due = known and known.next_poll is not None and known.next_poll <= time.monotonic()
            same = last and last.around is inputs.around and last.routed is inputs.routed
            needed = bool(self._queue or not same or (poll and due))
        if not needed:
            return
        inputs.refresh()
        self._order = order = CompileOrder(self._queue, inputs.around, inputs.routed, poll)
        self._queue, self._working, self._queued = [], self._queued, None
        self._job = asyncio.wrap_future(_in_thread(self._worker, order))
        self._job.add_done_callback(lambda _: self._wakeup.set())

    def _take(self, job: "asyncio.Future[CompileResult]") -> None:
        self._job, self._working = None, None
        if isinstance(error := job.exception(), InterruptedError):
            # A commit got in the way, so everything is read again at once.
            self._queue.append(lost := Commit(0, lost=True))
            self._queued = lost
            return
        self.has_begun = True
        if error:
            self._failure = getattr(error, "strerror", None) or "an internal error"
            if not isinstance(error, OSError):
                raise error
            return
        self._earlier_expiry = self.expiry
        if self._result and not self._state.firewall.sets.waiting:
            heap.call_later(partial(heap.empty, *self._result.set_changes.values()))
        self._failure, self._result = "", (result := job.result())
        compiled, state = result.compiled, self._state.firewall
        if result.dumped:
            before, after = result.dumped
            self._awaited = None if after == before or self._has_seen(after) else after
            self._torn = self._queued is not None or self._awaited is not None
        # What was changed meanwhile may be in a chain or a set that only now is reached.
        self._queued = self._queued or next(filter(self._is_urgent, self._queue), None)
        self._inputs.track(compiled.tracked_links)
        if result.only_aged:
            state.sets.age(result.set_changes)
        else:
            is_large = sum(map(len, result.set_changes.values())) > _SET_ENTRIES_AT_ONCE
            state.sets.update(result.set_changes, punting=is_large or bool(state.behind))
        if state.report is not compiled.report:
            state.report = compiled.report
            state.classifiers.become(compiled.classifiers)
            state.used_sets.put((), tuple(sorted(map(str, result.sets))))
            state.tracked.become(compiled.tracked)
            links = firewall_inputs.identities(result.around)
            state.links.become(links | {0: (True,)} if result.has_chains else {})
            self._read_timings()

    def _read_timings(self) -> None:
        asks = self._config.asks_conntrack and self._result and self._result.compiled.asking
        self._state.firewall.timings.become(connections.timings() if asks else {})
        self._tcp_warning = connections.tcp_warning() if asks else ""


def _in_thread(worker: FirewallWorker, order: CompileOrder) -> Future[CompileResult]:
    """Unlike an executor's thread, this one does not keep a stopping controller waiting."""
    future: Future[CompileResult] = Future()

    def run() -> None:
        try:
            future.set_result(worker.run(order))
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    Thread(target=run, name="firewall", daemon=True).start()
    return future
