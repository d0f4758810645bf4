"""Defines how a lab is to be run, and where it leaves its files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fibmirror.errors import FibmirrorError
from fibmirror.mininet import bmv2, installation, keywords


@dataclass(frozen=True)
class LabSettings:
    """`pipeline` is a build of the user's P4. `entries` is for every router that runs it."""

    target: str
    output: Path
    pcap: bool = False
    log: bool = False
    pipeline: Path | None = None
    entries: Path | None = None

    def folder(self, name: str = "") -> Path:
        """A folder for the lab's files. Under sudo it is the user's, who can then delete them."""
        folder = self.output.absolute() / name
        user, group = (int(os.environ.get(each, -1)) for each in ("SUDO_UID", "SUDO_GID"))
        for each in (*reversed(folder.parents), folder):
            if not each.exists():
                each.mkdir()
                os.chown(each, user, group)
        return folder

    def router_keywords(self, target: str, own_entries: Path | None) -> dict[str, Any]:
        shared = {"target": target, "logs": self.folder("logs") if self.log else None}
        if target == "xdp":
            return {**shared, "flags": ["--xdp-mode=native"]}
        flags = [f"--pipeline={self.pipeline}"] if self.pipeline else []
        entries = self.entries or own_entries
        return {**shared, "flags": flags, "entries": entries, "p4runtime": bool(flags or entries)}


def choose_target(asked: str | None) -> str:
    target = asked or ("bmv2" if bmv2.installed() else "xdp")
    keywords.check_target(target)
    return target


def check(settings: LabSettings) -> None:
    """Finds what is missing before anything is compiled or started."""
    keywords.check_entries(settings.entries)
    if settings.pcap:
        installation.require("tcpdump", "tcpdump")
    require_root()


def require_root() -> None:
    if os.geteuid():
        raise FibmirrorError("a lab is made of network namespaces; run it as root")
