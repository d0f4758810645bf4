"""Keeps a copy of the ruleset true. Any change to a rule has the rules dumped again.

The kernel takes long to dump a large set, so each set is dumped once and then followed by its
events. Only the sets that a transit packet can meet, or that NAT uses, are read at all.
"""

import errno
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from fibmirror.kernel.nftables import Name, NftHook, NftSet, Ruleset
from fibmirror.netlink import framing
from fibmirror.netlink.framing import Netlink, pack
from fibmirror.netlink.nftables import dump, messages
from fibmirror.netlink.nftables.elements import Ambiguous, ElementKeeper
from fibmirror.netlink.nftables.events import Commit

_DUMP_INTERRUPTED = 0x10


class RulesetReader:
    """For one thread at a time. After an OSError, the next `update` reads everything."""

    def __init__(self) -> None:
        self.ruleset = Ruleset()
        self.chains: frozenset[Name] = frozenset()  # those that matter to transit packets
        # If the last update dumped anything, the generations before and after.
        self.dumped: tuple[int | None, int | None] | None = None
        self._has_dumped = False
        self._tables: dump.Tables = {}
        self._keepers: dict[Name, ElementKeeper] = {}
        # Sets that may have changed during their dump, which then may have skipped elements.
        self._interrupted: set[Name] = set()
        self._trusted = False
        # The sets as of some generation.
        self._checked_at: int | None = None
        self._identities: dict[Name, tuple[int, int]] = {}

    @property
    def sets(self) -> frozenset[Name]:
        return frozenset(self._keepers)

    @property
    def next_deadline(self) -> float | None:
        deadlines = (each.next_deadline for each in self._keepers.values())
        return min((each for each in deadlines if each is not None), default=None)

    @property
    def has_owned_tables(self) -> bool:
        """Such a table goes with the process that made it, and no event tells of that."""
        return any(facts.flags & messages.OWNED for facts in self._tables.values())

    def update(self, commits: Sequence[Commit], *, links_changed: bool, poll: bool) -> bool:
        """Returns whether the ruleset is another. If not, the sets' journals say what changed."""
        trusted, self._trusted = self._trusted, False
        self.dumped, self._has_dumped = None, False
        if not trusted or any(commit.lost for commit in commits):
            self._keepers.clear()
            trusted = False
        redump = self._follow(commits)
        # Before Linux 6.16 a hook follows its device through a rename, with no event.
        moved = links_changed and any(chain.devices for chain in self.ruleset.chains.values())
        reshaped = moved or any(commit.reshaped or commit.chains for commit in commits)
        with Netlink(framing.NETLINK_NETFILTER) as channel:
            before = dump.generation(channel)
            if poll and self.has_owned_tables and not reshaped:
                reshaped = dump.tables(channel) != self._tables
            if changed := redump or reshaped or not trusted:
                self.ruleset, self._tables = dump.ruleset(channel)
                self._has_dumped, self._checked_at = True, before
                self._identities = {x: each.identity for x, each in self.ruleset.sets.items()}
            if changed or any(self._leads_to_chains(each.set) for each in self._keepers.values()):
                self._read_sets(channel)
            if self._has_dumped:
                self.dumped = before, dump.generation(channel)
        for keeper in self._keepers.values():
            keeper.age(time.monotonic())
        self._trusted = True
        return changed

    def distrust(self) -> None:
        self._trusted = False

    def clear_journals(self) -> None:
        for each in self._keepers.values():
            while each.set.journal:  # freeing a long one at once would hold up the loop
                del each.set.journal[-1000:]

    def has_changed(self, names: Collection[Name]) -> bool:
        return any(each.set.journal for name, each in self._keepers.items() if name in names)

    @staticmethod
    def _leads_to_chains(changed: NftSet) -> bool:
        return any(x and x.verdict and x.verdict.chain for pair in changed.journal for x in pair)

    def _follow(self, commits: Sequence[Commit]) -> bool:
        """Applies the events of elements. True if some set must be dumped instead."""
        before = len(self._keepers)
        for name in {name for commit in commits for name in commit.new_sets}:
            self._keepers.pop(name, None)
        # An anonymous set never changes, so such events are of another that has taken its name.
        named = {name for name, each in self._keepers.items() if not each.set.anonymous}
        for commit in commits:
            for name in commit.elements.keys() & named & self._keepers.keys():
                try:
                    if name in self._interrupted:
                        raise Ambiguous
                    self._keepers[name].apply(commit.elements[name], commit.began, commit.ended)
                except Ambiguous:
                    del self._keepers[name]
        self._interrupted.clear()
        return len(self._keepers) < before

    def _read_sets(self, channel: Netlink) -> None:
        ruleset, old, self._keepers = self.ruleset, self._keepers, {}
        chains = []
        bases = [each for each in ruleset.bases() if each.is_nat or each.hook is not NftHook.LOCAL]
        for chain in ruleset.reachable(bases):
            chains.append(chain.name)
            for each in ruleset.sets_of(chain):
                name, kept = each.name, old.get(each.name)
                if name in self._keepers or each.dynamic:
                    continue
                if kept and kept.set.identity == each.identity:
                    self._keepers[name], ruleset.sets[name] = kept, kept.set
                else:
                    self._keepers[name] = self._dump_set(channel, each)
        self.chains = frozenset(chains)

    def _dump_set(self, channel: Netlink, wanted: NftSet) -> ElementKeeper:
        family, table, name = wanted.name
        request = pack(messages.OWNING_TABLE, table) + pack(messages.ELEMENTS_SET, name)
        began, self._has_dumped = time.monotonic(), True
        datagrams = []
        with suppress(FileNotFoundError):
            datagrams = channel.dump_raw(messages.GET_ELEMENT, messages.header(family) + request)
        ended = time.monotonic()
        # A set is asked for by its name, which another may have taken since the rules were read.
        if (now := dump.generation(channel)) != self._checked_at:
            self._checked_at, self._identities = now, dump.identities(channel)
        if not datagrams or self._identities.get(wanted.name) != wanted.identity:
            raise InterruptedError(errno.EINTR, "the sets keep changing")

        def bodies() -> Iterator[bytes]:
            while datagrams:
                for kind, flags, body in framing.messages(datagrams.pop()):
                    if flags & _DUMP_INTERRUPTED:
                        self._interrupted.add(wanted.name)
                    if kind == messages.NEW_ELEMENT:
                        yield body

        return ElementKeeper(wanted, bodies(), began, ended)
