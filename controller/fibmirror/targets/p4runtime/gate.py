"""Closes a switch from the guard's process, under the election id of the punt process.

The whole switch is closed by a default route in each source screen, which leaves what is addressed
to the router in the control class. One interface is closed by stopping its entries and its
adjacencies, which only the controller can write again.
"""

import base64
import json
from collections.abc import Iterator, Set
from contextlib import contextmanager

import grpc
from finsy.proto import U128, p4i, p4r, p4r_grpc

from fibmirror.errors import TargetError
from fibmirror.kernel import prefix
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Routed, Stop
from fibmirror.pipeline.declaration import Place, Table
from fibmirror.pipeline.reasons import Reason
from fibmirror.targets.p4runtime.endpoint import BATCH, ServerEndpoint
from fibmirror.targets.p4runtime.wire import Schema

CLOSED = Stop(Reason.STALE)
SCREENS: list[Place] = [
    ((table, 0), prefix.everything(family.size)) for family, table in tables.SOURCE_SCREEN.items()
]
BY_INTERFACE = tables.INTERFACES, tables.ADJACENCIES

_SECONDS = 30
_ATTEMPTS = 3


def settings(endpoint: ServerEndpoint, p4info: p4i.P4Info, election_id: int) -> str:
    packed = base64.b64encode(p4info.SerializeToString()).decode()
    return json.dumps([endpoint.to_json(), packed, election_id])


def update(schema: Schema, kind: p4r.Update.Type.ValueType, place: Place) -> p4r.Update:
    message = p4r.Update(type=kind)
    schema.set_key(message.entity.table_entry, *place)
    if kind != p4r.Update.DELETE:
        message.entity.table_entry.action.action.CopyFrom(schema.action(place[0][0], CLOSED))
    return message


class P4Gate:
    def __init__(self, described: str) -> None:
        endpoint, p4info, election_id = json.loads(described)
        self._endpoint = ServerEndpoint(**json.loads(endpoint))
        self.key = "switch"
        self._schema = Schema(p4i.P4Info.FromString(base64.b64decode(p4info)))
        self._election_id = U128.encode(election_id)
        self._channel = self._endpoint.dial()
        self._stub = p4r_grpc.P4RuntimeStub(self._channel)
        self._screened = True  # or may be

    def close(self, interfaces: Set[int]) -> None:
        if 0 in interfaces:
            self._screened = True
            inserts = [update(self._schema, p4r.Update.INSERT, each) for each in SCREENS]
            # An entry that is there already is ours, or a full screen's, which punts as well.
            if not self._write(inserts) and not self._screens().keys() >= set(SCREENS):
                raise TargetError("the switch refused the entries that close it")
            return
        # The controller may delete an entry between the read and the write.
        for _ in range(_ATTEMPTS):
            stops = [
                update(self._schema, p4r.Update.MODIFY, place)
                for table in BY_INTERFACE
                for place, action in self._read(table)
                if isinstance(action, Routed | Forward) and action.interface in interfaces
            ]
            if self._write(stops):
                return
        raise TargetError("the switch refused to close an interface")

    def open(self, but: Set[int]) -> None:
        if 0 in but or not self._screened:
            return
        ours = [place for place, action in self._screens().items() if action == CLOSED]
        if not self._write([update(self._schema, p4r.Update.DELETE, each) for each in ours]):
            raise TargetError("the switch refused to open")
        self._screened = False

    def lease(self, until: float) -> None:
        """A switch has no clock to close by."""

    def release(self) -> None:
        self._channel.close()

    def _screens(self) -> dict[Place, Action]:
        found = (each for (table, _), _ in SCREENS for each in self._read(table))
        return {place: action for place, action in found if place in SCREENS}

    def _read(self, table: Table) -> list[tuple[Place, Action]]:
        schema = self._schema
        request = p4r.ReadRequest(device_id=self._endpoint.device_id)
        request.entities.add().table_entry.table_id = schema.tables[table].preamble.id
        with self._translated():
            replies = list(self._stub.Read(request, timeout=_SECONDS))
        entries = (entity.table_entry for reply in replies for entity in reply.entities)
        return [(schema.key_of(table, x), schema.action_of(x.action.action)) for x in entries]

    def _write(self, updates: list[p4r.Update]) -> bool:
        """False if the switch refused some, which it reports as UNKNOWN."""
        whole = True
        for start in range(0, len(updates), BATCH):
            request = p4r.WriteRequest(
                device_id=self._endpoint.device_id,
                election_id=self._election_id,
                updates=updates[start : start + BATCH],
            )
            with self._translated():
                try:
                    self._stub.Write(request, timeout=_SECONDS)
                except grpc.RpcError as error:
                    if error.code() is not grpc.StatusCode.UNKNOWN:
                        raise
                    whole = False
        return whole

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            cause = error.details() or error.code().name
            raise TargetError(f"the switch at {self._endpoint.address} said: {cause}") from None
