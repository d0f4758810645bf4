"""Derives the shortcuts of layout.h from the entries that they stand for.

One is withdrawn before any of those is written, so a packet that takes it meets what they said.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Encapsulate, Group, Push, Segments, Stop
from fibmirror.pipeline.declaration import Entries, Section, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.xdp import encoding, structs
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.records import Records
from fibmirror.targets.xdp.structs import Chain

_OF_NEXTHOPS = {tables.NEXTHOPS, tables.POLICIES}
_OF_TUNNELS = {tables.TUNNELS, tables.SEGMENT_LISTS, tables.TUNNEL_WATCHES}
_FIRST_ROOT = encoding.root((tables.NEXTHOPS, 0))
_INTO_A_TUNNEL = Stop(Reason.ENCAPSULATION)
# Models may take only one in so many of the records from the entries themselves.
_RECORDS_FOR_A_MODEL = 64


class _Shortcut(NamedTuple):
    word: int
    model: Chain


class Shortcuts:
    def __init__(self, control: Any, entries: Entries, records: Records) -> None:
        self._control, self._entries, self._records = control, entries, records
        self._words = control.shortcuts
        self._models: Counter[Chain] = Counter()
        self._made: dict[int, _Shortcut] = {}
        # The nexthops whose only way is one tunnel, whether or not they have a shortcut.
        self._tunnels: dict[int, int] = {}
        self._users: defaultdict[int, set[int]] = defaultdict(set)
        self._due: set[int] = set()

    def forget(self) -> None:
        """Begins an adoption, which frees the models of an earlier controller."""
        ffi.buffer(self._words)[:] = bytes(ffi.sizeof(self._words))

    def withdraw(self, section: Section) -> None:
        """For a section that is about to be written."""
        table, scope = section
        if table in _OF_TUNNELS:
            for nexthop in list(self._users.get(scope, ())):
                self._withdraw(nexthop)
        elif table in _OF_NEXTHOPS:
            self._withdraw(scope)

    def _withdraw(self, nexthop: int) -> None:
        self._words[nexthop] = 0
        self._due.add(nexthop)
        if made := self._made.pop(nexthop, None):
            self._records.release(made.model)
            self._models[made.model] -= 1
            if not self._models[made.model]:
                del self._models[made.model]
        if (tunnel := self._tunnels.pop(nexthop, None)) is not None:
            self._users[tunnel].remove(nexthop)
            if not self._users[tunnel]:
                del self._users[tunnel]

    def restore(self) -> None:
        """For when the writes are done."""
        while self._due:
            nexthop = self._due.pop()
            for key, policy in self._entries.get((tables.POLICIES, nexthop), {}).items():
                if isinstance(push := _alone(policy), Push) and push.nexthop:
                    self._tunnels[nexthop] = push.tunnel
                    self._users[push.tunnel].add(nexthop)
                    self._make(nexthop, tables.id_in(key), push)
                    break
        self._control.has_shortcuts = bool(self._made)

    def _make(self, nexthop: int, view: int, push: Push) -> None:
        tunnel = self._only(tables.TUNNELS, push.tunnel)
        if (
            not isinstance(tunnel, Encapsulate)
            or not self._has_one_segment(push.tunnel, tunnel)
            or _alone(self._only(tables.NEXTHOPS, nexthop)) != _INTO_A_TUNNEL
            or self._only(tables.TUNNEL_WATCHES, push.tunnel)
        ):
            return
        model, word = structs.model(tunnel, push.nexthop)
        fits = (
            model in self._models or len(self._models) < self._records.size // _RECORDS_FOR_A_MODEL
        )
        if fits and (index := self._records.acquire(model)):
            self._models[model] += 1
            word = word << lib.SHORTCUT_WORD_SHIFT | view << lib.SHORTCUT_VIEW_SHIFT | index
            self._made[nexthop] = _Shortcut(word, model)
            lib.publish_word(self._words + nexthop, word)

    def _has_one_segment(self, number: int, tunnel: Encapsulate) -> bool:
        listed = self._only(tables.SEGMENT_LISTS, number)
        in_srh = isinstance(listed, Segments) and listed.s0 == tunnel.destination
        return not tunnel.count or (tunnel.count == 1 and in_srh)

    def _only(self, table: Table, scope: int) -> Action | None:
        return next(iter(self._entries.get((table, scope), {}).values()), None)

    def is_intact(self, root: int) -> bool:
        """Whether the shortcut of the nexthop that has this root, if any, is as it was written."""
        if (nexthop := root - _FIRST_ROOT) not in range(len(self._words)):
            return True
        if not (made := self._made.get(nexthop)):
            return not self._words[nexthop]
        return self._words[nexthop] == made.word and self._records.is_intact(made.model)

    def repair(self, root: int) -> None:
        if made := self._made.get(nexthop := root - _FIRST_ROOT):
            self._records.write(made.model)
        if nexthop in range(len(self._words)):
            lib.publish_word(self._words + nexthop, made.word if made else 0)


def _alone(action: Action | None) -> Action | None:
    """The member of a group that has no other."""
    return (
        action.members[0][0] if isinstance(action, Group) and len(action.members) == 1 else action
    )
