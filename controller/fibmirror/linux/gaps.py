"""Making up for the routes that an IPv6 dump skips.

The kernel resumes an IPv6 dump by counting entries, so a deletion during one can make it skip
untouched routes between two datagrams, with no sign. A live BGP feed may never leave time for a
dump without one. So such a dump deletes nothing by itself. A route goes only when three in a row
lack it, each with datagrams of another size, so that their gaps fall in different places.
"""

from fibmirror.kernel.tables import RoutingTables, TableKey
from fibmirror.kernel.values import Family
from fibmirror.prefix import Prefix

DATAGRAM_SIZES = 32_000, 28_300, 24_700


class Gaps:
    """One series of dumps that each may have gaps."""

    def __init__(self) -> None:
        self._dumps = 0
        self._never_seen: dict[TableKey, set[Prefix]] = {}

    def fill(self, live: RoutingTables, fresh: RoutingTables) -> bool:
        """Copies into `fresh` what it may have skipped. True once no more dumps are needed."""
        self._dumps += 1
        settled = self._dumps >= len(DATAGRAM_SIZES)
        before, self._never_seen = self._never_seen, {}
        for key, table in live.tables.items():
            if key[0] is not Family.IPV6:
                continue
            missing = table.keys() - fresh.tables[key].keys()
            never_seen = missing if self._dumps == 1 else missing & before.get(key, set())
            self._never_seen[key] = never_seen
            kept = missing - never_seen if settled else missing
            fresh.tables[key].update((prefix, table[prefix]) for prefix in kept)
        return settled
