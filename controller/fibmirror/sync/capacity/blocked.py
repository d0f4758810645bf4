"""Makes an entry punt while something that it refers to is left out or has too wide an id."""

from collections import Counter
from collections.abc import Mapping

from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Key, Layer, Pool, Section, Table, WhenFull
from fibmirror.pipeline.reasons import Reason
from fibmirror.sync.capacity import needs
from fibmirror.sync.ordering.punts import punt

Cause = Section | Pool


class Blocked:
    def __init__(self) -> None:
        self.missing: set[Section] = set()  # wanted, and left out altogether
        self.entries: dict[Section, dict[Key, tuple[Action, Cause]]] = {}
        self.counts: Counter[Table] = Counter()
        self._waiting: dict[Cause, dict[Section, set[Key]]] = {}

    @property
    def exhausted(self) -> list[Pool]:
        return [pool for pool in Pool if pool in self._waiting]

    def admit(self, section: Section) -> Changes:
        """Returns the entries that waited for the section, which are to be checked again."""
        self.missing.remove(section)
        return {
            each: {key: self.entries[each][key][0] for key in keys}
            for each, keys in self._waiting.get(section, {}).items()
        }

    def causes(
        self, section: Section, entries: Mapping[Key, Action | None]
    ) -> dict[Key, tuple[Action, Cause]]:
        """The entries that cannot be installed as they are."""
        pool = section[0].scope
        if pool and needs.scope_too_wide(section):
            return {key: (action, pool) for key, action in entries.items() if action}
        if not section[0].address_bytes:
            found = ((key, self._cause(section, key, a)) for key, a in entries.items() if a)
            return {key: blocked for key, blocked in found if blocked}
        if section[0].layer is Layer.ROUTE and not (self.missing or self.entries):
            return {}  # an id that is too wide has blocked its own entries by now
        # A million routes share a few actions.
        distinct = dict(zip(map(id, entries.values()), entries.values(), strict=True))
        bad = {n: x for n, a in distinct.items() if a and (x := self._cause(section, (), a))}
        return {key: bad[id(a)] for key, a in entries.items() if id(a) in bad} if bad else {}

    def _cause(self, section: Section, key: Key, action: Action) -> tuple[Action, Cause] | None:
        if pool := needs.too_wide(action):
            return action, pool
        for each in needs.needed(section, key, action) if self.missing else ():
            if each in self.missing:
                return action, each
        return None

    def punt_blocked(
        self, section: Section, entries: dict[Key, Action | None], before: Mapping[Key, Action]
    ) -> dict[Key, Action | None]:
        """The changes with a punt for each entry that is blocked. `before` is what came of it."""
        table, known = section[0], self.entries.get(section, {})
        if table.when_full is WhenFull.ALL_OR_NONE:
            entries = {**before, **{key: old for key, (old, _) in known.items()}, **entries}
        found = self.causes(section, entries)
        if found and table.when_full is WhenFull.ALL_OR_NONE:
            cause = next(iter(found.values()))[1]
            found = {key: (action, cause) for key, action in entries.items() if action}
        for key in known.keys() & entries.keys() if known else ():
            self._forget(section, key)
        if not found:
            return entries
        self.entries.setdefault(section, {}).update(found)
        self.counts[table] += len(found)
        for key, (_, cause) in found.items():
            self._waiting.setdefault(cause, {}).setdefault(section, set()).add(key)
        instead = None if needs.scope_too_wide(section) else punt(table, Reason.TABLE_FULL)
        return entries | dict.fromkeys(found, instead)

    def _forget(self, section: Section, key: Key) -> None:
        _, cause = self.entries[section].pop(key)
        self.counts[section[0]] -= 1
        waiting = self._waiting[cause]
        waiting[section].remove(key)
        if not waiting[section]:
            del waiting[section]
        if not waiting:
            del self._waiting[cause]
        if not self.entries[section]:
            del self.entries[section]
