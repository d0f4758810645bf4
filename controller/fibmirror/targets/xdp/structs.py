"""Encodes the actions that are too large for a trie's value as the records of layout.h."""

from collections.abc import Mapping

from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import (
    MAX_SEGMENTS,
    Action,
    Bind,
    Decapsulate,
    Encapsulate,
    Endpoint,
    Forward,
    Insert,
    NextSegment,
    Order,
    ReversePath,
    Routed,
    Search,
    Segments,
    ShiftSid,
    Stop,
)
from fibmirror.pipeline.declaration import InterfaceKey, RuleKey
from fibmirror.pipeline.tables import ETHER_TYPES
from fibmirror.targets.xdp.native import ffi, lib

# Records, each of which is to lead to the next.
Chain = tuple[bytes, ...]

_POINTER = ffi.typeof("union record *")
_WORD_MASK = (1 << 32) - 1


def chain(action: Action) -> Chain:
    """Empty for an action that fits in a trie."""
    match action:
        case Forward():
            fields = _fields(action, "port", "interface", "vlan", "subnet", "netmask")
            fields["gateway"] = divmod(action.gateway, 1 << 64)
            fields["source_mac"] = _mac(action.source_mac)
            fields["destination_mac"] = _mac(action.destination_mac)
            return (_record("adjacency", fields),)
        case ReversePath():
            fields = _searching(action, "vrf", "rule_set", "named_by_rules")
            return (_record("reverse_path", fields),)
        case Endpoint():
            fields = _searching(action, "rule_set", "nexthop", "sid") | _behaviour(action)
            return (_record("endpoint", fields),)
        case Encapsulate():
            return (_record("tunnel", _encapsulation(action, action.destination)),)
        case Insert(destination, count):
            fields = {"inserts": True, "destination": _on_the_wire(destination), "count": count}
            return (_record("tunnel", fields),)
        case Segments():
            return _segments(action)
    return ()


def _encapsulation(action: Encapsulate, destination: int) -> dict[str, object]:
    fields = _fields(action, "hop_limit", "label", "count", "segments_left")
    return fields | {
        "source": _on_the_wire(action.source),
        "destination": _on_the_wire(destination),
    }


def model(action: Encapsulate, nexthop: int) -> tuple[Chain, int]:
    """A shortcut's model and its word, which is the last of the SID that is not 0: its function."""
    lowest = (action.destination & -action.destination or 1).bit_length() - 1
    mask = _WORD_MASK << lowest // 32 * 32
    places = [each // _WORD_MASK for each in _on_the_wire(mask)]
    fields = _encapsulation(action, action.destination & ~mask)
    record = _record("tunnel", fields | {"nexthop": nexthop, "places": places})
    return (record,), sum(_on_the_wire(action.destination & mask)) // sum(places)


def interface(port: int, key: InterfaceKey, action: Action) -> bytes:
    if isinstance(action, Stop):
        return _record("interface", {"port": port, "mac": _mac(key.mac), "stop": action.reason})
    assert isinstance(action, Routed)
    fields = _searching(action, "interface", "vrf", "rule_set", "hash_ports", "hash_seed", "view")
    fields |= _fields(action, "firewall", "zone", "checks_source", "bridge_port", "linux_seed")
    fields["inspected"] = int(action.inspected) | lib.INSPECTED_DISCOVERY * action.proxy_ndp
    if not action.rule_set:
        fields["express_root"] = _first_root(action, key.ether_type == ETHER_TYPES[Family.IPV6])
    return _record("interface", fields | {"port": port, "mac": _mac(key.mac)})


def _first_root(search: Search, ipv6: bool) -> int:
    """Of the table that is searched first, or 0 if there is none."""
    if search.other_table and not search.order & Order.MAIN_FIRST:
        return int(lib.OTHER_IPV6_ROUTES if ipv6 else lib.OTHER_IPV4_ROUTES) + search.other_table
    first = int(lib.MAIN_IPV6_ROUTES if ipv6 else lib.MAIN_IPV4_ROUTES)
    return search.main_table and first + search.main_table


def rule(key: RuleKey, action: Action) -> bytes:
    if isinstance(action, Stop):
        action = Search(0, 0, Order.OTHER_FIRST, action.reason)
    assert isinstance(action, Search)
    fields = _searching(action) | _fields(
        key, "tos", "protocol", "source_ports", "destination_ports"
    )
    for name, each in (("source", key.source), ("destination", key.destination)):
        fields[name] = divmod(int.from_bytes(each[:-1].ljust(16, b"\0"), "big"), 1 << 64)
        fields[f"{name}_length"] = each[-1]
    return _record("rule", fields)


def _behaviour(action: Endpoint) -> dict[str, object]:
    match action:
        case NextSegment():
            return {"behaviour": lib.POP_SEGMENT if action.pop else lib.NEXT_SEGMENT}
        case Bind():
            return {"behaviour": lib.BIND, "tunnel": action.tunnel}
        case ShiftSid():
            block, function = action.format.bits
            return {"behaviour": lib.SHIFT_SID, "block_bits": block, "function_bits": function}
    assert isinstance(action, Decapsulate)
    return {"behaviour": lib.DECAPSULATE} | _fields(action, "vrf", "hash_ports")


def _segments(action: Segments) -> Chain:
    """A record of zeros is left off the end, and the program takes the empty record for it."""
    listed = [getattr(action, f"s{n}") for n in range(MAX_SEGMENTS)]
    near, far = listed[: lib.SEGMENTS_IN_RECORD], listed[lib.SEGMENTS_IN_RECORD :]
    parts = (near, far) if any(far) else (near,)
    return tuple(_record("segments", {"list": list(map(_on_the_wire, part))}) for part in parts)


def _record(kind: str, fields: Mapping[str, object]) -> bytes:
    return bytes(ffi.buffer(ffi.new(_POINTER, {kind: fields})))


def _fields(source: object, *names: str) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}


def _searching(action: Search, *names: str) -> dict[str, object]:
    search = [action.main_table, action.other_table, action.order, action.fallback]
    return _fields(action, *names) | {"search": search}


def _mac(number: int) -> list[int]:
    return list(number.to_bytes(6, "big"))


def _on_the_wire(address: int) -> list[int]:
    return memoryview(address.to_bytes(16, "big")).cast("Q").tolist()
