"""Indexes entries by id, and compares what they do whichever ids they were given."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.declaration import Adopted, Entries, Key, Pool, Table, action_fields

Id = tuple[Pool, int]
Part = tuple[Table, int]  # a section, with the id taken out of its scope
Namer = Callable[[Pool, int], int]


def references(action: Action) -> Iterator[tuple[str, Id]]:
    """The fields that hold an id, those of a group's members included."""
    if isinstance(action, Group):
        for member, _ in action.members:
            yield from references(member)
        return
    for name, _, _, pool in action_fields(type(action)):
        if pool and (number := getattr(action, name)):
            yield name, (pool, number)


class EntriesById:
    def __init__(self, entries: Entries) -> None:
        # The sections that have no id for a scope are kept under None.
        self.parts: defaultdict[Id | None, dict[Part, dict[Key, Action]]] = defaultdict(dict)
        self.referrers: Counter[Id] = Counter()
        self.ids: dict[Pool, set[int]] = {pool: set() for pool in Pool}
        for (table, scope), section in entries.items():
            number, rest, *_ = *table.split_scope(scope), 0, 0
            if table.scope and number and section:
                self.parts[table.scope, number][table, rest] = section
                self.ids[table.scope].add(number)
            elif section:
                self.parts[None][table, scope] = section
            if table.key_pool:
                self.ids[table.key_pool].update(map(tables.id_in, section))
            for action, count in Counter(section.values()).items():
                for _, target in references(action):
                    self.referrers[target] += count
        for pool, number in self.referrers:
            self.ids[pool].add(number)


class Meanings:
    """Values that are equal for actions, or ids, that do the same with a packet."""

    def __init__(self, contents: EntriesById, name: Namer) -> None:
        self._contents = contents
        self._name = name
        self._known: dict[Id, Hashable] = {}

    def of_id(self, pool: Pool, number: int) -> Hashable:
        if pool.adopted is Adopted.BY_IDENTITY or not number:
            return number and self._name(pool, number)
        if (pool, number) not in self._known:
            # Entries that someone else wrote may refer to each other in a circle.
            self._known[pool, number] = None
            self._known[pool, number] = frozenset(
                (part, self._of_key(part[0], key), self.of_action(action))
                for part, section in self._contents.parts.get((pool, number), {}).items()
                for key, action in section.items()
            )
        return self._known[pool, number]

    def _of_key(self, table: Table, key: Key) -> Hashable:
        return self.of_id(table.key_pool, tables.id_in(key)) if table.key_pool else key

    def of_action(self, action: Action) -> Hashable:
        if isinstance(action, Group):
            members = Counter((self.of_action(member), weight) for member, weight in action.members)
            return frozenset(members.items())
        values = ((f.pool, getattr(action, f.name)) for f in action_fields(type(action)))
        return type(action).__name__, *(self.of_id(pool, x) if pool else x for pool, x in values)
