"""Moves traffic off a failed link, neighbour or nexthop before any other work is done."""

from collections.abc import Set
from typing import Any

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.store import Topic
from fibmirror.pipeline.declaration import Changes
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps
from fibmirror.translate.overlay import FailureOverlay
from fibmirror.translate.translator import Translator

_TOPICS_AT_ONCE = 1000


class Failover:
    def __init__(self, state: KernelState) -> None:
        self._state = state
        self._handled: set[Topic] = set()
        self._has_new_failure = False
        self._version: tuple[FailureOverlay, int] | None = None

    def changes(self, fib: Translator, failing_ports: Set[str]) -> Changes:
        """What to write at once for the failures that are new. It asks the kernel nothing.

        The kernel has yet to report the `failing_ports`. Every translation counts them as failed
        until a later call leaves them out.
        """
        pacing.at_once(self.prepare(fib, failing_ports))
        is_new, self._has_new_failure = self._has_new_failure, False
        return fib.fail_over() if is_new or fib.is_failing_over else {}

    def prepare(self, fib: Translator, failing_ports: Set[str]) -> Steps[None]:
        """Does in steps the part of `changes` that is long if an event has changed every group."""
        overlay = fib.overlay
        yield from overlay.set_failed_ports(failing_ports)
        if self._version == (version := (overlay, overlay.version)):
            return
        failures: set[Topic] = set()

        def note(topic: Topic) -> None:
            if self._is_failure(overlay, topic):
                failures.add(topic)

        yield from pacing.for_each([*self._state.changed, *overlay.changed], note, _TOPICS_AT_ONCE)
        self._has_new_failure |= not failures <= self._handled
        self._version, self._handled = version, failures
        if self._has_new_failure or fib.is_failing_over:
            yield from fib.prepare_failover()

    def translated(self) -> None:
        """Must follow each update, which consumes the record of what changed."""
        self._handled, self._has_new_failure = set(), False

    def _is_failure(self, overlay: FailureOverlay, topic: tuple[str, Any]) -> bool:
        state, (name, key) = self._state, topic
        if name == state.links.name:
            link = overlay.get(state.links, key)
            return not (link and link.up and link.carrier) or link.dormant
        if name == state.neighbours.name:
            return not ((neighbour := state.neighbours.get(key)) and neighbour.mac)
        return name == state.nexthops.name and overlay.get(state.nexthops, key) is None
