"""Defines how a lab is to be run, and where it leaves its files."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from fibmirror.errors import FibmirrorError
from rig import bmv2

TARGETS = ("bmv2", "xdp")
PROJECT = Path(__file__).resolve().parents[2]
OUTPUT = "FIBMIRROR_LAB_OUTPUT"


@dataclass(frozen=True)
class LabSettings:
    target: str
    pcap: bool = False
    log: bool = False
    pipeline: Path | None = None
    entries: Path | None = None

    def flags(self, target: str) -> list[str]:
        """What a router on `target` adds to `fibmirror run`."""
        if target == "xdp":
            return ["--xdp-mode=native"]
        given = {"pipeline": self.pipeline, "entries": self.entries}
        return [f"--{flag}={path}" for flag, path in given.items() if path]


def choose_target(asked: str | None) -> str:
    if asked is None:
        return "bmv2" if bmv2.installed() else "xdp"
    if asked not in TARGETS:
        raise FibmirrorError(f"there is no target {asked!r}; choose {' or '.join(TARGETS)}")
    if asked == "bmv2" and not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2, or use TARGET=xdp")
    return asked


def output(name: str = "") -> Path:
    """A folder for the lab's files. Under sudo it is the user's, who can then delete them."""
    folder = Path(os.environ.get(OUTPUT) or PROJECT / "build/lab").absolute() / name
    for each in (*reversed(folder.parents), folder):
        if not each.exists():
            each.mkdir()
            os.chown(each, int(os.environ.get("SUDO_UID", -1)), int(os.environ.get("SUDO_GID", -1)))
    return folder


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise FibmirrorError(f"{program} is missing; run `make setup`, or install {package}")
