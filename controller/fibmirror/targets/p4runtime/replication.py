"""Writes a user's multicast groups and clone sessions."""

from collections.abc import Mapping
from contextlib import suppress

from finsy.proto import p4r

from fibmirror.errors import TargetError
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.matches import number

GROUP, SESSION = "multicast_group_entry", "clone_session_entry"

ReplicationEntry = p4r.PacketReplicationEngineEntry


async def difference(
    channel: Channel, kind: str, wanted: Mapping[int, ReplicationEntry], *, keep_others: bool
) -> list[p4r.Update]:
    """The updates that give the switch the `wanted` entries of one kind, which are keyed by id."""
    wildcard = p4r.Entity()
    getattr(wildcard.packet_replication_engine_entry, kind).SetInParent()
    found = [entity.packet_replication_engine_entry for entity in await channel.read_all(wildcard)]
    present = {_id(entry): entry for entry in found}
    changes = [
        (p4r.Update.DELETE, entry)
        for key, entry in present.items()
        if not (key in wanted or keep_others)
    ]
    for key, entry in wanted.items():
        if key not in present:
            changes.append((p4r.Update.INSERT, entry))
        elif _effect(present[key]) != _effect(entry):
            changes.append((p4r.Update.MODIFY, entry))
    return [
        p4r.Update(type=verb, entity=p4r.Entity(packet_replication_engine_entry=entry))
        for verb, entry in changes
    ]


async def clear(channel: Channel) -> None:
    """BMv2 keeps them when a pipeline is loaded, but its server then cannot see or delete them."""
    for kind in (SESSION, GROUP):
        # The old pipeline may be anyone's, and must be replaced whatever state it is in.
        with suppress(TargetError):
            await channel.write(await difference(channel, kind, {}, keep_others=False))


def _id(entry: ReplicationEntry) -> int:
    return entry.multicast_group_entry.multicast_group_id or entry.clone_session_entry.session_id


def _effect(entry: ReplicationEntry) -> tuple[set[tuple[int, int]], int]:
    session = entry.clone_session_entry
    replicas = *entry.multicast_group_entry.replicas, *session.replicas
    copies = {(each.egress_port or number(each.port), each.instance) for each in replicas}
    return copies, session.packet_length_bytes
