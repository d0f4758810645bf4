"""Makes requests in a thread, for code that keeps the loop's copy of the kernel's state.

Nearly every request needs the RTNL, which Linux holds for seconds while it flushes a full table.
Such code is a generator, which yields each request by `ask`. A request must not touch the state,
since events change that meanwhile. So an answer can be older than the state that it comes to.
"""

import asyncio
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, TypeVar, cast

from fibmirror.kernel.state import KernelState
from fibmirror.netlink.framing import Netlink

T = TypeVar("T")

Requests = Generator[Callable[[Netlink], Any], Any, T]


def ask(request: Callable[[Netlink], T]) -> Requests[T]:
    return cast(T, (yield request))


async def in_thread(request: Callable[[Netlink], T]) -> T:
    """The loop's executor has its threads from the loop's own, and so is in the same namespace."""

    def run() -> T:
        with Netlink() as channel:
            return request(channel)

    return await asyncio.to_thread(run)


async def off_the_loop(requests: Requests[T], state: KernelState) -> T:
    """If a request fails, the generator is closed, and this raises the error."""
    answer = None
    with closing(requests):
        while True:
            try:
                request = requests.send(answer)
            except StopIteration as end:
                return cast(T, end.value)
            answer = await in_thread(request)
            while state.is_being_translated:
                await asyncio.sleep(0)


def at_once(requests: Requests[T], channel: Netlink) -> T:
    """For a thread that has a state of its own."""
    answer = None
    try:
        while True:
            answer = requests.send(answer)(channel)
    except StopIteration as end:
        return cast(T, end.value)
