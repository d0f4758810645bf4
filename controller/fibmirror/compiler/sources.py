"""Assembles, preprocesses, hashes and compiles a tree of P4 source for one target."""

import filecmp
import hashlib
import logging
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fibmirror.errors import CompilerError, FibmirrorError
from fibmirror.process import terminal

log = logging.getLogger(__name__)

# In a checkout this is a link to p4src/, and in a wheel it is a copy.
P4SRC = (Path(__file__).parent / "p4src").resolve()
LINE_MARKER = re.compile(r'^# \d+ "(.*)"', re.M)
# What p4c says of our own selectors would only mislead a user.
_OUR_WARNINGS = re.compile(r"^.*default_action for \S+\.(?:policies|nexthops) .*\n.*\n.*\n", re.M)
_EMPTY_HOOK = Path("custom.p4")
_COMPILERS_OWN = "core.p4", "v1model.p4", "tna.p4", "t2na.p4"


def _run(tool: str, *words: str | Path, cwd: Path) -> subprocess.CompletedProcess[str]:
    found = shutil.which(tool)
    if found is None:
        raise FibmirrorError(f"{tool} is not on PATH; see the README for where to get it")
    return subprocess.run(
        [Path(found).absolute(), *words], cwd=cwd, capture_output=True, text=True, errors="replace"
    )


def _files(folder: Path, pattern: str = "*.p4") -> set[Path]:
    """An editor's lock files and other hidden ones are passed over."""
    found = (path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file())
    return {path for path in found if not any(part.startswith(".") for part in path.parts)}


def _check_own(own: Path) -> None:
    if not (names := _files(own)):
        raise FibmirrorError(f"{own} is not a folder of .p4 files; see examples/acl for one")
    for name in sorted(names & _files(P4SRC) - {_EMPTY_HOOK}):
        if not filecmp.cmp(own / name, P4SRC / name):
            log.warning("your %s takes the place of fibmirror's own file of that name", name)


@contextmanager
def overlaid(own: Path | None) -> Iterator[Path]:
    """A temporary tree: our source, with the files of `own` added or in place of ours."""
    if own:
        _check_own(own)
    with tempfile.TemporaryDirectory() as scratch:
        # As deep as the user's folder, so that an include of ../ cannot find a stranger's file.
        tree = Path(scratch, *(own or P4SRC).resolve().parts[1:])
        for folder in filter(None, (P4SRC, own)):
            for name in _files(folder) | _files(folder, "*.h"):
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, tree / name)
        yield tree


def main_file(target: str, tree: Path) -> Path:
    """Relative to the tree, so that no path of this machine gets into what is committed."""
    path = Path(target, "fibmirror.p4")
    if not (tree / path).is_file():
        raise FibmirrorError(f"{tree} has no {path}; start from a copy of {P4SRC}")
    return path


def preprocess(target: str, tree: Path, *flags: str) -> str:
    """Without the compiler's own includes, so that this needs no p4c."""
    with tempfile.TemporaryDirectory() as empty:
        for name in _COMPILERS_OWN:
            Path(empty, name).touch()
        words = "-x", "c", "-undef", "-nostdinc", "-I", empty, *flags
        done = _run("cpp", *words, main_file(target, tree), cwd=tree)
    if done.returncode:
        raise CompilerError(f"cannot read the P4 source:\n{_messages(done.stderr, target)}")
    return done.stdout


def digest(target: str, tree: Path = P4SRC, defines: Sequence[str] = ()) -> str:
    """Comments, layout and code that this build leaves out do not change it."""
    program = preprocess(target, tree, "-P", *defines)
    return hashlib.sha256("".join(program.split()).encode()).hexdigest()


def warn_of_unused(target: str, tree: Path, defines: Sequence[str] = ()) -> None:
    """A hook whose file has the wrong name would otherwise be left out without a word."""
    markers = LINE_MARKER.findall(preprocess(target, tree, *defines))
    used = {(tree / name).resolve() for name in markers}
    for name in sorted(_files(tree) - _files(P4SRC)):
        if (tree / name).resolve() not in used:
            shown = terminal.escape(str(name))
            log.warning("%s is left out, since it is no hook and no hook includes it", shown)


def targets_of(p4c: str) -> list[str]:
    return _run(p4c, "--help-targets", cwd=Path()).stdout.split()


def compile_for(p4c: str, target: str, tree: Path, work: Path, *flags: str | Path) -> None:
    done = _run(p4c, *flags, "-o", work, main_file(target, tree), cwd=tree)
    said = _messages(done.stdout + done.stderr, target)
    if done.returncode:
        raise CompilerError(f"{p4c} could not compile the program:\n{said}")
    if said:
        log.warning("%s", said)


def _messages(printed: str, target: str) -> str:
    """Each file is named as it is in the user's folder."""
    said = _OUR_WARNINGS.sub("", printed).replace(f"{target}/../", "")
    return "\n".join(map(terminal.escape, said.strip().expandtabs().splitlines()))
