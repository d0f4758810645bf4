"""Runs `fibmirror`, and in the middle of a dump the `ip` commands that a test has left for it.

The first argument is a folder. Its files are named for the moment: `before` the dump of the routes,
which follows that of the links and nexthops, `between` its two families, and `after` it.
"""

import subprocess
import sys
from pathlib import Path

from fibmirror import cli
from fibmirror.kernel.values import Family
from fibmirror.netlink import routes
from fibmirror.netlink.framing import Netlink

FOLDER = Path(sys.argv.pop(1))
dump_raw = Netlink.dump_raw


def meddle(moment):
    if (script := FOLDER / moment).exists():
        subprocess.run(["ip", "-batch", script], check=True)
        script.unlink()


def meddled_dump(channel, kind, body, *size, **more):
    if kind != routes.GET_ROUTE:
        return dump_raw(channel, kind, body, *size, **more)
    meddle("before" if body[0] == Family.IPV4 else "between")
    datagrams = dump_raw(channel, kind, body, *size, **more)
    if body[0] == Family.IPV6:
        meddle("after")
    return datagrams


Netlink.dump_raw = meddled_dump
cli.main()
