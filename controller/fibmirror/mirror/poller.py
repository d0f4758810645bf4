"""Polls the kernel for settings that send no netlink event.

Nearly every such request needs the RTNL, which the kernel holds for seconds while it flushes a full
table. So each step makes its requests in a thread, while the mirror goes on checking for failures.
"""

import time
from collections.abc import Callable, Coroutine, Iterator

from fibmirror.netlink.filters import Filters
from fibmirror.netlink.watcher import Watcher
from fibmirror.process.pacing import to_its_end
from fibmirror.sync.target import Ports

PollStep = Callable[[], Coroutine[None, None, None]]

_THOROUGH_SECONDS = 5
_ATTEMPTS = 3


class KernelPoller:
    def __init__(self, watcher: Watcher, ports: Ports, mirrors_firewall: bool) -> None:
        self.filled = False
        self.ports_changed = False
        self.filters = Filters(without_nftables=mirrors_firewall)
        self.scanned_at = 0.0  # when the last scan of the filters began
        self._watcher = watcher
        self._state = watcher.state
        self._ports = ports
        self._next_thorough = 0.0
        self._unconfirmed: set[str] = set()  # failed ports whose events are yet to be read
        self._reconciled_at = 0
        self._is_reconciling = False
        # The versions of the links that the ports and the filters were last read for.
        self._reconciled_links = self._scanned_links = -1

    def watch_ports(self, wake: Callable[[], None]) -> None:
        def changed() -> None:
            self.ports_changed = True
            wake()

        self._ports.start(changed)

    def due(self, *, tick: bool, asked: bool, alarmed: bool) -> Iterator[PollStep]:
        """Decides on each step only once the one before it is done."""
        began = time.monotonic()
        thorough = asked or began >= self._next_thorough
        if self.ports_changed:
            yield self.reconcile
        if tick or thorough:
            yield lambda: self._watcher.poll(thorough=thorough)
        yield from self._fetches()
        must_scan = alarmed or tick or thorough
        must_reconcile = tick or thorough
        # Links can change while a step waits, and it has then gone by the old ones.
        for _ in range(_ATTEMPTS):
            if must_reconcile or self._state.links.version != self._reconciled_links:
                yield self.reconcile
                yield from self._fetches()
            must_scan |= self.filters.changed()
            if must_scan or self._state.links.version != self._scanned_links:
                yield self._scan_filters
            if self.has_seen_links:
                break
            must_scan = must_reconcile = False
        if thorough:
            # With thousands of links it takes long, so it is done less often.
            self._next_thorough = began + max(_THOROUGH_SECONDS, 20 * (time.monotonic() - began))

    @property
    def has_seen_links(self) -> bool:
        """Whether the ports and the filters have been read since the links last changed."""
        return self._state.links.version == self._reconciled_links == self._scanned_links

    def _fetches(self) -> Iterator[PollStep]:
        for _ in range(_ATTEMPTS):
            # A rule fetched ahead of unread events could lead to a table that is yet to be filled.
            if self._watcher.must_fetch and self._watcher.drained:
                yield self._watcher.fetch_stale

    @property
    def must_tell_linux(self) -> bool:
        """Whether a switch's port may have failed, whose netdev is yet to lose its carrier."""
        return self.ports_changed or (self._is_reconciling and bool(self._unconfirmed))

    def failing_ports(self) -> set[str]:
        """Those whose link has failed, until the events that follow from that have been read."""
        read_all = self._watcher.reads_drained > self._reconciled_at and not self._is_reconciling
        self._unconfirmed = {
            name for name in self._unconfirmed if self._state.is_live(name) and not read_all
        }
        failing = self._unconfirmed | (self._ports.failing() if self.ports_changed else set())
        if self._is_reconciling:
            self._unconfirmed = failing
        return failing

    async def reconcile(self) -> None:
        self._unconfirmed, self._is_reconciling = self.failing_ports(), True
        self.ports_changed, version = False, self._state.links.version
        try:
            await self._ports.reconcile(self._state, self.filled)
            self._reconciled_links = version
        finally:
            self._reconciled_at, self._is_reconciling = self._watcher.reads_drained, False

    async def _scan_filters(self) -> None:
        began, links = time.monotonic(), self._state.links
        version = links.version
        self._state.filters.become(await to_its_end(self.filters.scan, dict(links)))
        self.scanned_at, self._scanned_links = began, version
