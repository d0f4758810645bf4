"""Runs `fibmirror`, and in the middle of a dump the `ip` commands that a test has left for it.

The first argument is a folder. Its files are named for the moment: `before` the dump of the routes,
which follows that of the links and nexthops, `between` its two families, and `after` it.
"""

import subprocess
import sys
from pathlib import Path

from fibmirror import cli
from fibmirror.kernel.values import Family
from fibmirror.netlink.framing import Netlink

FOLDER = Path(sys.argv.pop(1))
dump_in_parts = Netlink.dump_in_parts


def meddle(moment):
    if (script := FOLDER / moment).exists():
        subprocess.run(["ip", "-batch", script], check=True)
        script.unlink()


def meddled_dump(channel, kind, body, size):
    meddle("before" if body[0] == Family.IPV4 else "between")
    yield from dump_in_parts(channel, kind, body, size)
    if body[0] == Family.IPV6:
        meddle("after")


Netlink.dump_in_parts = meddled_dump
cli.main()
