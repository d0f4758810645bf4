"""Formats the figures of a soak on emulated NICs as a table for the manual."""

from collections import Counter
from collections.abc import Sequence

from differential.nic_soak import SoakRow

_HEADINGS = (
    *("Linux", "NIC", "mode", "seconds", "changes", "packets", "passed on", "can be offloaded"),
    *("offloaded", "natively", "jumbo", "counted", "result"),
)
_SUMMED = (
    *("seconds", "changes", "packets", "passed_on", "offloadable", "offloaded"),
    *("native", "jumbo", "counted"),
)


def report(rows: Sequence[SoakRow]) -> str:
    failed = [row for row in rows if row.failure]
    total = SoakRow("all", "", "", failure="some" * bool(failed))
    for name in _SUMMED:
        setattr(total, name, sum(getattr(row, name) for row in rows))
    reasons = sum((Counter(row.punted_because) for row in rows), Counter[str]())
    lines = [f"Linux {row.kernel}, {row.model}, {row.mode}: {row.failure}\n" for row in failed]
    lines += [f"punted, {why}: {count}" for why, count in reasons.most_common()]
    return "\n".join([*lines, "", *_table([_HEADINGS, *map(_cells, (*rows, total))])])


def _cells(row: SoakRow) -> list[str]:
    figures = {name: f"{getattr(row, name):,}" for name in _SUMMED}
    figures["offloaded"] += f" ({row.offloaded / max(row.offloadable, 1):.1%})"
    result = "FAILED" if row.failure else "passed"
    return [row.kernel, row.model, row.mode, *figures.values(), result]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled]
