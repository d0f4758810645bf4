"""Table entries in the form that layout.h gives them."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import accumulate

from fibmirror import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    Accept,
    Action,
    Connected,
    Forward,
    Group,
    ReversePath,
    Routed,
    RpFilter,
    Search,
    Stop,
    Throw,
    UseAdjacency,
    UseNexthop,
    UseSubtree,
    Via,
)
from fibmirror.pipeline.tables import InterfaceKey, Key, RuleKey, Section
from fibmirror.prefix import Prefix
from fibmirror.targets.xdp.native import ffi, lib

RECORD = ffi.sizeof("union record")
NEXT_OFFSET = ffi.offsetof("struct rule", "next")

# A value that fits the trie itself, or records. Each of a rule set's leads to the next.
Content = int | tuple[bytes, ...]

_WHOLE = prefix.everything(tables.HASH_BYTES)
_HASHES = 1 << 8 * tables.HASH_BYTES
_INTERFACE_KEY_BITS = 25
_FIRST_ROOTS = {
    table: getattr(lib, name)
    for table in tables.TABLES
    if hasattr(lib, name := table.name.upper().replace(".", "_"))
}


def root(section: Section) -> int:
    table, scope = section
    first: int = _FIRST_ROOTS[table]
    return first + (scope % int(lib.PORT_SCOPES) if table is tables.INTERFACES else scope)


def section_at(index: int) -> Section:
    first, table = max((at, table) for table, at in _FIRST_ROOTS.items() if at <= index)
    return table, index - first


def _tagged(tag: int, number: int, extra: int = 0) -> int:
    return int(tag << lib.TAG_SHIFT | extra << lib.EXTRA_SHIFT | number)


def value(action: Action | None) -> int:
    match action:
        case None:
            return 0
        case Stop(reason):
            return _tagged(lib.TAG_STOP, reason)
        case UseNexthop(nexthop, is_short):
            return _tagged(lib.TAG_NEXTHOP, nexthop, is_short)
        case UseSubtree(subtree):
            return _tagged(lib.TAG_SUBTREE, subtree)
        case Via(adjacency, mtu):
            return _tagged(lib.TAG_VIA, adjacency, mtu)
        case Connected(interface, mtu):
            return _tagged(lib.TAG_CONNECTED, interface, mtu)
        case UseAdjacency(adjacency):
            return _tagged(lib.TAG_PLAIN, adjacency)
        case RpFilter(strict):
            return _tagged(lib.TAG_PLAIN, lib.RP_STRICT if strict else lib.RP_LOOSE)
        case Throw() | Accept():
            return _tagged(lib.TAG_PLAIN, 1)
    raise TypeError(f"{action} does not fit in a trie")


def values(actions: list[Action | None]) -> list[int]:
    """As `value`, for many entries that share a few action objects."""
    identities = list(map(id, actions))
    known = {
        each: value(action) for each, action in dict(zip(identities, actions, strict=True)).items()
    }
    return list(map(known.__getitem__, identities))


def interface_prefix(port: int, key: InterfaceKey) -> Prefix:
    ipv6 = key.ether_type == tables.ETHER_TYPES[Family.IPV6]
    bits = (port >> 16) << 13 | ipv6 << 12 | key.vlan
    return (bits << 32 - _INTERFACE_KEY_BITS).to_bytes(4, "big") + bytes((_INTERFACE_KEY_BITS,))


def contents(section: Section, entries: Mapping[Key, Action]) -> dict[Prefix, Content]:
    """What a trie holds for these entries. A rule set must be given whole."""
    table, scope = section
    if table.address_bytes:
        keys = [key for key in entries if isinstance(key, bytes)]
        return dict(zip(keys, values(list(entries.values())), strict=True))
    if table in tables.RULES.values():
        rules = {
            k: a for k, a in entries.items() if isinstance(k, RuleKey) and isinstance(a, Search)
        }
        ordered = sorted(rules, key=lambda key: -key.priority)
        return {_WHOLE: tuple(_rule(key, rules[key]) for key in ordered)} if rules else {}
    found: dict[Prefix, Content] = {}
    for key, action in entries.items():
        if isinstance(key, InterfaceKey):
            found[interface_prefix(scope, key)] = (_interface(key, action),)
        elif isinstance(action, Group):
            found |= _group(action)
        elif isinstance(action, ReversePath):
            found[_WHOLE] = (_reverse_path(action),)
        else:
            found[_WHOLE] = (_adjacency(action),) if isinstance(action, Forward) else value(action)
    return found


def _group(group: Group) -> dict[Prefix, Content]:
    """Gives each member a range of hashes as wide as its weight."""
    sums = [0, *accumulate(weight for _, weight in group.members)]
    edges = [each * _HASHES // sums[-1] for each in sums]
    return {
        span: value(action)
        for (action, _), start, end in zip(group.members, edges, edges[1:], strict=False)
        for span in prefix.spanning(start, end, tables.HASH_BYTES)
    }


def _record(kind: str, fields: Mapping[str, object]) -> bytes:
    return bytes(ffi.buffer(ffi.new("union record *", {kind: fields})))


def _mac(number: int) -> list[int]:
    return list(number.to_bytes(6, "big"))


def _search(search: Search) -> list[int]:
    return [search.main_table, search.other_table, search.order, search.fallback]


def _interface(key: InterfaceKey, action: Action) -> bytes:
    if isinstance(action, Stop):
        return _record("interface", {"mac": _mac(key.mac), "stop": action.reason})
    assert isinstance(action, Routed)
    names = "interface", "vrf", "rule_set", "hash_ports", "hash_seed"
    fields = {name: getattr(action, name) for name in names}
    return _record("interface", fields | {"mac": _mac(key.mac), "search": _search(action)})


def _reverse_path(action: ReversePath) -> bytes:
    fields = {name: getattr(action, name) for name in ("vrf", "rule_set", "named_by_rules")}
    return _record("reverse_path", fields | {"search": _search(action)})


def _adjacency(action: Forward) -> bytes:
    macs = {"source_mac": _mac(action.source_mac), "destination_mac": _mac(action.destination_mac)}
    return _record("adjacency", asdict(action) | macs)


def _rule(key: RuleKey, search: Search) -> bytes:
    fields: dict[str, object] = {"search": _search(search)}
    for name, each in (("source", key.source), ("destination", key.destination)):
        fields[name] = divmod(int.from_bytes(each[:-1].ljust(16, b"\0"), "big"), 1 << 64)
        fields[f"{name}_length"] = each[-1]
    for name in ("tos", "protocol", "source_ports", "destination_ports"):
        fields[name] = getattr(key, name)
    return _record("rule", fields)
