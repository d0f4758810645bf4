"""Finding what could filter transit packets: netfilter, IPsec policies and tc.

What cannot be read counts as a filter on every link, so that a failure never opens a firewall.
"""

import errno
from collections.abc import Mapping

from fibmirror.kernel.values import Family, Link
from fibmirror.linux.filters.ipsec import Ipsec
from fibmirror.linux.filters.iptables import LegacyIptables
from fibmirror.linux.filters.nftables import Nftables
from fibmirror.linux.filters.source import EVERY_LINK, Findings, Source
from fibmirror.linux.filters.tc import Tc
from fibmirror.linux.filters.tcx import Tcx

_KINDS: tuple[type[Source], ...] = Nftables, LegacyIptables, Ipsec, Tc, Tcx


class Filters:
    """Looks at the namespace of the thread that calls it."""

    def __init__(self) -> None:
        self._sources: dict[type[Source], Source] = {}
        self._absent: set[type[Source]] = set()

    def filenos(self) -> tuple[int, ...]:
        """What becomes readable on a change. A scan may alter the set."""
        return tuple(each.events.fileno() for each in self._sources.values() if each.events)

    def changed(self) -> bool:
        """Reads the events, and says whether they call for a scan."""
        notices = [source.drain() for source in self._sources.values()]
        return any(notices)

    def scan(self, links: Mapping[int, Link]) -> Findings:
        """Names one filter for each link, or 0 for every link, and family that has any."""
        found: Findings = {}
        for kind in _KINDS:
            if kind not in self._absent:
                found = self._scan(kind, links) | found
        return found

    def _scan(self, kind: type[Source], links: Mapping[int, Link]) -> Findings:
        try:
            if kind not in self._sources:
                self._sources[kind] = kind()
            self._sources[kind].drain()
            return self._sources[kind].scan(links)
        except OSError as error:
            # Its socket may be in the middle of a dump, so the next scan starts afresh.
            if source := self._sources.pop(kind, None):
                source.close()
            elif error.errno == errno.EPROTONOSUPPORT:
                self._absent.add(kind)
                return {}
            unread = f"any {kind.subject} (which cannot be read: {error.strerror or error})"
            return {(EVERY_LINK, family): unread for family in Family}

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()
