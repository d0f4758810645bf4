"""Polls the kernel for settings that send no netlink event.

Nearly every such request needs the RTNL, which the kernel holds for seconds while it flushes a full
table. So the work comes in small steps, between which the mirror checks for failures.
"""

import time
from collections.abc import Callable, Iterator

from fibmirror.netlink import links
from fibmirror.netlink.filters import Filters
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.watcher import Watcher
from fibmirror.sync.target import Ports

PollStep = Callable[[], None]

_THOROUGH_SECONDS = 5
_LOOPBACK = 1


def await_rtnl() -> None:
    """For a thread: blocks for as long as the kernel holds the lock."""
    with Netlink() as channel:
        links.get(channel, _LOOPBACK)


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
        if tick or thorough or self._links_changed():
            yield self.reconcile
            yield from self._fetches()
        if self.filters.changed() or alarmed or tick or thorough or self._links_changed():
            yield self._scan_filters
        if thorough:
            # With thousands of links it takes long, so it is done less often.
            self._next_thorough = began + max(_THOROUGH_SECONDS, 20 * (time.monotonic() - began))

    def _fetches(self) -> Iterator[PollStep]:
        for _ in range(3):
            # A rule fetched ahead of unread events could lead to a table that is yet to be filled.
            if self._watcher.must_fetch and self._watcher.drained:
                yield self._watcher.fetch_stale

    def _links_changed(self) -> bool:
        return any(name == self._state.links.name for name, _ in self._state.changed)

    def failing_ports(self) -> set[str]:
        """Those whose link has failed, until the events that follow from that have been read."""
        read_all = self._watcher.reads_drained > self._reconciled_at
        self._unconfirmed = {
            name for name in self._unconfirmed if self._state.is_live(name) and not read_all
        }
        return self._unconfirmed | (self._ports.failing() if self.ports_changed else set())

    def reconcile(self) -> None:
        self._unconfirmed, self._reconciled_at = self.failing_ports(), self._watcher.reads_drained
        self.ports_changed = False
        self._ports.reconcile(self._state, self.filled)

    def _scan_filters(self) -> None:
        began = time.monotonic()
        self._state.filters.become(self.filters.scan(self._state.links))
        self.scanned_at = began
