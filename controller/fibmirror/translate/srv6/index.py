"""Tracks where the SIDs are, and which views each table's SIDs and policies are translated for."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain
from typing import cast

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.store import Topic
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import MAIN_TABLE, Family, Hop, RouteType
from fibmirror.pipeline.actions import Order
from fibmirror.process.pacing import Steps
from fibmirror.translate.graph import Graph
from fibmirror.translate.srv6.view import View, Viewer

# A thousand VRFs that fall through to a thousand SIDs would otherwise take a million entries.
MAX_VIEWS_OF_TABLE = 16
_REJECTS = RouteType.UNREACHABLE, RouteType.PROHIBIT, RouteType.BLACKHOLE


class Index:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._state, self._derived = graph.state, graph.derived
        self._sid_objects: set[int] = set()
        self._sealed: set[TableKey] = set()
        self._unsorted: set[TableKey] = set()
        self._stale = False

    def note_routes(self, key: TableKey, changed: Collection[Prefix]) -> None:
        family, number = key
        table = self._state.routes.table(key)
        default = table.get(prefix.everything(family.size))
        # Whichever of its default routes is in use, no lookup gets past a table that has a reject.
        kinds = set(default.types if default else ())
        sealed = not kinds.isdisjoint(_REJECTS) and RouteType.THROW not in kinds
        if sealed != (key in self._sealed):
            self._sealed ^= {key}
            self._stale = True
        if family is Family.IPV6:
            self._find_sids(number, changed)
            self._unsorted.add(key)

    def sort_tables(self) -> Steps[None]:
        """Building a SID lists the routes inside it, which would sort its table in one step."""
        sids = chain.from_iterable(self._derived.sids.values())
        if self._unsorted and any(each[-1] < 8 * Family.IPV6.size for each in sids):
            while self._unsorted:
                table = self._state.routes.table(self._unsorted.pop())
                while not table.sort_some():
                    yield

    def note(self, topics: Iterable[Topic]) -> None:
        state = self._state
        subjects = defaultdict(list)
        for name, subject in topics:
            subjects[name].append(subject)
        self._note_nexthops(cast(list[int], subjects[state.nexthops.name]))
        if subjects[state.links.name]:
            vrfs = (link for link in state.links.values() if link.vrf_table)
            self._derived.vrfs.become({link.vrf_table: link.index for link in vrfs})
        if subjects[state.addresses.name]:
            addressed = frozenset(link for link, family in state.addresses if family is Family.IPV6)
            self._derived.addressed_links.put(Family.IPV6, addressed)

    def _note_nexthops(self, numbers: list[int]) -> None:
        """When an object becomes a SID or ceases to be one, its routes do too, with no event."""
        hops = {n: found.hop for n in numbers if (found := self._state.nexthops.get(n))}
        sids = {number for number, hop in hops.items() if hop and _is_sid(hop)}
        turned = sids ^ (self._sid_objects & hops.keys())
        self._sid_objects = self._sid_objects.difference(numbers) | sids
        for (family, number), table in self._state.routes.tables.items() if turned else ():
            if family is Family.IPV6:
                self._find_sids(number, table)

    def _find_sids(self, number: int, among: Collection[Prefix]) -> None:
        table = self._state.routes.table((Family.IPV6, number))
        self._derived.sids.refilter(number, table, among, self._has_sid)

    def _has_sid(self, routes: RouteSet) -> bool:
        objects = self._sid_objects
        return bool(
            routes.inline_sids or (objects and any(r.nexthop in objects for r in routes.routes))
        )

    def serve(self) -> None:
        """Follows the building of interfaces."""
        if not (self._stale or Viewer in self._graph.turnover):
            return
        wanting: defaultdict[TableKey, set[View]] = defaultdict(set)
        for viewer in (each for each, node in self._graph.instances(Viewer) if node.users):
            view, routing = viewer.view, viewer.routing
            for plan in routing.plans:
                other = routing.family, plan.other
                if plan.other:
                    wanting[other].add(view)
                if plan.main and (Order.MAIN_FIRST in plan.order or other not in self._sealed):
                    wanting[routing.family, MAIN_TABLE].add(view)
        self._derived.served_views.become(
            {
                key: tuple(sorted(views, key=lambda view: view.rank)[:MAX_VIEWS_OF_TABLE])
                for key, views in wanting.items()
            }
        )
        self._stale = False
        self._graph.turnover.clear()


def _is_sid(hop: Hop) -> bool:
    return hop.encapsulation is not None and hop.encapsulation.is_endpoint
