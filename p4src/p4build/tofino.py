"""Compiles and assembles for Tofino, and measures what the program takes of the chip."""

import json
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from fibmirror.errors import FibmirrorError
from fibmirror.targets.p4runtime import program
from p4build import sources

CHIPS = "tofino1", "tofino2"
PROFILES = "fabric", "edge"
FITTED = program.BMV2.parent / "fitted"
_FIT = "fit.json"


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


BUILDS = [TofinoBuild(chip, profile) for chip in CHIPS for profile in PROFILES]


@dataclass(frozen=True)
class Fit:
    compiler: str
    resources: dict[str, list[int]]  # how many are used, and how many the chip has


class FaultyCompiler(FibmirrorError):
    """The compiler's output is wrong, whatever the source."""


def available(p4c: str) -> bool:
    return "tofino-tna" in sources.targets_of(p4c)


def build(p4c: str, which: TofinoBuild, out: Path, tree: Path = sources.P4SRC) -> Fit:
    """Replaces `out` with a folder that `run --pipeline` loads."""
    if not available(p4c):
        raise FibmirrorError(f"{p4c} has no Tofino back end; name one that has with P4C=")
    out = out.resolve()
    digest = which.digest(tree)  # now, since the source may be edited during a long compile
    try:
        sources.compile_for(
            *(p4c, "tofino", tree, out),
            *("--target", which.target, "--arch", which.arch, which.defines[0], "-g"),
            *("--p4runtime-force-std-externs", "--p4runtime-files", out / program.P4INFO),
            *("--bf-rt-schema", out / "bfrt.json"),
            # Places the tables first. The usual order takes many times as long.
            "-Xp4c=--alt-phv-alloc",
        )
    finally:
        # After a failure too, since this is then its cause.
        check_parser(p4c, out)
    # The compiler alone accepts a program that needs more stages than the chip has.
    if not (out / f"pipe/{which.target}.bin").is_file():
        raise FibmirrorError(f"the assembler wrote no binary, so {which.name} does not fit")
    (out / program.SOURCE_HASH).write_text(digest + "\n")
    return _measure(out / "pipe/logs")


def check_parser(p4c: str, out: Path) -> None:
    """Refuses a build whose parser has lost its branches, and removes its binary."""
    for assembly in out.glob("pipe/*.bfa"):
        parser = re.search(r"^parser ingress:.*?^deparser", assembly.read_text(), re.M | re.S)
        if parser and " match: " not in parser[0]:
            for binary in out.glob("pipe/*.bin"):
                binary.unlink()
            raise FaultyCompiler(
                f"{p4c} left out every branch of the parser, so its binary would forward nothing; "
                "docs/tofino.md says which compilers do that; name another with P4C="
            )


def record(which: TofinoBuild, out: Path, fit: Fit) -> None:
    which.folder.mkdir(parents=True, exist_ok=True)
    for name in (program.P4INFO, program.SOURCE_HASH):
        shutil.copyfile(out / name, which.folder / name)
    (which.folder / _FIT).write_text(json.dumps(asdict(fit)) + "\n")


def recorded(which: TofinoBuild) -> Fit | None:
    path = which.folder / _FIT
    return Fit(**json.loads(path.read_text())) if path.exists() else None


def _measure(logs: Path) -> Fit:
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
    return Fit(log["compiler_version"], resources)
