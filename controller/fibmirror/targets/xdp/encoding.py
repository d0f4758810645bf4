"""Encodes table entries as the prefixes and values of tries, and decodes them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import cast

from fibmirror.kernel import multipath, prefix
from fibmirror.kernel.firewall import FirewallKey
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import (
    Action,
    Group,
    OrderedGroup,
    Push,
    Stop,
    Via,
    WatchedVia,
)
from fibmirror.pipeline.declaration import InterfaceKey, Key, RuleKey, Section, Table
from fibmirror.pipeline.firewall_tables import FIREWALL
from fibmirror.pipeline.reasons import Reason
from fibmirror.process.pacing import in_order
from fibmirror.targets.xdp import packing, slices, structs
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.packing import FIRST_ROOTS, PACKINGS
from fibmirror.targets.xdp.structs import Chain

# A value that fits the trie itself, or records.
Content = int | Chain
Updates = Mapping[Key, Action | None]

# The tables in which a value may be the index of a record.
WITH_RECORDS = set(filter(packing.has_records, tables.TABLES))
# The tables whose entries are a trie's prefixes and values as they stand.
PLAIN = {t for t in tables.TABLES if t.address_bytes and not t.selector} - WITH_RECORDS
RULES = set(tables.RULES.values())
# The tables in which a value is the index of a slice.
WITH_SLICES = set(FIREWALL.values())

_WHOLE = prefix.everything(tables.HASH_BYTES)
_HASHES = 1 << lib.HASH_BITS
_IN_ORDER = sorted(FIRST_ROOTS, key=FIRST_ROOTS.__getitem__)
_STARTS = sorted(FIRST_ROOTS.values())


def root(section: Section) -> int:
    table, scope = section
    return FIRST_ROOTS[table] + (
        scope % packing.PORT_SCOPES if table is tables.INTERFACES else scope
    )


def section_at(index: int) -> Section:
    """Of the ports that share a root, the lowest."""
    table = _IN_ORDER[bisect_right(_STARTS, index) - 1]
    return table, index - FIRST_ROOTS[table]


def key_bytes(table: Table) -> int:
    """Of the prefixes in its tries."""
    if table in (tables.INTERFACES, tables.POLICIES, tables.NEXTHOPS):
        return 4
    return table.address_bytes or tables.HASH_BYTES


def value(action: Action | None) -> int:
    if action is None:
        return 0
    if packed := PACKINGS.get(type(action)):
        return packed.pack(action)
    if isinstance(action, WatchedVia):
        return PACKINGS[Via]._replace(tag=packing.TAG_PLAIN).pack(action)
    if not isinstance(action, Push):
        raise TypeError(f"{action} does not fit in a trie's value; give it a record in structs.py")
    if not action.nexthop:
        return value(Stop(Reason.SYNCING))
    member = action.nexthop << packing.ID_BITS | action.tunnel
    return member ^ packing.TAG_STOP << packing.TAG_SHIFT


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
    kinds: tuple[type[Action], ...] = Stop, *table.actions
    for kind in kinds:
        if PACKINGS[kind].tag == number >> packing.TAG_SHIFT:
            return kind(*PACKINGS[kind].unpack(number))
    if Via in kinds and number >> packing.TAG_SHIFT == packing.TAG_PLAIN:
        return WatchedVia(*PACKINGS[Via].unpack(number))
    raise ValueError(f"no action of {table.name} has the value {number:#x}")


def firewall_rows(table: Table, entries: Updates, most_slices: int) -> slices.EncodedRows:
    assert table.family
    keys = [key for key, action in entries.items() if action and isinstance(key, FirewallKey)]
    rows = [(key, value(entries[key])) for key in in_order(keys, lambda key: -key.priority)]
    return slices.encode(rows, table.family, most_slices)


def block_contents(rows: slices.EncodedRows | None) -> dict[Prefix, Content]:
    blocks = enumerate(rows.blocks if rows else ())
    return {tables.id_key(number) if number else _WHOLE: each for number, each in blocks}


def contents(section: Section, entries: Mapping[Key, Action]) -> dict[Prefix, Content]:
    """What a trie holds for a table that is not plain and has no slices.

    A key must come with its `sharers`.
    """
    table, scope = section
    if table in RULES:
        rules = sorted((k for k in entries if isinstance(k, RuleKey)), key=lambda k: -k.priority)
        return {_WHOLE: tuple(structs.rule(key, entries[key]) for key in rules)} if rules else {}
    if table is tables.INTERFACES:
        return _interfaces(scope, entries)
    found: dict[Prefix, Content] = {}
    for key, action in entries.items():
        if table is tables.POLICIES:
            assert isinstance(key, bytes)
            found |= _group(action, _in_view(key))
        elif isinstance(action, OrderedGroup):
            found |= _ranges(action)
        elif table is tables.NEXTHOPS:
            found |= _group(action, lambda span: span[:-1].ljust(4, b"\0") + span[-1:])
        else:
            found[key if isinstance(key, bytes) else _WHOLE] = structs.chain(action) or value(
                action
            )
    return found


def sharers(section: Section, changed: Iterable[Key], present: Mapping[Key, Action]) -> list[Key]:
    """The present keys that must be encoded together with the changed ones."""
    if section[0] in RULES:
        return list(present)
    if section[0] is not tables.INTERFACES:
        return [key for key in changed if key in present]
    vlans = {key.vlan for key in cast(Iterable[InterfaceKey], changed)}
    return [key for key in cast(Iterable[InterfaceKey], present) if key.vlan in vlans]


def _interfaces(port: int, entries: Mapping[Key, Action]) -> dict[Prefix, Content]:
    """The MACs on one VLAN are a chain. Those of VRRP are low, and so come first."""
    chains: defaultdict[Prefix, list[bytes]] = defaultdict(list)
    for key in sorted(cast(Iterable[InterfaceKey], entries)):
        chains[_interface_prefix(port, key)].append(structs.interface(port, key, entries[key]))
    return {each: tuple(records) for each, records in chains.items()}


def _short_prefix(bits: int, width: int, length: int) -> Prefix:
    return (bits << 32 - width).to_bytes(4, "big") + bytes((length,))


def _interface_prefix(port: int, key: InterfaceKey) -> Prefix:
    ipv6 = key.ether_type == tables.ETHER_TYPES[Family.IPV6]
    top, top_bits = port // lib.PORT_SCOPES, lib.INTERFACE_KEY_BITS - lib.VLAN_KEY_BITS
    length = lib.INTERFACE_KEY_BITS if top else lib.VLAN_KEY_BITS
    return _short_prefix((key.vlan << 1 | ipv6) << top_bits | top, lib.INTERFACE_KEY_BITS, length)


def _in_view(key: Prefix) -> Callable[[Prefix], Prefix]:
    """Puts a view before a span of hashes."""
    view = tables.id_in(key)
    assert key == tables.id_key(view)
    return lambda span: _short_prefix(
        view << lib.HASH_BITS | int.from_bytes(span[:-1], "big"),
        lib.VIEW_BITS + lib.HASH_BITS,
        lib.VIEW_BITS + span[-1],
    )


def _ranges(action: OrderedGroup) -> dict[Prefix, Content]:
    """Gives each member the very hashes that Linux gives its hop."""
    bounds = multipath.bounds(weight for _, weight in action.members)
    edges = [0, *(each << 32 - multipath.HASH_BITS for each in bounds)]
    return {
        span: value(member)
        for (member, _), start, end in zip(action.members, edges, edges[1:], strict=False)
        for span in prefix.spanning(start, end, 4)
    }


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
