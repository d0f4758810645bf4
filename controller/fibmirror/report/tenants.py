"""Describes the tenants that the kernel has, and whether each is offloaded."""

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
from fibmirror.report.offload import OffloadState, offload_fields


async def describe(snapshot: Snapshot, tenant: InstalledTenant) -> answers.Tenant:
    """It is offloaded if its link, its SID and all its routes are."""
    reasons = await paced(_reasons(OffloadState(snapshot), tenant))
    return {
        "name": tenant.name,
        "table": tenant.table,
        "port": tenant.port or None,
        "vlan": tenant.link.vlan if tenant.link else None,
        "link": tenant.link.name if tenant.link else None,
        "sid": min(tenant.sids, default=None),
        "ipv4_only": tenant.ipv4_only,
        "addresses": sorted(tenant.addresses),
        "routes": [
            {"destination": route.destination, "segments": route.segments, "via": route.via}
            for route in tenant.routes.values()
        ],
        **offload_fields(next(filter(None, reasons), None)),
    }


def _reasons(offload: OffloadState, tenant: InstalledTenant) -> Iterator[Reason | str | None]:
    if not (tenant.link and tenant.sids and tenant.closed.issuperset(DEFAULTS)):
        yield UNFINISHED
        return
    if Behaviour.END_DT4 in tenant.sids.values() and not tenant.ipv4_only:
        yield OPENED
    yield offload.interface(tenant.link.index)
    for table, shown in ((MAIN_TABLE, tenant.sids), (tenant.table, tenant.routes)):
        for destination in map(with_length, shown):
            yield offload.route((Family.of(destination[:-1]), table), destination)
