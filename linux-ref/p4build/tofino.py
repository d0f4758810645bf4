"""Compiling and assembling for Tofino, and reporting what the program takes of the chip."""

import json
from pathlib import Path

from fibmirror.errors import FibmirrorError
from p4build import sources
from p4build.reasons import ROOT

REPORT = ROOT / "docs/tofino-fit.md"


def available(p4c: str) -> bool:
    return "tofino-tna" in sources.targets_of(p4c)


def build(p4c: str, work: Path) -> str:
    """Returns the report."""
    if not available(p4c):
        raise FibmirrorError(f"{p4c} has no Tofino back end; name one that has with P4C=")
    flags = "--target", "tofino", "--arch", "tna", "-g", "--p4runtime-force-std-externs"
    sources.compile_for(p4c, "tofino", work, *flags, "--p4runtime-files", work / "p4info.txtpb")
    # The compiler alone accepts a program that needs more stages than the chip has.
    if not (work / "pipe/tofino.bin").is_file():
        raise FibmirrorError("the assembler wrote no binary, so the program does not fit")
    return _report(work / "pipe/logs")


def _report(logs: Path) -> str:
    resources = json.loads((logs / "resources.json").read_text())
    pipeline = resources["resources"]["mau"]
    stages, most = pipeline["mau_stages"], pipeline["nStages"]
    rows = [("Stages", len(stages), most)]
    for name, kind, units in (("SRAM blocks", "rams", "srams"), ("TCAM blocks", "tcams", "tcams")):
        each = stages[0][kind]["nRows"] * stages[0][kind]["nColumns"]
        rows.append((name, sum(len(stage[kind][units]) for stage in stages), each * most))
    containers = json.loads((logs / "phv.json").read_text())["containers"]
    normal = resources["resources"]["phv_containers"]["normal"]
    used = sum(each["container_type"] == "normal" for each in containers)
    rows.append(("PHV containers, without tagalong", used, sum(each["units"] for each in normal)))
    table = "".join(f"| {name} | {used} | {whole} |\n" for name, used, whole in rows)
    return (
        "# The fit on Tofino 1\n\n"
        f"Written by `make tofino`, with compiler {resources['compiler_version']}, for the sizes\n"
        "in `p4src/tofino/sizes.p4`. The program is compiled and assembled, but was not run.\n\n"
        f"| Resource | Used | Of |\n|---|---|---|\n{table}\n"
        f"Source hash: `{sources.digest('tofino')}`\n"
    )
