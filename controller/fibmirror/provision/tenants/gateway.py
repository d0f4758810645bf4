"""Bringing the calling thread's namespace to a set of tenants, wholly or not at all."""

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
        survey = TenantReader(session)
        names = {tenant.name for tenant in gateway.tenants}
        leaving = {n for n in survey.tenants if prune or n in names or n in remove}
        clashes.check_links(survey, gateway.tenants, leaving)
        clashes.check_segments(survey, gateway.tenants, leaving)
        tables = clashes.choose_tables(session, survey, gateway.tenants)
        wanted = [t.model_copy(update={"table": tables[t.name]}) for t in gateway.tenants]
        change = _TenantChange(session, survey, wanted, leaving, check)
        change.check_strangers()
        host = HostSettings(session, check)
        if check and wanted and not survey.tenants:
            host.check_features()
        if wanted or gateway.tunnel_source:
            host.set_tunnel_source(gateway.tunnel_source)
        if wanted:
            host.check(survey.links[LOOPBACK])
            ours = {link for held in survey.tenants.values() for link in held.link_names}
            host.free_rp_filter(x.name for x in survey.links.values() if x.name not in ours)
        if not check:
            before = [spec for name in leaving if (spec := survey.tenants[name].spec())]
            session.undo.append(partial(_restore, session, before, leaving | names))
        change.clear_the_way()
        session.changes += change.build(host.prepare_vrfs)
        return session.changes


def read(
    only: str | None = None, after: str = "", limit: int | None = None
) -> list[InstalledTenant]:
    """In the order of their names."""
    with Netlink() as channel:
        survey = TenantReader(Session(channel))
        names = sorted(name for name in survey.tenants if name > after and only in (None, name))
        return [survey.read_routes(survey.tenants[name]) for name in names[:limit]]


def _restore(session: Session, before: Sequence[Tenant], touched: set[str]) -> None:
    survey = TenantReader(session)
    change = _TenantChange(session, survey, before, touched & survey.tenants.keys(), pretend=False)
    change.clear_the_way()
    change.build(lambda: None)


class _TenantChange:
    """From the tenants named in `leaving`, as they are, to those `wanted`."""

    def __init__(
        self,
        session: Session,
        survey: TenantReader,
        wanted: Sequence[Tenant],
        leaving: set[str],
        pretend: bool,
    ) -> None:
        self._wanted = {tenant.name: tenant for tenant in wanted}
        self._recipe = partial(TenantSteps, session, pretend=pretend)
        self._kept: dict[str, TenantSteps] = {}
        self._doomed: dict[str, TenantSteps] = {}
        for name in sorted(leaving):
            held = survey.read_routes(survey.tenants[name])
            in_place = name in self._wanted and _can_become(survey, held, self._wanted[name])
            (self._kept if in_place else self._doomed)[name] = self._recipe(held)

    def check_strangers(self) -> None:
        for name, recipe in self._doomed.items():
            for link in recipe.held.strangers:
                raise WriteRefused(
                    f"{link} is in the VRF of tenant {name}, and would be routed by main without "
                    "it; delete that link first"
                )

    def clear_the_way(self) -> None:
        """All that one tenant gives up goes before another can take it."""
        for recipe in self._doomed.values():
            recipe.remove()
        claimed = {each for t in self._wanted.values() for each in (t.sid, *t.first_segments)}
        for name, recipe in self._kept.items():
            tenant, held = self._wanted[name], recipe.held
            right = tenant.sid, behaviour(tenant)
            recipe.withdraw_sids({sid[0] for sid in held.sids.items() if sid != right})
            recipe.withdraw_throws((held.throws & claimed) - tenant.first_segments)

    def build(self, after_first_vrf: Callable[[], None]) -> list[str]:
        changes = [f"removed tenant {name}" for name in self._doomed if name not in self._wanted]
        for position, (name, tenant) in enumerate(self._wanted.items()):
            recipe = self._kept.get(name) or self._recipe(InstalledTenant(name, tenant.table or 0))
            recipe.close()
            if position == 0:
                after_first_vrf()
            recipe.fill(tenant)
            if name not in self._kept:
                changes.append(f"{'rebuilt' if name in self._doomed else 'added'} tenant {name}")
            elif recipe.steps:
                changes.append(f"changed tenant {name}: {_summary(recipe.steps)}")
        return changes


def _can_become(survey: TenantReader, held: InstalledTenant, tenant: Tenant) -> bool:
    """Whether it can be changed in place."""
    if tenant.table != held.table:
        return False
    if held.link is None:
        return not held.throws
    has = held.link.name, held.link.parent, held.link.vlan, held.ipv4_only
    return has == (tenant.link_name, survey.named[tenant.port].index, tenant.vlan, tenant.ipv4_only)


def _summary(steps: list[str]) -> str:
    rest = len(steps) - _STEPS_SHOWN
    return ", ".join(steps[:_STEPS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
