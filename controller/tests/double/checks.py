"""Checks a match and an action against a P4Info, as the P4Runtime specification asks."""

from collections.abc import Iterator, Mapping

from finsy.proto import p4i, p4r
from grpc import StatusCode

Key = tuple[int, tuple[tuple[str, tuple[int, ...]], ...]]  # the priority, and values by field
Call = tuple[str, dict[str, int]]

_RANKED = p4i.MatchField.TERNARY, p4i.MatchField.RANGE, p4i.MatchField.OPTIONAL


class StatusError(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def require(holds: object, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
    if not holds:
        raise StatusError(code, message)


def _number(holder: object, attribute: str, bits: int) -> int:
    raw: bytes = getattr(holder, attribute)
    require(raw, "an empty byte string")
    value = int.from_bytes(raw, "big")
    require(value < 1 << bits, f"{value} has more than {bits} bits", StatusCode.OUT_OF_RANGE)
    return value


def full_width(raw: bytes, bits: int) -> None:
    """As `check_proto_bytestring` in proto/frontend/src/common.cpp of PI 4546038, the SDE's."""
    require(len(raw) == (bits + 7) // 8, "a byte string that is not as wide as its field")


def byte_strings(
    table: p4i.Table, actions: Mapping[int, p4i.Action], entry: p4r.TableEntry, action: p4r.Action
) -> Iterator[tuple[object, str, int]]:
    """The message, the attribute and the width in bits of each value in a key and an action."""
    widths = {field.id: field.bitwidth for field in table.match_fields}
    for match in entry.match:
        holder = getattr(match, str(match.WhichOneof("field_match_type")))
        for attribute in ("value", "mask", "low", "high"):
            if hasattr(holder, attribute):
                yield holder, attribute, widths.get(match.field_id, 0)
    widths = {
        param.id: param.bitwidth for param in actions.get(action.action_id, p4i.Action()).params
    }
    for param in action.params:
        yield param, "value", widths.get(param.param_id, 0)


def key(table: p4i.Table, entry: p4r.TableEntry) -> Key:
    given = {match.field_id: match for match in entry.match}
    require(len(given) == len(entry.match), "a field is matched twice")
    require(given.keys() <= {field.id for field in table.match_fields}, "an unknown field")
    ranked = any(field.match_type in _RANKED for field in table.match_fields)
    require(bool(entry.priority) == ranked, "a priority where none belongs, or none where one does")
    require(entry.priority < 1 << 24, "a priority beyond Tofino's")
    values = []
    for field in table.match_fields:
        if field.id in given:
            values.append((field.name, _match(field, given[field.id])))
        else:
            require(field.match_type != field.EXACT, f"{field.name} is missing")
    return entry.priority, tuple(values)


def _match(field: p4i.MatchField, match: p4r.FieldMatch) -> tuple[int, ...]:
    kind, bits = field.MatchType.Name(field.match_type).lower(), field.bitwidth
    require(match.WhichOneof("field_match_type") == kind, f"{field.name} is not {kind}")
    if kind == "range":
        low, high = (_number(match.range, end, bits) for end in ("low", "high"))
        require(low <= high and high - low + 1 < 1 << bits, "an empty or a whole range")
        return low, high
    value = _number(getattr(match, kind), "value", bits)
    if kind == "lpm":
        length = match.lpm.prefix_len
        require(0 < length <= bits and value % (1 << bits - length) == 0, "a bad prefix")
        return value, length
    if kind == "ternary":
        mask = _number(match.ternary, "mask", bits)
        require(mask and not value & ~mask, "a bad mask")
        return value, mask
    return (value,)


def call(
    actions: Mapping[int, p4i.Action],
    table: p4i.Table,
    action: p4r.Action,
    *,
    default: bool = False,
) -> Call:
    barred = p4i.ActionRef.TABLE_ONLY if default else p4i.ActionRef.DEFAULT_ONLY
    allowed = {ref.id for ref in table.action_refs if ref.scope != barred}
    require(action.action_id in allowed, "an action that the table does not have")
    described = actions[action.action_id]
    given = {param.param_id: param for param in action.params}
    ids = sorted(param.param_id for param in action.params)
    require(ids == sorted(param.id for param in described.params), "the wrong parameters")
    values = {p.name: _number(given[p.id], "value", p.bitwidth) for p in described.params}
    return described.preamble.name.rpartition(".")[2], values
