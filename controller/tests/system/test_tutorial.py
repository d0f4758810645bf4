"""Runs the tutorial's commands, in one shell that has its own network, /run and processes."""

import os
import re
import subprocess
from pathlib import Path

from rig.router import FIBMIRROR

PAGE = Path(__file__).parents[3] / "docs/tutorial.md"
SEALED = [
    "unshare",
    "--net",
    "--mount",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "bash",
    "-c",
]
NEXT = "--- next command ---"


def steps():
    """Each command, with the lines that must be among its output. `...` stands for any text."""
    for block in re.findall("```console\n(.*?)```", PAGE.read_text(), re.S):
        for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
            first, *rest = step.splitlines()
            more = [line[2:] for line in rest if line.startswith("> ")]
            yield "\n".join([first, *more]), rest[len(more) :]


def test_every_command_succeeds_and_prints_what_the_page_shows():
    commands, shown = zip(*steps(), strict=True)
    script = "set -e\nmount -t tmpfs run /run\n" + f"\necho {NEXT}\n".join(commands)
    environment = {
        "PATH": f"{FIBMIRROR.parent}:{os.environ['PATH']}",
        "NSTAT_HISTORY": "/run/nstat",
    }
    done = subprocess.run([*SEALED, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(map(len, shown)) > 30
    for command, lines, output in zip(commands, shown, done.stdout.split(NEXT), strict=True):
        printed = iter(output.splitlines())
        for line in lines:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert any(re.fullmatch(pattern, each) for each in printed), f"{command}\n{output}"
