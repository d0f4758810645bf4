"""Stores measurements as rows of samples taken side by side, and reads and writes them as JSON."""

import json
import os
import platform
import re
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from fibmirror.errors import FibmirrorError

OURS = "fibmirror"
PROJECT = Path(__file__).parents[2]
_CPU_MODEL = "cpu family", "model", "stepping", "CPU implementer", "CPU part"
Samples = Annotated[list[FiniteFloat], Field(min_length=1)]


@dataclass
class Row:
    """One measure. The nth samples of all contenders are from the same round.

    The rows of a sweep share a title and an `axis`, and each is at its own `point` on that.
    """

    title: str
    unit: str
    higher_is_better: bool = False
    samples: dict[str, Samples] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    key: str = ""  # by which a goal finds its row, whatever sizes the title names
    axis: str = ""
    point: int | str = ""
    part: Annotated[str, Field(pattern=r"^[a-z0-9-]*$")] = ""
    workload: str = ""

    def add(self, contender: str, sample: float) -> None:
        self.samples.setdefault(contender, []).append(sample)

    def advantage(self, contender: str) -> list[float]:
        """How many times better than a contender fibmirror was, round by round."""
        if contender == OURS or not {OURS, contender} <= self.samples.keys():
            return []
        pairs = list(zip(self.samples[OURS], self.samples[contender], strict=True))
        # A difference of two measurements can be lost in their noise when the table is tiny.
        if any(min(pair) <= 0 for pair in pairs):
            return []
        return [ours / other if self.higher_is_better else other / ours for ours, other in pairs]


@dataclass(frozen=True)
class Machine:
    kernel: str
    cpu: str
    cores: int
    python: str
    # A virtual machine's CPU often has a name that hides its generation.
    cpu_model: str = field(default="", compare=False)

    def describe(self) -> str:
        model = f" ({self.cpu_model})" if self.cpu_model else ""
        return f"Linux {self.kernel}, {self.cores} cores of {self.cpu}{model}"


@dataclass
class Run:
    release: str
    machine: Machine
    settings: dict[str, Any]
    rows: list[Row]

    @property
    def label(self) -> str:
        return f"Linux {self.machine.kernel}, fibmirror {self.release}"


_RUN = TypeAdapter(Run)


def begin(settings: dict[str, Any]) -> Run:
    return Run(_release(), machine(), settings, [])


def machine() -> Machine:
    told = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu, cores = told.get("model name", platform.machine()), len(os.sched_getaffinity(0))
    model = ", ".join(f"{name} {told[name]}" for name in _CPU_MODEL if name in told)
    return Machine(platform.release(), cpu, cores, platform.python_version(), model)


def _release() -> str:
    # Root is not the checkout's owner, and git would refuse to read it.
    command = ["git", "-c", f"safe.directory={PROJECT}", "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True).stdout.strip()
    return version("fibmirror") + (f"+{commit}" if commit else "")


def summary(samples: Sequence[float]) -> dict[str, float] | None:
    if not samples:
        return None
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def check_writable(path: Path) -> None:
    """Fails before the measuring, rather than after it, and leaves no empty file."""
    existed = path.exists()
    _write(path, "", "a")
    if not existed:
        path.unlink()


def save(path: Path, run: Run) -> None:
    saved = asdict(run)
    for row, fields in zip(run.rows, saved["rows"], strict=True):
        fields["contenders"] = {
            name: {**(summary(samples) or {}), "fibmirror_advantage": summary(row.advantage(name))}
            for name, samples in row.samples.items()
        }
    _write(path, json.dumps(saved, indent=2) + "\n", "w")


def _write(path: Path, text: str, mode: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text)
    except OSError as error:
        raise FibmirrorError(
            f"cannot write {path}: {error.strerror}; give another --json"
        ) from None


def load(path: Path) -> Run:
    try:
        run = _RUN.validate_json(path.read_bytes())
    except OSError as error:
        raise FibmirrorError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
    else:
        odd = [row.title for row in run.rows if len(set(map(len, row.samples.values()))) != 1]
        if run.rows and not odd:
            return run
        cause = f"the rounds of {odd[0]!r} do not pair up" if odd else "it has no rows"
    raise FibmirrorError(f"{path} is not the results of `make bench` ({cause})")


def merge(paths: Sequence[Path]) -> Run:
    """Parts that were run separately, as one run. A row that was taken again is replaced."""
    runs = [load(path) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if run.machine != runs[0].machine:
            raise FibmirrorError(
                f"{path} is from another machine or kernel than {paths[0]}; use COMPARE for those"
            )
    rows = {(row.part, row.title, row.point): row for run in runs for row in run.rows}
    releases = " and ".join(dict.fromkeys(run.release for run in runs))
    settings = {"merged": [run.settings for run in runs]}
    return Run(releases, runs[0].machine, settings, list(rows.values()))


def by_title(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each sweep's rows, in order if its points are numbers. Any other row is by itself."""
    found: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.point if isinstance(row.point, int) else 0):
        found.setdefault(row.title, []).append(row)
    return {row.title: found[row.title] for row in rows}
