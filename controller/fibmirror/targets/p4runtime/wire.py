"""Table entries as P4Runtime messages, with the ids and widths that a P4Info gives them.

Values are written in their shortest form, which is how a switch reads them back. So an entry that
was read can be compared with one that is wanted, byte for byte.
"""

from functools import lru_cache

from finsy.proto import p4i, p4r

from fibmirror import prefix
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.tables import InterfaceKey, Key, RuleKey, Section, Table

_EXACT, _LPM, _TERNARY = p4i.MatchField.EXACT, p4i.MatchField.LPM, p4i.MatchField.TERNARY


def shortest(number: int) -> bytes:
    return number.to_bytes((number.bit_length() + 7) // 8 or 1, "big")


def _number(value: bytes) -> int:
    return int.from_bytes(value, "big")


class Schema:
    def __init__(self, p4info: p4i.P4Info) -> None:
        self.p4info = p4info
        self._actions = {action.preamble.id: action for action in p4info.actions}
        self.tables = {table: found for table in tables.TABLES if (found := self._find(table))}
        self.selector = p4info.action_profiles[0]
        self.verdicts = next(c for c in p4info.counters if c.preamble.alias == "verdicts")
        self.action = lru_cache(maxsize=1 << 16)(self._action)

    def _find(self, table: Table) -> p4i.Table | None:
        for each in self.p4info.tables:
            if each.preamble.name.endswith(f".{table.name}"):
                return each
        return None

    def _action(self, table: Table, action: Action) -> p4r.Action:
        offered = (self._actions[each.id] for each in self.tables[table].action_refs)
        found = next(each for each in offered if each.preamble.name.endswith(f".{action.name()}"))
        message = p4r.Action(action_id=found.preamble.id)
        for param in found.params:
            message.params.add(param_id=param.id, value=shortest(getattr(action, param.name)))
        return message

    def show_action(self, message: p4r.Action) -> str:
        found = self._actions[message.action_id]
        names = {param.id: param.name for param in found.params}
        params = sorted((each.param_id, _number(each.value)) for each in message.params)
        shown = ", ".join(f"{names[number]}={value}" for number, value in params)
        return f"{found.preamble.name.rpartition('.')[2]}({shown})"

    def set_key(self, entry: p4r.TableEntry, section: Section, key: Key) -> None:
        table, scope = section
        described = self.tables[table]
        entry.table_id = described.preamble.id
        parts: list[int | bytes | tuple[int, int]] = [key] if isinstance(key, bytes) else [*key]
        if isinstance(key, RuleKey):
            entry.priority = key.priority
            parts.pop()
        if len(described.match_fields) > len(parts):
            parts.insert(0, scope)
        for field, part in zip(described.match_fields, parts, strict=True):
            _add_match(entry, field, part)

    def key_of(self, table: Table, entry: p4r.TableEntry) -> tuple[Section, Key]:
        """The reverse of `set_key`."""
        given = {match.field_id: match for match in entry.match}
        parts = [_read_match(f, given.get(f.id)) for f in self.tables[table].match_fields]
        scope = parts.pop(0)[0] if table.scope or table is tables.INTERFACES else 0
        key: Key = ()
        if table.address_bytes:
            key = _prefix(parts[0], table.address_bytes)
        elif table is tables.INTERFACES:
            key = InterfaceKey(*(value for value, _ in parts))
        elif parts:
            size = self.tables[table].match_fields[1].bitwidth // 8
            source, destination, tos, protocol, from_ports, to_ports = parts
            addresses = _prefix(source, size), _prefix(destination, size)
            key = RuleKey(*addresses, tos, protocol, from_ports, to_ports, entry.priority)
        return (table, scope), key


def _add_match(
    entry: p4r.TableEntry, field: p4i.MatchField, part: int | bytes | tuple[int, int]
) -> None:
    """A field that matches everything is left out, as P4Runtime requires."""
    kind, ones = field.match_type, (1 << field.bitwidth) - 1
    if kind == _EXACT:
        assert not isinstance(part, tuple)
        value = part if isinstance(part, int) else _number(part[:-1])
        entry.match.add(field_id=field.id).exact.value = shortest(value)
    elif kind == _LPM:
        assert isinstance(part, bytes)
        if part[-1]:
            lpm = entry.match.add(field_id=field.id).lpm
            lpm.value, lpm.prefix_len = part[:-2].lstrip(b"\0") + part[-2:-1], part[-1]
    else:
        assert not isinstance(part, int)
        pair = (_number(part[:-1]), ones ^ ones >> part[-1]) if isinstance(part, bytes) else part
        if kind == _TERNARY and pair[1]:
            ternary = entry.match.add(field_id=field.id).ternary
            ternary.value, ternary.mask = map(shortest, pair)
        elif kind != _TERNARY and pair != (0, ones):
            span = entry.match.add(field_id=field.id).range
            span.low, span.high = map(shortest, pair)


def _read_match(field: p4i.MatchField, match: p4r.FieldMatch | None) -> tuple[int, int]:
    """A value and a mask, or for a range its two ends."""
    kind, ones = field.match_type, (1 << field.bitwidth) - 1
    if match is None:
        return 0, 0 if kind in (_LPM, _TERNARY) else ones
    if kind == _EXACT:
        return _number(match.exact.value), ones
    if kind == _LPM:
        return _number(match.lpm.value), ones ^ ones >> match.lpm.prefix_len
    if kind == _TERNARY:
        return _number(match.ternary.value), _number(match.ternary.mask)
    return _number(match.range.low), _number(match.range.high)


def _prefix(pair: tuple[int, int], size: int) -> prefix.Prefix:
    return pair[0].to_bytes(size, "big") + bytes((pair[1].bit_count(),))
