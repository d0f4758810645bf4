"""Draws one SVG file for each part, with a panel for each measure or sweep. Runs share panels."""

import statistics
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from bench import layout, results
from bench.results import Row
from fibmirror.errors import FibmirrorError

# Text stays text and ids are fixed, so a file is small, and changes only when its figures do.
_STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fibmirror",
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BELOW: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4}
_PANEL_INCHES = 5.2, 2.9
_DASHES = "-", "--", ":", "-."

# The rows of one title, by the label of their run.
Panel = Mapping[str, Sequence[Row]]


def draw(runs: Mapping[str, Sequence[Row]], folder: Path) -> list[Path]:
    parts: dict[str, dict[str, dict[str, list[Row]]]] = {}
    for label, rows in runs.items():
        for part in dict.fromkeys(row.part for row in rows):
            for title, same in results.by_title([r for r in rows if r.part == part]).items():
                parts.setdefault(part, {}).setdefault(title, {})[label] = same
    paths = [folder / f"{part or 'other'}.svg" for part in parts]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context(_STYLE):
            for path, panels in zip(paths, parts.values(), strict=True):
                _figure(list(panels.values()), list(runs)).savefig(path, metadata={"Date": None})
    except OSError as error:
        raise FibmirrorError(f"cannot write plots to {folder}: {error.strerror}") from None
    return paths


def _figure(panels: Sequence[Panel], labels: Sequence[str]) -> Figure:
    across, down = min(len(panels), 2), (len(panels) + 1) // 2
    width, height = _PANEL_INCHES
    height *= (1 + len(labels)) / 2
    figure = Figure((width * across, height * down + 0.3), layout="constrained")
    figure.suptitle("\n".join(labels), color="grey", fontsize=8)
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number)
        rows = [row for rows in panel.values() for row in rows]
        title = textwrap.fill(rows[0].title.replace("`", ""), 52)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=8)
        unit = f"{rows[0].unit}, {'more' if rows[0].higher_is_better else 'less'} is better"
        if all(isinstance(row.point, int) for row in rows):
            _lines(axes, panel, labels)
            axes.set(xlabel=rows[0].axis, ylabel=unit)
        else:
            _bars(axes, panel, labels)
            axes.set_xlabel(unit)
        if len(labels) > 1 or rows[0].axis:
            columns = 3 if len(labels) == 1 else 1
            axes.legend(frameon=False, fontsize=7, ncols=columns, **_BELOW)
    return figure


def _lines(axes: Axes, panel: Panel, labels: Sequence[str]) -> None:
    """A colour for each contender, and a dash for each run."""
    colours: dict[str, str] = {}
    for label, rows in panel.items():
        for name in dict.fromkeys(name for row in rows for name in row.samples):
            points = {int(row.point): row.samples[name] for row in rows if name in row.samples}
            medians, whiskers = _spreads(list(points.values()))
            axes.errorbar(
                list(points),
                medians,
                whiskers,
                color=colours.setdefault(name, f"C{len(colours)}"),
                linestyle=_DASHES[labels.index(label) % len(_DASHES)],
                marker=".",
                label=name if len(labels) == 1 else f"{name}; {label}",
            )
    places = sorted({int(row.point) for rows in panel.values() for row in rows})
    if places[-1] > 100 * places[0]:
        # Growth in step with the table is then a straight line.
        axes.loglog()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.minorticks_off()
    else:
        axes.set_xticks(places)
        axes.set_ylim(bottom=0)


def _bars(axes: Axes, panel: Panel, labels: Sequence[str]) -> None:
    """A group of bars for each point of a sweep, or else for each contender."""
    series: dict[str, dict[str, list[float]]] = {}
    for label, rows in panel.items():
        for row in rows:
            for name, samples in row.samples.items():
                if row.axis:
                    legend = name if len(labels) == 1 else f"{name}; {label}"
                    series.setdefault(legend, {})[layout.point_of(row)] = samples
                else:
                    series.setdefault(label, {})[name] = samples
    groups = list(dict.fromkeys(group for bars in series.values() for group in bars))
    thickness = 0.8 / len(series)
    for number, (legend, bars) in enumerate(series.items()):
        medians, whiskers = _spreads(list(bars.values()))
        places = [groups.index(group) - 0.4 + thickness * (number + 0.5) for group in bars]
        colour = f"C{labels.index(legend) if legend in labels else number}"
        drawn = axes.barh(places, medians, thickness, xerr=whiskers, color=colour, label=legend)
        axes.bar_label(drawn, [layout.spread([each]) for each in medians], padding=3, fontsize=7)
    axes.set_yticks(range(len(groups)), [textwrap.fill(group, 26) for group in groups])
    axes.invert_yaxis()
    axes.margins(x=0.15)


def _spreads(series: Sequence[Sequence[float]]) -> tuple[list[float], list[list[float]]]:
    """The medians, and how far the samples reach below and above them."""
    medians = [statistics.median(samples) for samples in series]
    pairs = list(zip(medians, series, strict=True))
    return medians, [[m - min(each) for m, each in pairs], [max(each) - m for m, each in pairs]]
