"""Translates the neighbours that routes without a gateway lead to. There may be 65,000 of them.

A recipe with all that it reads costs kilobytes, so like routes these *hosts* have none, and wait in
a backlog. What the hosts on a link have in common is one recipe, and each adds only its MAC. Where
more than that differs, as on a bridge, each host does get a recipe, a `NeighbourEntry`.

A host and a gateway at one address share an adjacency. While it has a node, that writes its entry.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import repeat
from operator import attrgetter

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family, MacvlanMode, Neighbour, Reachability
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Stop, UseAdjacency
from fibmirror.pipeline.declaration import Entries, Place, Pool
from fibmirror.pipeline.reasons import Reason
from fibmirror.process import heap
from fibmirror.translate import redirects
from fibmirror.translate.adjacencies import Adjacency, EgressLink, NeighbourEntry
from fibmirror.translate.graph import Build, Graph, Node, Recipe
from fibmirror.translate.placement import InterfaceId, place

NeighbourKey = tuple[int, bytes]

_REPEATS = 4  # of each host in the backlog, before they are weeded out
# All that an adjacency has besides its neighbour, which a host's leaves as it is.
_extras = attrgetter(*(each.name for each in fields(Adjacency)[2:]))
_NO_EXTRAS = _extras(Adjacency(0, b""))
_TABLES = {family.size: table for family, table in tables.NEIGHBOURS.items()}
_UNRESOLVED = Stop(Reason.UNRESOLVED)


@dataclass(frozen=True, slots=True)
class _OneByOne(Action):
    pass


@dataclass(frozen=True)
class HostLink(Recipe):
    """Builds to the adjacency of any host on the link, but for its MAC. None if they get none."""

    link: int
    family: Family

    def build(self, build: Build) -> Action | None:
        at, anyone = place(build, self.link), bytes(self.family.size)
        if not at:
            return None
        interface = build.refer(InterfaceId(self.link))
        has_siblings = at.link.macvlan_mode is MacvlanMode.BRIDGE
        if at.is_bridged or has_siblings or redirects.goes_by_subnet(build, self.link, self.family):
            return _OneByOne()
        if not at.live:
            return Stop(Reason.LINK_DOWN)
        if redirects.needs_second_id(build, self.link, anyone):
            interface = build.refer(EgressLink(self.link))
        return Forward(at.port.number, interface, at.vlan, int.from_bytes(at.link.mac, "big"), 0)


@dataclass(slots=True)
class _LinkHosts:
    node: Node
    # By address: its adjacency's action, its own node, or None while the link is not offloaded.
    hosts: dict[bytes, Action | Node | None] = field(default_factory=dict)
    # The nodes whose ids its hosts' entries may hold, which outlast the link's need of them.
    held: set[Node] = field(default_factory=set)
    interface: int = 0


class Hosts:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._links: dict[tuple[int, int], _LinkHosts] = {}  # by index and size of address
        self._outdated: set[tuple[int, int]] = set()
        self.backlog: deque[NeighbourKey] = deque()
        self.before_routes = 0  # how many of those must be translated before any more routes are
        # By the adjacency's id, for the hosts that have no node.
        self.stale: dict[int, NeighbourKey] = {}
        self.released: set[int] = set()

    def __len__(self) -> int:
        return sum(len(each.hosts) for each in self._links.values())

    def __contains__(self, recipe: object) -> bool:
        """Whether a host that has no node uses this adjacency."""
        if not isinstance(recipe, Adjacency) or _extras(recipe) != _NO_EXTRAS:
            return False
        return isinstance(self._find(recipe.link, recipe.address), Action)

    def discard(self) -> None:
        """For a thread."""
        heap.empty(self.stale, *(each.hosts for each in self._links.values()))

    def _find(self, index: int, address: bytes) -> Action | Node | None:
        link = self._links.get((index, len(address)))
        return link.hosts.get(address) if link else None

    def note(self, keys: Iterable[NeighbourKey]) -> None:
        self.backlog += keys
        if len(self.backlog) > _REPEATS * max(
            len(self._graph.state.neighbours), Pool.ADJACENCY.size
        ):
            self.backlog = deque(dict.fromkeys(self.backlog))

    def note_direct_route(self, index: int, family: Family) -> None:
        """A new route to a link's hosts must not lead to one that Linux had changed before."""
        if (index, family.size) in self._links:
            self.before_routes = len(self.backlog)

    def revalue(self, changed: Iterable[Node]) -> None:
        for recipe in (node.recipe for node in changed):
            if isinstance(recipe, HostLink) and (
                link := self._links.get(key := (recipe.link, recipe.family.size))
            ):
                self._outdated.add(key)
                self._hold_references(link)
                self.note(zip(repeat(recipe.link), link.hosts))

    def _hold_references(self, link: _LinkHosts) -> None:
        for node in set(link.node.built.references) - link.held:
            link.held.add(self._graph.hold(node.recipe))
            if type(node.recipe) is InterfaceId:
                link.interface = node.id

    def advance(self, limit: int) -> None:
        """Translates up to `limit` hosts of the backlog."""
        if not self.backlog:
            self.before_routes = 0
            return
        for _ in range(min(limit, len(self.backlog))):
            self._translate(self.backlog.popleft())
        self.before_routes = min(max(self.before_routes - limit, 0), len(self.backlog))
        if self.backlog:
            return
        for link in filter(None, map(self._links.get, self._outdated)):
            for node in link.held.difference(link.node.built.references):
                link.held.remove(node)
                self._graph.release(node)
        self._outdated.clear()

    def _translate(self, key: NeighbourKey) -> None:
        graph, (index, address) = self._graph, key
        neighbour = graph.state.neighbours.get(key)
        link = self._links.get((index, len(address)))
        if not (neighbour and neighbour.mac):
            if link and address in link.hosts:
                self._withdraw(link, key, link.hosts.pop(address))
                self._close_if_empty(link, key)
            return
        if link is None:
            link = _LinkHosts(graph.hold(HostLink(index, Family.of(address))))
            self._links[index, len(address)] = link
            self._hold_references(link)
        old, common = link.hosts.get(address), link.node.value
        if common is None or isinstance(common, _OneByOne):
            link.hosts[address] = graph.hold(NeighbourEntry(*key)) if common else None
            self._withdraw(link, key, old)
            return
        if isinstance(old, Node):
            graph.release(old)
        recipe, action = Adjacency(index, address), self._action(common, address, neighbour)
        number = graph.ids.take(Pool.ADJACENCY, recipe)
        if neighbour.reachability is Reachability.STALE:
            self.stale[number] = key
        else:
            self.stale.pop(number, None)
        if action != old:
            link.hosts[address] = action
            self._put(link, recipe, number, action)

    def _action(self, common: Action, address: bytes, neighbour: Neighbour) -> Action:
        if not isinstance(common, Forward):
            return common
        mac = int.from_bytes(neighbour.mac, "big")
        gateway = redirects.only_destination(self._graph.config, address)
        return Forward(common.port, common.interface, common.vlan, common.source_mac, mac, gateway)

    def _put(self, link: _LinkHosts, recipe: Adjacency, number: int, action: Action) -> None:
        changes = self._graph.changes
        section, key = _place(link, recipe.address)
        changes[section][key] = UseAdjacency(number)
        if recipe not in self._graph.nodes:
            changes[tables.ADJACENCIES, number][()] = action

    def _withdraw(self, link: _LinkHosts, key: NeighbourKey, old: Action | Node | None) -> None:
        graph, recipe = self._graph, Adjacency(*key)
        if isinstance(old, Node):
            graph.release(old)
        elif old:
            number = graph.ids.given(Pool.ADJACENCY)[recipe]
            self.stale.pop(number, None)
            if NeighbourEntry(*key) not in graph.nodes:
                section, host = _place(link, key[1])
                graph.changes[section][host] = None
            if recipe not in graph.nodes:
                graph.changes[tables.ADJACENCIES, number][()] = None
                graph.ids.release(Pool.ADJACENCY, recipe)
                self.released.add(number)

    def _close_if_empty(self, link: _LinkHosts, key: NeighbourKey) -> None:
        if not link.hosts:
            del self._links[key[0], len(key[1])]
            for node in (link.node, *link.held):
                self._graph.release(node)

    def take_over(self, removed: Recipe) -> None:
        """Puts back a host's entries, which a node that was removed took with it."""
        if not isinstance(removed, Adjacency | NeighbourEntry):
            return
        recipe = Adjacency(removed.link, removed.address)
        if recipe in self:
            link = self._links[recipe.link, len(recipe.address)]
            # The host may be in the backlog, and the node was not behind.
            neighbour = self._graph.state.neighbours.get((recipe.link, recipe.address))
            action: Action = _UNRESOLVED
            if neighbour and neighbour.mac and isinstance(link.node.value, Forward | Stop):
                action = self._action(link.node.value, recipe.address, neighbour)
            link.hosts[recipe.address] = action
            self._put(link, recipe, self._graph.ids.given(Pool.ADJACENCY)[recipe], action)

    def entries_of(self, index: int, address: bytes) -> dict[Place, Action]:
        """A host's entry, and if it has no node, its adjacency's. Empty if it has none."""
        found = self._find(index, address)
        if isinstance(found, Node):
            return found.built.entries
        if not found:
            return {}
        recipe = Adjacency(index, address)
        number = self._graph.ids.given(Pool.ADJACENCY)[recipe]
        entries: dict[Place, Action] = {
            _place(self._links[index, len(address)], address): UseAdjacency(number)
        }
        if recipe not in self._graph.nodes:
            entries[(tables.ADJACENCIES, number), ()] = found
        return entries

    def add_entries(self, found: Entries, like: Entries) -> None:
        """Adds to the graph's. Where `like` has the same, its objects are shared from now on."""
        for recipe, number in self._graph.ids.given(Pool.ADJACENCY).items():
            if not (isinstance(recipe, Adjacency) and _extras(recipe) == _NO_EXTRAS):
                continue
            link = self._links.get((recipe.link, len(address := recipe.address)))
            if not (link and isinstance(action := link.hosts.get(address), Action)):
                continue
            section, key = _place(link, address)
            found.setdefault(section, {})[key] = UseAdjacency(number)
            if (section := (tables.ADJACENCIES, number)) not in found:
                if (entries := like.get(section)) and entries.get(()) == action:
                    link.hosts[address] = entries[()]
                else:
                    entries = {(): action}
                found[section] = entries


def _place(link: _LinkHosts, address: bytes) -> Place:
    return (_TABLES[len(address)], link.interface), prefix.host(address)
