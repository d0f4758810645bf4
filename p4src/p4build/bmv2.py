"""Compiles for BMv2, into the files that the package ships and that `run --pipeline` loads."""

import json
from pathlib import Path
from typing import Any

from fibmirror.targets.p4runtime import program
from p4build import sources


def build(p4c: str, work: Path, out: Path = program.BMV2, source: Path = sources.P4SRC) -> None:
    """`source` is a tree like p4src. `out` is left as it was unless that compiles."""
    work = work.resolve()
    p4info = work / program.P4INFO
    flags = "--target", "bmv2", "--arch", "v1model", "--p4runtime-files"
    sources.compile_for(p4c, "bmv2", source, work, *flags, p4info)
    config = json.loads((work / "fibmirror.json").read_text(), object_hook=_without_positions)
    config["program"] = "fibmirror.p4"
    out.mkdir(parents=True, exist_ok=True)
    (out / program.DEVICE_CONFIG).write_text(json.dumps(config, separators=(",", ":")) + "\n")
    (out / program.P4INFO).write_text(p4info.read_text())
    (out / program.SOURCE_HASH).write_text(sources.digest("bmv2", source) + "\n")


def _without_positions(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name != "source_info"}
