"""Finds the changes to compressed tables that give no address another action.

One changed route can reshape the entries of its neighbours. If all those entries were made to punt
on their way, the packets of unchanged routes would be punted too. But a *neutral* entry, which has
the action that its prefix would inherit, can be added before the other changes or deleted after
them. The others then concern only addresses whose action does change.
"""

from collections.abc import Container, Mapping
from typing import cast

from fibmirror.kernel.prefix import Prefix
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Key, Section, Table
from fibmirror.process.pacing import Steps
from fibmirror.sync.ordering.device_state import DeviceState

Neutral = dict[Section, set[Key]]


def find_neutral(state: DeviceState, among: Container[Table], found: Neutral) -> Steps[None]:
    """Fills `found` with the keys of pending changes that are neutral, in short steps."""
    for section, pending in state.pending.items():
        installed = state.installed.get(section, {})
        for key, new in pending.items() if section[0] in among and installed else ():
            if new is None:
                is_neutral = installed[key] == _inherited(cast(Prefix, key), installed, pending)
            else:
                is_neutral = key not in installed and new == _inherited(
                    cast(Prefix, key), installed, {}
                )
            if is_neutral:
                found.setdefault(section, set()).add(key)
            yield


def _inherited(
    key: Prefix, installed: Mapping[Key, Action], pending: Mapping[Key, Action | None]
) -> Action | None:
    size, number = len(key), int.from_bytes(key, "big")
    for length in range(key[-1] - 1, -1, -1):
        spare = 8 * size - length
        outer = (number >> spare << spare | length).to_bytes(size, "big")
        if action := pending[outer] if outer in pending else installed.get(outer):
            return action
    return None


def split_neutral(changes: Changes, neutral: Neutral) -> tuple[Changes, Changes, Changes]:
    """The neutral additions, the changes that are not neutral, and the neutral deletions."""
    added: Changes = {}
    deleted: Changes = {}
    rest = dict(changes)
    for section in neutral.keys() & changes.keys():
        rest[section] = others = dict(changes[section])
        for key in neutral[section] & others.keys():
            new = others.pop(key)
            (added if new else deleted).setdefault(section, {})[key] = new
    return added, rest, deleted
