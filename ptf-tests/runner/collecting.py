"""Finds the PTF tests in a folder.

ptf's own search passes in silence over a class that it cannot run, and over a file that is named
like any module already imported. Here the first is an error, and each file gets a name of its own.
"""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from unittest import TestCase, TestLoader

from fibmirror.errors import FibmirrorError

Tests = dict[str, type[TestCase]]


def files(folder: Path) -> list[Path]:
    found = [
        path
        for path in sorted(folder.rglob("*.py"))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise _no_tests(folder)
    return found


def tests(folder: Path, prefix: str) -> Tests:
    """By their names, which are PREFIX.FILE.CLASS."""
    found: Tests = {}
    for path in files(folder):
        name = ".".join((prefix, *path.relative_to(folder).with_suffix("").parts))
        found |= {f"{name}.{test.__name__}": test for test in _defined(_load(path, name), path)}
    if not found:
        raise _no_tests(folder)
    return found


def matching(among: Tests, patterns: str) -> Tests:
    """Those with any of the space-separated patterns in their name, or all if there is none."""
    wanted: set[str] = set()
    for pattern in patterns.split() or ["*"]:
        if not (names := {name for name in among if fnmatchcase(name, f"*{pattern}*")}):
            raise FibmirrorError(
                f"no test has {pattern} in its name; names are like {next(iter(among))}"
            )
        wanted |= names
    return {name: test for name, test in among.items() if name in wanted}


def _no_tests(folder: Path) -> FibmirrorError:
    return FibmirrorError(
        f"there are no PTF tests in {folder}; add one like those in examples/acl/ptf, or set TESTS"
    )


def _load(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise FibmirrorError(
            f"cannot import {path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from None
    return module


def _defined(module: ModuleType, path: Path) -> Iterator[type[TestCase]]:
    for each in vars(module).values():
        is_own_class = isinstance(each, type) and each.__module__ == module.__name__
        if not (is_own_class and issubclass(each, TestCase)):
            continue
        where = f"{each.__name__} in {path}"
        if methods := TestLoader().getTestCaseNames(each):
            raise FibmirrorError(f"ptf would not run {methods[0]} of {where}; name it runTest")
        # These are the marks of ptf's decorators.
        left_out = getattr(each, "_disabled", False) or getattr(each, "_nonstandard", False)
        if hasattr(each, "runTest") and not left_out:
            if type(each) is not type:
                raise FibmirrorError(f"ptf would not run {where}; remove its metaclass")
            yield each
