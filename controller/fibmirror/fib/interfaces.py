"""Which packets the data plane takes in on a link, and how it searches for their route."""

from dataclasses import dataclass

from fibmirror.fib import policy, rules
from fibmirror.fib.graph import Build, Recipe
from fibmirror.fib.placement import InterfaceId, Placement, TableId, barrier, place, rp_filter
from fibmirror.kernel.values import Family, Settings
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, ReversePath, Routed, RpFilter, Stop
from fibmirror.pipeline.reasons import Reason

_STRICT = 1


@dataclass(frozen=True)
class Interface(Recipe):
    link: int

    def build(self, build: Build) -> None:
        at = place(build, self.link)
        if at is None or not all(link.up for link in (at.link, at.base, at.vrf or at.link)):
            return
        # Native XDP runs on a bond's members, and generic XDP on the bond.
        ports = at.port.number, *(build.read(build.state.bond_members, at.base.index) or ())
        for family in Family:
            mac = int.from_bytes(at.link.mac, "big")
            key = tables.InterfaceKey(at.link.vlan, tables.ETHER_TYPES[family], mac)
            action = self._action(build, at, family)
            for port in ports:
                build.put(tables.INTERFACES, port, key, action)

    def _action(self, build: Build, at: Placement, family: Family) -> Action:
        specialiser = rules.Specialiser(build, at, family)
        outcomes, default = policy.compile_steps(specialiser.steps(), rules.everything(family))
        if default.fallback is Reason.TABLE_FULL:
            build.warnings.add(
                f"the {family.label} rules need over {tables.MAX_RULES_IN_SET} entries for one "
                "interface, so packets that the first of those do not match are punted"
            )
        found = rules.search(build, default)
        search = found.main_table, found.other_table, found.order, found.fallback
        interface = build.refer(InterfaceId(self.link))
        vrf = build.refer(TableId(at.vrf.vrf_table)) if at.vrf else 0
        rule_set = build.refer(rules.RuleSet(family, outcomes)) if outcomes else 0

        if family is Family.IPV4 and build.config.checks_reverse_path:
            reverse = ReversePath(*search, vrf, rule_set, specialiser.named_by_rules)
            build.put(tables.REVERSE_PATHS, interface, (), reverse)
            if mode := rp_filter(build, self.link):
                # __fib_validate_source is strict on a link with no address, whatever the mode.
                addresses = build.read(build.state.addresses, (self.link, family))
                strict = mode == _STRICT or not addresses
                build.put(tables.RP_FILTERS, interface, (), RpFilter(strict))

        shared = build.read(build.state.settings, family) or Settings()
        if reason := self._closed(build, at, family, shared):
            return Stop(reason)
        hash_ports = shared.hash_policy == 1
        return Routed(*search, interface, vrf, rule_set, hash_ports, build.config.hash_seed)

    def _closed(
        self, build: Build, at: Placement, family: Family, shared: Settings
    ) -> Reason | None:
        own = build.read(build.state.link_settings, (self.link, family))
        if own is None or not (own.forwarding or (family is Family.IPV6 and shared.forwarding)):
            return Reason.FORWARDING_OFF
        if reason := barrier(build, at, family):
            return reason
        if at.port.strips_vlans:
            build.warnings.add(f"{at.base.name} is punted, because {at.port.strips_vlans}")
            return Reason.VLAN_STRIPPING
        if shared.unsupported:
            build.warnings.add(f"{family.label} is punted, because {shared.unsupported} is on")
            return Reason.UNSUPPORTED_SETTING
        unchecked = family is Family.IPV4 and not build.config.checks_reverse_path
        if unchecked and rp_filter(build, self.link):
            build.warnings.add(
                f"IPv4 from {at.link.name} is punted, because this target cannot do rp_filter; run "
                f"`sysctl net/ipv4/conf/all/rp_filter=0 net/ipv4/conf/{at.link.name}/rp_filter=0`"
            )
            return Reason.RP_FILTER
        return None
