"""Lists the nftables rules, each as offloaded or not, with its hits."""

from collections.abc import Mapping

from fibmirror.kernel.firewall import Standing
from fibmirror.kernel.nftables import RuleId
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.pipeline.reasons import Reason
from fibmirror.report import answers
from fibmirror.report.meanings import UNUSED
from fibmirror.report.objects import Keyed

_REASONS = {
    Standing.OFFLOADED: None,
    Standing.PUNTED: Reason.FIREWALL.label,
    Standing.STATEFUL: Reason.CONNTRACK.label,
    Standing.LEFT_OUT: Reason.TABLE_FULL.label,
    Standing.LOCAL: Reason.LOCAL.label,
    Standing.UNUSED: UNUSED,
}


def rules(snapshot: Snapshot, hits: Mapping[RuleId, int] | None) -> Keyed[answers.FirewallRule]:
    for position, each in enumerate(snapshot.kernel.firewall.report.rules):
        family, table, chain = each.rule.chain
        shown: answers.FirewallRule = {
            "family": family.name.lower(),
            "table": table,
            "chain": chain,
            "handle": each.rule.handle or None,
            "offloaded": each.standing is Standing.OFFLOADED,
            "reason": _REASONS[each.standing],
            "cause": each.cause or None,
            "hits": hits.get(each.rule, 0) if hits is not None and each.counted else None,
        }
        yield f"{position:09}", shown
