"""Works out up to what time a round has applied each kind of change."""

import time

from fibmirror.guard.pending import ChangeKind
from fibmirror.netlink.watcher import Watcher
from fibmirror.pipeline.declaration import Changes, Layer


class Progress:
    def __init__(self, watcher: Watcher) -> None:
        self.uncovered = True  # the guard may not know all that the device depends on
        self._watcher = watcher
        self._began = 0.0
        self._drains = 0
        # As of the last time that the state was exact. A later loss may have been of anything.
        self._overruns: int | None = None
        self._translated: dict[ChangeKind, float] = {}

    def begin(self) -> None:
        self._began, self._drains = time.monotonic(), self._watcher.reads_drained

    def distrust(self) -> None:
        """Until the next exact dump."""
        self._overruns = None

    def translating(self, filters_scanned_at: float) -> None:
        """Comes just before the translation takes the state's changes."""
        watcher, state = self._watcher, self._watcher.state
        if not watcher.waiting_for:
            self._overruns = watcher.overruns
        self._translated = {ChangeKind.FILTERS: filters_scanned_at}
        read_all = watcher.reads_drained > self._drains and watcher.overruns == self._overruns
        if read_all and not watcher.must_fetch:
            self._translated |= dict.fromkeys((ChangeKind.OBJECTS, ChangeKind.ROUTES), self._began)
        shaping = state.links.name, state.rules.name, state.firewall.used_sets.name
        self.uncovered |= any(name in shaping for name, _ in state.changed)

    def must_cover(self, changes: Changes) -> bool:
        searches = any(table.layer > Layer.ROUTE and new for (table, _), new in changes.items())
        needed, self.uncovered = self.uncovered or searches, False
        return needed

    def applied(self, *, routes_behind: bool, objects_behind: bool) -> dict[ChangeKind, float]:
        """For when the translation has been written."""
        behind = {ChangeKind.ROUTES: routes_behind, ChangeKind.OBJECTS: objects_behind}
        return {kind: at for kind, at in self._translated.items() if not behind.get(kind)}
