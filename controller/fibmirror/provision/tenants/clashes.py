"""Checks that tenants share no link, SID or table with each other or the rest of the namespace.

`leaving` names the tenants whose present state is to be changed or removed.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count

from fibmirror.kernel.values import Family
from fibmirror.netlink import rules
from fibmirror.provision.session import Session, WriteRefused
from fibmirror.provision.tenants.reader import TenantReader
from fibmirror.provision.tenants.specs import Tenant

_FIRST_TABLE = 1000


def check_links(reader: TenantReader, wanted: Sequence[Tenant], leaving: Collection[str]) -> None:
    given_up = {link for name in leaving for link in reader.tenants[name].link_names}
    vlans = {
        (link.parent, link.vlan): f"link {link.name}"
        for link in reader.links.values()
        if link.vlan and link.name not in given_up
    }
    for tenant in wanted:
        me, port = f"tenant {tenant.name}", reader.named.get(tenant.port)
        if port is None or port.name in given_up:
            raise WriteRefused(f"port {tenant.port} of {me} does not exist; see `ip link`")
        if (owner := vlans.setdefault((port.index, tenant.vlan), me)) != me:
            raise WriteRefused(f"{me} and {owner} both have VLAN {tenant.vlan} on {tenant.port}")
        for name in (tenant.name, tenant.link_name):
            if name in reader.named and name not in given_up:
                raise WriteRefused(f"link {name} exists, and is not of {me}; rename one")


def check_segments(
    reader: TenantReader, wanted: Sequence[Tenant], leaving: Collection[str]
) -> None:
    """A tenant with IPv6 can send to its first segments, so they must be nobody else's."""
    staying = [installed for installed in reader.tenants.values() if installed.name not in leaving]
    uses = [(h.name, list(h.sids), h.throws, h.ipv4_only) for h in staying]
    uses += [(t.name, [t.sid], t.first_segments, t.ipv4_only) for t in wanted]
    owners: dict[str, str] = {}
    senders: defaultdict[str, dict[str, bool]] = defaultdict(dict)
    for name, sids, segments, ipv4_only in uses:
        for sid in sids:
            if owners.setdefault(sid, name) != name:
                raise WriteRefused(f"tenants {owners[sid]} and {name} both have SID {sid}")
        for segment in segments:
            senders[segment][name] = ipv4_only
    for segment, names in senders.items():
        first, *others = sorted({*names, owners[segment]} if segment in owners else names)
        if others and (segment in owners or not all(names.values())):
            raise WriteRefused(
                f"tenants {first} and {others[0]} would reach each other through {segment}; only "
                "ipv4_only tenants can share a first segment, and it cannot be a tenant's SID"
            )


def choose_tables(
    session: Session, reader: TenantReader, wanted: Sequence[Tenant]
) -> dict[str, int]:
    """A tenant keeps its table, and a new one gets a table that nothing else leads to or fills."""
    vrfs = {x.vrf_table: x.name for x in reader.links.values() if x.vrf_table}
    named = {rule.table for f in Family for rule in rules.dump(session.channel, f) or ()}

    def user(table: int) -> str:
        if table in vrfs:
            return f"VRF {vrfs[table]}"
        filled = any(session.dump_routes(family, table) for family in Family)
        return "a rule" if table in named else "routes" if filled else ""

    taken: dict[int, str] = {}
    unplaced = []
    for tenant in wanted:
        name, installed = tenant.name, reader.tenants.get(tenant.name)
        if not (table := tenant.table or (installed.table if installed else 0)):
            unplaced.append(tenant)
        elif taken.setdefault(table, name) != name:
            raise WriteRefused(f"tenants {taken[table]} and {name} would both have table {table}")
        elif vrfs.get(table) != name and (found := user(table)):
            raise WriteRefused(f"table {table} is in use by {found}; give tenant {name} another")
    for tenant in unplaced:
        free = (n for n in count(_FIRST_TABLE + tenant.vlan) if not (n in taken or user(n)))
        taken[next(free)] = tenant.name
    return {name: table for table, name in taken.items()}
