"""The P4 source, its hash, and running a compiler on it."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from fibmirror.errors import FibmirrorError
from p4build.reasons import ROOT

P4SRC = ROOT / "p4src"


def files(target: str) -> list[Path]:
    return sorted([*P4SRC.glob("*.p4"), *(P4SRC / target).glob("*.p4")])


def digest(target: str) -> str:
    contents = (f"{path.relative_to(P4SRC)}\n{path.read_text()}" for path in files(target))
    return hashlib.sha256("".join(contents).encode()).hexdigest()


def _run(p4c: str, *words: str | Path, quiet: bool) -> subprocess.CompletedProcess[str]:
    if shutil.which(p4c) is None:
        raise FibmirrorError(f"{p4c} is not on PATH; see the README for where to get it")
    return subprocess.run([p4c, *words], cwd=ROOT, capture_output=quiet, text=True)


def targets_of(p4c: str) -> list[str]:
    return _run(p4c, "--help-targets", quiet=True).stdout.split()


def compile_for(p4c: str, target: str, out: Path, *flags: str | Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    # Run from the root, so that no path of this machine gets into what is committed.
    source = (P4SRC / target / "fibmirror.p4").relative_to(ROOT)
    if _run(p4c, *flags, "-o", out, source, quiet=False).returncode:
        raise FibmirrorError(f"{p4c} could not compile {source} for {target}")
