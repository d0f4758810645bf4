"""Moving traffic off a failed link or neighbour before anything else is done about it."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.pipeline.tables import Changes
from fibmirror.translate.translator import Translator


class Failover:
    def __init__(self, state: KernelState) -> None:
        self._state = state
        self._handled: set[Topic] = set()

    def changes(self, fib: Translator, failing_ports: Set[str]) -> Changes:
        """What to write at once for the failures that are new. It asks the kernel nothing.

        The kernel has yet to be told of the `failing_ports`.
        """
        state = self._state
        with _presumed_dead(state, failing_ports):
            failures = set(filter(self._is_failure, state.changed))
            self._handled, known = failures, self._handled
            return fib.fail_over() if failures - known else {}

    def translated(self) -> None:
        """Follows an update, which consumes the record of what changed."""
        self._handled = set()

    def _is_failure(self, topic: tuple[str, Any]) -> bool:
        state, (name, key) = self._state, topic
        if name == state.links.name:
            return not ((link := state.links.get(key)) and link.up and link.carrier) or link.dormant
        if name == state.neighbours.name:
            return not ((neighbour := state.neighbours.get(key)) and neighbour.mac)
        return name == state.nexthops.name and key not in state.nexthops


@contextmanager
def _presumed_dead(state: KernelState, ports: Set[str]) -> Iterator[None]:
    """Shows the state as it will be once the kernel has taken the carrier from these ports.

    It is put back afterwards, because routes can still come and go before the kernel does.
    """
    if not ports:
        yield
        return
    stores: list[TrackedDict[Any, Any]] = [
        state.links,
        state.nexthops,
        state.buckets,
        state.own_buckets,
    ]
    saved, scans = [dict(store) for store in stores], len(state.routes.postponed)
    dead = {link.index for link in state.links.values() if link.name in ports}
    for link in [x for x in state.links.values() if dead & {x.index, x.parent}]:
        state.set_link(replace(link, carrier=False))
    try:
        yield
    finally:
        del state.routes.postponed[scans:]
        for store, contents in zip(stores, saved, strict=True):
            store.become(contents)
