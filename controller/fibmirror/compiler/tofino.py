"""Compiles and assembles for Tofino, and measures what the program takes of the chip."""

import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from fibmirror.compiler import sources, tofino_tables
from fibmirror.compiler.tofino_tables import AlpmShape
from fibmirror.errors import FibmirrorError
from fibmirror.targets.p4runtime import program

CHIPS = "tofino1", "tofino2"
PROFILES = "fabric", "edge", "border", "internet"
FITTED = program.BMV2.parent / "fitted"
_NAME_ANOTHER = "name another with --p4c, or with P4C= for make"


@dataclass(frozen=True)
class TofinoBuild:
    chip: str
    profile: str

    @property
    def name(self) -> str:
        return f"{self.chip}-{self.profile}"

    @property
    def target(self) -> str:
        """The compiler's name for the chip."""
        return self.chip.removesuffix("1")

    @property
    def arch(self) -> str:
        return "tna" if self.chip == "tofino1" else "t2na"

    @property
    def defines(self) -> tuple[str, str]:
        """The compiler defines the second itself."""
        return f"-D{self.profile.upper()}", f"-D__TARGET_TOFINO__={self.chip[-1]}"

    @property
    def folder(self) -> Path:
        """Where its P4Info and its fit are committed."""
        return FITTED / self.name

    def digest(self, tree: Path = sources.P4SRC) -> str:
        return sources.digest("tofino", tree, self.defines)


# Tofino 1 has no stage left for the firewall.
BUILDS = [TofinoBuild(*x) for x in product(CHIPS, PROFILES) if x != ("tofino1", "border")]


@dataclass(frozen=True)
class Fit:
    compiler: str
    resources: dict[str, list[int]]  # how many are used, and how many the chip has
    alpm: dict[str, AlpmShape]

    def summary(self) -> str:
        return "\n".join(f"{name}: {n} of {most}" for name, (n, most) in self.resources.items())


class FaultyCompiler(FibmirrorError):
    """The compiler's output is wrong, whatever the source."""


def available(p4c: str) -> bool:
    return "tofino-tna" in sources.targets_of(p4c)


def build(p4c: str, which: TofinoBuild, out: Path, tree: Path = sources.P4SRC) -> Fit:
    """Makes `out` a folder that `run --pipeline` loads. It is left as it was unless that fits."""
    if not available(p4c):
        raise FibmirrorError(f"{p4c} has no Tofino back end; {_NAME_ANOTHER}")
    digest = which.digest(tree)  # now, since the source may be edited during a long compile
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        try:
            sources.compile_for(
                *(p4c, "tofino", tree, work),
                *("--target", which.target, "--arch", which.arch, which.defines[0], "-g"),
                *("--p4runtime-force-std-externs", "--p4runtime-files", work / program.P4INFO),
                *("--bf-rt-schema", work / "bfrt.json"),
                # Places the tables first. The usual order takes many times as long.
                "-Xp4c=--alt-phv-alloc",
            )
        finally:
            # After a failure too, since this is then its cause.
            check_parser(p4c, work)
        # The compiler alone accepts a program that needs more stages than the chip has.
        if not (work / f"pipe/{which.target}.bin").is_file():
            raise FibmirrorError(f"the assembler wrote no binary, so {which.name} does not fit")
        context = json.loads((work / "pipe/context.json").read_text())
        check_memory(which, context)
        (work / program.SOURCE_HASH).write_text(digest + "\n")
        program.remove_binaries(out)
        out.mkdir(parents=True, exist_ok=True)
        shutil.copymode(out, work)
        shutil.copytree(work, out, dirs_exist_ok=True)
    return _measure(out / "pipe/logs", context)


def check_parser(p4c: str, out: Path) -> None:
    """Refuses a build whose parser has lost its branches."""
    for assembly in out.glob("pipe/*.bfa"):
        parser = re.search(r"^parser ingress:.*?^deparser", assembly.read_text(), re.M | re.S)
        if parser and " match: " not in parser[0]:
            raise FaultyCompiler(
                f"{p4c} left out every branch of the parser, so its binary would forward nothing; "
                f"docs/tofino.md says which compilers do that; {_NAME_ANOTHER}"
            )


def check_memory(which: TofinoBuild, context: tofino_tables.Context) -> None:
    """Refuses a build with only part of a table.

    Under --alt-phv-alloc, p4c places the tables twice. The second time it can give an algorithmic
    table less memory, and says nothing (`alt_table_placement` in its table_placement.cpp).
    """
    if short := list(tofino_tables.shortfalls(context)):
        raise FibmirrorError(
            f"{which.name} does not fit, although the compiler accepts it: {'; '.join(short)}; "
            "try another size in tofino/profile.p4"
        )


def _measure(logs: Path, context: tofino_tables.Context) -> Fit:
    log = json.loads((logs / "resources.json").read_text())
    pipeline = log["resources"]["mau"]
    stages, most = pipeline["mau_stages"], pipeline["nStages"]
    resources = {"Stages": [len(stages), most]}
    for name, kind, units in (("SRAM blocks", "rams", "srams"), ("TCAM blocks", "tcams", "tcams")):
        each = stages[0][kind]["nRows"] * stages[0][kind]["nColumns"]
        resources[name] = [sum(len(stage[kind][units]) for stage in stages), each * most]
    containers = json.loads((logs / "phv.json").read_text())["containers"]
    normal = log["resources"]["phv_containers"]["normal"]
    used = sum(each["container_type"] == "normal" for each in containers)
    resources["Normal PHV containers"] = [used, sum(each["units"] for each in normal)]
    return Fit(log["compiler_version"], resources, tofino_tables.alpm_shapes(context))
