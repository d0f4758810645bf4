"""Encodes the ledger's batches as CBOR, and decodes them.

A batch holds only lists, numbers, text and bytes. Tables and actions appear under the names that
they have in the P4 program, so the format does not depend on where a Python class is defined.

    batch   [line, ...]
    line    [table, scope, prefixes, values]  or  [table, scope, [[key, action], ...]]
    key     a prefix's bytes, or the list of its fields
    action  [name, field, ...], or null for a removal
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import cbor2

from fibmirror.kernel.firewall import FirewallKey
from fibmirror.pipeline import actions
from fibmirror.pipeline.actions import Action, Group
from fibmirror.pipeline.declaration import InterfaceKey, Key, RuleKey
from fibmirror.targets.xdp.trie import Packed

# A program whose ledger has another version is not adopted. A new one is filled and replaces it.
VERSION = 2

_ACTIONS = {
    kind.name(): kind
    for kind in vars(actions).values()
    if isinstance(kind, type) and issubclass(kind, Action)
}
_NAMES = {kind: name for name, kind in _ACTIONS.items()}
_KEYS_BY_LENGTH = {len(kind._fields): kind for kind in (InterfaceKey, RuleKey, FirewallKey)}


class Line(NamedTuple):
    table: str
    scope: int
    changes: Packed | dict[Key, Action | None]


Batch = list[Line]


def schema() -> object:
    """What must be equal for two controllers to read a ledger alike."""
    layouts = sorted(
        (name, [each.name for each in fields(kind)]) for name, kind in _ACTIONS.items()
    )
    return VERSION, layouts, InterfaceKey._fields, RuleKey._fields, FirewallKey._fields


def encode(batch: Batch) -> bytes:
    return cbor2.dumps([(table, scope, *_plain(changes)) for table, scope, changes in batch])


def decode(body: bytes) -> Batch:
    """Raises ValueError for anything that `encode` does not write."""
    try:
        return [Line(table, scope, _changes(*rest)) for table, scope, *rest in cbor2.loads(body)]
    except (cbor2.CBORError, LookupError, TypeError) as error:
        raise ValueError(str(error)) from error


def _plain(changes: Packed | dict[Key, Action | None]) -> tuple[object, ...]:
    if isinstance(changes, Packed):
        return changes
    return ([(key, action and _plain_action(action)) for key, action in changes.items()],)


def _plain_action(action: Action) -> list[object]:
    name = _NAMES[type(action)]
    if isinstance(action, Group):
        return [name, *((_plain_action(member), weight) for member, weight in action.members)]
    return [name, *(int(getattr(action, field)) for field in _field_types(name))]


def _changes(first: Any, values: bytes | None = None) -> Packed | dict[Key, Action | None]:
    if values is not None:
        return Packed(first, values)
    return {_key(key): action and _action(*action) for key, action in first}


def _key(plain: bytes | list[Any]) -> Key:
    if isinstance(plain, bytes):
        return plain
    if not plain:
        return ()
    parts: list[Any] = [tuple(each) if isinstance(each, list) else each for each in plain]
    key: Key = _KEYS_BY_LENGTH[len(parts)](*parts)
    return key


def _action(name: str, *values: Any) -> Action:
    if issubclass(kind := _ACTIONS[name], Group):
        return kind(tuple((_action(*member), weight) for member, weight in values))
    if _only_numbers(name) == len(values):
        return kind(*map(int, values))
    typed = zip(_field_types(name).values(), values, strict=True)
    return kind(*(convert(value) for convert, value in typed))


@cache
def _field_types(name: str) -> dict[str, Callable[[int], int]]:
    hints = get_type_hints(_ACTIONS[name])
    return {each.name: hints[each.name] for each in fields(_ACTIONS[name])}


@cache
def _only_numbers(name: str) -> int | None:
    """How many fields an action has, if none is a bool or an enum."""
    types = _field_types(name).values()
    return len(types) if set(types) == {int} else None
