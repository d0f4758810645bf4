"""Compiles a folder of P4, and runs its PTF tests and our suite on BMv2. `make ptf` calls this."""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

from fibmirror.compiler import bmv2 as compiler
from fibmirror.errors import FibmirrorError
from fibmirror.process import terminal
from rig import bmv2
from runner import collecting, command

# How long verify_packet waits. ptf's own two seconds are too few on a busy machine.
_PATIENCE = 10


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def _prepare(arguments: argparse.Namespace) -> list[str]:
    """Makes the quick checks before it compiles, and returns ptf's command."""
    p4, entries, out = arguments.p4, arguments.entries, arguments.out
    if not (p4 or arguments.tests):
        raise FibmirrorError("name the folder of your P4, as in `make ptf P4=examples/acl`")
    for folder in filter(None, (p4, arguments.tests)):
        if not folder.is_dir():
            raise FibmirrorError(f"there is no folder {folder}")
    if entries and not entries.is_file():
        raise FibmirrorError(f"there is no entries file {entries}")
    tests = arguments.tests or p4 / "ptf"
    collecting.files(tests)
    if not bmv2.installed():
        raise FibmirrorError(f"{bmv2.PROGRAM} is not on PATH; install BMv2")
    if os.geteuid():
        raise FibmirrorError("network namespaces need privileges; run as root")
    out.mkdir(parents=True, exist_ok=True)
    pipeline = compiler.current(p4, out / "pipeline")
    print(terminal.escape(f"The log and the capture go to {out}."), flush=True)
    words = command.ptf(
        command.HOME / "selection",
        "bmv2",
        out / "ptf.log",
        tests=str(tests),
        cases=arguments.cases,
        pipeline=str(pipeline or ""),
        entries=str(entries or ""),
    )
    return [*words, f"--default-timeout={_PATIENCE}"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m runner", description=__doc__)
    parser.add_argument("--p4", type=_absolute, metavar="DIR", help="your .p4 files")
    parser.add_argument("--entries", type=_absolute, metavar="FILE", help="for every test")
    parser.add_argument("--tests", type=_absolute, metavar="DIR", help="ptf/ in --p4 unless given")
    parser.add_argument("--cases", default="", metavar="PATTERNS", help="parts of tests' names")
    parser.add_argument("--out", type=_absolute, default="build/ptf", metavar="DIR")
    logging.basicConfig(format="%(message)s")
    try:
        words = _prepare(parser.parse_args())
    except (FibmirrorError, OSError) as error:
        # A compiler's message has several lines.
        print(*map(terminal.escape, f"ptf: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    # Python would otherwise leave __pycache__ in the user's folder.
    os.execve(words[0], words, os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})


if __name__ == "__main__":
    sys.exit(main())
