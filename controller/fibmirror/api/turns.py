"""Runs a request's work on the mirror's loop, the only place where its state may be read.

A *step* is the work between two awaits. However many clients a listener has, they get one step
between two of the mirror's, and only as often as their budget allows.
"""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from fibmirror.api.budget import Budget

T = TypeVar("T")
P = ParamSpec("P")
Work = Coroutine[Any, Any, T]


class Turns:
    def __init__(self, share: float) -> None:
        self._budget = Budget(share)
        self._queue = asyncio.Lock()

    async def take(self, work: Work[T]) -> T:
        """As `await work`, with a wait for its turn before each step."""
        error: BaseException | None = None
        while True:
            try:
                async with self._queue:
                    await asyncio.sleep(self._budget.rest)
            except asyncio.CancelledError as cancelled:
                error = cancelled
            began = time.thread_time()
            try:
                awaited = work.throw(error) if error else work.send(None)
            except StopIteration as done:
                result: T = done.value
                return result
            finally:
                self._budget.spend(time.thread_time() - began)
            try:
                error = None
                await _suspend(awaited)
            except (Exception, asyncio.CancelledError) as raised:
                error = raised


@types.coroutine
def _suspend(awaited: object) -> Generator[object, None, None]:
    """Hands the task what a step stopped to wait for."""
    yield awaited


# Set in each listener's thread: the mirror's loop, and that listener's turns on it.
MIRROR: ContextVar[tuple[asyncio.AbstractEventLoop, Turns]] = ContextVar("mirror")


def on_mirror(job: Callable[P, Work[T]]) -> Callable[P, Work[T]]:
    """Makes a coroutine function that needs the mirror callable from a listener's thread."""

    @wraps(job)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        loop, turns = MIRROR.get()

        async def there() -> T:
            return await turns.take(job(*args, **kwargs))

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(there(), loop))

    return call


class Shared(Generic[T]):
    """A costly job that runs once at a time. All who ask meanwhile share the next run."""

    def __init__(self, job: Callable[[], Work[T]]) -> None:
        self._job = job
        self._running = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None

    async def result(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
            # All who asked may have left by the time that it fails.
            self._next.add_done_callback(lambda run: run.cancelled() or run.exception())
        return await asyncio.shield(self._next)

    async def _run(self) -> T:
        async with self._running:
            self._next = None
            return await self._job()
