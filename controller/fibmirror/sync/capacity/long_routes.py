"""Keeps main's IPv6 routes that are longer than /64 within the table that a device has for them.

The routes of one /64 are installed together or not at all. In their place the /64 punts, by an
entry of the far larger table of short routes. Room that a change frees is not used until the next,
since new entries are written before old ones are deleted.
"""

from collections import defaultdict
from typing import cast

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline.actions import Action, Stop
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section
from fibmirror.pipeline.long_routes import LONGEST_SHORT_ROUTE, SHORT_ROUTES
from fibmirror.pipeline.reasons import Reason

Subnet = tuple[Section, Prefix]

_COVER = Stop(Reason.TABLE_FULL)


class LongRoutes:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._wanted: dict[Subnet, dict[Key, Action]] = {}  # with the route of the /64 itself
        self._covered: dict[Subnet, None] = {}  # in the order in which they are to move in
        self._used = 0
        self._freed = False

    @property
    def left_out(self) -> int:
        return sum(len(self._wanted[subnet]) for subnet in self._covered)

    @property
    def is_full(self) -> bool:
        return bool(self._covered)

    def cover_of(self, section: Section, key: Key) -> Prefix | None:
        if not (self._covered and section[0] is SHORT_ROUTES and _in_a_subnet(key)):
            return None
        subnet = _subnet(section, key)
        return subnet[1] if subnet in self._covered else None

    def hides(self, section: Section, key: Key) -> bool:
        cover = self.cover_of(section, key)
        return cover is not None and key in self._wanted[section, cover]

    def fit(self, changes: Changes, earlier: Entries) -> Changes:
        """The changes to pass on. Subnets whose long routes are in `earlier` go first."""
        out, by_subnet = _take_subnets(changes)
        free = self.capacity - self._used
        freed, self._freed = self._freed, False
        for subnet in self._covered if freed and free else ():
            by_subnet.setdefault(subnet, {})

        def is_new(subnet: Subnet) -> bool:
            if subnet in self._wanted:
                return subnet in self._covered
            present = earlier.get(subnet[0], {})
            return not any(key in present for key in by_subnet[subnet] if key != subnet[1])

        for subnet in sorted(by_subnet, key=is_new):
            before = self._shown(subnet)
            merged = self._wanted.pop(subnet, {}) | by_subnet[subnet]
            if wanted := {key: action for key, action in merged.items() if action}:
                self._wanted[subnet] = wanted
            if (added := len(wanted.keys() - before.keys() - {subnet[1]})) <= free:
                free -= added
                self._covered.pop(subnet, None)
            else:
                self._covered.setdefault(subnet)
                added = 0
            after = self._shown(subnet)
            removed = len(before.keys() - after.keys() - {subnet[1]})
            self._used += added - removed
            self._freed |= removed > 0
            for key in before.keys() | after.keys():
                if before.get(key) != after.get(key):
                    out.setdefault(subnet[0], {})[key] = after.get(key)
        return out

    def _shown(self, subnet: Subnet) -> dict[Key, Action]:
        return {subnet[1]: _COVER} if subnet in self._covered else self._wanted.get(subnet, {})


def _in_a_subnet(key: Key) -> bool:
    return cast(Prefix, key)[-1] >= LONGEST_SHORT_ROUTE


def _subnet(section: Section, key: Key) -> Subnet:
    return section, prefixes.make(cast(Prefix, key)[:-1], LONGEST_SHORT_ROUTE)


def _take_subnets(changes: Changes) -> tuple[Changes, dict[Subnet, dict[Key, Action | None]]]:
    """The other changes, and those of /64 and longer."""
    rest = dict(changes)
    by_subnet: dict[Subnet, dict[Key, Action | None]] = defaultdict(dict)
    for section, entries in changes.items():
        if section[0] is SHORT_ROUTES:
            rest[section] = own = dict(entries)
            for key in entries:
                if _in_a_subnet(key):
                    by_subnet[_subnet(section, key)][key] = own.pop(key)
    return rest, by_subnet
