"""Lays rows out as tables, for the terminal or as Markdown for the docs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table

from bench import goals, names, results
from bench.goals import Kind
from bench.results import OURS, Row, Run


class Grid(NamedTuple):
    title: str
    headings: Sequence[str]
    lines: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        rule = "|" + "---|" * len(self.headings)
        heading, *lines = (f"| {' | '.join(cells)} |" for cells in (self.headings, *self.lines))
        table = "\n".join((heading, rule, *lines))
        return "\n\n".join(filter(None, (self.title and f"{self.title}:", table, *self.notes)))

    def rich(self) -> Table:
        table = Table(
            *self.headings,
            title=self.title,
            title_justify="left",
            title_style="bold",
            caption="\n".join(self.notes),
            caption_justify="left",
            box=box.SIMPLE_HEAD,
            min_width=max(map(len, (self.title, *self.notes))),
        )
        for cells in self.lines:
            table.add_row(*cells)
        return table


def spread(samples: Sequence[float], suffix: str = "") -> str:
    """The median, with the least and the greatest if there are several."""
    if not (summary := results.summary(samples)):
        return ""
    size = abs(summary["median"])
    digits = 0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 else 3
    median, least, most = (f"{value:,.{digits}f}" for value in summary.values())
    return f"{median}{suffix}" + (f" ({least}-{most})" if len(samples) > 1 else "")


def point_of(row: Row) -> str:
    return f"{row.point:,}" if isinstance(row.point, int) else row.point


def of_row(row: Row) -> Grid:
    where = f", {row.axis}: {point_of(row)}" if row.axis else ""
    lines = [
        (name, spread(samples), spread(row.advantage(name), "x"))
        for name, samples in row.samples.items()
    ]
    headings = "", "median (min-max)", "fibmirror's advantage"
    return Grid(f"{row.title}{where}, in {row.unit}", headings, lines, row.notes)


def of_goals(rows: Sequence[Row]) -> Grid:
    lines = []
    for result in goals.standings(rows):
        goal, row, values = result
        if goal.kind is Kind.TIMES:
            measured, wanted = spread(values, "x"), f"at least {goal.bound:g}x"
        elif goal.kind is Kind.SHARE:
            measured = spread([100 * value for value in values], "%")
            wanted = f"at most {goal.bound:.0%}"
        else:
            measured = spread(values, f" {row.unit}" if row else "")
            wanted = f"at most {goal.bound:g}"
        what = goal.key if not row else f"{goal.key}: {point_of(row)}" if row.axis else row.title
        lines.append((what, goal.against, measured, wanted, result.verdict))
    return Grid("", ("What", "Against", "Measured", "Goal", ""), lines)


def of_part(rows: Sequence[Row]) -> Iterator[Grid]:
    if plain := [row for row in rows if not row.axis]:
        headings = "", "fibmirror", "Against", "Its figure", "fibmirror's advantage"
        yield Grid("", headings, [line for row in plain for line in _lines(row)], _notes(plain))
    for sweep in results.by_title([row for row in rows if row.axis]).values():
        yield _of_sweep(sweep)


def _lines(row: Row) -> Iterator[tuple[str, ...]]:
    start = f"{row.title}, in {row.unit}", spread(row.samples.get(OURS, ()))
    for name in [name for name in row.samples if name != OURS] or [""]:
        yield *start, name, spread(row.samples.get(name, ())), spread(row.advantage(name), "x")
        start = "", ""


def _of_sweep(rows: Sequence[Row]) -> Grid:
    first = rows[0]
    contenders = list(dict.fromkeys(name for row in rows for name in row.samples))
    others = [name for name in contenders if any(row.advantage(name) for row in rows)]
    lines = [
        (
            point_of(row),
            *(spread(row.samples.get(name, ())) for name in contenders),
            *(spread(row.advantage(name), "x") for name in others),
        )
        for row in rows
    ]
    headings = first.axis, *contenders, *(f"advantage over {name}" for name in others)
    return Grid(f"{first.title}, in {first.unit}", headings, lines, _notes(rows))


def _notes(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(note for row in rows for note in row.notes))


def markdown(run: Run) -> str:
    """The figures of docs/benchmarks.md."""
    blocks = [f"fibmirror {run.release} on {run.machine.describe()}."]
    blocks += "### Goals", of_goals(run.rows).markdown()
    for part in dict.fromkeys((*names.HEADINGS, *(row.part for row in run.rows))):
        if rows := [row for row in run.rows if row.part == part]:
            blocks.append(f"### {names.HEADINGS.get(part, part)}")
            blocks += dict.fromkeys(f"{row.workload}." for row in rows if row.workload)
            blocks += (grid.markdown() for grid in of_part(rows))
    return "\n\n".join(blocks)
