"""What an entry relies on, such that a packet which met it alone could go astray."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cache

from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Decapsulate, Group, Routed, Search
from fibmirror.pipeline.tables import REFERENCES, InterfaceKey, Key, Pool, Section, Shape, Table

_BY_ID = {
    "nexthop": (tables.NEXTHOPS, tables.BUCKETS),
    "adjacency": (tables.ADJACENCIES,),
    "tunnel": (tables.TUNNELS, tables.SEGMENT_LISTS),
}
_IPV4_ONLY = tables.RULES[Family.IPV4], tables.REVERSE_PATHS
_MAIN = tables.MAIN_ROUTES.values()
_SCOPES = {t: t.scope.size for t in tables.TABLES if t.scope and t is not tables.LOCAL_SIDS}


@cache
def _ids(kind: type[Action]) -> tuple[tuple[str, int], ...]:
    """The fields that hold ids, each with the first id that is too wide for it."""
    names = (field.name for field in fields(kind))
    return tuple((name, REFERENCES[name].size) for name in names if name in REFERENCES)


def too_wide(action: Action) -> Pool | None:
    """The pool of an id in the action that the pipeline has too few bits for."""
    if isinstance(action, Group):
        return next(filter(None, (too_wide(member) for member, _ in action.members)), None)
    for name, size in _ids(type(action)):  # type: ignore[arg-type]
        if getattr(action, name) >= size:
            return REFERENCES[name]
    return None


def scope_too_wide(section: Section) -> bool:
    return section[0] in _SCOPES and section[1] >= _SCOPES[section[0]]


def needed(section: Section, key: Key, action: Action) -> Iterator[Section]:
    """The sections that must hold what is wanted in them, which may be nothing."""
    if isinstance(action, Group):
        for member, _ in action.members:
            yield from needed(section, key, member)
        return
    for name, _ in _ids(type(action)):  # type: ignore[arg-type]
        for table in _sources(section[0]) if name == "subtree" else _BY_ID.get(name, ()):
            yield table, getattr(action, name)
    if not isinstance(action, Search):
        return
    family = _family(section, key, action)
    yield tables.MAIN_ROUTES[family], action.main_table
    yield tables.OTHER_ROUTES[family], action.other_table
    yield tables.RULES[family], getattr(action, "rule_set", 0)
    if isinstance(action, Routed | Decapsulate):
        yield tables.DESTINATION_SCREEN[family], 0
        yield tables.SOURCE_SCREEN[family], 0
        if family is Family.IPV4:
            yield tables.VRF_SCREEN, action.vrf
    if isinstance(action, Routed) and family is Family.IPV4:
        yield tables.RP_FILTERS, action.interface


def _sources(routes: Table) -> tuple[Table]:
    return (tables.MAIN_SOURCES if routes in _MAIN else tables.OTHER_SOURCES,)


def _family(section: Section, key: Key, action: Search) -> Family:
    """Of the packet that the action has routed."""
    table, scope = section
    if isinstance(key, InterfaceKey):
        ipv4 = key.ether_type == tables.ETHER_TYPES[Family.IPV4]
    elif isinstance(action, Decapsulate):
        ipv4 = scope // Pool.VIEW.size == Shape.IPV4.value
    else:
        ipv4 = table in _IPV4_ONLY
    return Family.IPV4 if ipv4 else Family.IPV6
