"""Finds our tables and actions in a P4Info, and converts entries to P4Runtime messages."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Protocol, TypeVar

from finsy.proto import p4i, p4r

from fibmirror.errors import FibmirrorError, TargetError
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Group, PortVia, Routed
from fibmirror.pipeline.declaration import Key, Layer, Section, Table, action_fields
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.long_routes import LONG_ROUTES, LONGEST_SHORT_ROUTE, SHORT_ROUTES
from fibmirror.targets.p4runtime.matches import Keys, number, padded


@dataclass(frozen=True, slots=True)
class Foreign(Action):
    """What an entry does when that is no action of ours."""

    text: str


class _Described(Protocol):
    @property
    def preamble(self) -> p4i.Preamble: ...


D = TypeVar("D", bound=_Described)


def named(among: Iterable[D], name: str) -> list[D]:
    """Those whose full name is this, or ends in it after a dot."""
    return [each for each in among if f".{each.preamble.name}".endswith(f".{name}")]


def first_named(among: Iterable[D], name: str) -> D | None:
    return next(iter(named(among, name)), None)


def last_word(described: _Described) -> str:
    return described.preamble.name.rpartition(".")[2]


class Schema:
    def __init__(self, p4info: p4i.P4Info) -> None:
        self.p4info = p4info
        self.actions = {action.preamble.id: action for action in p4info.actions}
        known = *tables.TABLES, LONG_ROUTES
        self.tables = {table: found for table in known if (found := self._find(table))}
        self.keys = {table: Keys(table, described) for table, described in self.tables.items()}
        self._offered = {table: self._offers(table) for table in self.tables}
        profiles = {profile.preamble.id: profile for profile in p4info.action_profiles}
        self.selectors = {
            table: profiles[described.implementation_id]
            for table, described in self.tables.items()
            if described.implementation_id in profiles
        }
        self._check_selectors()
        self._check_route_keys()
        # The tables that may read an entry back otherwise than it was written.
        self.lossy = {table for table in self.tables if self._loses(table)} | self.selectors.keys()
        self.action = lru_cache(maxsize=1 << 16)(self._action)
        self.as_read_back = lru_cache(maxsize=1 << 16)(self._as_read_back)

    def _find(self, table: Table) -> p4i.Table | None:
        found = named(self.p4info.tables, table.name)
        if len(found) > 1:
            raise FibmirrorError(f"the pipeline has two tables named {table.name}; rename yours")
        if not found and table.required:
            raise FibmirrorError(
                f"the pipeline has no table {table.name}; build it from fibmirror's p4src"
            )
        return found[0] if found else None

    def _offers(self, table: Table) -> dict[str, p4i.Action]:
        offered = (self.actions[each.id] for each in self.tables[table].action_refs)
        ours = {last_word(each): each for each in offered if last_word(each) in tables.ACTIONS}
        for name, action in ours.items():
            if strange := _params(action) - {field.name for field in fields(tables.ACTIONS[name])}:
                raise FibmirrorError(
                    f"the pipeline's action {action.preamble.name} has a parameter {min(strange)} "
                    "that fibmirror cannot fill; put it in a table of your own"
                )
        return ours

    def _check_selectors(self) -> None:
        for table in self.tables:
            profile = self.selectors.get(table)
            if table.selector and (profile is None or len(profile.table_ids) != 1):
                raise FibmirrorError(
                    f"the pipeline's table {table.name} needs an action selector of its own; "
                    "for Tofino, compile with --p4runtime-force-std-externs"
                )

    def _check_route_keys(self) -> None:
        """A key that is narrower than its address would turn long prefixes into shorter ones."""
        for table, described in self.tables.items():
            halved = table is SHORT_ROUTES and LONG_ROUTES in self.tables
            needed = LONGEST_SHORT_ROUTE if halved else 8 * table.address_bytes
            bits = described.match_fields[-1].bitwidth
            if table.layer is Layer.ROUTE and bits != needed:
                raise FibmirrorError(
                    f"the pipeline's table {table.name} matches {bits} bits of an address, "
                    f"and fibmirror needs {needed}; build it from fibmirror's p4src"
                )

    def _loses(self, table: Table) -> bool:
        """A pipeline may lack a parameter, and may have fewer bits for a Routed's hash seed."""
        return Routed in table.actions or any(
            len(action.params) < len(fields(tables.ACTIONS[name]))
            for name, action in self._offered[table].items()
        )

    @property
    def features(self) -> Feature:
        """Those that a table or an action is annotated with."""
        described: list[_Described] = [*self.p4info.tables, *self.p4info.actions]
        notes = " ".join(note for each in described for note in each.preamble.annotations)
        labels = set(re.findall(r'@feature\(\s*"(\w+)"\s*\)', notes))
        return Feature(sum(feature.value for feature in Feature if feature.label in labels))

    def _action(self, table: Table, action: Action) -> p4r.Action:
        """A parameter that the pipeline lacks is left out."""
        found = self._offered.get(table, {}).get(action.name())
        if found is None:
            raise TargetError(f"the pipeline's table {table.name} has no action {action.name()}")
        message = p4r.Action(action_id=found.preamble.id)
        for param in found.params:
            value = getattr(action, param.name)
            if param.name == "hash_seed":
                value %= 1 << param.bitwidth
            message.params.add(param_id=param.id, value=padded(value, param.bitwidth))
        return message

    def action_of(self, message: p4r.Action) -> Action:
        """The reverse of `action`, with zero for a parameter that the pipeline lacks."""
        found = self.actions.get(message.action_id)
        if found is None:
            return Foreign(f"action {message.action_id}")
        given = {each.param_id: number(each.value) for each in message.params}
        values = {param.name: given.get(param.id, 0) for param in found.params}
        name = last_word(found)
        try:
            kind = tables.ACTIONS[name]
            action = kind(*(f.type(values.get(f.name, 0)) for f in action_fields(kind)))
        except (KeyError, ValueError):
            return Foreign(show_call(name, values))
        return action

    def _as_read_back(self, table: Table, action: Action) -> Action:
        """How an entry that was written with this action reads back."""
        if isinstance(action, PortVia):
            return action
        if not isinstance(action, Group):
            return self.action_of(self.action(table, action))
        weights: Counter[Action] = Counter()
        for member, weight in action.members:
            weights[self.as_read_back(table, member)] += weight
        return Group.of(weights if len(weights) > 1 else dict.fromkeys(weights, 1))

    def set_key(self, entry: p4r.TableEntry, section: Section, key: Key) -> None:
        self.keys[section[0]].write(entry, section[1], key)

    def key_of(self, table: Table, entry: p4r.TableEntry) -> tuple[Section, Key]:
        scope, key = self.keys[table].read(entry)
        return (table, scope), key


def show_call(name: str, values: dict[str, int]) -> str:
    return f"{name}({', '.join(f'{param}={value}' for param, value in values.items())})"


def _params(action: p4i.Action) -> set[str]:
    return {param.name for param in action.params}
