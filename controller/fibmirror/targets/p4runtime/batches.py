"""Serialises changes to the tables that have no selector into write requests.

Routes with one action differ only in their prefix. So one is built as a message, and the others
are its bytes with their own prefix in place, which is several times as fast.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice

from finsy.proto import p4r

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix_map import get_all
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.declaration import Changes, Entries, Key, Section
from fibmirror.targets.p4runtime.endpoint import BATCH
from fibmirror.targets.p4runtime.wire import Schema

_LONGEST_IN_A_BYTE = 127
_LENGTHS = [bytes((0x10, length)) for length in range(_LONGEST_IN_A_BYTE + 1)]  # with their tag

Template = tuple[bytes, bytes]


def batches(
    schema: Schema, changes: Changes, installed: Entries, size: int = BATCH
) -> Iterator[bytes]:
    serialised = chain.from_iterable(
        updates(schema, section, entries, installed.get(section, {}))
        for section, entries in changes.items()
    )
    while batch := b"".join(islice(serialised, size)):
        yield batch


def updates(
    schema: Schema,
    section: Section,
    entries: Mapping[Key, Action | None],
    present: Mapping[Key, Action],
) -> Iterator[bytes]:
    keys = schema.keys[section[0]]
    plain, size = keys.is_plain_lpm, keys.address_bytes
    # By the action's identity, since its hash takes longer than all the rest.
    by_presence: tuple[dict[int, Template], ...] = {}, {}
    for (key, action), old in zip(entries.items(), get_all(present, list(entries)), strict=True):
        is_present = old is not None
        if plain and isinstance(key, bytes) and 0 < key[-1] <= _LONGEST_IN_A_BYTE:
            templates = by_presence[is_present]
            if (template := templates.get(id(action))) is None:
                template = templates[id(action)] = _template(schema, section, action, is_present)
            yield b"".join((template[0], key[:size], _LENGTHS[key[-1]], template[1]))
        else:
            yield _update(schema, section, key, action, is_present)


@lru_cache(maxsize=4096)
def _template(schema: Schema, section: Section, action: Action | None, present: bool) -> Template:
    """What stands before a prefix's address, and after its length."""
    sample = prefix.make(b"\xff" * section[0].address_bytes, 15)
    update = _update(schema, section, sample, action, present)
    address = sample[: schema.keys[section[0]].address_bytes]
    head, _, tail = update.partition(address + _LENGTHS[sample[-1]])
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
