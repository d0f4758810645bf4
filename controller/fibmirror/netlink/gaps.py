"""Keeps the routes that a dump skipped from being deleted.

The kernel resumes an IPv6 dump by counting entries, so a deletion during one can make it skip
untouched routes between two datagrams, with no sign. An IPv4 dump counts only among the routes of
one address, so there the deletion must be at the address with which a datagram ended. A dump that
raced with a link or lost its events can lack routes of either family.

A live BGP feed may never leave time for a better one. So such a dump deletes nothing by itself. A
route goes only when three in a row lack it, each with datagrams of another size, so that their gaps
fall in different places.
"""

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.tables import TableKey

DATAGRAM_SIZES = 32_000, 28_300, 24_700
DUMPS_NEEDED = len(DATAGRAM_SIZES)

Places = dict[TableKey, set[Prefix]]


class Gaps:
    """One series of dumps that each may have gaps."""

    def __init__(self) -> None:
        self._lacked: list[Places] = []

    def unconfirmed(self, lacking: Places) -> Places:
        """Takes what the next dump lacks, and returns the part that must be kept for now."""
        self._lacked = [lacking, *self._lacked][:DUMPS_NEEDED]
        if len(self._lacked) < DUMPS_NEEDED:
            return lacking
        return {
            key: prefixes - prefixes.intersection(*(each.get(key, ()) for each in self._lacked))
            for key, prefixes in lacking.items()
        }
