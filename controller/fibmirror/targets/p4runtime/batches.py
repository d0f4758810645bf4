"""Serialises changes to the tables that have no selector into write requests.

Routes with one action differ only in their prefix. So one is built as a message, and the others
are its bytes with their own prefix in place, which is several times as fast.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

from finsy.proto import p4r

from fibmirror.kernel import prefix
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section
from fibmirror.targets.p4runtime.endpoint import BATCH
from fibmirror.targets.p4runtime.wire import Schema

_LENGTH_TAG = b"\x10"
_LONGEST_IN_A_BYTE = 127


def batches(schema: Schema, changes: Changes, installed: Entries) -> Iterator[bytes]:
    serialised = (
        update
        for section, entries in changes.items()
        for update in updates(schema, section, entries, installed.get(section, {}))
    )
    while batch := b"".join(islice(serialised, BATCH)):
        yield batch


def updates(
    schema: Schema,
    section: Section,
    entries: Mapping[Key, Action | None],
    present: Mapping[Key, Action],
) -> Iterator[bytes]:
    keys = schema.keys[section[0]]
    plain, size = keys.is_plain_lpm, keys.address_bytes
    templates: dict[tuple[Action | None, bool], tuple[bytes, bytes]] = {}
    for key, action in entries.items():
        kind = action, key in present
        if plain and isinstance(key, bytes) and 0 < key[-1] <= _LONGEST_IN_A_BYTE:
            if (template := templates.get(kind)) is None:
                template = templates[kind] = _template(schema, section, *kind)
            yield b"".join((template[0], key[:size], _LENGTH_TAG, key[-1:], template[1]))
        else:
            yield _update(schema, section, key, *kind)


def _template(
    schema: Schema, section: Section, action: Action | None, present: bool
) -> tuple[bytes, bytes]:
    """What stands before a prefix's address, and after its length."""
    sample = prefix.make(b"\xff" * section[0].address_bytes, 15)
    update = _update(schema, section, sample, action, present)
    address = sample[: schema.keys[section[0]].address_bytes]
    head, _, tail = update.partition(address + _LENGTH_TAG + sample[-1:])
    return head, tail


def _update(
    schema: Schema, section: Section, key: Key, action: Action | None, present: bool
) -> bytes:
    request = p4r.WriteRequest()
    update = request.updates.add(type=update_type(action is not None, present))
    entry = update.entity.table_entry
    schema.set_key(entry, section, key)
    if action is not None:
        entry.action.action.CopyFrom(schema.action(section[0], action))
    return request.SerializeToString()


def update_type(wanted: bool, present: bool) -> p4r.Update.Type.ValueType:
    return p4r.Update.DELETE if not wanted else p4r.Update.MODIFY if present else p4r.Update.INSERT
