"""Feeds the compressor without holding up the loop, and knows what became of each route.

A compressed table has no entry for each route, so the reports ask here instead of in the table.
"""

from collections.abc import Mapping, Set
from functools import partial
from typing import cast

from fibmirror.kernel import prefix as prefixes
from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section, Table
from fibmirror.process.pacing import Steps, in_turns
from fibmirror.sync.capacity.planner import CapacityPlanner
from fibmirror.sync.compression.compressor import COMPRESSED, Compressor, slices
from fibmirror.sync.ordering.device_state import DeviceState

# While a section has deferred changes, so many batches of its routes are told apart from the rest.
_BATCHES = 32


class CompressedRoutes:
    """Only one thread may use it at a time, since its trees are in C."""

    def __init__(self, planner: CapacityPlanner) -> None:
        self._planner = planner
        self._compressor = Compressor()
        self._crowded: set[Section] = set()  # those that may have covers
        self._short: set[Section] = set()  # those that lack room altogether, or a nexthop
        # The routes whose changes the device may lack, and the sections in which any may be such.
        self._unwritten: dict[Section, list[Mapping[Key, object]]] = {}
        self._unsettled: set[Section] = set()

    def fit_all(self, wanted: Entries, earlier: Entries) -> Entries:
        """As the planner's, with compression before it."""
        fitted = self._planner.fit_all(self._compressor.update_all(wanted), earlier)
        for _ in self._note_covers({at: {} for at in wanted} | cast(Changes, fitted)):
            pass
        return fitted

    async def bring_up_to_date(
        self, other: Compressor, entries: Entries, changed: Mapping[Section, Set[Key]]
    ) -> None:
        """Gives another compressor, and its entries, the changed routes as they are here.

        A route that is out of date there would move the entries of others.
        """

        def steps() -> Steps[None]:
            for section, keys in changed.items():
                for some, _ in slices(dict.fromkeys(keys)) if section[0] in COMPRESSED else ():
                    out: Changes = {}
                    yield from other.update(
                        {section: {x: self.route(section, x) for x in some}}, out
                    )
                    own = entries.setdefault(section, {})
                    for key, action in out[section].items():
                        if action:
                            own[key] = action
                        else:
                            own.pop(key, None)

        await in_turns(steps())

    async def compress(self, changes: Changes) -> Changes:
        for section, routes in changes.items():
            if routes and section[0] in COMPRESSED:
                self._unwritten.setdefault(section, []).append(routes)
        out: Changes = {}
        await in_turns(self._compressor.update(changes, out))
        return out

    def note_fitted(self, fitted: Changes) -> None:
        """Comes before the write. The planner has already let in routes that lacked something."""
        self._unsettled.update(at for at in self._short & fitted.keys() if fitted[at])

    def _note_covers(self, fitted: Changes) -> Steps[None]:
        for section, entries in fitted.items():
            tree = self._compressor.tree(section)
            is_short = tree and (self._planner.lacks(section) or self._planner.has_blocked(section))
            (self._short.add if is_short else self._short.discard)(section)
            if tree and self._planner.is_full(section[0]):
                self._crowded.add(section)
            if not (tree and section in self._crowded):
                continue
            cover_of = partial(self._planner.cover_of, section)
            is_gap = partial(self._planner.is_gap, section)
            for keys, actions in slices(entries):
                pairs = zip(keys, actions, strict=True)
                found = [(key, cover_of(key) if action else None) for key, action in pairs]
                tree.set_covers(keys, (cover == key for key, cover in found))
                # A gap's entry does not change when a cover comes over it.
                tree.set_pieces(keys, (x not in (None, key) or is_gap(key) for key, x in found))
                yield
            for _ in tree.flush():
                yield

    def note_adoption(self, state: DeviceState) -> None:
        self._unsettled = {section for section in state.pending if section[0] in COMPRESSED}

    async def note_written(self, fitted: Changes, state: DeviceState) -> None:
        """Nothing is pending any more, but some changes may be deferred.

        Covers are noted only now, so that no route counts as held before its cover has gone.
        """
        await in_turns(self._note_covers(fitted))
        waiting = {section for section, entries in state.deferred.items() if entries}
        self._unsettled = waiting & (self._unsettled | self._crowded)
        self._unsettled |= {at for at in waiting if len(self._unwritten.get(at, ())) > _BATCHES}
        kept = waiting - self._unsettled
        self._unwritten = {at: each for at, each in self._unwritten.items() if at in kept}

    def route(self, section: Section, prefix: Prefix) -> Action | None:
        """The action that the translation gave just this prefix."""
        return self._compressor.route(section, prefix)

    def longest(self, section: Section, address: bytes) -> Prefix | None:
        """The route that an address had before compression."""
        around = prefixes.enclosing(prefixes.host(address))
        return next((each for each in around if self.route(section, each)), None)

    def holds(self, section: Section, prefix: Prefix, action: Action) -> bool:
        """Whether the device has the entries that stand for this route."""
        given = self.route(section, prefix)
        return (
            (given is action or given == action)
            and section not in self._unsettled
            and not any(prefix in each for each in self._unwritten.get(section, ()))
            and not self._is_left_out(section, prefix, action)
        )

    def _is_left_out(self, section: Section, prefix: Prefix, action: Action) -> bool:
        if self._planner.lacks(section) or self._planner.blocks(section, action):
            return True
        tree = self._compressor.tree(section) if section in self._crowded else None
        return tree is not None and tree.is_covered(prefix)

    def routes(self, table: Table) -> int:
        """How many the table's entries stand for."""
        return sum(tree.routes for tree in self._compressor.trees(table).values())

    def left_out(self, table: Table) -> int:
        """As the planner's count of entries, but of the routes that they stand for."""
        planner, total = self._planner, 0
        for section, tree in (
            self._compressor.trees(table).items() if planner.left_out(table) else ()
        ):
            count = tree.routes if planner.lacks(section) else tree.covered
            if planner.has_blocked(section):
                count += self._compressor.count(section, partial(planner.blocks, section))
            total += min(count, tree.routes)
        return total
