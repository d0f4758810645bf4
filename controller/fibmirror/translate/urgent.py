"""Rebuilds what a failure calls for ahead of the rest, and spares the next update that work.

A few nexthops are rebuilt at once. Where there are many, the failed hops themselves are stopped
first, which takes a write for each hop, and the nexthops follow in portions. So do the ids that
stay with their routes, if there are many of those.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.kernel.values import Family
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps
from fibmirror.translate import succession
from fibmirror.translate.graph import Graph, Node, Urgency

_AT_ONCE = 40
# Looking a node or a topic over costs this much less than rebuilding a node.
_CHEAPER = 20

# Takes the nodes that it has settled out of the set.
KeepIds = Callable[[set[Node]], None]


class UrgentWork:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._version = -1
        state = graph.state
        stores: list[TrackedDict[Any, Any]] = [state.links, state.nexthops, state.neighbours]
        self._stores = {store.name: store for store in stores}
        self._seen: dict[Topic, object] = {}  # the values that the urgent nodes were queued for
        self._news: list[Topic] = []  # that no step has met
        self._unqueued: list[Topic] = []
        self._unsorted: list[Node] = []  # stale, and not yet among the queued or the choices
        self._is_large = False
        self.stopped_hops = False  # the last step did, which moves the traffic of every nexthop
        self._queued: set[Node] = set()
        self._done: set[Node] = set()
        self._choices: defaultdict[Node, set[Node]] = defaultdict(set)  # by their nexthop

    @property
    def unfinished(self) -> bool:
        return bool(self._unqueued or self._unsorted or self._queued or self._choices)

    def step(self, keep_ids: KeepIds) -> None:
        pacing.at_once(self.gather_news())
        graph, news, self._news = self._graph, self._news, []
        self._unqueued += news
        first = graph.hop_readers_of(news)
        watches = [node for node in first if node.recipe.urgency is Urgency.WATCH]
        graph.rebuild(watches)
        are_many = bool(first) and graph.has_more_readers(news, 4 * _AT_ONCE)
        self.stopped_hops = are_many or bool(watches)
        if are_many:
            if not watches:
                graph.rebuild(first)
            return
        if self._choices and not (self._unqueued or self._unsorted or self._queued):
            self._settle_choices(keep_ids)
            return
        self._queue()
        if self._unqueued or self._unsorted:
            return
        most = -(-_AT_ONCE // 2) if self._is_large else _AT_ONCE
        portion = [self._queued.pop() for _ in range(min(len(self._queued), most))]
        # A policy looks its first segment up, in routes that the translation must have noted.
        if any(family is Family.IPV6 for family, _ in graph.state.routes.changed):
            portion = [node for node in portion if node.recipe.urgency is not Urgency.POLICY]
        graph.rebuild(portion)
        self._done.update(node for node in portion if node.recipe.urgency is Urgency.NEXTHOP)

    def finish(self, topics: Iterable[Topic]) -> Steps[set[Node]]:
        """The nodes that these changes have left stale. It ends the work for them."""
        graph, seen = self._graph, self._seen
        stale = graph.readers_of(chain(self._news, self._unqueued))

        def note(some: list[Topic]) -> None:
            served = {x for x in some if x in seen and seen[x] is self._value(x)}
            stale.update(graph.readers_of(served) - self._done, graph.readers_of({*some} - served))

        yield from pacing.for_each(pacing.portions(topics, _AT_ONCE * _CHEAPER), note, 1)
        self._seen, self._unqueued, self._queued, self._done = {}, [], set(), set()
        self._news, self._unsorted, self._is_large = [], [], False
        self._choices.clear()
        return stale

    def _queue(self) -> None:
        most = _AT_ONCE * _CHEAPER
        topics, self._unqueued = self._unqueued[:most], self._unqueued[most:]
        stale = self._graph.readers_of(topics)
        self._done -= stale
        self._is_large |= len(stale) > 4 * _AT_ONCE
        self._unsorted += stale
        for node in self._unsorted[-most:]:
            if node.recipe.urgency >= Urgency.NEXTHOP:
                self._queued.add(node)
            is_due = self._is_large and succession.has_backup(node)
            if is_due and (nexthop := succession.nexthop_of(node)):
                self._choices[nexthop].add(node)
        del self._unsorted[-most:]

    def _settle_choices(self, keep_ids: KeepIds) -> None:
        routes = self._graph.state.routes
        if routes.has_postponed:
            routes.catch_up_some()
            return
        portion: set[Node] = set()
        while self._choices and len(portion) < _AT_ONCE:
            nexthop, choices = self._choices.popitem()
            portion |= {nexthop, *choices}
        left = set(portion)
        keep_ids(left)
        self._done |= portion - left

    def gather_news(self) -> Steps[None]:
        """Finds the links, nexthops and neighbours that differ from when it last saw them."""
        graph, seen = self._graph, self._seen

        def note(topic: Topic) -> None:
            if topic[0] in self._stores and (value := self._value(topic)) is not seen.get(topic, 0):
                seen[topic] = value
                self._news.append(topic)

        if self._version != (version := graph.overlay.version):
            topics = [*graph.state.changed, *graph.overlay.changed]
            yield from pacing.for_each(topics, note, _AT_ONCE * _CHEAPER)
            self._version = version

    def _value(self, topic: Topic) -> object:
        return self._graph.overlay.get(self._stores[topic[0]], topic[1])
