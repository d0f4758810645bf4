"""Parses the `--entries` file, which is in the runtime JSON of the p4lang tutorials."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from finsy.proto import p4i, p4r

from fibmirror.config import documents
from fibmirror.errors import FibmirrorError, unknown
from fibmirror.targets.p4runtime import literals, matches
from fibmirror.targets.p4runtime.punt_setup import CPU_PORT_TABLE
from fibmirror.targets.p4runtime.wire import Schema, first_named

T = TypeVar("T")
Identity = tuple[int, tuple[tuple[int, int], ...]]

# The tutorials name the program in the file too. Here --pipeline does.
_TOP_KEYS = "table_entries", "target", "p4info", "bmv2_json"
_UNSUPPORTED = "multicast_group_entries", "clone_session_entries"
_KEYS = "table", "match", "priority", "default_action", "action_name", "action_params"


@dataclass
class TableEntries:
    table: p4i.Table
    entries: dict[Identity, p4r.TableEntry] = field(default_factory=dict)
    default: p4r.TableEntry | None = None


def identity(table: p4i.Table, entry: p4r.TableEntry) -> Identity:
    return entry.priority, tuple(matches.read_matches(table.match_fields, entry))


def read(path: Path, schema: Schema) -> list[TableEntries]:
    text, where = documents.read_text(path), str(path)
    found: dict[int, TableEntries] = {}
    try:
        for position, given in enumerate(_listed(text), 1):
            where = f"{path}, entry {position}"
            given = _object(given, "an entry", _KEYS)
            table = _table(schema, given.get("table"))
            _add(found.setdefault(table.preamble.id, TableEntries(table)), schema, given)
    except json.JSONDecodeError as error:
        cause = documents.explain_json(error)
        raise FibmirrorError(f"{path}, line {error.lineno}: not JSON: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise FibmirrorError(f"{where}: {error}") from None
    return list(found.values())


def _listed(text: str) -> list[Any]:
    document = json.loads(text, object_pairs_hook=_without_repeats)
    document = _object(document, "the file", (*_TOP_KEYS, *_UNSUPPORTED))
    for key in _UNSUPPORTED:
        if document.get(key):
            raise ValueError(f"{key} are not supported; remove them")
    if not isinstance(entries := document.get("table_entries"), list):
        raise ValueError('"table_entries" must be there, and be a list')
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} stands twice in one object; keep one")
        found[key] = value
    return found


def _object(given: Any, what: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{what} must be an object, in {{ }}")
    for key in given if keys else ():
        if keys and key not in keys:
            raise ValueError(unknown(f"key of {what}", key, keys))
    return given


def _choose(kind: str, name: Any, among: Mapping[str, T]) -> T:
    """By its full name, or by an end of it that no other has."""
    if not isinstance(name, str):
        raise ValueError(f"the {kind} must be named, in quotes")
    found = [name] if name in among else [full for full in among if full.endswith(f".{name}")]
    if len(found) > 1:
        raise ValueError(f"{name!r} may be {found[0]} or {found[1]}; write the full name")
    if not among:
        raise ValueError(f"there is no {kind}, so remove {name!r}")
    if not found:
        ends = [full.split(".", max(full.count(".") - name.count("."), 0))[-1] for full in among]
        raise ValueError(unknown(kind, name, list(dict.fromkeys(ends))))
    return among[found[0]]


def _by_names(kind: str, given: Any, among: Iterable[Any]) -> dict[int, Any]:
    """An object's values by the ids of the fields or parameters that its keys name."""
    ids = {each.name: each.id for each in among}
    given = _object({} if given is None else given, f"the {kind}s")
    values = {_choose(kind, name, ids): value for name, value in given.items()}
    if len(values) < len(given):
        raise ValueError(f"one {kind} is given twice, under two names")
    return values


def _table(schema: Schema, name: Any) -> p4i.Table:
    every = schema.p4info.tables
    table = _choose("table", name, {each.preamble.name: each for each in every})
    if table in schema.tables.values() or table == first_named(every, CPU_PORT_TABLE):
        raise ValueError(
            f"fibmirror fills {name} from the kernel; use `ip`, or a table of your own"
        )
    if table.implementation_id:
        raise ValueError(f"{name} has an action profile, which this file cannot fill")
    return table


def _add(contents: TableEntries, schema: Schema, given: dict[str, Any]) -> None:
    table = contents.table
    name, entry = table.preamble.name, p4r.TableEntry(table_id=table.preamble.id)
    if not isinstance(is_default := given.get("default_action", False), bool):
        raise ValueError('"default_action" must be true or false')
    _set_action(entry.action.action, schema, table, given, is_default=is_default)
    if is_default:
        if table.const_default_action_id:
            raise ValueError(f"the default action of {name} is const")
        if contents.default or given.get("match") or given.get("priority"):
            raise ValueError(f"{name} has one default action, with no match and no priority")
        entry.is_default_action, contents.default = True, entry
        return
    if table.is_const_table or not table.match_fields:
        raise ValueError(f"{name} takes no entries, since it has const entries or no key")
    _set_match(entry, table, given)
    if contents.entries.setdefault(identity(table, entry), entry) is not entry:
        raise ValueError("an earlier entry has the same match and priority")
    if len(contents.entries) > table.size:
        raise ValueError(f"{name} holds only {table.size} entries; raise its size")


def _set_match(entry: p4r.TableEntry, table: p4i.Table, given: dict[str, Any]) -> None:
    values = _by_names("match field", given.get("match"), table.match_fields)
    for each in table.match_fields:
        if each.id in values:
            matches.add_match(entry, each, literals.match(each, values[each.id]))
        elif each.match_type == matches.EXACT:
            raise ValueError(f"{each.name} is matched exactly, so it needs a value")
    ranked = any(each.match_type not in (matches.EXACT, matches.LPM) for each in table.match_fields)
    priority = given.get("priority")
    entry.priority = 0 if priority is None else literals.value("priority", 31, priority)
    if ranked and not entry.priority:
        raise ValueError('this table needs a "priority" of 1 or more; the highest wins')
    if entry.priority and not ranked:
        raise ValueError('a table of exact and lpm fields takes no "priority"')


def _set_action(
    message: p4r.Action, schema: Schema, table: p4i.Table, given: dict[str, Any], is_default: bool
) -> None:
    refs = {schema.actions[ref.id].preamble.name: ref for ref in table.action_refs}
    ref = _choose("table's action", given.get("action_name"), refs)
    action = schema.actions[ref.id]
    if ref.scope == (ref.TABLE_ONLY if is_default else ref.DEFAULT_ONLY):
        verb = "cannot" if is_default else "can only"
        raise ValueError(f"{action.preamble.name} {verb} be this table's default action")
    message.action_id = ref.id
    values = _by_names("parameter", given.get("action_params"), action.params)
    for param in action.params:
        if param.id not in values:
            raise ValueError(f"{action.preamble.name} needs the parameter {param.name}")
        value = literals.value(param.name, param.bitwidth, values[param.id])
        message.params.add(param_id=param.id, value=matches.padded(value, param.bitwidth))
