"""Finds Mininet and the programs that a router runs, or says what to install."""

import importlib
import os
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

from fibmirror.errors import FibmirrorError

_SYSTEM_PACKAGES = "/usr/lib/python3/dist-packages"
_REMEDY = "run `apt install mininet`, since the one on PyPI lacks mnexec"


class NoMininet(FibmirrorError, ImportError):
    """A script may catch it as it would any missing import."""


def load_mininet() -> None:
    """A venv hides the system's packages, so Mininet alone is taken from there if need be."""
    found = None if "mininet" in sys.modules else find_spec("mininet")
    # One with no origin is only a folder of that name.
    if "mininet" not in sys.modules and not (found and found.origin):
        system = PathFinder.find_spec("mininet", [_SYSTEM_PACKAGES])
        if not (system and system.origin):
            raise NoMininet(f"Mininet is not installed; {_REMEDY}")
        sys.modules["mininet"] = module_from_spec(system)
    try:
        importlib.import_module("mininet.net")
    except ImportError as error:
        raise NoMininet(
            f"this Python cannot import Mininet ({error}); "
            "make the venv with `/usr/bin/python3 -m venv --system-site-packages`"
        ) from None
    if not shutil.which("mnexec"):
        raise NoMininet(f"Mininet's mnexec is not on PATH; {_REMEDY}")


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise FibmirrorError(f"{program} is not on PATH; run `apt install {package}`")


def command() -> Path:
    """The `fibmirror` of this Python, which under sudo is seldom on PATH."""
    folders = sysconfig.get_path("scripts"), *os.get_exec_path()
    if found := shutil.which("fibmirror", path=os.pathsep.join(folders)):
        return Path(found).absolute()
    raise FibmirrorError(
        f"there is no fibmirror command in {folders[0]} or on PATH; "
        "run the script with the Python that fibmirror is installed in"
    )
