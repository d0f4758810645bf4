"""Compresses the tables of routes as they change.

Only routes with equal actions are merged. An action holds all that a data plane learns from a
route, so a backup, a short prefix, a subtree, a throw and a punt's reason all keep routes apart.
An address with no route gets no entry. The entries depend on the routes alone, and not on their
history, so a restart and `verify` arrive at the same ones.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import SHARD, PrefixMap
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section, Table
from fibmirror.pipeline.firewall_tables import SOURCE_ROUTES
from fibmirror.process.pacing import Steps
from fibmirror.sync.compression.tree import BlockTree, load

COMPRESSED = frozenset(
    table
    for by_family in (tables.MAIN_ROUTES, tables.OTHER_ROUTES, SOURCE_ROUTES)
    for table in by_family.values()
)
# For one changed route: the old entries and the new ones of its block.
MOST_WRITES = 513
_ROUTES_AT_ONCE = 4000


class Compressor:
    """Its generators do a few milliseconds of work in each step, and must be run to their end."""

    def __init__(self) -> None:
        self._max_label: int = load()[1].MAX_LABEL
        self._trees: dict[Section, BlockTree] = {}
        # Ids are reused, so the actions that there have ever been stay few.
        self._actions: list[Action | None] = [None]
        self._labels: dict[Action | None, int] = {None: 0}

    def update(self, changes: Changes, out: Changes) -> Steps[None]:
        """Fills `out` with the changes to the compressed tables, which may change nothing."""
        for section, routes in changes.items():
            if section[0] not in COMPRESSED or not routes:
                out[section] = routes
                continue
            if section not in self._trees:
                self._trees[section] = BlockTree(section[0].address_bytes)
            sharded = cast(dict[Key, Action | None], PrefixMap()) if len(routes) > SHARD else {}
            tree, entries = self._trees[section], out.setdefault(section, sharded)
            for prefixes, actions in slices(routes):
                tree.set_routes(prefixes, self._label(actions))
                yield
            for prefixes, labels in tree.flush():
                actions = list(map(self._actions.__getitem__, labels))
                entries.update(dict(zip(prefixes, actions, strict=True)))
                yield
            if not tree.routes:
                del self._trees[section]

    def update_all(self, wanted: Entries) -> Entries:
        """For a new compressor. It does not pause, so a large table needs a thread."""
        out: Changes = {}
        for _ in self.update(cast(Changes, wanted), out):
            pass
        return cast(Entries, out)

    def _label(self, actions: list[Action | None]) -> Iterator[int]:
        # A million routes share a few actions, which are slow to hash.
        identities, found = list(map(id, actions)), {}
        for identity, action in dict(zip(identities, actions, strict=True)).items():
            found[identity] = self._labels.setdefault(action, len(self._actions))
            if found[identity] == len(self._actions):
                self._actions.append(action)
        assert len(self._actions) <= self._max_label
        return map(found.__getitem__, identities)

    def tree(self, section: Section) -> BlockTree | None:
        return self._trees.get(section)

    def trees(self, table: Table) -> dict[Section, BlockTree]:
        return {section: tree for section, tree in self._trees.items() if section[0] is table}

    def route(self, section: Section, prefix: Prefix) -> Action | None:
        """The action that was given for just this prefix."""
        tree = self._trees.get(section)
        return self._actions[tree.label(prefix)] if tree else None

    def count(self, section: Section, test: Callable[[Action], bool]) -> int:
        """The section's routes whose actions pass the test."""
        chosen = bytes(action is not None and test(action) for action in self._actions)
        return self._trees[section].count(chosen) if any(chosen) else 0


def slices(
    routes: Mapping[Key, Action | None],
) -> Iterator[tuple[list[Prefix], list[Action | None]]]:
    prefixes, actions = iter(cast(Mapping[Prefix, object], routes)), iter(routes.values())
    while some := list(islice(prefixes, _ROUTES_AT_ONCE)):
        yield some, list(islice(actions, _ROUTES_AT_ONCE))
