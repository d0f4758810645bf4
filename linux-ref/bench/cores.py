"""Pins the work under test to one core, and keeps our other work off it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_ALL = os.sched_getaffinity(0)
# The last, since the first takes most interrupts.
MEASURED = {max(_ALL)}
OTHERS = _ALL - MEASURED or _ALL
# One even core and one odd, which a veth with two queues keeps apart. Fewer if there are not both.
PAIR = sorted({core % 2: core for core in sorted(_ALL)}.values())


@contextmanager
def pinned(cores: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
