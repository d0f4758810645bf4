"""Installs fibmirror into a virtual environment of its own."""

import subprocess
import sysconfig
import venv

# The dependencies come from the tests' own environment, so that no index is needed.
OFFLINE = "-q", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"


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
