"""Traces a packet through the firewall's tables, as a data plane would."""

from fibmirror.kernel.firewall import RANGE_FIELDS, AddressSide, FirewallKey, Reverse, State
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    Action,
    InSets,
    Intercept,
    InZone,
    Leads,
    Routed,
    Stop,
    UseNexthop,
)
from fibmirror.pipeline.firewall_tables import FIREWALL, SETS, SOURCE_HOPS, ZONES
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.search import Searcher, Stage, Step, TracedPacket

_TCP, _UDP, _ICMP = 6, 17, {Family.IPV4: 1, Family.IPV6: 58}
_CARRIES = {Family.IPV4: 4, Family.IPV6: 41}
_UNNAMED = 255  # reserved, and so named by no rule
_ROUTING_HEADER, _IPV6_HEADER = 43, 40
_SYN, _ACK, _DONT_FRAGMENT, _TTL, _SIZE = 0x02, 0x10, 4, 64, 100
_NO_ROUTE = [Stop(each) for each in (Reason.BLACKHOLE, Reason.UNREACHABLE, Reason.PROHIBIT)]


def follow(
    found: Searcher, packet: TracedPacket, admitted: Routed, way_out: int, tunnel: bool
) -> tuple[Reason, list[Step]]:
    """The packet is as it arrived, and is the first of its flow."""
    zone = found.only(ZONES, admitted.firewall, tables.id_key(way_out))
    if not isinstance(zone, InZone):
        return Reason.SYNCING, []
    values = _fields(packet) | {"in_zone": admitted.zone, "out_zone": zone.zone, "tunnel": tunnel}
    for side, address in zip(AddressSide, (packet.source, packet.destination), strict=True):
        key, sets = found.longest(SETS[packet.family, side], 0, address)
        if isinstance(sets, Stop):
            return sets.reason, [Step(Stage.FIREWALL, sets, key)]
        values[f"{side.name.lower()}_sets"] = sets.sets if isinstance(sets, InSets) else 0
    values["reverse"] = _reverse(found, packet, admitted)
    rows = found.entries.get((FIREWALL[packet.family], admitted.firewall), {})

    def classify(**more: int) -> Action:
        given = values | more
        matching = (x for x in rows if isinstance(x, FirewallKey) and _matches(x, given))
        best = max(matching, key=lambda key: key.priority, default=None)
        return rows[best] if best else Stop(Reason.SYNCING)

    first = classify(state=State.UNASKED)
    reason = first.reason if isinstance(first, Intercept | Stop) else Reason.FORWARDED
    steps = [Step(Stage.FIREWALL, first)]
    if reason is Reason.CONNTRACK and any(x.state[1] for x in rows if isinstance(x, FirewallKey)):
        established = classify(state=State.ORIGINAL, tcp_flags=_ACK * (packet.protocol == _TCP))
        steps.append(Step(Stage.ESTABLISHED, established))
        new = classify(state=State.ABSENT)
        if isinstance(new, Intercept) and new.reason.drops and packet.protocol in (_TCP, _UDP):
            return new.reason, [Step(Stage.FIREWALL, new)]
    return reason, steps


def _fields(packet: TracedPacket) -> dict[str, int]:
    ipv6 = packet.family is Family.IPV6
    protocol = _CARRIES[packet.inner.family] if packet.inner else packet.protocol or _UNNAMED
    protocol = _ROUTING_HEADER if packet.segments else protocol
    return {
        "source": int.from_bytes(packet.source, "big"),
        "destination": int.from_bytes(packet.destination, "big"),
        "protocol": protocol,
        "tos": packet.tos,
        "ttl": _TTL,
        "tcp_flags": _SYN * (protocol == _TCP),
        "fragment": 0 if ipv6 else _DONT_FRAGMENT,
        "opaque": protocol not in (_UNNAMED, _TCP, _UDP, _ICMP[packet.family]),
        "length": max((packet.size or _SIZE) - _IPV6_HEADER * ipv6, 0),
        "source_ports": packet.source_port,
        "destination_ports": packet.destination_port,
    }


def _reverse(found: Searcher, packet: TracedPacket, admitted: Routed) -> Reverse:
    if not admitted.checks_source:
        return Reverse.UNKNOWN
    route = found.longest(tables.MAIN_ROUTES[packet.family], admitted.main_table, packet.source)[1]
    if route is None or route in _NO_ROUTE:
        return Reverse.NOWHERE
    if not isinstance(route, UseNexthop):
        return Reverse.UNKNOWN
    leads = found.longest(SOURCE_HOPS, route.nexthop, tables.id_key(admitted.interface)[:-1])[1]
    return leads.reverse if isinstance(leads, Leads) else Reverse.UNKNOWN


def _matches(key: FirewallKey, values: dict[str, int]) -> bool:
    for name, value in values.items():
        one, other = getattr(key, name)
        if not (one <= value <= other if name in RANGE_FIELDS else value & other == one):
            return False
    return True
