"""Applies a set of tenants to the calling thread's namespace, wholly or not at all."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from fibmirror.kernel.values import LOOPBACK
from fibmirror.netlink.framing import Netlink
from fibmirror.provision.session import Session, WriteRefused, transaction
from fibmirror.provision.tenants import clashes
from fibmirror.provision.tenants.host import HostSettings
from fibmirror.provision.tenants.reader import InstalledTenant, TenantReader
from fibmirror.provision.tenants.specs import Gateway, Tenant
from fibmirror.provision.tenants.steps import TenantSteps, behaviour

_STEPS_SHOWN = 3


def apply(
    gateway: Gateway, *, remove: Collection[str] = (), prune: bool = False, check: bool = False
) -> list[str]:
    """Returns what changed, or with `check` what would. `prune` removes every other tenant."""
    with transaction() as session:
        reader = TenantReader(session)
        names = {tenant.name for tenant in gateway.tenants}
        leaving = {n for n in reader.tenants if prune or n in names or n in remove}
        clashes.check_links(reader, gateway.tenants, leaving)
        clashes.check_segments(reader, gateway.tenants, leaving)
        tables = clashes.choose_tables(session, reader, gateway.tenants)
        wanted = [t.model_copy(update={"table": tables[t.name]}) for t in gateway.tenants]
        change = _TenantChange(session, reader, wanted, leaving, check)
        change.check_foreign_links()
        host = HostSettings(session, check)
        if check and wanted and not reader.tenants:
            host.check_features()
        if wanted or gateway.tunnel_source:
            host.set_tunnel_source(gateway.tunnel_source)
        if wanted:
            host.check(reader.links[LOOPBACK])
            ours = {link for installed in reader.tenants.values() for link in installed.link_names}
            host.free_rp_filter(x.name for x in reader.links.values() if x.name not in ours)
        if not check:
            before = [spec for name in leaving if (spec := reader.tenants[name].spec())]
            session.undo.append(partial(_restore, session, before, leaving | names))
        change.withdraw()
        session.changes += change.build(host.prepare_vrfs)
        return session.changes


def read(
    only: str | None = None, after: str = "", limit: int | None = None
) -> list[InstalledTenant]:
    """In the order of their names."""
    with Netlink() as channel:
        reader = TenantReader(Session(channel))
        names = sorted(name for name in reader.tenants if name > after and only in (None, name))
        return [reader.read_routes(reader.tenants[name]) for name in names[:limit]]


def _restore(session: Session, before: Sequence[Tenant], touched: set[str]) -> None:
    reader = TenantReader(session)
    change = _TenantChange(session, reader, before, touched & reader.tenants.keys(), dry_run=False)
    change.withdraw()
    change.build(lambda: None)


class _TenantChange:
    """From the tenants named in `leaving`, as they are, to those `wanted`."""

    def __init__(
        self,
        session: Session,
        reader: TenantReader,
        wanted: Sequence[Tenant],
        leaving: set[str],
        dry_run: bool,
    ) -> None:
        self._wanted = {tenant.name: tenant for tenant in wanted}
        self._steps_for = partial(TenantSteps, session, dry_run=dry_run)
        self._kept: dict[str, TenantSteps] = {}
        self._removed: dict[str, TenantSteps] = {}
        for name in sorted(leaving):
            installed = reader.read_routes(reader.tenants[name])
            in_place = name in self._wanted and _can_become(reader, installed, self._wanted[name])
            (self._kept if in_place else self._removed)[name] = self._steps_for(installed)

    def check_foreign_links(self) -> None:
        for name, steps in self._removed.items():
            for link in steps.installed.foreign_links:
                raise WriteRefused(
                    f"{link} is in the VRF of tenant {name}, and would be routed by main without "
                    "it; delete that link first"
                )

    def withdraw(self) -> None:
        """All that one tenant gives up goes before another can take it."""
        for steps in self._removed.values():
            steps.remove()
        claimed = {each for t in self._wanted.values() for each in (t.sid, *t.first_segments)}
        for name, steps in self._kept.items():
            tenant, installed = self._wanted[name], steps.installed
            right = tenant.sid, behaviour(tenant)
            steps.withdraw_sids({sid[0] for sid in installed.sids.items() if sid != right})
            steps.withdraw_throws((installed.throws & claimed) - tenant.first_segments)

    def build(self, after_first_vrf: Callable[[], None]) -> list[str]:
        changes = [f"removed tenant {name}" for name in self._removed if name not in self._wanted]
        for position, (name, tenant) in enumerate(self._wanted.items()):
            steps = self._kept.get(name) or self._steps_for(
                InstalledTenant(name, tenant.table or 0)
            )
            steps.close()
            if position == 0:
                after_first_vrf()
            steps.fill(tenant)
            if name not in self._kept:
                changes.append(f"{'rebuilt' if name in self._removed else 'added'} tenant {name}")
            elif steps.taken:
                changes.append(f"changed tenant {name}: {_summary(steps.taken)}")
        return changes


def _can_become(reader: TenantReader, installed: InstalledTenant, tenant: Tenant) -> bool:
    """Whether it can be changed in place."""
    if tenant.table != installed.table:
        return False
    if installed.link is None:
        return not installed.throws
    has = installed.link.name, installed.link.parent, installed.link.vlan, installed.ipv4_only
    return has == (tenant.link_name, reader.named[tenant.port].index, tenant.vlan, tenant.ipv4_only)


def _summary(steps: list[str]) -> str:
    rest = len(steps) - _STEPS_SHOWN
    return ", ".join(steps[:_STEPS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
