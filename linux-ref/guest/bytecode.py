"""Compiles the project's Python outside the guest, because an emulated guest is slow at it.

The checkout may have no bytecode of its own, since root is told to write none into it.
"""

import importlib.util
import py_compile
import tarfile
import tempfile
from pathlib import Path

from guest.image import PROJECT

_SOURCES = ("controller/fibmirror", "linux-ref", "mininet", "p4src")


def pack(archive: Path) -> None:
    """Writes a tar file that is to be unpacked at the guest's root."""
    with tarfile.open(archive, "w") as tar, tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch, "compiled")
        for source in (path for name in _SOURCES for path in (PROJECT / name).rglob("*.py")):
            wanted = "tests" not in source.relative_to(PROJECT).parts
            if wanted and py_compile.compile(str(source), str(compiled), quiet=2):
                tar.add(compiled, importlib.util.cache_from_source(str(source)))
