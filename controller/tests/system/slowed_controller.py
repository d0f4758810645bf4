"""Runs `fibmirror` with slow compilations and writes, so that traffic meets each state between."""

import asyncio
import time

from fibmirror import cli
from fibmirror.mirror.firewall_worker import FirewallWorker
from fibmirror.sync.synchronizer import Synchronizer

compile_ruleset, write = FirewallWorker.run, Synchronizer._write


def compile_slowly(worker, order):
    time.sleep(0.2)
    return compile_ruleset(worker, order)


async def write_slowly(sync, changes, **how):
    await write(sync, changes, **how)
    await asyncio.sleep(0.03 * any(changes.values()))


FirewallWorker.run, Synchronizer._write = compile_slowly, write_slowly
cli.main()
