"""Keeps the P4Info and the fit of each Tofino build in the package."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from fibmirror.compiler.tofino import Fit, TofinoBuild
from fibmirror.compiler.tofino_tables import AlpmShape
from fibmirror.targets.p4runtime import program

_FIT = "fit.json"


def record(which: TofinoBuild, out: Path, fit: Fit) -> None:
    which.folder.mkdir(parents=True, exist_ok=True)
    for name in (program.P4INFO, program.SOURCE_HASH):
        shutil.copyfile(out / name, which.folder / name)
    (which.folder / _FIT).write_text(json.dumps(asdict(fit)) + "\n")


def recorded(which: TofinoBuild) -> Fit | None:
    path = which.folder / _FIT
    if not path.exists():
        return None
    fit = json.loads(path.read_text())
    shapes = {name: AlpmShape(**shape) for name, shape in fit.pop("alpm", {}).items()}
    return Fit(**fit, alpm=shapes)
