"""Gives wide roots to the small tables that every packet reads, so that one step finds a value."""

from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Section
from fibmirror.pipeline.firewall_tables import ZONES
from fibmirror.targets.xdp import encoding
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.trie import Tries

# Nearly every address then takes the same short way through a screen.
_SCREEN_BITS = {
    tables.DESTINATION_SCREEN[Family.IPV4]: 9,
    tables.DESTINATION_SCREEN[Family.IPV6]: 18,
    **dict.fromkeys(tables.SOURCE_SCREEN.values(), 9),
}
# Only one table is main, so that can have the root of a full table whatever its size.
_SCOPED_BITS = {
    tables.INTERFACES: lib.VLAN_KEY_BITS,
    ZONES: 11,
    tables.MAIN_ROUTES[Family.IPV4]: 16,
}
# A port's root takes 64 KiB, so only the first ones get it.
_MOST_SCOPES = 48


class RootWidths:
    def __init__(self, tries: Tries) -> None:
        self._tries = tries
        self._widened: set[int] = set()
        for screen, bits in _SCREEN_BITS.items():
            tries.widen(encoding.root((screen, 0)), bits)

    def prepare(self, section: Section) -> None:
        """For a section that is about to be written."""
        bits = _SCOPED_BITS.get(section[0])
        if not bits or (root := encoding.root(section)) in self._widened:
            return
        for emptied in list(filter(self._tries.is_empty, self._widened)):
            self._tries.widen(emptied, 0)
            self._widened.remove(emptied)
        if len(self._widened) < _MOST_SCOPES:
            self._tries.widen(root, bits)
            self._widened.add(root)
