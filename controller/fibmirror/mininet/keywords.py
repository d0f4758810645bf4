"""Checks the keywords of a `Router`, and turns them into flags of `fibmirror run`."""

import os
import shlex
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path

from fibmirror.errors import FibmirrorError, unknown
from fibmirror.mininet import bmv2

TARGETS = "bmv2", "xdp"
_KEYWORDS = "target", "p4", "entries", "frr", "bird", "flags", "logs", "p4runtime"
_SET_BY_THE_NODE = "--target", "--port", "--grpc", "--api", "--p4runtime-listen"

PathName = str | os.PathLike[str]


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise FibmirrorError(f"there is no target {target!r}; choose {' or '.join(TARGETS)}")
    if target == "bmv2" and not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2, or use the target xdp")


def check_entries(entries: PathName | None) -> None:
    if entries and not os.path.isfile(entries):
        raise FibmirrorError(f"there is no entries file {entries}")


def check_others(names: Iterable[str]) -> None:
    """Mininet's nodes take any keyword, so a misspelt one of ours would be lost without a word."""
    for name in names:
        if get_close_matches(name.lower(), _KEYWORDS, 1, 0.8):
            raise FibmirrorError(unknown("keyword of Router", name, _KEYWORDS))


def run_flags(
    target: str, p4: PathName | None, entries: PathName | None, flags: str | Sequence[str]
) -> list[str]:
    """Compiles `p4` if need be. The user's own flags come last, and so have the last word."""
    own = shlex.split(flags) if isinstance(flags, str) else [str(word) for word in flags]
    for flag in (word.partition("=")[0] for word in own):
        if flag in _SET_BY_THE_NODE:
            raise FibmirrorError(f"the node sets {flag} itself; take it out of flags")
    if not (p4 or entries):
        return own
    if target != "bmv2":
        raise FibmirrorError('p4 and entries are for a P4 switch; give target="bmv2"')
    check_entries(entries)
    # It imports gRPC, which a script with no P4 of its own need not wait for.
    from fibmirror.mininet import builds

    filled = [f"--entries={Path(entries).absolute()}"] if entries else []
    return [f"--pipeline={builds.pipeline(Path(p4) if p4 else None)}", *filled, *own]
