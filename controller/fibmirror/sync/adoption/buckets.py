"""Reads back which member a device has in each bucket of a resilient group.

Busy buckets stay where they are while the kernel's move, and a restart must not move them either.
"""

from fibmirror.kernel.buckets import Buckets
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Forward, Via
from fibmirror.pipeline.declaration import Entries
from fibmirror.translate.nexthops import Path, bucket_spans
from fibmirror.translate.translator import Translator


def recover(
    draft: Translator, installed: Entries, nexthop_ids: dict[int, int]
) -> dict[int, Buckets]:
    """The tables that differ from the draft's. `nexthop_ids` gives the device's for the draft's."""
    found: dict[int, Buckets] = {}
    wanted = draft.graph.entries() if draft.state.own_buckets else {}
    for path, node in draft.graph.instances(Path) if wanted else ():
        group = path.active(node.built).nexthop
        own = draft.state.own_buckets.get(group)
        if own and node.id in nexthop_ids and wanted.get((tables.BUCKETS, node.id)):
            mine = _exits(wanted, node.id, len(own))
            theirs = _exits(installed, nexthop_ids[node.id], len(own))
            members = dict(zip(mine, own, strict=True))
            table = tuple(
                members.get(there, member) if there and there != here else member
                for member, here, there in zip(own, mine, theirs, strict=True)
            )
            if table != own:
                found[group] = table
    return found


def _exits(entries: Entries, nexthop: int, count: int) -> list[tuple[int, int, int] | None]:
    """The port, VLAN and MAC to which each bucket sends."""

    def exit_of(hop: Action | None) -> tuple[int, int, int] | None:
        number = hop.adjacency if isinstance(hop, Via) else 0
        out = entries.get((tables.ADJACENCIES, number), {}).get(())
        return (out.port, out.vlan, out.destination_mac) if isinstance(out, Forward) else None

    section = entries.get((tables.BUCKETS, nexthop), {})
    return [exit_of(section.get(spans[0])) for spans in bucket_spans(count)]
