"""Writes and reads a table that has an action selector, within the selector's limits.

An entry whose members or group find no room punts, and waits here until there is some.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from finsy.proto import p4r

from fibmirror.pipeline.actions import Group, PortVia
from fibmirror.pipeline.declaration import Entries, Place, Table
from fibmirror.targets.p4runtime import readback
from fibmirror.targets.p4runtime.channel import Channel, UpdateRefused
from fibmirror.targets.p4runtime.selector import Selector, without_watch_ports
from fibmirror.targets.p4runtime.wire import Schema

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_UNSUPPORTED = "INVALID_ARGUMENT", "UNIMPLEMENTED"


class SelectorTable:
    def __init__(self, channel: Channel, schema: Schema, table: Table) -> None:
        self._channel, self._schema, self._table = channel, schema, table
        self._selector = self._empty()
        self._known = False
        self._lock = asyncio.Lock()
        self.waiting: dict[Place, Group] = {}
        self._refusal = ""
        self._takes_watch_ports = True  # until it refuses a group that has one
        self._watched: dict[Place, Group] = {}  # as wanted, since they may read back otherwise
        self._retry_at, self._backoff = 0.0, _FIRST_RETRY_SECONDS

    def _empty(self) -> Selector:
        weights = self._channel.endpoint.takes_weights
        return Selector(self._schema, self._table, takes_weights=weights)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """After any failure the selector is read again before it is used."""
        async with self._lock:
            if not self._known:
                self._selector = await self._fetch()
            self._known = False
            yield
            self._known = True

    async def _fetch(self) -> Selector:
        selector = self._empty()
        profile = selector.profile.preamble.id
        for wanted in (
            p4r.Entity(action_profile_member=p4r.ActionProfileMember(action_profile_id=profile)),
            p4r.Entity(action_profile_group=p4r.ActionProfileGroup(action_profile_id=profile)),
            readback.whole(self._schema.tables[self._table].preamble.id),
        ):
            async for some in self._channel.read(wanted):
                for entity in some:
                    selector.learn(entity)
        return selector

    async def read(self) -> Entries:
        """Takes over what the switch holds. An entry that waits reads as what it waits for."""
        async with self._lock:
            self._selector, self._known = await self._fetch(), True
            present = dict(self._selector.present())
            stand_in = self._selector.stand_in
            self.waiting = {p: g for p, g in self.waiting.items() if present.get(p) == stand_in}
            for place, group in self._watched.items():
                found = present.get(place)
                if found and without_watch_ports(found) == without_watch_ports(group):
                    present[place] = group
            entries: Entries = {}
            for (section, key), group in (present | self.waiting).items():
                entries.setdefault(section, {})[key] = group
            return entries

    async def write(self, changes: Mapping[Place, Group | None]) -> None:
        async with self._turn():
            if self._selector.unused and not self._selector.can_fit(changes.values()):
                await self._collect()
            await self._apply(changes)
            if self.waiting and self._selector.unused:
                await self._admit()

    @property
    def has_garbage(self) -> bool:
        due = bool(self.waiting) and time.monotonic() >= self._retry_at
        return self._known and (due or bool(self._selector.unused))

    async def collect_garbage(self) -> None:
        async with self._turn():
            await self._admit()

    def warnings(self) -> list[str]:
        found = []
        if not self._takes_watch_ports:
            found.append(
                "the switch refuses `watch_port`, so --watch-ports does nothing; remove it"
            )
        if self.waiting:
            limit = f"the switch said {self._refusal}" if self._refusal else self._selector.use
            found.append(
                f"{len(self.waiting)} entries of {self._table.name} punt, because its action "
                f"selector is full ({limit}); use fewer hops or smaller weights"
            )
        return found

    async def _admit(self) -> None:
        await self._collect()
        self._refusal = ""
        await self._apply(dict(self.waiting))
        if self._refusal:
            await self._collect()
        longer = min(2 * self._backoff, _LONGEST_RETRY_SECONDS)
        self._backoff = longer if self.waiting else _FIRST_RETRY_SECONDS
        self._retry_at = time.monotonic() + self._backoff

    async def _collect(self) -> None:
        plan = self._selector.collect()
        await self._carry_out(plan.groups, plan.members)

    async def _apply(self, changes: Mapping[Place, Group | None]) -> None:
        if not changes:
            return
        wanted = changes
        if not self._takes_watch_ports:
            changes = {place: each and without_watch_ports(each) for place, each in wanted.items()}
        plan = self._selector.plan(changes, may_grow=True)
        try:
            await self._carry_out(plan.members, plan.groups, plan.entries)
        except UpdateRefused as refusal:
            entity = refusal.update.entity
            if entity.HasField("table_entry"):
                raise
            if refusal.code in _UNSUPPORTED and any(
                each.watch_port for each in entity.action_profile_group.members
            ):
                self._takes_watch_ports, self._selector = False, await self._fetch()
                return await self._apply(wanted)
            # A chip can be full before its P4Info says so. Make do with what it has taken.
            self._refusal = refusal.cause
            self._selector = await self._fetch()
            plan = self._selector.plan(changes, may_grow=False)
            await self._carry_out(plan.members, plan.entries)
        for place, group in wanted.items():
            self.waiting.pop(place, None)
            self._watched.pop(place, None)
            if group and place in plan.left_out:
                self.waiting[place] = group
            elif group and any(isinstance(each, PortVia) for each, _ in group.members):
                self._watched[place] = group

    async def _carry_out(self, *steps: list[p4r.Update]) -> None:
        if self._channel.endpoint.keeps_order:
            steps = ([update for step in steps for update in step],)
        for step in steps:
            await self._channel.write(step)
