"""Divides the objects of a P4Info between fibmirror and the user who extended the pipeline."""

from collections.abc import Iterator
from functools import cache

from finsy.proto import p4i

from fibmirror.pipeline.features import Feature
from fibmirror.targets.p4runtime import counters
from fibmirror.targets.p4runtime.program import P4Program
from fibmirror.targets.p4runtime.punt_setup import CPU_PORT_TABLE
from fibmirror.targets.p4runtime.wire import Schema, named

_COUNTERS = counters.VERDICTS, counters.BY_INTERFACE, counters.BY_SID, counters.HITS
_PUNT_COUNTERS = counters.PORT_PUNTS, counters.POLICED
_TRAFFIC_COUNTERS = *counters.GROWTH, *counters.GROWTH.values(), *counters.COPIES_DUE
_METERS = "punts", *counters.COPY_METERS
_ONLY_ON_TOFINO = CPU_PORT_TABLE, "Hashes.hashed_fields"
_EXTERN = "$PORT_METADATA"
# COPY_SESSION in the targets' P4: the highest that BMv2 and Tofino 2 have, as users start from 1.
_BMV2_SESSION, _TOFINO_SESSION = 32767, 255


def reserved(schema: Schema) -> dict[int, str]:
    """The names of fibmirror's own objects, by id. A direct resource goes with its table."""
    return {each.id: each.name for each in _reserved(schema)}


def copy_session(schema: Schema) -> int | None:
    """The clone session that carries the copies of frames, if the pipeline can make any."""
    if Feature.TRAFFIC not in schema.features:
        return None
    return _BMV2_SESSION if schema.p4info.pkg_info.arch == "v1model" else _TOFINO_SESSION


@cache
def _stage_tables() -> list[str]:
    """Includes those that the mirror does not fill. The first word of a name differs by target."""
    packaged = P4Program.load().p4info.tables
    return [*_ONLY_ON_TOFINO, *(table.preamble.name.partition(".")[2] for table in packaged)]


def _reserved(schema: Schema) -> Iterator[p4i.Preamble]:
    p4info = schema.p4info
    yield from (table.preamble for table in schema.tables.values())
    for name in _stage_tables():
        yield from (table.preamble for table in named(p4info.tables, name))
    for selector in schema.selectors.values():
        yield selector.preamble
        # Tofino's compiler lists the profile behind a selector as well.
        members = named(p4info.action_profiles, f"{selector.preamble.name}_members")
        yield from (profile.preamble for profile in members)
    for name in (*_COUNTERS, counters.BY_STATION, *_PUNT_COUNTERS, *_TRAFFIC_COUNTERS):
        yield from (counter.preamble for counter in named(p4info.counters, name))
    for name in _METERS:
        yield from (meter.preamble for meter in named(p4info.meters, name))
    for extern in p4info.externs:
        yield from (instance.preamble for instance in named(extern.instances, _EXTERN))
