"""Compiles the P4 that a lab is to run, when it is not what the package ships."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from fibmirror.errors import FibmirrorError
from labs import settings
from p4build import sources

# Not taken from the target's module, whose gRPC libraries take an emulated guest long to import.
_SHIPPED = settings.PROJECT / "controller/fibmirror/targets/p4runtime/bmv2"


def current(own: Path | None, console: Console) -> Path | None:
    """The build of p4src with the files of `own` laid over it, or None for the shipped one."""
    if own and not any(own.rglob("*.p4")):
        raise FibmirrorError(f"{own} is not a folder of .p4 files; see examples/acl for one")
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "p4src")
        shutil.copytree(sources.P4SRC, tree, ignore=shutil.ignore_patterns("p4build", "tests"))
        for file in own.rglob("*.p4") if own else ():
            place = tree / file.relative_to(own or "")
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, place)
        digest = sources.digest("bmv2", tree)
        if _holds(_SHIPPED, digest):
            return None
        out = settings.output("pipeline")
        if not _holds(out, digest):
            console.print("The P4 source has changed, so it is compiled first.")
            command = [sys.executable, "-m", "p4build", "bmv2", f"--source={tree}", f"--out={out}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise FibmirrorError((done.stdout + done.stderr).replace(f"{tree}/", "").strip())
    return out


def _holds(folder: Path, digest: str) -> bool:
    stamp = folder / "source.sha256"
    return stamp.exists() and stamp.read_text().strip() == digest
