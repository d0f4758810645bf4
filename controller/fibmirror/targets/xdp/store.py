"""Stores entries in the tries and the records. What does not fit is punted until it does."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Routed, Stop
from fibmirror.pipeline.declaration import Changes, Entries, Key, Place, Pool, Section, Table
from fibmirror.pipeline.firewall_tables import SETS
from fibmirror.process.pacing import portions, to_its_end
from fibmirror.targets.xdp import encoding
from fibmirror.targets.xdp.adjacencies import AdjacencyTable
from fibmirror.targets.xdp.encoding import Content, Updates
from fibmirror.targets.xdp.ledger_format import Batch, Line
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.records import Records
from fibmirror.targets.xdp.shortcuts import Shortcuts
from fibmirror.targets.xdp.slices import EncodedRows
from fibmirror.targets.xdp.structs import Chain
from fibmirror.targets.xdp.trie import Packed, Tries
from fibmirror.targets.xdp.unscreened import Unscreened
from fibmirror.targets.xdp.widths import RootWidths

_TABLES = {table.name: table for table in tables.TABLES}
_ROWS_AT_ONCE = 50
_ENTRIES_IN_A_LINE = 200
_SETS = frozenset(SETS.values())
# Their entries come and go while the id keeps its meaning, which other tables give it.
_OPTIONAL = frozenset((tables.BACKUPS, *tables.WATCHES))

Id = tuple[Pool | None, int]
Setter = Callable[[int, Packed], None]


@dataclass
class _Draft:
    """Stands for a firewall's entries until they next change."""

    rows: EncodedRows | None = None


def batch_of(changes: Changes) -> Batch:
    batch = []
    for (table, scope), entries in changes.items():
        if table not in encoding.PLAIN:
            batch.append(Line(table.name, scope, entries))
        elif entries:
            values = encoding.values(list(entries.values()))
            batch.append(Line(table.name, scope, Packed.of(cast(list[Prefix], entries), values)))
    return batch


class XdpTables:
    def __init__(
        self,
        tries: Tries,
        records: Records,
        slices: Records,
        grace: Callable[[], None],
        control: Any,
        widths: RootWidths | None = None,
    ) -> None:
        self.tries = tries
        self.records = records
        self.slices = slices
        self.adjacencies = AdjacencyTable(tries, records)
        # Of the other tables that are not plain. The builder knows the entries of those that are.
        self.entries: Entries = {}
        self.shortcuts = Shortcuts(control, self.entries, records)
        self.unscreened = Unscreened(control)
        self.chains: dict[int, dict[Prefix, Chain]] = {}  # by root
        # Rows take long to encode, so that is done only once an interface is about to use them.
        self._rows: dict[Section, EncodedRows] = {}  # as they are placed
        self._unplaced: dict[Section, _Draft] = {}
        self._rows_ahead: dict[Section, EncodedRows] = {}  # for the next batch
        self._firewalls: Counter[int] = Counter()  # the interfaces that use each
        self.rows_left_out: dict[Section, set[Place]] = {}
        # Those with entries for which there was no record, each with how many were free by then.
        self.short_of_records: dict[Section, int] = {}
        # Of the plain tables that were ever written. A search of the directory is one long step.
        self._plain_roots: set[int] = set()
        self._grace = grace
        self._widths = widths
        # Ids that went out of use since the last grace period, so that a packet may still hold one.
        self._vacated: set[Id] = set()
        self._settling: set[Id] = set()  # the same, and a thread is waiting for one
        # The tables of sets that a packet may yet read, having met an entry that is now replaced.
        self._unread_sets: set[Table] = set()
        self._views: Counter[int] = Counter()  # the interfaces in each
        self._used_at_last_retry = self._count_at_last_retry = 0

    def keeper(self, root: int) -> Records:
        """Where the chains are that a trie's values lead to."""
        return self.slices if encoding.section_at(root)[0] in encoding.WITH_SLICES else self.records

    async def prepare(self) -> None:
        """Encodes the firewalls that no interface uses yet. Batches may be applied meanwhile."""
        for section, draft in list(self._unplaced.items()):
            if self._unplaced.get(section) is draft and not draft.rows:
                draft.rows = await self._encode(section, self.entries[section].copy())

    async def _encode(self, section: Section, entries: Updates) -> EncodedRows:
        work = partial(encoding.firewall_rows, section[0], entries, self.slices.size)
        return await asyncio.to_thread(work) if len(entries) > _ROWS_AT_ONCE else work()

    async def get_ready(self, batch: Batch) -> None:
        """Does in a thread what would make `apply` hold up the loop, for the next batch."""
        written = {section_of(line): cast(Updates, line.changes) for line in batch}
        due, ahead = self._rows_due(batch), {}
        for section in due:
            if section in written:
                after = {**self.entries.get(section, {}), **written[section]}
                ahead[section] = await self._encode(section, after)
            else:
                entries = self.entries[section]
                ahead[section] = self._unplaced[section].rows or await self._encode(
                    section, entries
                )
        self._rows_ahead = ahead
        if self._disturbs_readers_of_sets(batch) or any(
            self._reuses_an_id(section, written.get(section, {}))
            for section in (*written, *due)
            if section in due or section[0] not in encoding.WITH_SLICES
        ):
            await to_its_end(self._grace)
            self._note_grace()

    def _rows_due(self, batch: Batch) -> list[Section]:
        """The firewalls that must be encoded for a batch, since packets may then meet them."""
        written = [x for x in map(section_of, batch) if x[0] in encoding.WITH_SLICES]
        if not (written or self._unplaced):
            return []
        ways_in = (x.changes for x in batch if x.table == tables.INTERFACES.name)
        actions = (action for each in ways_in for action in cast(Updates, each).values())
        used = {*+self._firewalls, *(x.firewall for x in actions if isinstance(x, Routed))}
        return [each for each in dict.fromkeys((*written, *self._unplaced)) if each[1] in used]

    def _reuses_an_id(self, section: Section, changes: Packed | Updates) -> bool:
        if not (self._vacated or self._settling):
            return False
        revived = list(_revived(section, changes, self.tries.is_empty(encoding.root(section))))
        return not (self._vacated.isdisjoint(revived) and self._settling.isdisjoint(revived))

    def _note_grace(self) -> None:
        self._vacated.clear()
        self._settling.clear()
        self._unread_sets.clear()

    def apply(self, batch: Batch) -> None:
        self._wait_for_readers_of_sets(batch)
        due = self._rows_due(batch)
        for line in batch:
            if _TABLES[line.table] in encoding.WITH_SLICES:
                self._note_rows(section_of(line), cast(Updates, line.changes))
                if section_of(line) not in due:
                    self._withdraw_rows(section_of(line))
        others = (line for line in batch if _TABLES[line.table] not in encoding.WITH_SLICES)
        for name, scope, changes in (*(Line(x.name, n, {}) for x, n in due), *others):
            section = table, _ = _TABLES[name], scope
            root = encoding.root(section)
            was_empty = self.tries.is_empty(root)
            if self._reuses_an_id(section, changes):
                self._grace()
                self._vacated.clear()
                self._settling.clear()
            self.shortcuts.withdraw(section)
            if self._widths:
                self._widths.prepare(section)
            if isinstance(changes, Packed):
                self._plain_roots.add(root)
                self.unscreened.withdraw(section, changes)
                self.tries.write(root, changes)
            elif table is tables.ADJACENCIES:
                for action in changes.values():
                    self.adjacencies.write(scope, action)
            else:
                self._expand(section, changes, self.tries.write)
            emptied = not was_empty and self.tries.is_empty(root)
            if emptied and table.scope and table not in _OPTIONAL:
                self._vacated.add((table.scope, scope))
        self.shortcuts.restore()
        self.unscreened.restore()

    def settling(self) -> Callable[[], None] | None:
        """Work for a thread: a grace period now, so that a failover that reuses an id needs none.

        The work that was given before must have ended.
        """
        if not self._vacated:
            return None
        self._settling |= self._vacated
        self._vacated.clear()

        def settle() -> None:
            self._grace()
            self._settling.clear()

        return settle

    def _wait_for_readers_of_sets(self, batch: Batch) -> None:
        """Keeps a packet that is held up in the program from meeting parts of two rulesets.

        It reads its interface, which names the rules, and then the sets of its two addresses in
        either order. Old rules with new sets could pass what both rulesets drop.
        """
        if self._disturbs_readers_of_sets(batch):
            self._grace()
            self._note_grace()
        for line in batch:
            table = _TABLES[line.table]
            if table in _SETS:
                self._unread_sets |= {x for x in _SETS - {table} if x.family is table.family}
            elif table is tables.INTERFACES:
                present = self.entries.get(section_of(line), {})
                replaced = map(present.get, cast(Updates, line.changes))
                if any(isinstance(each, Routed) and each.firewall for each in replaced):
                    self._unread_sets |= _SETS

    def _disturbs_readers_of_sets(self, batch: Batch) -> bool:
        return any(_TABLES[x.table] in self._unread_sets and not _only_punts(x) for x in batch)

    def _expand(self, section: Section, changes: Updates, set_prefixes: Setter) -> None:
        if section[0] in encoding.WITH_SLICES:
            self._note_rows(section, changes)
            self._place_rows(section, set_prefixes)
            return
        present = self.entries.setdefault(section, {})
        before = {key: present[key] for key in encoding.sharers(section, changes, present)}
        after = {key: action for key, action in {**before, **changes}.items() if action}
        for key in before.keys() - after.keys():
            del present[key]
        present.update(after)
        if not present:
            del self.entries[section]
            self.short_of_records.pop(section, None)
        if section[0] is tables.INTERFACES:
            self._count_users(before.values(), after.values())
        old, new = (encoding.contents(section, each) for each in (before, after))
        self._place(section, old, new, set_prefixes)

    def _note_rows(self, section: Section, changes: Updates) -> None:
        present = self.entries.setdefault(section, {})
        for key, action in changes.items():
            if action:
                present[key] = action
            else:
                present.pop(key, None)
        if not present:
            del self.entries[section]
            self._unplaced.pop(section, None)
        elif changes:
            self._unplaced[section] = _Draft()

    def _withdraw_rows(self, section: Section) -> None:
        """A packet that still has its id then finds no rows, and is punted."""
        if old := self._rows.pop(section, None):
            self._place(section, encoding.block_contents(old), {}, self.tries.write)
            self._vacated.add((Pool.FIREWALL, section[1]))
            self.short_of_records.pop(section, None)
            self.rows_left_out.pop(section, None)

    def _place_rows(self, section: Section, set_prefixes: Setter) -> None:
        """If they have not changed, it only looks for room again."""
        present = self.entries.get(section, {})
        old, new = self._rows.pop(section, None), self._rows_ahead.pop(section, None)
        is_current = not self._unplaced.pop(section, None) and present
        new = new or (old if is_current else None)
        new = new or encoding.firewall_rows(section[0], present, self.slices.size)
        self.short_of_records.pop(section, None)
        self.rows_left_out.pop(section, None)
        blocks = encoding.block_contents(new)
        values = self._place(section, encoding.block_contents(old), blocks, set_prefixes)
        full = [number for number, each in enumerate(blocks) if values[each] == encoding.FULL]
        if full or len(blocks) == lib.MAX_BLOCKS:
            left_out = new.from_block(min(full, default=len(blocks)))
            self.rows_left_out[section] = {(section, key) for key in left_out}
        if present:
            self._rows[section] = new

    @property
    def row_count(self) -> int:
        return sum(len(self.entries[each]) for each in self._rows.keys() | self._unplaced.keys())

    def _place(
        self,
        section: Section,
        old: Iterable[Prefix],
        new: Mapping[Prefix, Content],
        set_prefixes: Setter,
    ) -> dict[Prefix, int]:
        """Replaces some of a trie's prefixes, and returns the values that it has set."""
        root = encoding.root(section)
        chains = self.chains.setdefault(root, {})
        values = dict.fromkeys(old, 0)
        replaced = [chains.pop(each) for each in values.keys() | new.keys() if each in chains]
        for each, content in new.items():
            if isinstance(content, int):
                values[each] = content
            elif index := self.keeper(root).acquire(content):
                values[each], chains[each] = index, content
            else:
                values[each] = encoding.FULL
                free = self.keeper(root).free_count
                self.short_of_records[section] = min(free, self.short_of_records.get(section, free))
        if not chains:
            del self.chains[root]
        set_prefixes(root, Packed.of(values, values.values()))
        for chain in replaced:
            self.keeper(root).release(chain)
        return values

    def _count_users(self, before: Collection[Action], after: Collection[Action]) -> None:
        self._firewalls.update(each.firewall for each in after if isinstance(each, Routed))
        self._firewalls.subtract(each.firewall for each in before if isinstance(each, Routed))
        self._views.update(each.view for each in after if isinstance(each, Routed))
        for view in (each.view for each in before if isinstance(each, Routed)):
            self._views[view] -= 1
            if not self._views[view]:
                self._vacated.add((Pool.VIEW, view))

    def adopt(self, batches: Iterable[Batch]) -> None:
        """Takes over live maps, and brings them level with the batches that were meant for them."""
        expanded: defaultdict[Section, dict[Key, Action | None]] = defaultdict(dict)
        adjacencies: dict[int, Action | None] = {}
        for batch in batches:
            for name, scope, changes in batch:
                if isinstance(changes, Packed):
                    self._plain_roots.add(root := encoding.root((_TABLES[name], scope)))
                    self.unscreened.withdraw((_TABLES[name], scope), changes)
                    self.tries.recall(root, changes)
                elif name == tables.ADJACENCIES.name:
                    adjacencies.update((scope, action) for action in changes.values())
                else:
                    expanded[_TABLES[name], scope].update(changes)
        self.shortcuts.forget()
        self.tries.claim()
        sound = self.adjacencies.keep_found(adjacencies)
        unknown = list(self.tries.roots(but=sound))
        kept = (
            (self.records, encoding.WITH_RECORDS, sound.values()),
            (self.slices, encoding.WITH_SLICES, ()),
        )
        for keeper, among, apart in kept:
            roots = (x for x in unknown if encoding.section_at(x)[0] in among)
            keeper.adopt({value for root in roots for _, value in self.tries.ranges(root)}, apart)
        self.adjacencies.recall_rest(adjacencies)
        for section, entries in expanded.items():
            self.shortcuts.withdraw(section)
            self._expand(section, entries, self.tries.recall)
        self.repair([root for root in self.tries.roots(but=sound) if not all(self.check(root))])
        self.records.release_unused()
        self.slices.release_unused()
        self.shortcuts.restore()
        self.unscreened.restore()
        self.tries.retry_starved()

    def check(self, root: int) -> Iterator[bool]:
        """Whether a trie and its records are as they were written, a short step at a time."""
        yield from self.tries.check(root)
        yield self.adjacencies.is_intact(root) and self.shortcuts.is_intact(root)
        yield from self.unscreened.check(root)
        for each, chain in list(self.chains.get(root, {}).items()):
            yield self.chains.get(root, {}).get(each) != chain or self.keeper(root).is_intact(chain)

    def repair(self, roots: list[int]) -> None:
        for root in roots:
            for chain in self.chains.get(root, {}).values():
                self.keeper(root).write(chain)
            self.adjacencies.repair(root)
            self.shortcuts.repair(root)
            self.unscreened.repair(root)
            self.tries.replace(root)
        if roots:
            self.tries.claim()
            self.tries.retry_starved()

    def retry_left_out(self) -> None:
        """Takes in what was left out, once there is more room than at the last try."""
        if self.short_of_records or self.adjacencies.left_out:
            self.records.reclaim()
            self.slices.reclaim()
            self.adjacencies.retry_left_out()
        for section, free in list(self.short_of_records.items()):
            if self.keeper(encoding.root(section)).free_count > free:
                del self.short_of_records[section]
                again = {} if section in self._rows else dict(self.entries[section])
                self._expand(section, again, self.tries.write)
        tries = self.tries
        # To remove a prefix that was left out frees no room, but may leave none out.
        shrunk = (
            tries.used_bytes < self._used_at_last_retry or tries.count < self._count_at_last_retry
        )
        if tries.starved and shrunk:
            tries.retry_starved()
        self._used_at_last_retry = tries.used_bytes if tries.starved else tries.size_bytes
        self._count_at_last_retry = tries.count

    def lines(self, *, with_adjacencies: bool = True) -> Iterator[Line]:
        """Everything, in short pieces. Each piece is true at the moment when it is given."""
        for number, action in self.adjacencies.items() if with_adjacencies else ():
            yield Line(tables.ADJACENCIES.name, number, {(): action})
        for root in sorted(self._plain_roots):
            table, scope = encoding.section_at(root)
            for piece in self.tries.prefixes(root, table.address_bytes):
                yield Line(table.name, scope, piece)
        for section in list(self.entries):
            for some in portions(list(self.entries.get(section, ())), _ENTRIES_IN_A_LINE):
                present = self.entries.get(section, {})
                if left := {key: present[key] for key in some if key in present}:
                    yield Line(section[0].name, section[1], cast(dict[Key, Action | None], left))


def section_of(line: Line) -> Section:
    return _TABLES[line.table], line.scope


def _only_punts(line: Line) -> bool:
    numbers = set(cast(Packed, line.changes).numbers())
    table = _TABLES[line.table]
    return all(each and isinstance(encoding.action_of(table, each), Stop) for each in numbers)


def _revived(section: Section, changes: Packed | Updates, was_empty: bool) -> Iterator[Id]:
    """The ids to which these changes may give a new meaning."""
    table, scope = section
    if was_empty:
        yield table.scope, scope
    if isinstance(changes, Packed):
        return
    written = [key for key, action in changes.items() if action]
    if written and len(table.scope_fields) > 1:
        yield table.scope, table.split_scope(scope)[0]
    if table.key_pool:
        yield from ((table.key_pool, tables.id_in(key)) for key in written)
