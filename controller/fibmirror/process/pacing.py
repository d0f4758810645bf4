"""Divides long work into short steps, between which other tasks or threads can run.

Work for the event loop is a generator that yields between its steps. A thread needs no such thing,
but must avoid long calls into C, during which it keeps the interpreter's lock.
"""

import asyncio
import heapq
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, ParamSpec, TypeVar, cast

T = TypeVar("T")
P = ParamSpec("P")

Steps = Generator[None, None, T]

_TURN_SECONDS = 0.004
_SORTED_AT_ONCE = 5000


async def in_turns(steps: Steps[T]) -> T:
    """Lets other tasks run between the steps, once they have taken a while."""
    due = time.monotonic() + _TURN_SECONDS
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return cast(T, end.value)
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN_SECONDS


async def to_its_end(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """As `asyncio.to_thread`, but a cancellation waits for it, so nothing is closed under it."""
    done = asyncio.get_running_loop().run_in_executor(None, partial(work, *args, **kwargs))
    try:
        return await asyncio.shield(done)
    finally:
        while not done.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])


def at_once(steps: Steps[T]) -> T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return cast(T, end.value)


def portions(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def for_each(items: Iterable[T], do: Callable[[T], object], in_a_step: int) -> Steps[None]:
    """Work that fits in one step is never interrupted."""
    for done, each in enumerate(items):
        if done and not done % in_a_step:
            yield
        do(each)


def in_order(items: Iterable[Any], key: Callable[[Any], Any] | None = None) -> list[Any]:
    """As `sorted`, for a thread."""
    runs = [sorted(some, key=key) for some in portions(items, _SORTED_AT_ONCE)]
    return runs[0] if len(runs) == 1 else list(heapq.merge(*runs, key=key))
