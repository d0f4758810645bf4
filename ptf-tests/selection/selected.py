"""Holds the tests that the runner asks for, as the one module that ptf finds."""

import sys
from pathlib import Path

from ptf import testutils

from fibmirror.errors import FibmirrorError
from fibmirror.process.terminal import escape
from harness.isolation import isolated
from runner import collecting


def _select(own: Path, patterns: str) -> collecting.Tests:
    suite = collecting.tests(Path(__file__).parents[1] / "cases", "suite")
    # As under ptf alone, their files may import each other.
    sys.path += dict.fromkeys(str(path.parent) for path in collecting.files(own))
    theirs = {name: isolated(test) for name, test in collecting.tests(own, "own").items()}
    return collecting.matching(theirs | suite, patterns)


try:
    _given = testutils.test_params_get()
    globals().update(_select(Path(_given["tests"]), _given["cases"]))
except FibmirrorError as error:
    raise SystemExit(f"ptf: {escape(str(error))}") from None
