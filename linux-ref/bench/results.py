"""What was measured, as rows of samples taken side by side, shown as a table and saved as JSON."""

import json
import os
import platform
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from fibmirror.errors import FibmirrorError

OURS = "fibmirror"


@dataclass
class Row:
    """One measure. The nth samples of all contenders are from the same round."""

    title: str
    unit: str
    higher_is_better: bool = False
    samples: dict[str, list[float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, contender: str, sample: float) -> None:
        self.samples.setdefault(contender, []).append(sample)

    def advantage(self, contender: str) -> list[float]:
        """How many times better than a contender fibmirror was, round by round."""
        if contender == OURS or OURS not in self.samples:
            return []
        pairs = list(zip(self.samples[OURS], self.samples[contender], strict=True))
        # A difference of two measurements can be lost in their noise when the table is tiny.
        if any(min(pair) <= 0 for pair in pairs):
            return []
        return [ours / other if self.higher_is_better else other / ours for ours, other in pairs]


def summary(samples: Sequence[float]) -> dict[str, float] | None:
    if not samples:
        return None
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "kernel": platform.release(),
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
    }


def check_writable(path: Path) -> None:
    """Fails before the measuring, rather than after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
    except OSError as error:
        raise FibmirrorError(
            f"cannot write {path}: {error.strerror}; give another --json"
        ) from None


def save(path: Path, setting: dict[str, Any], rows: Sequence[Row]) -> None:
    saved = [
        {
            "title": row.title,
            "unit": row.unit,
            "higher_is_better": row.higher_is_better,
            "notes": row.notes,
            "contenders": {
                name: {
                    "samples": samples,
                    **(summary(samples) or {}),
                    "fibmirror_advantage": summary(row.advantage(name)),
                }
                for name, samples in row.samples.items()
            },
        }
        for row in rows
    ]
    path.write_text(json.dumps({**setting, "machine": machine(), "rows": saved}, indent=2) + "\n")


def show(row: Row) -> Table:
    table = Table(
        title=f"{row.title}, in {row.unit}",
        title_justify="left",
        title_style="bold",
        caption="\n".join(row.notes),
        caption_justify="left",
        box=box.SIMPLE_HEAD,
    )
    table.add_column("", min_width=22)
    for heading in ("median (min-max)", "fibmirror's advantage"):
        table.add_column(heading, justify="right", min_width=23)
    for name, samples in row.samples.items():
        table.add_row(name, _spread(samples), _spread(row.advantage(name), "x"))
    return table


def _spread(samples: Sequence[float], suffix: str = "") -> str:
    if not (figures := summary(samples)):
        return ""
    digits = 0 if figures["median"] >= 100 else 1 if figures["median"] >= 10 else 2
    median, least, most = (f"{figure:,.{digits}f}" for figure in figures.values())
    return f"{median}{suffix} ({least}-{most})"
