"""Finds the ids of the hosts' adjacencies on a device, by the neighbour tables' keys.

A draft translates only a few hosts, since matching them by their contents would be slow.
"""

from collections.abc import Hashable, Mapping

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, UseAdjacency
from fibmirror.pipeline.declaration import Entries, Key, Pool
from fibmirror.translate.adjacencies import Adjacency
from fibmirror.translate.ids import Ids
from fibmirror.translate.placement import InterfaceId


class UndraftedHosts:
    def __init__(self, draft: Ids, installed: Entries) -> None:
        self._draft = draft
        self._by_interface: dict[int, list[tuple[bytes, int]]] = {}
        self.numbers: set[int] = set()
        self.rest = dict(installed)  # what is left to be matched
        drafted = {x.address for x in draft.given(Pool.ADJACENCY) if isinstance(x, Adjacency)}
        for section, entries in installed.items():
            if section[0] in tables.NEIGHBOURS.values():
                self.rest[section] = self._sift(section[1], entries, drafted)
        for number in self.numbers:
            self.rest.pop((tables.ADJACENCIES, number), None)

    def _sift(
        self, interface: int, entries: Mapping[Key, Action], drafted: set[bytes]
    ) -> dict[Key, Action]:
        left = {}
        for key, action in entries.items():
            if (
                isinstance(key, bytes)
                and isinstance(action, UseAdjacency)
                and key[:-1] not in drafted
                and action.adjacency not in self.numbers
            ):
                self.numbers.add(action.adjacency)
                self._by_interface.setdefault(interface, []).append((key[:-1], action.adjacency))
            else:
                left[key] = action
        return left

    @property
    def interfaces(self) -> set[int]:
        return set(self._by_interface)

    def promises(self, found: Mapping[Pool, Mapping[int, int]]) -> dict[Hashable, int]:
        """`found` gives the device's id for each of the draft's that was matched."""
        taken = {0, *found[Pool.ADJACENCY].values()}
        return {
            Adjacency(recipe.link, address): number
            for recipe, mine in self._draft.given(Pool.INTERFACE).items()
            if type(recipe) is InterfaceId and mine in found[Pool.INTERFACE]
            for address, number in self._by_interface.get(found[Pool.INTERFACE][mine], ())
            if number not in taken and number < Pool.ADJACENCY.size
        }
