"""Tenants as the kernel holds them, with their fate in the data plane."""

from collections.abc import Iterator

from fibmirror.kernel.srv6 import Behaviour
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.pipeline.reasons import Reason
from fibmirror.provision.fields import with_length
from fibmirror.provision.tenants.reader import InstalledTenant
from fibmirror.provision.tenants.steps import DEFAULTS
from fibmirror.report import answers
from fibmirror.report.meanings import OPENED, UNFINISHED
from fibmirror.report.objects import paced
from fibmirror.report.offload import OffloadState, fate


async def describe(snapshot: Snapshot, held: InstalledTenant) -> answers.Tenant:
    """It is offloaded if its link, its SID and all its routes are."""
    reasons = await paced(_reasons(OffloadState(snapshot), held))
    return {
        "name": held.name,
        "table": held.table,
        "port": held.port or None,
        "vlan": held.link.vlan if held.link else None,
        "link": held.link.name if held.link else None,
        "sid": min(held.sids, default=None),
        "ipv4_only": held.ipv4_only,
        "addresses": sorted(held.addresses),
        "routes": [
            {"destination": route.destination, "segments": route.segments, "via": route.via}
            for route in held.routes.values()
        ],
        **fate(next(filter(None, reasons), None)),
    }


def _reasons(offload: OffloadState, held: InstalledTenant) -> Iterator[Reason | str | None]:
    if not (held.link and held.sids and held.closed.issuperset(DEFAULTS)):
        yield UNFINISHED
        return
    if Behaviour.END_DT4 in held.sids.values() and not held.ipv4_only:
        yield OPENED
    yield offload.interface(held.link.index)
    for table, shown in ((MAIN_TABLE, held.sids), (held.table, held.routes)):
        for destination in map(with_length, shown):
            yield offload.route((Family.of(destination[:-1]), table), destination)
