"""Installs fibmirror into a virtual environment of its own."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[3]
PARTS = "controller", "linux-ref/xdp", "packaging", "scripts"
FILES = (
    "pyproject.toml",
    "setup.py",
    "MANIFEST.in",
    "Makefile",
    "README.md",
    "LICENSE",
    ".gitignore",
)

# The dependencies come from the tests' own environment, so that no index is needed.
OFFLINE = "-q", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"


def copy_source(folder):
    for part in PARTS:
        litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / part, folder / part, ignore=litter)
    for name in FILES:
        shutil.copy2(ROOT / name, folder)
    return folder


def build_wheel(source, folder):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", folder, source], check=True
    )
    (wheel,) = folder.glob("fibmirror-*-py3-none-linux_*.whl")
    return wheel


def install(folder, what, **how):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    command = [python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", what]
    subprocess.run(command, check=True, cwd=folder, **how)
    script = "import fibmirror; print(fibmirror.__file__)"
    where = subprocess.check_output([python, "-I", "-c", script])
    assert where.startswith(bytes(site))
    return folder
