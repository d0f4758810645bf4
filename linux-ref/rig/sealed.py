"""Runs a plain Mininet script so that it can change nothing of the machine's."""

import subprocess
from pathlib import Path

# Mininet raises a dozen sysctls, and gives up at the first that it cannot read. The two hidden here
# are those which a network namespace does not confine. The first of them is also its first.
SEALED = [
    *("unshare", "--net", "--mount", "sh", "-ec"),
    'for x in fs/file-max kernel/pty/max; do mount --bind /dev/null /proc/sys/$x; done; exec "$@"',
    "sh",
]


def run_sealed(*command: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    done = subprocess.run([*SEALED, *command], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done
