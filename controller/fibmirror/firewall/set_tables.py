"""Keeps the large sets of one side of a packet in one table of prefixes, with a bit for each set.

A prefix's entry has the bits of every set that covers it. So a new element rewrites only its own
entry and those inside it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from sortedcontainers import SortedList

from fibmirror.firewall.cubes import AddressGroup
from fibmirror.kernel import intervals, prefix
from fibmirror.kernel.firewall import SET_BITS, UNSURE
from fibmirror.kernel.nftables import Element, NftSet, number
from fibmirror.kernel.prefix import Prefix
from fibmirror.process import pacing

_SURE = UNSURE - 1
_SORTED_AT_ONCE = 2000
# The prefixes that the kernel's routes put into a set, by its `routed`.
Routed = Mapping[str, frozenset[Prefix]]


def _key(addresses: AddressGroup) -> object:
    """The same in each compilation, and after a ruleset is flushed and loaded again."""
    return addresses.named.name if addresses.named else addresses.routed or addresses.fixed


def _mask(bit: int, unsure: bool) -> int:
    return (UNSURE if unsure else 1) << bit


class SetTable:
    def __init__(self, size: int) -> None:
        self.fills = 0  # how often a bit was given other members than by a set's own changes
        self._size = size
        # For each prefix, the sets that have that very one. The upper half is for the unsure.
        self._own: dict[Prefix, int] = {}
        self._order: SortedList[Prefix] = SortedList()
        self._dirty: set[Prefix] = set()
        self._bits: dict[object, int] = {}
        self._held: dict[int, AddressGroup] = {}
        self._listed: dict[int, frozenset[Prefix]] = {}  # of the sets that are not named

    def choose(self, wanted: Sequence[AddressGroup], routed: Routed) -> dict[AddressGroup, int]:
        """Gives each a bit, which is the one that it had if there was one, and fills it."""
        keys = {each: _key(each) for each in wanted}
        bits = {key: self._bits[key] for key in keys.values() if key in self._bits}
        free = (bit for bit in range(SET_BITS) if bit not in bits.values())
        for key in keys.values():
            if key not in bits:
                bits[key] = next(free)
        old, self._bits = self._held, bits
        self._held = {bits[key]: each for each, key in keys.items()}
        for bit in old.keys() - self._held.keys():
            self._fill(bit, {})
        for bit, each in self._held.items():
            before = old.get(bit)
            if each.named and not (before and before.named is each.named):
                assert each.named.elements is not None
                self._fill(bit, dict(self._prefixes(each.named.elements.values())), bool(before))
            elif each.fixed and not (before and before.fixed == each.fixed):
                runs = intervals.runs(each.fixed)
                self._list(bit, frozenset(x for r in runs for x in prefix.spanning(*r, self._size)))
            elif each.named:
                self._replay(bit, each.named)
        self._follow_routes(routed)
        return {each: bits[key] for each, key in keys.items()}

    def follow(self, routed: Routed) -> None:
        """Applies what has changed in the sets, which are otherwise the same."""
        for bit, each in self._held.items():
            if each.named:
                self._replay(bit, each.named)
        self._follow_routes(routed)

    def _follow_routes(self, routed: Routed) -> None:
        for bit, each in self._held.items():
            if each.routed:
                self._list(bit, routed.get(each.routed, frozenset()))

    def _prefixes(self, elements: Iterable[Element | None]) -> Iterator[tuple[Prefix, bool]]:
        for each in filter(None, elements):
            if each.first == each.last:
                yield prefix.host(each.first), each.unsure
            else:
                span = prefix.spanning(number(each.first), number(each.last) + 1, self._size)
                yield from ((found, each.unsure) for found in span)

    def _replay(self, bit: int, changed: NftSet) -> None:
        for old, new in changed.journal:
            # One that has timed out may overlap a new one, until it is removed.
            for each, unsure in self._prefixes([old]):
                self._set(each, _mask(bit, unsure), 0)
            for each, unsure in self._prefixes([new]):
                self._set(each, 0, _mask(bit, unsure))

    def _list(self, bit: int, prefixes: frozenset[Prefix]) -> None:
        if self._listed.get(bit) is not prefixes:
            self._fill(bit, dict.fromkeys(prefixes, False))
            self._listed[bit] = prefixes

    def _fill(self, bit: int, members: Mapping[Prefix, bool], was_used: bool = True) -> None:
        self.fills += 1
        before: Iterable[Prefix] | None = self._listed.pop(bit, None)
        mask = (1 | UNSURE) << bit
        if before is None:
            before = [each for each, bits in self._own.items() if bits & mask] if was_used else ()
        for each in before:
            if each not in members:
                self._set(each, mask, 0)
        for each, unsure in members.items():
            self._set(each, mask, _mask(bit, unsure))

    def _set(self, each: Prefix, cleared: int, added: int) -> None:
        old = self._own.get(each, 0)
        if (new := old & ~cleared | added) != old:
            self._dirty.add(each)
            self._own[each] = new

    def take_changes(self) -> dict[Prefix, int]:
        """The entries that may differ since the last call, with 0 for one that is gone."""
        dirty, self._dirty = pacing.in_order(self._dirty), set()
        gone = [each for each in dirty if not self._own[each]]
        for each in gone:
            del self._own[each]
        found = {each: 0 for each in gone}  # noqa: C420, since `fromkeys` is one long call
        if 8 * len(dirty) > len(self._own):
            self._order = SortedList()
            for some in pacing.portions(self._own, _SORTED_AT_ONCE):
                self._order.update(some)
            self._merge(self._order, 0, found)
            return found
        for each in dirty:
            self._order.discard(each)
            if each in self._own:
                self._order.add(each)
        done = b""
        for each in dirty:
            if each > done:
                done, around = prefix.last_host(each), 0
                for outer in prefix.enclosing(each):
                    around |= self._own.get(outer, 0)
                self._merge(self._order.irange(each, done), around, found)
        return found

    def _merge(self, ordered: Iterable[Prefix], around: int, found: dict[Prefix, int]) -> None:
        host = 8 * self._size
        enclosing = [(b"\xff" * (self._size + 2), around)]
        for each in ordered:
            while each > enclosing[-1][0]:
                enclosing.pop()
            bits = enclosing[-1][1] | self._own[each]
            found[each] = UNSURE if bits > _SURE else bits
            if each[-1] < host:
                enclosing.append((prefix.last_host(each), bits))
