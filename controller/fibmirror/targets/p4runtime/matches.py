"""Converts keys to P4Runtime matches, and back.

Values are written at their field's full width. Every server must accept that form, and the SDE's
accepts no other. A switch may read them back in either form.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

from finsy.proto import p4i, p4r

from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix
from fibmirror.kernel.firewall import FirewallKey
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import InterfaceKey, Key, RuleKey, Table
from fibmirror.pipeline.firewall_tables import FIREWALL
from fibmirror.pipeline.long_routes import SHORT_ROUTES

EXACT, LPM, TERNARY = p4i.MatchField.EXACT, p4i.MatchField.LPM, p4i.MatchField.TERNARY

# A number, a prefix, a value and its mask, or the two ends of a range.
Part = int | bytes | tuple[int, int]


class Stray(NamedTuple):
    """The key of someone else's entry that no key of ours can stand for. It can be deleted."""

    serialised: bytes


def padded(number: int, bits: int) -> bytes:
    """A number that is too wide stays whole, so that the switch refuses it."""
    return number.to_bytes((max(bits, number.bit_length(), 1) + 7) // 8, "big")


def number(value: bytes) -> int:
    return int.from_bytes(value, "big")


class Keys:
    """One table's. Its fields are those of the scope, if it has one, and then those of the key."""

    def __init__(self, table: Table, described: p4i.Table) -> None:
        self._table, self._id = table, described.preamble.id
        self._fields = list(described.match_fields)
        self._is_rules = table in tables.RULES.values()
        self._scope_fields = len(table.scope_fields)
        if len(self._fields) != self._scope_fields + len(table.key_fields):
            raise FibmirrorError(f"the pipeline's table {table.name} has another key than ours")
        last = self._fields[-1]
        self.is_plain_lpm = last.match_type == LPM and self._scope_fields < 2
        self._last_id = last.id
        # The table of short IPv6 routes matches only the start of an address.
        self.address_bytes = last.bitwidth // 8 if table is SHORT_ROUTES else table.address_bytes

    def write(self, entry: p4r.TableEntry, scope: int, key: Key) -> None:
        entry.table_id = self._id
        if isinstance(key, Stray):
            entry.MergeFromString(key.serialised)
            return
        parts: list[Part] = (
            [key[: self.address_bytes] + key[-1:]] if isinstance(key, bytes) else [*key]
        )
        if isinstance(key, RuleKey | FirewallKey):
            entry.priority = key.priority
            parts.pop()
        leading = self._table.split_scope(scope)
        for field, part in zip(self._fields, (*leading, *parts), strict=True):
            add_match(entry, field, part)

    def read(self, entry: p4r.TableEntry) -> tuple[int, Key]:
        """The reverse of `write`."""
        if self.is_plain_lpm:
            return self._read_route(entry)
        pairs = read_matches(self._fields, entry)
        leading, parts = pairs[: self._scope_fields], pairs[self._scope_fields :]
        scope = self._table.join_scope(*(value for value, _ in leading))
        if self._table.address_bytes:
            return scope, _prefix(parts[0], self._table.address_bytes)
        if self._table in FIREWALL.values():
            return scope, FirewallKey._make((*parts, entry.priority))
        if self._is_rules:
            return scope, self._read_rule(parts, entry)
        return scope, InterfaceKey(*(value for value, _ in parts)) if parts else ()

    def _read_route(self, entry: p4r.TableEntry) -> tuple[int, Key]:
        size = self._table.address_bytes
        scope, key = 0, None
        for match in entry.match:
            if match.field_id == self._last_id:
                lpm = match.lpm
                start = lpm.value.rjust(self.address_bytes, b"\0")
                key = start.ljust(size, b"\0") + bytes((lpm.prefix_len,))
            else:
                scope = number(match.exact.value)
        return scope, key or prefix.everything(size)

    def _read_rule(self, parts: Sequence[tuple[int, int]], entry: p4r.TableEntry) -> Key:
        bits = self._fields[1].bitwidth
        source, destination, tos, protocol, from_ports, to_ports = parts
        if any(mask != _mask(bits, mask.bit_count()) for _, mask in (source, destination)):
            bare = p4r.TableEntry(match=entry.match, priority=entry.priority)
            return cast(Key, Stray(bare.SerializeToString()))
        addresses = _prefix(source, bits // 8), _prefix(destination, bits // 8)
        return RuleKey(*addresses, tos, protocol, from_ports, to_ports, entry.priority)


def add_match(entry: p4r.TableEntry, field: p4i.MatchField, part: Part) -> None:
    """A field that matches everything is left out, as P4Runtime requires."""
    kind, bits = field.match_type, field.bitwidth
    if kind == EXACT:
        assert not isinstance(part, tuple)
        value = part if isinstance(part, int) else number(part[:-1])
        entry.match.add(field_id=field.id).exact.value = padded(value, bits)
        return
    if isinstance(part, int):
        part = part, _mask(bits, bits)
    pair = (number(part[:-1]), _mask(bits, part[-1])) if isinstance(part, bytes) else part
    if kind == p4i.MatchField.RANGE:
        if pair != (0, _mask(bits, bits)):
            span = entry.match.add(field_id=field.id).range
            span.low, span.high = (padded(end, bits) for end in pair)
    elif pair[1]:
        match = entry.match.add(field_id=field.id)
        if kind == LPM:
            match.lpm.value, match.lpm.prefix_len = padded(pair[0], bits), pair[1].bit_count()
        elif kind == TERNARY:
            match.ternary.value, match.ternary.mask = (padded(half, bits) for half in pair)
        else:
            match.optional.value = padded(pair[0], bits)


def read_matches(fields: Sequence[p4i.MatchField], entry: p4r.TableEntry) -> list[tuple[int, int]]:
    """For each field a value and a mask, or for a range its two ends."""
    given = {match.field_id: match for match in entry.match}
    return [_read_match(field, given.get(field.id)) for field in fields]


def _read_match(field: p4i.MatchField, match: p4r.FieldMatch | None) -> tuple[int, int]:
    kind, ones = field.match_type, (1 << field.bitwidth) - 1
    if match is None:
        return 0, ones if kind in (EXACT, p4i.MatchField.RANGE) else 0
    if kind == EXACT:
        return number(match.exact.value), ones
    if kind == LPM:
        return number(match.lpm.value), _mask(field.bitwidth, match.lpm.prefix_len)
    if kind == TERNARY:
        return number(match.ternary.value), number(match.ternary.mask)
    if kind == p4i.MatchField.RANGE:
        return number(match.range.low), number(match.range.high)
    return number(match.optional.value), ones


def _mask(bits: int, length: int) -> int:
    return (1 << bits) - (1 << bits - length)


def _prefix(pair: tuple[int, int], size: int) -> prefix.Prefix:
    return pair[0].to_bytes(size, "big") + bytes((pair[1].bit_count(),))
