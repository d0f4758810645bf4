"""Table entries in the form that layout.h gives them."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from itertools import accumulate

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    Accept,
    Action,
    Connected,
    Group,
    Push,
    RpFilter,
    Shadow,
    Stop,
    Throw,
    UseAdjacency,
    UseNexthop,
    UseSubtree,
    Via,
)
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import InterfaceKey, Key, RuleKey, Section, Table
from fibmirror.targets.xdp import structs
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.structs import Chain

# A value that fits the trie itself, or records.
Content = int | Chain

# The tables whose entries are a trie's prefixes and values as they stand.
PLAIN = {t for t in tables.TABLES if t.address_bytes} - {tables.LOCAL_SIDS, tables.POLICIES}
RULES = set(tables.RULES.values())
# The tables whose values, unless they are stops, are the indexes of records.
WITH_RECORDS = RULES | {
    tables.INTERFACES,
    tables.ADJACENCIES,
    tables.REVERSE_PATHS,
    tables.LOCAL_SIDS,
    tables.TUNNELS,
    tables.SEGMENT_LISTS,
}

_WHOLE = prefix.everything(tables.HASH_BYTES)
_HASHES = 1 << lib.HASH_BITS
_FIRST_ROOTS: dict[Table, int] = {
    table: getattr(lib, table.name.upper().replace(".", "_")) for table in tables.TABLES
}
_IN_ORDER = sorted(_FIRST_ROOTS, key=_FIRST_ROOTS.__getitem__)
_STARTS = sorted(_FIRST_ROOTS.values())


def root(section: Section) -> int:
    table, scope = section
    return _FIRST_ROOTS[table] + (
        scope % int(lib.PORT_SCOPES) if table is tables.INTERFACES else scope
    )


def section_at(index: int) -> Section:
    """Of the ports that share a root, the lowest."""
    table = _IN_ORDER[bisect_right(_STARTS, index) - 1]
    return table, index - _FIRST_ROOTS[table]


def key_bytes(table: Table) -> int:
    """Of the prefixes in its tries."""
    if table in (tables.INTERFACES, tables.POLICIES):
        return 4
    return table.address_bytes or tables.HASH_BYTES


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
        case Push(tunnel, nexthop):
            member = _tagged(lib.TAG_PLAIN, tunnel, nexthop) ^ _tagged(lib.TAG_STOP, 0)
            return member if nexthop else _tagged(lib.TAG_STOP, Reason.SYNCING)
        case Shadow():
            return _tagged(lib.TAG_STOP, Reason.FORWARDED)
        case RpFilter(strict):
            return _tagged(lib.TAG_PLAIN, lib.RP_STRICT if strict else lib.RP_LOOSE)
        case Throw() | Accept():
            return _tagged(lib.TAG_PLAIN, 1)
    raise TypeError(f"{action} does not fit in a trie")


FULL = value(Stop(Reason.TABLE_FULL))


def values(actions: list[Action | None]) -> list[int]:
    """As `value`, for many entries that share a few action objects."""
    identities = list(map(id, actions))
    known = {
        each: value(action) for each, action in dict(zip(identities, actions, strict=True)).items()
    }
    return list(map(known.__getitem__, identities))


def action_of(table: Table, number: int) -> Action:
    """The reverse of `value`, for a plain table."""
    tag, low = number >> lib.TAG_SHIFT, number & lib.ID_MASK
    extra = number >> lib.EXTRA_SHIFT & lib.EXTRA_MASK
    if tag == lib.TAG_STOP:
        return Stop(Reason(low))
    if table is tables.BUCKETS:
        return Via(low, extra) if tag == lib.TAG_VIA else Connected(low, extra)
    if tag != lib.TAG_PLAIN:
        return UseNexthop(low, bool(extra)) if tag == lib.TAG_NEXTHOP else UseSubtree(low)
    if table in tables.NEIGHBOURS.values():
        return UseAdjacency(low)
    return Accept() if table is tables.REVERSE_HOPS else Throw()


def contents(section: Section, entries: Mapping[Key, Action]) -> dict[Prefix, Content]:
    """What a trie holds for a table that is not plain. A rule set must be given whole."""
    table, scope = section
    if table in RULES:
        rules = sorted((k for k in entries if isinstance(k, RuleKey)), key=lambda k: -k.priority)
        return {_WHOLE: tuple(structs.rule(key, entries[key]) for key in rules)} if rules else {}
    found: dict[Prefix, Content] = {}
    for key, action in entries.items():
        if isinstance(key, InterfaceKey):
            found[_interface_prefix(scope, key)] = (structs.interface(key, action),)
        elif table is tables.POLICIES:
            assert isinstance(key, bytes)
            found |= _group(action, _in_view(key))
        elif isinstance(action, Group):
            found |= _group(action, lambda span: span)
        else:
            found[key if isinstance(key, bytes) else _WHOLE] = structs.chain(action) or value(
                action
            )
    return found


def _short_prefix(bits: int, width: int, length: int) -> Prefix:
    return (bits << 32 - width).to_bytes(4, "big") + bytes((length,))


def _interface_prefix(port: int, key: InterfaceKey) -> Prefix:
    ipv6 = key.ether_type == tables.ETHER_TYPES[Family.IPV6]
    bits = key.vlan << 13 | port // lib.PORT_SCOPES << 1 | ipv6
    return _short_prefix(bits, lib.INTERFACE_KEY_BITS, lib.INTERFACE_KEY_BITS)


def _in_view(key: Prefix) -> Callable[[Prefix], Prefix]:
    """Puts a view before a span of hashes."""
    view = int.from_bytes(key[:-1], "big")
    assert key == tables.id_key(view)
    return lambda span: _short_prefix(
        view << lib.HASH_BITS | int.from_bytes(span[:-1], "big"),
        lib.VIEW_BITS + lib.HASH_BITS,
        lib.VIEW_BITS + span[-1],
    )


def _group(action: Action, place: Callable[[Prefix], Prefix]) -> dict[Prefix, Content]:
    """Gives each member a range of hashes as wide as its weight."""
    members = action.members if isinstance(action, Group) else ((action, 1),)
    sums = [0, *accumulate(weight for _, weight in members)]
    edges = [each * _HASHES // sums[-1] for each in sums]
    return {
        place(span): value(member)
        for (member, _), start, end in zip(members, edges, edges[1:], strict=False)
        for span in prefix.spanning(start, end, tables.HASH_BYTES)
    }
