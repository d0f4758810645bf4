"""Finds, for each id of the wanted entries, the id that a device has for the same thing.

Where both sides have an entry under one key, the ids in the two actions get a vote as a pair. That
leads from the interfaces down to the adjacencies. What no vote reaches, as on a device whose
filling was cut short, is paired by its contents. An id that is left unpaired only costs writes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import islice, product

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Group
from fibmirror.pipeline.declaration import Adopted, Entries, Key, LiveUpdate, Pool
from fibmirror.sync.adoption.contents import (
    EntriesById,
    Id,
    Meanings,
    Part,
    references,
)

Pair = tuple[int, int]  # wanted, installed

_NAMES = [pool for pool in Pool if pool.adopted is Adopted.BY_IDENTITY]
_VALUES = [pool for pool in Pool if pool.adopted is Adopted.BY_CONTENTS]
# Giving one of these ids another meaning would close the interfaces.
_NEVER_MODIFIED = {
    table.scope
    for table in tables.TABLES
    if table.live_update in (LiveUpdate.ACTIONS, LiveUpdate.NONE)
}
_SAMPLE = 32
_TELLING = 8  # an entry that more ids than this have in common says nothing about any


class Matching:
    def __init__(self, wanted: Entries, installed: Entries) -> None:
        self.wanted, self.installed = EntriesById(wanted), EntriesById(installed)
        self._found: dict[Pool, dict[int, int]] = {pool: {} for pool in Pool}
        self._taken: set[Id] = set()
        self._votes: dict[Pool, Counter[Pair]] = {pool: Counter() for pool in Pool}
        self._compared: set[tuple[Id | None, Id | None]] = set()
        # Until the names are paired, entries can be compared only without them.
        self._wanted_outline = Meanings(self.wanted, lambda pool, number: 1)
        self._installed_outline = Meanings(self.installed, lambda pool, number: 1)

    def solve(self) -> dict[Pool, dict[int, int]]:
        self._compare(None, None)
        self._vote_for_ways_out()
        for unreferenced in (False, False, True):
            for pool in _NAMES:
                self._pair_names(pool)
            wanted = Meanings(self.wanted, lambda pool, n: self._found[pool].get(n, -n))
            installed = Meanings(self.installed, lambda pool, n: n)
            for pool in _VALUES:
                self._pair_by_votes(pool, wanted, installed)
                if unreferenced:
                    self._pair_equals(pool, wanted, installed)
        return self._found

    def _vote_for_ways_out(self) -> None:
        """An id that no packet comes in by is known by its adjacencies' port, VLAN and MAC."""
        votes = self._votes[Pool.INTERFACE]
        mine = _ways_out(self.wanted, {pair[0] for pair in votes})
        theirs = _ways_out(self.installed, {pair[1] for pair in votes})
        for place in mine.keys() & theirs.keys():
            votes.update(product(mine[place], theirs[place]))

    def _pair(self, pool: Pool, mine: int, theirs: int) -> None:
        if mine in self._found[pool] or (pool, theirs) in self._taken or theirs >= pool.size:
            return
        self._found[pool][mine] = theirs
        self._taken.add((pool, theirs))
        self._compare((pool, mine), (pool, theirs))

    def _pair_names(self, pool: Pool) -> None:
        votes, likeness = self._votes[pool], self._likeness(pool)

        def merit(pair: Pair) -> tuple[float, int]:
            return likeness.get(pair, 0) + (0.6 if pair in votes else 0), votes[pair]

        for pair in sorted(votes.keys() | likeness.keys(), key=merit, reverse=True):
            # Where packets can reach an id, a few entries in common are no reason to reuse it.
            if merit(pair)[0] > 0.5 or not self.installed.referrers[pool, pair[1]]:
                self._pair(pool, *pair)

    def _likeness(self, pool: Pool) -> dict[Pair, float]:
        """For unpaired ids, the share of some installed entries that the wanted id has too."""
        samples: defaultdict[Part, dict[Key, defaultdict[Hashable, list[int]]]] = defaultdict(dict)
        sizes: Counter[int] = Counter()
        for theirs in self.installed.ids[pool] - set(self._found[pool].values()):
            for part, section in self.installed.parts.get((pool, theirs), {}).items():
                for key, action in islice(section.items(), 0 if part[0].key_pool else _SAMPLE):
                    owners = samples[part].setdefault(key, defaultdict(list))
                    owners[self._installed_outline.of_action(action)].append(theirs)
                    sizes[theirs] += 1
        shared: Counter[Pair] = Counter()
        for mine in self.wanted.ids[pool] - self._found[pool].keys():
            for part, section in self.wanted.parts.get((pool, mine), {}).items():
                for key in _shared_keys(samples[part], section):
                    alike = samples[part][key][self._wanted_outline.of_action(section[key])]
                    if len(alike) <= _TELLING:
                        shared.update((mine, theirs) for theirs in alike)
        return {pair: count / sizes[pair[1]] for pair, count in shared.items()}

    def _pair_by_votes(self, pool: Pool, wanted: Meanings, installed: Meanings) -> None:
        found = self._found[pool]
        ranked = [each for each in self._votes[pool].most_common() if each[0][0] not in found]
        for (mine, theirs), _ in ranked:
            if wanted.of_id(pool, mine) == installed.of_id(pool, theirs):
                self._pair(pool, mine, theirs)
        if pool in _NEVER_MODIFIED:
            return
        # An id may change its meaning if all that refers to it wants that. For a nexthop most is
        # enough, or one withdrawn route would have a million rewritten.
        for (mine, theirs), count in ranked:
            referrers = self.installed.referrers[pool, theirs]
            if count >= referrers or (pool is Pool.NEXTHOP and 2 * count >= referrers):
                self._pair(pool, mine, theirs)

    def _pair_equals(self, pool: Pool, wanted: Meanings, installed: Meanings) -> None:
        spare = defaultdict(list)
        for theirs in sorted(
            self.installed.ids[pool] - set(self._found[pool].values()), reverse=True
        ):
            spare[installed.of_id(pool, theirs)].append(theirs)
        for mine in sorted(self.wanted.ids[pool] - self._found[pool].keys()):
            if equals := spare.get(wanted.of_id(pool, mine)):
                self._pair(pool, mine, equals.pop())

    def _compare(self, mine: Id | None, theirs: Id | None) -> None:
        """Collects the votes of two ids' entries."""
        if (mine, theirs) in self._compared:
            return
        self._compared.add((mine, theirs))
        installed_parts = self.installed.parts.get(theirs, {})
        for part, section in self.wanted.parts.get(mine, {}).items():
            installed = installed_parts.get(part, {})
            keys = self._installed_keys(part, section)
            actions = Counter(zip(section.values(), map(installed.get, keys), strict=True))
            for (new, old), count in actions.items():
                if old:
                    self._vote(new, old, count)

    def _installed_keys(self, part: Part, section: dict[Key, Action]) -> Iterator[Key]:
        if (pool := part[0].key_pool) is None:
            return iter(section)
        found = self._found[pool]
        return (tables.id_key(found.get(tables.id_in(key), 0)) for key in section)

    def _vote(self, new: Action, old: Action, count: int) -> None:
        if isinstance(new, Group) and isinstance(old, Group):
            for members in self._like_members(new, old):
                self._vote(*members, count)
        elif type(new) is type(old):
            theirs = dict(references(old))
            for name, (pool, mine) in references(new):
                if name in theirs:
                    self._votes[pool][mine, theirs[name][1]] += count
                    # Rules name tables and counters, which are paired before the rules can be.
                    if pool in (Pool.RULE_SET, Pool.FIREWALL):
                        self._compare((pool, mine), theirs[name])

    def _like_members(self, new: Group, old: Group) -> Iterator[tuple[Action, Action]]:
        """Members have no keys, so those that look alike are paired, and then the odd one out."""
        mine, theirs = defaultdict(list), defaultdict(list)
        for member, _ in new.members:
            mine[self._wanted_outline.of_action(member)].append(member)
        for member, _ in old.members:
            theirs[self._installed_outline.of_action(member)].append(member)
        for outline in mine.keys() & theirs.keys():
            yield from product(mine.pop(outline), theirs.pop(outline))
        odd = [[member for alike in side.values() for member in alike] for side in (mine, theirs)]
        if len(odd[0]) == len(odd[1]) == 1:
            yield odd[0][0], odd[1][0]


def _ways_out(contents: EntriesById, others: set[int]) -> dict[tuple[int, int, int], set[int]]:
    found = defaultdict(set)
    for number in contents.ids[Pool.ADJACENCY]:
        parts = contents.parts.get((Pool.ADJACENCY, number), {})
        out = parts.get((tables.ADJACENCIES, 0), {}).get(())
        if isinstance(out, Forward) and out.interface not in others:
            found[out.port, out.vlan, out.source_mac].add(out.interface)
    return found


def _shared_keys(one: Collection[Key], other: Collection[Key]) -> Iterator[Key]:
    fewer, more = sorted((one, other), key=len)
    return filter(more.__contains__, fewer)
