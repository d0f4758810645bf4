"""Finds the sections that an entry depends on, without which it would forward wrongly."""

from collections.abc import Iterator

from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Decapsulate, Group, Via
from fibmirror.pipeline.declaration import (
    Dependent,
    InterfaceKey,
    Key,
    Pool,
    Section,
    Table,
    WriteStage,
    action_fields,
)
from fibmirror.pipeline.tables import Shape


def too_wide(action: Action) -> Pool | None:
    """The pool of an id in the action that the pipeline has too few bits for."""
    if isinstance(action, Group):
        return next(filter(None, (too_wide(member) for member, _ in action.members)), None)
    for field in action_fields(type(action)):
        if field.pool and getattr(action, field.name) >= field.pool.size:
            return field.pool
    return None


def scope_too_wide(section: Section) -> bool:
    """The id in a scope of two fields is known to fit, or the fields could not be told apart."""
    table, scope = section
    return table.scope is not None and len(table.scope_fields) == 1 and scope >= table.scope.size


def _dependencies(table: Table, kind: type[Action]) -> list[tuple[Table, Dependent]]:
    return [
        (needed, dependent)
        for needed in tables.TABLES
        for dependent in needed.dependents
        if issubclass(kind, dependent.actions)
        and (not isinstance(dependent.only, WriteStage) or dependent.only is table.stage)
    ]


# The tables that an entry may depend on, by its own table and its action.
DEPENDENCIES = {
    (table, kind): _dependencies(table, kind) for table in tables.TABLES for kind in table.actions
}


def needed(section: Section, key: Key, action: Action) -> Iterator[Section]:
    """The sections that must hold what is wanted in them, which may be nothing."""
    if isinstance(action, Group):
        for member, _ in action.members:
            yield from needed(section, key, member)
        return
    kind = Via if isinstance(action, Via) else type(action)
    for table, (_, field, only) in DEPENDENCIES.get((section[0], kind), ()):
        if not isinstance(only, Family) or _family(section, key, action) in (only, None):
            yield table, getattr(action, field) if field else 0


def _family(section: Section, key: Key, action: Action) -> Family | None:
    """The family of the packet that the action routes, or None if it may be either."""
    table, scope = section
    if isinstance(key, InterfaceKey):
        ipv4 = key.ether_type == tables.ETHER_TYPES[Family.IPV4]
    elif isinstance(action, Decapsulate):
        ipv4 = table.split_scope(scope)[1] == Shape.IPV4.value
    else:
        return table.family
    return Family.IPV4 if ipv4 else Family.IPV6
