"""Rebuilds derived things, such as adjacencies, when the state that they read changes.

A *recipe* is a value that describes one such thing and can build it. Building reads kernel state,
refers to other recipes and puts table entries, all through a `Build`, which notes each. So a change
rebuilds only the recipes that read it, and an unused thing takes its entries with it.

A *node* is the thing's identity, and owns its id. All who ask for equal recipes share one node.
`Graph.retarget` gives a node another recipe under the same id, so no user's entry changes.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import accumulate
from typing import ClassVar, TypeVar, cast

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.pipeline.actions import Action, Shadow
from fibmirror.pipeline.declaration import Changes, Entries, Key, Pool, Section, Table
from fibmirror.process.pacing import Steps
from fibmirror.translate.config import Config
from fibmirror.translate.derived import Derived
from fibmirror.translate.ids import Ids
from fibmirror.translate.overlay import FailureOverlay

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
R = TypeVar("R", bound="Recipe")

_COLLECTED_AT_ONCE = 128


class Urgency(IntEnum):
    """A recipe's place in a failover (`urgent.py`). The first two stand for single hops."""

    NONE = 0
    WATCH = auto()
    ADJACENCY = auto()
    NEXTHOP = auto()  # it reads no route
    POLICY = auto()


_OF_HOPS = Urgency.WATCH, Urgency.ADJACENCY


@dataclass(frozen=True, slots=True)
class Recipe:
    pool: ClassVar[Pool | None] = None
    urgency: ClassVar[Urgency] = Urgency.NONE

    def build(self, build: "Build") -> Action | None:
        """Puts this thing's entries. The result is the node's value."""
        return None


class Node:
    """Its id never changes. Its recipe, and what that built, may."""

    __slots__ = ("built", "id", "recipe", "users", "value")

    def __init__(self, recipe: Recipe, number: int, built: "Build") -> None:
        self.recipe = recipe
        self.id = number
        self.built = built
        self.users = 0
        self.value: Action | None = None


class Build:
    """One run of a recipe: its view of the state, and the record of what it read and made."""

    def __init__(self, graph: "Graph", number: int) -> None:
        # A cycle would keep an old graph for ever, since a large heap is not collected.
        self._graph: Graph = weakref.proxy(graph)
        self.state = graph.state
        self.derived = graph.derived
        self.config = graph.config
        self.id = number
        self.topics: set[Topic] = set()
        self.references: list[Node] = []
        self.entries: dict[tuple[Section, Key], Action] = {}
        self.warnings: set[str] = set()

    def read(self, store: TrackedDict[K, V], key: K) -> V | None:
        self.topics.add((store.name, key))
        return self._graph.overlay.get(store, key)

    def refer(self, recipe: Recipe) -> int:
        """Keeps another thing alive for as long as this one, and returns its id."""
        self.references.append(self._graph.hold(recipe))
        return self.references[-1].id

    def put(self, table: Table, scope: int, key: Key, action: Action) -> None:
        self.entries[(table, scope), key] = action


class Graph:
    def __init__(
        self, state: KernelState, config: Config, ids: Ids, overlay: FailureOverlay
    ) -> None:
        self.state = state
        self.overlay = overlay
        self.derived = Derived(state)
        self.config = config
        self.ids = ids
        self.nodes: dict[Recipe, Node] = {}
        self._by_kind: defaultdict[type[Recipe], dict[Node, None]] = defaultdict(dict)
        self.readers: dict[Topic, set[Node]] = {}
        self._hop_readers: dict[Topic, set[Node]] = {}  # the few that a failover starts with
        self.warnings: Counter[str] = Counter()
        self.changes: Changes = defaultdict(dict)
        self.unused: set[Node] = set()
        self.turnover: set[type[Recipe]] = set()  # the kinds that came or went
        # Several nodes may put one key, as an address and its local route do. These are counted.
        self._claims: dict[tuple[Section, Key], dict[Action, int]] = {}

    def find(self, recipe: Recipe) -> Node:
        """The recipe's node, which `collect` removes unless it has a user by then."""
        node = self.nodes.get(recipe)
        if node is None:
            number = self.ids.take(recipe.pool, recipe) if recipe.pool else 0
            node = self.nodes[recipe] = Node(recipe, number, Build(self, number))
            self._by_kind[type(recipe)][node] = None
            self.unused.add(node)
            self.turnover.add(type(recipe))
            self._rebuild(node)
        return node

    def retarget(self, node: Node, recipe: Recipe) -> None:
        """Gives a node a recipe of the same kind, which no node has, and keeps its id and users."""
        assert type(recipe) is type(node.recipe) and recipe not in self.nodes
        if recipe.pool:
            self.ids.transfer(recipe.pool, node.recipe, recipe)
        self.nodes[recipe] = self.nodes.pop(node.recipe)
        node.recipe = recipe
        self._rebuild(node)

    def instances(self, kind: type[R]) -> list[tuple[R, Node]]:
        groups = (nodes for each, nodes in self._by_kind.items() if issubclass(each, kind))
        return [(cast(R, node.recipe), node) for nodes in groups for node in nodes]

    def hold(self, recipe: Recipe) -> Node:
        node = self.find(recipe)
        node.users += 1
        return node

    def keep(self, node: Node) -> None:
        """As `hold`, for a node that has not been collected."""
        node.users += 1

    def release(self, node: Node) -> None:
        node.users -= 1
        if not node.users:
            self.unused.add(node)
            self.turnover.add(type(node.recipe))

    def readers_of(self, topics: Iterable[Topic]) -> set[Node]:
        return set().union(*filter(None, map(self.readers.get, topics)))

    def hop_readers_of(self, topics: Iterable[Topic]) -> set[Node]:
        return set().union(*filter(None, map(self._hop_readers.get, topics)))

    def has_more_readers(self, topics: Iterable[Topic], than: int) -> bool:
        """A node counts once for each of them that it reads."""
        counts = accumulate(map(len, filter(None, map(self.readers.get, topics))))
        return any(count > than for count in counts)

    def rebuild(self, nodes: Iterable[Node]) -> set[Node]:
        """Returns those whose value changed."""
        return {node for node in nodes if node.value != self._rebuild(node)}

    def collect(self, keeping_ids: Container[Recipe] = ()) -> Steps[list[Node]]:
        removed = []
        while self.unused:
            node = self.unused.pop()
            if not node.users:
                self._record(node, Build(self, node.id))
                del self.nodes[node.recipe], self._by_kind[type(node.recipe)][node]
                if node.recipe.pool and node.recipe not in keeping_ids:
                    self.ids.release(node.recipe.pool, node.recipe)
                removed.append(node)
                if not len(removed) % _COLLECTED_AT_ONCE:
                    yield
        return removed

    def entries(self) -> Entries:
        found: Entries = defaultdict(dict)
        for (section, key), claims in self._claims.items():
            found[section][key] = _winner(claims)
        return found

    def _rebuild(self, node: Node) -> Action | None:
        build = Build(self, node.id)
        node.value = node.recipe.build(build)
        self._record(node, build)
        return node.value

    def _record(self, node: Node, new: Build) -> None:
        old, node.built = node.built, new
        if old.topics != new.topics:
            _move_reader(self.readers, node, old.topics, new.topics)
            if node.recipe.urgency in _OF_HOPS:
                _move_reader(self._hop_readers, node, old.topics, new.topics)
        for place in old.entries.keys() | new.entries.keys():
            if (before := old.entries.get(place)) != (action := new.entries.get(place)):
                self._claim(place, before, action)
        for child in old.references:
            self.release(child)
        if old.warnings != new.warnings:
            self.warnings.update(new.warnings - old.warnings)
            for warning in old.warnings - new.warnings:
                _count_down(self.warnings, warning)

    def _claim(self, place: tuple[Section, Key], old: Action | None, new: Action | None) -> None:
        claims = self._claims.setdefault(place, {})
        if old:
            _count_down(claims, old)
        if new:
            claims[new] = claims.get(new, 0) + 1
        if not claims:
            del self._claims[place]
        self.changes[place[0]][place[1]] = _winner(claims) if claims else None


def _move_reader(
    readers: dict[Topic, set[Node]], node: Node, old: set[Topic], new: set[Topic]
) -> None:
    for topic in old - new:
        readers[topic].remove(node)
        if not readers[topic]:
            del readers[topic]
    for topic in new - old:
        readers.setdefault(topic, set()).add(node)


def _count_down(counts: dict[K, int], key: K) -> None:
    if left := counts[key] - 1:
        counts[key] = left
    else:
        del counts[key]


def _winner(claims: dict[Action, int]) -> Action:
    if len(claims) == 1:
        return next(iter(claims))
    # A SID shadows every route inside it, and one of those may be a SID of its own.
    return min(claims, key=lambda action: (isinstance(action, Shadow), repr(action)))
