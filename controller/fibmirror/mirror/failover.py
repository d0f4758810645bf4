"""Moves traffic off a failed link, neighbour or nexthop before any other work is done."""

from collections.abc import Set
from itertools import chain
from typing import Any

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.store import Topic
from fibmirror.pipeline.declaration import Changes
from fibmirror.translate.overlay import FailureOverlay
from fibmirror.translate.translator import Translator


class Failover:
    def __init__(self, state: KernelState) -> None:
        self._state = state
        self._handled: set[Topic] = set()
        self._version: tuple[FailureOverlay, int] | None = None

    def changes(self, fib: Translator, failing_ports: Set[str]) -> Changes:
        """What to write at once for the failures that are new. It asks the kernel nothing.

        The kernel has yet to report the `failing_ports`. Every translation counts them as failed
        until a later call leaves them out.
        """
        overlay = fib.overlay
        overlay.set_failed_ports(failing_ports)
        known = self._handled
        if self._version != (overlay, overlay.version):
            self._version = overlay, overlay.version
            topics = chain(self._state.changed, overlay.changed)
            self._handled = {topic for topic in topics if self._is_failure(overlay, topic)}
        return fib.fail_over() if fib.is_failing_over or not self._handled <= known else {}

    def translated(self) -> None:
        """Must follow each update, which consumes the record of what changed."""
        self._handled = set()

    def _is_failure(self, overlay: FailureOverlay, topic: tuple[str, Any]) -> bool:
        state, (name, key) = self._state, topic
        if name == state.links.name:
            link = overlay.get(state.links, key)
            return not (link and link.up and link.carrier) or link.dormant
        if name == state.neighbours.name:
            return not ((neighbour := state.neighbours.get(key)) and neighbour.mac)
        return name == state.nexthops.name and overlay.get(state.nexthops, key) is None
