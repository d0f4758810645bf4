"""Compiles for BMv2, into the files that the package ships and that `run --pipeline` loads."""

import json
import tempfile
from pathlib import Path
from typing import Any

from fibmirror.compiler import sources
from fibmirror.targets.p4runtime import program


def current(own: Path | None, out: Path) -> Path | None:
    """The folder that holds the build of our source with `own`, or None for the shipped one.

    It is compiled into `out`, unless it is there already.
    """
    with sources.overlaid(own) as tree:
        return build_if_stale(tree, sources.digest("bmv2", tree), out)


def build_if_stale(tree: Path, digest: str, out: Path) -> Path | None:
    """As `current`, for a tree that is already assembled and hashed."""
    sources.warn_of_unused("bmv2", tree)
    if _holds(program.BMV2, digest):
        return None
    if not _holds(out, digest):
        build("p4c", out, tree)
    return out


def _holds(folder: Path, digest: str) -> bool:
    stamp = folder / program.SOURCE_HASH
    return stamp.exists() and stamp.read_text().strip() == digest


def build(p4c: str, out: Path, tree: Path) -> None:
    """`out` is left as it was unless the tree compiles."""
    digest = sources.digest("bmv2", tree)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        flags = "--target", "bmv2", "--arch", "v1model", "--p4runtime-files"
        sources.compile_for(p4c, "bmv2", tree, work, *flags, work / program.P4INFO)
        config = json.loads((work / "fibmirror.json").read_text(), object_hook=_without_positions)
        p4info = (work / program.P4INFO).read_text()
    config["program"] = "fibmirror.p4"
    out.mkdir(parents=True, exist_ok=True)
    # The hash goes first and comes back last, so that half a build is never taken for one.
    (out / program.SOURCE_HASH).unlink(missing_ok=True)
    program.remove_binaries(out)
    (out / program.DEVICE_CONFIG).write_text(json.dumps(config, separators=(",", ":")) + "\n")
    (out / program.P4INFO).write_text(p4info)
    (out / program.SOURCE_HASH).write_text(digest + "\n")


def _without_positions(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name != "source_info"}
