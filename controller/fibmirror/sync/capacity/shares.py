"""Divides a full table of prefixes among its sections, and shrinks the largest first."""

from functools import partial
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline.actions import Action, Shadow, Stop
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section, Table, WhenFull
from fibmirror.pipeline.reasons import Reason
from fibmirror.process.pacing import Steps
from fibmirror.sync.capacity.busy import BusyCovers

# With fewer entries a section is mostly covers, so a new one then waits for room.
_USEFUL = 16


class Shares:
    def __init__(self, table: Table, capacity: int) -> None:
        self._capacity = capacity
        cover = Shadow() if table.when_full is WhenFull.SHADOW else Stop(Reason.TABLE_FULL)
        self._covers = partial(BusyCovers, table, cover)
        self._sections: dict[Section, BusyCovers] = {}
        self._admitted: set[Section] = set()
        self.need = 0
        self.left_out = 0
        self.crowded: dict[Section, BusyCovers] = {}

    def recall(self, given: Entries) -> Steps["Shares"]:
        """Begins with what the table has been given so far, which fits."""
        for section, entries in given.items():
            self._sections[section] = self._covers()
            self._admitted.add(section)
            self.need += len(entries)
            yield from self._sections[section].recall(entries)
        return self

    @property
    def wanted(self) -> Entries:
        return {section: covers.wanted for section, covers in self._sections.items()}

    def lacks(self, section: Section) -> bool:
        return section in self._sections and section not in self._admitted

    def hides(self, section: Section, key: Key) -> bool:
        covers = self._sections.get(section)
        if covers is None or key not in covers.wanted:
            return False
        return self.lacks(section) or covers.hides(cast(Prefix, key))

    def cover_of(self, section: Section, key: Prefix) -> Prefix | None:
        return self._sections[section].cover_of(key) if section in self._sections else None

    def is_gap(self, section: Section, key: Prefix) -> bool:
        return section in self._sections and self._sections[section].is_gap(key)

    def entries(self, section: Section) -> dict[Key, Action]:
        return self._sections[section].wanted if section in self._sections else {}

    def update(self, changes: Changes, earlier: Entries) -> Changes:
        """What the table is to be given. New sections take the covers that `earlier` has."""
        for section, entries in changes.items():
            new = section not in self._sections
            if new:
                self._sections[section] = self._covers()
            self._sections[section].update(entries)
            if new and section in earlier:
                self._sections[section].resume(earlier[section])
                self._admitted.add(section)
        needs = {at: len(each.wanted) for at, each in self._sections.items() if each.wanted}
        self.need = sum(needs.values())
        before, shares = self._admitted, self._divide(needs)
        self._admitted = set(shares)

        out: Changes = {section: {} for section in changes}
        self.left_out, self.crowded = 0, {}
        for section, covers in list(self._sections.items()):
            covers.fit(shares.get(section, 1))
            own = covers.take_changes()
            if covers.follows_traffic:
                self.crowded[section] = covers
            if section in shares:
                self.left_out += covers.hidden
                if section not in before:
                    out[section] = cast(dict[Key, Action | None], covers.shown())
                elif own:
                    out[section] = own
                continue
            self.left_out += len(covers.wanted)
            if section in before:
                out[section] = dict.fromkeys((*own, *covers.shown()))
            if not covers.wanted:
                del self._sections[section]
        return out

    def _divide(self, needs: dict[Section, int]) -> dict[Section, int]:
        if self.need <= self._capacity:
            return needs
        # A cover must be written before what it replaces is deleted, and so needs a spare entry.
        budget = self._capacity - min(self._capacity // 8, 1 + self._capacity // 1000)
        by_scope = sorted(needs, key=lambda section: section[1])
        admitted = [section for section in by_scope if section in self._admitted][:budget]
        claimed = sum(min(needs[section], _USEFUL) for section in admitted)
        for section in by_scope:
            if claimed < budget and section not in self._admitted:
                admitted.append(section)
                claimed += min(needs[section], _USEFUL)

        shares = {}
        admitted.sort(key=lambda section: (needs[section], section[1]))
        for position, section in enumerate(admitted):
            shares[section] = min(needs[section], budget // (len(admitted) - position))
            budget -= shares[section]
        return shares
