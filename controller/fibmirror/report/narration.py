"""Describes the steps of a trace with the kernel's names in place of ids."""

from functools import cache
from typing import cast

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import MAIN_TABLE
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.pipeline import actions as act
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import RuleKey
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.search import Stage, Step
from fibmirror.pipeline.trace import Trace
from fibmirror.report.hops import link_name
from fibmirror.report.rules import selectors, table_name
from fibmirror.translate.firewall import Hits
from fibmirror.translate.placement import InterfaceId, TableId

_STAND_INS = act.Stop(Reason.TABLE_FULL), act.Stop(Reason.SYNCING)


class Narrator:
    def __init__(self, snapshot: Snapshot, trace: Trace, way_in: str | None) -> None:
        self._state = snapshot.kernel
        self._fib = snapshot.fib
        self._compression = snapshot.tables.compression
        self._trace = trace
        self._way_in = way_in or "no port"
        instances = snapshot.fib.instances
        self.tables = {node.id: each.table for each, node in instances(TableId)}
        self.adjacency = cache(snapshot.fib.adjacency)
        self._links = {node.id: each.link for each, node in instances(InterfaceId)}

    def tell(self, step: Step) -> dict[str, str]:
        return {"stage": step.stage.name.lower(), "detail": self._detail(step)}

    def route_of(self, step: Step) -> Prefix:
        """The kernel's route for which a search of a table found an entry, or else that entry."""
        entry, packet = cast(Prefix, step.key), self._trace.packet
        if not (entry and self._compression) or step.action in _STAND_INS:
            return entry
        in_main = self.tables.get(step.scope) == MAIN_TABLE
        table = (tables.MAIN_ROUTES if in_main else tables.OTHER_ROUTES)[packet.family]
        return self._compression.longest((table, step.scope), packet.destination) or entry

    def _detail(self, step: Step) -> str:
        key = prefix.show(step.key) if step.key and isinstance(step.key, bytes) else ""
        match step.stage, step.action:
            case Stage.INTERFACE, act.Routed(vrf=vrf):
                return self._way_in + (f", in the VRF of table {self._table(vrf)}" if vrf else "")
            case Stage.INTERFACE, act.Stop(reason=Reason.TABLE_FULL):
                return f"{self._way_in} is not offloaded, because a table is full"
            case Stage.INTERFACE, _:
                return f"{self._way_in} is not offloaded"
            case Stage.STATION, _:
                return "its source MAC is among those that did not fit in the table of stations"
            case Stage.SID, act.Endpoint() as endpoint:
                return f"{key}: {self._endpoint(endpoint)}"
            case Stage.SCREEN, _:
                return f"an address is in {key}"
            case Stage.RULE, act.Search() as search:
                tests = selectors(step.key) if isinstance(step.key, RuleKey) else ()
                return (" ".join(tests) + ": " if tests else "") + self._search(search)
            case Stage.TABLE, found:
                route = prefix.show(own) if (own := self.route_of(step)) else ""
                entry = f", compressed into {key}" if route != key else ""
                return f"{self._table(step.scope)}: {_found(route, found)}{entry}"
            case Stage.POLICY, act.Push(tunnel=tunnel, overhead=overhead):
                return f"{self._tunnel(tunnel)}, {overhead} bytes more"
            case Stage.GROUP, act.Group(members=members):
                return f"{len(members)} hops, by the flow's hash"
            case Stage.HOP, act.Via(adjacency=number, mtu=mtu) if hop := self.adjacency(number):
                dev = link_name(self._state, hop.link)
                return f"via {prefix.show_address(hop.address)} dev {dev}, MTU {mtu}"
            case Stage.HOP, act.Connected(interface=number, mtu=mtu):
                return f"on link {link_name(self._state, self._links.get(number, 0))}, MTU {mtu}"
            case Stage.RP_FILTER, _:
                return f"the route back to the source does not allow {self._way_in}"
            case Stage.FIREWALL | Stage.ESTABLISHED, act.Permit() | act.Intercept() as found:
                return self._filtered(found)
            case Stage.FIREWALL, act.Stop() if key:
                return f"{key} is about to time out of a set, or did not fit"
            case Stage.REWRITE, act.Forward() as out:
                tag = f", VLAN {out.vlan}" if out.vlan else ""
                return f"MACs {mac(out.source_mac)} to {mac(out.destination_mac)}{tag}"
        return f"{key} is not offloaded".strip()

    def _filtered(self, found: act.Permit | act.Intercept) -> str:
        reason = found.reason if isinstance(found, act.Intercept) else Reason.FORWARDED
        if reason is Reason.CONNTRACK:
            return "conntrack must see its flow"
        verdict = "dropped" if reason.drops else "punted" if reason else "accepted"
        hits = (each for each, node in self._fib.instances(Hits) if node.id == found.hits)
        rules = next(hits, Hits(())).rules
        return verdict + (f" {'by' if reason else 'after'} {rules[-1]}" if rules else "")

    def _table(self, number: int) -> str:
        return table_name(self.tables.get(number, 0))

    def _search(self, search: act.Search) -> str:
        order = [each for each in (search.other_table, search.main_table) if each]
        if act.Order.MAIN_FIRST in search.order:
            order.reverse()
        steps = [f"lookup {self._table(each)}" for each in order]
        if search.fallback is not Reason.NO_ROUTE or not steps:
            steps.append(search.fallback.label)
        return ", then ".join(steps)

    def _endpoint(self, sid: act.Endpoint) -> str:
        onward = prefix.show_address(self._trace.packet.destination)
        match sid:
            case act.Decapsulate():
                return f"decapsulate, which uncovers {onward}"
            case act.ShiftSid():
                return f"shift the uSID, to {onward}"
            case act.Bind(tunnel=tunnel):
                return f"next segment {onward}, then {self._tunnel(tunnel)}"
            case act.NextSegment(pop=True):
                return f"next segment {onward}, and pop the SRH"
        return f"next segment {onward}"

    def _tunnel(self, number: int) -> str:
        header = self._trace.only(tables.TUNNELS, number)
        if not isinstance(header, act.Encapsulate | act.Insert):
            return "a tunnel that is being written"
        listed = self._trace.only(tables.SEGMENT_LISTS, number)
        left = header.segments_left if isinstance(header, act.Encapsulate) else header.count - 1
        later = [getattr(listed, f"s{place}", 0) for place in reversed(range(left))]
        path = ",".join(map(_address, (header.destination, *later)))
        if isinstance(header, act.Insert):
            return f"insert segs {path}"
        return f"encapsulate from {_address(header.source)} segs {path}"


def mac(value: int) -> str:
    return value.to_bytes(6, "big").hex(":")


def _address(value: int) -> str:
    return prefix.show_address(value.to_bytes(16, "big"))


def _found(route: str, action: Action | None) -> str:
    if not route:
        return "no route"
    if action is None:
        return f"route {route} is suppressed, or is not for this source"
    return f"route {route}" + (", throw" if isinstance(action, act.Throw) else "")
