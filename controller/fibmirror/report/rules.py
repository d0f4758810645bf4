"""Describes rules in the words of `ip rule`."""

from fibmirror.kernel import prefix
from fibmirror.kernel.values import ANY_PORT, LOCAL_TABLE, MAIN_TABLE, Family, Rule, RuleAction
from fibmirror.mirror.snapshot import Snapshot
from fibmirror.pipeline.declaration import RuleKey
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.report import answers
from fibmirror.report.objects import Keyed
from fibmirror.report.offload import offload_fields

_TABLE_NAMES = {253: "default", MAIN_TABLE: "main", LOCAL_TABLE: "local"}
_REJECTS = {RuleAction.UNREACHABLE: Reason.UNREACHABLE, RuleAction.PROHIBIT: Reason.PROHIBIT}


def table_name(number: int) -> str:
    return _TABLE_NAMES.get(number, str(number))


def selectors(match: Rule | RuleKey) -> list[str]:
    """Those that test the packet."""
    ends = ("from", match.source), ("to", match.destination)
    words = [f"{name} {prefix.show(each)}" for name, each in ends if each and each[-1]]
    protocol = match.protocol if isinstance(match, Rule) else match.protocol[0]
    words += [f"tos {match.tos[0]:#x}"] * bool(match.tos[1])
    words += [f"ipproto {protocol}"] * bool(protocol)
    for name, (first, last) in (("sport", match.source_ports), ("dport", match.destination_ports)):
        if (first, last) != ANY_PORT:
            words.append(f"{name} {first}" + f"-{last}" * (first != last))
    return words


def rules(snapshot: Snapshot) -> Keyed[answers.Rule]:
    fib = snapshot.fib
    warned_of = {warning.partition(" uses ")[0] for warning in fib.warnings}
    for family in Family:
        for position, rule in enumerate(snapshot.kernel.rules.get(family, ())):
            tests = selectors(rule)
            reason = _REJECTS.get(rule.action)
            if (
                rule.unsupported
                or f"{family.label} rule {rule.priority}" in warned_of
                or (tests and Feature.RULES not in fib.config.features)
            ):
                reason = Reason.UNSUPPORTED_RULE
            links = [
                f"{name} {each}" for name, each in (("iif", rule.iif), ("oif", rule.oif)) if each
            ]
            words = filter(None, ("not" * rule.invert, *tests, *links, rule.unsupported))
            shown: answers.Rule = {
                "family": family.name.lower(),
                "priority": rule.priority,
                "selector": " ".join(words) or "all",
                "action": _action(rule),
                **offload_fields(reason),
            }
            yield f"{family.name.lower()},{rule.priority:010},{position:06}", shown


def _action(rule: Rule) -> str:
    if rule.action is RuleAction.GOTO:
        return f"goto {rule.goto}"
    if rule.action is not RuleAction.LOOKUP:
        return rule.action.name.lower()
    suppress = f" suppress_prefixlength {rule.suppress_length}" * (rule.suppress_length >= 0)
    return f"lookup {'l3mdev' if rule.l3mdev else table_name(rule.table)}{suppress}"
