"""Notifies the recipes that look routes up for themselves when a route near theirs changes.

Two prefixes are *near* if one covers the other.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import takewhile

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.store import Topic
from fibmirror.kernel.table import MANY_CHANGES
from fibmirror.kernel.tables import RoutingTables, TableKey

_TOPIC = "near"


def _inside(ordered: list[Prefix], outer: Prefix) -> Iterator[Prefix]:
    """Those that are longer than `outer`, or are it."""
    following = map(ordered.__getitem__, range(bisect_left(ordered, outer), len(ordered)))
    return takewhile(lambda each: prefix.covers(outer, each), following)


class _Watched:
    def __init__(self, prefixes: Iterable[Prefix] = ()) -> None:
        self.ordered = sorted(prefixes)
        self.members = set(self.ordered)
        self.lengths = Counter(each[-1] for each in self.ordered)

    def add(self, new: Prefix) -> None:
        if new not in self.members:
            insort(self.ordered, new)
            self.members.add(new)
            self.lengths[new[-1]] += 1

    def near(self, changed: Prefix) -> Iterator[Prefix]:
        around = (prefix.make(changed[:-1], n) for n in self.lengths if n < changed[-1])
        yield from self.members.intersection(around)
        yield from _inside(self.ordered, changed)


class Nearby:
    def __init__(self, routes: RoutingTables) -> None:
        self._routes = routes
        self._watched: dict[TableKey, _Watched] = {}
        self._watches = self._kept = 0

    def watch(self, key: TableKey, destination: Prefix) -> Topic:
        if key not in self._watched:
            self._watched[key] = _Watched()
        self._watched[key].add(destination)
        self._watches += 1
        return _TOPIC, (key, destination)

    def note(self, key: TableKey, changed: Collection[Prefix]) -> Iterator[Topic]:
        watched = self._watched.get(key)
        if watched and len(changed) > MANY_CHANGES:
            yield from ((_TOPIC, (key, each)) for each in watched.ordered)
        elif watched:
            for each in changed:
                yield from ((_TOPIC, (key, near)) for near in watched.near(each))

    def inside(self, key: TableKey, outer: Prefix) -> list[Prefix]:
        """The table's longer prefixes."""
        if outer[-1] == 8 * key[0].size:
            return []
        return self._routes.table(key).walk(after=outer, within=outer)

    def prune(self, is_read: Callable[[Topic], bool]) -> None:
        """Forgets what nobody watches any more, now and then."""
        if self._watches <= 2 * self._kept:
            return
        kept = {
            key: [each for each in watched.ordered if is_read((_TOPIC, (key, each)))]
            for key, watched in self._watched.items()
        }
        self._watched = {key: _Watched(prefixes) for key, prefixes in kept.items() if prefixes}
        self._watches = self._kept = sum(map(len, kept.values()))
