"""Decides whether an object is offloaded: it is translated, and the device has its entries."""

from collections.abc import Mapping
from functools import cached_property

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.tables import TableKey
from fibmirror.kernel.values import Family, Link
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Routed, Stop
from fibmirror.pipeline.declaration import InterfaceKey, Place, Section
from fibmirror.pipeline.reasons import Reason
from fibmirror.report import shortage
from fibmirror.report.answers import Offload
from fibmirror.translate.graph import Node
from fibmirror.translate.interfaces import Interface
from fibmirror.translate.nexthops import Path
from fibmirror.translate.srv6.policies import Policies, Policy
from fibmirror.translate.srv6.sids import SidId


def offload_fields(reason: Reason | str | None) -> Offload:
    label = reason.label if isinstance(reason, Reason) else reason
    return {"offloaded": label is None, "reason": label}


class OffloadState:
    """Each method gives a reason or None. It remembers, so one serves one answer."""

    def __init__(self, snapshot: Snapshot, member: Link | None = None) -> None:
        """With `member`, a bridge's packets come in by that member, and else by its best one."""
        self._snapshot = snapshot
        self._member = member
        self._missing = Reason.SYNCING if snapshot.sync.waiting_for else Reason.TABLE_FULL
        self._of_nodes: dict[Node, Reason | None] = {}

    def route(self, key: TableKey, destination: Prefix) -> Reason | None:
        if not (translated := self._snapshot.fib.route(key, destination)):
            return Reason.SYNCING
        section, node = translated
        if node not in self._of_nodes:
            self._of_nodes[node] = self.choice(key[1], node)
        reason = self._of_nodes[node]
        if reason is Reason.ENCAPSULATION:
            reason = self._snapshot.fib.punt_reason(key[1], destination, node)
        if reason:
            return reason
        if not self._holds(section, destination, node.value):
            return self._missing
        if self._sids_left_out and SidId(key[1], destination) in self._sids_left_out:
            return Reason.TABLE_FULL
        return Reason.TABLE_FULL if self.is_left_out(section, destination) else None

    def _holds(self, section: Section, destination: Prefix, action: Action | None) -> bool:
        if action and (compression := self._snapshot.tables.compression):
            return compression.holds(section, destination, action)
        installed = self._snapshot.tables.installed.get(section, {}).get(destination)
        return installed is action or installed == action

    @cached_property
    def _sids_left_out(self) -> set[SidId]:
        return shortage.sids(self._snapshot.fib, self._snapshot.tables.planner)

    def is_left_out(self, section: Section, route: Prefix) -> bool:
        device = self._snapshot.tables
        return bool(device.routes_left_out) and device.is_route_left_out(section, route)

    def choice(self, table: int, node: Node) -> Reason | None:
        """For all the prefixes that share a node, SIDs aside."""
        reason = self._snapshot.fib.punt_reason(table, b"", node)
        return reason or (self.entries(node) if node.value else Reason.LINK_DOWN)

    def entries(self, node: Node) -> Reason | None:
        """Checks those of a node, and of the nexthops and policies that it leads to."""
        if reason := self.installed(node.built.entries):
            return reason
        onward = (
            n for n in node.built.references if isinstance(n.recipe, Path | Policies | Policy)
        )
        return next(filter(None, map(self.entries, onward)), None)

    def installed(self, entries: Mapping[Place, Action]) -> Reason | None:
        installed = self._snapshot.tables.installed
        for (section, key), action in entries.items():
            if installed.get(section, {}).get(key) != action:
                return self._missing
            if (section, key) in self._snapshot.tables.entries_left_out:
                return Reason.TABLE_FULL
        return None

    def admission(self, link: int, family: Family) -> Action:
        """The installed entry for a link's packets, or a Stop that says why there is none."""
        if place := self._interface_place(link, family):
            section, key = place
            return self._snapshot.tables.installed.get(section, {}).get(key, Stop(self._missing))
        return Stop(Reason.NOT_ROUTED)

    def has_admission(self, link: int, family: Family) -> bool:
        place = self._interface_place(link, family)
        return place is not None and place[1] in self._snapshot.tables.installed.get(place[0], {})

    def _interface_place(self, link: int, family: Family) -> Place | None:
        node = self._snapshot.fib.nodes.get(Interface(link))
        ether_type = tables.ETHER_TYPES[family]
        found = {
            (section, key): (not isinstance(action, Routed), key.vlan)
            for (section, key), action in (node.built.entries.items() if node else ())
            if isinstance(key, InterfaceKey) and key.ether_type == ether_type
            if self._is_way_in(section[1], key.vlan)
        }
        return min(found, key=found.__getitem__, default=None)

    def _is_way_in(self, number: int, vlan: int) -> bool:
        if (member := self._member) is None:
            return True
        port = self._snapshot.kernel.ports.get(member.parent or member.index)
        return port is not None and port.number == number and member.vlan in (0, vlan)

    @cached_property
    def _stalled(self) -> set[int]:
        return self._snapshot.fib.links_not_forwarding()

    def interface(self, link: int) -> Reason | None:
        actions = (self.admission(link, family) for family in Family)
        reasons = [each.reason if isinstance(each, Stop) else None for each in actions]
        wanted = [x for x in reasons if x is not Reason.FORWARDING_OFF or link in self._stalled]
        return next(filter(None, wanted), None) if wanted else Reason.FORWARDING_OFF
