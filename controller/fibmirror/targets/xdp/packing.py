"""Derives from the tables' declarations where XDP keeps their roots, and how it packs actions.

A trie's value has 32 bits, of which the top two are a tag. An action is *packed* if its fields fit
in the rest, from the lowest bit up. Its tag then tells it from the other actions of its tables. A
wider action is a record, and its value is the record's index. No value is 0, which is a miss.

The C constants are generated from this module, so it must not import what is built from them.
"""

import zlib
from itertools import accumulate
from typing import NamedTuple

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Push, Stop
from fibmirror.pipeline.declaration import ActionField, Table, action_fields

TAG_SHIFT = 30
TAG_PLAIN, TAG_STOP = 0, 3
ID_BITS = 16  # of every pool, so that C reads all ids alike
PORT_SCOPES = 1 << 16  # by the low bits of the ifindex

_VALUES_OF = {tables.PORT_FIELD: PORT_SCOPES, tables.SHAPE_FIELD: len(tables.Shape)}
_FIRST_SCOPED_ROOT = 64


class PackedField(NamedTuple):
    field: ActionField
    shift: int
    mask: int


class Packing(NamedTuple):
    tag: int
    fields: tuple[PackedField, ...]

    def pack(self, action: Action) -> int:
        value = self.tag << TAG_SHIFT
        for field, shift, mask in self.fields:
            number = getattr(action, field.name)
            if number > mask:
                raise ValueError(f"the {field.name} of {action} has over {mask.bit_length()} bits")
            value |= number << shift
        return value or 1

    def unpack(self, value: int) -> list[int]:
        return [field.type(value >> shift & mask) for field, shift, mask in self.fields]


def _layout(kind: type[Action]) -> tuple[PackedField, ...] | None:
    """None if the fields do not fit in a value."""
    fields = action_fields(kind)
    widths = [ID_BITS if each.pool else each.bits for each in fields]
    if sum(widths) > TAG_SHIFT:
        return None
    masks = ((1 << width) - 1 for width in widths)
    return tuple(map(PackedField, fields, accumulate(widths, initial=0), masks))


def has_records(table: Table) -> bool:
    """A Push is no record: it takes the tag's bits as well."""
    return any(kind is not Push and _layout(kind) is None for kind in table.actions)


def packings(declared: list[Table]) -> dict[type[Action], Packing]:
    """Gives each packed action the lowest tag that is free in all its tables."""
    found: dict[type[Action], Packing] = {}
    for kind in dict.fromkeys(kind for table in declared for kind in table.actions):
        if (layout := _layout(kind)) is None:
            continue
        users = [table for table in declared if kind in table.actions]
        taken = {found[other].tag for table in users for other in table.actions if other in found}
        # A plain value whose fields are all 0 would be a miss, and a record's index is plain too.
        if layout or any(map(has_records, users)):
            taken.add(TAG_PLAIN)
        free = [TAG_STOP] if kind is Stop else sorted(set(range(TAG_STOP)) - taken)
        if not free:
            raise ValueError(f"XDP has no tag left for {kind.name()} in {users}; merge two actions")
        found[kind] = Packing(free[0], layout)
    return found


def _roots() -> tuple[dict[Table, int], int]:
    """Every packet reads the tables that have no scope, so their roots share a cache line."""
    roots = {t: n for n, t in enumerate(each for each in tables.TABLES if not each.scope_fields)}
    end = max(len(roots), _FIRST_SCOPED_ROOT)
    for table in tables.TABLES:
        if table.scope_fields:
            scopes = 1
            for field in table.scope_fields:
                scopes *= field.pool.size if field.pool else _VALUES_OF[field]
            roots[table], end = end, end + scopes
    return roots, end


PACKINGS = packings(tables.TABLES)
# A table's root for scope n is at its first root plus n.
FIRST_ROOTS, DIRECTORY_WORDS = _roots()


def fingerprint() -> int:
    """Differs if a program that was built from other declarations would misread the maps."""
    actions = [
        (kind.name(), tag, [(field.name, shift, mask) for field, shift, mask in fields])
        for kind, (tag, fields) in PACKINGS.items()
    ]
    return zlib.crc32(repr((FIRST_ROOTS, DIRECTORY_WORDS, actions)).encode()) >> 1
