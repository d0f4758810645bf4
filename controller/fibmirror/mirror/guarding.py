"""Tells the guard what the device depends on, and how far each round has brought it."""

from functools import partial

from fibmirror.guard import coverage
from fibmirror.guard.client import GuardClient
from fibmirror.guard.pending import ChangeKind
from fibmirror.guard.progress import Progress
from fibmirror.mirror.supervisor import Job
from fibmirror.mirror.wakeup import Wakeup
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline.declaration import Changes, Pool


class GuardReporter:
    """With `--stale-after 0` there is no guard, and so no client. Then it sends nothing."""

    def __init__(
        self, client: GuardClient | None, watcher: Watcher, writer: FibWriter, wakeup: Wakeup
    ) -> None:
        self.client = client
        self._watcher = watcher
        self._writer = writer
        self._covered_ids: dict[object, int] = {}
        self._progress = Progress(watcher)
        if client:
            client.wake = wakeup.set
            writer.connection.on_connect = partial(client.hand_over, writer.sync.device.gate)

    def jobs(self) -> list[Job]:
        client = self.client
        return [client.run, partial(self._dismiss_old_guards, client)] if client else []

    async def _dismiss_old_guards(self, client: GuardClient) -> None:
        await self._writer.filled.wait()
        await client.dismiss_predecessors()

    @property
    def waiting_for(self) -> str:
        return self.client.waiting_for if self.client else ""

    @property
    def wants_filter_scan(self) -> bool:
        client = self.client
        return bool(client and self._writer.filled.is_set() and client.wants(ChangeKind.FILTERS))

    def warnings(self) -> list[str]:
        return self.client.warnings() if self.client else []

    async def is_clear(self, *, strictly: bool) -> bool:
        return not self.client or await self.client.is_clear(strictly=strictly)

    def distrust(self) -> None:
        """Reports no progress on events until the next exact dump."""
        self._progress.distrust()

    def begin_round(self) -> None:
        self._progress.begin()

    def note_adoption(self) -> None:
        """The ids that the guard knows may have changed."""
        self._progress.uncovered = True

    def take_restore_request(self) -> bool:
        """Whether the entries that the guard stopped may be written again, and can be now."""
        if not (self.client and self.client.must_restore and self._writer.connection.in_use):
            return False
        self.client.must_restore = False
        return True

    def before_translation(self, filters_scanned_at: float) -> None:
        self._progress.translating(filters_scanned_at)

    def before_write(self, changes: Changes) -> None:
        if not (self.client and self._writer.connection.in_use):
            return
        # A route or a neighbour can give a link a second id, though no link has changed.
        ids = self._writer.fib.graph.ids.given(Pool.INTERFACE)
        if self._progress.must_cover(changes) or ids != self._covered_ids:
            self._covered_ids = {**ids}
            self.client.cover(coverage.of(self._writer.fib))

    def after_write(self, expiry: float) -> None:
        """`expiry` is when the first element of an nftables set may time out, or 0."""
        if self.client and self._writer.filled.is_set():
            fib = self._writer.fib
            applied = self._progress.applied(
                routes_behind=fib.forwarding_behind, objects_behind=fib.objects_behind
            )
            self.client.report(applied, self._watcher.next_deadline or 0, expiry)
