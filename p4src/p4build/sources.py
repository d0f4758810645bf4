"""Preprocesses, hashes and compiles a tree of P4 source for one target."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fibmirror.errors import FibmirrorError
from p4build.definitions import ROOT

P4SRC = ROOT / "p4src"
_COMPILERS_OWN = "core.p4", "v1model.p4", "tna.p4", "t2na.p4"


def _run(tool: str, *words: str | Path, cwd: Path, quiet: bool) -> subprocess.CompletedProcess[str]:
    found = shutil.which(tool)
    if found is None:
        raise FibmirrorError(f"{tool} is not on PATH; see the README for where to get it")
    command = [Path(found).absolute(), *words]
    return subprocess.run(command, cwd=cwd, capture_output=quiet, text=True)


def main_file(target: str, tree: Path) -> Path:
    """Relative to the tree, so that no path of this machine gets into what is committed."""
    path = Path(target, "fibmirror.p4")
    if not (tree / path).is_file():
        raise FibmirrorError(f"{tree} has no {path}; start from a copy of {P4SRC}")
    return path


def _preprocess(target: str, tree: Path, *flags: str) -> str:
    """Without the compiler's own includes, so that this needs no p4c."""
    with tempfile.TemporaryDirectory() as empty:
        for name in _COMPILERS_OWN:
            Path(empty, name).touch()
        words = "-x", "c", "-undef", "-nostdinc", "-I", empty, *flags
        done = _run("cpp", *words, main_file(target, tree), cwd=tree, quiet=True)
    if done.returncode:
        raise FibmirrorError(f"cannot read the P4 source in {tree}:\n{done.stderr.strip()}")
    return done.stdout


def digest(target: str, tree: Path = P4SRC, defines: Sequence[str] = ()) -> str:
    """Comments, layout and code that this build leaves out do not change it."""
    program = _preprocess(target, tree, "-P", *defines)
    return hashlib.sha256("".join(program.split()).encode()).hexdigest()


def shared_lines(target: str, tree: Path = P4SRC, defines: Sequence[str] = ()) -> tuple[int, int]:
    """Of the lines of code that a build compiles: how many are shared, and how many there are."""
    lines: Counter[Path] = Counter()
    name = "<built-in>"
    for line in _preprocess(target, tree, "-dD", *defines).splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            name = marker[1]
        elif line.strip() and not name.startswith("<"):
            lines[(tree / name).resolve().parent] += 1
    return lines[tree.resolve()], lines.total()


def targets_of(p4c: str) -> list[str]:
    return _run(p4c, "--help-targets", cwd=ROOT, quiet=True).stdout.split()


def compile_for(p4c: str, target: str, tree: Path, work: Path, *flags: str | Path) -> None:
    """Empties `work` first."""
    source = main_file(target, tree)
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    if _run(p4c, *flags, "-o", work, source, cwd=tree, quiet=False).returncode:
        raise FibmirrorError(f"{p4c} could not compile {tree / source}")
