"""The action selector's members and groups, which the nexthops table points at.

A group is never modified: BMv2 would show traffic every step, an empty group among them. A new one
is made, the entry is repointed, and the old one is deleted once nothing uses it.
"""

from collections import Counter
from itertools import count

from finsy.proto import p4r

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Group
from fibmirror.targets.p4runtime.wire import Schema


class Selector:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._profile = schema.selector.preamble.id
        self._ids: dict[Action, int] = {}
        self._users: Counter[Action] = Counter()
        self._numbers = count(1)

    def point(self, target: p4r.TableAction, group: Group) -> None:
        if len(group.members) == 1:
            target.action_profile_member_id = self._ids[group.members[0][0]]
        else:
            target.action_profile_group_id = self._ids[group]

    def acquire(self, groups: list[Group]) -> list[list[p4r.Update]]:
        """The batches, in order, that create what these groups need and the switch lacks."""
        new = []
        for part in (part for group in groups for part in _parts(group)):
            self._users[part] += 1
            if part not in self._ids:
                self._ids[part] = next(self._numbers)
                new.append(part)
        return self._updates(p4r.Update.INSERT, new)

    def release(self, groups: list[Group]) -> list[list[p4r.Update]]:
        """The batches, in order, that delete what only these groups were using."""
        unused = []
        for part in (part for group in groups for part in _parts(group)):
            self._users[part] -= 1
            if not self._users[part]:
                unused.append(part)
        batches = self._updates(p4r.Update.DELETE, unused)
        for part in unused:
            del self._users[part], self._ids[part]
        return batches[::-1]

    def _updates(
        self, kind: p4r.Update.Type.ValueType, parts: list[Action]
    ) -> list[list[p4r.Update]]:
        members, groups = [], []
        for part in parts:
            update = p4r.Update(type=kind)
            if isinstance(part, Group):
                group = update.entity.action_profile_group
                group.action_profile_id, group.group_id = self._profile, self._ids[part]
                for action, weight in part.members:
                    group.members.add(member_id=self._ids[action], weight=weight)
                groups.append(update)
            else:
                member = update.entity.action_profile_member
                member.action_profile_id, member.member_id = self._profile, self._ids[part]
                member.action.CopyFrom(self._schema.action(tables.NEXTHOPS, part))
                members.append(update)
        return [members, groups]


def _parts(group: Group) -> list[Action]:
    """A single hop needs no group: its entry points at the member."""
    members = [action for action, _ in group.members]
    return [*members, group] if len(members) > 1 else members
